"""The kernels that code whole layers. A program has one stream to itself, and loops over its blocks.

It predicts and observes a block in tiles of tokens, and reads or writes it token after token, with a channel to each
lane. The two kinds of work give threads different elements, so they meet in scratch memory, with a barrier between.
To keep registers from spilling, each step loads its job again, and nothing is hoisted out of the outer loops.
"""

import triton
import triton.language as tl

from kvdelta.kernels import runs as cutting
from kvdelta.kernels.triton.programs import blocks, elements, rans
from kvdelta.kernels.triton.programs.job import job_at, job_of, own_run
from kvdelta.kernels.triton.programs.parts import load_elements, store_elements
from kvdelta.kernels.triton.programs.rows import clean, load_bytes, store_bytes

_RUN_TOKENS = tl.constexpr(cutting.RUN_TOKENS)


@triton.jit
def _own_part_of(run):
    """Return this program's range of tokens and the range of its stream. A malformed stream is empty."""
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


@triton.jit
def _predict(job, run, block, first, stop, TILE: tl.constexpr):
    """Leave the block's grids in `cells`, or its elements if the cache already has them."""
    for low in tl.range(first, stop, TILE, disable_licm=True):
        tile = blocks.tile_at(block, low, stop, TILE)
        shift = blocks.regress(job, tile)
        tl.store(job.shift + tile.within, shift, tile.live[:, None])
        if run.lanes > 0:
            tl.store(job.cells + tile.within, blocks.expect(job, run.spread, tile, shift), tile.live[:, None])
        else:
            places, real = blocks.addresses(job, tile)
            tl.store(job.cells + tile.within, load_elements(job.key_rows, places, real), tile.live[:, None])
    tl.debug_barrier()


@triton.jit
def _read(job, run, block, first, stop, state, at, end, escape_at, escape_end):
    """Decode the block's elements, replacing their grids in `cells`."""
    lane = tl.arange(0, state.shape[0])
    used = (lane < run.lanes) & (tl.load(job.channels + block * 32 + lane % 32) >= 0)
    for step in range(32 * first, tl.where(run.lanes > 0, 32 * stop, 0), tl.maximum(run.lanes, 1)):
        cell, active = job.cells + step + lane, used & (step + lane < 32 * stop)
        state, at, mine, escaped = elements.read(job, tl.load(cell, active, 0), active, state, run.stream, at, end)
        tl.store(cell, mine, active & ~escaped)
        if tl.max(escaped.to(tl.int32), 0) != 0:
            whole, escape_at = rans.take(escaped, run.stream, escape_at, escape_end, job.key_rows.size)
            tl.store(cell, whole, escaped)
    tl.debug_barrier()
    return state, at, escape_at


@triton.jit
def _keep(job, run, block, first, stop, TILE: tl.constexpr):
    """Put the elements in `cells` into the cache, and observe them."""
    for low in tl.range(first, stop, TILE, disable_licm=True):
        tile = blocks.tile_at(block, low, stop, TILE)
        places, real = blocks.addresses(job, tile)
        stored = tl.load(job.cells + tile.within, real, 0)
        if run.lanes > 0:
            store_elements(job.key_rows, places, stored, real & tile.live[:, None])
        blocks.observe(job, run.spread, tile, tl.load(job.shift + tile.within), stored, real)
    tl.debug_barrier()


@triton.jit(do_not_specialize_on_alignment=["jobs", "runs", "intact"])
def decode(jobs, runs, intact, LANES: tl.constexpr, TILE: tl.constexpr):
    """Decode each run, and clear `intact` if a stream ends wrongly. A run with no stream is only observed."""
    run = own_run(runs)
    first, stop, start, end = _own_part_of(run)
    if first >= stop:
        return
    job, lane = job_of(jobs, run), tl.arange(0, LANES)
    escapes = load_bytes(run.stream + start, 4, (run.lanes > 0) & (start + 4 <= end))
    fits = (escapes >= 0) & (escapes.to(tl.int64) * job.key_rows.size + 4 + 4 * run.lanes <= end - start)
    escape_at, escape_end = start + 4, start + 4 + tl.where(fits, escapes, 0) * job.key_rows.size
    state = load_bytes(run.stream + escape_end + 4 * lane, 4, lane < tl.where(fits, run.lanes, 0))
    state = tl.where(lane < run.lanes, state, rans.LOWEST_STATE).to(tl.uint32, bitcast=True)
    at = escape_end + 4 * run.lanes
    for block in tl.range(job.blocks, disable_licm=True):
        _predict(job_of(jobs, run), run, block, first, stop, TILE)
        state, at, escape_at = _read(job_of(jobs, run), run, block, first, stop, state, at, end, escape_at, escape_end)
        _keep(job_of(jobs, run), run, block, first, stop, TILE)
    unfinished = tl.max((state != rans.LOWEST_STATE).to(tl.int32), 0)
    if (run.lanes > 0) & ((unfinished != 0) | (at != end) | (escape_at != escape_end)):
        tl.store(intact, 0)


