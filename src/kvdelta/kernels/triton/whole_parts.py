"""Launches over whole parts, by a table: copying them, and summing over them for a digest or an estimate."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvdelta.arrays import Array, DType
from kvdelta.arrays.tensors import as_tensor
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.kernels.interface import Bytes, Pages, Sums
from kvdelta.kernels.triton import tuning
from kvdelta.kernels.triton.launch import dense, launch, tiles
from kvdelta.kernels.triton.programs import parts as programs
from kvdelta.kernels.triton.programs.parts import Rows
from kvdelta.kernels.triton.uploads import send


def rows_of(part: Array) -> Rows:
    """Describe the layout of a [heads, rows, dim] array, or of one page of [pages, heads, slots, dim]."""
    if part.size and part.shape[-1] > 1 and part.strides[-1] != part.itemsize:
        raise ValueError("A part's last dimension must be contiguous.")
    return Rows._make((as_tensor(part), *part.strides[-3:-1], *part.shape[-3:], part.itemsize))


def place(device: torch.device, calls: Sequence[tuple[Array, Array, Pages | None]]) -> list[None]:
    table = []
    for source, target, pages in calls:
        paging = (target.strides[0], *map(dense, pages)) if pages else (0, 0, 0)
        table.append((*rows_of(source), *rows_of(target), *paging))
    return _copy(device, table)


def place_bytes(device: torch.device, calls: Sequence[tuple[Bytes, Array]]) -> list[None]:
    """Copy raw bytes into parts. They are copied as rows of bytes, since the data is not aligned."""
    table = []
    for data, part in calls:
        target = rows_of(part.view(np.uint8))
        source = target._replace(address=data, head_stride=target.rows * target.dim, row_stride=target.dim)
        table.append((*source, *target, 0, 0, 0))
    return _copy(device, table)


def _copy(device: torch.device, table: Sequence[tuple[Any, ...]]) -> list[None]:
    tile = tuning.tile(device, "parts")
    grid = len(table), tiles(max(row[Rows._fields.index("rows")] for row in table), tile["ROWS"])
    launch(programs.copy, device, grid, *send(device, table), **tile)
    return [None] * len(table)


def checksum(device: torch.device, parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> Sums:
    runs, table = list(itertools.pairwise(bounds)), [(*rows_of(part), stop - part.shape[1]) for part in parts]
    if not (runs and parts):
        return np.zeros((len(runs), len(parts), 2), np.uint32)
    pieces = [
        (run, at, min(at + 256, last)) for run, (first, last) in enumerate(runs) for at in range(first, last, 256)
    ]
    sent = send(device, table, pieces, [[0] * len(parts)] * len(runs))  # Each zero is room for two sums.
    launch(programs.sum_rows, device, (len(pieces), len(parts)), *sent, **tuning.tile(device, "parts"))
    return sent[2].cpu().numpy().view(np.uint32).reshape(len(runs), len(parts), 2)


def checksums(device: torch.device, calls: Sequence[tuple[Sequence[Array], int, Sequence[int]]]) -> list[Sums]:
    """Run many calls of `checksum`. Consecutive calls over the same positions share a launch and a wait."""
    results = list[Sums]()
    for (stop, bounds), group in itertools.groupby(calls, lambda call: call[1:]):
        each = [parts for parts, _, _ in group]
        sums = checksum(device, [part for parts in each for part in parts], stop, bounds)
        results += np.split(sums, np.cumsum([len(parts) for parts in each[:-1]], dtype=int), 1)
    return results


def spacing(device: torch.device, calls: Sequence[tuple[Array, int]]) -> list[int]:
    table = [(*rows_of(part), *element_fields(part.dtype), offset) for part, offset in calls]
    sums = torch.empty(len(table), dtype=torch.int64, device=device)
    launch(programs.sum_spacing, device, (len(table),), *send(device, table), sums, **tuning.tile(device, "parts"))
    return sums.tolist()


def element_fields(dtype: DType) -> tuple[int, int, int, int]:
    """Return the table fields of a dtype, as `programs.elements.element_format` reads them."""
    element = FORMAT_OF[dtype]
    return element.mantissa, element.tail, element.exponent + element.mantissa, element.finest
