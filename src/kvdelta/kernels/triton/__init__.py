"""The `triton` back end, for CUDA devices. These modules allocate and launch, and the GPU code is in `programs`.

It takes and gives arrays, as every back end does. Inside, it works on their tensors, which Triton needs.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvdelta.arrays import Array, Device, to_device, to_host
from kvdelta.kernels import components
from kvdelta.kernels.interface import Bytes, Intact, Kernels, Pages, Sums
from kvdelta.kernels.packed_layers import LayersByParts
from kvdelta.kernels.scan import Scan
from kvdelta.kernels.tasks import Call
from kvdelta.kernels.triton import attention, codes, fast, groups, layer, products, scan, uploads, whole_parts

_SPAN_VALUES, _SPAN_CHUNKS = 1 << 27, 32  # These limits on a span bound the scratch memory.


class TritonKernels(LayersByParts):
    name = "triton"

    rms = staticmethod(products.rms)
    product = staticmethod(products.TritonProduct)
    attend = staticmethod(attention.attend)
    coder = staticmethod(layer.TritonCoder)
    code_reader = staticmethod(codes.TritonReader)

    def __init__(self, device: Device, host: Kernels) -> None:
        self.device, self._gpu, self._host = device, torch.device(device), host

    def run(self, calls: Sequence[Call]) -> list[Any]:
        kinds, results = defaultdict[Any, list[int]](list), dict[int, Any]()
        for index, each in enumerate(calls):
            kinds[getattr(each.func, "__func__", each.func)].append(index)
        for kind, indices in kinds.items():
            alike = [calls[index] for index in indices]
            if kind in _BATCHED_METHODS:
                answers = _BATCHED_METHODS[kind](
                    self._gpu, [(getattr(x.func, "__self__", None), *x.args) for x in alike]
                )
            elif kind in _BATCHED_KERNELS:
                answers = _BATCHED_KERNELS[kind](self._gpu, [x.args for x in alike])
            else:
                answers = [each() for each in alike]
            results.update(zip(indices, answers, strict=True))
        return [results[index] for index in range(len(calls))]

    def uploader(self) -> uploads.Uploader:
        return uploads.Uploader(self._gpu)

    def place(self, source: Array, target: Array, pages: Pages | None) -> None:
        whole_parts.place(self._gpu, [(source, target, pages)])

    def place_bytes(self, data: Bytes, target: Array) -> None:
        whole_parts.place_bytes(self._gpu, [(data, target)])

    def spacing(self, part: Array, offset: int) -> int:
        return whole_parts.spacing(self._gpu, [(part, offset)])[0]

    def quantize(self, weights: Array, gain: Array, hadamard: int) -> tuple[Array, Array]:
        """Weights are quantised once and then cached, so the host does it."""
        whole, scale = self._host.quantize(to_host(weights), to_host(gain), hadamard)
        return to_device(whole, self.device), to_device(scale, self.device)

    def scan(self, job: Scan) -> tuple[Intact, list[bytes]]:
        return scan.run(self._gpu, [(job,)])[0]

    def checksum(self, parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> Sums:
        return whole_parts.checksum(self._gpu, parts, stop, bounds)

    def pack(self, parts: Sequence[Array]) -> list[bytes]:
        return fast.pack(self._gpu, parts)

    def unpack(self, streams: Sequence[Bytes], parts: Sequence[Array]) -> Intact:
        return fast.unpack(self._gpu, streams, parts)

    def chunks_at_once(self, channels: int) -> int:
        return min(max(_SPAN_VALUES // (256 * max(channels, 1)), 1), _SPAN_CHUNKS)


# These map a function to another that runs many calls of it in the same launches. The functions of `_BATCHED_METHODS`
# get each call's `self` before its arguments.
Batched = dict[Any, Callable[[torch.device, Any], list[Any]]]
_BATCHED_KERNELS: Batched = {
    TritonKernels.place: whole_parts.place,
    TritonKernels.place_bytes: whole_parts.place_bytes,
    TritonKernels.spacing: whole_parts.spacing,
    TritonKernels.checksum: whole_parts.checksums,
    TritonKernels.scan: scan.run,
    components.analyse: groups.analyse,
    components.synthesise: groups.synthesise,
}
_BATCHED_METHODS: Batched = {
    layer.TritonCoder.encode: layer.encode,
    layer.TritonCoder.decode: layer.decode,
    layer.TritonCoder.emit: layer.emit,
    products.TritonProduct.add_scaled: products.add_scaled,
}
