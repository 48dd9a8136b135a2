"""The kernels that write and read a layer's rANS streams.

Each program instance handles one chunk. Within a block it goes token after token, with a channel to each lane.
"""

import triton
import triton.language as tl

from kvdelta.kernels.triton.programs import elements, rans


@triton.jit
def _step(job, block, first, count, step, lanes, LANES: tl.constexpr):
    """Each lane's grid, the address of its element, and whether it has one."""
    lane = tl.arange(0, LANES)
    token, column = first + step * (lanes // 32) + lane // 32, block * 32 + lane % 32
    channel = tl.load(job.channels + column)
    active = (lane < lanes) & (token < first + count) & (channel >= 0)
    return tl.load(job.grids + token * job.width + column, active, 0), job.elements + token * job.row + channel, active


@triton.jit
def _chunk(job):
    first = tl.load(job.bounds + tl.program_id(0))
    return first, (tl.load(job.bounds + tl.program_id(0) + 1) - first).to(tl.int32)


@triton.jit(do_not_specialize=["lanes", "depth"])
def write(job, tables, lanes, depth, states, stream, escapes, starts, LANES: tl.constexpr):
    """Encode a whole layer, last step first.

    Each chunk fills its region of `stream` and `escapes` backwards from the end. The regions have room for `depth`
    16-bit words and one escape for each element.
    """
    element, chunk = elements.element_format(job.element), tl.program_id(0)
    first, count = _chunk(job)
    escape_at = (first + count) * job.width
    at, steps = escape_at * depth, tl.cdiv(count * 32, lanes)
    state = tl.full((LANES,), rans.LOWEST_STATE, tl.uint32)
    last = job.width // 32 * steps - 1
    for done in range(last + 1):
        grid, places, active = _step(job, (last - done) // steps, first, count, (last - done) % steps, lanes, LANES)
        mine = tl.load(places, active, 0)
        state, at, escaped = elements.write(element, tables, grid, mine, active, state, stream, at)
        escape_at = rans.prepend(mine, escaped, escapes, escape_at)
    tl.store(states + chunk * LANES + tl.arange(0, LANES), state.to(tl.int32, bitcast=True))
    tl.store(starts + 2 * chunk, at)
    tl.store(starts + 2 * chunk + 1, escape_at)


@triton.jit(do_not_specialize=["block"])
def read(job, tables, block, states, stream, escapes, cursors, LANES: tl.constexpr):
    """Decode one block of each chunk.

    A chunk's cursor is five numbers: its lanes (0 if it has no stream), and then the start and end of what is unread in
    `stream` and in `escapes`.
    """
    element, cursor = elements.element_format(job.element), cursors + 5 * tl.program_id(0)
    first, count = _chunk(job)
    lanes = tl.load(cursor).to(tl.int32)
    at, end, escape_at, escape_end = tl.load(cursor + 1), tl.load(cursor + 2), tl.load(cursor + 3), tl.load(cursor + 4)
    kept = states + tl.program_id(0) * LANES + tl.arange(0, LANES)
    state = tl.load(kept).to(tl.uint32, bitcast=True)
    for step in range(tl.where(lanes > 0, tl.cdiv(count * 32, tl.maximum(lanes, 1)), 0)):
        grid, places, active = _step(job, block, first, count, step, lanes, LANES)
        state, at, mine, escaped = elements.read(element, tables, grid, active, state, stream, at, end)
        whole, escape_at = rans.take(escaped, escapes, escape_at, escape_end)
        tl.store(places, tl.where(escaped, whole, mine), active)
    tl.debug_barrier()  # Every thread has read the cursor before one moves it.
    tl.store(kept, state.to(tl.int32, bitcast=True))
    tl.store(cursor + 1, at)
    tl.store(cursor + 3, escape_at)
