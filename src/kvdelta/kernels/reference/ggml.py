"""The reference for coding one chunk of a layer in ggml's types (docs/format.md, "Rows in ggml's types").

A *run* is the fewest stored channels that can be Hadamard-rotated and quantised together. A *stage* is the fewest
coding blocks that hold only whole runs. A stage is predicted at once, and its prediction is carried over to its runs.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels.elements import ElementFormat
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.interface import BLOCK, LayerModel
from kvdelta.kernels.reference import ggml_blocks
from kvdelta.kernels.reference.elements import Grid, float_bits, lay_grid, two_to, value
from kvdelta.kernels.reference.ggml_blocks import FLOATS, HALF, RANGES, Blocks
from kvdelta.kernels.reference.layer_model import ChunkModel
from kvdelta.kernels.reference.rows import clean, pieces
from kvdelta.kernels.tables import CELLS

# Writes or reads one rANS step. It takes the grid, the elements, the active lanes and the elements' format, and returns
# the true elements.
Transfer = Callable[[Grid, Array, Array, ElementFormat], Array]

_INTEGER_ZERO = 0x6600  # Between 1024 and 2048, fp16 counts in ones. So the integer n is coded as the fp16 1536 + n.


class _Run(NamedTuple):
    kind: Ggml
    channels: slice  # Among the layer's stored channels.
    data: Array  # uint8 [tokens, bytes], a view of the cache.


def _runs(kinds: tuple[Ggml, Ggml], parts: tuple[Array, Array]) -> Iterator[_Run]:
    first = 0
    for kind, part in zip(kinds, parts, strict=True):
        size = max(kind.turn, BLOCK)
        for head in part:
            for data in pieces(head, size // BLOCK * kind.block_bytes, 1):
                yield _Run(kind, slice(first, first + size), data)
                first += size


def _stored_order(channels: Array, kind: Ggml, keys: Array) -> Array:
    """Map the model's channels to where ggml stores them, which differs only for interleaved keys."""
    if not kind.interleaved:
        return channels
    dim = kind.channels(keys.shape[2])
    within = channels % dim
    moved = channels - within + within % (dim // 2) * 2 + within // (dim // 2)
    return np.where((channels >= 0) & (channels < len(keys) * dim), moved, channels)


def code_chunk(
    model: LayerModel,
    chunk: ChunkModel,
    kinds: tuple[Ggml, Ggml],
    parts: tuple[Array, Array],
    transfer: Transfer | None,
) -> None:
    """Code one chunk's keys and values, `parts`. The elements that `transfer` returns are written to them."""
    runs, order = list(_runs(kinds, parts)), pieces(_stored_order(model.channels, kinds[0], parts[0]), BLOCK)
    tokens, count = parts[0].shape[1], runs[-1].channels.stop
    # Padding, whose channel is -1, goes to one more column.
    (x, variance), predicted = np.zeros((2, tokens, count + 1), np.float32), np.zeros(count + 1, bool)
    stage = {}
    for block, channels in enumerate(order):
        stage[block] = expected = chunk.expect(block)
        x[:, channels], variance[:, channels], predicted[channels] = clean(expected.mean), clean(expected.variance), 1
        chunk.assume(block, expected)
        touched = [run for run in runs if predicted[run.channels].any()]
        if all(predicted[run.channels].all() for run in touched):
            for first in range(0, tokens, BLOCK):
                for run in touched:
                    at = slice(first, first + BLOCK), run.channels
                    x[at] = _code_run(run.kind, run.data[at[0]], x[at], variance[at], transfer)
            for each, expected in stage.items():
                chunk.learn(each, np.where(order[each] >= 0, clean(x.take(order[each], 1)), 0.0), expected)
            stage, predicted = {}, np.zeros_like(predicted)


def _code_run(kind: Ggml, data: Array, mean: Array, variance: Array, transfer: Transfer | None) -> Array:
    """Code one run of channels for up to 32 tokens, and return their true values."""
    blocks = Blocks(*(each.astype(np.int64) for each in ggml_blocks.read(kind, data)))
    if transfer:
        means, variances = ggml_blocks.hadamard_rotated(mean, kind.turn), _averaged(variance, kind.turn)
        for index, moments in enumerate(zip(pieces(means, BLOCK, 1), pieces(variances, BLOCK, 1), strict=True)):
            scales, elements = blocks.scales[:, index], blocks.elements[:, index]
            if kind.quantised:
                scales[:] = _code_scales(kind, scales, *moments, transfer)
                elements[:] = _code_integers(kind, value(HALF, scales), elements, *moments, transfer)
            else:
                elements[:] = _by_token(lay_grid(FLOATS[kind.type], *moments), elements, FLOATS[kind.type], transfer)
        if not np.array_equal(coded := ggml_blocks.write(kind, blocks), data):
            data[...] = coded
    return ggml_blocks.hadamard_rotated(ggml_blocks.values_of(kind, blocks), kind.turn)


def _averaged(variance: Array, turn: int) -> Array:
    """Give every channel of a rotated run the mean of the run's variances. Adding halves fixes the sum's order."""
    total = variance
    while turn > 1 and total.shape[1] > 1:
        total = np.add(*np.split(total, 2, 1))
    return np.broadcast_to(total * (1 / turn), variance.shape)


def _integer_grid(mean: Array, variance: Array) -> Grid:
    level = (float_bits(variance.clip(2.0**-4, 2.0**14)) >> 22) - 254
    exponent = (level >> 2) - 2
    return Grid(exponent, np.rint((mean + 1536.5) * two_to(-exponent)).astype(np.int64) - CELLS // 2, level & 3)


def _by_token(grid: Grid, elements: Array, element: ElementFormat, transfer: Transfer) -> Array:
    active = np.ones(BLOCK, bool)
    return np.stack([transfer(Grid(*own), row, active, element) for *own, row in zip(*grid, elements, strict=True)])


def _code_scales(kind: Ggml, bits: Array, mean: Array, variance: Array, transfer: Transfer) -> Array:
    """Code one block's scale for each token, with a lane for each. A scale is the largest value over 127 or -8."""
    unit, active = np.float32(1.0) / -RANGES[kind.type][0], np.ones(len(bits), bool)
    widest = np.maximum(variance.max(1), 2.0**-60)
    size = np.sqrt(np.maximum((mean * mean + variance * 5.5).max(1), 0)) * unit
    grid = lay_grid(HALF, size, widest * (unit * unit * 0.625))
    if kind.type == "q8_0":
        return transfer(grid, bits, active, HALF)
    lead = (mean.max(1) - (-mean).max(1)) / np.sqrt(widest)
    sign_grid = _integer_grid((lead * 0.1875).clip(-0.625, 0.625) + 0.5, np.zeros_like(lead))
    signs = transfer(sign_grid, (bits >> 15) + _INTEGER_ZERO, active, HALF) & 1
    return transfer(grid, bits & 0x7FFF, active, HALF) & 0x7FFF | signs << 15


def _code_integers(
    kind: Ggml, scales: Array, integers: Array, mean: Array, variance: Array, transfer: Transfer
) -> Array:
    (lowest, highest), inverse = RANGES[kind.type], ggml_blocks.inverse_scale(scales)[:, None]
    grid = _integer_grid((mean * inverse).clip(lowest, highest), variance * inverse * inverse)
    return (_by_token(grid, integers + _INTEGER_ZERO, HALF, transfer) - _INTEGER_ZERO).clip(-highest - 1, highest)
