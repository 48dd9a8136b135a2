"""Rows in ggml's types: every back end gives the reference's bits, and the blocks are read as gguf reads them."""

import dataclasses

import gguf
import numpy as np
import pytest
from kernel_cases import full, ones, rand, randint, randn, random_bits, zeros
from numpy.linalg import norm
from support import NATIVE, same_bits, threads

from kvdelta import Codec, KVCache, kernels
from kvdelta.arrays import FP16
from kvdelta.cache import Rows, Shape
from kvdelta.errors import CacheError
from kvdelta.fitting import rotary
from kvdelta.kernels import tables
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.interface import LayerModel, LayerSlice, Stream
from kvdelta.kernels.reference import ggml_blocks, rows

REFERENCE = kernels.select("reference")
KINDS = {
    "q8_0": (Ggml("q8_0", 64, True), Ggml("q8_0", 64)),
    "q4_0": (Ggml("q4_0", 64), Ggml("q4_0")),
    "f16 and q4_0": (Ggml("f16", 1, True), Ggml("q4_0", 32)),
    "q8_0 and bf16": (Ggml("q8_0"), Ggml("bf16")),
}
every_pair = pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)


def coding_case(kinds, bounds, noise, pairs=32):
    """Two heads of keys, of which `pairs` pairs rotate, and one of values."""
    shape, tokens = Shape(2, 64, 1, 64), bounds[-1]
    rope, (order,) = rotary.arrange(rand(pairs), [rotary.halves(pairs)], (shape,))
    blocks, width = len(order.rotation), len(order.channels)
    regression = REFERENCE.quantize(randn(blocks * (blocks - 1) * 16, 32) * noise / 200, ones(32), 1)
    weights, bias = randint(300, (blocks, blocks + 1)), randint(-9, 9, (blocks,))
    model = LayerModel(order.channels, order.rotation, weights, bias, full((width,), 1 / noise), regression, 16)
    cos, sin = tables.cos_sin(np.arange(tokens), rand(len(rope.columns)), FP16)
    mean, x = randn(tokens, width), zeros(tokens, 193)
    for part, channels, at in zip(
        np.split(mean, blocks, 1), order.channels.reshape(-1, 32), order.rotation, strict=True
    ):
        x[:, channels] = rows.rotate(part, cos[:, at : at + 16], sin[:, at : at + 16]) if at >= 0 else part
    parts = np.split(np.stack(np.split(x[:, :192] + noise * randn(tokens, 192), 3, 1)), [2])
    keys, values = (ggml_blocks.from_floats(*pair) for pair in zip(kinds, parts, strict=True))
    spread, history = full((len(bounds) - 1, width), noise**2), randint(-99, 99, (1, tokens))
    return model, LayerSlice(keys, values, ones(width), mean, spread, cos, sin, history, bounds, ggml=kinds)


def replaced(layer_slice, make):
    return dataclasses.replace(layer_slice, keys=make(layer_slice.keys), values=make(layer_slice.values))


@every_pair
@pytest.mark.parametrize(("noise", "pairs"), [(1e-4, 32), (0.1, 12), (30.0, 16), ("any bits", 32)])
def test_coders_agree_and_round_trip(kinds, noise, pairs):
    model, layer_slice = coding_case(kinds, [0, 1, 100], 1.0 if noise == "any bits" else noise, pairs)
    if noise == "any bits":
        layer_slice = replaced(layer_slice, lambda part: random_bits(part.shape, part.dtype))
        layer_slice.mean[::7, ::5] = np.tile([np.nan, 3e38, -np.inf], 5)[:, None]
    streams, seen = REFERENCE.coder(model).encode(layer_slice, 32)
    for count, name in enumerate(kernels.available(), 1):
        with threads(count):
            coder, empty = kernels.select(name).coder(model), replaced(layer_slice, np.zeros_like)
            assert name == "reference" or coder.encode(layer_slice, 32)[0] == streams
            intact, decoded = coder.decode(empty, [Stream(32, stream) for stream in streams])
            assert intact and all(map(same_bits, empty.pair, layer_slice.pair))
            assert all(map(same_bits, decoded, seen))
            assert all(map(same_bits, coder.decode(layer_slice, [None] * 2)[1], seen))


@pytest.mark.parametrize(("name", "noise", "most"), [("q8_0", 0.1, 4.9), ("q4_0", 0.3, 2.5)])
def test_a_good_prediction_costs_what_its_error_holds(name, noise, most):
    """A step is about 2.3 / 127 or 2.4 / 8, so the integers hold 4.5 or 2.05 bits. The scale adds 0.3."""
    model, layer_slice = coding_case(KINDS[name], [0, 256], noise)
    (stream,), _ = kernels.select().coder(model).encode(layer_slice, 32)
    assert 8 * len(stream) / (256 * 192) < most


@every_pair
def test_emitted_blocks_agree(kinds):
    model, layer_slice = coding_case(kinds, [0, 40, 70], 1.0, 12)
    layer_slice.mean[3], layer_slice.mean[4], layer_slice.mean[5] = 0, 1e8, 1e-9
    REFERENCE.coder(model).emit(theirs := replaced(layer_slice, np.zeros_like))
    for name in NATIVE:
        kernels.select(name).coder(model).emit(ours := replaced(layer_slice, np.zeros_like))
        assert all(map(same_bits, ours.pair, theirs.pair))
    expected = layer_slice.mean[6:, model.channels >= 128]
    assert norm(ggml_blocks.as_floats(kinds[1], theirs.values)[0, 6:] - expected) < 0.12 * norm(expected)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_blocks_are_ggufs(name):
    x, theirs = randn(50, 64), gguf.GGMLQuantizationType[name.upper()]
    data = gguf.quantize(x, theirs)
    assert np.array_equal(ggml_blocks.as_floats(Ggml(name), data), gguf.dequantize(data, theirs))
    assert (ggml_blocks.from_floats(Ggml(name), x) == data).mean() > 0.97  # gguf divides by unrounded scales.


def cache_of(kinds, tokens=300):
    parts = [ggml_blocks.from_floats(kind, randn(2, tokens, 64) + 2 * randn(64)) for kind in kinds]
    return KVCache.from_layers(range(tokens), [Rows(dict(zip(("keys", "values"), parts, strict=True)), ggml=kinds)])


@every_pair
@pytest.mark.parametrize("predictor", ["static", "fast"])
def test_a_cache_comes_back_from_a_frame_and_a_file(kinds, predictor, tmp_path):
    kv = cache_of(kinds)
    assert Codec().decompress(Codec(predictor).compress(kv)).same_bits(kv)
    kv.save(tmp_path / "kv")
    assert KVCache.load(tmp_path / "kv").same_bits(kv) and kv.numel() == 300 * 256


def test_what_does_not_fit_its_types_is_refused():
    kv = cache_of(KINDS["q8_0"])
    for kinds in ((Ggml("q4_0"),) * 2, (Ggml("q8_0", 128),) * 2, (Ggml("q8_0", 48),) * 2, KINDS["q8_0"][::-1]):
        with pytest.raises(CacheError, match="does not fit its ggml types"):
            KVCache.from_layers(kv.tokens, [Rows(kv.attention[0].parts, ggml=kinds)])
    with pytest.raises(CacheError, match="transformers cannot use"):
        kv.to_transformers()
