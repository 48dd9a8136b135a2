"""The constants and tables of the `fast` stream, which `Kernels.pack` writes. docs/format.md gives its layout.

An element is split, from its highest bit down, into its *top* (sign, exponent and first mantissa bit), a few *middle*
bits, and whole *low bytes*. Only the top is compressed. Without its sign it is the element's *level*: the logarithm of
its magnitude, in steps of about half an octave. The stream says what level to expect of each element, and the
difference is entropy-coded with a static table.
"""

import functools
import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels.elements import ElementFormat

MAX_ELEMENTS = 1 << 24  # The most elements in a part, so that an offset into its stream fits 32 bits.
MAX_SIDE = 1 << 22  # The most rows or columns in a part, so that a sum of 9-bit levels along either fits 32 bits.

SLOT_BITS = 10  # With 6 middle bits, an element takes at most 16 bits from a state, so one refill is enough.
STEPS = 32  # A symbol is `STEPS * sign + step`. The last step is never coded: it stands for all that are out of reach.
EXPECTED_STEP = 20  # So a table reaches 10 octaves below the expected level, and 5 above.
ESCAPE = 2 * STEPS - 1

RAW = 0  # The first byte of an uncompressed stream. In any other stream, that byte has these fields:
LANE_FIELD, BY_COLUMN, BY_ROW = 7, 8, 16  # The stream has `8 << (first byte & LANE_FIELD)` lanes.
MIN_LANES, MAX_LANES = 16, 256
ELEMENTS_PER_LANE = 384  # A lane wastes about 3 bytes, so this holds that cost to 0.06 bits an element.

# Thresholds by which the encoder chooses a stream's side information. It measures levels in 16ths.
MIN_SHARED = 8  # A byte for a column or a row cannot pay for itself if fewer elements than this share it.
# Such bytes pay if the elements that share one, times the mean squared offset from the head's level, exceed this.
MIN_SPREAD = 1 << 15
ALWAYS_BY_COLUMN = 64  # From this many rows on, the narrower tables alone pay for a column's byte.
# A column's shape is the number of these thresholds, in 64ths, that the share of its rarer sign falls below.
LEANS = (21, 8, 1)


class Shape(NamedTuple):
    """A Student's t distribution with `2 * tail - 1` degrees of freedom.

    `mean` and `scale` are in 16ths of the smallest magnitude that has the expected level.
    """

    mean: int
    scale: int
    tail: int


# The first four are for columns that lean more and more to one sign. The last is for a mixture of unknown columns.
# They were fitted to the keys and values of SmolLM2-135M and SmolLM3-3B.
SHAPES = (Shape(0, 34, 6), Shape(19, 28, 6), Shape(24, 14, 4), Shape(20, 6, 3), Shape(0, 33, 3))
MIXED = len(SHAPES) - 1


class Split(NamedTuple):
    """The widths of an element's fields. fp32 is coded as bf16 with two low bytes, and fp16 as fp8_e5m2 with one."""

    level_bits: int
    middle_bits: int
    low_bytes: int


def split_of(element: ElementFormat) -> Split:
    upper_bytes = 2 if element.exponent == 8 else 1
    return Split(element.exponent + 1, 8 * upper_bytes - element.exponent - 2, element.size - upper_bytes)


def lanes_for(elements: int) -> int:
    """Return the largest power of two, within the limits, that leaves each lane `ELEMENTS_PER_LANE` elements."""
    return 1 << min(max(elements // ELEMENTS_PER_LANE, MIN_LANES), MAX_LANES).bit_length() - 1


def first_byte(lanes: int, flags: int) -> int:
    return (lanes // 16).bit_length() | flags


def lanes_of(first: int) -> int:
    """Return the lane count in a stream's first byte, or 0 if the stream is raw or the byte is invalid."""
    lanes = 8 << (first & LANE_FIELD)
    return lanes if MIN_LANES <= lanes <= MAX_LANES and first <= LANE_FIELD | BY_COLUMN | BY_ROW else 0


def check_shape(part: Array) -> None:
    if part.ndim != 3 or not 0 < part.size <= MAX_ELEMENTS or max(part.shape[1:]) > MAX_SIDE:
        raise ValueError(f"A part of shape {list(part.shape)} is empty or too large, or is not [heads, rows, dim].")


@functools.cache
def frequencies() -> Array:
    """Return each symbol's slots, as int32 [2 * shapes, 64]. A shape has tables for even and odd levels."""
    return np.array([_table(shape, parity) for shape in SHAPES for parity in (0, 1)], dtype=np.int32)


def _table(shape: Shape, parity: int) -> list[int]:
    """Return one table's slots for each symbol. The arithmetic is exact, so every machine gets the same."""
    # Levels start at 1, 1.5, 2, 3, 4, 6 and so on. Their widths alternate, which is why parity has its own tables.
    starts = [(2 + level % 2) << level // 2 for level in range(parity, parity + STEPS)]
    knee = (2 * shape.tail - 1) * shape.scale**2

    def density(x: Fraction) -> int:
        return int((knee / (knee + (16 * x / starts[EXPECTED_STEP] - shape.mean) ** 2)) ** shape.tail * 2**64)

    masses = []
    for sign in (1, -1):
        for low, high in itertools.pairwise(starts):
            points = (low + Fraction((high - low) * eighths, 8) for eighths in (1, 3, 5, 7))
            masses.append((high - low) * sum(density(sign * x) for x in points))
        masses.append(0)
    # A symbol that would earn under a 16th of a slot is cheaper as an escape.
    sixteenths = [(mass << SLOT_BITS + 4) // sum(masses) for mass in masses]
    slots = [max((share + 8) // 16, 1) if share else 0 for share in sixteenths]
    slots[ESCAPE] = 1
    # Rounding leaves a few slots too many or too few. The largest symbols give or take one each.
    surplus = sum(slots) - (1 << SLOT_BITS)
    largest = sorted(range(len(slots)), key=lambda symbol: -slots[symbol])[:8]
    for symbol in itertools.islice(itertools.cycle(largest), abs(surplus)):
        slots[symbol] -= 1 if surplus > 0 else -1
    return slots
