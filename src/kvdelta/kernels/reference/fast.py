"""The reference encoder and decoder of a `fast` stream. `kvdelta.kernels.fast` explains the terms.

Elements are interleaved over the lanes, in the order [heads, rows, dim]. A lane's state holds, from its lowest bit up,
the next element's middle bits, that element's slot in its table, and the rest.
"""

from collections.abc import Sequence

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels import fast
from kvdelta.kernels.elements import FORMAT_OF, as_integers
from kvdelta.kernels.fast import ESCAPE, SLOT_BITS, STEPS, Split
from kvdelta.kernels.reference import scales
from kvdelta.kernels.reference.rans import LOWEST_STATE, from_bytes, to_bytes
from kvdelta.kernels.reference.rows import pieces


class _Malformed(Exception):
    pass


class _Fields:
    """Hands out a stream's numbers in order."""

    def __init__(self, stream: bytes | memoryview) -> None:
        self.left = memoryview(stream)

    def take(self, count: int, size: int) -> Array:
        if count * size > len(self.left):
            raise _Malformed
        data, self.left = self.left[: count * size], self.left[count * size :]
        return from_bytes(data, size)


def _low_bits(x: Array, count: int) -> Array:
    return x & (1 << count) - 1


def _starts() -> Array:
    starts: Array = fast.frequencies().cumsum(1) - fast.frequencies()
    return starts


def pack(parts: Sequence[Array]) -> list[bytes]:
    return [write(part, fast.lanes_for(part.size)) for part in parts]


def write(part: Array, lanes: int) -> bytes:
    fast.check_shape(part)
    split = fast.split_of(FORMAT_OF[part.dtype])
    elements = _low_bits(as_integers(part).astype(np.int64), 8 * part.itemsize)
    uppers = elements >> 8 * split.low_bytes
    side = scales.measure(uppers >> split.middle_bits, split.level_bits)
    flags = fast.BY_COLUMN * (side.columns is not None) + fast.BY_ROW * (side.rows is not None)
    fields = [
        bytes([fast.first_byte(lanes, flags)]),
        to_bytes(side.heads, 2),
        *(to_bytes(offsets, 1) for offsets in (side.columns, side.rows) if offsets is not None),
        to_bytes(elements, split.low_bytes) if split.low_bytes else b"",
        _encode(uppers.flatten(), *scales.expect(side, part.shape, split.level_bits), split, lanes),
    ]
    return min(bytes([fast.RAW]) + to_bytes(elements, part.itemsize), b"".join(fields), key=len)


def _encode(uppers: Array, tables: Array, origins: Array, split: Split, lanes: int) -> bytes:
    """Return the rANS states and the 16-bit units after them. rANS is last in, first out, so this runs backwards."""
    relative = _low_bits((uppers >> split.middle_bits) - origins, split.level_bits + 1)
    symbols = STEPS * (relative >> split.level_bits) + np.minimum(_low_bits(relative, split.level_bits), STEPS - 1)
    symbols = np.where(fast.frequencies()[tables, symbols] > 0, symbols, ESCAPE)
    starts, frequencies = _starts()[tables, symbols], fast.frequencies()[tables, symbols]

    states, units, taken = np.full(lanes, LOWEST_STATE), [], SLOT_BITS + split.middle_bits
    for first in reversed(range(0, len(uppers), lanes)):
        upper, symbol, start, frequency = (x[first : first + lanes] for x in (uppers, symbols, starts, frequencies))
        state = states[: len(upper)]
        full = state >> 32 - taken >= frequency
        units += [upper[symbol == ESCAPE], state[full] & 0xFFFF]
        state = np.where(full, state >> 16, state)
        state = (state // frequency << SLOT_BITS) + state % frequency + start
        states[: len(upper)] = state << split.middle_bits | _low_bits(upper, split.middle_bits)
    return to_bytes(states, 4) + to_bytes(np.concatenate(units[::-1]), 2)


def unpack(streams: Sequence[bytes | memoryview], parts: Sequence[Array]) -> bool:
    try:
        for stream, part in zip(streams, parts, strict=True):
            fast.check_shape(part)
            fields = _Fields(stream)
            as_integers(part)[...] = _read(fields, part).reshape(part.shape)
            if fields.left:
                raise _Malformed
    except _Malformed:
        return False
    return True


def _read(fields: _Fields, part: Array) -> Array:
    first, (heads, rows, dim) = int(fields.take(1, 1)[0]), part.shape
    if first == fast.RAW:
        return fields.take(part.size, part.itemsize)
    split, lanes = fast.split_of(FORMAT_OF[part.dtype]), fast.lanes_of(first)
    if not lanes:
        raise _Malformed
    side = scales.Scales(
        fields.take(heads, 2).reshape(heads, 1, 1),
        fields.take(heads * dim, 1).reshape(heads, 1, dim) if first & fast.BY_COLUMN else None,
        fields.take(heads * rows, 1).reshape(heads, rows, 1) if first & fast.BY_ROW else None,
    )
    low = fields.take(part.size, split.low_bytes) if split.low_bytes else 0
    uppers = _decode(fields, *scales.expect(side, part.shape, split.level_bits), split, lanes)
    return uppers << 8 * split.low_bytes | low


def _decode(fields: _Fields, tables: Array, origins: Array, split: Split, lanes: int) -> Array:
    """Return each element's top and middle bits. Any higher bits are overflow, which the caller drops."""
    starts, frequencies = _starts(), fast.frequencies()
    states, uppers = fields.take(lanes, 4), []
    for table, origin in zip(pieces(tables, lanes), pieces(origins, lanes), strict=True):
        state = states[: len(table)]
        middle, slot = _low_bits(state, split.middle_bits), _low_bits(state >> split.middle_bits, SLOT_BITS)
        symbol = (starts[table] <= slot[:, None]).sum(1) - 1
        state = frequencies[table, symbol] * (state >> SLOT_BITS + split.middle_bits) + slot - starts[table, symbol]
        needs_word, escaped = state < LOWEST_STATE, symbol == ESCAPE
        state[needs_word] = state[needs_word] << 16 | fields.take(int(needs_word.sum()), 2)
        upper = origin + (symbol // STEPS << split.level_bits) + symbol % STEPS << split.middle_bits | middle
        upper[escaped] = fields.take(int(escaped.sum()), 2)
        states[: len(table)] = state
        uppers.append(upper)
    if (states != LOWEST_STATE).any():
        raise _Malformed
    return np.concatenate(uppers)
