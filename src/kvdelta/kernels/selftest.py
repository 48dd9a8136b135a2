"""A self-test that the Triton back end must pass before it is used on a GPU.

Triton compiles on the user's machine, perhaps with a compiler that the test suite never saw. So each kernel is run on
fixed inputs, and a digest of its results is compared with `GOLDEN`.
"""

import dataclasses
import hashlib
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from kvdelta.kernels import fast, tables
from kvdelta.kernels.elements import FORMATS, ElementFormat, as_integers
from kvdelta.kernels.interface import HeadGains, Kernels, LayerModel, LayerSlice, Matrix, Stream
from kvdelta.kernels.reference import fast as reference_fast

GOLDEN = {
    "products": "811a0732716a9089",
    "attention": "2f8c432ed0b9a083",
    "fast": "decdcfe7847c8eb9",
    "bf16": "b59c0d3a1060ecc7",
    "fp16": "5a8cf7965cd49e7b",
    "fp32": "593d7ef3e2b58924",
    "fp8_e4m3": "03bf6f9e11c25e3c",
    "fp8_e5m2": "88c63cc47c195326",
}
Results = Iterator[Tensor | bytes]


class _Noise:
    """Pseudo-random inputs that are the same on every machine and in every release of torch."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._draws = device, 0

    def whole(self, *shape: int) -> Tensor:
        self._draws += 1
        data = hashlib.shake_128(bytes([self._draws])).digest(torch.Size(shape).numel())
        return torch.frombuffer(bytearray(data), dtype=torch.int8).view(shape).to(self.device)

    def signed(self, *shape: int) -> Tensor:
        """Within (-2, 2), with every bit of the mantissa in use."""
        return (self.whole(*shape).float() * 256.0 + self.whole(*shape)) * 5e-5

    def positive(self, *shape: int) -> Tensor:
        return self.signed(*shape).abs() + 0.25

    def spoilt(self, *shape: int) -> Tensor:
        x = self.signed(*shape)
        x.view(-1)[:4] = x.new_tensor([torch.nan, -torch.inf, 3e38, 1e-42])
        return x


def _products(kernels: Kernels, noise: _Noise) -> Results:
    x, weights = noise.spoilt(5, 1024), noise.whole(32, 1024) >> 2  # Small enough for the limits of `quantize`.
    floats = noise.positive(32) * 2.0**-12, noise.signed(32), noise.signed(1024), noise.positive(1024)
    yield kernels.product(Matrix(weights, *floats, 512, 16, gated=True))(x, epsilon=1e-5)
    yield kernels.product(Matrix(weights, *floats, 1, 32))(x, into=noise.signed(5, 32))
    yield from kernels.product(Matrix(weights, *floats, 512, 32)).prepare(x, remainder=True)


def _attention(kernels: Kernels, noise: _Noise) -> Results:
    tokens, length, dim = 3, 200, 128
    rope = tables.cos_sin(torch.arange(tokens, device=noise.device) + 999, noise.positive(dim // 2), torch.float32)
    gains = HeadGains(noise.signed(1, dim), noise.positive(1, dim), noise.positive(1, dim) * 2.0**-9)
    context = noise.spoilt(1, length, dim), noise.spoilt(1, length, dim)
    yield kernels.attend(noise.spoilt(tokens, 2 * dim), *rope, *context, gains, 4, 40)


def _coding(kernels: Kernels, noise: _Noise, element: ElementFormat) -> Results:
    bounds, width, lanes = [0, 3, 12], 64, 256
    tokens, order = bounds[-1], torch.arange(width, dtype=torch.int32, device=noise.device)
    levels = noise.whole(2, 3).int(), noise.whole(2).int()
    regression = noise.whole(32, 32) >> 2, noise.positive(32) * 2.0**-9
    model = LayerModel(order.flip(0), order.new_tensor([0, -1]), *levels, noise.positive(width), regression, 4)
    keys, values = (noise.signed(2, tokens, 16).to(element.dtype) for _ in range(2))
    as_integers(keys)[0, 1] = noise.whole(16 * element.size).view(as_integers(keys).dtype)
    rope = tables.cos_sin(order[:tokens], noise.positive(16), element.dtype)
    floats = noise.positive(width), noise.spoilt(tokens, width), noise.positive(2, width)
    layer_slice, coder = (
        LayerSlice(keys, values, *floats, *rope, noise.whole(1, tokens).int(), bounds),
        kernels.coder(model),
    )

    streams, seen = coder.encode(layer_slice, lanes)
    yield from streams
    yield from seen
    yield kernels.checksum([keys, values], tokens, bounds).tobytes()
    other = dataclasses.replace(layer_slice, keys=torch.empty_like(keys), values=torch.empty_like(values))
    intact, seen = coder.decode(other, [Stream(lanes, stream) for stream in streams])
    yield from (bytes([intact]), *seen, other.keys, other.values)
    coder.emit(other)
    yield from (other.keys, other.values)


def _fast(kernels: Kernels, noise: _Noise) -> Results:
    def octaves(*shape: int) -> Tensor:
        return ((noise.whole(*shape).int() >> 5) + 127 << 23).view(torch.float32)

    x = (noise.signed(1, 14, 19) + noise.signed(1, 1, 19) * 2.0) * octaves(1, 1, 19) * octaves(1, 14, 1)
    parts = [x.to(element.dtype) for element in FORMATS.values()]
    parts += [noise.spoilt(1, 3, 99), noise.spoilt(1, 1, 5)]
    wide = noise.signed(1, 64, 48).bfloat16()  # `pack` would give so many lanes only to a much larger part.
    streams = [*kernels.pack(parts), reference_fast.write(wide.cpu(), fast.MAX_LANES)]
    others = [torch.empty_like(part) for part in (*parts, wide)]
    yield from (*streams, bytes([kernels.unpack(streams, others)]))
    yield from others


def digest(kernels: Kernels, case: str) -> str:
    noise, hasher = _Noise(kernels.device), xxhash.xxh3_64()
    if case in FORMATS:
        results = _coding(kernels, noise, FORMATS[case])
    else:
        results = {"products": _products, "attention": _attention, "fast": _fast}[case](kernels, noise)
    for result in results:
        hasher.update(result if isinstance(result, bytes) else as_integers(result).cpu().numpy().tobytes())
    return hasher.hexdigest()


def first_mismatch(kernels: Kernels) -> str | None:
    return next((case for case, golden in GOLDEN.items() if digest(kernels, case) != golden), None)
