"""A self-test that the Triton back end must pass before it is used on a GPU.

Triton compiles on the user's machine, perhaps with a compiler that the test suite never saw. So each kernel is run on
fixed inputs, and a digest of its results is compared with `GOLDEN`. That also compiles all that a request can need,
except `draft`'s kernels for other shapes.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from kvdelta.arrays import BF16, FP16, FP32, Array, Device, ignoring_float_errors, to_device, to_host
from kvdelta.kernels import components, fast, scan, tables
from kvdelta.kernels.codes import CodeModel, Layout, Planes
from kvdelta.kernels.elements import FORMATS, ElementFormat, as_integers
from kvdelta.kernels.interface import BLOCK, HeadGains, Kernels, LayerModel, LayerSlice, Matrix, Pages, Stream
from kvdelta.kernels.reference import fast as reference_fast

GOLDEN = {
    "products": "811a0732716a9089",
    "attention": "2f8c432ed0b9a083",
    "more products": "61068fbc7aea6722",
    "parts": "c5015e133f7da699",
    "codes": "ed32c9794a74bf68",
    "few lanes": "30dd62c912b95024",
    "cut": "5aa1d5b9ac2f0ad2",
    "fast": "decdcfe7847c8eb9",
    "scan": "935f31f0075c7953",
    "components": "77381bf1cf98b445",
    "bf16": "b59c0d3a1060ecc7",
    "fp16": "5a8cf7965cd49e7b",
    "fp32": "593d7ef3e2b58924",
    "fp8_e4m3": "03bf6f9e11c25e3c",
    "fp8_e5m2": "88c63cc47c195326",
}
Results = Iterator[Array | bytes]


class _Noise:
    """Pseudo-random inputs that are the same on every machine and in every release of NumPy."""

    def __init__(self, device: Device) -> None:
        self.device, self._draws = device, 0

    def given(self, numbers: Sequence[Any], dtype: DTypeLike) -> Array:
        return to_device(np.array(numbers, dtype), self.device)

    def whole(self, *shape: int) -> Array:
        self._draws += 1
        data = hashlib.shake_128(bytes([self._draws])).digest(math.prod(shape))
        return to_device(np.frombuffer(bytearray(data), np.int8).reshape(shape), self.device)

    def signed(self, *shape: int) -> Array:
        """Return floats within (-2, 2), with every bit of the mantissa in use."""
        whole: Array = self.whole(*shape).astype(FP32) * 256.0 + self.whole(*shape)
        return whole * 5e-5

    def positive(self, *shape: int) -> Array:
        return abs(self.signed(*shape)) + 0.25

    def with_extremes(self, *shape: int) -> Array:
        """Return floats that start with a NaN, an infinity, a huge number and a subnormal."""
        x = self.signed(*shape)
        x.reshape(-1)[:4] = self.given([np.nan, -np.inf, 3e38, 1e-42], FP32)
        return x


def _products(kernels: Kernels, noise: _Noise) -> Results:
    x, weights = noise.with_extremes(5, 1024), noise.whole(32, 1024) >> 2  # Small enough for the limits of `quantize`.
    floats = noise.positive(32) * 2.0**-12, noise.signed(32), noise.signed(1024), noise.positive(1024)
    yield kernels.product(Matrix(weights, *floats, 512, 16, gated=True))(x, epsilon=1e-5)
    yield kernels.product(Matrix(weights, *floats, 1, 32))(x, into=noise.signed(5, 32))
    yield from kernels.product(Matrix(weights, *floats, 512, 32)).prepare(x, remainder=True)


def _more_products(kernels: Kernels, noise: _Noise) -> Results:
    x, weights, into = noise.with_extremes(7, 512), noise.whole(32, 512) >> 2, noise.signed(5, 32)
    floats = noise.positive(32) * 2.0**-12, noise.signed(32), noise.signed(512), noise.positive(512)
    plain, rotated = (kernels.product(Matrix(weights, *floats, size, 32)) for size in (1, 512))
    plain.add_scaled(x, to_host(noise.positive(7)), into, [0, 2, 5], True)
    yield from (into, plain(x), rotated(x), *rotated.prepare(x, 1e-5, remainder=True))


def _parts(kernels: Kernels, noise: _Noise) -> Results:
    rows, paged = noise.with_extremes(2, 3, 5).astype(FP16), noise.signed(2, 2, 4, 5).astype(FP16)
    kernels.place(rows, paged, Pages(*noise.given([[1, 0, 1], [3, 0, 2]], np.int64)))
    yield from (paged, str(kernels.spacing(rows, 41)).encode())
    kernels.place_bytes(bytes(range(60)), rows)
    yield rows


def _codes(kernels: Kernels, noise: _Noise) -> Results:
    """Attention over codes may round as it likes, so every weight here is 1 and every sum is a whole number."""
    layout, floats = Layout(40, Planes((8, 0, 0, 0, 0, 0)), Planes((16, 8, 8, 0, 0, 0))), noise.signed(32)
    places = noise.given(range(32), np.int32)
    model = CodeModel(layout, 1, 8, noise.positive(16), noise.whole(32, 32) >> 2, floats, floats, places, floats)
    stream = to_host(noise.whole(layout.size(3)))
    stream[layout.channels :].reshape(3, -1)[:, -2:] = -128
    _, total, sums = kernels.code_reader(model)([stream.tobytes()], [5, 8]).attend(floats[None, None] * 0.0)
    yield from (np.rint(total).astype(np.int32), np.rint(sums).astype(np.int32))


def _attention(kernels: Kernels, noise: _Noise) -> Results:
    tokens, length, dim = 3, 200, 128
    rope = tables.cos_sin(noise.given(range(tokens), np.int64) + 999, noise.positive(dim // 2), FP32)
    gains = HeadGains(noise.signed(1, dim), noise.positive(1, dim), noise.positive(1, dim) * 2.0**-9)
    context = noise.with_extremes(1, length, dim), noise.with_extremes(1, length, dim)
    yield kernels.attend(noise.with_extremes(tokens, 2 * dim), *rope, *context, gains, 4, 40)


def _coding(kernels: Kernels, noise: _Noise, element: ElementFormat, lanes: int = 256, cut: bool = False) -> Results:
    bounds, width = [0, 3, 12], 64
    tokens, order = bounds[-1], noise.given(range(width), np.int32)
    levels = noise.whole(2, 3).astype(np.int32), noise.whole(2).astype(np.int32)
    regression = noise.whole(32, 32) >> 2, noise.positive(32) * 2.0**-9
    rotation = noise.given([0, -1], np.int32)
    model = LayerModel(width - 1 - order, rotation, *levels, noise.positive(width), regression, 4)
    keys, values = (noise.signed(2, tokens, 16).astype(element.dtype) for _ in range(2))
    as_integers(keys)[0, 1] = noise.whole(16 * element.size).view(as_integers(keys).dtype)
    rope = tables.cos_sin(order[:tokens], noise.positive(16), element.dtype)
    floats = noise.positive(width), noise.with_extremes(tokens, width), noise.positive(2, width)
    layer_slice, coder = (
        LayerSlice(keys, values, *floats, *rope, noise.whole(1, tokens).astype(np.int32), bounds),
        kernels.coder(model),
    )

    streams, seen = coder.encode(layer_slice, lanes, cut)
    yield from streams
    yield from seen
    yield kernels.checksum([keys, values], tokens, bounds).tobytes()
    other = dataclasses.replace(layer_slice, keys=np.empty_like(keys), values=np.empty_like(values))
    intact, seen = coder.decode(other, [Stream(lanes, stream, cut) for stream in streams])
    yield from (bytes([bool(intact)]), *seen, other.keys, other.values)
    coder.emit(other)
    yield from (other.keys, other.values)


def _scan(kernels: Kernels, noise: _Noise) -> Results:
    """Write two parts. Then read the first and some noise, as a part with more lanes, and write after them."""
    width, counts = 96, [3, 3]
    sizes = (noise.whole(width).astype(np.int32) & 127) << (noise.whole(width).astype(np.int32) & 7) | 1
    model = scan.ScanModel(noise.signed(scan.CLASSES, width // BLOCK, scan.SOURCES) * 0.125, sizes)
    matches = scan.find_matches(np.resize(to_host(noise.whole(3)) & 7, sum(counts)))
    rows = noise.with_extremes(sum(counts), width) * (noise.positive(width) * noise.positive(width) * 2.0)
    job = scan.Scan(model, matches, to_host(noise.positive(len(rows))), rows, np.empty_like(rows), [], counts)
    streams = kernels.scan(job)[1]
    parts = [scan.Part(streams[0], 3, 3), scan.Part(to_host(noise.whole(999)).tobytes(), 64, 2)]
    again = job._replace(rows=np.zeros_like(rows), parts=parts, counts=[1])
    intact, more = kernels.scan(again)
    yield from (*streams, rows, bytes([bool(intact)]), *more, again.rows)


def _components(kernels: Kernels, noise: _Noise) -> Results:
    """Take rows to their components and back, with each Hadamard transform that `sequential` has."""
    tokens, width, order = 3, 128, noise.given(range(128), np.int32)
    levels = noise.given([[0] * 4] * 4, np.int32), noise.given([0] * 4, np.int32)
    coder = kernels.coder(
        LayerModel(order, noise.given([0, 0, -1, -1], np.int32), *levels, noise.positive(width), None, 1)
    )
    keys, values = (noise.with_extremes(2, tokens, 32).astype(BF16) for _ in range(2))
    rope, ones = tables.cos_sin(order[:tokens], noise.positive(16), FP32), np.ones((1, width), FP32)
    rows = LayerSlice(
        keys, values, noise.positive(width), ones, ones, *rope, np.empty((0, tokens), np.int32), [0, tokens]
    )
    floats = noise.positive(width) * 2.0**-12, noise.signed(width), noise.signed(width), noise.positive(width)
    matrix, out = Matrix(noise.whole(width, width) >> 2, *floats, 1, width), noise.signed(tokens, width)
    step_map = kernels.product(Matrix(matrix.weights[:16], floats[0][:16], floats[1][:16], *floats[2:], 1, 1))
    there, *backs = (kernels.product(dataclasses.replace(matrix, hadamard=size)) for size in (128, 64, 32))
    yield from (*kernels.run([functools.partial(components.analyse, coder, rows, there, out, step_map)]), out)
    for back in backs:
        kernels.run([functools.partial(components.synthesise, coder, rows, back, out)])
        yield from (keys, values)


def _fast(kernels: Kernels, noise: _Noise) -> Results:
    def octaves(*shape: int) -> Array:
        return ((noise.whole(*shape).astype(np.int32) >> 5) + 127 << 23).view(FP32)

    x = (noise.signed(1, 14, 19) + noise.signed(1, 1, 19) * 2.0) * octaves(1, 1, 19) * octaves(1, 14, 1)
    parts = [x.astype(element.dtype) for element in FORMATS.values()]
    parts += [noise.with_extremes(1, 3, 99), noise.with_extremes(1, 1, 5)]
    wide = noise.signed(1, 64, 48).astype(BF16)  # `pack` would give so many lanes only to a much larger part.
    streams = [*kernels.pack(parts), reference_fast.write(to_host(wide), fast.MAX_LANES)]
    others = [np.empty_like(part) for part in (*parts, wide)]
    yield from (*streams, bytes([bool(kernels.unpack(streams, others))]))
    yield from others


_CASES: dict[str, Callable[[Kernels, _Noise], Results]] = {
    "products": _products,
    "more products": _more_products,
    "attention": _attention,
    "parts": _parts,
    "codes": _codes,
    "fast": _fast,
    "scan": _scan,
    "components": _components,
    "few lanes": functools.partial(_coding, element=FORMATS["bf16"], lanes=128),
    "cut": functools.partial(_coding, element=FORMATS["bf16"], lanes=32, cut=True),
    **{name: functools.partial(_coding, element=element) for name, element in FORMATS.items()},
}


@ignoring_float_errors()
def digest(kernels: Kernels, case: str) -> str:
    noise, hasher = _Noise(kernels.device), xxhash.xxh3_64()
    for result in _CASES[case](kernels, noise):
        hasher.update(result if isinstance(result, bytes) else to_host(result).tobytes())
    return hasher.hexdigest()


def first_mismatch(kernels: Kernels) -> str | None:
    """Return the name of the first case whose results differ from `GOLDEN`, or None if all agree."""
    return next((case for case, golden in GOLDEN.items() if digest(kernels, case) != golden), None)
