"""Launches the Triton kernels for int8 matrix products and for RMS."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from kvdelta.kernels.interface import BLOCK, Activations, Matrix, Product
from kvdelta.kernels.triton.launch import aligned, launch, tiles, with_dense_rows
from kvdelta.kernels.triton.programs import products, rows
from kvdelta.kernels.triton.uploads import send

_ROW_TILE = {"ROWS": 4, "COLUMNS": 512}  # Its columns are also the longest Hadamard transform.
_ROWS, _OUTPUTS, _DEPTH = 128, 64, 64  # With larger tiles, registers spill. A gated product has half the outputs.


def rms(x: Tensor, epsilon: float) -> Tensor:
    x, out, grid = with_dense_rows(x), x.new_empty(len(x)), (tiles(len(x), _ROW_TILE["ROWS"]),)
    launch(rows.rms, x.device, grid, x, x.stride(0), *x.shape, float(epsilon), out, **_ROW_TILE)
    return out


class TritonProduct(Product):
    def __init__(self, matrix: Matrix) -> None:
        self.blocks, self.outputs = len(matrix.gain) // BLOCK, matrix.outputs
        self.inputs = matrix.centre.contiguous(), matrix.gain.contiguous(), self.blocks
        self.weights = aligned(matrix.weights), matrix.scale.contiguous(), matrix.bias.contiguous()
        self._stages, self._gated = matrix.hadamard.bit_length() - 1, matrix.gated

    def allocate(self, x: Tensor, count: int) -> tuple[Tensor, Activations]:
        """Allocate scratch memory for preparing `x`, and `count` rows for the result."""
        width = BLOCK * self.blocks
        return x.new_empty(len(x), width), Activations(x.new_empty(count, width, dtype=torch.int8), x.new_empty(count))

    def prepare(self, x: Tensor, epsilon: float | None = None, remainder: bool = False) -> Activations:
        x, (rotated, out) = with_dense_rows(x), self.allocate(x, len(x) * (2 if remainder else 1))
        arguments = x, x.stride(0), *x.shape, None if epsilon is None else rms(x, epsilon), *self.inputs, rotated, *out
        grid = (tiles(len(x), _ROW_TILE["ROWS"]),)
        launch(products.prepare, x.device, grid, *arguments, STAGES=self._stages, REMAINDER=remainder, **_ROW_TILE)
        return out

    def multiply(self, x: Activations, into: Tensor | None = None) -> Tensor:
        out = x.scale.new_empty(len(x.scale), self.outputs) if into is None else into
        source = x.whole.contiguous(), x.scale.contiguous(), len(x.scale), self.blocks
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
        return out

    def add_scaled(self, x: Tensor, steps: Tensor, into: Tensor, bounds: Sequence[int], with_means: bool) -> None:
        add_scaled(x.device, [(self, x, steps, into, bounds, with_means)])


def add_scaled(
    device: torch.device, calls: Sequence[tuple[TritonProduct, Tensor, Tensor, Tensor, Sequence[int], bool]]
) -> list[None]:
    """Run many calls of `Product.add_scaled` in two launches: one quantises all inputs, and one multiplies."""
    sources, targets, chunks = [], [], list[tuple[int, ...]]()
    for index, (product, x, steps, into, bounds, with_means) in enumerate(calls):
        x, (rotated, prepared) = with_dense_rows(x), product.allocate(x, len(x))
        sources.append((x, x.stride(0), *x.shape, *product.inputs, rotated, *prepared))
        targets.append((*prepared, steps, product.blocks, *product.weights, product.outputs, into, into.stride(0)))
        for chunk, (first, last) in enumerate(itertools.pairwise(bounds)):
            chunks.append((index, first, last - first, first + chunk * with_means, int(with_means)))
    first_table, *rest = send(device, sources, targets, chunks)
    grid = tiles(max(len(x) for _, x, *_ in calls), _ROW_TILE["ROWS"]), len(calls)
    launch(products.prepare_each, device, grid, first_table, **_ROW_TILE)
    sizes = max(count for _, _, count, *_ in chunks), max(product.outputs for product, *_ in calls)
    launch(products.add_scaled, device, (len(chunks), *(tiles(size, 64) for size in sizes)), *rest, TILE=64)
    return [None] * len(calls)
