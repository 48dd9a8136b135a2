"""The records that all users of a store share besides the trie: its settings, and a running count of its bytes."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvdelta.errors import UsageError, VersionError
from kvdelta.io import units
from kvdelta.predictors.rung import Rung
from kvdelta.store.backends.base import Backend
from kvdelta.store.index.records import later_release, seal, unseal
from kvdelta.store.maintenance.eviction import POLICIES

VERSION = 3  # The one that is written, and the latest that is read.
DEFAULT_MAX_BYTES = 10_000_000_000
SETTINGS = "settings"


class Settings(NamedTuple):
    version: int = VERSION
    max_bytes: float = DEFAULT_MAX_BYTES
    ttl: float = math.inf
    policy: str = "predictive"
    ladder: Sequence[str] = ()
    upgraded: bool = False  # Whether the conversations that earlier versions wrote have all been given marks.

    def check_known(self) -> None:
        """Raise `VersionError` if the policy or the ladder is unknown. The store can then be read, but not written."""
        if self.policy not in POLICIES:
            raise later_release(f"the eviction policy {self.policy!r}")
        for rung in self.ladder:
            try:
                Rung.parse(rung)
            except UsageError:
                raise later_release(f"the rung {rung!r} in its ladder") from None


def _checked(ladder: Sequence[str] | None) -> list[str] | None:
    """Return a ladder as a list of rungs in their usual spelling, or raise `UsageError` if it is not valid."""
    if ladder is None:
        return None
    rungs = [Rung.parse(text.strip()) for text in (ladder.split(",") if isinstance(ladder, str) else ladder) if text]
    for rung in rungs:
        rung.check_writes_frames()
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


def _upgraded(rung: str) -> str:
    """Return a rung of a saved ladder, or if it is no longer offered, the one that has taken its place."""
    return re.sub(r"^layerwise(?=@[^/]*$)", "sequential", rung.removesuffix("/transform"))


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
            "max_bytes": None if max_bytes is None else units.cap_setting("max_bytes", max_bytes),
            "ttl": None if ttl is None else units.duration_setting("ttl", ttl),
            "policy": policy,
            "ladder": _checked(ladder),
        }
        self.unsaved: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
        self._last: Settings | None = None

    @property
    def last(self) -> Settings:
        """The settings as they were when last read."""
        return (self._last or Settings())._replace(**self.unsaved)

    def read(self) -> Settings:
        """Return the settings, and change nothing in the store."""
        return self._parse(self._backend.read(SETTINGS))[0]._replace(**self.unsaved)

    def save(self, *, with_choices: bool = True, upgraded: bool = False) -> Settings:
        """Raise the store to this release's version, which shuts older ones out, and replace a lost record.

        Args:
            with_choices: Whether to record this user's choices too.
            upgraded: Whether to record that the upgrade is complete.
        """
        choices = self.unsaved if with_choices else {}

        def change(record: bytes | None) -> bytes:
            settings, later_fields = self._parse(record)
            done = upgraded or (settings.upgraded and unseal(record) is not None)
            return seal([*settings._replace(version=VERSION, upgraded=done, **choices), *later_fields])

        saved = self._backend.update(SETTINGS, change)
        self.unsaved = {} if with_choices else self.unsaved
        return self._parse(saved)[0]._replace(**self.unsaved)

    def _parse(self, record: bytes | None) -> tuple[Settings, list[Any]]:
        """Return the saved settings, and the fields that a later release has added, to be passed on untouched."""
        fields, known = (unseal(record) or ([], b""))[0], len(Settings._fields)
        if fields and fields[0] > VERSION:
            raise VersionError(
                f"The store has version {fields[0]}, and this kvdelta reads up to {VERSION}. Upgrade kvdelta."
            )
        if fields:
            saved = Settings(*fields[:known])
            self._last = saved._replace(ladder=[_upgraded(rung) for rung in saved.ladder])
        # Where the record is lost, the default cap must not evict what a larger one had admitted.
        found = self._last or Settings(max_bytes=max(DEFAULT_MAX_BYTES, 1.1 * Usage(self._backend).read()[0]))
        return found, fields[known:]


class Usage:
    """A count of the bytes held, which crashes can leave a little off until the next sweep."""

    def __init__(self, backend: Backend, name: str = "usage") -> None:
        self._backend, self._name = backend, name

    def read(self) -> tuple[float, float]:
        """Return the bytes held, and the time of the last sweep."""
        total, swept, *_ = _usage(self._backend.read(self._name))
        return total, swept

    def add(self, size: float, swept: float | None = None) -> tuple[float, float]:
        """Add to the count, record the time of a sweep if one is given, and return both as `read` does."""

        def change(record: bytes | None) -> bytes:
            total, last, *later_fields = _usage(record)
            return seal([total + size, last if swept is None else swept, *later_fields])

        total, last, *_ = _usage(self._backend.update(self._name, change))
        return total, last


def _usage(record: bytes | None) -> list[Any]:
    """Parse the count's record. A lost one reads as never swept, which makes the next writer count again."""
    opened = unseal(record)
    return opened[0] if opened else [0, -math.inf]
