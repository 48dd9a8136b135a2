"""The kernels that write and read `fast` streams. Each program instance codes one part, vectorised over its lanes."""

import triton
import triton.language as tl

from kvdelta.kernels import fast
from kvdelta.kernels.triton.programs import rans, scales

RAW, SLOT_BITS = tl.constexpr(fast.RAW), tl.constexpr(fast.SLOT_BITS)
STEPS, ESCAPE = tl.constexpr(fast.STEPS), tl.constexpr(fast.ESCAPE)


@triton.jit
def _load(places, size, wanted):
    """Numbers of `size` bytes, a byte at a time, since nothing in a stream is aligned."""
    numbers = tl.zeros(places.shape, tl.int32)
    for byte in range(size):
        numbers |= tl.load(places + byte, wanted, 0).to(tl.int32) << 8 * byte
    return numbers


@triton.jit
def _store(places, size, numbers, wanted):
    for byte in range(size):
        tl.store(places + byte, (numbers >> 8 * byte).to(tl.uint8), wanted)


@triton.jit
def _prepend(units, wanted, stream, at, limit):
    """Put the wanted 16-bit units before `at`, and return where they start. Any before `limit` are dropped."""
    sizes = 2 * wanted.to(tl.int32)
    at -= tl.sum(sizes, 0)
    mine = at + tl.cumsum(sizes, 0) - 2
    _store(stream + mine, 2, units, wanted & (mine >= limit))
    return at


@triton.jit
def _take(wanted, stream, at, end):
    """The next 16-bit unit for each lane that wants one, and where the rest start. From `end` on they are zeros."""
    sizes = 2 * wanted.to(tl.int32)
    mine = at + tl.cumsum(sizes, 0) - 2
    return _load(stream + mine, 2, wanted & (mine + 2 <= end)), at + tl.sum(sizes, 0)


@triton.jit(do_not_specialize_on_alignment=["buffer"])
def pack(parts, buffer, by_symbol, results, LANES: tl.constexpr):
    """Encode a part into its region of `buffer`, which has room for every field. Units go backwards from the end.

    `results` gets the stream's flags and the offset of its units, or an offset of 0 if the region holds a raw stream.
    """
    part = scales.own_part(parts)
    stream, lane, count = buffer + part.stream_at, tl.arange(0, LANES), part.heads * part.rows * part.dim
    flags = scales.measure(part, stream)
    tl.debug_barrier()  # Every thread reads what the others measured.

    state, at, steps = tl.full((LANES,), rans.LOWEST_STATE, tl.uint32), part.end, tl.cdiv(count, part.lanes)
    units_at, middle_bits = part.states_at + 4 * part.lanes, part.middle_bits.to(tl.uint32)
    for done in range(steps):
        index = (steps - 1 - done) * part.lanes + lane
        active = (lane < part.lanes) & (index < count)
        element = scales.load_elements(part, scales.address_of(part, index), active)
        _store(stream + part.low_at + index * part.low_bytes, part.low_bytes, element, active)
        upper = element >> 8 * part.low_bytes
        table, origin = scales.expect(part, stream, flags, index, active)
        relative = (upper >> part.middle_bits) - origin
        step = tl.minimum(relative & (1 << part.level_bits) - 1, STEPS - 1)
        entry = tl.load(by_symbol + (2 * table + (relative >> part.level_bits & 1)) * STEPS + step)
        start, frequency = (entry & 0xFFFF).to(tl.uint32), (entry >> 16).to(tl.uint32)
        at = _prepend(upper, active & (start == 2**SLOT_BITS - 1), stream, at, units_at)  # The escape's only slot.
        full = active & (state >> 32 - SLOT_BITS - middle_bits >= frequency)
        at = _prepend(state, full, stream, at, units_at)
        kept = tl.where(full, state >> 16, state)
        coded = (kept // frequency << SLOT_BITS) + kept % frequency + start
        state = tl.where(active, coded << middle_bits | (upper & (1 << part.middle_bits) - 1).to(tl.uint32), state)
    _store(stream + part.states_at + 4 * lane, 4, state, lane < part.lanes)

    size = units_at + part.end - at
    size -= tl.where(flags & scales.BY_COLUMN == 0, part.heads * part.dim, 0)
    size -= tl.where(flags & scales.BY_ROW == 0, part.heads * part.rows, 0)
    if size > count * part.size:
        tl.debug_barrier()  # No thread is still writing the coded stream.
        for first in range(0, count, LANES):
            inside = first + lane < count
            elements = scales.load_elements(part, scales.address_of(part, first + lane), inside)
            _store(stream + 1 + (first + lane) * part.size, part.size, elements, inside)
        at = 0 * at
    tl.store(results + 2 * tl.program_id(0), flags)
    tl.store(results + 2 * tl.program_id(0) + 1, at)


@triton.jit(do_not_specialize_on_alignment=["buffer"])
def unpack(parts, buffer, by_slot, intact, LANES: tl.constexpr):
    """The host has checked that a raw stream has the right size, and that a coded one holds its states."""
    part = scales.own_part(parts)
    stream, lane, count = buffer + part.stream_at, tl.arange(0, LANES), part.heads * part.rows * part.dim
    flags = tl.load(stream).to(tl.int32)
    if flags == RAW:
        for first in range(0, count, LANES):
            inside = first + lane < count
            elements = _load(stream + 1 + (first + lane) * part.size, part.size, inside)
            scales.store_elements(part, scales.address_of(part, first + lane), elements, inside)
        tl.store(intact + tl.program_id(0), 1)
    else:
        state = _load(stream + part.states_at + 4 * lane, 4, lane < part.lanes).to(tl.uint32, bitcast=True)
        at, middle_bits = part.states_at + 4 * part.lanes, part.middle_bits.to(tl.uint32)
        for first in range(0, count, part.lanes):
            index = first + lane
            active = (lane < part.lanes) & (index < count)
            table, origin = scales.expect(part, stream, flags, index, active)
            owner = tl.load(by_slot + (table << SLOT_BITS) + rans.peek(state >> middle_bits, SLOT_BITS))
            symbol, place, frequency = owner & 0xFF, owner >> 8 & 0xFFF, owner >> 20
            top = origin + (symbol // STEPS << part.level_bits) + symbol % STEPS
            upper = top << part.middle_bits | (rans.peek(state, 16) & (1 << part.middle_bits) - 1)
            popped = frequency.to(tl.uint32) * (state >> middle_bits + SLOT_BITS) + place.to(tl.uint32)
            hungry = active & (popped < rans.LOWEST_STATE)
            unit, at = _take(hungry, stream, at, part.end)
            state = tl.where(hungry, popped << 16 | unit.to(tl.uint32), tl.where(active, popped, state))
            whole, at = _take(active & (symbol == ESCAPE), stream, at, part.end)
            low = _load(stream + part.low_at + index * part.low_bytes, part.low_bytes, active)
            element = tl.where(symbol == ESCAPE, whole, upper) << 8 * part.low_bytes | low
            scales.store_elements(part, scales.address_of(part, index), element, active)
        unfinished = tl.sum(((lane < part.lanes) & (state != rans.LOWEST_STATE)).to(tl.int32), 0)
        tl.store(intact + tl.program_id(0), ((at == part.end) & (unfinished == 0)).to(tl.int32))
