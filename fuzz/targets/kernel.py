"""The native decoder, on layers of random shapes under absurd predictions.

Sound streams must give their elements back, and the back ends must agree about damaged ones. Every array is an
allocation of its own, so that the address sanitizer sees any access beyond it.
"""

import numpy as np

from fuzz import mutations
from kvdelta.kernels import _native, tables
from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.ggml import NUMBERS, Ggml
from kvdelta.kernels.interface import BLOCK, padded

_LAYERS = 2000
_SCALES = (1e-38, 1e-9, 1e-3, 1.0, 1.0, 1.0, 1e4, 1e12)


class Layer:
    def __init__(self, chance, coder_tables):
        element, self._numbers = chance.choice(list(FORMATS.values())), np.random.default_rng(chance.getrandbits(64))
        tokens, history, self._chance = chance.choice((1, 1, 2, 3, 5, 9)), chance.randrange(3), chance
        shapes = [(chance.randint(1, 2), tokens, chance.choice((1, 3, 8, 16, 17))) for _ in range(2)]
        self._ggml, self._interleaved, types = [], False, None
        if chance.random() < 0.25:
            types, self._interleaved = [Ggml(chance.choice(list(NUMBERS))) for _ in range(2)], chance.random() < 0.5
            shapes = [(heads, tokens, chance.choice((32, 64))) for heads, _, _ in shapes]
            self._ggml = [
                (NUMBERS[x.type], chance.choice((1, shape[2]))) for x, shape in zip(types, shapes, strict=True)
            ]
        used = sum(heads * dim for heads, _, dim in shapes)
        width, scale = padded(used), chance.choice(_SCALES)
        blocks, order = width // BLOCK, np.where(np.arange(width) < used, np.arange(width), -1).astype(np.int32)
        pairs = blocks * (blocks - 1) // 2 * BLOCK
        regression = self._numbers.integers(-40, 41, (pairs, BLOCK), np.int8), self._floats(0.01, pairs)
        self._model = _native.LayerModel(
            self._numbers.permutation(order) if chance.random() < 0.3 else order,
            self._numbers.choice(np.array([-1, 0, 4], np.int32), blocks),
            self._integers(blocks, history + blocks),
            self._integers(blocks),
            self._floats(1.0, width),
            _native.PackedWeights(*regression) if pairs else None,
            chance.choice(coder_tables),
        )
        self.elements = [self._elements(element, scale, shape) for shape in shapes]
        if types:
            sizes = [
                (heads, tokens, dim // BLOCK * x.block_bytes) for x, (heads, _, dim) in zip(types, shapes, strict=True)
            ]
            self.elements = [self._numbers.integers(0, 256, size, np.uint8) for size in sizes]
        self._format, self._bounds, self.lanes = (
            (element.size, element.exponent),
            [0, tokens],
            BLOCK * chance.choice((1, 1, 1, 2, 3, 32)),
        )
        self._mean_by_chunk = chance.random() < 0.25
        self._arrays = (  # In the order of `LayerSlice`'s arguments, from the units to the levels.
            self._floats(1.0, width),
            self._floats(scale, 1 if self._mean_by_chunk else tokens, width),
            np.square(self._floats(scale * chance.choice((0.01, 1.0, 100.0)), 1, width)),
            *(self._floats(0.7, tokens, 20) for _ in range(2)),
            self._integers(history, tokens),
            np.empty((tokens, width), np.float32),
            np.empty((blocks, tokens), np.int32),
        )
        self._decoded = [np.zeros_like(part) for part in self.elements]
        self._decoding = self._layer_slice(self._decoded)

    def encode(self, backend):
        return backend.encode(self._layer_slice(self.elements), self.lanes, 1)[0]

    def decode(self, backend, lanes, stream):
        """Return the elements, or None if the stream is refused."""
        for part in self._decoded:
            part.fill(0)
        intact = backend.decode(self._decoding, [(lanes, np.frombuffer(stream, np.uint8).copy())], 1)
        return [part.tobytes() for part in self._decoded] if intact else None

    def _layer_slice(self, elements):
        return _native.LayerSlice(
            self._model,
            self._format,
            *elements,
            *self._arrays,
            self._bounds,
            self._mean_by_chunk,
            self._ggml,
            self._interleaved,
        )

    def _floats(self, scale, *shape):
        x = (self._numbers.standard_normal(shape) * scale).astype(np.float32)
        if self._chance.random() < 0.15:
            x.flat = np.frombuffer(mutations.spoil(self._chance, x.tobytes(), "f"), np.float32)
        return x

    def _integers(self, *shape):
        reach = self._chance.choice((1, 500, 500, 2**31))
        return self._numbers.integers(-reach, reach, shape, np.int32)

    def _elements(self, element, scale, shape):
        """Return either random bits, or the top bits of floats that are close to the prediction."""
        if element.exponent < 8 or self._chance.random() < 0.2:
            return self._numbers.integers(0, 256, (*shape[:2], shape[2] * element.size), np.uint8)
        return self._floats(scale, *shape, 1).view(np.uint8)[..., 4 - element.size :].reshape(*shape[:2], -1).copy()


class Target:
    def __init__(self, chance):
        self._backends = [_native.Kernels(name) for name in _native.available()]
        coder_tables = [_native.Tables(tables.cumulative(tail).flatten()) for tail in (1, 3, 16, 64)]
        self._layers = [Layer(chance, coder_tables) for _ in range(_LAYERS)]
        self._streams = {}

    def __call__(self, chance):
        layer = chance.choice(self._layers)
        if layer not in self._streams:
            self._streams[layer] = self._round_trip(layer)
        stream, lanes = self._streams[layer], layer.lanes
        if chance.random() < 0.05:
            stream, lanes = chance.choice(
                ((stream, BLOCK * chance.randint(1, 32)), (bytes(4) + chance.randbytes(400), BLOCK))
            )
        for _ in range(chance.choice((1, 1, 2, 4))):
            stream = mutations.splice(chance, stream)
        backends = self._backends if chance.random() < 0.1 else [chance.choice(self._backends)]
        first, *others = (layer.decode(backend, lanes, stream) for backend in backends)
        assert all(other == first for other in others)
        return first is not None

    def _round_trip(self, layer):
        (stream,) = {layer.encode(backend) for backend in self._backends}
        for backend in self._backends:
            assert layer.decode(backend, layer.lanes, stream) == [part.tobytes() for part in layer.elements]
        return stream
