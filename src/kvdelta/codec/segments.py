"""Coding the chunks of `sequential`, each of which continues the chunks before it in its *segment*.

A segment is consecutive chunks with one step. It needs nothing from before it, and spans no multiple of
`SEGMENT_TOKENS`, which bounds the work of a turn or a range. A chunk's `reach` says where its segment starts.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import Array
from kvdelta.cache.row_digests import digest_of, row_digest, row_sums
from kvdelta.codec import packing
from kvdelta.codec.loop import Coding
from kvdelta.errors import CacheError
from kvdelta.format.frame import SEGMENT_TOKENS, Chunk, Frame, Prediction, damaged
from kvdelta.kernels.interface import Bytes
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.fidelity import Fidelity
from kvdelta.predictors.sequential import Sequential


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
        streams, digests = self._code(batch, past, stored, fidelity)
        others = packing.pack_others(self.exact.kernels, self.exact.cache, batch)
        coded = zip(batch, digests, streams, others, strict=True)
        return [chunk._replace(digest=digest, streams=[*own, *packed]) for chunk, digest, own, packed in coded]

    def decode(self, chunks: Iterable[Chunk], past: Past) -> Iterator[int]:
        """Fill in the rows that consecutive chunks hold, and yield the end of each once it is checked.

        A chunk that the sequence leaves midway may come with an earlier `stop` and no digest, if it has no packed parts
        and the segment goes on. The next chunk is predicted from it, so that chunk's digest checks both.
        """
        for batch in _segments(chunks):
            if not batch[0].qp:
                yield from self.exact.decode(batch)
                continue
            if not packing.unpack_others(self.exact.kernels, self.exact.cache, batch):
                raise damaged("a packed stream does not decode")
            unchecked = []
            for chunk, digest in zip(batch, self._code(batch, past)[1], strict=True):
                unchecked.append(chunk.stop)
                if chunk.digest or chunk is batch[-1]:
                    if digest != chunk.digest:
                        raise damaged(f"tokens {chunk.start} to {chunk.stop} do not decode to their checksum")
                    yield from unchecked
                    unchecked.clear()

    def _code(
        self, batch: Sequence[Chunk], past: Past, stored: Sequence[Chunk] = (), fidelity: Fidelity | None = None
    ) -> tuple[list[list[Bytes]], Iterator[bytes]]:
        """Encode or decode chunks of one segment, and return their layers' streams and their digests."""
        cache, first = self.exact.cache, batch[0]
        if not first.reach:
            past = Past()
        elif not past.leads_to(self.prediction, first):
            raise CacheError(
                f"Tokens {first.start} to {first.stop} continue the chunks from position {first.origin} on, which are "
                "not at hand. Restore them from the store that holds them all."
            )
        tokens = np.concatenate([*past.tokens, cache.ids[first.start - cache.start : batch[-1].stop - cache.start]])
        with arrays.ignoring_float_errors():
            streams, sums = self.method.code(
                cache, self.prediction.stretch, tokens, past.chunks, batch, stored, fidelity
            )
        return streams, map(digest_of, row_sums(cache, [first.start, *(chunk.stop for chunk in batch)], pairs=sums))


def _segments(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    return (list(batch) for _, batch in itertools.groupby(chunks, lambda chunk: (chunk.origin, chunk.qp)))
