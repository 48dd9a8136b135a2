"""TurboQuant (arXiv 2504.19874): each head's vector is rotated at random, and each coordinate is quantised alone.

The inner-product variant spends its last bit on the signs of a second random rotation of the remaining error, which
makes it unbiased. A rotation is three rounds of sign flips and Hadamard transforms, which every machine computes alike.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import BF16, FP32, Array
from kvdelta.format import limits
from kvdelta.format.frame import damaged
from kvdelta.kernels.interface import Intact, Kernels
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.rows import clean, exact_product
from kvdelta.kernels.tasks import Task, done
from kvdelta.predictors.lossy.base import ResidualQuantiser, Target
from kvdelta.profiles.parts import key_value_places
from kvdelta.profiles.profile import Profile

_MOST_BITS = 8
_WIDEST = 4096  # The most channels that a head may have.
_FINE = 1024.0  # Coordinates are whole multiples of 1 / _FINE while they are rotated.


@functools.cache
def _codebook(bits: int) -> Array:
    """Return the Lloyd-Max levels for a unit Gaussian. They are found in integers, so every machine agrees."""
    grid = np.arange(-7 * 2048, 7 * 2048) * 2 + 1  # In 4096ths.
    exponent = (grid * grid).astype(FP32) * float.fromhex("-0x1.715476p-25")
    density, crowding = (
        (rows.power_of_two(exponent * share) * 2.0**30).astype(np.int64) + 1 for share in (1.0, 0.328125)
    )
    mass, moment, spacing = (np.pad(x.cumsum(), (1, 0)) for x in (density, density * grid, crowding))
    edges = np.searchsorted(spacing, np.arange((1 << bits) + 1) * spacing[-1] >> bits)
    for _ in range(200):
        levels = np.diff(moment[edges]) // np.diff(mass[edges])
        edges[1:-1] = np.searchsorted(grid, (levels[1:] + levels[:-1]) // 2)
    codebook: Array = levels.astype(FP32) * 2.0**-12
    return codebook


@functools.cache
def _rotation(width: int, seed: int) -> Array:
    """Return a random orthogonal matrix times `width ** 1.5`, which makes its entries whole numbers."""
    noise = hashlib.shake_128(f"kvdelta turboquant {seed}".encode()).digest(3 * width)
    matrix = np.eye(width)
    for signs in np.array(list(noise)).reshape(3, width) % 2 * 2 - 1:
        matrix = rows.hadamard(matrix * signs, width)
    return matrix


def _rotated(x: Array, matrix: Array) -> Array:
    width = len(matrix)
    return exact_product(np.rint(x * _FINE), matrix) / (_FINE * width * math.sqrt(width))


def _normalised(x: Array) -> tuple[Array, Array]:
    """Return each row divided by its RMS, and that RMS in bf16."""
    size = rows.rms(x, 0.0).astype(BF16)
    return clean(x / size.astype(FP32)[..., None]).clip(-(2.0**10), 2.0**10), size


def _cells(x: Array, edges: Array) -> Array:
    """Return how many of the rising `edges` lie below each value. For so few, counting beats a search."""
    cells = np.zeros(x.shape, np.uint8)
    for edge in edges:
        cells += x > edge
    return cells


def _levels(codes: Array, bits: Array) -> Array:
    """Look up each row's codes in the codebook for that row's `bits`, which may be 0."""
    table = np.concatenate([np.zeros(2, FP32), *map(_codebook, range(1, _MOST_BITS + 1))])
    levels: Array = table[codes + (1 << bits)[:, None]]
    return levels


def quantize(x: Array, bits: Array, inner_product: bool) -> tuple[Array, Array]:
    """Return the codes and the one or two bf16 sizes of rows whose width is a power of two. `bits` is by row."""
    unit, size = _normalised(clean(x))
    first = bits - int(inner_product)  # The bits of the first stage.
    rotated, codes = _rotated(unit, _rotation(x.shape[1], 0)), np.zeros(x.shape, np.int64)
    for count in np.unique(first[first > 0]).tolist():
        book = _codebook(count)
        codes[first == count] = _cells(rotated[first == count], (book[1:] + book[:-1]) * 0.5)
    if not inner_product:
        return codes, size[:, None]
    rest, rest_size = _normalised(clean(clean(x) - restore(codes, size[:, None], first)))
    return 2 * codes + (_rotated(rest, _rotation(x.shape[1], 1)) >= 0), np.stack([size, rest_size], 1)


def restore(codes: Array, sizes: Array, bits: Array) -> Array:
    width = codes.shape[1]
    if sizes.shape[1] == 1:
        return _rotated(_levels(codes, bits), _rotation(width, 0).T) * clean(sizes.astype(FP32))
    signs = _rotated((codes % 2 * 2 - 1).astype(FP32), _rotation(width, 1).T) * math.sqrt(math.pi / 2)
    return restore(codes // 2, sizes[:, :1], bits - 1) + signs * clean(sizes[:, 1:].astype(FP32))


def _bits_by_token(target: Target, first: int, last: int) -> Array:
    """Return `qp` bits for each token, or with a surprisal `s`, `max(1, floor(qp * s / mean s))` (Magarshak, 2026)."""
    if target.surprisal is None:
        return np.full(last - first, target.qp)
    surprisal = (target.surprisal[first:last] * 256.0).astype(np.int64) + 1
    bits: Array = (surprisal * target.qp * len(surprisal) // surprisal.sum()).clip(1, _MOST_BITS)
    return bits


class TurboQuant(ResidualQuantiser):
    """A stream holds the keys and then the values. Each is its rows' sizes, and then its codes, bit plane by plane."""

    name = "turboquant"
    _inner_product = False
    may_need_tokens = True

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        """Read nothing, since the rotations and the codebooks are the same for every model."""

    def qp_for(self, bits: float) -> int:
        return int(bits)

    def encode(self, target: Target, residual: Array) -> Task[list[bytes]]:
        streams = [b""] * (len(target.bounds) - 1)
        for chunk, tokens, columns, width, bits in _parts(target):
            x = np.take(residual[tokens], columns, 1).reshape(-1, columns.shape[1])
            codes, sizes = quantize(arrays.padded_with_zeros(x, 1, after=width - x.shape[1]), bits, self._inner_product)
            planes = (np.packbits((codes[bits > plane] >> plane & 1).astype(bool)) for plane in range(int(bits.max())))
            streams[chunk] += b"".join([sizes.tobytes(), *(plane.tobytes() for plane in planes)])
            _add(target.mean[tokens], columns, restore(codes, sizes, bits))
        return done(streams)

    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]:
        if not 1 <= target.qp <= _MOST_BITS:
            raise damaged("a chunk's bits are impossible")
        left = [np.frombuffer(stream, np.uint8) for stream in streams]
        for chunk, tokens, columns, width, bits in _parts(target):
            counts = [int((bits > plane).sum()) * width // 8 for plane in range(int(bits.max()))]
            ends = np.cumsum([2 * len(bits) * (1 + self._inner_product), *counts])
            if ends[-1] > len(left[chunk]):
                raise damaged(f"a stream of layer {target.layer} is too short")
            sizes, *planes, left[chunk] = np.split(left[chunk], ends)
            codes = np.zeros((len(bits), width), np.uint8)
            for plane, packed in enumerate(planes):
                codes[bits > plane] |= np.unpackbits(packed).reshape(-1, width) << plane
            row_sizes = sizes.copy().view(BF16).reshape(len(bits), -1)
            _add(target.mean[tokens], columns, restore(codes.astype(np.int64), row_sizes, bits))
        if any(map(len, left)):
            raise damaged(f"a stream of layer {target.layer} is too long")
        return done(True)


class TurboQuantProd(TurboQuant):
    name = "turboquant-prod"
    _inner_product = True


def _parts(target: Target) -> Iterator[tuple[int, slice, Array, int, Array]]:
    """Yield, for each chunk's keys and then its values: its index, tokens, columns by head, padded width and bits."""
    keys, values = key_value_places(target.channels, target.shape)
    keys, values = keys.reshape(target.shape.key_heads, -1), values.reshape(target.shape.value_heads, -1)
    for chunk, (first, last) in enumerate(itertools.pairwise(target.bounds)):
        for columns in (keys, values):
            heads, dim = columns.shape
            limits.check_limit("channels in a head, for TurboQuant,", dim, _WIDEST)
            width = max(1 << (dim - 1).bit_length(), 8)
            yield (
                chunk,
                slice(first, last),
                columns,
                width,
                _bits_by_token(target, first, last).repeat(heads),
            )


def _add(mean: Array, columns: Array, restored: Array) -> None:
    mean[:, columns.flatten()] += restored[:, : columns.shape[1]].reshape(len(mean), -1)
