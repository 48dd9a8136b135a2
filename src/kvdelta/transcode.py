"""A cache to chunks and back, a few chunks at a time, so that working memory does not grow with its length."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
import xxhash

from kvdelta.cache import KVCache, worst
from kvdelta.contents import Contents
from kvdelta.digests import RowDigest
from kvdelta.errors import CacheError
from kvdelta.frame import Chunk, damaged
from kvdelta.kernels.words import as_integers
from kvdelta.predictors.base import SpanCoder
from kvdelta.spans import DecodingSpan, EncodingSpan


def _chunks_per_span() -> int:
    """The coder gives each thread whole chunks."""
    threads = torch.get_num_threads()
    return min(threads * -(-4 // threads), 32)


def encode(code: SpanCoder, cache: KVCache, bounds: Sequence[int]) -> Iterator[Chunk]:
    step = _chunks_per_span()
    for at in range(0, len(bounds) - 1, step):
        span = EncodingSpan(cache, bounds[at : at + step + 1])
        code(span)
        for first, last, streams in zip(span.bounds, span.bounds[1:], span.streams, strict=False):
            yield Chunk(first, last, RowDigest(cache, first).up_to(last), streams)


def decode(code: SpanCoder, cache: KVCache, chunks: Iterable[Chunk]) -> Iterator[int]:
    """Fill in the rows of `cache` that consecutive chunks hold, and yield the end of each once it is checked."""
    remaining = iter(chunks)
    while batch := list(itertools.islice(remaining, _chunks_per_span())):
        code(DecodingSpan(cache, batch))
        for chunk in batch:
            if RowDigest(cache, chunk.start).up_to(chunk.stop) != chunk.digest:
                raise damaged(f"tokens {chunk.start} to {chunk.stop} do not decode to their checksum")
            yield chunk.stop


class Context:
    """Digests of a cache's tokens and rows up to rising positions: what a closed-loop chunk is coded against."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache

    @functools.cached_property
    def _rows(self) -> RowDigest:
        return RowDigest(self._cache, 0)

    def digest(self, stop: int) -> str:
        if self._cache.start or any(self._cache.first(layer) for layer in range(len(self._cache.keys))):
            raise CacheError(
                "This predictor needs every earlier row, and the cache lacks some. Code it whole, or use `linear`."
            )
        tokens = self._cache.tokens[:stop].numpy().astype("<u4").tobytes()
        return xxhash.xxh3_128_hexdigest(self._rows.up_to(stop) + tokens)


def narrow(contents: Contents, start: int, stop: int) -> Contents:
    """The part that lies from `start` to `stop`."""
    firsts = [min(first, stop) for first in contents.firsts]
    return with_firsts(contents, start, stop, firsts)


def join(earlier: Contents, later: Contents) -> Contents:
    """Two adjacent parts as one. Where the later has dropped rows, the earlier's are of no more use."""
    if earlier.stop != later.start:
        raise CacheError(
            f"The prefix ends at {earlier.stop}, and the frame starts at {later.start}. Pass all the tokens before it."
        )
    kinds = [(part.dtype, part.scales, [layer.shape for layer in part.layers]) for part in (earlier, later)]
    if kinds[0] != kinds[1] or (earlier.producer and later.producer and not earlier.producer.same_as(later.producer)):
        raise CacheError(
            "The prefix has other layers, scales, dtype or producer than the frame. Pass the cache that it continues."
        )
    firsts = [late if late > later.start else early for early, late in zip(earlier.firsts, later.firsts, strict=True)]
    # An engine may keep a sliding layer whole, so one part can call it full.
    layers = tuple(late if late.window else early for early, late in zip(earlier.layers, later.layers, strict=True))
    joined = with_firsts(
        dataclasses.replace(later, layers=tuple(dataclasses.replace(x, first=None) for x in layers)),
        earlier.start,
        later.stop,
        firsts,
    )
    return dataclasses.replace(joined, provenance=worst(earlier.provenance, later.provenance))


def with_firsts(contents: Contents, start: int, stop: int, firsts: list[int]) -> Contents:
    pairs = zip(contents.layers, firsts, strict=True)
    layers = tuple(dataclasses.replace(layer, first=first if first > start else None) for layer, first in pairs)
    return dataclasses.replace(contents, start=start, stop=stop, layers=layers)


def copy_rows(source: KVCache, target: KVCache) -> None:
    """Copy the rows that both hold."""
    for layer in range(len(source.keys)):
        start, stop = max(source.first(layer), target.first(layer)), min(source.stop, target.stop)
        for ours, theirs in zip(target.rows(layer, start, stop), source.rows(layer, start, stop), strict=True):
            as_integers(ours).copy_(as_integers(theirs))
