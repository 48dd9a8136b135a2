"""The work on which tiles are timed. Each workload runs on any back end, and returns the digests of its results.

It does the same job several times in one launch, to fill a device, so the CPU need only do it once.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from kvdelta import arrays, kernels
from kvdelta.arrays import BF16, FP32, Array
from kvdelta.kernels import components, scan
from kvdelta.kernels.interface import BLOCK, Kernels, LayerSlice, Matrix
from kvdelta.profiles.parts import independent_model


class Size(NamedTuple):
    tokens: int
    heads: int  # Of a group's keys, and of its values.
    dim: int
    copies: int  # How many groups there are.


def size_for(tiny: bool, copies: int | None = None) -> Size:
    """Return the size of 1,024 tokens of half an 8B model's layers, or a rehearsal's. Neither fills its last tile."""
    return Size(2, 1, 16, 1) if tiny else Size(1021, 4, 128, copies or 32)


def _noise(backend: Kernels, *shape: int, scale: float = 1, dtype: type | np.dtype[np.generic] = FP32) -> Array:
    numbers = np.random.default_rng(shape).standard_normal(shape, FP32) * scale
    return arrays.to_device(numbers.astype(dtype), backend.device)


def _digests(results: Iterable[Array]) -> set[int]:
    return {xxhash.xxh3_64_intdigest(arrays.to_host(result).tobytes()) for result in results}


def _unpacking(backend: Kernels, size: Size) -> set[int]:
    part = arrays.to_host(_noise(backend, 2 * size.heads, min(size.tokens, 256), size.dim, dtype=BF16))
    (stream,) = kernels.host(backend).pack([part])
    parts = [arrays.full(part.shape, 0, BF16, backend.device) for _ in range(size.copies * size.heads)]
    backend.unpack([stream] * len(parts), parts)
    return _digests(parts)


def _summing(backend: Kernels, size: Size) -> set[int]:
    part = _noise(backend, 2 * size.heads, size.tokens, size.dim, dtype=BF16)
    sums = backend.checksum([part.copy() for _ in range(size.copies)], size.tokens, [0, size.tokens])
    return _digests(sums[0])


def _scanning(backend: Kernels, size: Size) -> set[int]:
    width = 2 * size.heads * size.dim
    gains = _noise(backend, scan.CLASSES, width // BLOCK, scan.SOURCES, scale=0.1)
    model = scan.ScanModel(gains, arrays.full(width, 1024, np.int32, backend.device))
    matches = scan.find_matches(np.random.default_rng(0).integers(0, size.tokens // 3 + 1, size.tokens))
    rows, steps = _noise(backend, size.tokens, width), np.ones(size.tokens, FP32)
    counts = [min(256, size.tokens - first) for first in range(0, size.tokens, 256)]
    jobs = [scan.Scan(model, matches, steps, rows.copy(), rows.copy(), [], counts) for _ in range(size.copies)]
    written = backend.run([functools.partial(backend.scan, job) for job in jobs])
    return _digests([*(job.rows for job in jobs), *(np.frombuffer(b"".join(x), np.uint8) for _, x in written)])


def _synthesising(backend: Kernels, size: Size) -> set[int]:
    width, device, noise = 2 * size.heads * size.dim, backend.device, functools.partial(_noise, backend)
    rotation = np.where(np.arange(width // BLOCK) * 2 < width // BLOCK, 0, -1).astype(np.int32)
    order = (arrays.to_device(x, device) for x in (np.arange(width, dtype=np.int32), rotation))
    coder, ones = backend.coder(independent_model(next(order), next(order), 1)), arrays.full(width, 1, FP32, device)
    whole, scale = backend.quantize(noise(width, width), ones, hadamard := min(width, 128))
    synthesis = backend.product(Matrix(whole, scale, noise(width), noise(width), ones, hadamard, width))
    x, rope, unused = noise(size.tokens, width), noise(2, size.tokens, 16), np.ones((1, width), FP32)
    rest = ones, unused, unused, rope[0], rope[1], np.empty((0, size.tokens), np.int32), [0, size.tokens]
    pairs = [arrays.full((2, size.heads, size.tokens, size.dim), 0, BF16, device) for _ in range(size.copies)]
    slices = (LayerSlice(pair[0], pair[1], *rest) for pair in pairs)
    backend.run([functools.partial(components.synthesise, coder, rows, synthesis, x) for rows in slices])
    return _digests(pairs)


class Tuned(NamedTuple):
    """How the tiles of one entry of `tuning.CHOICES` are judged."""

    work: Callable[[Kernels, Size], set[int]]
    program: str  # The one whose launches are timed.
    cases: tuple[str, ...]  # Those of the self-test that between them run every program that takes the tile.


_PRODUCTS = "products", "more products", "components"
TUNED = {
    "fast": Tuned(_unpacking, "unpack", ("fast",)),
    "parts": Tuned(_summing, "sum_rows", ("parts", "fp8_e5m2")),
    "scan": Tuned(_scanning, "predict", ("scan",)),
    "activations": Tuned(_synthesising, "prepare_each", _PRODUCTS),
    "product": Tuned(_synthesising, "multiply_each", _PRODUCTS),
    "rotation": Tuned(_synthesising, "emit", ("components",)),
}
