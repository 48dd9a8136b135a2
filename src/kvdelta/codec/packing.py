"""Packing what no predictor models with the `fast` kernels: recurrent states, and parts beyond a layer's pair."""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from kvdelta import arrays, kernels
from kvdelta.arrays import CPU, Array
from kvdelta.cache import KVCache
from kvdelta.format.frame import Chunk, PackedState, damaged
from kvdelta.kernels.elements import packable
from kvdelta.kernels.interface import Intact, Kernels
from kvdelta.kernels.reference.rows import pieces
from kvdelta.predictors.span import pack, unpack

_PIECE_ELEMENTS = 1 << 18  # A state is cut into pieces, so that threads can share it.
_NARROWEST_ROW = 16


def _others(cache: KVCache, chunks: Sequence[Chunk]) -> list[Array]:
    layers = [(index, others) for index, layer in enumerate(cache.attention) if (others := layer.others)]
    return [
        part[:, cache.held(index, chunk.start, chunk.stop)]
        for chunk in chunks
        for index, others in layers
        for part in others
    ]


def pack_others(backend: Kernels, cache: KVCache, chunks: Sequence[Chunk]) -> list[list[bytes]]:
    """Return, for each chunk, the packed streams of the parts that are not predicted."""
    streams = pack(backend, _others(cache, chunks))
    each = len(streams) // len(chunks)
    return [streams[index * each : (index + 1) * each] for index in range(len(chunks))]


def unpack_others(backend: Kernels, cache: KVCache, chunks: Sequence[Chunk]) -> Intact:
    return unpack(
        backend,
        [stream for chunk in chunks for stream in chunk.streams[len(cache.attention) :]],
        _others(cache, chunks),
    )


def _pieces(parts: Sequence[Array]) -> Iterator[Array]:
    """Yield views of contiguous state parts as `[heads, rows, dim]`, by the rule of docs/format.md, "State"."""
    for part in parts:
        flat = packable(part.reshape(-1))
        dim = part.shape[-1] if part.ndim and _NARROWEST_ROW <= part.shape[-1] <= _PIECE_ELEMENTS else 1
        if dim == 1 and len(flat) % _NARROWEST_ROW == 0:
            dim = _NARROWEST_ROW
        rows = (
            part.shape[-2]
            if part.ndim > 2 and dim == part.shape[-1] and arrays.is_float(part.dtype)
            else len(flat) // dim
        )
        heads = flat.reshape(-1, rows, dim)
        for some_heads in pieces(heads, max(_PIECE_ELEMENTS // (rows * dim), 1)):
            yield from pieces(some_heads, _PIECE_ELEMENTS // dim, 1)


def _state_parts(cache: KVCache) -> list[Array]:
    return [part for state in cache.states.values() for part in state.parts.values()]


def _digest(parts: Sequence[Array]) -> bytes:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part.reshape(-1).view(np.uint8).data)
    return hasher.digest()


def pack_states(cache: KVCache) -> PackedState | None:
    """Pack the cache's states, if it holds any. The CPU does it, since it reads every byte for the digest."""
    if not cache.holds_state:
        return None
    parts = [arrays.contiguous(arrays.to_host(part)) for part in _state_parts(cache)]
    return PackedState(_digest(parts), pack(kernels.host(kernels.select()), list(_pieces(parts))))


def unpack_states(packed: PackedState, cache: KVCache) -> None:
    targets = _state_parts(cache)
    parts = [part if part.device == CPU else np.empty(part.shape, part.dtype) for part in targets]
    if not unpack(kernels.host(kernels.select()), packed.streams, list(_pieces(parts))):
        raise damaged("a packed stream does not decode")
    if _digest(parts) != packed.digest:
        raise damaged("its state does not decode to its checksum")
    for target, part in zip(targets, parts, strict=True):
        if target is not part:
            target[...] = arrays.to_device(part, target.device)
