"""The kernels for int8 matrix products: `prepare` quantises the activations, and `multiply` applies the weights."""

import triton
import triton.language as tl

from kvdelta.kernels.triton.programs.rows import (
    aligned,
    clamp,
    clean,
    hadamard,
    load_tile,
    nearest,
    peak,
    power_of_two,
    small,
    typed,
)

_MINUS_LOG2_E = tl.constexpr(float.fromhex("-0x1.715476p0"))


@triton.jit
def longest_group(x, fine):
    """Return the largest squared norm among each row's sets of 16 values, as the reference's `int8_gain` does."""
    whole = nearest(x * fine[:, None])
    squares = tl.reshape(whole * whole, (x.shape[0], x.shape[1] // 32, 32))
    second = tl.sum(tl.where((tl.arange(0, 32) & 2)[None, None, :] != 0, squares, 0), 2)
    return tl.max(tl.maximum(tl.sum(squares, 2) - second, second), 1)


@triton.jit
def activation_gain(fine, longest):
    length = tl.sqrt_rn(tl.maximum(longest, 1).to(tl.float32))
    return fine * tl.minimum(tl.div_rn(197.0, length), 127 / 1024)


@triton.jit(do_not_specialize_on_alignment=["table"])
def prepare_each(table, STAGES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Run `prepare` on the table row that the second axis picks. The row has its arguments, except `rms`."""
    at = table + 10 * tl.program_id(1)
    prepare(
        typed(at, 0, tl.float32), small(at, 1), small(at, 2), small(at, 3), None, typed(at, 4, tl.float32),
        typed(at, 5, tl.float32), small(at, 6), aligned(at, 7, tl.float32), aligned(at, 8, tl.int8),
        typed(at, 9, tl.float32), STAGES, False, ROWS, COLUMNS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["x", "stride", "rows", "inputs", "centres", "gains", "blocks"])
def prepare(
    x,
    stride,
    rows,
    inputs,
    rms,
    centres,
    gains,
    blocks,
    rotated,
    whole,
    scale,
    STAGES: tl.constexpr,
    REMAINDER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Quantise rows of activations. A row may not fit in registers, so it is kept in `rotated` between passes."""
    width = 32 * blocks
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, starts = row < rows, rotated + row * width
    largest = tl.zeros((ROWS,), tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = column < width
        y = load_tile(x + row * stride, live, first, inputs, COLUMNS)
        if rms is not None:
            y = tl.where(column < inputs, clean(y) * tl.div_rn(1.0, tl.load(rms + row, live, 1.0))[:, None], 0.0)
        y = clean((y - tl.load(centres + column, inside, 0.0)) * tl.load(gains + column, inside, 0.0))
        y = hadamard(y, STAGES)
        largest = tl.maximum(largest, peak(y))
        tl.store(starts[:, None] + column, y, live[:, None] & inside)
    tl.debug_barrier()  # A thread may read what another wrote.

    fine = tl.div_rn(1024.0, largest)
    longest = tl.zeros((ROWS,), tl.int32)
    for first in range(0, width, COLUMNS):
        longest = tl.maximum(longest, longest_group(load_tile(starts, live, first, width, COLUMNS), fine))
    gain = activation_gain(fine, longest)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        exact, wanted = load_tile(starts, live, first, width, COLUMNS) * gain[:, None], live[:, None] & (column < width)
        rounded = nearest(exact)
        tl.store(whole + row[:, None] * width + column, rounded.to(tl.int8), wanted)
        if REMAINDER:
            left = nearest((exact - rounded.to(tl.float32)) * 64.0)
            tl.store(whole + (row[:, None] + rows) * width + column, left.to(tl.int8), wanted)
    step = tl.div_rn(1.0, gain)
    tl.store(scale + row, step, live)
    if REMAINDER:
        tl.store(scale + row + rows, step * 0.015625, live)


@triton.jit
def _silu(x):
    x = clean(x)
    return tl.div_rn(x, 1.0 + power_of_two(clamp(x * _MINUS_LOG2_E, -40.0, 40.0)))


@triton.jit
def _affine(total, row_scale, scales, biases, wanted):
    return total.to(tl.float32) * row_scale * tl.load(scales, wanted, 0.0) + tl.load(biases, wanted, 0.0)


@triton.jit(do_not_specialize=["row_scales", "rows", "blocks", "scales", "biases", "outputs", "out", "stride"])
def multiply(
    whole,
    row_scales,
    rows,
    blocks,
    weights,
    scales,
    biases,
    outputs,
    out,
    stride,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    live, wanted = row < rows, output < outputs
    source = output + (output & ~7) if GATED else output  # The gate's row of weights. Its partner's is 8 further.
    depth, width = tl.arange(0, DEPTH), 32 * blocks
    total, partner = tl.zeros((ROWS, OUTPUTS), tl.int32), tl.zeros((ROWS, OUTPUTS), tl.int32)
    for first in range(0, width, DEPTH):
        at = first + depth
        x = tl.load(whole + row * width + at[None, :], live & (at[None, :] < width), 0)
        columns, inside = weights + source.to(tl.int64) * width + at[:, None], wanted & (at[:, None] < width)
        total = tl.dot(x, tl.load(columns, inside, 0), total, out_dtype=tl.int32)
        if GATED:
            partner = tl.dot(x, tl.load(columns + 8 * width, inside, 0), partner, out_dtype=tl.int32)
    row_scale = tl.load(row_scales + row, live, 0.0)
    y = _affine(total, row_scale, scales + source, biases + source, wanted)
    if GATED:
        y = _silu(y) * _affine(partner, row_scale, scales + source + 8, biases + source + 8, wanted)
    target = out + row * stride + output
    if ADD:
        y = tl.load(target, live & wanted, 0.0) + y
    tl.store(target, y, live & wanted)


@triton.jit(do_not_specialize_on_alignment=["table"])
def multiply_each(table, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """Run `multiply`, with no gate, on the table row that the third axis picks. The row has its arguments."""
    at = table + 10 * tl.program_id(2)
    if (tl.program_id(0) * ROWS < small(at, 2)) & (tl.program_id(1) * OUTPUTS < small(at, 7)):
        multiply(
            aligned(at, 0, tl.int8), typed(at, 1, tl.float32), small(at, 2), small(at, 3), aligned(at, 4, tl.int8),
            typed(at, 5, tl.float32), typed(at, 6, tl.float32), small(at, 7), typed(at, 8, tl.float32), small(at, 9),
            False, False, ROWS, OUTPUTS, DEPTH,
        )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["table", "chunks"])
def add_scaled(table, chunks, TILE: tl.constexpr):
    """Compute `Product.add_scaled` on prepared rows. The axes are the chunk, its token tile and an output tile.

    A chunk is its row of the table, its first token, its count of tokens, its first prepared row, and whether that is
    a mean.
    """
    chunk = chunks + 5 * tl.program_id(0)
    at, count, has_mean = table + 10 * small(chunk, 0), small(chunk, 2), small(chunk, 4)
    whole, row_scales, steps = aligned(at, 0, tl.int8), typed(at, 1, tl.float32), typed(at, 2, tl.float32)
    width, weights, outputs = 32 * small(at, 3), aligned(at, 4, tl.int8), small(at, 7)
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    output, depth = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :], tl.arange(0, 32)
    mean_row, row = tl.load(chunk + 3), tl.load(chunk + 3) + has_mean + tl.minimum(token, count - 1)
    wanted = output < outputs
    total, shared = tl.zeros((TILE, TILE), tl.int32), tl.zeros((16, TILE), tl.int32)
    for first in range(0, width, 32):
        columns = tl.load(weights + output * width + first + depth[:, None], wanted, 0)
        total = tl.dot(tl.load(whole + row * width + first + depth[None, :]), columns, total, out_dtype=tl.int32)
        mean = tl.broadcast_to(tl.load(whole + mean_row * width + first + depth[None, :]), (16, 32))
        shared = tl.dot(mean, columns, shared, out_dtype=tl.int32)
    scales, biases = typed(at, 5, tl.float32) + output, typed(at, 6, tl.float32) + output
    target, inside = typed(at, 8, tl.float32) + (tl.load(chunk + 1) + token) * tl.load(at + 9) + output, token < count
    y = tl.load(target, inside & wanted, 0.0)
    if has_mean != 0:
        mean_scale = tl.load(row_scales + mean_row) * tl.load(steps + mean_row)
        y += _affine(tl.max(shared, 0)[None, :], mean_scale, scales, biases, wanted)
    y += _affine(total, tl.load(row_scales + row) * tl.load(steps + row), scales, biases, wanted)
    tl.store(target, y, inside & wanted)
