"""Computing and reading the side information of a `fast` stream, and addressing the elements of its part."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvdelta.kernels import fast
from kvdelta.kernels.triton.programs.parts import load_elements
from kvdelta.kernels.triton.programs.rows import small, typed

BY_COLUMN, BY_ROW, MIXED = tl.constexpr(fast.BY_COLUMN), tl.constexpr(fast.BY_ROW), tl.constexpr(fast.MIXED)
EXPECTED_STEP, ALWAYS_BY_COLUMN = tl.constexpr(fast.EXPECTED_STEP), tl.constexpr(fast.ALWAYS_BY_COLUMN)
MIN_SHARED, MIN_SPREAD = tl.constexpr(fast.MIN_SHARED), tl.constexpr(fast.MIN_SPREAD)
SLIGHT, STRONG, TOTAL = map(tl.constexpr, fast.LEANS)
TILE = tl.constexpr(32)  # Rows, and columns, that are summed at once.


class Part(NamedTuple):
    """A row of the int64 table that tells a launch about its parts. Strides and the element `size` are in bytes."""

    address: Any
    head_stride: Any
    row_stride: Any
    heads: Any
    rows: Any
    dim: Any
    size: Any
    level_bits: Any
    middle_bits: Any
    low_bytes: Any
    lanes: Any
    stream: Any  # The offsets below count from its start.
    columns_at: Any
    rows_at: Any
    low_at: Any
    states_at: Any
    end: Any


FIELDS = tl.constexpr(len(Part._fields))


@triton.jit
def own_part(parts):
    row = parts + tl.program_id(0) * FIELDS
    return Part(
        tl.load(row), tl.load(row + 1), tl.load(row + 2), small(row, 3), small(row, 4), small(row, 5),
        small(row, 6), small(row, 7), small(row, 8), small(row, 9), small(row, 10), typed(row, 11, tl.uint8),
        small(row, 12), small(row, 13), small(row, 14), small(row, 15), small(row, 16),
    )  # fmt: skip


@triton.jit
def address_of(part, index):
    """Return the address of an element, given its index in the order [heads, rows, dim]."""
    line = index // part.dim
    within = line // part.rows * part.head_stride + line % part.rows * part.row_stride
    return part.address + within + index % part.dim * part.size


@triton.jit
def _add_up(part, origin, line, lines, line_stride, length, stride):
    """Return, for a tile of a head's columns or rows, the sums of levels and the counts of levels and signs."""
    sums, counts, negatives = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
    for start in range(0, length, TILE):
        along = start + tl.arange(0, TILE)[None, :]
        inside = (line[:, None] < lines) & (along < length)
        elements = load_elements(part, origin + line[:, None] * line_stride + along * stride, inside)
        tops = elements >> 8 * part.low_bytes + part.middle_bits
        levels = tops & (1 << part.level_bits) - 1
        sums += tl.sum(levels, 1)
        counts += tl.sum((levels > 0).to(tl.int32), 1)
        negatives += tl.sum(tops >> part.level_bits & 1, 1)
    return sums.to(tl.int64), counts.to(tl.int64), negatives


@triton.jit
def _mean(sums, counts, default):
    return tl.where(counts > 0, 16 * sums // tl.maximum(counts, 1), default)


@triton.jit
def _pays(spread, offsets, shared):
    return (shared >= MIN_SHARED) & (shared * spread > offsets.to(tl.int64) * MIN_SPREAD)


@triton.jit
def measure(part, stream):
    """Write the bytes of every head, column and row, and return flags that say which the stream keeps."""
    column_spread, row_spread = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for head in range(part.heads):
        origin, total, count = part.address + head * part.head_stride, tl.zeros((), tl.int64), tl.zeros((), tl.int64)
        for first in range(0, part.rows, TILE):
            row = first + tl.arange(0, TILE)
            sums, counts, _negatives = _add_up(part, origin, row, part.rows, part.row_stride, part.dim, part.size)
            total, count = total + tl.sum(sums, 0), count + tl.sum(counts, 0)
        centre = _mean(total, count, 0)
        level = centre + 8 >> 4
        tl.store(stream + 1 + 2 * head, level.to(tl.uint8))
        tl.store(stream + 2 + 2 * head, (level >> 8).to(tl.uint8))

        for first in range(0, part.dim, TILE):
            column = first + tl.arange(0, TILE)
            sums, counts, negatives = _add_up(part, origin, column, part.dim, part.size, part.rows, part.row_stride)
            mean, rarer = _mean(sums, counts, centre), 64 * tl.minimum(negatives, part.rows - negatives)
            shape = (rarer < part.rows * SLIGHT).to(tl.int32) + (rarer < part.rows * STRONG).to(tl.int32)
            shape += (rarer < part.rows * TOTAL).to(tl.int32)
            byte = tl.minimum(tl.maximum((mean + 8 >> 4) - level + 16, 0), 31) + 32 * shape
            byte += tl.where(2 * negatives > part.rows, 128, 0)
            tl.store(stream + part.columns_at + head * part.dim + column, byte.to(tl.uint8), column < part.dim)
            column_spread += tl.sum((mean - centre) * (mean - centre), 0)

        for first in range(0, part.rows, TILE):
            row = first + tl.arange(0, TILE)
            sums, counts, _negatives = _add_up(part, origin, row, part.rows, part.row_stride, part.dim, part.size)
            offset = _mean(sums, counts, centre) - centre
            byte = tl.minimum(tl.maximum((offset + 8 >> 4) + 128, 0), 255)
            tl.store(stream + part.rows_at + head * part.rows + row, byte.to(tl.uint8), row < part.rows)
            row_spread += tl.sum(offset * offset, 0)
    by_column = (part.rows >= ALWAYS_BY_COLUMN) | _pays(column_spread, part.heads * part.dim, part.rows)
    return tl.where(by_column, BY_COLUMN, 0) + tl.where(_pays(row_spread, part.heads * part.rows, part.dim), BY_ROW, 0)


@triton.jit
def expect(part, stream, flags, index, wanted):
    """Return each element's table, and the top that its symbol 0 stands for."""
    line, head, each = index // part.dim, index // part.dim // part.rows, tl.where(wanted, flags, 0)
    by_column, by_row = each & BY_COLUMN != 0, each & BY_ROW != 0
    level = tl.load(stream + 1 + 2 * head, wanted, 0).to(tl.int32)
    level += tl.load(stream + 2 + 2 * head, wanted, 0).to(tl.int32) << 8
    column = tl.load(stream + part.columns_at + head * part.dim + index % part.dim, by_column, 16).to(tl.int32)
    level += (column & 31) - 16 + tl.load(stream + part.rows_at + line, by_row, 128).to(tl.int32) - 128
    table = 2 * tl.where(by_column, column >> 5 & 3, MIXED) + (level & 1)
    return table, (column >> 7 << part.level_bits) + level - EXPECTED_STEP
