"""The `triton` back end, for CUDA devices. These modules allocate and launch, and the GPU code is in `programs`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvdelta.kernels.interface import Kernels, Sums
from kvdelta.kernels.packed_layers import LayersByParts
from kvdelta.kernels.triton import attention, checksum, fast, layer, products


class TritonKernels(LayersByParts):
    name = "triton"

    rms = staticmethod(products.rms)
    product = staticmethod(products.TritonProduct)
    attend = staticmethod(attention.attend)
    coder = staticmethod(layer.TritonCoder)

    def __init__(self, device: torch.device, host: Kernels) -> None:
        self.device, self._host = device, host

    def quantize(self, weights: Tensor, gain: Tensor, hadamard: int) -> tuple[Tensor, Tensor]:
        """Weights are quantised once and then cached, so the host does it."""
        whole, scale = self._host.quantize(weights.cpu(), gain.cpu(), hadamard)
        return whole.to(self.device), scale.to(self.device)

    def checksum(self, parts: Sequence[Tensor], stop: int, bounds: Sequence[int]) -> Sums:
        return checksum.checksum(self.device, parts, stop, bounds)

    def pack(self, parts: Sequence[Tensor]) -> list[bytes]:
        return fast.pack(self.device, parts)

    def unpack(self, streams: Sequence[bytes | memoryview], parts: Sequence[Tensor]) -> bool:
        return fast.unpack(self.device, streams, parts)

    def chunks_at_once(self) -> int:
        """More chunks would use the GPU better, but need more working memory, of which an engine leaves little."""
        return 32
