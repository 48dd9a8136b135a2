"""The reference `Coder`, which entropy-codes one layer (docs/format.md, "Coding a layer").

For each block of channels it refines the mean and the variance, writes or reads the elements, and takes the residuals
and levels that inform later blocks. Both directions run the same loop, and differ only in their `Transfer`.
"""

from collections.abc import Sequence

import numpy as np

from kvdelta.arrays import Array, ignoring_float_errors
from kvdelta.kernels import tables
from kvdelta.kernels.elements import FORMAT_OF, ElementFormat, as_integers
from kvdelta.kernels.interface import BLOCK, LayerModel, LayerSlice, Observation, Stream
from kvdelta.kernels.reference import ggml, ggml_blocks, rows
from kvdelta.kernels.reference.elements import ElementReader, ElementWriter, Grid, lay_grid, nearest, value
from kvdelta.kernels.reference.ggml import Transfer
from kvdelta.kernels.reference.layer_model import ChunkModel
from kvdelta.kernels.reference.rows import clean, pieces
from kvdelta.kernels.runs import RunsAsChunks


class LayerCoder(RunsAsChunks):
    def __init__(self, model: LayerModel) -> None:
        self.model = model
        self._cumulative = tables.cumulative(model.tail)

    def _encode(self, layer_slice: LayerSlice, lanes: int) -> tuple[list[bytes], Observation]:
        lanes = BLOCK if layer_slice.ggml else lanes
        writers = [ElementWriter(layer_slice.element.size, self._cumulative, lanes) for _ in layer_slice.spread]
        seen = self._run(layer_slice, [(lanes, writer.write) for writer in writers], False)
        return [writer.finish() for writer in writers], seen

    def _decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[bool, Observation]:
        streams = [s and s._replace(lanes=BLOCK) for s in streams] if layer_slice.ggml else streams
        readers = [s and ElementReader(layer_slice.element.size, self._cumulative, s.lanes, s.data) for s in streams]
        transfers = [(s.lanes, _reading(r)) if s and r else None for s, r in zip(streams, readers, strict=True)]
        seen = self._run(layer_slice, transfers, any(readers))
        return all(reader.finished for reader in readers if reader), seen

    @ignoring_float_errors()
    def emit(self, layer_slice: LayerSlice) -> None:
        element, channels, blocks = layer_slice.element, self.model.channels, pieces(layer_slice.mean, BLOCK, 1)
        for block, column in enumerate(self.model.rotation.tolist()):
            if column >= 0:
                rope = (part[:, column : column + BLOCK // 2] for part in (layer_slice.cos, layer_slice.sin))
                blocks[block] = rows.rotate(blocks[block], *rope)
        x, in_order = np.concatenate(blocks, 1), channels.argsort()[int((channels < 0).sum()) :]
        if layer_slice.ggml:
            parts = _by_head(clean(x.take(in_order, 1)), layer_slice)
            for kind, target, part in zip(layer_slice.ggml, layer_slice.pair, parts, strict=True):
                target[...] = ggml_blocks.from_floats(kind, part)
            return
        x = clean(x * (1.0 / layer_slice.unit) if element.size == 1 else x)
        _put(as_integers(nearest(element, x)).take(in_order, 1), layer_slice)

    @ignoring_float_errors()
    def _run(
        self, layer_slice: LayerSlice, transfers: Sequence[tuple[int, Transfer] | None], writes: bool
    ) -> Observation:
        layer_slice = layer_slice.with_token_means()
        chunks = [ChunkModel(self.model, layer_slice, index) for index in range(len(transfers))]
        if layer_slice.ggml:
            for chunk, transfer in zip(chunks, transfers, strict=True):
                parts = layer_slice.keys[:, chunk.tokens], layer_slice.values[:, chunk.tokens]
                ggml.code_chunk(self.model, chunk, layer_slice.ggml, parts, transfer[1] if transfer else None)
        else:
            elements = np.concatenate([head for part in layer_slice.pair for head in as_integers(part)], 1)
            elements = elements.astype(np.int64) & ((1 << 8 * layer_slice.keys.dtype.itemsize) - 1)
            for chunk, transfer in zip(chunks, transfers, strict=True):
                self._code_chunk(layer_slice, chunk, elements[chunk.tokens], transfer)
            if writes:
                _put(elements, layer_slice)
        residuals, levels = zip(*(chunk.observation for chunk in chunks), strict=True)
        residual = np.concatenate(residuals)
        if layer_slice.absorb:
            residual = np.add(layer_slice.mean, residual, out=layer_slice.mean)
        return Observation(residual, np.concatenate(levels, 1))

    def _code_chunk(
        self, layer_slice: LayerSlice, chunk: ChunkModel, all_elements: Array, transfer: tuple[int, Transfer] | None
    ) -> None:
        element = FORMAT_OF[layer_slice.keys.dtype]
        for block, own_unit in enumerate(pieces(layer_slice.unit, BLOCK)):
            channels, expected = chunk.channels(block), chunk.expect(block)
            active, unit = channels >= 0, own_unit if element.size == 1 else np.ones(BLOCK, np.float32)
            elements = all_elements.take(np.maximum(channels, 0), 1) * active
            if transfer:
                inverse = 1.0 / unit
                grid = lay_grid(element, expected.mean * inverse, expected.variance * inverse * inverse)
                elements = _in_steps(grid, elements, active, element, *transfer)
                all_elements[:, channels[active]] = elements[:, active]
            chunk.learn(block, value(element, elements) * unit, expected)


def _by_head(x: Array, layer_slice: LayerSlice) -> list[Array]:
    """Split [tokens, key channels and then value channels] into keys and values of [heads, tokens, head_dim]."""
    parts = np.split(x, [len(layer_slice.keys) * layer_slice.head_dims[0]], 1)
    return [np.stack(pieces(part, dim, 1)) for part, dim in zip(parts, layer_slice.head_dims, strict=True)]


def _put(elements: Array, layer_slice: LayerSlice) -> None:
    for target, part in zip(layer_slice.pair, _by_head(elements, layer_slice), strict=True):
        as_integers(target)[...] = part


def _reading(reader: ElementReader) -> Transfer:
    return lambda grid, _, active, element: reader.read(grid, active, element)


def _in_steps(
    grid: Grid, elements: Array, active: Array, element: ElementFormat, lanes: int, transfer: Transfer
) -> Array:
    """Pass a block through the lanes: token after token, a channel to a lane."""
    steps = zip(*(pieces(part.ravel(), lanes) for part in np.broadcast_arrays(*grid, elements, active)), strict=True)
    coded = [transfer(Grid(*step[:3]), step[3], step[4], element) for step in steps]
    return np.concatenate(coded).reshape(elements.shape)
