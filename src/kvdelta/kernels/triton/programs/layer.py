"""The kernels that predict a layer's blocks and take their residuals and levels.

Each program instance handles TILE tokens of one block. Blocks are counted from `first_block`.
"""

import triton
import triton.language as tl

from kvdelta.kernels.triton.programs import elements
from kvdelta.kernels.triton.programs.products import activation_gain, longest_group
from kvdelta.kernels.triton.programs.rows import clamp, clean, float_bits, nearest, peak


@triton.jit
def _tile(job, tokens, first_block, TILE: tl.constexpr):
    """Tokens beyond the end repeat the last, so that only stores need a mask."""
    block, token = first_block + tl.program_id(1), tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live, token, column = token < tokens, tl.minimum(token, tokens - 1), block * 32 + tl.arange(0, 32)[None, :]
    return block, token, live, column, token[:, None] * job.width + column


@triton.jit
def _swap_halves(x):
    first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, 16)), (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(second, first), (0, 2, 1)), (x.shape[0], 32))


@triton.jit
def _rope(job, token, rotation):
    at = token[:, None] * job.rope_columns + rotation + tl.arange(0, 32)[None, :] % 16
    return tl.load(job.cos + at), tl.load(job.sin + at)


@triton.jit
def _rotate(x, cos, sin):
    along, across = x * cos, _swap_halves(x) * sin
    return tl.where(tl.arange(0, 32)[None, :] < 16, along - across, along + across)


@triton.jit
def _spread(job, token, column):
    return tl.load(job.spread + tl.load(job.chunk_of + token)[:, None] * job.width + column)


@triton.jit(do_not_specialize=["tokens", "first_block"])
def regress(job, tokens, first_block, weights, scales, TILE: tl.constexpr):
    block, token, live, _, at = _tile(job, tokens, first_block, TILE)
    lane = tl.arange(0, 32)
    shift = tl.zeros((TILE, 32), tl.float32)
    for earlier in range(block):
        row = (block * (block - 1) // 2 + earlier).to(tl.int64) * 32 + lane[None, :]
        whole = tl.load(job.whole + token[:, None] * job.width + earlier * 32 + lane[None, :])
        total = tl.dot(whole, tl.load(weights + row * 32 + lane[:, None]), out_dtype=tl.int32)
        shift += total.to(tl.float32) * tl.load(job.scales + earlier * tokens + token)[:, None] * tl.load(scales + row)
    tl.store(job.shift + at, shift, live[:, None])


@triton.jit(do_not_specialize=["tokens", "first_block", "history"])
def expect(job, tokens, first_block, history, level_weights, level_bias, TILE: tl.constexpr):
    block, token, live, column, at = _tile(job, tokens, first_block, TILE)
    known, weights = history + block, level_weights + block * (history + job.width // 32)
    total = tl.zeros((TILE,), tl.int32)
    for start in range(0, known, 32):
        index = start + tl.arange(0, 32)[:, None]
        levels = tl.load(job.levels + index * tokens + token[None, :], index < known, 0)
        total += tl.sum(tl.load(weights + index, index < known, 0) * levels, 0)
    level = clamp((total >> 12) + tl.load(level_bias + block), -4096, 4096)
    relative = (level + (127 << 7) << 16).to(tl.float32, bitcast=True)

    expected, variance = tl.load(job.mean + at) + tl.load(job.shift + at), _spread(job, token, column)
    rotation = tl.load(job.rotation + block)
    if rotation >= 0:
        cos, sin = _rope(job, token, rotation)
        expected = _rotate(expected, cos, sin)
        variance = variance * (cos * cos) + _spread(job, token, column ^ 16) * (sin * sin)
    inverse = tl.div_rn(1.0, tl.load(job.unit + column))
    variance = variance * relative[:, None] * inverse * inverse
    tl.store(
        job.grids + at,
        elements.lay_grid(elements.element_format(job.element), expected * inverse, variance),
        live[:, None],
    )


@triton.jit(do_not_specialize=["tokens", "first_block", "history"])
def observe(job, tokens, first_block, history, residual_gain, TILE: tl.constexpr):
    block, token, live, column, at = _tile(job, tokens, first_block, TILE)
    channel = tl.load(job.channels + column)
    active = channel >= 0
    mine = tl.load(job.elements + token[:, None] * job.row + channel, active, 0)
    x = elements.value(elements.element_format(job.element), mine) * tl.load(job.unit + column)
    rotation = tl.load(job.rotation + block)
    if rotation >= 0:
        cos, sin = _rope(job, token, rotation)
        x = _rotate(x, cos, sin * -1.0)
    residual = tl.where(active, clean(x - tl.load(job.mean + at)), 0.0)
    tl.store(job.residual + at, residual, live[:, None])

    sharpness = tl.div_rn(256.0, tl.sqrt_rn(_spread(job, token, column)))
    surprise = nearest(tl.minimum(tl.abs(clean(residual - tl.load(job.shift + at))) * sharpness, 2.0**22))
    count = tl.maximum(tl.sum(active.to(tl.int32), 1), 1)
    average = tl.div_rn((tl.sum(tl.where(active, surprise, 0), 1) + 1).to(tl.float32), count.to(tl.float32))
    tl.store(job.levels + (history + block) * tokens + token, (float_bits(average) >> 15) - (135 << 8), live)

    weighted = clean(residual * tl.load(residual_gain + column))
    fine = tl.div_rn(1024.0, peak(weighted))
    gain = activation_gain(fine, longest_group(weighted, fine))
    tl.store(job.whole + at, nearest(weighted * gain[:, None]).to(tl.int8), live[:, None])
    tl.store(job.scales + block * tokens + token, tl.div_rn(1.0, gain), live)


@triton.jit(do_not_specialize=["tokens", "first_block"])
def emit(job, tokens, first_block, out, TILE: tl.constexpr):
    """Write the rotated mean to `out`, divided by any FP8 scale and in the cache's channel order."""
    block, token, live, column, at = _tile(job, tokens, first_block, TILE)
    x, rotation = tl.load(job.mean + at), tl.load(job.rotation + block)
    if rotation >= 0:
        cos, sin = _rope(job, token, rotation)
        x = _rotate(x, cos, sin)
    channel = tl.load(job.channels + column)
    x = clean(x * tl.div_rn(1.0, tl.load(job.unit + column)))
    tl.store(out + token[:, None] * job.row + channel, x, live[:, None] & (channel >= 0))
