"""Launches the Triton kernel for the two sums behind a digest of rows. Only the sums leave the GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.interface import Sums
from kvdelta.kernels.triton.launch import launch, tiles
from kvdelta.kernels.triton.programs.checksum import sum_rows

_ROWS, _COLUMNS = 16, 128


def checksum(device: torch.device, parts: Sequence[Tensor], stop: int, bounds: Sequence[int]) -> Sums:
    low, high = bounds[0], bounds[-1]
    each = torch.zeros(len(parts), 1 + high - low, 2, dtype=torch.int64, device=device)  # A row of zeros comes first.
    for part, out in zip(parts, each, strict=True):
        heads, held, dim = part.shape
        first = max(low, stop - held)
        rows = as_integers(part)[:, first - (stop - held) :][:, : max(high - first, 0)]
        count = rows.shape[1]
        arguments = rows, rows.stride(), count, heads * dim, dim, first, out[1 + first - low :]
        launch(sum_rows, device, (tiles(count, _ROWS),), *arguments, ROWS=_ROWS, COLUMNS=_COLUMNS)
    running = each.cumsum(1)[:, torch.tensor(bounds, device=device) - low]
    return running.diff(dim=1).transpose(0, 1).cpu().numpy().astype(np.uint32, order="C")
