"""Every Triton kernel gives the reference's bits."""

import dataclasses
import functools

import numpy as np
import pytest
from gpu import INTERPRETED, more, moved
from kernel_cases import (
    REFERENCE,
    attended,
    attention_case,
    blank,
    coding_case,
    damaged_cuts,
    every_format,
    logspace,
    make_matrix,
    rand,
    randint,
    randn,
    random_bits,
    random_codes,
    spoil,
    ties,
)
from support import same_bits

from kvdelta.arrays import BF16, FP8_E5M2, FP32, to_host
from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.interface import Stream
from kvdelta.kernels.triton import codes

pytestmark = pytest.mark.slow


def agree(ours, theirs):
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    return all(same_bits(to_host(a), b) for a, b in pairs)


def same_rows(ours, theirs):
    return agree((ours.keys, ours.values), (theirs.keys, theirs.values))


@pytest.mark.parametrize("width", [1, 5, 96, 1100])
def test_rms_and_quantize(triton, width):
    x = spoil(randn(19, width + 3) * logspace(-9, 6, 19)[:, None])
    assert agree(triton.rms(moved(x)[:, 3:], 1e-5), REFERENCE.rms(x[:, 3:], 1e-5))
    gain = rand(-(-(width + 3) // 32) * 32)
    assert agree(triton.quantize(*moved((x, gain)), 32), REFERENCE.quantize(x, gain, 32))


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "gated", "epsilon"),
    [
        (0, 8, 8, False, None),
        (1, 7, 3, False, 1e-5),
        (130, 96, 150, False, None),
        (5, 1536, 17, False, 1e-5),
        (3, 640, 304, True, None),
        *more((999, 4096, 2048, True, 1e-5), (300, 14336, 512, False, None)),
    ],
)
def test_products(triton, tokens, inputs, outputs, gated, epsilon):
    matrix = make_matrix(randn(outputs, inputs), gated)
    x, base = spoil(randn(tokens, inputs) * 3), randn(tokens, matrix.outputs + 5)
    ours, theirs, wider = triton.product(moved(matrix)), REFERENCE.product(matrix), moved(base)
    prepared, expected = ours.prepare(moved(x), epsilon), theirs.prepare(x, epsilon)
    assert agree(prepared, expected) and agree(ours.multiply(prepared), theirs.multiply(expected))
    assert agree(ours.prepare(moved(x), epsilon, remainder=True), theirs.prepare(x, epsilon, remainder=True))
    ours.multiply(prepared, wider[:, :-5]), theirs.multiply(expected, base[:, :-5])
    assert agree(wider, base)


@pytest.mark.parametrize(
    ("tokens", "length", "head_dim", "sinks", "window"),
    [
        (1, 1, 8, 0, 1),
        (70, 90, 40, 0, 1 << 24),
        (5, 300, 96, 4, 9),
        (3, 270, 32, 70, 20),
        *more((700, 3000, 128, 0, 1 << 24), (300, 900, 256, 4, 128)),
    ],
)
def test_attention(triton, tokens, length, head_dim, sinks, window):
    queries, cos, sin, keys, values, gains = attention_case(tokens, length, head_dim)
    keys[1], values[1], queries[:, -head_dim:] = map(spoil, (keys[1], values[1], queries[:, -head_dim:]))
    arguments = (queries[:, 2 * head_dim :], cos, sin, keys, values, gains, sinks, window)
    assert agree(triton.attend(*moved(arguments)), REFERENCE.attend(*arguments))


def test_attention_sums_beyond_32_bits(triton):
    queries, cos, sin, keys, values, gains = attention_case(1, 600, 8)
    arguments = (queries[:, :16] * 0, cos, sin, keys, np.ones_like(values), gains, 0, 600)
    assert agree(triton.attend(*moved(arguments)), REFERENCE.attend(*arguments))


@every_format
@pytest.mark.parametrize(("noise", "lanes"), [(1e-6, 1024), (0.3, 96), ("any bits", 160), *more((1e4, 32), (0.01, 64))])
def test_coder(triton, element, noise, lanes):
    model, batch = coding_case(
        element, [0, 5] if INTERPRETED else [0, 1, 257, 400], 1.0 if noise == "any bits" else noise
    )
    batch = dataclasses.replace(batch, spread=batch.spread * (rand(*batch.spread.shape) + 0.5))
    if noise == "any bits":
        keys, values = (random_bits(part.shape, element.dtype) for part in (batch.keys, batch.values))
        batch = dataclasses.replace(batch, keys=keys, values=values, mean=spoil(batch.mean))
    streams, seen = REFERENCE.coder(model).encode(batch, lanes)
    assert noise != "any bits" or any(streams[-1][:4]), "Some elements must escape."
    coder, empty = triton.coder(moved(model)), moved(blank(batch))
    written, observed = coder.encode(moved(batch), lanes)
    assert written == streams and agree(observed, seen)
    intact, decoded = coder.decode(empty, [Stream(lanes, stream) for stream in streams])
    assert intact and same_rows(empty, batch) and agree(decoded, seen)


def test_chunks_of_one_launch_differ_in_lanes_or_have_no_stream(triton):
    model, batch = coding_case(FORMATS["bf16"], [0, 3, 40, 70], 0.1)
    batch = dataclasses.replace(batch, spread=batch.spread * (rand(3, 96) + 0.5))
    narrow, wide = (REFERENCE.coder(model).encode(batch, lanes)[0] for lanes in (32, 1024))
    ours = moved(dataclasses.replace(blank(batch), absorb=True))
    ours.keys[:, 3:40], ours.values[:, 3:40] = moved((batch.keys[:, 3:40], batch.values[:, 3:40]))
    intact, seen = triton.coder(moved(model)).decode(ours, [Stream(32, narrow[0]), None, Stream(1024, wide[2])])
    expected = REFERENCE.coder(model).decode(dataclasses.replace(batch, absorb=True), [None] * 3)[1]
    assert intact and same_rows(ours, batch) and agree(seen, expected) and agree(ours.mean, batch.mean)


