"""The Triton `Coder`. One launch codes all the chunks of any number of layers."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvdelta.arrays.tensors import as_array, as_tensor
from kvdelta.kernels import runs, tables
from kvdelta.kernels.interface import BLOCK, Intact, LayerModel, LayerSlice, Observation, Stream
from kvdelta.kernels.triton import tuning
from kvdelta.kernels.triton.launch import aligned, dense, launch, tiles, with_dense_rows
from kvdelta.kernels.triton.programs import layer as programs
from kvdelta.kernels.triton.programs.job import ABSORB, DROP, KEEP, Job, Run
from kvdelta.kernels.triton.uploads import fetch_ends, send
from kvdelta.kernels.triton.whole_parts import element_fields, rows_of

# A launch takes the first of these settings with enough lanes. They are few, so that all are compiled at start-up.
TEAMS = (
    {"LANES": 32, "TILE": runs.RUN_TOKENS, "num_warps": 1},
    {"LANES": 128, "TILE": 32, "num_warps": 4},
    {"LANES": 1024, "TILE": 16, "num_warps": 8},
)


@functools.cache
def _distributions(device: torch.device, tail: int) -> tuple[Tensor, Tensor]:
    cumulative = tables.cumulative(tail)
    symbols = np.stack([np.arange(len(slots), dtype=np.uint8).repeat(slots) for slots in np.diff(cumulative)])
    return as_tensor(cumulative).to(device), as_tensor(symbols).to(device)


def _launch_options(lanes: int) -> dict[str, int]:
    return next(team for team in TEAMS if team["LANES"] >= lanes)


class _Layer(NamedTuple):
    """The table row and the output tensors of one layer in a launch."""

    row: tuple[Any, ...]
    seen: Observation
    spreads: Tensor  # [chunks, width]
    mean_stride: int  # From chunk to chunk.

    def run(self, index: int, chunk: int, first: int, last: int) -> Run:
        return Run(index, first, last - first, chunk * self.mean_stride, self.spreads[chunk], 0, 0, 0, 0)


class TritonCoder:
    def __init__(self, model: LayerModel) -> None:
        self.model, self.device = model, torch.device(model.channels.device)
        weights, weight_scales = map(aligned, model.regression) if model.regression else (0, 0)
        cumulative, symbols = _distributions(self.device, model.tail)
        own = ("channels", "rotation", "level_weights", "level_bias", "residual_gain")
        self._job = Job._make([0] * len(Job._fields))._replace(
            blocks=model.blocks,
            remembered=model.history,
            regressed=int(bool(model.regression)),
            weights=weights,
            weight_scales=weight_scales,
            cumulative=cumulative,
            symbols=symbols,
            **{name: dense(getattr(model, name)) for name in own},
        )

    def encode(self, layer_slice: LayerSlice, lanes: int, cut: bool = False) -> tuple[list[bytes], Observation]:
        return encode(self.device, [(self, layer_slice, lanes, cut)])[0]

    def decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[Intact, Observation]:
        return decode(self.device, [(self, layer_slice, streams)])[0]

    def emit(self, layer_slice: LayerSlice) -> None:
        emit(self.device, [(self, layer_slice)])

    def reading(self, given: LayerSlice) -> Job:
        """Return the layer's table row with the fields that locate its rows and its prediction."""
        mean = dense(given.mean) if given.mean_by_chunk else with_dense_rows(given.mean)
        return self._job._replace(
            tokens=given.bounds[-1],
            unit=dense(given.unit),
            mean=mean,
            mean_stride=0 if given.mean_by_chunk else mean.stride(0),
            cos=dense(given.cos),
            sin=dense(given.sin),
            rope_stride=given.cos.shape[1],
            element=element_fields(given.keys.dtype),
            key_rows=rows_of(given.keys),
            value_rows=rows_of(given.values),
        )

    def coding(self, given: LayerSlice, blocks_of_cells: int) -> _Layer:
        """Return the layer's complete table row, with newly allocated scratch memory and outputs."""
        tokens, blocks, job = given.bounds[-1], self.model.blocks, self.reading(given)

        def room(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self.device)

        keeps = ABSORB if given.absorb else KEEP if given.keeps_residual else DROP
        residual = as_tensor(given.mean) if given.absorb else room(tokens * given.keeps_residual, blocks * BLOCK)
        history = with_dense_rows(given.history) if given.history.device == given.keys.device else dense(given.history)
        job = job._replace(
            history=history,
            history_stride=history.stride(0),
            keeps=keeps.value,
            residual=residual,
            levels=room(blocks, tokens, dtype=torch.int32),
            whole=room(tokens * job.regressed, blocks * BLOCK, dtype=torch.int8),
            scales=room(blocks * job.regressed, tokens),
            shift=room(tokens, BLOCK),
            cells=room(tokens, blocks_of_cells * BLOCK, dtype=torch.int32),
        )
        spreads = with_dense_rows(given.spread).expand(len(given.bounds) - 1, -1)
        seen = Observation(as_array(residual), as_array(job.levels))
        return _Layer(_flat(job), seen, spreads, blocks * BLOCK * given.mean_by_chunk)


