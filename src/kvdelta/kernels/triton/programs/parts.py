"""Addressing a part that a table describes, and the kernels that copy parts and sum over them.

A table is rows of int64 fields, so one launch serves tensors of any shape and dtype, wherever they lie.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvdelta.kernels.triton.programs import elements
from kvdelta.kernels.triton.programs.rows import clamp, float_bits, small, typed


class Rows(NamedTuple):
    """The layout of a [heads, rows, dim] tensor. Strides and the element's `size` are in bytes."""

    address: Any
    head_stride: Any
    row_stride: Any
    heads: Any
    rows: Any
    dim: Any
    size: Any


ROWS_FIELDS = tl.constexpr(len(Rows._fields))


@triton.jit
def rows_at(at):
    return Rows(tl.load(at), tl.load(at + 1), tl.load(at + 2), small(at, 3), small(at, 4), small(at, 5), small(at, 6))


@triton.jit
def channel_address(part, channel):
    """Return the address in row 0 of a channel, which is counted through all the heads."""
    return part.address + channel // part.dim * part.head_stride + channel % part.dim * part.size


@triton.jit
def load_elements(part, address, wanted):
    if part.size == 1:
        loaded = tl.load(address.to(tl.pointer_type(tl.uint8)), wanted, 0).to(tl.int32)
    elif part.size == 2:
        loaded = tl.load(address.to(tl.pointer_type(tl.uint16)), wanted, 0).to(tl.int32)
    else:
        loaded = tl.load(address.to(tl.pointer_type(tl.int32)), wanted, 0)
    return loaded


@triton.jit
def store_elements(part, address, stored, wanted):
    """Store elements of any size. Masks choose the size, since triton 3.6 fails to compile branches here."""
    size = tl.where(wanted, part.size, 0)
    tl.store(address.to(tl.pointer_type(tl.uint8)), stored.to(tl.uint8), size == 1)
    tl.store(address.to(tl.pointer_type(tl.uint16)), stored.to(tl.uint16), size == 2)
    tl.store(address.to(tl.pointer_type(tl.int32)), stored, size == 4)


@triton.jit(do_not_specialize_on_alignment=["table"])
def copy(table, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Copy parts. A table row is the source, the target, and a page's stride with each row's page and slot."""
    own = table + tl.program_id(0) * (2 * ROWS_FIELDS + 3)
    source, target, paging = rows_at(own), rows_at(own + ROWS_FIELDS), own + 2 * ROWS_FIELDS
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    live, offset = row < source.rows, row * target.row_stride
    if tl.load(paging + 1) != 0:
        offset = tl.load(typed(paging, 1, tl.int64) + row, live, 0) * tl.load(paging)
        offset += tl.load(typed(paging, 2, tl.int64) + row, live, 0) * target.row_stride
    for first in range(0, source.heads * source.dim, COLUMNS):
        channel = first + tl.arange(0, COLUMNS)[None, :]
        inside = live & (channel < source.heads * source.dim)
        moved = load_elements(source, channel_address(source, channel) + row * source.row_stride, inside)
        store_elements(target, channel_address(target, channel) + offset, moved, inside)


@triton.jit(do_not_specialize_on_alignment=["table", "pieces", "sums"])
def sum_rows(table, pieces, sums, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Add the two sums of hashed elements, from which a digest is made, to `sums`, which is [runs, parts].

    A table's row is a part and the position of its row 0. A piece is its run, its first position and its end.
    """
    own, piece = table + tl.program_id(1) * (ROWS_FIELDS + 1), pieces + 3 * tl.program_id(0)
    part, origin = rows_at(own), small(own, ROWS_FIELDS)
    stop = tl.minimum(small(piece, 2), origin + part.rows)
    plain, weighted = tl.zeros((ROWS,), tl.uint32), tl.zeros((ROWS,), tl.uint32)
    for first in range(tl.maximum(small(piece, 1), origin), stop, ROWS):
        position = first + tl.arange(0, ROWS)[:, None]
        for start in range(0, part.heads * part.dim, COLUMNS):
            channel = start + tl.arange(0, COLUMNS)[None, :]
            inside = (position < stop) & (channel < part.heads * part.dim)
            x = load_elements(part, channel_address(part, channel) + (position - origin) * part.row_stride, inside)
            x = x.to(tl.uint32, bitcast=True) + position.to(tl.uint32) * 0x9E3779B1 + channel.to(tl.uint32) * 0x85EBCA77
            x = (x ^ x >> 16) * 0x7FEB352D
            x = (x ^ x >> 15) * 0x846CA68B
            x = tl.where(inside, x ^ x >> 16, 0)
            plain += tl.sum(x, 1)
            weighted += tl.sum(x * (x >> 15 | 1), 1)
    pair = (sums + small(piece, 0) * tl.num_programs(1) + tl.program_id(1)).to(tl.pointer_type(tl.uint32))
    tl.atomic_add(pair, tl.sum(plain, 0), sem="relaxed")
    tl.atomic_add(pair + 1, tl.sum(weighted, 0), sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["table", "sums"])
def sum_spacing(table, sums, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Compute `Kernels.spacing`. A table row is a part, its element format and the offset."""
    own = table + tl.program_id(0) * (ROWS_FIELDS + 5)
    part, element, offset = rows_at(own), elements.element_format(own + ROWS_FIELDS), small(own, ROWS_FIELDS + 4)
    mantissa, tail, _, finest = element
    total = tl.zeros((ROWS,), tl.int64)
    for first in range(0, part.rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        other = (row + part.rows - part.rows // 2) % part.rows
        for start in range(0, part.heads * part.dim, COLUMNS):
            channel = start + tl.arange(0, COLUMNS)[None, :]
            inside, at = (row < part.rows) & (channel < part.heads * part.dim), channel_address(part, channel)
            x = elements.finite_value(element, load_elements(part, at + row * part.row_stride, inside))
            y = elements.finite_value(element, load_elements(part, at + other * part.row_stride, inside))
            last_place = tl.maximum(float_bits(x) >> 23 & 255, 127 + finest + mantissa) - mantissa - tail
            term = clamp(16 * ((float_bits(x - y) >> 23 & 255) - last_place) + offset, 0, 128 * part.size)
            total += tl.sum(tl.where(inside, term, 0), 1).to(tl.int64)
    tl.store(sums + tl.program_id(0), tl.sum(total, 0))
