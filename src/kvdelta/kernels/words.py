"""The floating-point formats that a cache can be in. `WordFormat` gives the bit fields of one element."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class WordFormat:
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
        """The last modelled place of a subnormal is worth 2 ** finest."""
        return 2 - (1 << (self.exponent - 1)) - self.mantissa


FORMATS = {
    word.name: word
    for word in (
        WordFormat("bf16", torch.bfloat16, 8, 7),
        WordFormat("fp16", torch.float16, 5, 10),
        WordFormat("fp32", torch.float32, 8, 10, 13),
        WordFormat("fp8_e4m3", torch.float8_e4m3fn, 4, 3),
        WordFormat("fp8_e5m2", torch.float8_e5m2, 5, 2),
    )
}
FORMAT_OF = {word.dtype: word for word in FORMATS.values()}


def as_integers(words: Tensor) -> Tensor:
    """An integer view of a tensor, for copying and comparing its elements bit for bit, NaNs included."""
    return words.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[words.dtype.itemsize])
