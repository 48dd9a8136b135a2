"""From a path in the trie to a cache."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta import kernels
from kvdelta.cache import KVCache, assemble, contents_of, copy_rows
from kvdelta.cache.memory import allocate_slots
from kvdelta.codec import Codec, decoder_of
from kvdelta.errors import FrameError, KVDeltaError, LimitError, StoreError
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Chunk, Frame, damaged
from kvdelta.store import profiles, snapshots
from kvdelta.store.chunks import ChunkStorage, written_at
from kvdelta.store.entry import Checkpoint, Entry, later_release, token_tensor_of
from kvdelta.store.trie import Step, Trie, cut, length_of, resume_points, tokens_of

_FETCHERS, _FETCHED_AHEAD = 4, 12


class Damage(FrameError):
    """Proof that a stored chunk is of no use to anyone. Nothing else lets a reader or a writer remove one."""

    def __init__(self, cause: str) -> None:
        super().__init__(*damaged(cause).args)


class Fault(NamedTuple):
    entry: Entry
    error: KVDeltaError
    checkpoint: Checkpoint | None = None  # The one that failed, if the entry's own chunk did not.

    @property
    def proven(self) -> bool:
        """As opposed to a later release, a missing profile, or a failure of the server or of this host."""
        return isinstance(self.error, Damage)


def _parsed(storage: ChunkStorage, name: str) -> tuple[Frame, list[Chunk]]:
    if written_at(name) is None:
        raise later_release(f"a chunk named {name!r}")
    blob = storage.fetch(name)
    if blob is None:
        raise Damage("it is missing, or no longer matches its checksum")
    try:
        frame = Frame(blob)
        return frame, frame.chunks()
    except (FrameError, LimitError) as error:  # It is just as it was written, so its writer knew another format.
        raise later_release(f"a chunk that this kvdelta cannot parse ({error})") from error


def fetch_frame(storage: ChunkStorage, entry: Entry) -> Frame:
    frame, chunks = _parsed(storage, entry.blob)
    if [(chunk.start, chunk.stop, chunk.digest.hex()) for chunk in chunks] != [(entry.start, entry.stop, entry.digest)]:
        raise Damage("it is not the chunk that the index names")
    return frame


def fetch_current(storage: ChunkStorage, entry: Entry) -> tuple[Entry, Frame]:
    """Like `fetch_frame`, but follows a chunk that has been coded again since `entry` was read."""
    while True:
        try:
            return entry, fetch_frame(storage, entry)
        except Damage:
            current = Trie(storage.backend).find(entry.key, entry.id)
            if current is None or current.blob == entry.blob:
                raise
            entry = current


def fetch_checkpoint(storage: ChunkStorage, checkpoint: Checkpoint) -> Frame:
    frame, _ = _parsed(storage, checkpoint.blob)
    if frame.bounds[-1] != checkpoint.position:
        raise Damage("it is not the checkpoint that the index names")
    return frame


def obtain_profile(storage: ChunkStorage, frame: Frame) -> None:
    if digest := frame.header.prediction.profile:
        profiles.obtain(storage.backend, digest)


def restore_alone(codec: Codec, storage: ChunkStorage, entry: Entry | None) -> KVCache:
    """The rows of a reference."""
    if entry is None:
        raise Damage("the chunk that it is a delta against is gone")
    entry, frame = fetch_current(storage, entry)
    if not entry.stands_alone:
        raise damaged("the chunk that it is a delta against has been coded again")
    return decode_alone(codec, storage, frame)


def decode_alone(codec: Codec, storage: ChunkStorage, frame: Frame) -> KVCache:
    obtain_profile(storage, frame)
    return decoder_of(codec).restore(frame)


def _alike(a: Entry, b: Entry) -> bool:
    return a.coding == b.coding and ((a.lacks_windows and b.lacks_windows) or not (a.gaps or b.gaps))


def _runs(path: Sequence[Step]) -> Iterator[list[Step]]:
    """Steps that can be decoded together: one ends where the next starts, and they were coded alike."""
    run: list[Step] = []
    for step in path:
        last = run[-1] if run else None
        if last and (last.stop < last.entry.stop or not _alike(last.entry, step.entry)):
            yield run
            run = []
        run.append(step)
    if run:
        yield run


class Restoration:
    """Decodes the steps of one path into one buffer, which has room for the unused ends of their chunks."""

    def __init__(
        self, codec: Codec, storage: ChunkStorage, path: Sequence[Step], device: torch.device | None = None
    ) -> None:
        self._codec, self._storage, self._path = codec, storage, path
        self._tokens = tokens_of(path)
        self._reference: tuple[str, KVCache] | None = None
        on_device = device and all(step.entry.decodes_on_gpu for step in path)
        self._device = kernels.select(device=device).device if on_device else None
        self._buffer: list[list[Tensor]] | None = None  # Each part of each layer.
        self.bad_checkpoints: list[Fault] = []
        self._held: dict[int, Contents] = {}  # What each decoded entry holds, by its start.
        self._reached = 0

    def borrow(self, cache: KVCache, count: int) -> None:
        """Take the first `count` steps' rows from a whole cache that has the same bits, instead of decoding them."""
        self._reached = length_of(self._path[:count])
        self._held[0] = contents_of(cache.slice(0, self._reached))
        copy_rows(cache.slice(0, self._reached), self._view(self._held[0], self._tokens[: self._reached]))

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
                if isinstance(failure, StoreError):
                    raise failure
                entry, frame = fetch_current(self._storage, step.entry)
                if entry.stop < step.stop:
                    raise Damage("its end has just been removed")
                self._decode([step._replace(entry=entry)], iter([frame]))
            except KVDeltaError as error:
                return Fault(step.entry, error)
        return None

    def result(self) -> KVCache | None:
        """As much of what was decoded as a model can go on from. A checkpoint that fails gives way to an earlier."""
        for position, entry, checkpoint in resume_points(cut(self._path, self._reached)):
            rows = self.rows(position)
            if not (rows and entry and checkpoint):
                return rows
            try:
                snapshot = decode_alone(self._codec, self._storage, fetch_checkpoint(self._storage, checkpoint))
                return snapshots.completed(rows, snapshot)
            except KVDeltaError as error:
                self.bad_checkpoints.append(Fault(entry, error, checkpoint))
        return None

    def rows(self, length: int | None = None) -> KVCache | None:
        """The rows that were decoded, or the first of them."""
        if not (length := self._reached if length is None else length):
            return None
        stops = [*sorted(start for start in self._held if start < length), length]
        parts = [self._held[start].narrow(start, stop) for start, stop in itertools.pairwise(stops)]
        return self._view(functools.reduce(Contents.join, parts), self._tokens[:length])

    def _fetch(self, entry: Entry) -> Frame:
        return fetch_frame(self._storage, entry)

    def _chunk(self, step: Step, frame: Frame) -> Chunk:
        if not step.entry.reference:
            return frame.chunk(0)
        key, id_ = step.entry.reference
        if self._reference is None or self._reference[0] != id_:
            self._reference = id_, restore_alone(self._codec, self._storage, Trie(self._storage.backend).find(key, id_))
        return frame.chunk(0)._replace(reference=self._reference[1])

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
        obtain_profile(self._storage, first)
        stop, bare = run[-1].entry.stop, run[0].entry.lacks_windows
        firsts = [stop if bare and layer.window else layer.first or 0 for layer in header.contents.layers]
        held = header.contents.with_firsts(start, stop, firsts)
        self._held[start] = dataclasses.replace(held, quantised=stop) if header.prediction.quantiser else held
        contents = header.contents.with_firsts(0, stop, firsts)
        view = self._view(
            contents, torch.cat([self._tokens[:start], *(token_tensor_of(step.entry.tokens) for step in run)])
        )
        chunks = map(self._chunk, run, itertools.chain([first], frames))
        for step, _ in zip(run, decoder_of(self._codec).chunks(view, header.prediction, chunks), strict=True):
            self._reached = step.stop

    def _allocate(self, like: Contents) -> list[list[Tensor]]:
        """A sliding layer gets room only as far as the chunks hold its rows."""
        room = max(step.entry.stop for step in self._path)
        window_room = max((step.entry.stop for step in self._path if not step.entry.lacks_windows), default=0)
        sized = like.with_firsts(0, room, [room - window_room if layer.window else 0 for layer in like.layers])
        parts = iter(allocate_slots(sized.slots, self._device))
        return [[next(parts) for _ in range(len(layer.parts) or 2)] for layer in like.layers]

    def _view(self, contents: Contents, tokens: Tensor) -> KVCache:
        if self._buffer is None:
            self._buffer = self._allocate(contents)
        layers = zip(self._buffer, contents.firsts, strict=True)
        return assemble(contents, tokens, [part[:, first : contents.stop] for parts, first in layers for part in parts])
