"""Decoding a path in the trie to a cache: in new memory, in the caller's, or piece by piece."""

import dataclasses
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kvdelta import kernels
from kvdelta.arrays import CPU, Array, Device
from kvdelta.cache import KVCache, contents_of, copy_rows, worst
from kvdelta.cache.buffer import Buffer, NoRoom
from kvdelta.cache.memory import allocate
from kvdelta.codec import Codec, decoder_of
from kvdelta.codec.segments import Past
from kvdelta.errors import KVDeltaError, StoreError
from kvdelta.format.contents import Contents
from kvdelta.format.frame import CHUNK_TOKENS, Chunk, Frame, damaged
from kvdelta.store import snapshots, states
from kvdelta.store.backends.remote import THREADS
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import Checkpoint, Entry, Step, token_array_of
from kvdelta.store.frames import (
    Damage,
    Fault,
    decode_alone,
    fetch_attachment,
    fetch_current,
    fetch_current_rows,
    fetch_frame,
    obtain_profile,
    restore_alone,
)
from kvdelta.store.index import windows
from kvdelta.store.index.trie import Trie, cut, length_of, resume_points, tokens_of
from kvdelta.store.segments import DamagedPast, rows_at_once, segment_of

_FETCHERS = 4
_SCRATCH_CHUNKS = 4


class _Ahead(NamedTuple):
    """How far fetching runs ahead of decoding."""

    chunks: int
    remote_bytes: int  # On a remote store it runs further, up to this many bytes.


_FAR = _Ahead(12, 128 << 20)
_NEAR = _Ahead(3, 12 << 20)  # A stream runs beside an engine's batches, which a burst of transfers would stall.


def _alike(a: Entry, b: Entry) -> bool:
    """Whether two neighbouring chunks can be decoded in one call."""
    return a.coding == b.coding and ((a.lacks_windows and b.lacks_windows) or not (a.gaps or b.gaps))


def _adjacent(sources: Iterable[windows.Source]) -> list[list[windows.Source]]:
    """Group sources into runs in which each starts where the one before it stops."""
    runs: list[list[windows.Source]] = []
    for source in sources:
        if not runs or runs[-1][-1].stop != source.start:
            runs.append([])
        runs[-1].append(source)
    return runs


def _inherit(whole: KVCache, part: Contents) -> None:
    """Make a cache at least as inexact as a part that has been put in it."""
    whole.provenance, whole.quantised = worst(whole.provenance, part.provenance), max(whole.quantised, part.quantised)


