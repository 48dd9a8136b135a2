"""Attention over fixed-width codes, which stay on the device as they are stored."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kvdelta.kernels.codes import Attended, CodeModel
from kvdelta.kernels.interface import Bytes
from kvdelta.kernels.triton.launch import aligned, launch, tiles
from kvdelta.kernels.triton.programs import codes as programs

_QUERIES = 16
_PROGRAMS = 1024  # This many fill a device. More would only add sums to be stored and merged.


class TritonReader:
    def __init__(self, model: CodeModel) -> None:
        layout, device = model.layout, model.weights.device
        steps = (model.frequencies.cpu().double() / math.tau * 2.0**32).round().long().int()
        tensors = steps.to(device), aligned(model.weights), model.scale, model.centre, model.places, model.unit
        planes = (torch.tensor(x.counts, dtype=torch.int32, device=device) for x in layout[1:])
        self.model, self.arguments = model, (*planes, *(x.contiguous() for x in tensors))

    def __call__(self, streams: Sequence[Bytes], bounds: Sequence[int]) -> "TritonRows":
        return TritonRows(self, streams, bounds)


class TritonRows:
    def __init__(self, reader: TritonReader, streams: Sequence[Bytes], bounds: Sequence[int]) -> None:
        device, starts = reader.model.weights.device, itertools.accumulate(map(len, streams), initial=0)
        self._reader, self._bytes = reader, torch.frombuffer(bytearray().join(streams), dtype=torch.uint8).to(device)
        chunks = [(offset, *positions) for offset, positions in zip(starts, itertools.pairwise(bounds), strict=False)]
        self._chunks = torch.tensor(chunks).to(device)

    def attend(self, queries: Tensor) -> Attended:
        model, layout, chunks = self._reader.model, self._reader.model.layout, len(self._chunks)
        heads, count, channels = queries.shape
        runs = min(chunks, tiles(_PROGRAMS, heads * tiles(count, _QUERIES)))
        top, total = (queries.new_empty(runs, heads, count) for _ in range(2))
        result = Attended(top, total, queries.new_empty(runs, heads, count, layout.values.padded + model.value_dim))
        sizes = layout.channels, layout.keys.nbytes, layout.row_bytes, layout.keys.padded, layout.values.padded
        launch(
            programs.attend_codes,
            queries.device,
            (runs, heads, tiles(count, _QUERIES)),
            *(self._bytes, self._chunks, *self._reader.arguments, queries.contiguous(), *result),
            *(chunks, count, channels // 2, model.value_dim, *sizes),
            QUERIES=_QUERIES,
            TOKENS=32,
            PAIRS=32,
            num_warps=8,
        )
        return result
