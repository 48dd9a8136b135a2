"""The methods of `Kernels` that all the CPU's back ends implement in NumPy, since only a GPU needs kernels there."""

from collections.abc import Callable, Sequence

import numpy as np

from kvdelta.arrays import CPU, Array, ignoring_float_errors
from kvdelta.kernels import tasks
from kvdelta.kernels.elements import FORMAT_OF, as_integers
from kvdelta.kernels.interface import Bytes, Pages
from kvdelta.kernels.reference.rows import clean


def _exponents(x: Array) -> Array:
    return (x.view(np.int32) >> 23) & 255


class OnHost:
    device = CPU

    run = staticmethod(tasks.one_by_one)

    def uploader(self) -> Callable[[Sequence[Bytes]], Sequence[Bytes]]:
        return lambda streams: streams

    def place(self, source: Array, target: Array, pages: Pages | None) -> None:
        if pages is None:
            as_integers(target)[...] = as_integers(source)
        else:
            by_row, dim = as_integers(source).swapaxes(0, 1), target.shape[target.ndim // 2 + 1 :]
            as_integers(target)[pages.within(target)] = by_row.reshape(*by_row.shape[:2], *dim)

    def place_bytes(self, data: Bytes, target: Array) -> None:
        as_integers(target)[...] = np.frombuffer(data, as_integers(target).dtype).reshape(target.shape)

    @ignoring_float_errors()
    def spacing(self, part: Array, offset: int) -> int:
        element, x = FORMAT_OF[part.dtype], clean(part.astype(np.float32))
        smallest = 127 + element.finest + element.mantissa  # The float32 exponent of the smallest normal element.
        last_place = np.maximum(_exponents(x), smallest) - (element.mantissa + element.tail)
        octaves = _exponents(x - np.roll(x, x.shape[1] // 2, 1)) - last_place
        return int((16 * octaves + offset).clip(0, 128 * element.size).sum())
