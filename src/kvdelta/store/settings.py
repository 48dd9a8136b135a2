"""The records that all users of a store share besides the trie: its settings, and a running count of its bytes."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvdelta.errors import StoreError, UsageError, VersionError
from kvdelta.io import units
from kvdelta.predictors.rung import Rung
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import later_release, seal, unseal
from kvdelta.store.eviction import POLICIES

VERSION = 2  # The latest that is read. A store stays at 1 until it holds something that release 0.1 cannot read.
DEFAULT_MAX_BYTES = 10_000_000_000
_SETTINGS = "settings"


class Settings(NamedTuple):
    version: int = 1
    max_bytes: float = DEFAULT_MAX_BYTES
    ttl: float = math.inf
    policy: str = "predictive"
    ladder: Sequence[str] = ()

    def check_known(self) -> None:
        """A store is read whatever its policy and its ladder, but it cannot be kept within its cap without them."""
        if self.policy not in POLICIES:
            raise later_release(f"the eviction policy {self.policy!r}")
        for rung in self.ladder:
            try:
                Rung.parse(rung)
            except UsageError:
                raise later_release(f"the rung {rung!r} in its ladder") from None


def _checked(ladder: Sequence[str] | None) -> list[str] | None:
    if ladder is None:
        return None
    rungs = [Rung.parse(text.strip()) for text in (ladder.split(",") if isinstance(ladder, str) else ladder) if text]
    ranks = [("exact", "lossy", "recomputed").index(rung.provenance) for rung in rungs]
    if (
        ranks != sorted(ranks)
        or ranks.count(1) > 1
        or any(r.method.takes_reference or r.method.takes_helper for r in rungs)
    ):
        raise UsageError(
            "A ladder is exact rungs that need no other cache or model, then at most one lossy rung, then replay. "
            "Write one like linear,draft,linear@1,replay."
        )
    return [str(rung) for rung in rungs]


class SharedSettings:
    """The store's settings, with this user's choices laid over them until those are saved."""

    def __init__(
        self,
        backend: Backend,
        max_bytes: float | str | None = None,
        ttl: float | str | None = None,
        policy: str | None = None,
        ladder: Sequence[str] | None = None,
    ) -> None:
        if policy is not None and policy not in POLICIES:
            raise UsageError(f"There is no eviction policy {policy!r}. Choose one of {', '.join(POLICIES)}.")
        self._backend = backend
        chosen = {
            "max_bytes": None if max_bytes is None else units.size_setting("max_bytes", max_bytes),
            "ttl": None if ttl is None else units.duration_setting("ttl", ttl),
            "policy": policy,
            "ladder": _checked(ladder),
        }
        self.unsaved: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
        self._last: Settings | None = None

    @property
    def last(self) -> Settings:
        """As they were when last read."""
        return (self._last or Settings())._replace(**self.unsaved)

    def read(self) -> Settings:
        """For a reader, which never creates a store, and saves its choices only if that takes no waiting."""
        record = self._backend.read(_SETTINGS)
        if self.unsaved and record:
            with contextlib.suppress(StoreError), self._backend.impatient():
                return self.save()
        return self._merge(record)[0]

    def save(self, version: int = 1) -> Settings:
        """For a writer: record this user's choices, raise the store to `version`, and replace a lost record."""

        def change(record: bytes | None) -> bytes:
            settings, later_fields = self._merge(record)
            return seal([*settings._replace(version=max(settings.version, version)), *later_fields])

        saved = self._backend.update(_SETTINGS, change)
        self.unsaved = {}
        return self._merge(saved)[0]

    def require_version(self, version: int) -> None:
        """Release 0.1 deletes what it cannot read, unless the store's version keeps it out."""
        if self.last.version < version:
            self.save(version)

    def _merge(self, record: bytes | None) -> tuple[Settings, list[Any]]:
        """With the fields that a later release has added, which are passed on untouched."""
        fields, known = (unseal(record) or ([], b""))[0], len(Settings._fields)
        if fields and fields[0] > VERSION:
            raise VersionError(
                f"The store has version {fields[0]}, and this kvdelta reads up to {VERSION}. Upgrade kvdelta."
            )
        if fields:
            self._last = Settings(*fields[:known])
        # Where the record is lost, the default cap must not evict what a larger one had admitted.
        found = self._last or Settings(max_bytes=max(DEFAULT_MAX_BYTES, 1.1 * Usage(self._backend).read()[0]))
        return found._replace(**self.unsaved), fields[known:]


class Usage:
    """A count of the bytes held, which crashes can leave a little off until the next sweep."""

    def __init__(self, backend: Backend, name: str = "usage") -> None:
        self._backend, self._name = backend, name

    def read(self) -> tuple[float, float]:
        """The bytes, and the time of the last sweep."""
        total, swept, *_ = _usage(self._backend.read(self._name))
        return total, swept

    def add(self, size: float, swept: float | None = None) -> tuple[float, float]:
        def change(record: bytes | None) -> bytes:
            total, last, *later_fields = _usage(record)
            return seal([total + size, last if swept is None else swept, *later_fields])

        total, last, *_ = _usage(self._backend.update(self._name, change))
        return total, last


def _usage(record: bytes | None) -> list[Any]:
    """A count that was lost reads as never swept, which makes the next writer count again."""
    opened = unseal(record)
    return opened[0] if opened else [0, -math.inf]
