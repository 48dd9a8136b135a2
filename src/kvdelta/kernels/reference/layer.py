"""The reference `Coder`, which entropy-codes one layer (docs/format.md, "Coding a layer").

For each block of channels it refines the mean and the variance, writes or reads the elements, and takes the residuals
and levels that inform later blocks. Both directions run the same loop, and differ only in their `Transfer`.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvdelta.kernels import tables
from kvdelta.kernels.elements import FORMAT_OF, as_integers
from kvdelta.kernels.interface import BLOCK, LayerModel, LayerSlice, Observation, Stream
from kvdelta.kernels.reference import products, rows
from kvdelta.kernels.reference.elements import ElementReader, ElementWriter, Grid, float_bits, lay_grid, value
from kvdelta.kernels.reference.rows import clean, divide

# Writes or reads one rANS step. It takes the grid, the elements and the active lanes, and returns the true elements.
Transfer = Callable[[Grid, Tensor, Tensor], Tensor]


class LayerCoder:
    def __init__(self, model: LayerModel) -> None:
        self.model = model
        self._cumulative = tables.cumulative(model.tail)

    def encode(self, layer_slice: LayerSlice, lanes: int) -> tuple[list[bytes], Observation]:
        writers = [
            ElementWriter(FORMAT_OF[layer_slice.keys.dtype], self._cumulative, lanes) for _ in layer_slice.spread
        ]
        _, seen = self._run(layer_slice, [(lanes, _writing(writer)) for writer in writers])
        return [writer.finish() for writer in writers], seen

    def decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[bool, Observation]:
        readers = [s and ElementReader(FORMAT_OF[layer_slice.keys.dtype], self._cumulative, *s) for s in streams]
        transfers = [(s.lanes, _reading(r)) if s and r else None for s, r in zip(streams, readers, strict=True)]
        elements, seen = self._run(layer_slice, transfers)
        if any(readers):
            _put(elements, layer_slice)
        return all(reader.finished for reader in readers if reader), seen

    def emit(self, layer_slice: LayerSlice) -> None:
        dtype, channels, blocks = layer_slice.keys.dtype, self.model.channels, list(layer_slice.mean.split(BLOCK, 1))
        for block, column in enumerate(self.model.rotation.tolist()):
            if column >= 0:
                rope = (part[:, column : column + BLOCK // 2] for part in (layer_slice.cos, layer_slice.sin))
                blocks[block] = rows.rotate(blocks[block], *rope)
        x = torch.cat(blocks, 1)
        x = clean(x * divide(1.0, layer_slice.unit) if dtype.itemsize == 1 else x)
        elements = as_integers(x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype))
        _put(elements[:, channels.argsort()[int((channels < 0).sum()) :]], layer_slice)

    def _run(
        self, layer_slice: LayerSlice, transfers: Sequence[tuple[int, Transfer] | None]
    ) -> tuple[Tensor, Observation]:
        layer_slice = layer_slice.with_token_means()
        elements = torch.cat(
            [as_integers(part).transpose(0, 1).flatten(1) for part in (layer_slice.keys, layer_slice.values)], 1
        )
        elements = elements.long() & ((1 << 8 * layer_slice.keys.dtype.itemsize) - 1)
        chunks = [
            self._chunk(layer_slice, slice(*bounds), spread, elements[slice(*bounds)], transfer)
            for bounds, spread, transfer in zip(
                itertools.pairwise(layer_slice.bounds), layer_slice.spread, transfers, strict=True
            )
        ]
        residual = torch.cat([c.residual for c in chunks])
        return elements, Observation(
            layer_slice.mean.add_(residual) if layer_slice.absorb else residual,
            torch.cat([c.levels for c in chunks], 1),
        )

    def _chunk(
        self,
        layer_slice: LayerSlice,
        tokens: slice,
        spreads: Tensor,
        all_elements: Tensor,
        transfer: tuple[int, Transfer] | None,
    ) -> Observation:
        model, element = self.model, FORMAT_OF[layer_slice.keys.dtype]
        levels = layer_slice.history[:, tokens].long()
        residuals: list[Tensor] = []
        quantized: list[tuple[Tensor, Tensor]] = []
        for block, column in enumerate(model.rotation.tolist()):
            at = slice(block * BLOCK, (block + 1) * BLOCK)
            channels, mean, spread = model.channels[at], layer_slice.mean[tokens, at], spreads[at]
            active = channels >= 0
            unit = layer_slice.unit[at] if element.size == 1 else torch.ones(BLOCK, dtype=torch.float32)
            cos, sin = (part[tokens, column : column + BLOCK // 2] for part in (layer_slice.cos, layer_slice.sin))
            shift = self._regress(quantized, len(mean))
            elements = all_elements[:, channels.clamp(min=0)] * active

            if transfer:
                expected, variance = mean + shift, spread.expand_as(mean)
                if column >= 0:
                    expected = rows.rotate(expected, cos, sin)
                    variance = spread * (cos * cos).repeat(1, 2) + spread.roll(BLOCK // 2) * (sin * sin).repeat(1, 2)
                inverse = divide(1.0, unit)
                variance = variance * self._expect_variance(block, levels)[:, None] * inverse * inverse
                elements = _in_steps(lay_grid(element, expected * inverse, variance), elements, active, *transfer)
                all_elements[:, channels[active]] = elements[:, active]

            x = value(element, elements) * unit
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


def _put(elements: Tensor, layer_slice: LayerSlice) -> None:
    """Copy `elements`, which is [tokens, key channels and then value channels], into the slice's keys and values."""
    parts = elements.split([part.shape[0] * part.shape[2] for part in (layer_slice.keys, layer_slice.values)], 1)
    for target, part in zip((layer_slice.keys, layer_slice.values), parts, strict=True):
        as_integers(target).copy_(part.unflatten(1, (len(target), -1)).transpose(0, 1))


def _writing(writer: ElementWriter) -> Transfer:
    def transfer(grid: Grid, elements: Tensor, active: Tensor) -> Tensor:
        writer.write(grid, elements, active)
        return elements

    return transfer


def _reading(reader: ElementReader) -> Transfer:
    return lambda grid, _, active: reader.read(grid, active)


def _in_steps(grid: Grid, elements: Tensor, active: Tensor, lanes: int, transfer: Transfer) -> Tensor:
    """Pass a block through the lanes: token after token, a channel to a lane."""
    steps = zip(*(part.flatten().split(lanes) for part in (*grid, elements, active.expand_as(elements))), strict=True)
    return torch.cat([transfer(Grid(*step[:3]), *step[3:]) for step in steps]).view_as(elements)
