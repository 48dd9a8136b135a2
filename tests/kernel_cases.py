"""Random inputs for the kernels, which the tests of every back end and the fuzzer share."""

import dataclasses
import math
import struct

import numpy as np
import pytest
import torch

from kvdelta import kernels
from kvdelta.arrays import FP32, ignoring_float_errors, to_host
from kvdelta.kernels import scan, tables
from kvdelta.kernels.codes import CodeModel, Layout, Planes
from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.interface import HeadGains, LayerModel, LayerSlice, Matrix, hadamard_size, padded
from kvdelta.kernels.reference import rows

REFERENCE = kernels.select("reference")
every_format = pytest.mark.parametrize("element", FORMATS.values(), ids=FORMATS)


def randn(*shape):
    """Like the other draws here, it comes from torch's generator, which is seeded before each test."""
    return torch.randn(shape).numpy()


def rand(*shape):
    return torch.rand(shape).numpy()


def randint(*limits_and_shape):
    return torch.randint(*limits_and_shape, dtype=torch.int32).numpy()


def random_bits(shape, dtype):
    """Every bit pattern is equally likely."""
    return randint(256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize)).astype(np.uint8).view(dtype)


def full(shape, value):
    return np.full(shape, value, FP32)


def ones(*shape):
    return full(shape, 1)


def zeros(*shape):
    return full(shape, 0)


def logspace(*arguments):
    return np.logspace(*arguments, dtype=FP32)


@ignoring_float_errors()
def rounded_to(x, dtype):
    return x.astype(dtype)


def ties(shape):
    """Numbers of many sizes, among them some that lie halfway between two elements of each format."""
    return ((randint(-4096, 4096, shape) + 0.5) * 2.0 ** randint(-30, 9, shape)).astype(FP32)


def spoil(x):
    """Add what CPUs disagree about: non-finite, huge and subnormal values."""
    odd = np.array([math.nan, math.inf, -math.inf, 3e38, 1e-42, -0.0, 2.0**29], FP32)
    return np.where(rand(*x.shape) < 0.02, odd[randint(len(odd), x.shape)], x)


