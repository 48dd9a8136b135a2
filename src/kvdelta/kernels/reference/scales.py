"""The side information of a `fast` stream: the level to expect of each head, and how its columns and rows differ."""

from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels import fast


class Scales(NamedTuple):
    """The side information, in the form in which the stream stores it."""

    heads: Array  # [heads, 1, 1]: a level.
    columns: Array | None  # [heads, 1, dim]: the usual sign in bit 7, the shape in bits 5 and 6, and an offset + 16.
    rows: Array | None  # [heads, rows, 1]: an offset + 128.


def _whole(sixteenths: Array) -> Array:
    nearest: Array = sixteenths + 8 >> 4
    return nearest


def _pays(offsets: Array, shared: int) -> bool:
    """Whether storing a byte for each offset is likely to save more than it costs, if `shared` elements use each."""
    return shared >= fast.MIN_SHARED and shared * int(np.square(offsets).sum()) > fast.MIN_SPREAD * offsets.size


def measure(tops: Array, level_bits: int) -> Scales:
    """Choose the side information for [heads, rows, dim] tops. Means omit level 0, which would drag them down."""
    _, rows, dim = tops.shape
    levels = tops & (1 << level_bits) - 1

    def mean(over: tuple[int, ...], default: Array | int) -> Array:
        count = (levels > 0).sum(over, keepdims=True)
        return np.where(count > 0, 16 * levels.sum(over, keepdims=True) // np.maximum(count, 1), default)

    head = mean((1, 2), 0)
    column, row = mean((1,), head), mean((2,), head)
    negative = (tops >> level_bits).sum(1, keepdims=True)
    shape = sum(64 * np.minimum(negative, rows - negative) < lean * rows for lean in fast.LEANS)
    column_bytes = (2 * negative > rows) * 128 + shape * 32 + (_whole(column) - _whole(head) + 16).clip(0, 31)
    return Scales(
        _whole(head),
        column_bytes if rows >= fast.ALWAYS_BY_COLUMN or _pays(column - head, rows) else None,
        (_whole(row - head) + 128).clip(0, 255) if _pays(row - head, dim) else None,
    )


def expect(scales: Scales, size: tuple[int, ...], level_bits: int) -> tuple[Array, Array]:
    """Return each element's table, and the top that its symbol 0 stands for. Tops wrap around at their width."""
    level, sign, shape = scales.heads, np.array(0), np.array(fast.MIXED)
    if scales.columns is not None:
        level, sign, shape = level + (scales.columns & 31) - 16, scales.columns >> 7, scales.columns >> 5 & 3
    if scales.rows is not None:
        level = level + scales.rows - 128
    table, origin = 2 * shape + (level & 1), (sign << level_bits) + level - fast.EXPECTED_STEP
    return np.broadcast_to(table, size).ravel(), np.broadcast_to(origin, size).ravel()
