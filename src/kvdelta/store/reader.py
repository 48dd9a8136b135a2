"""From a path in the trie to a cache."""

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvdelta import transcode
from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.contents import Contents
from kvdelta.errors import FrameError, KVDeltaError, ProfileError
from kvdelta.frame import Frame, damaged
from kvdelta.store import profiles
from kvdelta.store.entry import Entry
from kvdelta.store.shelves import Shelves
from kvdelta.store.trie import Step, cut, length_of, resumable

_FETCHERS, _FETCHED_AHEAD = 4, 12


class Fault(NamedTuple):
    entry: Entry
    error: KVDeltaError

    @property
    def lasting(self) -> bool:
        """Whether the chunk itself is of no more use, as opposed to its server or this host having failed."""
        return isinstance(self.error, FrameError | ProfileError)


def _tokens(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, "<u4").astype(np.int64))


def _runs(path: Sequence[Step]) -> Iterator[list[Step]]:
    """Steps that can be decoded together: one ends where the next starts, and they were coded alike."""
    run: list[Step] = []
    for step in path:
        last = run[-1] if run else None
        if last and (
            last.stop < last.entry.stop or last.entry.coding != step.entry.coding or step.entry.gaps or last.entry.gaps
        ):
            yield run
            run = []
        run.append(step)
    if run:
        yield run


class Restoration:
    """Decodes the steps of one path into one buffer, which has room for the unused ends of their chunks."""

    def __init__(self, codec: Codec, shelves: Shelves, path: Sequence[Step]) -> None:
        self._codec, self._shelves, self._path = codec, shelves, path
        self._tokens = torch.cat([_tokens(entry.tokens)[: stop - entry.start] for entry, stop in path])
        self._buffer: KVCache | None = None
        self._held: dict[int, Contents] = {}  # What each decoded entry holds, by its start.
        self._reached = 0

    def borrow(self, cache: KVCache, count: int) -> None:
        """Take the first `count` steps' rows from a whole cache that has the same bits, instead of decoding them."""
        self._reached = length_of(self._path[:count])
        self._held[0] = Contents.of(cache.slice(0, self._reached))
        transcode.copy_rows(cache.slice(0, self._reached), self._allocate(self._held[0]))

    def decode(self, *, ahead: bool = True) -> Fault | None:
        """Go as far as the chunks are sound. Fetching `ahead` takes threads, which an exiting process cannot start."""
        steps = [step for step in self._path if step.stop > self._reached]
        entries = [step.entry for step in steps]
        frames = self._fetch_ahead(entries) if ahead else (self._fetch(entry) for entry in entries)
        try:
            for run in _runs(steps):
                self._decode(run, itertools.islice(frames, len(run)))
        except KVDeltaError as error:
            failure = error
        else:
            return None
        finally:
            frames.close()
        for step in (step for step in steps if step.stop > self._reached):  # One at a time, to find the bad one.
            try:
                if not Fault(step.entry, failure).lasting:
                    raise failure
                self._decode([step], iter([self._fetch(step.entry)]))
            except KVDeltaError as error:
                return Fault(step.entry, error)
        return None

    def result(self, *, to_resume: bool = True) -> KVCache | None:
        """What was decoded, or as much of it as a model can go on from."""
        path = cut(self._path, self._reached)
        length = length_of(resumable(path) if to_resume else path)
        if not length:
            return None
        stops = [*sorted(start for start in self._held if start < length), length]
        parts = [transcode.narrow(self._held[start], start, stop) for start, stop in itertools.pairwise(stops)]
        return self._view(functools.reduce(transcode.join, parts), self._tokens[:length])

    def _fetch(self, entry: Entry) -> Frame:
        blob = self._shelves.fetch(entry.blob)
        if blob is None:
            raise damaged("it is missing, or no longer matches its checksum")
        frame = Frame(blob)
        if frame.bounds != [entry.start, entry.stop] or frame.chunks()[0].digest.hex() != entry.digest:
            raise damaged("it is not the chunk that the index names")
        return frame

    def _fetch_ahead(self, entries: Sequence[Entry]) -> Generator[Frame, None, None]:
        pool, pending = ThreadPoolExecutor(_FETCHERS), deque[Future[Frame]]()
        try:
            for entry in entries:
                pending.append(pool.submit(self._fetch, entry))
                if len(pending) > _FETCHED_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _decode(self, run: Sequence[Step], frames: Iterator[Frame]) -> None:
        first, start = next(frames), run[0].entry.start
        header = first.header
        if header.prediction.profile:
            profiles.obtain(self._shelves.backend, header.prediction.profile)
        self._allocate(header.contents)
        stop = run[-1].entry.stop
        self._held[start] = transcode.with_firsts(header.contents, start, stop, header.contents.firsts)
        contents = transcode.with_firsts(
            header.contents, 0, stop, [layer.first or 0 for layer in header.contents.layers]
        )
        view = self._view(contents, torch.cat([self._tokens[:start], *(_tokens(step.entry.tokens) for step in run)]))
        chunks = (frame.chunks()[0] for frame in itertools.chain([first], frames))
        for step, _ in zip(run, self._codec.decompress_chunks(view, header.prediction, chunks), strict=True):
            self._reached = step.stop

    def _allocate(self, like: Contents) -> KVCache:
        if self._buffer is None:
            room = max(step.entry.stop for step in self._path)
            whole = transcode.with_firsts(like, 0, room, [0] * len(like.layers))
            self._buffer = whole.allocate(torch.zeros(room, dtype=torch.int64))
        return self._buffer

    def _view(self, contents: Contents, tokens: Tensor) -> KVCache:
        buffer = self._allocate(contents)
        rows = [
            part for layer, first in enumerate(contents.firsts) for part in buffer.rows(layer, first, contents.stop)
        ]
        return contents.assemble(tokens, rows)
