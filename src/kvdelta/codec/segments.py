"""Coding the chunks of `sequential`, each of which continues the chunks before it in its *segment*.

A segment is consecutive chunks with one step. It needs nothing from before it, and spans no multiple of
`SEGMENT_TOKENS`, which bounds the work of a turn or a range. A chunk's `reach` says where its segment starts.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import Array
from kvdelta.cache.row_digests import digest_of, row_digest, row_sums
from kvdelta.codec import packing
from kvdelta.codec.loop import Coding
from kvdelta.errors import CacheError
from kvdelta.format.frame import SEGMENT_TOKENS, Chunk, Frame, Prediction, damaged
from kvdelta.kernels import tasks
from kvdelta.kernels.interface import Bytes, Sums
from kvdelta.kernels.tasks import Task
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.fidelity import Fidelity
from kvdelta.predictors.sequential import Sequential

T = TypeVar("T")


@dataclass(frozen=True)
class Past:
    """The stored chunks that come before some position, back to the start of their segment. It may be empty.

    They stand for the earlier rows, so neither an encoder nor a decoder needs those.
    """

    prediction: Prediction | None = None
    chunks: tuple[Chunk, ...] = ()
    tokens: tuple[Array, ...] = ()  # Each chunk's ids.

    @classmethod
    def within(cls, frame: Frame, index: int) -> "Past":
        """Return what a frame holds of the past of its chunk `index`."""
        if not frame.header.prediction.in_segments:
            return cls()
        chunk = frame.chunk(index)
        return cls().then_frame(frame, chunk.start, chunk.origin)

    def then(self, prediction: Prediction, chunk: Chunk, tokens: Array) -> "Past":
        """Return the past after one more chunk. It is empty if that chunk cannot be continued."""
        if not chunk.qp or (chunk.reach and not self.leads_to(prediction, chunk)):
            return Past()
        kept = self if chunk.reach else Past()
        return Past(prediction, (*kept.chunks, chunk), (*kept.tokens, tokens))

    def then_frame(self, frame: Frame, stop: int, start: int = 0) -> "Past":
        """Return the past after a frame of any rung, as far as position `stop`, which may lie inside a chunk."""
        past, first = self, frame.bounds[0]
        if not frame.header.prediction.in_segments:
            return Past()
        for index in frame.holding(start, stop):
            chunk = frame.chunk(index)
            chunk = chunk._replace(stop=min(chunk.stop, stop))
            past = past.then(frame.header.prediction, chunk, frame.tokens[chunk.start - first : chunk.stop - first])
        return past

    def up_to(self, stop: int) -> "Past":
        """Return the part that comes before position `stop`."""
        chunks = tuple(each._replace(stop=min(each.stop, stop)) for each in self.chunks if each.start < stop)
        tokens = tuple(ids[: each.stop - each.start] for each, ids in zip(chunks, self.tokens, strict=False))
        return Past(self.prediction, chunks, tokens) if chunks else Past()

    def leads_to(self, prediction: Prediction, chunk: Chunk) -> bool:
        """Whether these are the chunks before `chunk` in its segment, as far as their positions and coding tell."""
        if not self.prediction or dataclasses.replace(self.prediction, model=prediction.model) != prediction:
            return False
        first, last = self.chunks[0], self.chunks[-1]
        return (first.start, last.stop, last.qp) == (chunk.origin, chunk.start, chunk.qp)


def planned(chunks: Iterable[Chunk], qp: int, prediction: Prediction, past: Past | None) -> Iterator[Chunk]:
    """Give consecutive chunks their step and reach. They continue `past` if they can. With None, each stands alone."""
    origin = None
    for chunk in chunks:
        chunk = chunk._replace(qp=qp)
        if origin is None and past and past.chunks:
            continuing = chunk._replace(reach=chunk.start - past.chunks[0].start)
            origin = continuing.origin if past.leads_to(prediction, continuing) else None
        if past is None or origin is None or origin // SEGMENT_TOKENS != (chunk.stop - 1) // SEGMENT_TOKENS:
            origin = chunk.start
        yield chunk._replace(reach=chunk.start - origin)


@dataclass(frozen=True)
class SegmentCoding:
    """One pass of `sequential` over one cache, a segment at a time. `exact` codes the chunks whose `qp` is 0."""

    exact: Coding
    method: Sequential
    quantiser: Quantiser
    prediction: Prediction

    def recut(self, stored: Past, start: int) -> Chunk:
        """Return one chunk that holds a segment's last tokens, from `start` on. The cache has their restored rows.

        It codes the very numbers of `stored`, so nothing is quantised again, and later chunks can still continue it.
        """
        first, last = stored.chunks[0], stored.chunks[-1]
        wanted = Chunk(start, last.stop, qp=last.qp, reach=start - first.start)
        (chunk,) = self._encoded([wanted], stored.up_to(start), stored.chunks)
        if chunk.digest != row_digest(self.exact.cache, start, last.stop):
            raise damaged(f"tokens {start} to {last.stop} do not decode to the same rows when they are coded again")
        return chunk

    def encode(self, chunks: Iterable[Chunk], past: Past) -> Iterator[Chunk]:
        """Encode consecutive chunks from `planned`.

        Those that would be restored as noise are kept exactly, and a new segment starts after them.
        """
        for batch in _segments(chunks):
            fidelity = Fidelity([batch[0].start, *(chunk.stop for chunk in batch)])
            coded = self._encoded(batch, past, fidelity=fidelity)
            failed = [*fidelity.failures(), True, False]  # The last two end the searches below.
            first = failed.index(True)
            after = failed.index(False, first)
            yield from coded[:first]
            yield from self.exact.encode(chunk._replace(qp=0, reach=0) for chunk in batch[first:after])
            yield from self.encode(planned(batch[after:], batch[0].qp, self.prediction, Past()), Past())

    def _encoded(
        self, batch: Sequence[Chunk], past: Past, stored: Sequence[Chunk] = (), fidelity: Fidelity | None = None
    ) -> list[Chunk]:
        unchecked = list[Array]()
        streams, sums = self._finish(self._code(batch, past, unchecked, stored, fidelity))
        _require(unchecked)
        others = packing.pack_others(self.exact.kernels, self.exact.cache, batch)
        coded = zip(batch, self._digests(batch, sums), streams, others, strict=True)
        return [chunk._replace(digest=digest, streams=[*own, *packed]) for chunk, digest, own, packed in coded]

    def decode(self, chunks: Iterable[Chunk], past: Past) -> Iterator[int]:
        """Fill in the rows that consecutive chunks hold, and yield the end of each once it is checked.

        A chunk that the sequence leaves midway may come with an earlier `stop` and no digest, if it has no packed parts
        and the segment goes on. The next chunk is predicted from it, so that chunk's digest checks both.
        """
        for is_lossy, alike in itertools.groupby(chunks, lambda chunk: bool(chunk.qp)):
            if not is_lossy:
                yield from self.exact.decode(alike)
            elif self.exact.kernels.name == "triton":
                yield from self._decode_on_gpu(_segments(alike), past)
            else:
                for batch in _segments(alike):
                    self._unpack_others(batch, [])
                    yield from _checked(batch, self._digests(batch, self._finish(self._code(batch, past, []))[1]))

    def _decode_on_gpu(self, segments: Iterator[list[Chunk]], past: Past) -> Iterator[int]:
        """Decode several segments in each launch. The host runs ahead of the device, and checks them all at the end."""
        upload, decoded, unchecked = self.exact.kernels.uploader(), list[Chunk](), list[Array]()
        while some := list(itertools.islice(segments, self.method.segments_at_once)):
            streams = iter(upload([stream for batch in some for chunk in batch for stream in chunk.streams]))
            some = [[x._replace(streams=[next(streams) for _ in x.streams]) for x in batch] for batch in some]
            self._finish(tasks.together(self._code(batch, past, unchecked) for batch in some))
            self._unpack_others(chunks := [chunk for batch in some for chunk in batch], unchecked)
            decoded += (chunk._replace(streams=()) for chunk in chunks)
        digests = self._digests(decoded, None)
        _require(unchecked)
        for batch in _segments(decoded):
            yield from _checked(batch, itertools.islice(digests, len(batch)))

    def _unpack_others(self, chunks: Sequence[Chunk], unchecked: list[Array]) -> None:
        if not isinstance(intact := packing.unpack_others(self.exact.kernels, self.exact.cache, chunks), bool):
            unchecked.append(intact)
        elif not intact:
            raise damaged("a packed stream does not decode")

    def _finish(self, task: Task[T]) -> T:
        with arrays.ignoring_float_errors():
            return tasks.finish(task, self.exact.kernels.run)

    def _digests(self, chunks: Sequence[Chunk], sums: Sums | None) -> Iterator[bytes]:
        return map(digest_of, row_sums(self.exact.cache, [chunks[0].start, *(x.stop for x in chunks)], pairs=sums))

    def _code(
        self,
        batch: Sequence[Chunk],
        past: Past,
        unchecked: list[Array],
        stored: Sequence[Chunk] = (),
        fidelity: Fidelity | None = None,
    ) -> Task[tuple[list[list[Bytes]], Sums | None]]:
        """Return the task that encodes or decodes chunks of one segment. See `Sequential.code`."""
        cache, first = self.exact.cache, batch[0]
        if not first.reach:
            past = Past()
        elif not past.leads_to(self.prediction, first):
            raise CacheError(
                f"Tokens {first.start} to {first.stop} continue the chunks from position {first.origin} on, which are "
                "not at hand. Restore them from the store that holds them all."
            )
        tokens = np.concatenate([*past.tokens, cache.ids[first.start - cache.start : batch[-1].stop - cache.start]])
        return self.method.code(cache, self.prediction.stretch, tokens, past.chunks, batch, unchecked, stored, fidelity)


def _require(unchecked: Sequence[Array]) -> None:
    """Wait for a GPU's answers to whether streams were intact. Scans of one launch share an answer."""
    if unchecked and not np.stack(list({id(each): each for each in unchecked}.values())).all():
        raise damaged("a stream of a segment does not decode")


def _checked(batch: Sequence[Chunk], digests: Iterable[bytes]) -> Iterator[int]:
    """Yield the end of each of a segment's chunks, once it or a later one has been found to have the right digest."""
    waiting = []
    for chunk, digest in zip(batch, digests, strict=True):
        waiting.append(chunk.stop)
        if chunk.digest or chunk is batch[-1]:
            if digest != chunk.digest:
                raise damaged(f"tokens {chunk.start} to {chunk.stop} do not decode to their checksum")
            yield from waiting
            waiting.clear()


def _segments(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    return (list(batch) for _, batch in itertools.groupby(chunks, lambda chunk: (chunk.origin, chunk.qp)))
