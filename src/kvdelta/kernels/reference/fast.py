"""The reference encoder and decoder of a `fast` stream. `kvdelta.kernels.fast` explains the terms.

Elements are interleaved over the lanes, in the order [heads, rows, dim]. A lane's state holds, from its lowest bit up,
the next element's middle bits, that element's slot in its table, and the rest.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvdelta.kernels import fast
from kvdelta.kernels.elements import FORMAT_OF, as_integers
from kvdelta.kernels.fast import ESCAPE, SLOT_BITS, STEPS, Split
from kvdelta.kernels.reference import scales
from kvdelta.kernels.reference.rans import LOWEST_STATE, from_bytes, to_bytes


class _Malformed(Exception):
    pass


class _Fields:
    """Hands out a stream's numbers in order."""

    def __init__(self, stream: bytes | memoryview) -> None:
        self.left = memoryview(stream)

    def take(self, count: int, size: int) -> Tensor:
        if count * size > len(self.left):
            raise _Malformed
        data, self.left = self.left[: count * size], self.left[count * size :]
        return from_bytes(data, size)


def _low_bits(x: Tensor, count: int) -> Tensor:
    return x & (1 << count) - 1


def _starts() -> Tensor:
    return fast.frequencies().cumsum(1) - fast.frequencies()


def pack(parts: Sequence[Tensor]) -> list[bytes]:
    return [write(part, fast.lanes_for(part.numel())) for part in parts]


def write(part: Tensor, lanes: int) -> bytes:
    fast.check_shape(part)
    split = fast.split_of(FORMAT_OF[part.dtype])
    elements = _low_bits(as_integers(part).long(), 8 * part.itemsize)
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


def _encode(uppers: Tensor, tables: Tensor, origins: Tensor, split: Split, lanes: int) -> bytes:
    """Return the rANS states and the 16-bit units after them. rANS is last in, first out, so this runs backwards."""
    relative = _low_bits((uppers >> split.middle_bits) - origins, split.level_bits + 1)
    symbols = STEPS * (relative >> split.level_bits) + _low_bits(relative, split.level_bits).clamp(max=STEPS - 1)
    symbols = symbols.where(fast.frequencies()[tables, symbols] > 0, ESCAPE)
    starts, frequencies = _starts()[tables, symbols], fast.frequencies()[tables, symbols]

    states, units, taken = torch.full((lanes,), LOWEST_STATE), [], SLOT_BITS + split.middle_bits
    for first in reversed(range(0, len(uppers), lanes)):
        upper, symbol, start, frequency = (x[first : first + lanes] for x in (uppers, symbols, starts, frequencies))
        state = states[: len(upper)]
        full = state >> 32 - taken >= frequency
        units += [upper[symbol == ESCAPE], state[full] & 0xFFFF]
        state = torch.where(full, state >> 16, state)
        state = (state // frequency << SLOT_BITS) + state % frequency + start
        states[: len(upper)] = state << split.middle_bits | _low_bits(upper, split.middle_bits)
    return to_bytes(states, 4) + to_bytes(torch.cat(units[::-1]), 2)


def unpack(streams: Sequence[bytes | memoryview], parts: Sequence[Tensor]) -> bool:
    try:
        for stream, part in zip(streams, parts, strict=True):
            fast.check_shape(part)
            fields = _Fields(stream)
            as_integers(part).copy_(_read(fields, part).view(part.shape))
            if fields.left:
                raise _Malformed
    except _Malformed:
        return False
    return True


def _read(fields: _Fields, part: Tensor) -> Tensor:
    first, (heads, rows, dim) = int(fields.take(1, 1)), part.shape
    if first == fast.RAW:
        return fields.take(part.numel(), part.itemsize)
    split, lanes = fast.split_of(FORMAT_OF[part.dtype]), fast.lanes_of(first)
    if not lanes:
        raise _Malformed
    side = scales.Scales(
        fields.take(heads, 2).view(heads, 1, 1),
        fields.take(heads * dim, 1).view(heads, 1, dim) if first & fast.BY_COLUMN else None,
        fields.take(heads * rows, 1).view(heads, rows, 1) if first & fast.BY_ROW else None,
    )
    low = fields.take(part.numel(), split.low_bytes) if split.low_bytes else 0
    uppers = _decode(fields, *scales.expect(side, part.shape, split.level_bits), split, lanes)
    return uppers << 8 * split.low_bytes | low


def _decode(fields: _Fields, tables: Tensor, origins: Tensor, split: Split, lanes: int) -> Tensor:
    """Return each element's top and middle bits. Any higher bits are overflow, which the caller drops."""
    starts, frequencies = _starts(), fast.frequencies()
    states, uppers = fields.take(lanes, 4), []
    for table, origin in zip(tables.split(lanes), origins.split(lanes), strict=True):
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
    return torch.cat(uppers)
