"""Launches the Triton kernels for int8 matrix products and for RMS."""

import torch
from torch import Tensor

from kvdelta.kernels.interface import Activations, Matrix, Product
from kvdelta.kernels.triton.launch import launch, power_of_two_from, tiles, with_dense_rows
from kvdelta.kernels.triton.programs import products, rows

_ROW_TILE = 2048  # Values that a program takes at a time from its rows.
_COLUMNS = 512  # The most columns in a tile, which is also the longest Hadamard transform.
_TILE, _DEPTH = 128, 64  # Three stages of a gated product then fit the 99 KB of shared memory that small GPUs have.


def _row_tile(width: int) -> dict[str, int]:
    columns = min(max(power_of_two_from(width), 128), _COLUMNS)
    return {"ROWS": _ROW_TILE // columns, "COLUMNS": columns}


def rms(x: Tensor, epsilon: float) -> Tensor:
    x, out, tile = with_dense_rows(x), x.new_empty(len(x)), _row_tile(x.shape[1])
    launch(rows.rms, x.device, (tiles(len(x), tile["ROWS"]),), x, x.stride(0), *x.shape, float(epsilon), out, **tile)
    return out


class TritonProduct(Product):
    def __init__(self, matrix: Matrix) -> None:
        self._inputs = matrix.centre.contiguous(), matrix.gain.contiguous(), len(matrix.gain)
        self._weights = matrix.weights.contiguous(), matrix.scale.contiguous(), matrix.bias.contiguous()
        self._stages, self._outputs, self._gated = matrix.hadamard.bit_length() - 1, matrix.outputs, matrix.gated

    def prepare(self, x: Tensor, epsilon: float | None = None, remainder: bool = False) -> Activations:
        x, width, count = with_dense_rows(x), self._inputs[2], len(x) * (2 if remainder else 1)
        out, tile = Activations(x.new_empty(count, width, dtype=torch.int8), x.new_empty(count)), _row_tile(width)
        source = x, x.stride(0), *x.shape, None if epsilon is None else rms(x, epsilon)
        arguments = *source, *self._inputs, x.new_empty(len(x), width), *out
        grid = (tiles(len(x), tile["ROWS"]),)
        launch(products.prepare, x.device, grid, *arguments, STAGES=self._stages, REMAINDER=remainder, **tile)
        return out

    def multiply(self, x: Activations, into: Tensor | None = None) -> Tensor:
        count, width = x.whole.shape
        out = x.scale.new_empty(count, self._outputs) if into is None else into
        source = x.whole.contiguous(), x.scale.contiguous(), count, width
        launch(
            products.multiply,
            out.device,
            (tiles(count, _TILE), tiles(self._outputs, _TILE)),
            *(*source, *self._weights, self._outputs, out, out.stride(0)),
            GATED=self._gated,
            ADD=into is not None,
            TILE=_TILE,
            DEPTH=_DEPTH,
            num_warps=8,
        )
        return out
