"""The Triton `Coder`, which codes one layer of many chunks at once.

Decoding goes block by block, since each block is predicted from the earlier ones. Encoding already knows every element,
and so takes all blocks in one launch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvdelta.kernels.elements import FORMAT_OF, as_integers
from kvdelta.kernels.interface import LayerModel, LayerSlice, Observation, Stream
from kvdelta.kernels.triton.job import Job, lay_out
from kvdelta.kernels.triton.launch import launch, tiles
from kvdelta.kernels.triton.programs import layer
from kvdelta.kernels.triton.streams import Reader, tables_on, write

_TILE = 64


def _over(program: Any, job: Job, blocks: range, *arguments: Any) -> None:
    tokens = len(job.mean)
    launch(
        program, job.mean.device, (tiles(tokens, _TILE), len(blocks)), job, tokens, blocks.start, *arguments, TILE=_TILE
    )


def _put(elements: Tensor, layer_slice: LayerSlice) -> None:
    parts = elements.split([part.shape[0] * part.shape[2] for part in (layer_slice.keys, layer_slice.values)], 1)
    for target, part in zip((layer_slice.keys, layer_slice.values), parts, strict=True):
        as_integers(target).copy_(part.unflatten(1, (len(target), -1)).transpose(0, 1))


class TritonCoder:
    def __init__(self, model: LayerModel) -> None:
        self.model, self._blocks = model, range(model.blocks)
        self._tables = tables_on(model.channels.device, model.tail)
        self._regression = [part.contiguous() for part in model.regression or ()]
        self._levels = model.level_weights.contiguous(), model.level_bias.contiguous()
        self._residual_gain = model.residual_gain.contiguous()

    def encode(self, layer_slice: LayerSlice, lanes: int) -> tuple[list[bytes], Observation]:
        job = lay_out(self.model, layer_slice)
        self._observe_all(job)
        self._expect(job, self._blocks)
        streams = write(job, self._tables, FORMAT_OF[layer_slice.keys.dtype], lanes, layer_slice.bounds)
        return streams, self._observation(job, layer_slice)

    def decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[bool, Observation]:
        job = lay_out(self.model, layer_slice)
        if not any(streams):
            self._observe_all(job)
            return True, self._observation(job, layer_slice)
        reader = Reader(job, self._tables, FORMAT_OF[layer_slice.keys.dtype], streams)
        for block in self._blocks:
            one = range(block, block + 1)
            self._regress(job, one)
            self._expect(job, one)
            reader.read(block)
            self._observe(job, one)
        _put(job.elements, layer_slice)
        seen = self._observation(job, layer_slice)
        return reader.finished, seen

    def emit(self, layer_slice: LayerSlice) -> None:
        job, limits = lay_out(self.model, layer_slice), torch.finfo(layer_slice.keys.dtype)
        x = job.mean.new_empty(job.elements.shape)
        _over(layer.emit, job, self._blocks, x)
        _put(as_integers(x.clamp_(limits.min, limits.max).to(layer_slice.keys.dtype)), layer_slice)

    def _observe_all(self, job: Job) -> None:
        self._observe(job, self._blocks)
        # The regression needs the residuals, and the levels need the regression, so observe a second time.
        if self._regression:
            self._regress(job, self._blocks)
            self._observe(job, self._blocks)

    def _regress(self, job: Job, blocks: range) -> None:
        if self._regression:
            _over(layer.regress, job, blocks, *self._regression)

    def _expect(self, job: Job, blocks: range) -> None:
        _over(layer.expect, job, blocks, self.model.history, *self._levels)

    def _observe(self, job: Job, blocks: range) -> None:
        _over(layer.observe, job, blocks, self.model.history, self._residual_gain)

    def _observation(self, job: Job, layer_slice: LayerSlice) -> Observation:
        residual = layer_slice.mean.add_(job.residual) if layer_slice.absorb else job.residual
        return Observation(residual, job.levels[self.model.history :])
