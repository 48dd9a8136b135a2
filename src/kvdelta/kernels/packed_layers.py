"""Packing whole layers, for a back end that packs only single parts. This specifies `Kernels.pack_layers`.

A layer's stream is the size of its keys' stream, that stream, and then its values' stream. It is empty where the layer
has no rows.
"""

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kvdelta.arrays import Array
from kvdelta.kernels.interface import Intact, Sums, rows_between

_KEYS_SIZE = struct.Struct("<I")


def _runs(parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> list[Array]:
    """Return each part's rows for each run between `bounds`, run by run."""
    return [rows_between(part, stop, first, last) for first, last in itertools.pairwise(bounds) for part in parts]


class LayersByParts(ABC):
    """Implements `pack_layers` and `unpack_layers` on top of a back end's `pack` and `unpack`."""

    @abstractmethod
    def pack(self, parts: Sequence[Array]) -> list[bytes]: ...

    @abstractmethod
    def unpack(self, streams: Sequence[bytes | memoryview], parts: Sequence[Array]) -> Intact: ...

    def pack_layers(self, parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> tuple[list[bytes], Sums | None]:
        runs = _runs(parts, stop, bounds)
        filled = [run for run in runs if run.size]
        packed = iter(self.pack(filled) if filled else ())
        pairs = ((next(packed), next(packed)) if keys.size else None for keys in runs[::2])
        return [b"".join([_KEYS_SIZE.pack(len(pair[0])), *pair]) if pair else b"" for pair in pairs], None

    def unpack_layers(
        self, streams: Sequence[bytes | memoryview], parts: Sequence[Array], stop: int, bounds: Sequence[int]
    ) -> tuple[Intact, Sums | None]:
        runs, halves = _runs(parts, stop, bounds), list[bytes | memoryview]()
        for stream in (stream for stream, keys in zip(streams, runs[::2], strict=True) if keys.size):
            if len(stream) < _KEYS_SIZE.size:
                return False, None
            middle = _KEYS_SIZE.size + _KEYS_SIZE.unpack_from(stream)[0]
            halves += stream[_KEYS_SIZE.size : middle], stream[middle:]
        return not halves or self.unpack(halves, [run for run in runs if run.size]), None
