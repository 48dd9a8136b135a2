"""Writing as fast as an engine computes: on several threads, and on the rung `fast` while the engine is ahead."""

import collections
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, encoder_of
from kvdelta.codec.segments import Past
from kvdelta.errors import StoreError
from kvdelta.format.frame import Chunk
from kvdelta.predictors.auto import Auto
from kvdelta.predictors.fast import Fast
from kvdelta.store.chunks import ChunkStorage, rung_of
from kvdelta.store.write import Coded

_log = logging.getLogger(__name__)


class Pace(NamedTuple):
    """What an engine lends a write, so that its saves keep up."""

    threads: Executor  # They code the chunks and save their frames.
    is_behind: Callable[[], bool]  # Whether the engine's queue of saves is in danger of overflowing.


class PacedWrite:
    """Codes one write's chunks at an engine's pace.

    Attributes:
        has_hurried: Whether any of its rows have been coded with `fast` in place of the store's own rung.
    """

    def __init__(self, pace: Pace, storage: ChunkStorage) -> None:
        self._pace, self._storage = pace, storage
        self.has_hurried = False

    def codec_now(self, usual: Codec) -> Codec:
        """Return the usual codec, or while the engine is behind, one that writes `fast` and keeps the rows exactly."""
        if rung_of(usual.prediction) == Fast.name or usual.rung.method.recomputes or not self._pace.is_behind():
            return usual
        self.has_hurried = True
        return Codec(Auto.name, bits=usual.bits)  # Its `bits` still apply to recurrent states.

    def frames(self, codec: Codec, cache: KVCache, plan: list[Chunk], past: Past | None) -> Iterator[Coded]:
        """Yield a plan's frames in order, each already saved. Closing the generator deletes those that are left."""
        stand_alone = not (codec.prediction.quantiser or codec.rung.method.needs_tokens)
        parts = [[chunk] for chunk in plan] if stand_alone else [plan]
        waiting = collections.deque(self._start(functools.partial(self._save, codec, cache, x, past)) for x in parts)
        ready = collections.deque[Coded]()
        try:
            while waiting:
                ready.extend(waiting.popleft().result())
                while ready:
                    yield ready.popleft()
        finally:
            self._discard(ready, [each for each in waiting if not each.cancel()])

    def _start(self, save: Callable[[], list[Coded]]) -> "Future[list[Coded]]":
        try:
            return self._pace.threads.submit(save)
        except RuntimeError:  # The interpreter is exiting, and waits only for the threads that are already at work.
            done = Future[list[Coded]]()
            done.set_result(save())
            return done

    def _save(self, usual: Codec, cache: KVCache, plan: list[Chunk], past: Past | None) -> list[Coded]:
        codec = self.codec_now(usual)
        blobs = encoder_of(codec).chunk_frames(cache, plan, past=past if codec is usual else None)
        return [Coded(blob, saved_as=self._storage.save(blob)) for blob in blobs]

    def _discard(self, ready: Iterable[Coded], begun: Sequence["Future[list[Coded]]"]) -> None:
        try:
            for coded in (*ready, *(coded for each in begun if not each.exception() for coded in each.result())):
                self._storage.delete(coded.saved_as)
        except StoreError as error:
            _log.info("Frames that no entry names are left for `gc`: %s", error)