@triton.jit
def _own_cells(job, run):
    """Return the address of the encoder's grids for the run, which are [blocks, tokens, 32]."""
    return job.cells + run.first.to(tl.int64) * (32 * job.blocks)


@triton.jit
def _write(job, run, LANES: tl.constexpr):
    """Write the stream backwards from the end of its buffer, last step first, and return where it starts."""
    cells, count, size = _own_cells(job, run), 32 * run.length, job.key_rows.size
    lane, steps = tl.arange(0, LANES), tl.cdiv(count, run.lanes)
    state, at, escape_at = tl.full((LANES,), rans.LOWEST_STATE, tl.uint32), run.size, job.blocks * count
    for left in range(job.blocks):
        block = job.blocks - 1 - left
        channel = tl.load(job.channels + block * 32 + lane % 32)
        column, stride = blocks.channel_places(job, channel)
        for done in range(steps):
            index = (steps - 1 - done) * run.lanes + lane
            active = (lane < run.lanes) & (index < count) & (channel >= 0)
            mine = load_elements(job.key_rows, column + (run.first + index // 32) * stride, active)
            grid = tl.load(cells + block * count + index, active, 0)
            state, at, escaped = elements.write(job, grid, mine, active, state, run.stream, at)
            escaping = tl.sum(escaped.to(tl.int32), 0)
            if escaping != 0:  # Escaped elements are parked in the cells whose grids are no longer needed.
                escape_at -= escaping
                tl.store(cells + escape_at + tl.cumsum(escaped.to(tl.int32), 0) - 1, mine, escaped)
    tl.debug_barrier()

    escapes, at = job.blocks * count - escape_at, at - 4 * run.lanes
    store_bytes(run.stream + at + 4 * lane, 4, state, lane < run.lanes)
    at -= escapes * size
    for low in range(0, escapes, LANES):
        which = low + lane
        store_bytes(
            run.stream + at + which * size, size, tl.load(cells + escape_at + which, which < escapes), which < escapes
        )
    store_bytes(run.stream + at - 4, 4, escapes, True)
    return at - 4


@triton.jit(do_not_specialize_on_alignment=["jobs", "runs", "starts"])
def encode(jobs, runs, starts, LANES: tl.constexpr, TILE: tl.constexpr):
    """Predict every block, and then write the stream. `starts` receives its offset in its buffer."""
    run = own_run(runs)
    stop = run.first + run.length
    for block in tl.range(job_of(jobs, run).blocks, disable_licm=True):
        for low in tl.range(run.first, stop, TILE, disable_licm=True):
            job, tile = job_of(jobs, run), blocks.tile_at(block, low, stop, TILE)
            shift, cells = blocks.regress(job, tile), _own_cells(job, run) + 32 * (block * run.length - run.first)
            tl.store(cells + tile.within, blocks.expect(job, run.spread, tile, shift), tile.live[:, None])
            places, real = blocks.addresses(job, tile)
            blocks.observe(job, run.spread, tile, shift, load_elements(job.key_rows, places, real), real)
        tl.debug_barrier()
    tl.store(starts + tl.program_id(0), _write(job_of(jobs, run), run, LANES))


@triton.jit(do_not_specialize_on_alignment=["jobs"])
def emit(jobs, TILE: tl.constexpr):
    """Write the rotated mean to the cache, as the nearest finite elements. The axes are tokens, blocks and layers."""
    job, first = job_at(jobs, tl.program_id(2), 0), tl.program_id(0) * TILE
    if (tl.program_id(1) < job.blocks) & (first < job.tokens):
        tile = blocks.tile_at(tl.program_id(1), first, job.tokens, TILE)
        cos, sin, rotated = blocks.rope(job, tile)
        x = blocks.rotate(tl.load(blocks.mean_at(job, tile)), cos, sin, rotated)
        stored = elements.rounded(job.element, clean(x * tl.div_rn(1.0, blocks.unit(job, tile))))
        places, real = blocks.addresses(job, tile)
        store_elements(job.key_rows, places, stored, real & tile.live[:, None])


@triton.jit(do_not_specialize_on_alignment=["jobs"])
def derotate(jobs, TILE: tl.constexpr):
    """Write the cache's elements to the mean, with RoPE undone. The axes are those of `emit`."""
    job, first = job_at(jobs, tl.program_id(2), 0), tl.program_id(0) * TILE
    if (tl.program_id(1) < job.blocks) & (first < job.tokens):
        tile = blocks.tile_at(tl.program_id(1), first, job.tokens, TILE)
        places, real = blocks.addresses(job, tile)
        x = blocks.derotated(job, tile, load_elements(job.key_rows, places, real))
        tl.store(blocks.mean_at(job, tile), tl.where(real, clean(x), 0.0), tile.live[:, None])
