"""The `triton` back end, for CUDA devices. These modules allocate and launch, and the GPU code is in `programs`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvdelta.kernels.interface import Bytes, Intact, Kernels, Pages, Sums
from kvdelta.kernels.packed_layers import LayersByParts
from kvdelta.kernels.tasks import Call
from kvdelta.kernels.triton import attention, codes, fast, layer, products, uploads, whole_parts

_SPAN_VALUES, _SPAN_CHUNKS = 1 << 27, 32  # These limits on a span bound the scratch memory.


class TritonKernels(LayersByParts):
    name = "triton"

    rms = staticmethod(products.rms)
    product = staticmethod(products.TritonProduct)
    attend = staticmethod(attention.attend)
    coder = staticmethod(layer.TritonCoder)
    code_reader = staticmethod(codes.TritonReader)

    def __init__(self, device: torch.device, host: Kernels) -> None:
        self.device, self._host = device, host

    def run(self, calls: Sequence[Call]) -> list[Any]:
        kinds, results = defaultdict[Any, list[int]](list), dict[int, Any]()
        for index, each in enumerate(calls):
            kinds[getattr(each.func, "__func__", None)].append(index)
        for kind, indices in kinds.items():
            alike = [calls[index] for index in indices]
            if kind in _BATCHED_METHODS:
                answers = _BATCHED_METHODS[kind](
                    self.device, [(getattr(x.func, "__self__", None), *x.args) for x in alike]
                )
            elif kind in _BATCHED_KERNELS:
                answers = _BATCHED_KERNELS[kind](self.device, [x.args for x in alike])
            else:
                answers = [each() for each in alike]
            results.update(zip(indices, answers, strict=True))
        return [results[index] for index in range(len(calls))]

    def uploader(self) -> uploads.Uploader:
        return uploads.Uploader(self.device)

    def place(self, source: Tensor, target: Tensor, pages: Pages | None) -> None:
        whole_parts.place(self.device, [(source, target, pages)])

    def place_bytes(self, data: Bytes, target: Tensor) -> None:
        whole_parts.place_bytes(self.device, [(data, target)])

    def spacing(self, part: Tensor, offset: int) -> int:
        return whole_parts.spacing(self.device, [(part, offset)])[0]

    def quantize(self, weights: Tensor, gain: Tensor, hadamard: int) -> tuple[Tensor, Tensor]:
        """Weights are quantised once and then cached, so the host does it."""
        whole, scale = self._host.quantize(weights.cpu(), gain.cpu(), hadamard)
        return whole.to(self.device), scale.to(self.device)

    def checksum(self, parts: Sequence[Tensor], stop: int, bounds: Sequence[int]) -> Sums:
        return whole_parts.checksum(self.device, parts, stop, bounds)

    def pack(self, parts: Sequence[Tensor]) -> list[bytes]:
        return fast.pack(self.device, parts)

    def unpack(self, streams: Sequence[Bytes], parts: Sequence[Tensor]) -> Intact:
        return fast.unpack(self.device, streams, parts)

    def chunks_at_once(self, channels: int) -> int:
        return min(max(_SPAN_VALUES // (256 * max(channels, 1)), 1), _SPAN_CHUNKS)


# These map a method to the function that makes one launch for many calls of it. The functions of `_BATCHED_METHODS` get
# each call's `self` before its arguments.
Batched = dict[Any, Callable[[torch.device, Any], list[Any]]]
_BATCHED_KERNELS: Batched = {
    TritonKernels.place: whole_parts.place,
    TritonKernels.place_bytes: whole_parts.place_bytes,
    TritonKernels.spacing: whole_parts.spacing,
}
_BATCHED_METHODS: Batched = {
    layer.TritonCoder.encode: layer.encode,
    layer.TritonCoder.decode: layer.decode,
    layer.TritonCoder.emit: layer.emit,
    products.TritonProduct.add_scaled: products.add_scaled,
}
