"""The reference `Coder`, which entropy-codes one layer (docs/format.md, "Coding a layer").

For each block of channels it refines the mean and the variance, writes or reads the elements, and takes the residuals
and levels that inform later blocks. Both directions run the same loop, and differ only in their `Transfer`.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvdelta.kernels import tables
from kvdelta.kernels.interface import BLOCK, Batch, LayerModel, Observation, Stream
from kvdelta.kernels.reference import products, rows
from kvdelta.kernels.reference.rows import clean, divide
from kvdelta.kernels.reference.words import Grid, WordReader, WordWriter, float_bits, lay_grid, value
from kvdelta.kernels.words import FORMAT_OF, as_integers

# Writes or reads one rANS step. It takes the grid, the elements and the active lanes, and returns the true elements.
Transfer = Callable[[Grid, Tensor, Tensor], Tensor]


class LayerCoder:
    def __init__(self, model: LayerModel) -> None:
        self.model = model
        self._cumulative = tables.cumulative(model.tail)

    def encode(self, batch: Batch, lanes: int) -> tuple[list[bytes], Observation]:
        writers = [WordWriter(FORMAT_OF[batch.keys.dtype], self._cumulative, lanes) for _ in batch.spread]
        _, seen = self._run(batch, [(lanes, _writing(writer)) for writer in writers])
        return [writer.finish() for writer in writers], seen

    def decode(self, batch: Batch, streams: Sequence[Stream | None]) -> tuple[bool, Observation]:
        readers = [s and WordReader(FORMAT_OF[batch.keys.dtype], self._cumulative, *s) for s in streams]
        transfers = [(s.lanes, _reading(r)) if s and r else None for s, r in zip(streams, readers, strict=True)]
        words, seen = self._run(batch, transfers)
        if any(readers):
            _put(words, batch)
        return all(reader.finished for reader in readers if reader), seen

    def emit(self, batch: Batch) -> None:
        dtype, channels, blocks = batch.keys.dtype, self.model.channels, list(batch.mean.split(BLOCK, 1))
        for block, column in enumerate(self.model.rotation.tolist()):
            if column >= 0:
                turn = (part[:, column : column + BLOCK // 2] for part in (batch.cos, batch.sin))
                blocks[block] = rows.rotate(blocks[block], *turn)
        x = torch.cat(blocks, 1)
        x = clean(x * divide(1.0, batch.unit) if dtype.itemsize == 1 else x)
        words = as_integers(x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype))
        _put(words[:, channels.argsort()[int((channels < 0).sum()) :]], batch)

    def _run(self, batch: Batch, transfers: Sequence[tuple[int, Transfer] | None]) -> tuple[Tensor, Observation]:
        words = torch.cat([as_integers(part).transpose(0, 1).flatten(1) for part in (batch.keys, batch.values)], 1)
        words = words.long() & ((1 << 8 * batch.keys.dtype.itemsize) - 1)
        chunks = [
            self._chunk(batch, slice(*bounds), spread, words[slice(*bounds)], transfer)
            for bounds, spread, transfer in zip(itertools.pairwise(batch.bounds), batch.spread, transfers, strict=True)
        ]
        residual = torch.cat([c.residual for c in chunks])
        return words, Observation(
            batch.mean.add_(residual) if batch.absorb else residual, torch.cat([c.levels for c in chunks], 1)
        )

    def _chunk(
        self, batch: Batch, tokens: slice, spreads: Tensor, all_words: Tensor, transfer: tuple[int, Transfer] | None
    ) -> Observation:
        model, word = self.model, FORMAT_OF[batch.keys.dtype]
        levels = batch.history[:, tokens].long()
        residuals: list[Tensor] = []
        quantized: list[tuple[Tensor, Tensor]] = []
        for block, column in enumerate(model.rotation.tolist()):
            at = slice(block * BLOCK, (block + 1) * BLOCK)
            channels, mean, spread = model.channels[at], batch.mean[tokens, at], spreads[at]
            active = channels >= 0
            unit = batch.unit[at] if word.size == 1 else torch.ones(BLOCK, dtype=torch.float32)
            cos, sin = (part[tokens, column : column + BLOCK // 2] for part in (batch.cos, batch.sin))
            shift = self._regress(quantized, len(mean))
            words = all_words[:, channels.clamp(min=0)] * active

            if transfer:
                expected, variance = mean + shift, spread.expand_as(mean)
                if column >= 0:
                    expected = rows.rotate(expected, cos, sin)
                    variance = spread * (cos * cos).repeat(1, 2) + spread.roll(BLOCK // 2) * (sin * sin).repeat(1, 2)
                inverse = divide(1.0, unit)
                variance = variance * self._expect_variance(block, levels)[:, None] * inverse * inverse
                words = _in_steps(lay_grid(word, expected * inverse, variance), words, active, *transfer)
                all_words[:, channels[active]] = words[:, active]

            x = value(word, words) * unit
            residual = clean((rows.rotate(x, cos, -sin) if column >= 0 else x) - mean).where(active, 0.0)
            surprise = (clean(residual - shift).abs() * divide(256.0, rows.sqrt(spread))).clamp(max=2.0**22)
            average = divide(((surprise.round().long() * active).sum(1) + 1).float(), max(int(active.sum()), 1))
            level = (float_bits(average) >> 15) - (135 << 8)  # A float's bits are a piecewise linear logarithm.
            levels = torch.cat([levels, level[None]])
            residuals.append(residual)
            if model.regression:
                quantized.append(products.quantize(clean(residual * model.residual_gain[at])))
        return Observation(torch.cat(residuals, 1), levels[model.history :].int())

    def _regress(self, earlier: Sequence[tuple[Tensor, Tensor]], tokens: int) -> Tensor:
        """The correction to the next block's mean, by int8 regression on the earlier blocks' residuals."""
        shift = torch.zeros(tokens, BLOCK, dtype=torch.float32)
        if self.model.regression:
            weights, scales = self.model.regression
            for pair, (whole, scale) in enumerate(earlier, len(earlier) * (len(earlier) - 1) // 2):
                at = slice(pair * BLOCK, (pair + 1) * BLOCK)
                shift = shift + rows.exact_product(whole, weights[at].T) * scale * scales[at]
        return shift

    def _expect_variance(self, block: int, levels: Tensor) -> Tensor:
        """Each token's variance, relative to the calibrated one, from the levels that it has shown so far."""
        total = (self.model.level_weights[block, : len(levels), None] * levels).sum(0).int()  # Wraps at 32 bits.
        level = ((total >> 12) + self.model.level_bias[block]).clamp(-4096, 4096)
        return ((level + (127 << 7)) << 16).view(torch.float32)


def _put(words: Tensor, batch: Batch) -> None:
    """Copy `words`, which is [tokens, key channels and then value channels], into the batch's keys and values."""
    parts = words.split([part.shape[0] * part.shape[2] for part in (batch.keys, batch.values)], 1)
    for target, part in zip((batch.keys, batch.values), parts, strict=True):
        as_integers(target).copy_(part.unflatten(1, (len(target), -1)).transpose(0, 1))


def _writing(writer: WordWriter) -> Transfer:
    def transfer(grid: Grid, words: Tensor, active: Tensor) -> Tensor:
        writer.write(grid, words, active)
        return words

    return transfer


def _reading(reader: WordReader) -> Transfer:
    return lambda grid, _, active: reader.read(grid, active)


def _in_steps(grid: Grid, words: Tensor, active: Tensor, lanes: int, transfer: Transfer) -> Tensor:
    """Pass a block through the lanes: token after token, a channel to a lane."""
    steps = zip(*(part.flatten().split(lanes) for part in (*grid, words, active.expand_as(words))), strict=True)
    return torch.cat([transfer(Grid(*step[:3]), *step[3:]) for step in steps]).view_as(words)
