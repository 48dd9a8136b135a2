"""The records that all users of a store share besides the trie: its settings, and a running count of its bytes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvdelta.errors import StoreError, UsageError, VersionError
from kvdelta.rung import Rung
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import seal, unseal
from kvdelta.store.eviction import POLICIES

VERSION = 1
DEFAULT_MAX_BYTES = 10_000_000_000


class Settings(NamedTuple):
    version: int = VERSION
    max_bytes: float = DEFAULT_MAX_BYTES
    ttl: float = math.inf
    policy: str = "predictive"
    ladder: Sequence[str] = ()


def _checked(ladder: Sequence[str] | None) -> list[str] | None:
    if ladder is None:
        return None
    rungs = [Rung.parse(text.strip()) for text in (ladder.split(",") if isinstance(ladder, str) else ladder) if text]
    ranks = [("exact", "lossy", "recomputed").index(rung.provenance) for rung in rungs]
    if ranks != sorted(ranks) or ranks.count(1) > 1 or any(r.predictor in ("sibling", "small-model") for r in rungs):
        raise UsageError(
            "A ladder is exact rungs that need no other cache or model, then at most one lossy rung, then replay. "
            "Write one like linear,draft,linear@1,replay."
        )
    return [str(rung) for rung in rungs]


class SharedSettings:
    def __init__(
        self,
        backend: Backend,
        max_bytes: float | None = None,
        ttl: float | None = None,
        policy: str | None = None,
        ladder: Sequence[str] | None = None,
    ) -> None:
        for name, value in (("max_bytes", max_bytes), ("ttl", ttl)):
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise UsageError(f"{name} is {value!r}. Give a positive number, or math.inf for no limit.")
        if policy is not None and policy not in POLICIES:
            raise UsageError(f"There is no eviction policy {policy!r}. Choose one of {', '.join(POLICIES)}.")
        self._backend = backend
        chosen = {"max_bytes": max_bytes, "ttl": ttl, "policy": policy, "ladder": _checked(ladder)}
        self._unsaved: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
        self.last = Settings()

    def read(self) -> Settings:
        """Those in the store. The first call saves this user's choices there, and any call replaces a lost record."""

        def merge(record: bytes | None) -> bytes:
            opened = unseal(record)
            if opened and opened[0][0] > VERSION:
                raise VersionError(
                    f"The store has version {opened[0][0]}, and this kvdelta reads up to {VERSION}. Upgrade kvdelta."
                )
            self.last = Settings(**((Settings._make(opened[0]) if opened else self.last)._asdict() | self._unsaved))
            return seal(self.last)

        record = self._backend.read("settings")
        try:
            if merge(record) != record:
                self._backend.update("settings", merge)
        except StoreError:  # A store that is full or read-only can still be read.
            return self.last
        self._unsaved = {}
        return self.last


class Usage:
    """A count of the bytes held, which crashes can leave a little off until the next sweep."""

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend, self._name = backend, name

    def read(self) -> tuple[float, float]:
        """The bytes, and the time of the last sweep."""
        return _usage(self._backend.read(self._name))

    def add(self, size: float, swept: float | None = None) -> tuple[float, float]:
        def change(record: bytes | None) -> bytes:
            total, last = _usage(record)
            return seal([total + size, last if swept is None else swept])

        return _usage(self._backend.update(self._name, change))


def _usage(record: bytes | None) -> tuple[float, float]:
    """A count that was lost reads as never swept, which makes the next writer count again."""
    opened = unseal(record)
    return (opened[0][0], opened[0][1]) if opened else (0, -math.inf)
