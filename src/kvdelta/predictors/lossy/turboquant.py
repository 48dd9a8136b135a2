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
import torch
from torch import Tensor

from kvdelta.format import limits
from kvdelta.format.frame import damaged
from kvdelta.kernels.interface import Intact, Kernels
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.rows import clean, divide, exact_product
from kvdelta.kernels.tasks import Task, done
from kvdelta.predictors.lossy.base import Quantiser, Target
from kvdelta.profiles.parts import key_value_places
from kvdelta.profiles.profile import Profile

_MOST_BITS = 8
_WIDEST = 4096  # The most channels that a head may have.
_FINE = 1024.0  # Coordinates are whole multiples of 1 / _FINE while they are rotated.


@functools.cache
def _codebook(bits: int) -> Tensor:
    """Return the Lloyd-Max levels for a unit Gaussian. They are found in integers, so every machine agrees."""
    grid = torch.arange(-7 * 2048, 7 * 2048) * 2 + 1  # In 4096ths.
    exponent = (grid * grid).float() * float.fromhex("-0x1.715476p-25")
    density, crowding = ((rows.power_of_two(exponent * share) * 2.0**30).long() + 1 for share in (1.0, 0.328125))
    mass, moment, spacing = (torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in (density, density * grid, crowding))
    edges = torch.searchsorted(spacing, torch.arange((1 << bits) + 1) * spacing[-1] >> bits)
    for _ in range(200):
        levels = moment[edges].diff() // mass[edges].diff()
        edges[1:-1] = torch.searchsorted(grid, (levels[1:] + levels[:-1]) // 2)
    return levels.float() * 2.0**-12


@functools.cache
def _rotation(width: int, seed: int) -> Tensor:
    """Return a random orthogonal matrix times `width ** 1.5`, which makes its entries whole numbers."""
    noise = hashlib.shake_128(f"kvdelta turboquant {seed}".encode()).digest(3 * width)
    matrix = torch.eye(width, dtype=torch.float64)
    for signs in torch.tensor(list(noise)).view(3, width) % 2 * 2 - 1:
        matrix = rows.hadamard(matrix * signs, width)
    return matrix


def _rotated(x: Tensor, matrix: Tensor) -> Tensor:
    width = len(matrix)
    return divide(exact_product((x * _FINE).round(), matrix), _FINE * width * math.sqrt(width))


def _normalised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row divided by its RMS, and that RMS in bf16."""
    size = rows.rms(x, 0.0).bfloat16()
    return clean(x / size.float()[..., None]).clamp(-(2.0**10), 2.0**10), size


def _levels(codes: Tensor, bits: Tensor) -> Tensor:
    """Look up each row's codes in the codebook for that row's `bits`, which may be 0."""
    table = torch.cat([torch.zeros(2, dtype=torch.float32), *map(_codebook, range(1, _MOST_BITS + 1))])
    return table[codes + (1 << bits)[:, None]]


def quantize(x: Tensor, bits: Tensor, inner_product: bool) -> tuple[Tensor, Tensor]:
    """Return the codes and the one or two bf16 sizes of rows whose width is a power of two. `bits` is by row."""
    unit, size = _normalised(clean(x))
    first = bits - int(inner_product)  # The bits of the first stage.
    rotated, codes = _rotated(unit, _rotation(x.shape[1], 0)), torch.zeros(x.shape, dtype=torch.int64)
    for count in first[first > 0].unique().tolist():
        book = _codebook(count)
        codes[first == count] = torch.bucketize(rotated[first == count], (book[1:] + book[:-1]) * 0.5)
    if not inner_product:
        return codes, size[:, None]
    rest, rest_size = _normalised(clean(clean(x) - restore(codes, size[:, None], first)))
    return 2 * codes + (_rotated(rest, _rotation(x.shape[1], 1)) >= 0), torch.stack([size, rest_size], 1)


def restore(codes: Tensor, sizes: Tensor, bits: Tensor) -> Tensor:
    width = codes.shape[1]
    if sizes.shape[1] == 1:
        return _rotated(_levels(codes, bits), _rotation(width, 0).T) * clean(sizes.float())
    signs = _rotated((codes % 2 * 2 - 1).float(), _rotation(width, 1).T) * math.sqrt(math.pi / 2)
    return restore(codes // 2, sizes[:, :1], bits - 1) + signs * clean(sizes[:, 1:].float())


def _bits_by_token(target: Target, first: int, last: int) -> Tensor:
    """Return `qp` bits for each token, or with a surprisal `s`, `max(1, floor(qp * s / mean s))` (Magarshak, 2026)."""
    if target.surprisal is None:
        return torch.full((last - first,), target.qp)
    surprisal = (target.surprisal[first:last] * 256.0).long() + 1
    return (surprisal * target.qp * len(surprisal) // surprisal.sum()).clamp(1, _MOST_BITS)


class TurboQuant(Quantiser):
    """A stream holds the keys and then the values. Each is its rows' sizes, and then its codes, bit plane by plane."""

    name = "turboquant"
    _inner_product = False
    may_need_tokens = True

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        """Read nothing, since the rotations and the codebooks are the same for every model."""

    def qp_for(self, bits: float) -> int:
        return int(bits)

    def encode(self, target: Target, residual: Tensor) -> Task[list[bytes]]:
        streams = [b""] * (len(target.bounds) - 1)
        for chunk, tokens, columns, width, bits in _parts(target):
            x = residual[tokens][:, columns].flatten(0, 1)
            codes, sizes = quantize(torch.nn.functional.pad(x, (0, width - x.shape[1])), bits, self._inner_product)
            planes = (
                np.packbits((codes[bits > plane] >> plane & 1).bool().numpy()) for plane in range(int(bits.max()))
            )
            streams[chunk] += b"".join(array.tobytes() for array in (sizes.view(torch.int16).numpy(), *planes))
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
                codes[bits.numpy() > plane] |= np.unpackbits(packed).reshape(-1, width) << plane
            row_sizes = torch.from_numpy(sizes.copy()).view(torch.bfloat16).view(len(bits), -1)
            _add(target.mean[tokens], columns, restore(torch.from_numpy(codes).long(), row_sizes, bits))
        if any(map(len, left)):
            raise damaged(f"a stream of layer {target.layer} is too long")
        return done(True)


class TurboQuantProd(TurboQuant):
    name = "turboquant-prod"
    _inner_product = True


def _parts(target: Target) -> Iterator[tuple[int, slice, Tensor, int, Tensor]]:
    """Yield, for each chunk's keys and then its values: its index, tokens, columns by head, padded width and bits."""
    keys, values = key_value_places(target.channels, target.shape)
    keys, values = keys.view(target.shape.key_heads, -1), values.view(target.shape.value_heads, -1)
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
                _bits_by_token(target, first, last).repeat_interleave(heads),
            )


def _add(mean: Tensor, columns: Tensor, restored: Tensor) -> None:
    mean[:, columns.flatten()] += restored[:, : columns.shape[1]].reshape(len(mean), -1)
