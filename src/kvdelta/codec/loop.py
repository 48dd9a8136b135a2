"""The loop that encodes or decodes a cache a span at a time, so that working memory does not grow with length."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from kvdelta import arrays
from kvdelta.arrays import CPU, Array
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
from kvdelta.predictors.lossy.base import ResidualQuantiser
from kvdelta.predictors.lossy.fidelity import Fidelity
from kvdelta.predictors.span import Span
from kvdelta.predictors.static import Static


@dataclass(frozen=True)
class Coding:
    """One pass of a predictor over one cache. With a quantiser, a chunk whose `qp` is 0 is exact, by `static`."""

    kernels: Kernels
    cache: KVCache
    predict: SpanCoder
    quantiser: ResidualQuantiser | None = None
    sequentially: bool = True  # Whether each layer is predicted from those before it.
    cuts_streams: bool = False

    def encode(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Encode chunks. One that a fitted quantiser cannot represent comes back exact, with a `qp` of 0."""
        for batch in self.batches(chunks):
            span = self._run(self.encoding(batch))
            digests = map(digest_of, row_sums(span.cache, span.bounds, self.cache, span.sums))
            coded = zip(batch, digests, span.streams, packing.pack_others(self.kernels, self.cache, batch), strict=True)
            for (chunk, digest, streams, others), failed in zip(coded, self._failures(span), strict=True):
                if failed:
                    yield from self.encode([chunk._replace(qp=0)])
                else:
                    yield chunk._replace(digest=digest, streams=[*streams, *others])

    def _failures(self, span: Span) -> list[bool]:
        """Return for each chunk of an encoded span whether it would be restored as noise."""
        if not (self.quantiser and self.quantiser.fitted and span.chunks[0].qp):
            return [False] * len(span.chunks)
        fidelity = Fidelity(span.bounds)
        for layers in zip(self.cache.slice(span.start, span.stop).attention, span.cache.attention, strict=True):
            fidelity.add(*layers)
        return fidelity.failures()

    def decode(self, chunks: Iterable[Chunk]) -> Iterator[int]:
        """Fill in the rows that consecutive chunks hold, and yield the end of each once it is checked.

        On a GPU, all are checked at the end. Until then the host runs ahead, and uploads a span as the last decodes.
        """
        upload, decoded, intact_flags = self.kernels.uploader(), list[Chunk](), list[Array]()
        for batch in self.batches(chunks):
            streams = iter(upload([stream for chunk in batch for stream in chunk.streams]))
            span = self._run(self.decoding([x._replace(streams=[next(streams) for _ in x.streams]) for x in batch]))
            span.require(
                packing.unpack_others(self.kernels, self.cache, span.chunks), "a packed stream does not decode"
            )
            decoded += (chunk._replace(streams=()) for chunk in batch)
            intact_flags += span.unchecked
            if self.cache.array_device == CPU:
                yield from self._check(decoded, intact_flags, span.sums)
                decoded, intact_flags = [], []
        if decoded:
            yield from self._check(decoded, intact_flags, None)

    def _check(self, chunks: Sequence[Chunk], intact_flags: list[Array], sums: Sums | None) -> Iterator[int]:
        sums = row_sums(self.cache, [chunks[0].start, *(chunk.stop for chunk in chunks)], pairs=sums)
        if intact_flags and not np.stack(intact_flags).all():
            raise damaged(f"a stream does not decode between tokens {chunks[0].start} and {chunks[-1].stop}")
        for chunk, its_sums in zip(chunks, sums, strict=True):
            if digest_of(its_sums) != chunk.digest:
                raise damaged(f"tokens {chunk.start} to {chunk.stop} do not decode to their checksum")
            yield chunk.stop

    def batches(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """Split chunks into lists that are each coded as one span."""
        widths = [shape.channels for shape in self.cache.shapes]
        if self.sequentially:  # One layer needs several floats for each channel, beside the streams of all the layers.
            live_channels = max(8 * max(widths, default=0), sum(widths) // 2)
        else:  # All layers are coded at once, and a quantiser doubles what each needs.
            live_channels = sum(widths) * (2 if self.quantiser else 1)
        count = self.kernels.chunks_at_once(live_channels)
        for _, alike in itertools.groupby(chunks, lambda c: (c.qp, c.reference_at is None)):
            while batch := list(itertools.islice(alike, count)):
                yield batch

    def encoding(self, batch: Sequence[Chunk], restored: KVCache | None = None) -> Span:
        """Return the span that encodes these chunks. A lossy one writes its rows to `restored`, if given."""
        if not self.quantiser or not batch[0].qp:
            return EncodingSpan(self.kernels, self.cache, batch, self.cuts_streams)
        if restored is None:
            part = self.cache.slice(batch[0].start, batch[-1].stop)
            restored = allocate(contents_of(part), part.ids, part.array_device)
        return LossySpan(self.kernels, restored, batch, self.quantiser, self.cache)

    def decoding(self, batch: Sequence[Chunk]) -> Span:
        """Return the span that decodes these chunks into the cache."""
        if self.quantiser and batch[0].qp:
            return LossySpan(self.kernels, self.cache, batch, self.quantiser)
        return DecodingSpan(self.kernels, self.cache, batch)

    def layers(self, span: Span) -> Iterator[None]:
        """Return an iterator that codes one more layer of the span at each step."""
        exact = self.quantiser and not span.chunks[0].qp
        with arrays.ignoring_float_errors():
            steps = Static(self.kernels).code(span) if exact else self.predict(span)
        while True:
            with arrays.ignoring_float_errors():  # The caller's own arithmetic, between the steps, keeps its setting.
                if next(steps, True):
                    return
            yield

    def _run(self, span: Span) -> Span:
        span.stepwise = False
        for _ in self.layers(span):
            pass
        return span


class Context:
    """Digests what a chunk is coded against: the earlier tokens, and the earlier rows too if `with_rows`."""

    def __init__(self, cache: KVCache, with_rows: bool) -> None:
        self._cache, self._with_rows, self._position = cache, with_rows, 0
        self._sums: Sums | int = 0

    def digest(self, stop: int) -> str:
        """Return the digest of everything before position `stop`, which must not fall from call to call."""
        cache, rows = self._cache, b""
        if cache.start or (self._with_rows and any(cache.firsts)):
            raise CacheError(
                "This predictor needs every earlier row, and the cache lacks some. Code it whole, or use `linear`."
            )
        if self._with_rows:
            self._sums = sums = row_sums(cache, [self._position, stop])[0] + self._sums
            self._position, rows = stop, digest_of(sums)
        return xxhash.xxh3_128_hexdigest(rows + cache.ids[:stop].astype("<u4").tobytes())
