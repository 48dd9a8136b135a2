"""Reading and writing ggml's blocks. A quantised block is an fp16 scale and 32 integers, and a plain one 32 floats."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.interface import BLOCK
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.elements import value
from kvdelta.kernels.reference.rows import clean, divide

HALF = FORMATS["fp16"]
FLOATS = {"f16": HALF, "bf16": FORMATS["bf16"]}
RANGES = {"q8_0": (-127, 127), "q4_0": (-8, 7)}  # The integers that ggml writes. The lowest sets a block's scale.


class Blocks(NamedTuple):
    scales: Tensor  # int32 [..., blocks]: the bits of each scale. Zeros for a plain type.
    elements: Tensor  # int32 [..., blocks, 32]: the integers, or the bits of the floats.


def read(kind: Ggml, data: Tensor) -> Blocks:
    """Split uint8 [..., bytes] into its blocks' scales and elements."""
    octets = data.unflatten(-1, (-1, kind.block_bytes)).int()
    if not kind.quantised:
        return Blocks(torch.zeros_like(octets[..., 0]), octets[..., 0::2] | octets[..., 1::2] << 8)
    body = octets[..., 2:]
    integers = (body ^ 128) - 128 if kind.type == "q8_0" else torch.cat([body & 15, body >> 4], -1) - 8
    return Blocks(octets[..., 0] | octets[..., 1] << 8, integers)


def write(kind: Ggml, blocks: Blocks) -> Tensor:
    scales, elements = blocks.scales[..., None], blocks.elements
    if not kind.quantised:
        octets = torch.stack([elements, elements >> 8], -1).flatten(-2)
    else:
        low, high = (elements + 8).chunk(2, -1)
        octets = torch.cat([scales, scales >> 8, elements if kind.type == "q8_0" else low | high << 4], -1)
    return (octets & 255).to(torch.uint8).flatten(-2)


def values_of(kind: Ggml, blocks: Blocks) -> Tensor:
    """Return the blocks' values as float32 [..., channels], without undoing any rotation or interleaving."""
    if not kind.quantised:
        return value(FLOATS[kind.type], blocks.elements.long()).flatten(-2)
    return (blocks.elements.float() * value(HALF, blocks.scales.long())[..., None]).flatten(-2)


def hadamard_rotated(x: Tensor, size: int) -> Tensor:
    """Apply the normalised Hadamard transform, which is its own inverse, to each run of `size` channels."""
    return x if size == 1 else rows.hadamard(x, size) * divide(1.0, rows.sqrt(torch.tensor(float(size))))


def inverse_scale(scale: Tensor) -> Tensor:
    return divide(1.0, scale.abs().clamp(min=2.0**-24).copysign(scale))


def _rounded_bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).view(torch.int16).int() & 0xFFFF


def rounded(kind: Ggml, x: Tensor) -> Blocks:
    """Return the nearest blocks to `x`, [..., channels], with the scales that ggml would choose."""
    x = clean(x).unflatten(-1, (-1, BLOCK))
    if not kind.quantised:
        return Blocks(torch.zeros(x.shape[:-1], dtype=torch.int32), _rounded_bits(x, FLOATS[kind.type].dtype))
    lowest, highest = RANGES[kind.type]
    scales = _rounded_bits(x.abs().amax(-1) * divide(1.0, -lowest), torch.float16)
    if kind.type == "q4_0":  # The largest value becomes -8, whatever its sign.
        scales |= (x.amax(-1).clamp(min=0) > (-x).amax(-1).clamp(min=0)).int() << 15
    inverse = inverse_scale(value(HALF, scales.long()))
    return Blocks(scales, (x * inverse[..., None]).clamp(lowest, highest).round().int())


def as_floats(kind: Ggml, part: Tensor) -> Tensor:
    """Return a part's rows in the model's own channels, as float32 [heads, tokens, head_dim]."""
    x = hadamard_rotated(values_of(kind, read(kind, part)), kind.turn)
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) if kind.interleaved else x


def from_floats(kind: Ggml, x: Tensor) -> Tensor:
    """Quantise float rows to ggml's bytes. This is the reverse of `as_floats`."""
    x = x.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2) if kind.interleaved else x
    return write(kind, rounded(kind, hadamard_rotated(x, kind.turn)))
