"""The reference for coding one chunk of a layer in ggml's types (docs/format.md, "Rows in ggml's types").

A *run* is the fewest stored channels that can be Hadamard-rotated and quantised together. A *stage* is the fewest
coding blocks that hold only whole runs. A stage is predicted at once, and its prediction is carried over to its runs.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.kernels.elements import ElementFormat
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.interface import BLOCK, LayerModel
from kvdelta.kernels.reference import ggml_blocks, rows
from kvdelta.kernels.reference.elements import Grid, float_bits, lay_grid, two_to, value
from kvdelta.kernels.reference.ggml_blocks import FLOATS, HALF, RANGES, Blocks
from kvdelta.kernels.reference.layer_model import ChunkModel
from kvdelta.kernels.reference.rows import clean, divide
from kvdelta.kernels.tables import CELLS

# Writes or reads one rANS step. It takes the grid, the elements, the active lanes and the elements' format, and returns
# the true elements.
Transfer = Callable[[Grid, Tensor, Tensor, ElementFormat], Tensor]

_INTEGER_ZERO = 0x6600  # Between 1024 and 2048, fp16 counts in ones. So the integer n is coded as the fp16 1536 + n.


class _Run(NamedTuple):
    kind: Ggml
    channels: slice  # Among the layer's stored channels.
    data: Tensor  # uint8 [tokens, bytes], a view of the cache.


def _runs(kinds: tuple[Ggml, Ggml], parts: tuple[Tensor, Tensor]) -> Iterator[_Run]:
    first = 0
    for kind, part in zip(kinds, parts, strict=True):
        size = max(kind.turn, BLOCK)
        for head in part:
            for data in head.split(size // BLOCK * kind.block_bytes, 1):
                yield _Run(kind, slice(first, first + size), data)
                first += size


def _stored_order(channels: Tensor, kind: Ggml, keys: Tensor) -> Tensor:
    """Map the model's channels to where ggml stores them, which differs only for interleaved keys."""
    if not kind.interleaved:
        return channels.long()
    dim = kind.channels(keys.shape[2])
    within = channels % dim
    moved = channels - within + within % (dim // 2) * 2 + within // (dim // 2)
    return moved.where((channels >= 0) & (channels < len(keys) * dim), channels).long()


def code_chunk(
    model: LayerModel,
    chunk: ChunkModel,
    kinds: tuple[Ggml, Ggml],
    parts: tuple[Tensor, Tensor],
    transfer: Transfer | None,
) -> None:
    """Code one chunk's keys and values, `parts`. The elements that `transfer` returns are written to them."""
    runs, order = list(_runs(kinds, parts)), _stored_order(model.channels, kinds[0], parts[0]).split(BLOCK)
    tokens, count = parts[0].shape[1], runs[-1].channels.stop
    # Padding, whose channel is -1, goes to one more column.
    x, variance, predicted = torch.zeros(tokens, count + 1), torch.zeros(tokens, count + 1), torch.zeros(count + 1)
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
                chunk.learn(each, clean(x[:, order[each]]).where(order[each] >= 0, 0.0), expected)
            stage, predicted = {}, torch.zeros_like(predicted)


def _code_run(kind: Ggml, data: Tensor, mean: Tensor, variance: Tensor, transfer: Transfer | None) -> Tensor:
    """Code one run of channels for up to 32 tokens, and return their true values."""
    blocks = Blocks(*(each.long() for each in ggml_blocks.read(kind, data)))
    if transfer:
        means, variances = ggml_blocks.hadamard_rotated(mean, kind.turn), _averaged(variance, kind.turn)
        for index, moments in enumerate(zip(means.split(BLOCK, 1), variances.split(BLOCK, 1), strict=True)):
            scales, elements = blocks.scales[:, index], blocks.elements[:, index]
            if kind.quantised:
                scales[:] = _code_scales(kind, scales, *moments, transfer)
                elements[:] = _code_integers(kind, value(HALF, scales), elements, *moments, transfer)
            else:
                elements[:] = _by_token(lay_grid(FLOATS[kind.type], *moments), elements, FLOATS[kind.type], transfer)
        if not torch.equal(coded := ggml_blocks.write(kind, blocks), data):
            data.copy_(coded)
    return ggml_blocks.hadamard_rotated(ggml_blocks.values_of(kind, blocks), kind.turn)


def _averaged(variance: Tensor, turn: int) -> Tensor:
    """Give every channel of a rotated run the mean of the run's variances. Adding halves fixes the sum's order."""
    total = variance
    while turn > 1 and total.shape[1] > 1:
        total = torch.add(*total.chunk(2, 1))
    return (total * (1 / turn)).expand_as(variance)


def _integer_grid(mean: Tensor, variance: Tensor) -> Grid:
    level = (float_bits(variance.clamp(2.0**-4, 2.0**14)) >> 22) - 254
    exponent = (level >> 2) - 2
    return Grid(exponent, ((mean + 1536.5) * two_to(-exponent)).round().long() - CELLS // 2, level & 3)


def _by_token(grid: Grid, elements: Tensor, element: ElementFormat, transfer: Transfer) -> Tensor:
    active = torch.ones(BLOCK, dtype=torch.bool)
    return torch.stack([transfer(Grid(*own), row, active, element) for *own, row in zip(*grid, elements, strict=True)])


def _code_scales(kind: Ggml, bits: Tensor, mean: Tensor, variance: Tensor, transfer: Transfer) -> Tensor:
    """Code one block's scale for each token, with a lane for each. A scale is the largest value over 127 or -8."""
    unit, active = divide(1.0, -RANGES[kind.type][0]), torch.ones(len(bits), dtype=torch.bool)
    widest = variance.amax(1).clamp(min=2.0**-60)
    size = rows.sqrt((mean * mean + variance * 5.5).amax(1).clamp(min=0)) * unit
    grid = lay_grid(HALF, size, widest * (unit * unit * 0.625))
    if kind.type == "q8_0":
        return transfer(grid, bits, active, HALF)
    lead = divide(mean.amax(1) - (-mean).amax(1), rows.sqrt(widest))
    sign_grid = _integer_grid((lead * 0.1875).clamp(-0.625, 0.625) + 0.5, torch.zeros_like(lead))
    signs = transfer(sign_grid, (bits >> 15) + _INTEGER_ZERO, active, HALF) & 1
    return transfer(grid, bits & 0x7FFF, active, HALF) & 0x7FFF | signs << 15


def _code_integers(
    kind: Ggml, scales: Tensor, integers: Tensor, mean: Tensor, variance: Tensor, transfer: Transfer
) -> Tensor:
    (lowest, highest), inverse = RANGES[kind.type], ggml_blocks.inverse_scale(scales)[:, None]
    grid = _integer_grid((mean * inverse).clamp(lowest, highest), variance * inverse * inverse)
    return (_by_token(grid, integers + _INTEGER_ZERO, HALF, transfer) - _INTEGER_ZERO).clamp(-highest - 1, highest)
