"""Digests of a cache's rows, by which a decoded chunk is checked and a stored one is recognised."""

from collections.abc import Sequence

import numpy as np
import xxhash
from torch import Tensor

from kvdelta import kernels
from kvdelta.cache.kvcache import KVCache
from kvdelta.kernels.interface import Sums


def row_sums(cache: KVCache, bounds: Sequence[int], others: KVCache | None = None, pairs: Sums | None = None) -> Sums:
    """Of each layer's keys and values, and then of its other parts. The sums of adjacent runs add up.

    Args:
        others: The cache that has the other parts, if not this one.
        pairs: The sums of the keys and values, if they are known.
    """
    others = cache if others is None else others
    if pairs is None:
        pairs = _sums([part for layer in cache.attention for part in layer.pair], cache.stop, bounds)
    rest = [part for layer in others.attention for part in layer.others]
    return np.concatenate([pairs, _sums(rest, others.stop, bounds)], 1) if rest else pairs


def _sums(parts: list[Tensor], stop: int, bounds: Sequence[int]) -> Sums:
    """The kernels take parts of one element size at a time."""
    sums = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32)
    for size in {part.dtype.itemsize for part in parts}:
        chosen = [index for index, part in enumerate(parts) if part.dtype.itemsize == size]
        alike, end, backend = [parts[index] for index in chosen], stop, kernels.select(device=parts[0].device)
        if backend.device != parts[0].device:  # Only the rows that are asked for are moved.
            spans = ((part, part.shape[1] - stop) for part in alike)
            alike = [x[:, max(at + bounds[0], 0) : max(at + bounds[-1], 0)].to(backend.device) for x, at in spans]
            end = bounds[-1]
        sums[:, chosen] = backend.checksum(alike, end, bounds)
    return sums


def digest_of(sums: Sums) -> bytes:
    return xxhash.xxh3_128_digest(sums.astype("<u4").tobytes())


def row_digest(cache: KVCache, start: int, stop: int) -> bytes:
    return digest_of(row_sums(cache, [start, stop])[0])
