"""Launches the Triton kernels for int8 matrix products and for RMS."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_array, as_tensor
from kvdelta.kernels.interface import BLOCK, Activations, Matrix, Product
from kvdelta.kernels.triton import tuning
from kvdelta.kernels.triton.launch import aligned, dense, launch, tiles, with_dense_rows
from kvdelta.kernels.triton.programs import products, rows
from kvdelta.kernels.triton.uploads import send


def _row_tile(device: torch.device) -> tuning.Tile:
    return tuning.tile(device, "activations") | {"COLUMNS": 512}  # That is the longest Hadamard transform.


def _strided(x: Array) -> tuple[Tensor, int, int, int]:
    """Return the arguments by which a program finds rows: their tensor, their stride and their shape."""
    tensor = with_dense_rows(x)
    return tensor, tensor.stride(0), len(x), x.shape[1]


def rms(x: Array, epsilon: float) -> Array:
    tile = _row_tile((out := as_tensor(x).new_empty(len(x))).device)
    launch(rows.rms, out.device, (tiles(len(x), tile["ROWS"]),), *_strided(x), float(epsilon), out, **tile)
    return as_array(out)


class TritonProduct(Product):
    def __init__(self, matrix: Matrix) -> None:
        self.blocks, self.outputs = len(matrix.gain) // BLOCK, matrix.outputs
        self.inputs = dense(matrix.centre), dense(matrix.gain), self.blocks
        self.weights = aligned(matrix.weights), dense(matrix.scale), dense(matrix.bias)
        self.stages, self._gated = matrix.hadamard.bit_length() - 1, matrix.gated

    def allocate(self, x: Array, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Allocate scratch memory for preparing `x`, and `count` rows and scales for the result."""
        width, empty = BLOCK * self.blocks, as_tensor(x).new_empty
        return empty(len(x), width), empty(count, width, dtype=torch.int8), empty(count)

    def prepare(self, x: Array, epsilon: float | None = None, remainder: bool = False) -> Activations:
        rotated, whole, scale = self.allocate(x, len(x) * (2 if remainder else 1))
        sizes = None if epsilon is None else as_tensor(rms(x, epsilon))
        arguments = *_strided(x), sizes, *self.inputs, rotated, whole, scale
        grid = (tiles(len(x), (tile := _row_tile(whole.device))["ROWS"]),)
        launch(products.prepare, whole.device, grid, *arguments, STAGES=self.stages, REMAINDER=remainder, **tile)
        return Activations(as_array(whole), as_array(scale))

    def multiply(self, x: Activations, into: Array | None = None) -> Array:
        out = as_tensor(x.scale).new_empty(len(x.scale), self.outputs) if into is None else as_tensor(into)
        source = dense(x.whole), dense(x.scale), len(x.scale), self.blocks
        tile = dict(tuning.tile(out.device, "product"))
        tile["OUTPUTS"] >>= self._gated  # A gated product has two sums for each output.
        launch(
            products.multiply,
            out.device,
            (tiles(len(x.scale), tile["ROWS"]), tiles(self.outputs, tile["OUTPUTS"])),
            *(*source, *self.weights, self.outputs, out, out.stride(0)),
            GATED=self._gated,
            ADD=into is not None,
            **tile,
        )
        return as_array(out) if into is None else into

    def add_scaled(self, x: Array, steps: Array, into: Array, bounds: Sequence[int], with_means: bool) -> None:
        add_scaled(torch.device(x.device), [(self, x, steps, into, bounds, with_means)])


def _prepare_each(device: torch.device, table: Tensor, counts: Sequence[int], stages: int) -> None:
    grid = tiles(max(counts), (tile := _row_tile(device))["ROWS"]), len(counts)
    launch(products.prepare_each, device, grid, table, STAGES=stages, **tile)


def apply_each(device: torch.device, calls: Sequence[tuple[TritonProduct, Array, Array]]) -> None:
    """Run many products that have no gate, each given with its input and its output.

    One launch quantises all inputs that have the same Hadamard transform, and one multiplies them all.
    """
    sources, targets = defaultdict[int, list[tuple[Any, ...]]](list), []
    for product, x, into in calls:
        (rotated, *prepared), out = product.allocate(x, len(x)), as_tensor(into)
        sources[product.stages].append((*_strided(x), *product.inputs, rotated, *prepared))
        targets.append((*prepared, len(x), product.blocks, *product.weights, product.outputs, out, out.stride(0)))
    last_table, *tables = send(device, targets, *sources.values())
    for stages, table in zip(sources, tables, strict=True):
        _prepare_each(device, table, [len(x) for product, x, _ in calls if product.stages == stages], stages)
    tile, sizes = tuning.tile(device, "product"), np.max([into.shape for *_, into in calls], 0).tolist()
    grid = tiles(sizes[0], tile["ROWS"]), tiles(sizes[1], tile["OUTPUTS"]), len(calls)
    launch(products.multiply_each, device, grid, last_table, **tile)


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
    _prepare_each(device, first_table, [len(x) for _, x, *_ in calls], 0)
    sizes = max(count for _, _, count, *_ in chunks), max(product.outputs for product, *_ in calls)
    launch(products.add_scaled, device, (len(chunks), *(tiles(size, 64) for size in sizes)), *rest, TILE=64)
    return [None] * len(calls)
