"""Floating-point elements as rANS symbols, all in int32. Any bits above an element's sign are ignored.

The element format is read at run time, so that one kernel serves every dtype. A grid is packed in one number: from the
top down, its origin, 10 bits of exponent and 2 of table.
"""

import triton
import triton.language as tl

from kvdelta.kernels import tables
from kvdelta.kernels.triton.programs import rans
from kvdelta.kernels.triton.programs.rows import clamp, clean, float_bits, nearest, small

_CELLS, _SLOT_BITS = tl.constexpr(tables.CELLS), tl.constexpr(tables.SLOT_BITS)
_SLOTS = tl.constexpr(1 << tables.SLOT_BITS)


@triton.jit
def element_format(fields):
    """Load a format's mantissa bits, tail bits, sign bit above the tail, and finest place."""
    return small(fields, 0), small(fields, 1), small(fields, 2), small(fields, 3)


@triton.jit
def _two_to(exponent):
    return (exponent + 127 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _top_bit(x):
    return (float_bits(x.to(tl.float32)) >> 23) - 127


@triton.jit
def _split(element, elements):
    mantissa, tail, sign_bit, finest = element
    size = elements >> tail & (1 << sign_bit) - 1
    steps = tl.maximum((size >> mantissa) - 1, 0)
    return elements >> tail + sign_bit & 1, size - (steps << mantissa), steps + finest


@triton.jit
def value(element, elements):
    mantissa, tail, sign_bit, _ = element
    if sign_bit - mantissa == 8:
        x = clean((elements << 31 - sign_bit - tail).to(tl.float32, bitcast=True))
    else:
        sign, significand, place = _split(element, elements)
        x = significand.to(tl.float32) * _two_to(place) * (1 - 2 * sign).to(tl.float32)
    return x


@triton.jit
def _largest(element):
    """Return the bits of the largest finite magnitude. e4m3 has no infinities, and only one NaN magnitude."""
    mantissa, _, sign_bit, _ = element
    return (1 << sign_bit) - 1 - tl.where(sign_bit - mantissa == 4, 1, 1 << mantissa)


@triton.jit
def finite_value(element, elements):
    """Return `value`, but with 0 for an infinity or a NaN, which `value` takes for a large number."""
    _, tail, sign_bit, _ = element
    return tl.where(elements >> tail & (1 << sign_bit) - 1 <= _largest(element), value(element, elements), 0.0)


@triton.jit
def rounded(element, x):
    """Return the nearest finite elements to values that are `clean`, with ties to even."""
    mantissa, tail, sign_bit, finest = element
    elements = float_bits(x)
    if tail == 0:
        place = tl.maximum((elements >> 23 & 255) - 127 - mantissa, finest)
        size = tl.where(
            x == 0.0, 0, nearest(tl.abs(x) * _two_to(-tl.maximum(place, -100))) + (place - finest << mantissa)
        )
        elements = tl.minimum(size, _largest(element)) | (elements >> 31 & 1) << sign_bit
    return elements


@triton.jit
def lay_grid(element, mean, variance):
    mantissa, tail, _, finest = element
    mean = clean(mean)
    size = tl.abs(mean)
    if tail == 0:
        size += _two_to(tl.maximum((float_bits(size) >> 23) - 127 - mantissa, tl.maximum(finest, -100)) - 1)
    level = (float_bits(clamp(variance, 2.0**-80, 2.0**60)) >> 22) - 254
    exponent = tl.maximum(tl.maximum((level >> 2) - 2, (float_bits(size) >> 23) - 127 - 13), finest - 14 + mantissa)
    centre = nearest(size * _two_to(-exponent))
    return tl.where(mean < 0.0, -centre, centre) - _CELLS // 2 << 12 | (exponent & 1023) << 2 | level & 3


@triton.jit
def _unpack(grid):
    return grid << 20 >> 22, grid >> 12, grid & 3


@triton.jit
def _slots(cumulative, origin, cell, shift):
    low = (cell >> shift << shift) - origin
    start = tl.load(cumulative + clamp(low, 0, _CELLS))
    return start, tl.load(cumulative + clamp(low + (1 << shift), 0, _CELLS)) - start


@triton.jit
def _symbol(cumulative, start, frequency, escaped, active):
    escape = tl.load(cumulative + _CELLS)
    start, frequency = tl.where(escaped, escape, start), tl.where(escaped, _SLOTS - escape, frequency)
    return tl.where(active, start, 0), tl.where(active, frequency, _SLOTS)


@triton.jit
def _top_bits(bits, dropped, coded):
    """Return the symbol that carries 16 bits but for the last `dropped`. Where not `coded`, it carries none."""
    dropped = tl.where(coded, tl.minimum(dropped, 16), 16)
    return bits >> dropped << dropped, 1 << dropped


@triton.jit
def write(job, grid, elements, active, state, stream, at):
    """Encode one step, last symbol first. Returns the new state and position, and which elements must escape."""
    mantissa, tail, _, _ = job.element
    exponent, origin, table = _unpack(grid)
    cumulative = job.cumulative + table * 256
    sign, significand, place = _split(job.element, elements)
    wanted = place - exponent + 16
    shift = clamp(wanted, 0, 30 - mantissa)
    position = significand << shift
    first, count = _slots(cumulative, origin, position >> 16 ^ -sign, tl.maximum(shift - 16, 0))
    escaped = active & ((wanted != shift) | (count == 0))
    coded = active & ~escaped
    if tail != 0:
        start, frequency = _top_bits(elements << 16 - tail & 0xFFFF, 16 - tail, coded)
        state, at = rans.push(state, start, frequency, stream, at, 16)
    start, frequency = _top_bits(position & 0xFFFF, shift, coded)
    state, at = rans.push(state, start, frequency, stream, at, 16)
    start, frequency = _symbol(cumulative, first, count, escaped, active)
    state, at = rans.push(state, start, frequency, stream, at, _SLOT_BITS)
    return state, at, escaped


@triton.jit
def read(job, grid, active, state, stream, at, end):
    """Decode one step. Returns the new state and position, the elements, and which of them escaped."""
    mantissa, tail, sign_bit, finest = job.element
    exponent, origin, table = _unpack(grid)
    cumulative = job.cumulative + table * 256
    symbol = tl.load(job.symbols + (table << _SLOT_BITS) + rans.peek(state, _SLOT_BITS)).to(tl.int32)
    escaped = active & (symbol == _CELLS)
    coded = active & ~escaped
    cell = origin + symbol
    size = cell ^ cell >> 31
    top, lowest = _top_bit(size), finest - exponent + 16
    start, frequency = _slots(cumulative, origin, cell, tl.maximum(tl.maximum(top - mantissa, lowest - 16), 0))
    start, frequency = _symbol(cumulative, start, frequency, escaped, active)
    state, at = rans.pop(state, start, frequency, stream, at, end, _SLOT_BITS)

    bits = rans.peek(state, 16)
    shift = tl.maximum(tl.maximum(tl.maximum(top + 16, _top_bit(bits)) - mantissa, lowest), 0)
    start, frequency = _top_bits(bits, shift, coded)
    state, at = rans.pop(state, start, frequency, stream, at, end, 16)
    elements = ((size << 16 | bits) >> shift) + (shift - lowest << mantissa)
    elements = elements & (1 << sign_bit) - 1 | (cell < 0).to(tl.int32) << sign_bit
    if tail != 0:
        bits = rans.peek(state, 16)
        start, frequency = _top_bits(bits, 16 - tail, coded)
        state, at = rans.pop(state, start, frequency, stream, at, end, 16)
        elements = elements << tail | bits >> 16 - tail
    return state, at, elements, escaped
