"""Store look-ups, which run off the scheduler's thread. A prefix counts only as far as every rank has it."""

import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, get_args

from kvdelta.cache import Producer, Provenance
from kvdelta.errors import StoreWarning, cause_of
from kvdelta.store import Store, engine_of
from kvdelta.store.entry import Step
from kvdelta.store.index.trie import cut, resume_points
from kvdelta.store.read import Match

_THREADS = 16


class Hit(NamedTuple):
    """A stored prefix that can be loaded."""

    length: int
    provenance: Provenance
    path: list[Step]  # The first rank's.


class Lookup:
    """One prompt's matches, for each provenance and rank. Until it is `done`, the other queries would block."""

    def __init__(self, matches: Mapping[Provenance, Sequence["Future[Match]"]], block: int) -> None:
        self._matches, self._block, self._began = matches, block, time.monotonic()

    @property
    def done(self) -> bool:
        return all(match.done() for ranks in self._matches.values() for match in ranks)

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def cancel(self) -> None:
        for ranks in self._matches.values():
            for match in ranks:
                match.cancel()

    def hit(self, limit: int, accepted: Provenance) -> Hit:
        """Return the longest prefix of at most `limit` tokens. Among equal ones, prefer the best provenance."""
        order = get_args(Provenance)
        hits = [self._hit(each, limit) for each in order[: order.index(accepted) + 1]]
        return max(hits, key=lambda hit: hit.length)

    def shared(self, provenance: Provenance) -> int:
        """Return how many tokens' rows are stored, whether or not a model can go on from them."""
        return min(match.shared for match in self._ranks(provenance))

    def branch(self, provenance: Provenance) -> int:
        """Return the position at which a checkpoint would have served this prompt better, or 0."""
        branch = max(match.branch or 0 for match in self._ranks(provenance))
        return branch - branch % self._block

    def resume_point(self, limit: int, provenance: Provenance) -> int:
        """Return the deepest position, up to `limit`, from which every rank can resume."""
        return self._hit(provenance, limit).length

    def keeps_reply(self, prompt_end: int, reply_end: int, provenance: Provenance) -> bool:
        """Whether the end of the reply earns a checkpoint. A rank with no window or state has no note of replies."""
        return any(match.stored.keeps_reply(prompt_end, reply_end) for match in self._ranks(provenance))

    def _ranks(self, provenance: Provenance) -> list[Match]:
        return [match.result() for match in self._matches[provenance]]

    def _hit(self, provenance: Provenance, limit: int) -> Hit:
        """Shorten the prefix until every rank can resume at its end: at a checkpoint, or else with a whole block."""
        ranks, length = self._ranks(provenance), limit
        while True:
            points = [resume_points(cut(match.path, length))[0] for match in ranks]
            reach = min(point.position for point in points)
            if reach == length and not any(point.checkpoint for point in points):
                reach -= reach % self._block
            if reach == length:
                return Hit(length, provenance, cut(ranks[0].path, length))
            length = reach


class Lookups:
    """The threads that run look-ups, and the scheduler's own handle on the store."""

    def __init__(self, store: Store, provenances: Sequence[Provenance], block: int) -> None:
        self._store, self._provenances, self._block = store, provenances, block
        self._threads = ThreadPoolExecutor(_THREADS, "kvdelta-lookup")

    def start(self, tokens: list[int], ranks: Sequence[Producer]) -> Lookup:
        submit = self._threads.submit
        matches = {each: [submit(self._match, tokens, rank, each) for rank in ranks] for each in self._provenances}
        return Lookup(matches, self._block)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._store.close()

    def _match(self, tokens: list[int], producer: Producer, provenance: Provenance) -> Match:
        try:
            return engine_of(self._store).match(tokens, producer, provenance, or_better=False)
        except Exception as error:  # No failure of a cache may stop the engine.
            warnings.warn(f"A prompt was not looked up. {cause_of(error)}", StoreWarning, stacklevel=1)
            return Match([], None)
