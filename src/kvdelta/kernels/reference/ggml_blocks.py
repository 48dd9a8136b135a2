"""Reading and writing ggml's blocks. A quantised block is an fp16 scale and 32 integers, and a plain one 32 floats."""

import functools
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels.elements import FORMATS, ElementFormat
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.interface import BLOCK
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.elements import nearest, value
from kvdelta.kernels.reference.rows import clean

HALF = FORMATS["fp16"]
FLOATS = {"f16": HALF, "bf16": FORMATS["bf16"]}
RANGES = {"q8_0": (-127, 127), "q4_0": (-8, 7)}  # The integers that ggml writes. The lowest sets a block's scale.


class Blocks(NamedTuple):
    """Blocks as integers of any width."""

    scales: Array  # [..., blocks]: the bits of each scale. Zeros for a plain type.
    elements: Array  # [..., blocks, 32]: the integers, or the bits of the floats.


def _in_runs(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _joined(runs: Array) -> Array:
    return runs.reshape(*runs.shape[:-2], runs.shape[-2] * runs.shape[-1])


def read(kind: Ggml, data: Array) -> Blocks:
    """Split uint8 [..., bytes] into its blocks' scales and elements, which may be views of it."""
    octets = _in_runs(data, kind.block_bytes)
    if not kind.quantised:
        return Blocks(np.zeros(octets.shape[:-1], np.uint16), octets.view("<u2"))
    body = octets[..., 2:]
    if kind.type == "q4_0":
        body = np.concatenate([body & 15, body >> 4], -1) - 8
    return Blocks(octets.view("<u2")[..., 0], body.view(np.int8))


def write(kind: Ggml, blocks: Blocks) -> Array:
    scales, elements = blocks.scales[..., None], blocks.elements
    if not kind.quantised:
        return _joined(elements.astype("<u2", order="C").view(np.uint8))
    low, high = np.split(elements + 8, 2, -1)
    body = elements if kind.type == "q8_0" else low | high << 4
    return _joined(np.concatenate([scales, scales >> 8, body], -1).astype(np.uint8))


@functools.cache
def _every_value(element: ElementFormat) -> Array:
    """Return the value of each of a 16-bit format's bit patterns."""
    return value(element, np.arange(1 << 16))


def values_of(kind: Ggml, blocks: Blocks) -> Array:
    """Return the blocks' values as float32 [..., channels], without undoing any rotation or interleaving."""
    if not kind.quantised:
        return _joined(_every_value(FLOATS[kind.type]).take(blocks.elements))
    return _joined(blocks.elements.astype(np.float32) * _every_value(HALF).take(blocks.scales)[..., None])


def hadamard_rotated(x: Array, size: int) -> Array:
    """Apply the normalised Hadamard transform, which is its own inverse, to each run of `size` channels."""
    return x if size == 1 else rows.hadamard(x, size) * (1.0 / np.sqrt(np.float32(size)))


def inverse_scale(scale: Array) -> Array:
    inverse: Array = 1.0 / np.copysign(np.maximum(np.abs(scale), 2.0**-24), scale)
    return inverse


def rounded(kind: Ggml, x: Array) -> Blocks:
    """Return the nearest blocks to `x`, [..., channels], with the scales that ggml would choose."""
    x = _in_runs(clean(x), BLOCK)
    if not kind.quantised:
        return Blocks(np.zeros(x.shape[:-1], np.uint16), nearest(FLOATS[kind.type], x).view(np.uint16))
    lowest, highest = RANGES[kind.type]
    scales = nearest(HALF, np.abs(x).max(-1) * (np.float32(1.0) / -lowest)).view(np.uint16)
    if kind.type == "q4_0":  # The largest value becomes -8, whatever its sign.
        scales |= (np.maximum(x.max(-1), 0) > np.maximum((-x).max(-1), 0)).astype(np.uint16) << 15
    inverse = inverse_scale(_every_value(HALF).take(scales))
    return Blocks(scales, np.rint((x * inverse[..., None]).clip(lowest, highest)).astype(np.int8))


def as_floats(kind: Ggml, part: Array) -> Array:
    """Return a part's rows in the model's own channels, as float32 [heads, tokens, head_dim]."""
    x = hadamard_rotated(values_of(kind, read(kind, part)), kind.turn)
    return np.concatenate([x[..., 0::2], x[..., 1::2]], -1) if kind.interleaved else x


def from_floats(kind: Ggml, x: Array) -> Array:
    """Quantise float rows to ggml's bytes. This is the reverse of `as_floats`."""
    x = _joined(np.stack(np.split(x, 2, -1), -1)) if kind.interleaved else x
    return write(kind, rounded(kind, hadamard_rotated(x, kind.turn)))
