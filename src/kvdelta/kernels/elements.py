"""The floating-point formats that a cache can be in. `ElementFormat` gives the bit fields of one element."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ElementFormat:
    name: str
    dtype: torch.dtype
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
        ElementFormat("bf16", torch.bfloat16, 8, 7),
        ElementFormat("fp16", torch.float16, 5, 10),
        ElementFormat("fp32", torch.float32, 8, 10, 13),
        ElementFormat("fp8_e4m3", torch.float8_e4m3fn, 4, 3),
        ElementFormat("fp8_e5m2", torch.float8_e5m2, 5, 2),
    )
}
FORMAT_OF = {element.dtype: element for element in FORMATS.values()}


def packable(part: Tensor) -> Tensor:
    """Return an integer tensor viewed as floats of the same bytes, since the `fast` kernels take only floats."""
    if part.is_floating_point():
        return part
    return part.view(torch.float8_e5m2 if part.dtype.itemsize == 1 else torch.float32)


def as_integers(elements: Tensor) -> Tensor:
    """Return an integer view of a tensor, for copying and comparing it bit for bit, NaNs included."""
    return elements.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[elements.dtype.itemsize])
