"""The scan of `sequential`, as kernels that each take the whole of a run, whatever its length.

The expected sizes depend only on the whole numbers, and a prediction only on its own coefficient's column. So `read`
decodes all of a run's numbers in one warp, and `predict` then has a thread for each coefficient. An encoder goes on to
`measure`, which finds the levels of the numbers that `predict` chose, and to `write`, with a warp for each part.

Within a part, each cell of scratch memory belongs to one thread, so the loops over tokens need no barriers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvdelta.kernels import scan
from kvdelta.kernels.reference import scan as reference
from kvdelta.kernels.triton.programs import rans
from kvdelta.kernels.triton.programs.rows import (
    clamp,
    clean,
    float_bits,
    load_bytes,
    nearest,
    small,
    store_bytes,
    typed,
)

_CLASSES, _SOURCES, _SECTION = tl.constexpr(scan.CLASSES), tl.constexpr(scan.SOURCES), tl.constexpr(scan.SECTION)
_ID_RATE, _RECENT_RATE = tl.constexpr(scan.ID_RATE), tl.constexpr(scan.RECENT_RATE)
_TABLES, _SYMBOLS, _SLOTS = tl.constexpr(scan.TABLES), tl.constexpr(scan.SYMBOLS), tl.constexpr(scan.SLOTS)
_DECAY, _FLOOR, _MEMORY = tl.constexpr(reference.DECAY), tl.constexpr(reference.FLOOR), tl.constexpr(reference.MEMORY)
_LARGEST, _MOST_SHIFT = tl.constexpr(reference.LARGEST), tl.constexpr(reference.MOST_SHIFT)
_ZERO, _ESCAPE = tl.constexpr(reference.ZERO), tl.constexpr(reference.ESCAPE)
_SLOT_BITS, _UNIT = tl.constexpr(reference.SLOT_BITS), tl.constexpr(reference.UNIT)


class Job(NamedTuple):
    """A scan's row. Fields without a comment are as in `Scan` and `ScanModel`."""

    width: Any
    known: Any  # How many tokens are read. The rest are written.
    tokens: Any
    first_part: Any  # Its parts to read are the rows of `Part` from this one up to `last_part`.
    last_part: Any
    gains: Any
    sizes: Any
    matches: Any
    steps: Any
    rows: Any
    means: Any
    memory: Any  # `memory_size(width)` floats, in which the expected sizes are learnt.
    notes: Any  # int32 [tokens to write, width]: each number times 256, plus its level.


class Part(NamedTuple):
    """A row for one stream."""

    job: Any
    first: Any
    stop: Any
    whole: Any  # Whether the run has all its tokens, so that it must end with the last.
    lanes: Any
    stream: Any  # The bytes to decode, or the buffer to encode into.
    size: Any


_JOB_FIELDS, _PART_FIELDS = tl.constexpr(len(Job._fields)), tl.constexpr(len(Part._fields))


