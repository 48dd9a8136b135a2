"""The kernels that code whole layers. A program has one stream to itself, and loops over its blocks.

It predicts and observes a block in tiles of tokens, and reads or writes it token after token, with a channel to each
lane. The two kinds of work give threads different elements, so they meet in scratch memory, with a barrier between.
"""

import triton
import triton.language as tl

from kvdelta.kernels import runs as cutting
from kvdelta.kernels.triton.programs import blocks, elements, rans
from kvdelta.kernels.triton.programs.job import job_of, own_run
from kvdelta.kernels.triton.programs.parts import load_elements, store_elements
from kvdelta.kernels.triton.programs.rows import clean, load_bytes, store_bytes

_RUN_TOKENS = tl.constexpr(cutting.RUN_TOKENS)


@triton.jit
def _own_part_of(run):
    """This program's first token and its end, and where its stream starts and ends. A malformed stream is empty."""
    first, stop, start, end = run.first, run.first + run.length, 0 * run.size, run.size
    if run.cut != 0:
        index, ends = tl.program_id(1), 4 * tl.cdiv(run.length, _RUN_TOKENS)
        first += index * _RUN_TOKENS
        listed = (first < stop) & (ends <= run.size)
        start = tl.where(index == 0, ends, load_bytes(run.stream + 4 * index - 4, 4, listed & (index > 0)))
        end = load_bytes(run.stream + 4 * index, 4, listed)
        ends_well = tl.where(first + _RUN_TOKENS < stop, end <= run.size, end == run.size)
        sound = (ends <= start) & (start <= end) & ends_well
        stop, start, end = tl.minimum(stop, first + _RUN_TOKENS), tl.where(sound, start, 0), tl.where(sound, end, 0)
    elif tl.program_id(1) != 0:
        stop = first
    return first, stop, start, end


@triton.jit(do_not_specialize_on_alignment=["jobs", "runs", "intact"])
def decode(jobs, runs, intact, LANES: tl.constexpr, TILE: tl.constexpr):
    """Clears `intact` if a stream does not end as a sound one does. A run with no stream is only observed."""
    run = own_run(runs)
    job = job_of(jobs, run)
    first, stop, start, end = _own_part_of(run)
    if first >= stop:
        return
    lane, size, stream = tl.arange(0, LANES), job.key_rows.size, run.stream
    escapes = load_bytes(stream + start, 4, (run.lanes > 0) & (start + 4 <= end))
    fits = (escapes >= 0) & (escapes.to(tl.int64) * size + 4 + 4 * run.lanes <= end - start)
    escape_at, escape_end = start + 4, start + 4 + tl.where(fits, escapes, 0) * size
    state = load_bytes(stream + escape_end + 4 * lane, 4, lane < tl.where(fits, run.lanes, 0))
    state = state.to(tl.uint32, bitcast=True)
    state, at = tl.where(lane < run.lanes, state, rans.LOWEST_STATE), escape_end + 4 * run.lanes

    for block in range(job.blocks):
        for low in range(first, stop, TILE):
            tile = blocks.tile_at(block, low, stop, TILE)
            shift = blocks.regress(job, tile)
            tl.store(job.shift + tile.within, shift, tile.live[:, None])
            if run.lanes > 0:
                tl.store(job.cells + tile.within, blocks.expect(job, run.spread, tile, shift), tile.live[:, None])
            else:
                known, is_real = blocks.addresses(job, tile)
                tl.store(job.cells + tile.within, load_elements(job.key_rows, known, is_real), tile.live[:, None])
        tl.debug_barrier()

        if run.lanes > 0:
            used = (lane < run.lanes) & (tl.load(job.channels + block * 32 + lane % 32) >= 0)
            for step in range(32 * first, 32 * stop, run.lanes):
                cell, active = job.cells + step + lane, used & (step + lane < 32 * stop)
                state, at, mine, escaped = elements.read(job, tl.load(cell, active, 0), active, state, stream, at, end)
                if tl.max(escaped.to(tl.int32), 0) != 0:
                    whole, escape_at = rans.take(escaped, stream, escape_at, escape_end, size)
                    mine = tl.where(escaped, whole, mine)
                tl.store(cell, mine, active)
            tl.debug_barrier()

        for low in range(first, stop, TILE):
            tile = blocks.tile_at(block, low, stop, TILE)
            places, real = blocks.addresses(job, tile)
            stored = tl.load(job.cells + tile.within, real, 0)
            if run.lanes > 0:
                store_elements(job.key_rows, places, stored, real & tile.live[:, None])
            blocks.observe(job, run.spread, tile, tl.load(job.shift + tile.within), stored, real)
        tl.debug_barrier()

    unfinished = tl.max((state != rans.LOWEST_STATE).to(tl.int32), 0)
    if (run.lanes > 0) & ((unfinished != 0) | (at != end) | (escape_at != escape_end)):
        tl.store(intact, 0)


