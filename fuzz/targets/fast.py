"""The native `pack` and `unpack`, on parts of random shapes, strides and formats.

Sound streams must give their elements back, and the back ends must agree about damaged ones. Every array is an
allocation of its own, so that the address sanitizer sees any access beyond it.
"""

import numpy as np

from fuzz import mutations
from kvdelta.kernels import _native, fast
from kvdelta.kernels.elements import FORMATS

_PARTS = 1000


class Part:
    def __init__(self, chance, tables):
        element, numbers = chance.choice(list(FORMATS.values())), np.random.default_rng(chance.getrandbits(64))
        heads, rows = chance.randint(1, 3), chance.choice((1, 2, 8, 9, 16, 33, 64, 64, 256))
        dim, self._gap = chance.choice((1, 3, 16, 17, 64, 64, 128)), chance.choice((0, 0, 1, 32))
        self._tables, self._exponents, self._shape = tables, [element.exponent], (heads, rows, dim)
        self._type = np.dtype(f"u{element.size}")
        # Exponents that vary by column, by row and by element, and a share of arbitrary elements.
        shapes, mantissa = ((heads, 1, dim), (heads, rows, 1), self._shape), 8 * element.size - 1 - element.exponent
        octaves = sum(numbers.normal(0, chance.choice((0, 1, 1, 4)), shape) for shape in shapes)
        exponents = (octaves + chance.randrange(1 << element.exponent)).astype(np.int64) % (1 << element.exponent)
        noise = numbers.integers(0, 256**element.size, self._shape)
        likely = noise & ~((1 << element.exponent) - 1 << mantissa) | exponents << mantissa
        self.elements = self._blank()
        self.elements[:] = np.where(numbers.random(self._shape) < chance.choice((0, 0, 0.01, 0.3)), noise, likely)

    def pack(self, backend):
        return backend.pack(self._tables, [self.elements], self._exponents, 1)[0]

    def unpack(self, backend, stream):
        """Return the elements, or None if the stream is refused."""
        out = self._blank()
        intact = backend.unpack(self._tables, [np.frombuffer(stream, np.uint8).copy()], [out], self._exponents, 1)
        assert np.count_nonzero(out.base) == np.count_nonzero(out), "The gaps between rows were written."
        return out.tobytes() if intact else None

    def _blank(self):
        """Return a part whose last row ends where its allocation does, so that an overrun is caught."""
        heads, rows, dim = self._shape
        return np.zeros((heads, rows, self._gap + dim), self._type)[..., self._gap :]


class Target:
    def __init__(self, chance):
        self._backends = [_native.Kernels(name) for name in _native.available()]
        tables = _native.FastTables(fast.frequencies())
        self._parts, self._streams = [Part(chance, tables) for _ in range(_PARTS)], {}

    def __call__(self, chance):
        part = chance.choice(self._parts)
        if part not in self._streams:
            self._streams[part] = self._round_trip(part)
        stream = self._streams[part]
        if chance.random() < 0.2:  # Other lanes and flags, often with enough bytes to decode to the last element.
            stream = bytes([chance.randrange(32)]) + stream[1:] * chance.choice((1, 3))
        for _ in range(chance.choice((1, 1, 2, 4))):
            stream = mutations.splice(chance, stream)
        first, *others = (part.unpack(backend, stream) for backend in self._backends)
        assert all(other == first for other in others)
        return first is not None

    def _round_trip(self, part):
        (stream,) = {part.pack(backend) for backend in self._backends}
        assert len(stream) <= part.elements.nbytes + 1
        for backend in self._backends:
            assert part.unpack(backend, stream) == part.elements.tobytes()
        return stream
