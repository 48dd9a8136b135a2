"""The reference for coding one floating-point element as rANS symbols, given its predicted mean and variance.

docs/format.md explains cells, fine bits and escapes. Elements are passed as their bit patterns. Those and all
other integers here are int64.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels.elements import ElementFormat
from kvdelta.kernels.reference import rans
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.tables import CELLS, SLOT_BITS


class Grid(NamedTuple):
    """For each element, the cells that the number line is cut into around its mean, and their probability table."""

    exponent: Array  # A cell is 2 ** exponent wide.
    origin: Array  # The cell of symbol 0.
    table: Array


def float_bits(x: Array) -> Array:
    return x.view(np.int32).astype(np.int64)


def two_to(exponent: Array) -> Array:
    bits: Array = ((exponent + 127) << 23).astype(np.int32)
    return bits.view(np.float32)


def _top_bit(x: Array) -> Array:
    return (float_bits(x.astype(np.float32)) >> 23) - 127


def _split(element: ElementFormat, elements: Array) -> tuple[Array, Array, Array]:
    """Return each element's sign, significand and last place's exponent. Infinities and NaNs read as large."""
    sign_bit = element.exponent + element.mantissa
    size = elements >> element.tail & ((1 << sign_bit) - 1)
    steps = np.maximum((size >> element.mantissa) - 1, 0)
    return elements >> (element.tail + sign_bit), size - (steps << element.mantissa), steps + element.finest


def value(element: ElementFormat, elements: Array) -> Array:
    """Return the float32 values of elements that are given as bit patterns."""
    if element.exponent == 8:
        return clean((elements << (32 - 8 * element.size)).astype(np.int32).view(np.float32))
    sign, significand, place = _split(element, elements)
    size = significand.astype(np.float32) * two_to(place)
    return np.where(sign, -size, size)


def nearest(element: ElementFormat, x: Array) -> Array:
    """Round float32 values to the nearest finite elements."""
    largest = float(ml_dtypes.finfo(element.dtype).max)
    return x.clip(-largest, largest).astype(element.dtype)


def lay_grid(element: ElementFormat, mean: Array, variance: Array) -> Grid:
    """Choose each element's cell width, first cell and probability table from its mean and variance."""
    mean = clean(mean)
    size = np.abs(mean)
    if not element.tail:
        # An element stands for the reals that round to it, but its cell is found by truncation. Adding half a unit in
        # the last place to the mean makes up for that.
        place = np.maximum((float_bits(size) >> 23) - 127 - element.mantissa, max(element.finest, -100))
        size = size + two_to(place - 1)
    level = (float_bits(variance.clip(2.0**-80, 2.0**60)) >> 22) - 254  # Quarter octaves of scale.
    exponent = np.maximum((level >> 2) - 2, (float_bits(size) >> 23) - 127 - 13)
    exponent = np.maximum(exponent, element.finest - 14 + element.mantissa)
    centre = np.rint(np.copysign(size, mean) * two_to(-exponent)).astype(np.int64)
    return Grid(exponent, centre - CELLS // 2, level & 3)


def _slots(cumulative: Array, grid: Grid, cell: Array, shift: Array) -> tuple[Array, Array]:
    """Return the first slot and the slot count of the aligned run of 2 ** `shift` cells that holds `cell`."""
    low = (cell >> shift << shift) - grid.origin
    start = cumulative[grid.table, low.clip(0, CELLS)]
    return start, cumulative[grid.table, (low + (1 << shift)).clip(0, CELLS)] - start


def _symbol(
    cumulative: Array, grid: Grid, slots: tuple[Array, Array], escaped: Array, active: Array
) -> tuple[Array, Array]:
    """Return the start and frequency to code. An escape takes the last slots, and padding all, at no cost."""
    escape = cumulative[grid.table, CELLS]
    start = np.where(escaped, escape, slots[0])
    frequency = np.where(escaped, (1 << SLOT_BITS) - escape, slots[1])
    return start * active, np.where(active, frequency, 1 << SLOT_BITS)


def _top_bits(bits: Array, count: Array) -> tuple[Array, Array, int]:
    """Return the start, frequency and precision of the symbol that carries the top `count` of 16 bits."""
    return bits >> (16 - count) << (16 - count), 1 << (16 - count), 16


class ElementWriter:
    """Writes one stream of elements that are `size` bytes each."""

    def __init__(self, size: int, cumulative: Array, lanes: int) -> None:
        self._size, self._cumulative, self._rans = size, cumulative.astype(np.int64), rans.Writer(lanes)
        self._escapes: list[Array] = []

    def write(self, grid: Grid, elements: Array, active: Array, element: ElementFormat) -> Array:
        """Add one element for each lane, and return `elements`, so that writing and reading share one loop."""
        sign, significand, place = _split(element, elements)
        wanted = place - grid.exponent + 16
        shift = wanted.clip(0, 30 - element.mantissa)
        position = significand << shift  # In 65536ths of a cell.
        slots = _slots(self._cumulative, grid, (position >> 16) ^ -sign, np.maximum(shift - 16, 0))
        escaped = active & ((wanted != shift) | (slots[1] == 0))
        coded = active & ~escaped
        self._escapes.append(elements[escaped])
        self._rans.push(*_symbol(self._cumulative, grid, slots, escaped, active), SLOT_BITS)
        self._rans.push(*_top_bits(position & 0xFFFF, np.maximum(16 - shift, 0) * coded))
        if element.tail:
            self._rans.push(*_top_bits(elements << (16 - element.tail) & 0xFFFF, element.tail * coded))
        return elements

    def finish(self) -> bytes:
        escapes = np.concatenate(self._escapes)
        return len(escapes).to_bytes(4, "little") + rans.to_bytes(escapes, self._size) + self._rans.finish()


class ElementReader:
    """Reads the stream that an `ElementWriter` wrote."""

    def __init__(self, size: int, cumulative: Array, lanes: int, data: bytes | memoryview) -> None:
        end = 4 + int.from_bytes(data[:4], "little") * size
        self._cumulative, self._rans = cumulative.astype(np.int64), rans.Reader(lanes, data[end:])
        self._escapes, self._used = np.append(rans.from_bytes(data[4:end], size), 0), 0

    def read(self, grid: Grid, active: Array, element: ElementFormat) -> Array:
        lanes = len(active)
        symbol = (self._cumulative[grid.table] <= self._rans.peek(lanes, SLOT_BITS)[:, None]).sum(1) - 1
        escaped = active & (symbol == CELLS)
        coded = active & ~escaped
        cell = grid.origin + symbol
        sign = (cell < 0).astype(np.int64)
        finest = element.finest - grid.exponent + 16
        size = cell ^ -sign
        spanned = np.maximum(_top_bit(size) - element.mantissa, finest - 16).clip(min=0)
        slots = _slots(self._cumulative, grid, cell, spanned)
        self._rans.pop(*_symbol(self._cumulative, grid, slots, escaped, active), SLOT_BITS)

        bits = self._rans.peek(lanes, 16)
        top = np.maximum(_top_bit(size) + 16, _top_bit(bits))
        shift = np.maximum(top - element.mantissa, finest).clip(min=0)
        self._rans.pop(*_top_bits(bits, np.maximum(16 - shift, 0) * coded))
        sign_bit = element.exponent + element.mantissa
        elements = ((size << 16 | bits) >> shift) + ((shift - finest) << element.mantissa)
        elements = elements & ((1 << sign_bit) - 1) | sign << sign_bit
        if element.tail:
            bits = self._rans.peek(lanes, 16)
            self._rans.pop(*_top_bits(bits, element.tail * coded))
            elements = elements << element.tail | bits >> (16 - element.tail)

        at = (self._used + escaped.cumsum(0) - 1).clip(0, len(self._escapes) - 1)
        self._used += int(escaped.sum())
        read: Array = np.where(escaped, self._escapes[at], elements) * active
        return read

    @property
    def finished(self) -> bool:
        return self._rans.finished and self._used == len(self._escapes) - 1