def make_matrix(weights, gated=False):
    outputs, inputs = weights.shape
    gain, size = rand(padded(inputs)) + 0.5, hadamard_size(inputs)
    rounded = np.pad(weights, ((0, -outputs % 16), (0, 0)))
    whole, scale = REFERENCE.quantize(rounded, 1 / gain, size)
    centre = rows.pad(randn(inputs) / 4)
    return Matrix(whole, scale, rounded @ centre[:inputs], centre, gain, size, outputs // (1 + gated), gated)


def attention_case(tokens, length, head_dim):
    width = padded(head_dim)
    gain = rand(2, width) + 0.5
    temperature = math.log2(math.e) / math.sqrt(head_dim) / hadamard_size(head_dim)
    gains = HeadGains(randn(2, width) / 4 * (np.arange(width) < head_dim), gain, temperature / gain)
    cos, sin = tables.cos_sin(np.arange(length - tokens, length), rand(head_dim // 2), FP32)
    return randn(tokens, 6 * head_dim), cos, sin, *randn(2, 2, length, head_dim), gains


def coding_case(element, bounds, noise):
    """Two heads of 20 key channels and 12 value channels, so that blocks are scattered and padded."""
    tokens, pairs = bounds[-1], [head * 20 + i for head in range(2) for i in range(10)]
    halves = [[c + shift for c in pairs[at : at + 16]] for at in (0, 16) for shift in (0, 10)]
    channels = np.array([c for half in halves for c in (half + [-1] * 16)[:16]] + [*range(40, 64)] + [-1] * 8)
    regression = REFERENCE.quantize(randn(96, 32) * noise / 50, ones(32), 1)
    weights = randint(0, 300, (3, 5))
    model = LayerModel(
        channels.astype(np.int32),
        np.array([0, 16, -1], np.int32),
        weights,
        np.array([9, -9, 0], np.int32),
        full((96,), 1 / noise),
        regression,
        4,
    )
    cos, sin = tables.cos_sin(np.arange(tokens), rand(32), element.dtype)
    mean, unit = randn(tokens, 96), full((96,), 0.25 if element.size == 1 else 1.0)
    true = np.concatenate(
        [
            *(rows.rotate(mean[:, 2 * i : 2 * i + 32], cos[:, i : i + 16], sin[:, i : i + 16]) for i in (0, 16)),
            mean[:, 64:],
        ],
        1,
    )
    elements = zeros(tokens, 64)
    elements[:, channels[channels >= 0]] = ((true + noise * randn(tokens, 96)) / unit)[:, channels >= 0]
    keys, values = (rounded_to(np.stack(np.split(part, 2, 1)), element.dtype) for part in np.split(elements, [40], 1))
    spread = full((len(bounds) - 1, 96), 0.8 * noise**2)
    return model, LayerSlice(keys, values, unit, mean, spread, cos, sin, randint(-99, 99, (2, tokens)), bounds)


def blank(layer_slice):
    return dataclasses.replace(
        layer_slice, keys=np.zeros_like(layer_slice.keys), values=np.zeros_like(layer_slice.values)
    )


def damaged_cuts(stream):
    """Of a cut stream of three runs."""
    first, second, third = struct.unpack_from("<3I", stream)
    ends = (second, first, third), (first + 2, second, third), (0, second, third), (first, 2**32 - 1, third)
    return [
        *(struct.pack("<3I", *each) + stream[12:] for each in ends),
        stream + bytes(2),
        stream[:-2],
        stream[:7],
        b"",
    ]


def random_codes(seed):
    """A model, its streams, their bounds and some queries."""
    torch.manual_seed(seed)
    heads, pairs, value_dim = (
        int(randint(1, 4, ())),
        16 * int(randint(1, 3, ())),
        int(randint(1, 40, ())),
    )
    keys, values = (Planes((*sorted((8 * randint(1, 10, (5,))).tolist(), reverse=True), 8)) for _ in range(2))
    layout, outputs = Layout(heads * (2 * pairs + value_dim), keys, values), heads * 2 * pairs
    weights, scale = kernels.select().quantize(randn(outputs, keys.padded) / 99, ones(keys.padded), 1)
    places = randint(outputs, (outputs,))
    floats = rand(pairs), weights, scale, randn(outputs), places, rand(outputs) / 99
    bounds = (int(randint(30000, ())) + np.cumsum([0, *randint(1, 130, (3,))])).tolist()
    streams = []
    for count in np.diff(bounds).tolist():
        data = random_bits((layout.size(count),), np.uint8)
        data[layout.channels :].reshape(count, -1)[:, -2:] = randint(100, 140, (count, 2))
        streams.append(data.tobytes())
    model = CodeModel(layout, heads, value_dim, *floats)
    return model, streams, bounds, randn(heads, int(randint(1, 6, ())), 2 * pairs) / 4


def attended(backend, model, streams, bounds, queries):
    top, total, sums = map(to_host, backend.code_reader(model)(streams, bounds).attend(queries))
    weights = np.exp2(top - top.max(0))
    return (weights[..., None] * sums).sum(0) / (weights * total).sum(0)[..., None]


def random_scan(seed, wild=True):
    """Return a scan that writes a few parts. A `wild` one has outliers, NaNs and gains that make it diverge."""
    chance = np.random.default_rng(seed)
    counts = [*chance.choice([1, 2, 9, 63, 64], chance.integers(1, 4)).tolist(), 7]
    tokens, blocks = sum(counts), chance.integers(1, 6)
    rows = chance.normal(size=(tokens, 32 * blocks)) * 2.0 ** chance.uniform(-4, 12 if wild else 4, 32 * blocks)
    if wild:
        rows.flat[chance.integers(0, rows.size, 6)] = np.nan, np.inf, 1e9, -1e9, 300, 1e-40
    gains = chance.normal(size=(scan.CLASSES, blocks, scan.SOURCES)) * (2.0 if wild and seed % 3 == 0 else 0.2)
    model = scan.ScanModel(gains.astype(np.float32), 1 << chance.integers(0, 25, 32 * blocks, np.int32))
    matches = scan.find_matches(np.resize(chance.integers(0, 12, 30), tokens))
    steps = (2.0 ** chance.uniform(-2, 2, tokens)).astype(np.float32)
    return scan.Scan(
        model, matches, steps, rows.astype(np.float32), np.zeros((12, 32 * blocks), np.float32), [], counts
    )


def scanned(backend, job):
    """Return whether a scan's parts were intact, the parts that it wrote, and if intact, its rows as bytes."""
    job = job._replace(rows=job.rows.copy(), means=np.full_like(job.means, np.nan))
    with np.errstate(all="ignore"):
        intact, streams = backend.scan(job)
    return intact, streams, job.rows.tobytes() if intact else None
