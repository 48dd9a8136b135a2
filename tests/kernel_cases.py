"""Random inputs for the kernels, which the tests of every back end and the fuzzer share."""

import dataclasses
import math
import struct

import pytest
import torch

from kvdelta import kernels
from kvdelta.kernels import tables
from kvdelta.kernels.codes import CodeModel, Layout, Planes
from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.interface import HeadGains, LayerModel, LayerSlice, Matrix, hadamard_size, padded
from kvdelta.kernels.reference import rows

REFERENCE = kernels.select("reference")
every_format = pytest.mark.parametrize("element", FORMATS.values(), ids=FORMATS)


def spoil(x):
    """Add what CPUs disagree about: non-finite, huge and subnormal values."""
    odd = torch.tensor([math.nan, math.inf, -math.inf, 3e38, 1e-42, -0.0, 2.0**29])
    return torch.where(torch.rand(x.shape) < 0.02, odd[torch.randint(len(odd), x.shape)], x)


def make_matrix(weights, gated=False):
    outputs, inputs = weights.shape
    gain, size = torch.rand(padded(inputs)) + 0.5, hadamard_size(inputs)
    rounded = torch.nn.functional.pad(weights, (0, 0, 0, -outputs % 16))
    whole, scale = REFERENCE.quantize(rounded, 1 / gain, size)
    centre = rows.pad(torch.randn(inputs) / 4)
    return Matrix(whole, scale, rounded @ centre[:inputs], centre, gain, size, outputs // (1 + gated), gated)


def attention_case(tokens, length, head_dim):
    width = padded(head_dim)
    gain = torch.rand(2, width) + 0.5
    temperature = math.log2(math.e) / math.sqrt(head_dim) / hadamard_size(head_dim)
    gains = HeadGains(torch.randn(2, width) / 4 * (torch.arange(width) < head_dim), gain, temperature / gain)
    cos, sin = tables.cos_sin(torch.arange(length - tokens, length), torch.rand(head_dim // 2), torch.float32)
    return torch.randn(tokens, 6 * head_dim), cos, sin, *torch.randn(2, 2, length, head_dim), gains


def coding_case(element, bounds, noise):
    """Two heads of 20 key channels and 12 value channels, so that blocks are scattered and padded."""
    tokens, pairs = bounds[-1], [head * 20 + i for head in range(2) for i in range(10)]
    halves = [[c + shift for c in pairs[at : at + 16]] for at in (0, 16) for shift in (0, 10)]
    channels = torch.tensor([c for half in halves for c in (half + [-1] * 16)[:16]] + [*range(40, 64)] + [-1] * 8)
    regression = REFERENCE.quantize(torch.randn(96, 32) * noise / 50, torch.ones(32), 1)
    weights = torch.randint(0, 300, (3, 5), dtype=torch.int32)
    model = LayerModel(
        channels.int(),
        torch.tensor([0, 16, -1]).int(),
        weights,
        torch.tensor([9, -9, 0]).int(),
        torch.full((96,), 1 / noise),
        regression,
        4,
    )
    cos, sin = tables.cos_sin(torch.arange(tokens), torch.rand(32), element.dtype)
    mean, unit = torch.randn(tokens, 96), torch.full((96,), 0.25 if element.size == 1 else 1.0)
    true = torch.cat(
        [
            *(rows.rotate(mean[:, 2 * i : 2 * i + 32], cos[:, i : i + 16], sin[:, i : i + 16]) for i in (0, 16)),
            mean[:, 64:],
        ],
        1,
    )
    elements = torch.zeros(tokens, 64)
    elements[:, channels[channels >= 0]] = ((true + noise * torch.randn(tokens, 96)) / unit)[:, channels >= 0]
    keys, values = (
        part.unflatten(1, (2, -1)).transpose(0, 1).to(element.dtype).contiguous()
        for part in elements.split([40, 24], 1)
    )
    spread = torch.full((len(bounds) - 1, 96), 0.8 * noise**2)
    return model, LayerSlice(
        keys, values, unit, mean, spread, cos, sin, torch.randint(-99, 99, (2, tokens)).int(), bounds
    )


def blank(layer_slice):
    return dataclasses.replace(
        layer_slice, keys=torch.zeros_like(layer_slice.keys), values=torch.zeros_like(layer_slice.values)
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
        int(torch.randint(1, 4, ())),
        16 * int(torch.randint(1, 3, ())),
        int(torch.randint(1, 40, ())),
    )
    keys, values = (Planes((*(8 * torch.randint(1, 10, (5,))).sort(descending=True)[0].tolist(), 8)) for _ in range(2))
    layout, outputs = Layout(heads * (2 * pairs + value_dim), keys, values), heads * 2 * pairs
    weights, scale = kernels.select().quantize(torch.randn(outputs, keys.padded) / 99, torch.ones(keys.padded), 1)
    places = torch.randint(outputs, (outputs,), dtype=torch.int32)
    floats = torch.rand(pairs), weights, scale, torch.randn(outputs), places, torch.rand(outputs) / 99
    bounds = (int(torch.randint(30000, ())) + torch.tensor([0, *torch.randint(1, 130, (3,))]).cumsum(0)).tolist()
    streams = []
    for count in torch.tensor(bounds).diff().tolist():
        data = torch.randint(256, (layout.size(count),), dtype=torch.uint8)
        data[layout.channels :].view(count, -1)[:, -2:] = torch.randint(100, 140, (count, 2))
        streams.append(data.numpy().tobytes())
    model = CodeModel(layout, heads, value_dim, *floats)
    return model, streams, bounds, torch.randn(heads, int(torch.randint(1, 6, ())), 2 * pairs) / 4


def attended(backend, model, streams, bounds, queries):
    top, total, sums = (part.cpu() for part in backend.code_reader(model)(streams, bounds).attend(queries))
    weights = (top - top.amax(0)).exp2()
    return (weights[..., None] * sums).sum(0) / (weights * total).sum(0)[..., None]
