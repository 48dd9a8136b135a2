"""The floating-point formats that a cache can be in. `ElementFormat` gives the bit fields of one element."""

from dataclasses import dataclass

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import BF16, FP8_E4M3, FP8_E5M2, FP16, FP32, Array, DType


@dataclass(frozen=True)
class ElementFormat:
    name: str
    dtype: DType
    exponent: int
    mantissa: int  # The mantissa bits that the coder models.
    tail: int = 0  # The bits below those, which it stores as they are.

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def finest(self) -> int:
        """The last modelled bit of a subnormal number is worth 2 to this power."""
        return 2 - (1 << (self.exponent - 1)) - self.mantissa


FORMATS = {
    element.name: element
    for element in (
        ElementFormat("bf16", BF16, 8, 7),
        ElementFormat("fp16", FP16, 5, 10),
        ElementFormat("fp32", FP32, 8, 10, 13),
        ElementFormat("fp8_e4m3", FP8_E4M3, 4, 3),
        ElementFormat("fp8_e5m2", FP8_E5M2, 5, 2),
    )
}
FORMAT_OF = {element.dtype: element for element in FORMATS.values()}


def packable(part: Array) -> Array:
    """Return an integer array viewed as floats of the same bytes, since the `fast` kernels take only floats."""
    if arrays.is_float(part.dtype):
        return part
    return part.view(FP8_E5M2 if part.dtype.itemsize == 1 else FP32)


_INTEGERS = {size: np.dtype(kind) for size, kind in {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}.items()}


def as_integers(elements: Array) -> Array:
    """Return an integer view of an array, for copying and comparing it bit for bit, NaNs included."""
    return elements.view(_INTEGERS[elements.itemsize])
