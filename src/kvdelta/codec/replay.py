"""Chunks that keep no rows: checking that a model can recompute a cache, and restoring it by a prefill."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from kvdelta.cache import KVCache, check_token_ids, copy_rows
from kvdelta.cache.row_digests import row_digest
from kvdelta.errors import CacheError, ModelError
from kvdelta.format.frame import Chunk
from kvdelta.predictors.base import TokenCoder

if TYPE_CHECKING:
    from kvdelta.models.model import Model


def check(model: Model, cache: KVCache) -> None:
    """Raise an error unless a prefill of the cache's tokens by `model` can reproduce the cache."""
    info, made = model.current_info(), cache.producer
    if cache.states:
        raise CacheError("replay recomputes rows, and this cache has recurrent state too. Use another rung.")
    if cache.array_dtype.itemsize == 1 or (made and made.rope != info.producer(made.dtype, cache.stop).rope):
        raise CacheError("replay cannot recompute FP8 scales, or part of a longer prompt's RoPE. Use another rung.")
    if made and made.identity not in (info.identity, info.key):
        raise ModelError(
            f"Wrong model: {made.name!r} made this cache, and {model.name!r} would recompute another. Use that one."
        )
    check_token_ids(cache.ids, info.vocabulary)


def describe(cache: KVCache, start: int, stop: int, stream: bytes = b"") -> Chunk:
    return Chunk(start, stop, row_digest(cache, start, stop), [stream])


def encode(cache: KVCache, start: int, coder: TokenCoder) -> list[Chunk]:
    return [describe(cache, start, cache.stop, coder.encode(cache.ids, start))] if start < cache.stop else []


def matches(cache: KVCache, chunk: Chunk) -> bool:
    return row_digest(cache, chunk.start, chunk.stop) == chunk.digest


def recompute(model: Model, cache: KVCache, chunks: Iterable[Chunk]) -> Iterator[int]:
    """Fill in the chunks' rows by prefill, and yield each chunk's end position.

    On a CPU where `prefill.quick_products` applies, the original may have been computed with it or without. If the rows
    miss their digests with it, the prefill is repeated without.
    """
    from kvdelta.arrays.tensors import as_tensor, torch_dtype
    from kvdelta.models import prefill

    wanted = list(chunks)
    if not wanted:
        return
    loaded = model.in_dtype(torch_dtype(cache.array_dtype))
    quick = prefill.quick_products(loaded)
    ways: list[contextlib.AbstractContextManager[object]] = [quick, contextlib.nullcontext()]
    for way in ways[isinstance(quick, contextlib.nullcontext) :]:
        with way:
            fresh = prefill.run_fresh(loaded, as_tensor(cache.ids[: wanted[-1].stop]), whole=True)
        if fresh.shapes != cache.shapes:
            raise ModelError(f"Wrong model: {model.name!r} does not have this cache's layers. Use the cache's own.")
        copy_rows(fresh.slice(wanted[0].start, fresh.stop), cache)
        # A store's chunks have an empty stream, and are not worth a second prefill.
        if not wanted[0].streams[0] or all(matches(cache, chunk) for chunk in wanted):
            break
    yield from (chunk.stop for chunk in wanted)