@triton.jit(do_not_specialize_on_alignment=["jobs", "runs", "starts"])
def encode(jobs, runs, starts, LANES: tl.constexpr, TILE: tl.constexpr):
    """Predict every block, and then write the stream, last step first. It fills its room from the end to its start."""
    run = own_run(runs)
    job = job_of(jobs, run)
    first, stop, count = run.first, run.first + run.length, 32 * run.length
    cells = job.cells + first.to(tl.int64) * (32 * job.blocks)  # [blocks, count]
    for block in range(job.blocks):
        for low in range(first, stop, TILE):
            tile = blocks.tile_at(block, low, stop, TILE)
            shift = blocks.regress(job, tile)
            grids = blocks.expect(job, run.spread, tile, shift)
            tl.store(cells + block * count - 32 * first + tile.within, grids, tile.live[:, None])
            places, real = blocks.addresses(job, tile)
            blocks.observe(job, run.spread, tile, shift, load_elements(job.key_rows, places, real), real)
        tl.debug_barrier()

    job = job_of(jobs, run)  # Loaded again, so that no field takes a register during the half that does not use it.
    lane, size, steps = tl.arange(0, LANES), job.key_rows.size, tl.cdiv(count, run.lanes)
    state, at, escape_at = tl.full((LANES,), rans.LOWEST_STATE, tl.uint32), run.size, job.blocks * count
    for left in range(job.blocks):
        block = job.blocks - 1 - left
        channel = tl.load(job.channels + block * 32 + lane % 32)
        column, stride = blocks.channel_places(job, channel)
        for done in range(steps):
            index = (steps - 1 - done) * run.lanes + lane
            active = (lane < run.lanes) & (index < count) & (channel >= 0)
            mine = load_elements(job.key_rows, column + (first + index // 32) * stride, active)
            grid = tl.load(cells + block * count + index, active, 0)
            state, at, escaped = elements.write(job, grid, mine, active, state, run.stream, at)
            escaping = tl.sum(escaped.to(tl.int32), 0)
            if escaping != 0:  # They wait where the grids were that have been used.
                escape_at -= escaping
                tl.store(cells + escape_at + tl.cumsum(escaped.to(tl.int32), 0) - 1, mine, escaped)
    tl.debug_barrier()

    escapes, at = job.blocks * count - escape_at, at - 4 * run.lanes
    store_bytes(run.stream + at + 4 * lane, 4, state, lane < run.lanes)
    at -= escapes * size
    for low in range(0, escapes, LANES):
        waiting = low + lane < escapes
        store_bytes(run.stream + at + (low + lane) * size, size, tl.load(cells + escape_at + low + lane, waiting), waiting)
    store_bytes(run.stream + at - 4, 4, escapes, True)
    tl.store(starts + tl.program_id(0), at - 4)


@triton.jit(do_not_specialize_on_alignment=["jobs", "runs"])
def emit(jobs, runs, TILE: tl.constexpr):
    """Write the rotated mean to the cache, as the nearest finite elements. The second axis is the block."""
    run = own_run(runs)
    job = job_of(jobs, run)
    if tl.program_id(1) < job.blocks:
        for low in range(run.first, run.first + run.length, TILE):
            tile = blocks.tile_at(tl.program_id(1), low, run.first + run.length, TILE)
            cos, sin, rotated = blocks.rope(job, tile)
            x = blocks.rotate(tl.load(blocks.mean_at(job, tile)), cos, sin, rotated)
            stored = elements.rounded(job.element, clean(x * tl.div_rn(1.0, blocks.unit(job, tile))))
            places, real = blocks.addresses(job, tile)
            store_elements(job.key_rows, places, stored, real & tile.live[:, None])
