"""A cache to chunks and back, a few chunks at a time, so that working memory does not grow with its length."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from kvdelta.cache import KVCache, contents_of
from kvdelta.cache.memory import allocate
from kvdelta.cache.row_digests import digest_of, row_sums
from kvdelta.codec import packing
from kvdelta.codec.exact_span import DecodingSpan, EncodingSpan
from kvdelta.codec.lossy_span import LossySpan
from kvdelta.errors import CacheError
from kvdelta.format.frame import Chunk, damaged
from kvdelta.kernels.interface import Kernels, Sums
from kvdelta.predictors.base import SpanCoder
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.span import Span
from kvdelta.predictors.static import Static


@dataclass(frozen=True)
class Coding:
    """One pass of a predictor over one cache. With a quantiser, a chunk whose `qp` is 0 is exact, by `static`."""

    kernels: Kernels
    cache: KVCache
    predict: SpanCoder
    quantiser: Quantiser | None = None
    in_turn: bool = True  # As the predictor's trait.
    cuts_streams: bool = False

    def encode(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for batch in self.batches(chunks):
            span = self._run(self.encoding(batch))
            digests = map(digest_of, row_sums(span.cache, span.bounds, self.cache, span.sums))
            coded = zip(batch, digests, span.streams, packing.pack_others(self.kernels, self.cache, batch), strict=True)
            for chunk, digest, streams, others in coded:
                yield chunk._replace(digest=digest, streams=[*streams, *others])

    def decode(self, chunks: Iterable[Chunk]) -> Iterator[int]:
        """Fill in the rows that consecutive chunks hold, and yield the end of each once it is checked.

        On a GPU, all are checked at the end. Until then the host runs ahead, and uploads a span as the last decodes.
        """
        upload, decoded, verdicts = self.kernels.uploader(), list[Chunk](), list[Tensor]()
        for batch in self.batches(chunks):
            streams = iter(upload([stream for chunk in batch for stream in chunk.streams]))
            span = self._run(self.decoding([x._replace(streams=[next(streams) for _ in x.streams]) for x in batch]))
            span.require(
                packing.unpack_others(self.kernels, self.cache, span.chunks), "a packed stream does not decode"
            )
            decoded += (chunk._replace(streams=()) for chunk in batch)
            verdicts += span.unchecked
            if self.cache.device.type == "cpu":
                yield from self._check(decoded, verdicts, span.sums)
                decoded, verdicts = [], []
        if decoded:
            yield from self._check(decoded, verdicts, None)

    def _check(self, chunks: Sequence[Chunk], verdicts: list[Tensor], sums: Sums | None) -> Iterator[int]:
        sums = row_sums(self.cache, [chunks[0].start, *(chunk.stop for chunk in chunks)], pairs=sums)
        if verdicts and not torch.stack(verdicts).all():
            raise damaged(f"a stream does not decode between tokens {chunks[0].start} and {chunks[-1].stop}")
        for chunk, its_sums in zip(chunks, sums, strict=True):
            if digest_of(its_sums) != chunk.digest:
                raise damaged(f"tokens {chunk.start} to {chunk.stop} do not decode to their checksum")
            yield chunk.stop

    def batches(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """Runs that can share a span."""
        widths = [shape.channels for shape in self.cache.shapes]
        # A chain holds several floats for each channel of one layer, beside the streams of all. Loss needs floats too.
        weight = (
            max(8 * max(widths, default=0), sum(widths) // 2) if self.in_turn else sum(widths) << bool(self.quantiser)
        )
        count = self.kernels.chunks_at_once(weight)
        for _, alike in itertools.groupby(chunks, lambda c: (c.qp, c.reference_at is None)):
            while batch := list(itertools.islice(alike, count)):
                yield batch

    def encoding(self, batch: Sequence[Chunk], restored: KVCache | None = None) -> Span:
        """Args:
        restored: Where a lossy span may put the rows that it will decode to.
        """
        if not self.quantiser or not batch[0].qp:
            return EncodingSpan(self.kernels, self.cache, batch, self.cuts_streams)
        if restored is None:
            part = self.cache.slice(batch[0].start, batch[-1].stop)
            restored = allocate(contents_of(part), part.tokens, part.device)
        return LossySpan(self.kernels, restored, batch, self.quantiser, self.cache)

    def decoding(self, batch: Sequence[Chunk]) -> Span:
        if self.quantiser and batch[0].qp:
            return LossySpan(self.kernels, self.cache, batch, self.quantiser)
        return DecodingSpan(self.kernels, self.cache, batch)

    def layers(self, span: Span) -> Iterator[None]:
        """Each step codes one more layer."""
        exact = self.quantiser and not span.chunks[0].qp
        return Static(self.kernels).code(span) if exact else self.predict(span)

    def _run(self, span: Span) -> Span:
        span.stepwise = False
        for _ in self.layers(span):
            pass
        return span


class Context:
    """Digests of a cache's tokens, and perhaps its rows, up to rising positions: what a chunk is coded against."""

    def __init__(self, cache: KVCache, with_rows: bool) -> None:
        self._cache, self._with_rows, self._position = cache, with_rows, 0
        self._sums: Sums | int = 0

    def digest(self, stop: int) -> str:
        cache, rows = self._cache, b""
        if cache.start or (self._with_rows and any(cache.firsts)):
            raise CacheError(
                "This predictor needs every earlier row, and the cache lacks some. Code it whole, or use `linear`."
            )
        if self._with_rows:
            self._sums = sums = row_sums(cache, [self._position, stop])[0] + self._sums
            self._position, rows = stop, digest_of(sums)
        return xxhash.xxh3_128_hexdigest(rows + cache.tokens[:stop].numpy().astype("<u4").tobytes())
