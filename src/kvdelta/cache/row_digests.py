"""Digests of a cache's rows, by which a decoded chunk is checked and a stored one is recognised."""

from collections.abc import Sequence

import numpy as np
import xxhash

from kvdelta import arrays, kernels
from kvdelta.arrays import Array
from kvdelta.cache.kvcache import KVCache
from kvdelta.kernels.interface import Sums, rows_between


def row_sums(cache: KVCache, bounds: Sequence[int], others: KVCache | None = None, pairs: Sums | None = None) -> Sums:
    """Return the checksums of each run of positions between `bounds`, as [runs, parts, 2].

    The parts are each layer's keys and values, and then the layers' other parts. The sums of adjacent runs add up.

    Args:
        others: The cache to take the other parts from, if it is not `cache`.
        pairs: The sums of the keys and values, if a kernel has already computed them.
    """
    others = cache if others is None else others
    if pairs is None:
        pairs = _sums([part for layer in cache.attention for part in layer.pair], cache.stop, bounds)
    rest = [part for layer in others.attention for part in layer.others]
    return np.concatenate([pairs, _sums(rest, others.stop, bounds)], 1) if rest else pairs


def _sums(parts: list[Array], stop: int, bounds: Sequence[int]) -> Sums:
    """Checksum parts that end at position `stop`. The kernels take parts of one element size at a time."""
    sums = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32)
    for size in {part.dtype.itemsize for part in parts}:
        chosen = [index for index, part in enumerate(parts) if part.dtype.itemsize == size]
        alike, end, backend = [parts[index] for index in chosen], stop, kernels.select(device=parts[0].device)
        if backend.device != parts[0].device:  # Only the rows that are asked for are moved.
            alike = [
                arrays.to_device(rows_between(part, stop, bounds[0], bounds[-1]), backend.device) for part in alike
            ]
            end = bounds[-1]
        sums[:, chosen] = backend.checksum(alike, end, bounds)
    return sums


def digest_of(sums: Sums) -> bytes:
    return xxhash.xxh3_128_digest(sums.astype("<u4").tobytes())


def row_digest(cache: KVCache, start: int, stop: int) -> bytes:
    """Return the digest of the cache's rows from position `start` to `stop`."""
    return digest_of(row_sums(cache, [start, stop])[0])