class Restoration:
    """Decodes the rows of one path from position `start` on.

    A chunk is decoded whole, unless the path leaves it within a run of its segment. One that would spill out of the
    caller's memory, or that goes to a stream, is decoded in a small scratch buffer. Where a chunk needs all those
    before it, that buffer holds the whole path. For segments it holds a long run, since each run scans its past again.
    """

    def __init__(
        self,
        codec: Codec,
        storage: ChunkStorage,
        path: Sequence[Step],
        device: Device | None = None,
        start: int = 0,
        into: Buffer | None = None,
        is_outdated: Callable[[int], bool] = lambda _: False,
    ) -> None:
        """After a failure, `is_outdated(position)` says whether the path has changed there, which ends the restore."""
        self._is_outdated, self.outdated = is_outdated, False
        self._codec, self._storage, self._path, self._start = codec, storage, path, start
        wanted = [step.entry for step in path if step.stop > start]
        self._looks_back = any(entry.looks_back for entry in wanted)
        self._origin = self._reached = wanted[0].start if wanted and not self._looks_back else 0
        self._steps = [step for step in path if step.stop > self._origin]
        self._tokens = tokens_of(path)
        on_device = all(step.entry.decodes_on_gpu for step in self._steps)
        self._device = kernels.select(device=device).device if device and on_device else CPU
        self._buffer, self._lent = into, into is not None
        in_segments = [entry for entry in wanted if entry.reach is not None]
        self._scratch_rows = max([_SCRATCH_CHUNKS * CHUNK_TOKENS, *map(rows_at_once, in_segments)])
        self._past = Past()  # The last run's chunks, and those before them in their segment.
        self._decodes_in_place = into is None or (
            not (self._looks_back or in_segments) and into.suits_kernels(self._device)
        )
        self._scratch: Buffer | None = None
        self._reference: tuple[str, KVCache] | None = None
        self._held: dict[int, Contents] = {}  # What each decoded run holds, by its start.
        self._fault: Fault | None = None
        self._bad_checkpoints: list[Fault] = []
        self.length = 0  # How far a model can go on from what `result` or `stream` gave.

    @property
    def faults(self) -> list[Fault]:
        return [*filter(None, [self._fault]), *self._bad_checkpoints]

    @property
    def reached(self) -> int:
        """The position up to which rows have been decoded."""
        return self._reached

    def borrow(self, cache: KVCache, count: int) -> None:
        """Copy the rows of the first `count` steps from a cache that has the same bits, instead of decoding them."""
        self._reached = length_of(self._path[:count])
        self._held[0] = contents_of(cache.slice(0, self._reached))
        copy_rows(cache.slice(0, self._reached), self._view(self._held[0], self._tokens[: self._reached]))

    def decode(self, *, ahead: bool = True) -> Fault | None:
        """Decode up to the first bad chunk, and return its fault, if any.

        Fetching `ahead` takes threads, which an exiting process cannot start.
        """
        for piece in self._pieces(_FAR if ahead else None):
            copy_rows(piece, self._view(contents_of(piece), piece.ids))
        return self._fault

    def result(self) -> KVCache | None:
        """Return as much of what was decoded as a model can resume from."""
        snapshot = self._find_end()
        rows = self.rows(self.length)
        if rows and snapshot is not None:
            return snapshots.completed(rows, snapshot.to(rows.array_device))
        return rows

    def stream(self) -> Iterator[KVCache]:
        """Yield each chunk's rows, and then the checkpoint if one is needed. Use it instead of `decode`."""
        self._decodes_in_place = False
        yield from self._pieces(_NEAR)
        if not self.outdated and (snapshot := self._find_end()) is not None:
            yield snapshot

    def rows(self, length: int | None = None) -> KVCache | None:
        """Return the rows that were decoded, up to position `length` if that is given."""
        if (length := self._reached if length is None else length) <= self._start:
            return None
        runs = itertools.pairwise([*sorted(start for start in self._held if start < length), length])
        parts = [self._held[start].narrow(max(start, self._start), stop) for start, stop in runs if stop > self._start]
        return self._view(functools.reduce(Contents.join, parts), self._tokens[self._start : length])

    def _find_end(self) -> KVCache | None:
        """Set `length` to the deepest sound resume point, and return the checkpoint there, if it needs one."""
        for position, entry, checkpoint in resume_points(cut(self._path, self._reached)):
            self.length = position if position > self._start else 0
            if not (self.length and entry and checkpoint):
                break
            if (snapshot := self.snapshot(entry, checkpoint)) is not None:
                return snapshot
        return None

    def snapshot(self, entry: Entry, checkpoint: Checkpoint) -> KVCache | None:
        """Return the windows and states of a checkpoint on the path, or None after adding to `faults`."""
        try:
            frame = fetch_attachment(self._storage, checkpoint)
            for chunks in list(self._held.values())[:1]:
                snapshots.check_matches(chunks, frame.header.contents)
            snapshot = states.restored(decode_alone(self._codec, self._storage, frame))
        except KVDeltaError as error:
            self._bad_checkpoints.append(Fault(entry, error, checkpoint))
            return None
        if checkpoint.first is None:
            return snapshot.slice(max(snapshot.start, self._start), snapshot.stop)
        return self._with_windows(snapshot, max(checkpoint.first, self._start))

    def _with_windows(self, bare: KVCache, first: int) -> KVCache | None:
        """Return a snapshot with its windows' rows from `first` on added, or None after adding to `faults`."""
        sources = windows.sources(self._path, first, bare.stop)
        low = min(first, *(each.start for each in sources))
        contents = snapshots.windows_from(contents_of(bare.without_states()), low)
        whole = allocate(contents, self._tokens[low : bare.stop])
        for coding, group in itertools.groupby(sources, lambda each: each.piece and each.piece.coding):
            for run in _adjacent(group):
                if fault := self._decode_pieces(run, whole) if coding else self._copy_from_chunks(run, whole):
                    self._bad_checkpoints.append(fault)
                    return None
        whole.states = bare.states
        return whole.slice(first, whole.stop)

    def _decode_pieces(self, run: Sequence[windows.Source], whole: KVCache) -> Fault | None:
        """Decode adjacent pieces of windows in place, as few calls as their predictions allow."""
        frames, done = list[Frame](), 0
        try:
            for _, _, entry, piece in run:
                assert piece
                done = len(frames)
                frames.append(fetch_current_rows(self._storage, entry, piece))
                snapshots.check_matches(contents_of(whole), frames[-1].header.contents)
            done = 0
            for prediction, group in itertools.groupby(frames, lambda each: each.header.prediction):
                alike = list(group)
                obtain_profile(self._storage, alike[0])
                view, last = whole.slice(alike[0].bounds[0], alike[-1].bounds[-1]), alike[-1].header.contents
                for _ in decoder_of(self._codec).chunks(view, prediction, (each.chunk(0) for each in alike)):
                    done += 1
                _inherit(whole, last)
        except KVDeltaError as error:
            return Fault(run[done].entry, error, run[done].piece)
        return None

    def _copy_from_chunks(self, run: Sequence[windows.Source], whole: KVCache) -> Fault | None:
        """Fill in the rows of the windows that the path's own chunks hold."""
        start = max(run[0].start, whole.start)
        chunks = Restoration(self._codec, self._storage, cut(self._path, run[-1].stop), start=start)
        if fault := chunks.decode(ahead=False):
            return fault
        if rows := chunks.rows():
            copy_rows(rows, whole)
            _inherit(whole, contents_of(rows))
        return None

    def _pieces(self, ahead: _Ahead | None) -> Iterator[KVCache]:
        """Decode, and yield the rows that are not in place. Each piece lasts until the next is asked for."""
        steps = [step for step in self._steps if step.stop > self._reached]
        entries = [step.entry for step in steps]
        frames = self._fetch_ahead(entries, ahead) if ahead else (self._fetch(entry) for entry in entries)
        try:
            for run in self._runs(steps):
                yield from self._decode(run, itertools.islice(frames, len(run)))
        except NoRoom:
            raise
        except KVDeltaError as error:
            failure = error
        else:
            return
        finally:
            frames.close()
        origin = next((step.entry.origin for step in steps if step.stop > self._reached), self._reached)
        self.outdated = not isinstance(failure, StoreError) and self._is_outdated(origin)
        if self.outdated:
            return
        for step in (step for step in steps if step.stop > self._reached):  # One at a time, to find the bad one.
            try:
                if isinstance(failure, StoreError):
                    raise failure
                entry, frame = fetch_current(self._storage, step.entry)
                if entry.stop < step.stop:
                    raise Damage("its end has just been removed")
                yield from self._decode([step._replace(entry=entry)], iter([frame]))
            except NoRoom:
                raise
            except KVDeltaError as error:
                self._fault = Fault(error.entry if isinstance(error, DamagedPast) else step.entry, error)
                return

    def _in_place(self, step: Step) -> bool:
        """Whether a chunk can be decoded straight into the result.

        Its unused rows must not reach the caller's memory.
        """
        spills = self._lent and (step.entry.start < self._start or step.entry.stop > step.stop)
        return self._decodes_in_place and not spills

    def _runs(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        """Group the steps into runs of adjacent chunks that can be decoded in one call."""
        for in_place, group in itertools.groupby(steps, self._in_place):
            run = list[Step]()
            for step in group:
                if run and not self._goes_on(run, step.entry, in_scratch=not (in_place or self._looks_back)):
                    yield run
                    run = []
                run.append(step)
            yield run

    def _goes_on(self, run: Sequence[Step], entry: Entry, *, in_scratch: bool) -> bool:
        """Whether a chunk can be decoded in the same call as the run before it."""
        last = run[-1]
        if not _alike(last.entry, entry):
            return False
        if entry.reach:
            return not in_scratch or entry.stop - run[0].entry.start <= self._scratch_rows
        has_room = entry.reach is None and last.entry.reach is None and len(run) < _SCRATCH_CHUNKS
        return last.stop == last.entry.stop and (has_room or not in_scratch)

    def _fetch(self, entry: Entry) -> Frame:
        return fetch_frame(self._storage, entry)

    def _fetch_ahead(self, entries: Sequence[Entry], limit: _Ahead) -> Generator[Frame, None, None]:
        """Yield the entries' frames in order, while other threads fetch the next ones."""
        ahead, fetchers = limit.chunks, _FETCHERS
        if self._storage.backend.is_remote and entries:
            ahead = min(max(limit.remote_bytes // max(entry.size for entry in entries), ahead), 4 * THREADS)
            fetchers = min(ahead, THREADS)
        pool, pending = ThreadPoolExecutor(fetchers), deque[Future[Frame]]()
        try:
            for entry in entries:
                pending.append(pool.submit(self._fetch, entry))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _chunk(self, step: Step, frame: Frame) -> Chunk:
        """Return a frame's chunk, with the rows of its reference if it is a delta."""
        if not step.entry.reference:
            return frame.chunk(0)
        key, id_ = step.entry.reference
        if self._reference is None or self._reference[0] != id_:
            entry = Trie(self._storage.backend).find(key, id_)
            self._reference = id_, restore_alone(self._codec, self._storage, entry)
        return frame.chunk(0)._replace(reference=self._reference[1])

    def _chunks(self, run: Sequence[Step], frames: Iterator[Frame]) -> Iterator[Chunk]:
        """Yield a run's chunks, each but the last only as far as the path follows it, and keep them as the past."""
        for step, frame in zip(run, frames, strict=True):
            chunk = self._chunk(step, frame)
            if chunk.reach and not self._past.leads_to(frame.header.prediction, chunk):
                raise damaged(f"the chunk at token {chunk.start:,} does not continue those before it")
            self._past, own = self._past.then_frame(frame, step.stop), frame.header.contents
            held = self._held[run[0].entry.start]
            provenance, quantised = worst(held.provenance, own.provenance), max(held.quantised, own.quantised)
            if (provenance, quantised) != (held.provenance, held.quantised):
                self._held[run[0].entry.start] = dataclasses.replace(held, provenance=provenance, quantised=quantised)
            yield chunk if step is run[-1] or step.stop == chunk.stop else chunk._replace(stop=step.stop, digest=b"")

    def _decode(self, run: Sequence[Step], frames: Iterator[Frame]) -> Iterator[KVCache]:
        """Decode one run, and yield the rows of each chunk that was not decoded in place."""
        first, start, stop = next(frames), run[0].entry.start, run[-1].entry.stop
        header, bare, in_place = first.header, run[0].entry.lacks_windows, self._in_place(run[0])
        frames, left = itertools.chain([first], frames), [i for i, x in enumerate(run[:-1], 1) if x.stop < x.entry.stop]
        if left and any(layer.packed_parts for layer in header.contents.layers):  # Those parts decode only whole.
            for low, high in itertools.pairwise([0, *left, len(run)]):
                yield from self._decode(run[low:high], itertools.islice(frames, high - low))
            return
        obtain_profile(self._storage, first)
        if run[0].entry.reach and not self._past.leads_to(header.prediction, first.chunk(0)):
            self._past = segment_of(self._storage, cut(self._path, start))
        firsts = [stop if bare and layer.window else layer.first or 0 for layer in header.contents.layers]
        held = header.contents.with_firsts(start, stop, firsts)
        self._held[start] = held = dataclasses.replace(held, quantised=stop) if header.prediction.quantiser else held
        contents = held.with_firsts(0, stop, firsts) if run[0].entry.looks_back else held
        last = run[-1].entry
        tokens = np.concatenate([self._tokens[contents.start : last.start], token_array_of(last.tokens)])
        view = self._view(contents, tokens) if in_place else self._scratch_view(contents, tokens)
        decoded = decoder_of(self._codec).chunks(view, header.prediction, self._chunks(run, frames), self._past)
        for step, _ in zip(run, decoded, strict=True):
            self._reached = step.stop
            if not in_place and step.stop > self._start:
                yield view.slice(max(step.entry.start, self._start), step.stop)

    def _new_buffer(self, like: Contents, most_rows: float) -> Buffer:
        """Allocate room for the path's rows. A sliding layer gets room only as far as the chunks hold its rows."""
        entries, limit = [step.entry for step in self._steps], self._origin + most_rows
        stop = max(entry.stop for entry in entries)
        window_stop = max((entry.stop for entry in entries if not entry.lacks_windows), default=0)
        return Buffer.new(like, self._origin, int(min(stop, limit)), int(min(window_stop, limit)), self._device)

    def _view(self, contents: Contents, tokens: Array) -> KVCache:
        self._buffer = self._buffer or self._new_buffer(contents, math.inf)
        return self._buffer.view(contents, tokens)

    def _scratch_view(self, contents: Contents, tokens: Array) -> KVCache:
        rows = math.inf if self._looks_back else self._scratch_rows
        self._scratch = self._scratch or self._new_buffer(contents, rows)
        return (self._scratch if self._looks_back else self._scratch.moved(contents.start)).view(contents, tokens)
