"""Every back end gives the reference's bits, and the reference is close to the float arithmetic that it stands for."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from kernel_cases import (
    REFERENCE,
    attention_case,
    blank,
    coding_case,
    damaged_cuts,
    every_format,
    full,
    logspace,
    make_matrix,
    ones,
    rand,
    randint,
    randn,
    random_bits,
    rounded_to,
    spoil,
    ties,
    zeros,
)
from numpy.linalg import norm
from support import NATIVE, same_bits, threads

from kvdelta import kernels
from kvdelta.arrays import BF16, FP32
from kvdelta.errors import UsageError
from kvdelta.kernels import tables
from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.fine import FineProduct, quantize_remainder
from kvdelta.kernels.interface import LayerModel, LayerSlice, Matrix, Stream, padded
from kvdelta.kernels.reference import products, rows
from kvdelta.kernels.threads import share
from kvdelta.profiles.parts import independent_model

native = pytest.mark.parametrize("backend", [kernels.select(name) for name in NATIVE], ids=NATIVE)


@native
@pytest.mark.parametrize(("width", "hadamard"), [(5, 1), (32, 32), (96, 32), (1024, 512)])
def test_quantize_and_rms_agree(backend, width, hadamard):
    x, gain = spoil(randn(70, width) * logspace(-9, 6, 70)[:, None]), rand(padded(width)) + 0.1
    assert all(map(same_bits, backend.quantize(x, gain, hadamard), REFERENCE.quantize(x, gain, hadamard)))
    assert same_bits(backend.rms(x, 1e-5), REFERENCE.rms(x, 1e-5))


@native
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "gated"),
    [(0, 8, 8, False), (1, 7, 3, False), (300, 192, 50, False), (7, 64, 48, True)],
)
@pytest.mark.parametrize("epsilon", [None, 1e-5])
def test_products_agree(backend, tokens, inputs, outputs, gated, epsilon):
    matrix = make_matrix(randn(outputs, inputs), gated)
    x, base = spoil(randn(tokens, inputs) * 3), randn(tokens, matrix.outputs)
    ours, theirs = backend.product(matrix), REFERENCE.product(matrix)
    assert same_bits(ours(x, epsilon=epsilon), theirs(x, epsilon=epsilon))
    assert all(map(same_bits, ours.prepare(x, epsilon, remainder=True), theirs.prepare(x, epsilon, remainder=True)))
    assert same_bits(ours(x, epsilon=epsilon, into=base.copy()), theirs(x, epsilon=epsilon, into=base.copy()))


@native
def test_products_do_not_overflow_when_activations_line_up_with_weights(backend):
    x = np.concatenate([np.sign(randn(64, 64)), ones(16, 64), randn(48, 64) ** 5, np.eye(64, dtype=FP32)])
    whole, scale = REFERENCE.quantize(x, ones(64), 1)
    matrix = Matrix(whole, scale, zeros(len(x)), zeros(64), ones(64), 1, len(x))
    both = np.concatenate([x, -x])
    assert same_bits(backend.product(matrix)(both), REFERENCE.product(matrix)(both))


@pytest.mark.parametrize(("weights", "limit"), [(True, 163), (False, 200)])
def test_quantised_rows_keep_their_limits(weights, limit):
    whole, _ = products.quantize(np.concatenate([randn(500, 96) ** power for power in (0, 1, 3)]), weights=weights)
    assert abs(whole).max() == 127
    assert limit - 4 <= norm(whole.reshape(-1, 8, 2, 2), axis=(1, 3)).max() <= limit
    assert not weights or abs(whole[:, 0::2] + whole[:, 1::2]).max() <= 128


def test_product_is_close_to_float():
    weights, x = randn(64, 256), randn(50, 256)
    exact = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) @ weights.T
    assert norm(REFERENCE.product(make_matrix(weights))(x, epsilon=1e-5) - exact) < 0.02 * norm(exact)


@pytest.mark.parametrize("name", kernels.available())
def test_a_fine_product_is_far_closer_to_float(name):
    backend, weights, x, base = kernels.select(name), randn(48, 192), randn(50, 192), randn(50, 48)
    matrix = make_matrix(weights)
    left = quantize_remainder(backend, weights, 1 / matrix.gain, matrix.hadamard, matrix.weights, matrix.scale)
    product, exact = FineProduct(backend, matrix, *left), x @ weights.T
    assert norm(product(x, into=base.copy()) - base - exact) < 3e-4 * norm(exact)
    x = spoil(x)
    assert same_bits(product(x, epsilon=1e-5), FineProduct(REFERENCE, matrix, *left)(x, epsilon=1e-5))


def test_tables_are_close_to_libm():
    x = np.linspace(-40, 40, 5001, dtype=FP32)
    assert abs(rows.power_of_two(x) / np.exp2(x) - 1).max() < 3e-5
    assert abs(products.silu(x) - x / (1 + np.exp(-x))).max() < 2e-5
    positions, frequencies = np.arange(0, 100_000, 37), logspace(0, -5, 16)
    cos, sin = tables.cos_sin(positions, frequencies, FP32)
    angles = (positions.astype(FP32)[:, None] * frequencies).astype(np.float64)
    assert max(abs(cos - np.cos(angles)).max(), abs(sin - np.sin(angles)).max()) < 5e-5


@native
@pytest.mark.parametrize(("tokens", "length", "head_dim"), [(1, 1, 8), (17, 17, 64), (40, 600, 40), (3, 2500, 32)])
@pytest.mark.parametrize(("sinks", "window"), [(0, 1 << 24), (4, 9), (20, 70), (0, 1)])
def test_attention_agrees(backend, tokens, length, head_dim, sinks, window):
    queries, cos, sin, keys, values, gains = attention_case(tokens, length, head_dim)
    for change in (np.copy, spoil):
        arguments = (change(queries), cos, sin, change(keys), change(values), gains, sinks, window)
        assert same_bits(backend.attend(*arguments), REFERENCE.attend(*arguments))


def test_attention_is_close_to_float():
    queries, cos, sin, keys, values, gains = attention_case(90, 90, 64)
    turned = rows.rotate(queries.reshape(90, 6, 64).swapaxes(0, 1), cos, sin)
    batch = (torch.from_numpy(x[None]) for x in (turned, keys, values))
    exact = torch.nn.functional.scaled_dot_product_attention(*batch, is_causal=True, enable_gqa=True)
    exact = np.concatenate(exact[0].numpy(), 1)
    assert norm(REFERENCE.attend(queries, cos, sin, keys, values, gains, 0, 90) - exact) < 0.02 * norm(exact)


@every_format
@pytest.mark.parametrize("lanes", [32, 64, 96])
@pytest.mark.parametrize("noise", [1e-6, 0.01, 1.0, 1e4, "any bits"])
def test_coders_agree_and_round_trip(element, lanes, noise):
    model, layer_slice = coding_case(element, [0, 1, 12, 20], 1.0 if noise == "any bits" else noise)
    if noise == "any bits":
        keys, values = (random_bits(part.shape, element.dtype) for part in (layer_slice.keys, layer_slice.values))
        layer_slice = dataclasses.replace(layer_slice, keys=keys, values=values, mean=spoil(layer_slice.mean))
    streams, seen = REFERENCE.coder(model).encode(layer_slice, lanes)
    for count, name in enumerate(kernels.available(), 1):
        with threads(count):
            coder, empty = kernels.select(name).coder(model), blank(layer_slice)
            assert coder.encode(layer_slice, lanes)[0] == streams
            intact, decoded = coder.decode(empty, [Stream(lanes, stream) for stream in streams])
            assert intact and same_bits(empty.keys, layer_slice.keys) and same_bits(empty.values, layer_slice.values)
            assert all(map(same_bits, decoded, seen))
            assert all(map(same_bits, coder.decode(layer_slice, [None] * 3)[1], seen))


@native
@pytest.mark.parametrize("dropped", [slice(32, 64), slice(1, 80)])
def test_regression_with_scales_of_zero_agrees(backend, dropped):
    model, layer_slice = coding_case(FORMATS["bf16"], [0, 110], 1.0)
    model.regression[1][dropped] = 0
    assert backend.coder(model).encode(layer_slice, 32)[0] == REFERENCE.coder(model).encode(layer_slice, 32)[0]


@native
@every_format
def test_emitted_words_agree(backend, element):
    model, layer_slice = coding_case(element, [0, 30, 200], 1.0)
    shape = layer_slice.mean.shape
    for mean in (layer_slice.mean, spoil(ties(shape)), randint(-999, 999, shape).astype(FP32) / 2048):
        ours, theirs = (blank(dataclasses.replace(layer_slice, mean=mean)) for _ in range(2))
        backend.coder(model).emit(ours), REFERENCE.coder(model).emit(theirs)
        assert same_bits(ours.keys, theirs.keys) and same_bits(ours.values, theirs.values)
        assert np.isfinite(ours.keys.astype(FP32)).all() and ours.keys.astype(FP32).any()


@native
@pytest.mark.parametrize("name", ["bf16", "fp16", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("spread", [1e-12, 1e-4, 1e4])
def test_every_element_round_trips_when_it_is_expected(backend, name, spread):
    element = FORMATS[name]
    every = np.arange(256**element.size, dtype=f"u{element.size}").view(element.dtype).reshape(-1, 32)
    tokens, integers = len(every), np.zeros((1, 1), np.int32)
    coder = backend.coder(
        LayerModel(np.arange(32).astype(np.int32), integers[0] - 1, integers, integers[0], ones(32), None, 4)
    )
    none = zeros(tokens, 0)
    layer_slice = LayerSlice(
        every[None, :, :16],
        every[None, :, 16:],
        ones(32),
        rounded_to(every, FP32),
        full((1, 32), spread),
        none,
        none,
        none.T.astype(np.int32),
        [0, tokens],
    )
    empty = blank(layer_slice)
    assert coder.decode(empty, [Stream(32, coder.encode(layer_slice, 32)[0][0])])[0]
    assert same_bits(np.concatenate([empty.keys, empty.values], 2)[0], every)


@pytest.mark.parametrize(("name", "noise"), [("bf16", 1.0), ("bf16", 0.01), ("fp16", 0.1), ("fp8_e4m3", 0.02)])
def test_size_is_close_to_the_ideal_code_length(name, noise):
    element = FORMATS[name]
    model, layer_slice = coding_case(element, [0, 2000], noise)
    flat = dataclasses.replace(model, regression=None, level_weights=model.level_weights * 0, tail=32)
    layer_slice = dataclasses.replace(layer_slice, spread=layer_slice.spread / 0.8)
    only_values = dataclasses.replace(flat, channels=np.where(model.channels >= 40, model.channels, -1))
    (stream,), _ = kernels.select().coder(only_values).encode(layer_slice, 32)

    elements = np.concatenate(layer_slice.values, 1)
    bits = elements.view(np.uint8 if element.size == 1 else np.int16)
    size, unit = abs(elements.astype(np.float64)), float(layer_slice.unit[0])
    above, below = (abs(rounded_to(each.view(element.dtype), np.float64)) for each in (bits + 1, bits - 1))
    below = np.where(size == 0, 0.0, below)
    mean = layer_slice.mean[:, 64:88] * np.copysign(1, elements.astype(np.float64)) / unit
    normal = torch.distributions.Normal(torch.from_numpy(mean), noise / unit)
    high, low = (normal.cdf(torch.from_numpy(size + neighbour) / 2) for neighbour in (above, below))
    ideal = -(high - low).log2().mean()
    assert ideal - 0.01 < 8 * (len(stream) - 132) / elements.size < ideal + 0.06


@pytest.mark.parametrize("name", kernels.available())
@every_format
def test_damaged_streams_are_noticed(name, element):
    model, layer_slice = coding_case(element, [0, 9], 0.3)
    coder = kernels.select(name).coder(model)
    (stream,), _ = coder.encode(layer_slice, 32)
    noise = bytes(random_bits((len(stream),), np.uint8).tolist())
    for data in (
        b"",
        stream[:3],
        stream[:100],
        stream[:-1],
        stream + b"\0\0",
        noise,
        bytes(4) + noise,
        bytes(len(stream)),
    ):
        assert not coder.decode(blank(layer_slice), [Stream(32, data)])[0]


@native
def test_shapes_that_do_not_fit_never_reach_a_kernel(backend):
    model, layer_slice = coding_case(FORMATS["bf16"], [0, 9], 0.3)
    for wrong in (
        {"mean": layer_slice.mean[:8]},
        {"values": layer_slice.values[:1]},
        {"cos": layer_slice.cos[:, :20]},
        {"bounds": [0, 10]},
    ):
        with pytest.raises(ValueError, match="kernel arguments"):
            backend.coder(model).encode(dataclasses.replace(layer_slice, **wrong), 32)


@pytest.mark.parametrize("lanes", [32, 64, 256])
@pytest.mark.parametrize(("centre", "outliers"), [(0.0, 0.0), (0.0, 0.01), (192.0, 0.0)])
def test_one_chunk_of_whole_blocks_is_the_same_on_any_threads(lanes, centre, outliers):
    """Whole blocks are searched in registers, except for outliers, and for elements far coarser than their spread."""
    tokens, order = 250, np.arange(64, dtype=np.int32)
    regression = REFERENCE.quantize(randn(32, 32) / 50, ones(32), 1)
    model = dataclasses.replace(independent_model(order, np.full(2, -1, np.int32), 4), regression=regression)
    noise = randn(2, 1, tokens, 32) * np.where(rand(2, 1, tokens, 32) < outliers, 31, 1)
    mean, none = full((tokens, 64), centre), zeros(tokens, 0)
    layer_slice = LayerSlice(
        *(centre + noise).astype(BF16), ones(64), mean, ones(1, 64), none, none, none.T.astype(np.int32), [0, tokens]
    )
    streams, seen = REFERENCE.coder(model).encode(layer_slice, lanes)
    for name, count in itertools.product(NATIVE, (1, 2, 5)):
        with threads(count):
            coder, empty = kernels.select(name).coder(model), blank(layer_slice)
            intact, decoded = coder.decode(empty, [Stream(lanes, streams[0])])
            assert coder.encode(layer_slice, lanes)[0] == streams
        assert intact and same_bits(empty.values, layer_slice.values) and all(map(same_bits, decoded, seen))


def test_shared_work_is_done_once_and_its_errors_reach_the_caller():
    done = []
    with threads(2):
        share(done.append, range(20))
        with pytest.raises(ZeroDivisionError):
            share(lambda item: 1 / (item - 13), range(20))
        assert sorted(done) == list(range(20)) and torch.get_num_threads() == 2


def test_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("KVDELTA_KERNELS", "quantum")
    with pytest.raises(UsageError, match=r"'quantum'.*portable"):
        kernels.select()


@pytest.mark.parametrize("name", kernels.available())
def test_a_cut_stream_is_its_runs_as_chunks_and_its_damage_is_noticed(name):
    model, batch = coding_case(FORMATS["bf16"], [0, 19], 0.3)
    coder, as_chunks = (
        kernels.select(name).coder(model),
        {"bounds": [0, 8, 16, 19], "spread": batch.spread.repeat(3, 0)},
    )
    (stream,), seen = coder.encode(batch, 32, True)
    assert stream[12:] == b"".join(REFERENCE.coder(model).encode(dataclasses.replace(batch, **as_chunks), 32)[0])
    intact, decoded = coder.decode(empty := blank(batch), [Stream(32, stream, True)])
    assert intact and same_bits(empty.keys, batch.keys) and same_bits(decoded.residual, seen.residual)
    assert not any(coder.decode(blank(batch), [Stream(32, data, True)])[0] for data in damaged_cuts(stream))
