"""What a layer's kernels do with one block of a tile of tokens: predict it, and take its residuals and levels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvdelta.kernels.triton.programs import elements
from kvdelta.kernels.triton.programs.job import ABSORB, KEEP
from kvdelta.kernels.triton.programs.parts import channel_address
from kvdelta.kernels.triton.programs.products import activation_gain, longest_group
from kvdelta.kernels.triton.programs.rows import clamp, clean, float_bits, nearest, peak


class Tile(NamedTuple):
    """One block of a tile of tokens. Tokens beyond the end repeat the last, so that only stores need a mask."""

    block: Any
    token: Any  # [tokens]
    live: Any  # [tokens]
    column: Any  # [1, 32]
    within: Any  # [tokens, 32]: each element's place in a buffer of one block.


@triton.jit
def tile_at(block, first, stop, TILE: tl.constexpr):
    token, lane = first + tl.arange(0, TILE), tl.arange(0, 32)[None, :]
    last = tl.minimum(token, stop - 1)
    return Tile(block, last, token < stop, block * 32 + lane, last[:, None] * 32 + lane)


@triton.jit
def channel_places(job, channel):
    """Return the addresses of these channels in token 0, and the stride to the next token."""
    key_channels = job.key_rows.heads * job.key_rows.dim
    is_key = channel < key_channels
    start = tl.where(
        is_key, channel_address(job.key_rows, channel), channel_address(job.value_rows, channel - key_channels)
    )
    return start, tl.where(is_key, job.key_rows.row_stride, job.value_rows.row_stride)


@triton.jit
def addresses(job, tile):
    """Return the addresses of the tile's elements in the cache, and which of its channels are not padding."""
    channel = tl.load(job.channels + tile.column)
    start, stride = channel_places(job, channel)
    return start + tile.token[:, None] * stride, channel >= 0


@triton.jit
def mean_at(job, tile):
    return job.mean + tile.token[:, None] * job.mean_stride + tile.column


@triton.jit
def _swap_halves(x):
    first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, 16)), (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(second, first), (0, 2, 1)), (x.shape[0], 32))


@triton.jit
def rope(job, tile):
    """Return the block's cos and sin, and for each element whether it is rotated at all."""
    rotation = tl.load(job.rotation + tile.block + 0 * tile.column)
    at = tile.token[:, None] * job.rope_stride + rotation + tile.column % 16
    return tl.load(job.cos + at, rotation >= 0, 0.0), tl.load(job.sin + at, rotation >= 0, 0.0), rotation >= 0


@triton.jit
def rotate(x, cos, sin, rotated):
    along, across = x * cos, _swap_halves(x) * sin
    return tl.where(rotated, tl.where(tl.arange(0, 32)[None, :] < 16, along - across, along + across), x)


@triton.jit
def unit(job, tile):
    return tl.where(job.key_rows.size == 1, tl.load(job.unit + tile.column), 1.0)


@triton.jit
def regress(job, tile):
    """Return what the regression on the earlier blocks adds to the mean."""
    lane, shift = tl.arange(0, 32), tl.zeros(tile.within.shape, tl.float32)
    earlier_rows = job.whole + tile.token[:, None] * (job.blocks * 32) + lane[None, :]
    for earlier in range(tile.block * job.regressed):
        row = (tile.block * (tile.block - 1) // 2 + earlier) * 32 + lane[None, :]
        weights = tl.load(job.weights + row * 32 + lane[:, None])
        total = tl.dot(tl.load(earlier_rows + earlier * 32), weights, out_dtype=tl.int32).to(tl.float32)
        scale = tl.load(job.scales + earlier * job.tokens + tile.token)[:, None]
        shift += total * scale * tl.load(job.weight_scales + row)
    return shift


@triton.jit
def _weighted_levels(levels, stride, count, weights, token):
    total = tl.zeros(token.shape, tl.int32)
    for start in range(0, count, 32):
        index = start + tl.arange(0, 32)[:, None]
        known = tl.load(levels + index * stride + token[None, :], index < count, 0)
        total += tl.sum(tl.load(weights + index, index < count, 0) * known, 0)
    return total


@triton.jit
def expect(job, spread, tile, shift):
    """Return each element's grid, from its predicted mean and variance."""
    weights = job.level_weights + tile.block * (job.remembered + job.blocks)
    total = _weighted_levels(job.history, job.history_stride, job.remembered, weights, tile.token)
    total += _weighted_levels(job.levels, job.tokens, tile.block, weights + job.remembered, tile.token)
    level = clamp((total >> 12) + tl.load(job.level_bias + tile.block), -4096, 4096)
    relative = (level + (127 << 7) << 16).to(tl.float32, bitcast=True)

    cos, sin, rotated = rope(job, tile)
    expected, variance = rotate(tl.load(mean_at(job, tile)) + shift, cos, sin, rotated), tl.load(spread + tile.column)
    variance = tl.where(rotated, variance * (cos * cos) + tl.load(spread + (tile.column ^ 16)) * (sin * sin), variance)
    inverse = tl.div_rn(1.0, unit(job, tile))
    return elements.lay_grid(job.element, expected * inverse, variance * relative[:, None] * inverse * inverse)


@triton.jit
def derotated(job, tile, stored):
    cos, sin, rotated = rope(job, tile)
    return rotate(elements.value(job.element, stored) * unit(job, tile), cos, sin * -1.0, rotated)


@triton.jit
def observe(job, spread, tile, shift, stored, active):
    x = derotated(job, tile, stored)
    mean, live = tl.load(mean_at(job, tile)), tile.live[:, None]
    residual = tl.where(active, clean(x - mean), 0.0)
    place = tile.token[:, None] * (job.blocks * 32) + tile.column
    if job.keeps == KEEP:
        tl.store(job.residual + place, residual, live)
    elif job.keeps == ABSORB:
        tl.debug_barrier()  # Every thread that holds a copy of the mean has read it.
        tl.store(mean_at(job, tile), mean + residual, live)

    sharpness = tl.div_rn(256.0, tl.sqrt_rn(tl.load(spread + tile.column)))
    surprise = nearest(tl.minimum(tl.abs(clean(residual - shift)) * sharpness, 2.0**22))
    count = tl.maximum(tl.sum(active.to(tl.int32), 1), 1)
    average = tl.div_rn((tl.sum(tl.where(active, surprise, 0), 1) + 1).to(tl.float32), count.to(tl.float32))
    tl.store(job.levels + tile.block * job.tokens + tile.token, (float_bits(average) >> 15) - (135 << 8), tile.live)

    if job.regressed != 0:
        weighted = clean(residual * tl.load(job.residual_gain + tile.column))
        fine = tl.div_rn(1024.0, peak(weighted))
        gain = activation_gain(fine, longest_group(weighted, fine))
        tl.store(job.whole + place, nearest(weighted * gain[:, None]).to(tl.int8), live)
        tl.store(job.scales + tile.block * job.tokens + tile.token, tl.div_rn(1.0, gain), tile.live)
