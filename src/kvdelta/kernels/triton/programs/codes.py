"""Attention over fixed-width codes. Keys are rebuilt a tile at a time, and values are summed as codes.

No probability depends on it, so it alone may round as the device likes.
"""

import math

import triton
import triton.language as tl

from kvdelta.kernels.codes import PLANES

_PLANES = tl.constexpr(PLANES)
_RADIANS = tl.constexpr(math.tau / 2**32)  # An angle is a share of a circle in 32 bits, which wraps as it should.
_SIZES = [
    "chunk_count",
    "count",
    "pairs",
    "value_dim",
    "channels",
    "key_bytes",
    "row_bytes",
    "key_width",
    "value_width",
]
_ANYWHERE = ["frequencies", "scale", "centre", "places", "unit", "queries"]


@triton.jit
def _codes(rows, planes, first):
    """Return the codes of the 32 components from `first` on, as [tokens, 32]. `planes` has the planes' counts."""
    component = first + tl.arange(0, 32)[None, :]
    whole, at = tl.zeros((rows.shape[0], 32), tl.int32), 0
    for plane in range(_PLANES):
        count = tl.load(planes + plane)
        bit = tl.load(rows[:, None] + at + component // 8, component < count, 0).to(tl.int32) >> component % 8 & 1
        whole += tl.where(component < count, 2 * bit - 1 << plane, 0)
        at += count // 8
    return whole


@triton.jit
def _scale(index):
    return ((tl.load(index).to(tl.int32) - 128 << 19) + (127 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def _keys(products, token_scale, row, means, scale, centre, places, unit):
    mean = tl.load(means + tl.load(places + row)).to(tl.int8, bitcast=True).to(tl.float32) * tl.load(unit + row)
    return products.to(tl.float32) * token_scale[:, None] * tl.load(scale + row) + (tl.load(centre + row) + mean)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_ANYWHERE)
def attend_codes(
    streams, chunks, key_planes, value_planes, frequencies, weights, scale, centre, places, unit, queries,
    tops, totals, sums,
    chunk_count, count, pairs, value_dim, channels, key_bytes, row_bytes, key_width, value_width,
    QUERIES: tl.constexpr, TOKENS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Attend with some queries of one head over an evenly spaced share of the chunks.

    Each chunk's table row is the offset of its stream, and the positions that bound it.
    """
    head, query = tl.program_id(1), tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)
    asking, live = queries + (head * count + query)[:, None] * 2 * pairs, (query < count)[:, None]
    result = (tl.program_id(0) * tl.num_programs(1) + head).to(tl.int64) * count + query
    own_sums = sums + result[:, None] * (value_width + value_dim)
    top, total = tl.full((QUERIES,), float("-inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    for chunk in range(tl.program_id(0), chunk_count, tl.num_programs(0)):
        means = streams + tl.load(chunks + 3 * chunk)
        start, stop = tl.load(chunks + 3 * chunk + 1).to(tl.int32), tl.load(chunks + 3 * chunk + 2).to(tl.int32)
        for low in range(start, stop, TOKENS):
            position = low + tl.arange(0, TOKENS)
            rows = means + channels + (tl.minimum(position, stop - 1) - start) * row_bytes
            key_scale, scores = _scale(rows + row_bytes - 2), tl.zeros((QUERIES, TOKENS), tl.float32)
            for first_pair in range(0, pairs, PAIRS):
                pair = first_pair + tl.arange(0, PAIRS)[None, :]
                row = head * 2 * pairs + tl.minimum(pair, pairs - 1)
                along, across = tl.zeros((TOKENS, PAIRS), tl.int32), tl.zeros((TOKENS, PAIRS), tl.int32)
                for block in range(key_width // 32):
                    codes = _codes(rows, key_planes, 32 * block).to(tl.int8)
                    columns = weights + (row * (key_width // 32) + block) * 32 + tl.arange(0, 32)[:, None]
                    along = tl.dot(codes, tl.load(columns), along, out_dtype=tl.int32)
                    across = tl.dot(
                        codes, tl.load(columns + pairs * (key_width // 32) * 32), across, out_dtype=tl.int32
                    )
                x = _keys(along, key_scale, row, means, scale, centre, places, unit)
                y = _keys(across, key_scale, row + pairs, means, scale, centre, places, unit)
                angle = (position[:, None] * tl.load(frequencies + pair, pair < pairs, 0)).to(tl.float32) * _RADIANS
                cos, sin, wanted = tl.cos(angle), tl.sin(angle), live & (pair < pairs)
                scores = tl.dot(tl.load(asking + pair, wanted, 0.0), tl.trans(x * cos - y * sin), scores)
                scores = tl.dot(tl.load(asking + pairs + pair, wanted, 0.0), tl.trans(y * cos + x * sin), scores)

            scores = tl.where(position[None, :] < stop, scores, float("-inf"))
            higher, begun = tl.maximum(top, tl.max(scores, 1)), live & (total > 0.0)[:, None]
            shrink, shares = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
            added = tl.sum(shares, 1)
            top, total, shares = higher, total * shrink + added, shares * _scale(rows + row_bytes - 1)[None, :]
            for first in range(0, value_width, 32):
                at, values = own_sums + first + tl.arange(0, 32)[None, :], _codes(rows + key_bytes, value_planes, first)
                tl.store(at, tl.dot(shares, values.to(tl.float32), tl.load(at, begun, 0.0) * shrink[:, None]), live)
            for first in range(0, value_dim, 32):
                channel = first + tl.arange(0, 32)[None, :]
                at, inside = own_sums + value_width + channel, channel < value_dim
                mean = tl.load(means + channels + (head - tl.num_programs(1)) * value_dim + channel, inside, 0)
                mixed = added[:, None] * mean.to(tl.int8, bitcast=True).to(tl.float32)
                tl.store(at, tl.load(at, begun & inside, 0.0) * shrink[:, None] + mixed, live & inside)
            tl.debug_barrier()  # The next tile may read a sum that another thread wrote.
    tl.store(tops + result, top, query < count)
    tl.store(totals + result, total, query < count)
