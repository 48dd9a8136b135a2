"""The reference back end, in NumPy: a slow, readable specification that every other back end matches bit for bit.

Each float step is one IEEE operation, in the order written. Every sum is a sum of integers that float64 or int64 holds
exactly, so the order of its terms does not matter.
"""

import functools

from kvdelta.kernels.codes import CodeModel, CodeReader
from kvdelta.kernels.packed_layers import LayersByParts
from kvdelta.kernels.reference import attention, checksum, codes, fast, layer, products, rows, scan
from kvdelta.kernels.reference.on_host import OnHost


class ReferenceKernels(LayersByParts, OnHost):
    name = "reference"

    quantize = staticmethod(products.quantize_weights)
    rms = staticmethod(rows.rms)
    attend = staticmethod(attention.attend)
    checksum = staticmethod(checksum.checksum)
    pack = staticmethod(fast.pack)
    unpack = staticmethod(fast.unpack)
    scan = staticmethod(scan.scan)
    coder = staticmethod(layer.LayerCoder)
    product = staticmethod(products.ReferenceProduct)

    def code_reader(self, model: CodeModel) -> CodeReader:
        return functools.partial(codes.ReferenceRows, model)

    def chunks_at_once(self, channels: int) -> int:
        return 4
