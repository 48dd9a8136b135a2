"""The methods of `Kernels` that all the CPU's back ends implement in torch, since only a GPU needs kernels there."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvdelta.kernels import tasks
from kvdelta.kernels.elements import FORMAT_OF, as_integers
from kvdelta.kernels.interface import Bytes, Pages
from kvdelta.kernels.reference.rows import clean


def _exponents(x: Tensor) -> Tensor:
    return (x.view(torch.int32) >> 23) & 255


class OnHost:
    device = torch.device("cpu")

    run = staticmethod(tasks.one_by_one)

    def uploader(self) -> Callable[[Sequence[Bytes]], Sequence[Bytes]]:
        return lambda streams: streams

    def place(self, source: Tensor, target: Tensor, pages: Pages | None) -> None:
        if pages is None:
            as_integers(target).copy_(as_integers(source))
        else:
            dim = target.shape[target.ndim // 2 + 1 :]
            as_integers(target)[pages.within(target)] = as_integers(source).transpose(0, 1).unflatten(2, dim)

    def place_bytes(self, data: Bytes, target: Tensor) -> None:
        as_integers(target).copy_(torch.frombuffer(bytearray(data), dtype=as_integers(target).dtype).view_as(target))

    def spacing(self, part: Tensor, offset: int) -> int:
        element, x = FORMAT_OF[part.dtype], clean(part.float())
        smallest = 127 + element.finest + element.mantissa  # The float32 exponent of the smallest normal element.
        last_place = _exponents(x).clamp(min=smallest) - element.mantissa - element.tail
        octaves = _exponents(x - x.roll(x.shape[1] // 2, 1)) - last_place
        return int((16 * octaves + offset).clamp(0, 128 * element.size).sum())
