"""The side information of a `fast` stream: the level to expect of each head, and how its columns and rows differ."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.kernels import fast


class Scales(NamedTuple):
    """The side information, in the form in which the stream stores it."""

    heads: Tensor  # [heads, 1, 1]: a level.
    columns: Tensor | None  # [heads, 1, dim]: the usual sign in bit 7, the shape in bits 5 and 6, and an offset + 16.
    rows: Tensor | None  # [heads, rows, 1]: an offset + 128.


def _whole(sixteenths: Tensor) -> Tensor:
    return sixteenths + 8 >> 4


def _pays(offsets: Tensor, shared: int) -> bool:
    """Whether storing a byte for each offset is likely to save more than it costs, if `shared` elements use each."""
    return shared >= fast.MIN_SHARED and shared * int(offsets.square().sum()) > fast.MIN_SPREAD * offsets.numel()


def measure(tops: Tensor, level_bits: int) -> Scales:
    """Choose the side information for [heads, rows, dim] tops. Means omit level 0, which would drag them down."""
    _, rows, dim = tops.shape
    levels = tops & (1 << level_bits) - 1

    def mean(over: tuple[int, ...], default: Tensor | int) -> Tensor:
        count = (levels > 0).sum(over, keepdim=True)
        return torch.where(count > 0, 16 * levels.sum(over, keepdim=True) // count.clamp(min=1), default)

    head = mean((1, 2), 0)
    column, row = mean((1,), head), mean((2,), head)
    negative = (tops >> level_bits).sum(1, keepdim=True)
    shape = sum(64 * torch.minimum(negative, rows - negative) < lean * rows for lean in fast.LEANS)
    column_bytes = (2 * negative > rows) * 128 + shape * 32 + (_whole(column) - _whole(head) + 16).clamp(0, 31)
    return Scales(
        _whole(head),
        column_bytes if rows >= fast.ALWAYS_BY_COLUMN or _pays(column - head, rows) else None,
        (_whole(row - head) + 128).clamp(0, 255) if _pays(row - head, dim) else None,
    )


def expect(scales: Scales, size: torch.Size, level_bits: int) -> tuple[Tensor, Tensor]:
    """Return each element's table, and the top that its symbol 0 stands for. Tops wrap around at their width."""
    level, sign, shape = scales.heads, torch.tensor(0), torch.tensor(fast.MIXED)
    if scales.columns is not None:
        level, sign, shape = level + (scales.columns & 31) - 16, scales.columns >> 7, scales.columns >> 5 & 3
    if scales.rows is not None:
        level = level + scales.rows - 128
    table, origin = 2 * shape + (level & 1), (sign << level_bits) + level - fast.EXPECTED_STEP
    return table.expand(size).flatten(), origin.expand(size).flatten()