def _flat(job: Job) -> tuple[Any, ...]:
    return (*job[:-3], *job.element, *job.key_rows, *job.value_rows)


def decode(
    device: torch.device, calls: Sequence[tuple[TritonCoder, LayerSlice, Sequence[Stream | None]]]
) -> list[tuple[Intact, Observation]]:
    layers, table = [coder.coding(layer_slice, 1) for coder, layer_slice, _ in calls], []
    for index, (layer, (_, layer_slice, streams)) in enumerate(zip(layers, calls, strict=True)):
        for chunk, (stream, tokens) in enumerate(zip(streams, itertools.pairwise(layer_slice.bounds), strict=True)):
            run = layer.run(index, chunk, *tokens)
            if stream:
                run = run._replace(lanes=stream.lanes, stream=stream.data, size=len(stream.data), cut=int(stream.cut))
            table.append(run)
    grid = len(table), max(tiles(run.length, runs.RUN_TOKENS) if run.cut else 1 for run in table)
    *sent, intact = send(device, [layer.row for layer in layers], table, [[1]])
    launch(
        programs.decode, device, grid, *sent, intact, **_launch_options(max(run.lanes or 2 * BLOCK for run in table))
    )
    return [(as_array(intact[0]), layer.seen) for layer in layers]


def encode(
    device: torch.device, calls: Sequence[tuple[TritonCoder, LayerSlice, int, bool]]
) -> list[tuple[list[bytes], Observation]]:
    layers = [coder.coding(layer_slice, coder.model.blocks) for coder, layer_slice, _, _ in calls]
    starts = [runs.starts_of(given.bounds, [cut] * (len(given.bounds) - 1)) for _, given, _, cut in calls]
    table = []
    for index, (layer, own, (coder, given, lanes, _)) in enumerate(zip(layers, starts, calls, strict=True)):
        # An element takes a 16-bit word for each of its two or three symbols at most, or else one and its own bytes.
        room = (6 if given.element.tail else 4) * BLOCK * coder.model.blocks
        for chunk, firsts in enumerate(own):
            for first in firsts:
                run = layer.run(index, chunk, first, min(first + firsts.step, firsts.stop))
                table.append(run._replace(lanes=lanes, size=4 + 4 * lanes + room * run.length))
    written, results = _write(device, layers, table), []
    for layer, own, (*_, cut) in zip(layers, starts, calls, strict=True):
        streams = list(itertools.islice(written, sum(map(len, own))))
        results.append((runs.join(streams, own) if cut else streams, layer.seen))
    return results


def _write(device: torch.device, layers: Sequence[_Layer], table: Sequence[Run]) -> Iterator[bytes]:
    """Launch the encoder and return each run's stream."""
    sizes = [run.size for run in table]
    buffers = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
    table = [run._replace(stream=room) for run, room in zip(table, buffers, strict=True)]
    sent = send(device, [layer.row for layer in layers], table, [[0] * len(table)])
    launch(programs.encode, device, (len(table),), *sent, **_launch_options(max(run.lanes for run in table)))
    return fetch_ends(buffers, sent[2])


def emit(device: torch.device, calls: Sequence[tuple[TritonCoder, LayerSlice]]) -> list[None]:
    _rotate(programs.emit, device, calls)
    return [None] * len(calls)


def derotate(device: torch.device, calls: Sequence[tuple[TritonCoder, LayerSlice]]) -> None:
    """Fill each slice's `mean` with its elements, with RoPE undone. That is their residual from a mean of zero."""
    _rotate(programs.derotate, device, calls)


def _rotate(program: Any, device: torch.device, calls: Sequence[tuple[TritonCoder, LayerSlice]]) -> None:
    tile, tokens = tuning.tile(device, "rotation"), max(layer_slice.bounds[-1] for _, layer_slice in calls)
    grid = tiles(tokens, tile["TILE"]), max(coder.model.blocks for coder, _ in calls), len(calls)
    table = [_flat(coder.reading(given)) for coder, given in calls]
    launch(program, device, grid, *send(device, table), **tile)
