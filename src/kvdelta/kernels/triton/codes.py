"""Attention over fixed-width codes, which stay on the device as they are stored."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from kvdelta.arrays import Array, to_device, to_host
from kvdelta.arrays.tensors import as_array
from kvdelta.kernels.codes import Attended, CodeModel
from kvdelta.kernels.interface import Bytes
from kvdelta.kernels.triton.launch import aligned, dense, launch, tiles
from kvdelta.kernels.triton.programs import codes as programs

_QUERIES = 16
_PROGRAMS = 1024  # This many fill a device. More would only add sums to be stored and merged.


class TritonReader:
    def __init__(self, model: CodeModel) -> None:
        layout, device = model.layout, model.weights.device
        turns = to_host(model.frequencies).astype(np.float64) / math.tau
        steps = dense(to_device(np.rint(turns * 2.0**32).astype(np.int64).astype(np.int32), device))
        by_channel = map(dense, (model.scale, model.centre, model.places, model.unit))
        planes = (torch.tensor(x.counts, dtype=torch.int32, device=device) for x in layout[1:])
        self.model, self.arguments = model, (*planes, steps, aligned(model.weights), *by_channel)

    def __call__(self, streams: Sequence[Bytes], bounds: Sequence[int]) -> "TritonRows":
        return TritonRows(self, streams, bounds)


class TritonRows:
    def __init__(self, reader: TritonReader, streams: Sequence[Bytes], bounds: Sequence[int]) -> None:
        device, starts = reader.model.weights.device, itertools.accumulate(map(len, streams), initial=0)
        self._reader, self._bytes = reader, torch.frombuffer(bytearray().join(streams), dtype=torch.uint8).to(device)
        chunks = [(offset, *positions) for offset, positions in zip(starts, itertools.pairwise(bounds), strict=False)]
        self._chunks = torch.tensor(chunks).to(device)

    def attend(self, queries: Array) -> Attended:
        model, layout, chunks = self._reader.model, self._reader.model.layout, len(self._chunks)
        heads, count, channels = queries.shape
        runs = min(chunks, tiles(_PROGRAMS, heads * tiles(count, _QUERIES)))
        asking, each = dense(queries), (runs, heads, count)
        result = [asking.new_empty(shape) for shape in (each, each, (*each, layout.values.padded + model.value_dim))]
        sizes = layout.channels, layout.keys.nbytes, layout.row_bytes, layout.keys.padded, layout.values.padded
        launch(
            programs.attend_codes,
            asking.device,
            (runs, heads, tiles(count, _QUERIES)),
            *(self._bytes, self._chunks, *self._reader.arguments, asking, *result),
            *(chunks, count, channels // 2, model.value_dim, *sizes),
            QUERIES=_QUERIES,
            TOKENS=32,
            PAIRS=32,
            num_warps=8,
        )
        return Attended(*map(as_array, result))