def memory_size(width: int) -> int:
    """Return the floats in a job's memory. They are the reference's `_Sizes`, with each lane's own copy of a scalar.

    In order: `_each`, `_seen`, and for each section its `_totals` and then its `_usual`.
    """
    return width + 32 * scan.CLASSES + -(-width // scan.SECTION) * 32 * (1 + scan.CLASSES)


@triton.jit
def _job_at(jobs, index):
    at = jobs + index * _JOB_FIELDS
    return Job(
        small(at, 0), small(at, 1), small(at, 2), small(at, 3), small(at, 4), typed(at, 5, tl.float32),
        typed(at, 6, tl.int32), typed(at, 7, tl.int32), typed(at, 8, tl.float32), typed(at, 9, tl.float32),
        typed(at, 10, tl.float32), typed(at, 11, tl.float32), typed(at, 12, tl.int32),
    )  # fmt: skip


@triton.jit
def _part_at(parts, index):
    at = parts + index * _PART_FIELDS
    return Part(
        small(at, 0), small(at, 1), small(at, 2), small(at, 3), small(at, 4), typed(at, 5, tl.uint8), small(at, 6)
    )


@triton.jit
def _row(table, index, width):
    return table + width.to(tl.int64) * index


@triton.jit
def _seen_at(job, kind):
    return job.memory + job.width + 32 * kind + tl.arange(0, 32)


@triton.jit
def _totals_at(job, start):
    return _seen_at(job, _CLASSES + start // _SECTION * (1 + _CLASSES))


@triton.jit
def _start_sizes(job):
    lane = tl.arange(0, 32)
    for kind in range(_CLASSES):
        tl.store(_seen_at(job, kind), 1.0)
    for start in range(0, job.width, _SECTION):
        priors = tl.zeros((32,), tl.int32)
        for first in range(start, tl.minimum(start + _SECTION, job.width), 32):
            prior = tl.load(job.sizes + first + lane)
            tl.store(job.memory + first + lane, prior.to(tl.float32) * 2.0**-10 * _MEMORY)
            priors += prior
        usual, totals_at = tl.sum(priors, 0).to(tl.float32) * 2.0**-10, _totals_at(job, start)
        tl.store(totals_at, usual * _MEMORY)
        for kind in range(_CLASSES):
            tl.store(totals_at + 32 * (1 + kind), usual)


@triton.jit
def _table_and_shift(level):
    shift = tl.maximum(level - (_TABLES - 4) >> 2, 0)
    return level - 4 * shift, shift


@triton.jit
def _count_bits(x):
    """Count the set bits of a uint32."""
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return ((x + (x >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _refilled(state, part, at, active):
    """Give a word to each state that needs one. In one warp, a mask of those lanes is quicker than a prefix sum."""
    hungry, own = active & (state < rans.LOWEST_STATE), 1 << tl.arange(0, 32).to(tl.uint32)
    everyone = tl.sum(tl.where(hungry, own, 0), 0)
    mine = at + 2 * _count_bits(everyone & own - 1)
    word = load_bytes(part.stream + mine, 2, hungry & (mine + 2 <= part.size))
    return tl.where(hungry, state << 16 | word.to(tl.uint32), state), at + 2 * _count_bits(everyone)


@triton.jit
def _read_step(part, by_slot, by_symbol, level, state, at, active):
    """Decode a number for each active lane. Returns those, or 0 for other lanes, and the new state and position."""
    table, shift = _table_and_shift(level)
    slot = rans.peek(state, _SLOT_BITS)
    symbol = tl.load(by_slot + table * _SLOTS + slot // _UNIT).to(tl.int32)
    entry = tl.load(by_symbol + table * _SYMBOLS + symbol)
    state = (entry >> 16).to(tl.uint32) * (state >> _SLOT_BITS) + (slot - (entry & 0xFFFF)).to(tl.uint32)
    state, at = _refilled(state, part, at, active)
    number, count = symbol - _ZERO, tl.where(active, tl.where(symbol == _ESCAPE, 16, shift), 0)
    if tl.max(count, 0) != 0:
        low, unused = rans.peek(state, 16), 16 - count
        number = tl.where(symbol == _ESCAPE, -32768, (number << shift) - (1 << shift >> 1)) + (low >> unused)
        state = state >> 16 << unused.to(tl.uint32) | (low & (1 << unused) - 1).to(tl.uint32)
        state, at = _refilled(state, part, at, active)
    return tl.where(active, number, 0), state, at


@triton.jit
def _pass_token(job, token, lanes, part, by_slot, by_symbol, state, at):
    """Find the levels of a token's numbers, and learn from those numbers, as the reference's `_Sizes.code` does.

    With a `part`, the numbers are read from it, and left in `rows` as differences. Otherwise they are in `notes`.
    """
    lane, kind, step = tl.arange(0, 32), tl.load(job.matches + 3 * token + 1), tl.load(job.steps + token)
    active, seen = lane < lanes, tl.minimum(tl.load(_seen_at(job, kind)) + 1.0, _MEMORY)
    tl.store(_seen_at(job, kind), seen)
    observed, expected = tl.zeros((32,), tl.float32), tl.zeros((32,), tl.float32)
    following = tl.load(job.memory + lane, active, 0.0)  # It is loaded a step early, so that no step waits for it.
    for start in range(0, job.width, _SECTION):
        totals_at, stop = _totals_at(job, start), tl.minimum(start + _SECTION, job.width)
        usual_at = totals_at + 32 * (1 + kind)
        totals, usual = tl.load(totals_at), tl.load(usual_at)
        guess = tl.div_rn(usual, step) + 0.0625
        gain = tl.div_rn(guess * (observed + 8.0), (expected + 8.0) * totals)
        magnitudes = tl.zeros((32,), tl.int32)
        for first in range(start, stop, lanes):
            column, each = first + lane, following
            following = tl.load(job.memory + column + lanes, active & (column + lanes < job.width), 0.0)
            level = clamp((float_bits(each * gain) >> 21) - 4 * (127 - 8), 0, _TABLES + 4 * _MOST_SHIFT - 1)
            if part is None:
                note_at = _row(job.notes, token - job.known, job.width) + column
                note = tl.load(note_at)
                tl.store(note_at, note + level)
                number = note >> 8
            else:
                number, state, at = _read_step(part, by_slot, by_symbol, level, state, at, active)
                tl.store(_row(job.rows, token, job.width) + column, number.to(tl.float32) * step, active)
            magnitudes += tl.abs(number)
            tl.store(job.memory + column, each * _DECAY + (tl.abs(number).to(tl.float32) + _FLOOR), active)
        total = tl.sum(magnitudes, 0).to(tl.float32)
        tl.store(totals_at, totals * _DECAY + (total + tl.cast(stop - start, tl.float32) * _FLOOR))
        tl.store(usual_at, usual + tl.div_rn(total * step + _FLOOR - usual, seen))
        observed, expected = observed * 0.5 + total, expected * 0.5 + guess
    return state, at


@triton.jit(do_not_specialize_on_alignment=["jobs", "parts", "intact"])
def read(jobs, parts, by_slot, by_symbol, intact):
    """Decode a job's parts, and clear `intact` if one ends wrongly. Past its end, a stream reads as zeros."""
    job, lane = _job_at(jobs, tl.program_id(0)), tl.arange(0, 32)
    _start_sizes(job)
    for index in range(job.first_part, job.last_part):
        tl.debug_barrier()  # A part with other lanes gives the coefficients to other threads.
        part = _part_at(parts, index)
        state, at, active = tl.zeros((32,), tl.uint32), 4 * part.lanes, lane < part.lanes
        for byte in tl.static_range(4):
            place = 4 * lane + byte
            state |= tl.load(part.stream + place, active & (place < part.size), 0).to(tl.uint32) << 8 * byte
        for token in range(part.first, part.stop):
            state, at = _pass_token(job, token, part.lanes, part, by_slot, by_symbol, state, at)
        unfinished = tl.max((active & (state != rans.LOWEST_STATE)).to(tl.int32), 0)
        if (part.whole != 0) & ((unfinished != 0) | (at != part.size)):
            tl.store(intact, 0)


@triton.jit
def _source(places, inside, exists):
    """Load an earlier token's coefficients, or zeros if there is none. The interpreter cannot `&` a scalar's test."""
    return tl.load(places, tl.where(exists, inside, False), 0.0)


@triton.jit(do_not_specialize_on_alignment=["jobs"])
def predict(jobs, COLUMNS: tl.constexpr):
    """Restore every token's coefficients, and note the numbers of those to write. The second axis picks the columns.

    A launch must have a thread for each of `COLUMNS`.
    """
    job, column = _job_at(jobs, tl.program_id(0)), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, own = column < job.width, job.rows + column
    row, recent = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for token in range(tl.where(tl.program_id(1) * COLUMNS < job.width, job.tokens, 0)):
        found = job.matches + 3 * token
        match, kind, rank = tl.load(found), tl.load(found + 1), tl.load(found + 2)
        own_at, mean_at = _row(own, token, job.width), _row(job.means + column, rank, job.width)
        gains = job.gains + (kind * (job.width // 32) + column // 32) * _SOURCES
        given, mean = tl.load(own_at, inside, 0.0), _source(mean_at, inside, kind != 0)
        matched = _source(_row(own, match, job.width), inside, match >= 0)
        before = _source(_row(own, match - 1, job.width), inside, match >= 1)
        predicted = tl.load(gains, inside, 0.0) * row + tl.load(gains + 1, inside, 0.0) * matched
        predicted = predicted + tl.load(gains + 2, inside, 0.0) * before + tl.load(gains + 3, inside, 0.0) * mean
        predicted += tl.load(gains + 4, inside, 0.0) * recent
        if token >= job.known:
            step = tl.load(job.steps + token)
            number = nearest(clamp((clean(given) - predicted) * tl.div_rn(1.0, step), -_LARGEST, _LARGEST))
            tl.store(_row(job.notes, token - job.known, job.width) + column, number << 8, inside)
            given = number.to(tl.float32) * step
        row = clean(predicted + given)
        mean = tl.where(kind != 0, mean, row)
        tl.store(own_at, row, inside)
        tl.store(mean_at, clean(mean + (row - mean) * _ID_RATE), inside)
        recent = clean(recent + (row - recent) * _RECENT_RATE)


@triton.jit(do_not_specialize_on_alignment=["jobs"])
def measure(jobs):
    """Add its level to each note. The job's memory is as `read` left it."""
    job = _job_at(jobs, tl.program_id(0))
    for token in range(job.known, job.tokens):
        _pass_token(job, token, 32, None, None, None, 0, 0)


@triton.jit(do_not_specialize_on_alignment=["jobs", "parts", "starts"])
def write(jobs, parts, by_symbol, starts):
    """Write a part backwards from the end of its buffer, last step first. `starts` receives its offset there."""
    part, lane = _part_at(parts, tl.program_id(0)), tl.arange(0, 32)
    job, active = _job_at(jobs, part.job), lane < part.lanes
    end, state, at = (
        _row(job.notes, part.stop - job.known, job.width),
        tl.full((32,), rans.LOWEST_STATE, tl.uint32),
        part.size,
    )
    for done in range(part.lanes, (part.stop - part.first) * job.width + 1, part.lanes):
        note = tl.load(end - done + lane, active, 0)
        number = note >> 8
        table, shift = _table_and_shift(note & 255)
        raised = number + (1 << shift >> 1)
        entry = tl.load(by_symbol + table * _SYMBOLS + clamp((raised >> shift) + _ZERO, 0, _ESCAPE))
        escaped = (entry & 0xFFFF) == (_SLOTS - 1) * _UNIT
        unused = tl.where(active, tl.where(escaped, 0, 16 - shift), 16)
        if tl.min(unused, 0) != 16:
            bits = tl.where(escaped, number + 32768, raised) << unused & 0xFFFF
            state, at = rans.push(state, bits, 1 << unused, part.stream, at, 16)
        entry = tl.where(active, entry.to(tl.uint32), _SLOTS * _UNIT << 16)  # A symbol with all slots changes nothing.
        state, at = rans.push(state, entry & 0xFFFF, entry >> 16, part.stream, at, _SLOT_BITS)
    store_bytes(part.stream + at - 4 * (part.lanes - lane), 4, state, active)
    tl.store(starts + tl.program_id(0), at - 4 * part.lanes)
