"""Launches the Triton kernels for int8 matrix products and for RMS."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_array, as_tensor
from kvdelta.kernels.interface import BLOCK, Activations, Matrix, Product
from kvdelta.kernels.triton.launch import aligned, dense, launch, tiles, with_dense_rows
from kvdelta.kernels.triton.programs import products, rows
from kvdelta.kernels.triton.uploads import send

_ROW_TILE = {"ROWS": 4, "COLUMNS": 512}  # Its columns are also the longest Hadamard transform.
_ROWS, _OUTPUTS, _DEPTH = 128, 64, 64  # With larger tiles, registers spill. A gated product has half the outputs.


def _strided(x: Array) -> tuple[Tensor, int, int, int]:
    """Return the arguments by which a program finds rows: their tensor, their stride and their shape."""
    tensor = with_dense_rows(x)
    return tensor, tensor.stride(0), len(x), x.shape[1]


def rms(x: Array, epsilon: float) -> Array:
    out, grid = as_tensor(x).new_empty(len(x)), (tiles(len(x), _ROW_TILE["ROWS"]),)
    launch(rows.rms, out.device, grid, *_strided(x), float(epsilon), out, **_ROW_TILE)
    return as_array(out)


class TritonProduct(Product):
    def __init__(self, matrix: Matrix) -> None:
        self.blocks, self.outputs = len(matrix.gain) // BLOCK, matrix.outputs
        self.inputs = dense(matrix.centre), dense(matrix.gain), self.blocks
        self.weights = aligned(matrix.weights), dense(matrix.scale), dense(matrix.bias)
        self._stages, self._gated = matrix.hadamard.bit_length() - 1, matrix.gated

    def allocate(self, x: Array, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Allocate scratch memory for preparing `x`, and `count` rows and scales for the result."""
        width, empty = BLOCK * self.blocks, as_tensor(x).new_empty
        return empty(len(x), width), empty(count, width, dtype=torch.int8), empty(count)

    def prepare(self, x: Array, epsilon: float | None = None, remainder: bool = False) -> Activations:
        rotated, whole, scale = self.allocate(x, len(x) * (2 if remainder else 1))
        sizes = None if epsilon is None else as_tensor(rms(x, epsilon))
        arguments = *_strided(x), sizes, *self.inputs, rotated, whole, scale
        grid = (tiles(len(x), _ROW_TILE["ROWS"]),)
        launch(products.prepare, whole.device, grid, *arguments, STAGES=self._stages, REMAINDER=remainder, **_ROW_TILE)
        return Activations(as_array(whole), as_array(scale))

    def multiply(self, x: Activations, into: Array | None = None) -> Array:
        out = as_tensor(x.scale).new_empty(len(x.scale), self.outputs) if into is None else as_tensor(into)
        source = dense(x.whole), dense(x.scale), len(x.scale), self.blocks
        outputs = _OUTPUTS >> self._gated
        launch(
            products.multiply,
            out.device,
            (tiles(len(x.scale), _ROWS), tiles(self.outputs, outputs)),
            *(*source, *self.weights, self.outputs, out, out.stride(0)),
            GATED=self._gated,
            ADD=into is not None,
            ROWS=_ROWS,
            OUTPUTS=outputs,
            DEPTH=_DEPTH,
            num_warps=8,
        )
        return as_array(out) if into is None else into

    def add_scaled(self, x: Array, steps: Array, into: Array, bounds: Sequence[int], with_means: bool) -> None:
        add_scaled(torch.device(x.device), [(self, x, steps, into, bounds, with_means)])


def add_scaled(
    device: torch.device, calls: Sequence[tuple[TritonProduct, Array, Array, Array, Sequence[int], bool]]
) -> list[None]:
    """Run many calls of `Product.add_scaled` in two launches: one quantises all inputs, and one multiplies."""
    sources, targets, chunks = [], [], list[tuple[int, ...]]()
    for index, (product, x, steps, into, bounds, with_means) in enumerate(calls):
        (rotated, *prepared), out = product.allocate(x, len(x)), as_tensor(into)
        sources.append((*_strided(x), *product.inputs, rotated, *prepared))
        targets.append((*prepared, dense(steps), product.blocks, *product.weights, product.outputs, out, out.stride(0)))
        for chunk, (first, last) in enumerate(itertools.pairwise(bounds)):
            chunks.append((index, first, last - first, first + chunk * with_means, int(with_means)))
    first_table, *rest = send(device, sources, targets, chunks)
    grid = tiles(max(len(x) for _, x, *_ in calls), _ROW_TILE["ROWS"]), len(calls)
    launch(products.prepare_each, device, grid, first_table, **_ROW_TILE)
    sizes = max(count for _, _, count, *_ in chunks), max(product.outputs for product, *_ in calls)
    launch(products.add_scaled, device, (len(chunks), *(tiles(size, 64) for size in sizes)), *rest, TILE=64)
    return [None] * len(calls)
