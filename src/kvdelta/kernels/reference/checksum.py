"""The two sums of hashed elements from which a digest of rows is made (docs/format.md, "Digest of rows").

Their terms can be added in any order, so a GPU can check a cache without sending it to the host.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels.interface import Sums


def checksum(parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> Sums:
    sums = np.zeros((len(bounds) - 1, len(parts), 2), np.uint32)
    for index, part in enumerate(parts):
        heads, rows, width = part.shape
        position = np.arange(stop - rows, stop, dtype=np.uint32)
        channel = np.arange(heads * width, dtype=np.uint32).reshape(heads, 1, width)
        elements = part.view(f"u{part.dtype.itemsize}")
        # All of this arithmetic wraps at 32 bits.
        x = elements + position[:, None] * np.uint32(0x9E3779B1) + channel * np.uint32(0x85EBCA77)
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        x ^= x >> 16
        for run, (first, last) in enumerate(itertools.pairwise(bounds)):
            some = x[:, (position >= first) & (position < last)]
            sums[run, index] = some.sum(dtype=np.uint32), (some * (some >> 15 | 1)).sum(dtype=np.uint32)
    return sums
