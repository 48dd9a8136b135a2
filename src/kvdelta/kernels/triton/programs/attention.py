"""Causal attention. Its int8 operands are padded to whole tiles of TILE tokens and DIM channels."""

import triton
import triton.language as tl

from kvdelta.kernels.triton.programs.rows import clean, hadamard, load_tile, nearest, peak, power_of_two


@triton.jit
def _quantize(x, targets, scales):
    gain = tl.div_rn(127.0, peak(x))
    tl.store(targets, nearest(x * gain[:, None]).to(tl.int8))
    tl.store(scales, tl.div_rn(1.0, gain))


@triton.jit
def _gains(gains, head, width, DIM: tl.constexpr):
    channel = tl.arange(0, DIM)[None, :]
    return tl.load(gains + head * width + channel, channel < width, 0.0)


@triton.jit(do_not_specialize=["length"])
def prepare_context(
    keys, values, length, dim, gains, width, k, v, STAGES: tl.constexpr, TILE: tl.constexpr, DIM: tl.constexpr
):
    """Quantise keys and values. Values are stored channel by channel, the layout that the int8 product needs."""
    head, room = tl.program_id(1).to(tl.int64), tl.num_programs(0) * TILE
    token, channel = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    source, live, row = (head * length + token) * dim, token < length, head * room + token
    x = clean(load_tile(keys + source, live, 0, dim, DIM)) - _gains(gains.key_centre, head, width, DIM)
    x = hadamard(clean(x * _gains(gains.key_gain, head, width, DIM)), STAGES)
    _quantize(x, k.whole + row[:, None] * DIM + channel, k.scale + row)
    x = clean(load_tile(values + source, live, 0, dim, DIM))
    _quantize(x, v.whole + (head * DIM + channel) * room + token[:, None], v.scale + row)


@triton.jit(do_not_specialize=["tokens", "group"])
def prepare_queries(
    queries, cos, sin, tokens, dim, group, gains, width, q, STAGES: tl.constexpr, TILE: tl.constexpr, DIM: tl.constexpr
):
    head, half = tl.program_id(1).to(tl.int64), dim // 2
    token, channel = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    second, inside = channel >= half, (token < tokens)[:, None] & (channel < dim)
    pair = tl.where(second, channel - half, channel)
    source, turn = queries + (token[:, None] * tl.num_programs(1) + head) * dim, token[:, None] * half + pair
    along = clean(tl.load(source + channel, inside, 0.0)) * tl.load(cos + turn, inside, 0.0)
    across = clean(tl.load(source + tl.where(second, pair, pair + half), inside, 0.0)) * tl.load(
        sin + turn, inside, 0.0
    )
    x = tl.where(second, along + across, along - across)
    x = hadamard(clean(x * _gains(gains.query_gain, head // group, width, DIM)), STAGES)
    row = head * tl.num_programs(0) * TILE + token
    _quantize(x, q.whole + row[:, None] * DIM + channel, q.scale + row)


@triton.jit
def _scores(step, view, TILE: tl.constexpr, DIM: tl.constexpr):
    """Return the masked scores against the `step`th tile of keys that these queries see, and its positions."""
    query, query_scale, query_at, keys, key_scales, sinks, window, sink_tiles, skipped = view
    key_at = tl.where(step < sink_tiles, step, step + skipped) * TILE + tl.arange(0, TILE)
    key = tl.load(keys + key_at[None, :].to(tl.int64) * DIM + tl.arange(0, DIM)[:, None])
    scores = tl.dot(query, key, out_dtype=tl.int32).to(tl.float32) * tl.load(key_scales + key_at)[None, :] * query_scale
    at = key_at[None, :]
    return tl.where((at <= query_at) & ((at > query_at - window) | (at < sinks)), scores, -(2.0**127)), key_at


@triton.jit
def _probability(scores, best):
    below = tl.maximum(scores - best[:, None], -40.0)
    return tl.where(below > -40.0, power_of_two(below), 0.0)


@triton.jit(do_not_specialize=["tokens", "length", "group", "sinks", "window"])
def attend(q, k, v, tokens, length, dim, group, sinks, window, out, TILE: tl.constexpr, DIM: tl.constexpr):
    """Attend in three passes over the keys: rounding a weight needs its row's best score and largest weight."""
    head, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE
    token, channel = first + tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    row, room = head * tl.num_programs(0) * TILE + token, tl.cdiv(length, TILE) * TILE
    context, earlier = head // group * room, length - tokens
    recent = tl.maximum(earlier + first - window + 1, 0) // TILE
    sink_tiles = tl.minimum(tl.cdiv(sinks, TILE), recent)
    skipped = recent - sink_tiles
    steps = tl.cdiv(tl.minimum(earlier + first + TILE, length), TILE) - skipped
    query, query_scale = tl.load(q.whole + row[:, None] * DIM + channel), tl.load(q.scale + row)[:, None]
    keys, key_scales, query_at = k.whole + context * DIM, k.scale + context, earlier + token[:, None]
    view = query, query_scale, query_at, keys, key_scales, sinks, window, sink_tiles, skipped

    best = tl.full((TILE,), -(2.0**127), tl.float32)
    for step in range(steps):
        scores, key_at = _scores(step, view, TILE, DIM)
        best = tl.maximum(best, tl.max(scores, 1))

    total, heaviest = tl.zeros((TILE,), tl.int64), tl.zeros((TILE,), tl.float32)
    for step in range(steps):
        scores, key_at = _scores(step, view, TILE, DIM)
        probability = _probability(scores, best)
        total += tl.sum(nearest(probability * 2.0**22), 1)
        heaviest = tl.maximum(heaviest, tl.max(probability * tl.load(v.scale + context + key_at)[None, :], 1))

    gain, mixed = tl.div_rn(32767.0, heaviest), tl.zeros((TILE, DIM), tl.int64)
    for step in range(steps):
        scores, key_at = _scores(step, view, TILE, DIM)
        weight = _probability(scores, best) * tl.load(v.scale + context + key_at)[None, :]
        negated = -nearest(weight * gain[:, None])  # Only when negated does every weight split into two signed bytes.
        value = tl.load(v.whole + context * DIM + channel.to(tl.int64) * room + key_at[:, None])
        high = tl.dot((negated + 128 >> 8).to(tl.int8), value, out_dtype=tl.int32)
        mixed -= tl.dot(negated.to(tl.int8), value, high << 8, out_dtype=tl.int32)

    y = mixed.to(tl.float32) * tl.div_rn(2.0**22, gain * total.to(tl.float32))[:, None]
    target = out + (token[:, None].to(tl.int64) * tl.num_programs(1) + head) * dim + channel
    tl.store(target, y, (token < tokens)[:, None] & (channel < dim))
