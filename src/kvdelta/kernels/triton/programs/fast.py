"""The kernels that write and read `fast` streams. Each program instance codes one part, vectorised over its lanes."""

import triton
import triton.language as tl

from kvdelta.kernels import fast
from kvdelta.kernels.triton.programs import rans, scales
from kvdelta.kernels.triton.programs.parts import load_elements, store_elements
from kvdelta.kernels.triton.programs.rows import load_bytes, store_bytes

RAW, SLOT_BITS = tl.constexpr(fast.RAW), tl.constexpr(fast.SLOT_BITS)
STEPS, ESCAPE = tl.constexpr(fast.STEPS), tl.constexpr(fast.ESCAPE)


@triton.jit(do_not_specialize_on_alignment=["parts", "results"])
def pack(parts, by_symbol, results, LANES: tl.constexpr):
    """Encode a part into its stream, which has room for every field. Units go backwards from the end.

    `results` gets the stream's flags and the offset of its units, or an offset of 0 if it is a raw one.
    """
    part = scales.own_part(parts)
    stream, lane, count = part.stream, tl.arange(0, LANES), part.heads * part.rows * part.dim
    flags = scales.measure(part, stream)
    tl.debug_barrier()  # Every thread reads what the others measured.

    state, at, steps = tl.full((LANES,), rans.LOWEST_STATE, tl.uint32), part.end, tl.cdiv(count, part.lanes)
    units_at, middle_bits = part.states_at + 4 * part.lanes, part.middle_bits.to(tl.uint32)
    for done in range(steps):
        index = (steps - 1 - done) * part.lanes + lane
        active = (lane < part.lanes) & (index < count)
        element = load_elements(part, scales.address_of(part, index), active)
        store_bytes(stream + part.low_at + index * part.low_bytes, part.low_bytes, element, active)
        upper = element >> 8 * part.low_bytes
        table, origin = scales.expect(part, stream, flags, index, active)
        relative = (upper >> part.middle_bits) - origin
        step = tl.minimum(relative & (1 << part.level_bits) - 1, STEPS - 1)
        entry = tl.load(by_symbol + (2 * table + (relative >> part.level_bits & 1)) * STEPS + step)
        start, frequency = (entry & 0xFFFF).to(tl.uint32), (entry >> 16).to(tl.uint32)
        at = rans.prepend(upper, active & (start == 2**SLOT_BITS - 1), stream, at, units_at)  # The escape's only slot.
        full = active & (state >> 32 - SLOT_BITS - middle_bits >= frequency)
        at = rans.prepend(state, full, stream, at, units_at)
        kept = tl.where(full, state >> 16, state)
        coded = (kept // frequency << SLOT_BITS) + kept % frequency + start
        state = tl.where(active, coded << middle_bits | (upper & (1 << part.middle_bits) - 1).to(tl.uint32), state)
    store_bytes(stream + part.states_at + 4 * lane, 4, state, lane < part.lanes)

    size = units_at + part.end - at
    size -= tl.where(flags & scales.BY_COLUMN == 0, part.heads * part.dim, 0)
    size -= tl.where(flags & scales.BY_ROW == 0, part.heads * part.rows, 0)
    if size > count * part.size:
        tl.debug_barrier()  # No thread is still writing the coded stream.
        for first in range(0, count, LANES):
            inside = first + lane < count
            elements = load_elements(part, scales.address_of(part, first + lane), inside)
            store_bytes(stream + 1 + (first + lane) * part.size, part.size, elements, inside)
        at = 0 * at
    tl.store(results + 2 * tl.program_id(0), flags)
    tl.store(results + 2 * tl.program_id(0) + 1, at)


@triton.jit(do_not_specialize_on_alignment=["parts", "intact"])
def unpack(parts, by_slot, intact, LANES: tl.constexpr):
    """Decode a part. The host has checked that a raw stream has the right size, and a coded one its states."""
    part = scales.own_part(parts)
    stream, lane, count = part.stream, tl.arange(0, LANES), part.heads * part.rows * part.dim
    flags = tl.load(stream).to(tl.int32)
    if flags == RAW:
        for first in range(0, count, LANES):
            inside = first + lane < count
            elements = load_bytes(stream + 1 + (first + lane) * part.size, part.size, inside)
            store_elements(part, scales.address_of(part, first + lane), elements, inside)
    else:
        state = load_bytes(stream + part.states_at + 4 * lane, 4, lane < part.lanes).to(tl.uint32, bitcast=True)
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
            unit, at = rans.take(hungry, stream, at, part.end, 2)
            state = tl.where(hungry, popped << 16 | unit.to(tl.uint32), tl.where(active, popped, state))
            whole, at = rans.take(active & (symbol == ESCAPE), stream, at, part.end, 2)
            low = load_bytes(stream + part.low_at + index * part.low_bytes, part.low_bytes, active)
            element = tl.where(symbol == ESCAPE, whole, upper) << 8 * part.low_bytes | low
            store_elements(part, scales.address_of(part, index), element, active)
        unfinished = tl.sum(((lane < part.lanes) & (state != rans.LOWEST_STATE)).to(tl.int32), 0)
        if (at != part.end) | (unfinished != 0):
            tl.store(intact, 0)
