"""What a store's traffic has shown: its hits, misses and writes, and how soon each kind of conversation comes back.

A process counts for itself, and now and then adds its counts to one record that all share.
"""

import bisect
import logging
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvdelta.errors import StoreError, VersionError
from kvdelta.io.forking import ForkAware, Lock
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import Entry
from kvdelta.store.index.records import seal, unseal

_log = logging.getLogger(__name__)

_TRAFFIC = "traffic"
AGES = [2 ** (step / 2) for step in range(4, 48)]  # In seconds, from 4 to 137 days: where each band of age ends.
_KINDS = 4
_REMEMBERED_WAITS = 20_000  # Past this many, the counts are halved, so that they follow a change in the traffic.
_PRIOR_WAITS = 20  # What a kind is assumed to be like counts for as much as this many of its own.
_PRIOR_RETURNS = 0.3
_SHARING_SECONDS = 10.0


def kind_of(turn: int, visits: int) -> int:
    """Classify a conversation: new (0), of a few turns (1), of many (2), or a prefix that is read often (3)."""
    if visits >= 2:
        return 3
    return bisect.bisect((2, 4), turn)


def band_of(age: float) -> int:
    """Return the index in `AGES` of the band that an age in seconds falls in."""
    return min(bisect.bisect(AGES, age), len(AGES) - 1)


@dataclass
class Counts:
    """The counts of a store's traffic.

    A *wait* is the time from a conversation's write, or a repeated read, until a look-up returns to it.

    Attributes:
        waiting: By kind, the tokens of the waits that have begun.
        returned: By kind and by the band of their age then, the tokens that were asked for again.
    """

    hits: int = 0
    misses: int = 0
    asked_tokens: int = 0
    found_tokens: int = 0
    since: float = math.inf  # When the first of the waits began.
    waits: float = 0.0
    waiting: NDArray[np.float64] = field(default_factory=lambda: np.zeros(_KINDS))
    returned: NDArray[np.float64] = field(default_factory=lambda: np.zeros((_KINDS, len(AGES))))
    written_bytes: int = 0

    @classmethod
    def from_record(cls, record: bytes | None) -> "Counts":
        if not (opened := unseal(record)):
            return cls()
        hits, misses, asked, found, since, waits, waiting, returned, *later = opened[0]
        tokens = np.array(waiting, float), np.array(returned, float)
        return cls(hits, misses, asked, found, since, waits, *tokens, *later[:1])

    def to_record(self) -> bytes:
        tokens = [each.round().astype(int).tolist() for each in (self.waiting, self.returned)]
        lookups = self.hits, self.misses, self.asked_tokens, self.found_tokens
        return seal([*lookups, self.since, self.waits, *tokens, self.written_bytes])

    def plus(self, other: "Counts", now: float) -> "Counts":
        """Return the sum of two sets of counts, with the waits halved if there are then too many."""
        total = Counts(**{name: own + vars(other)[name] for name, own in vars(self).items()})
        total.since = min(self.since, other.since)
        if total.waits > _REMEMBERED_WAITS:
            total.since, total.waits = (total.since + now) / 2, total.waits / 2
            total.waiting, total.returned = total.waiting / 2, total.returned / 2
        return total

    def densities(self, now: float) -> list[list[float]]:
        """Return, by kind and band of age, the most hits that a token can expect for each second that it is kept.

        That is the best ratio over every age up to which it might be kept, as in Least Hit Density (Beckmann et al.,
        2018). With no counts it falls with age, which gives LRU.
        """
        ages, weight = np.array(AGES), _PRIOR_WAITS * (self.waiting.sum() + 1) / (self.waits + 1)
        # The latest waits have had no time to end at a high age, and must not count as if they had failed to.
        returned = self.returned / np.maximum(1 - ages / 1.2 / max(now - self.since, 1), 0.25)
        usual = (returned.sum(0) + weight * _PRIOR_RETURNS / len(AGES)) / (self.waiting.sum() + weight)
        returned = returned + weight * usual
        waiting = np.maximum(self.waiting + weight, returned.sum(1) * 1.01)[:, None]
        hits = returned.cumsum(1)
        seconds = (np.diff(ages, prepend=0) * (waiting - hits + returned / 2)).cumsum(1)
        hits, seconds = (np.pad(each, ((0, 0), (1, 0))) for each in (hits, seconds))
        best = [
            ((hits[:, band + 1 :] - hits[:, band, None]) / (seconds[:, band + 1 :] - seconds[:, band, None])).max(1)
            for band in range(len(AGES))
        ]
        return list(np.stack(best, 1).tolist())


class Traffic(ForkAware):
    """This process's counts, which it adds to the store's from time to time."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, Lock()
        self._sharing = Lock()  # It is held while counts are on their way to the store, where a read would miss them.
        self._own: Counts | None = None
        self._shared_at = -math.inf
        self.watch_forks()

    def after_fork(self, in_child: bool) -> None:
        if in_child:  # The parent shares what has been counted.
            self._own, self._shared_at = None, -math.inf
            self._backend.take_written()

    def note_lookup(self, asked: int, found: int) -> None:
        with self._lock:
            own = self._own = self._own or Counts()
            own.hits, own.misses = own.hits + bool(found), own.misses + (not found)
            own.asked_tokens, own.found_tokens = own.asked_tokens + asked, own.found_tokens + found

    def note_wait(self, kind: int, tokens: int, now: float) -> None:
        with self._lock:
            own = self._own = self._own or Counts()
            own.since, own.waits = min(own.since, now), own.waits + 1
            own.waiting[kind] += tokens

    def note_return(self, kind: int, tokens: int, age: float) -> None:
        with self._lock:
            own = self._own = self._own or Counts()
            own.returned[kind, band_of(age)] += tokens

    def note_hit(self, entry: Entry, tokens: int, asked: int, now: float) -> None:
        """Count a look-up that restored so many tokens. `entry` is where it ended, as that was before the hit."""
        self.note_return(kind_of(entry.turn, entry.visits), tokens, now - entry.used)
        if entry.visits or tokens == asked:  # Otherwise the next turn is about to be written, and begins its own.
            self.note_wait(kind_of(entry.turn, entry.visits + 1), tokens, now)

    def _note_written(self) -> None:
        """Add what the storage has written since the last call to this process's counts."""
        if size := self._backend.take_written():
            with self._lock:
                own = self._own = self._own or Counts()
                own.written_bytes += size

    def is_due(self, now: float) -> bool:
        """Whether it is time to `share` the counts."""
        return self._own is not None and now - self._shared_at > _SHARING_SECONDS

    def share(self, now: float) -> None:
        """Add this process's counts to the store's. If the store is busy or fails, they wait for the next time."""
        with self._sharing:
            self._share(now)

    def _share(self, now: float) -> None:
        self._note_written()
        with self._lock:
            own, self._own, self._shared_at = self._own, None, now
        try:
            if own and self._backend.exists():
                with self._backend.impatient():
                    self._backend.update(_TRAFFIC, lambda record: Counts.from_record(record).plus(own, now).to_record())
        except (StoreError, VersionError) as error:
            _log.debug("The counts of hits and misses were not saved: %s", error)
            with self._lock:
                self._own = own and own.plus(self._own or Counts(), now)

    def read(self, now: float) -> Counts:
        """Return the store's counts, with those that this process has not shared yet."""
        self._note_written()
        with self._sharing:
            return Counts.from_record(self._backend.read(_TRAFFIC)).plus(self._own or Counts(), now)