def test_a_long_history_of_levels_wraps_at_32_bits(triton):
    model, batch = coding_case(FORMATS["bf16"], [0, 4], 1.0)
    model = dataclasses.replace(model, level_weights=randint(-(2**20), 2**20, (3, 73)))
    batch = dataclasses.replace(batch, history=randint(-4096, 4096, (70, 4)))
    assert triton.coder(moved(model)).encode(moved(batch), 128)[0] == REFERENCE.coder(model).encode(batch, 128)[0]


@every_format
def test_emit(triton, element):
    model, batch = coding_case(element, [0, 30, 50], 1.0)
    for mean in (batch.mean, spoil(ties(batch.mean.shape))):
        theirs = blank(dataclasses.replace(batch, mean=mean))
        ours = moved(theirs)
        triton.coder(moved(model)).emit(ours), REFERENCE.coder(model).emit(theirs)
        assert same_rows(ours, theirs)


@pytest.mark.parametrize("name", ["fp32", *more("bf16", "fp8_e4m3")])
def test_damaged_streams_are_noticed_and_never_read_beyond(triton, name):
    model, batch = coding_case(FORMATS[name], [0, 4], 0.3)
    (stream,), _ = REFERENCE.coder(model).encode(batch, 128)
    noise, coder = bytes(random_bits((len(stream),), np.uint8).tolist()), triton.coder(moved(model))
    escaping, spare_escape = bytes(4) + b"\xff" * 512, bytes([stream[0] + 1]) + stream[1:4] + bytes(FORMATS[name].size)
    cut = b"", stream[:100], stream[:-1], stream[:-2]
    for data in (*cut, stream + bytes(2), noise, bytes(4) + noise[4:], escaping, spare_escape + stream[4:]):
        assert not coder.decode(moved(blank(batch)), [Stream(128, data)])[0]


@pytest.mark.parametrize("name", ["bf16", *more("fp32", "fp8_e4m3")])
def test_cut_streams_are_the_references_and_their_damage_is_noticed(triton, name):
    model, batch = coding_case(FORMATS[name], [0, 1, 19], 0.3)
    batch = dataclasses.replace(batch, spread=batch.spread * (rand(2, 96) + 0.5))
    (streams, seen), coder = REFERENCE.coder(model).encode(batch, 32, True), triton.coder(moved(model))
    written, observed = coder.encode(moved(batch), 32, True)
    assert written == streams and agree(observed, seen)
    whole, empty = Stream(64, REFERENCE.coder(model).encode(batch, 64)[0][0]), moved(blank(batch))
    intact, decoded = coder.decode(empty, [whole, Stream(32, streams[1], True)])
    assert intact and same_rows(empty, batch) and agree(decoded, seen)
    for data in damaged_cuts(streams[1])[:: 2 if INTERPRETED else 1]:
        assert not coder.decode(moved(blank(batch)), [None, Stream(32, data, True)])[0]


@pytest.mark.parametrize("with_means", [False, True])
def test_scaled_products_of_unlike_sizes_share_a_launch(triton, with_means):
    calls, expected = [], []
    for inputs, outputs, bounds in ((32, 96, [0, 3, 70]), (96, 40, [0, 5])):
        matrix = dataclasses.replace(make_matrix(randn(outputs, inputs), False), hadamard=1)
        x, into = (
            spoil(randn(bounds[-1] + with_means * len(bounds[1:]), inputs)),
            randn(bounds[-1], outputs),
        )
        rest = rand(len(x)), moved(into), bounds, with_means
        calls.append(functools.partial(triton.product(moved(matrix)).add_scaled, moved(x), *rest))
        REFERENCE.product(matrix).add_scaled(x, rest[0], into, bounds, with_means)
        expected.append(into)
    triton.run(calls)
    assert all(agree(call.args[2], into) for call, into in zip(calls, expected, strict=True))


@every_format
def test_spacing(triton, element):
    for part in (random_bits((2, 37, 70), element.dtype), randn(3, 40, 8).astype(element.dtype)):
        assert triton.spacing(moved(part)[:, ::2], 41) == REFERENCE.spacing(part[:, ::2], 41)


@pytest.mark.parametrize(("seed", "programs"), [(0, 1024), (1, 1), *more(*((seed, 1024) for seed in range(2, 12)))])
def test_attention_over_codes(triton, monkeypatch, seed, programs):
    monkeypatch.setattr(codes, "_PROGRAMS", programs)
    model, streams, bounds, queries = random_codes(seed)
    ours = attended(triton, moved(model), streams, bounds, moved(queries))
    np.testing.assert_allclose(ours, attended(REFERENCE, model, streams, bounds, queries), atol=0.05, rtol=1e-2)


@pytest.mark.parametrize("dtype", [FP8_E5M2, BF16, FP32])
@pytest.mark.parametrize("bounds", [[100, 140], [105, 106, 106, 130], [100, 102], [140]])
def test_checksum(triton, dtype, bounds):
    parts = (
        random_bits((3, 40, 50), dtype),
        random_bits((9, 2, 7), dtype).swapaxes(0, 1),
        np.empty((1, 0, 4), dtype),
    )
    ours, theirs = triton.checksum(moved(parts), 140, bounds), REFERENCE.checksum(parts, 140, bounds)
    assert ours.dtype == theirs.dtype and ours.tolist() == theirs.tolist()
