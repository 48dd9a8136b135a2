"""What a `LayerModel` expects of each block of one chunk, and what it learns from the block's true values."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.kernels.interface import BLOCK, LayerModel, LayerSlice, Observation
from kvdelta.kernels.reference import products, rows
from kvdelta.kernels.reference.elements import float_bits
from kvdelta.kernels.reference.rows import clean, divide


class Expected(NamedTuple):
    mean: Tensor  # [tokens, BLOCK], rotated.
    variance: Tensor
    shift: Tensor  # What the regression added to the mean, before rotation.
    level: Tensor  # [tokens]


class ChunkModel:
    """Predicts one chunk's blocks in order: call `expect` and then `learn` for each. The mean is per token."""

    def __init__(self, model: LayerModel, layer_slice: LayerSlice, chunk: int) -> None:
        self.tokens = tokens = slice(*layer_slice.bounds[chunk : chunk + 2])
        self._model, self._spread = model, layer_slice.spread[chunk].split(BLOCK)
        self._mean = layer_slice.mean[tokens].split(BLOCK, 1)
        self._rope = layer_slice.cos[tokens], layer_slice.sin[tokens]
        self._history = list(layer_slice.history[:, tokens].long())
        self._levels: dict[int, Tensor] = {}
        self._residuals: dict[int, Tensor] = {}
        self._quantized: dict[int, tuple[Tensor, Tensor]] = {}

    def channels(self, block: int) -> Tensor:
        return self._model.channels[block * BLOCK : (block + 1) * BLOCK]

    def expect(self, block: int) -> Expected:
        """Return the block's mean and variance, given the blocks before it."""
        shift, level, spread = self._regress(block), self._expect_level(block), self._spread[block]
        mean, variance = self._mean[block] + shift, spread.expand_as(shift)
        if rope := self._rotation(block):
            cos, sin = rope
            mean = rows.rotate(mean, cos, sin)
            variance = spread * (cos * cos).repeat(1, 2) + spread.roll(BLOCK // 2) * (sin * sin).repeat(1, 2)
        return Expected(mean, variance * ((level + (127 << 7)) << 16).view(torch.float32)[:, None], shift, level)

    def assume(self, block: int, expected: Expected) -> None:
        """Let later blocks use this block's expected values, until `learn` is given its true ones."""
        self._keep(block, expected.shift.where(self.channels(block) >= 0, 0.0), expected.level.long())

    def learn(self, block: int, x: Tensor, expected: Expected) -> None:
        """Record the residual and the level of a block whose true values are `x`."""
        active, rope = self.channels(block) >= 0, self._rotation(block)
        residual = clean((rows.rotate(x, rope[0], -rope[1]) if rope else x) - self._mean[block]).where(active, 0.0)
        gain = divide(256.0, rows.sqrt(self._spread[block]))
        surprise = (clean(residual - expected.shift).abs() * gain).clamp(max=2.0**22)
        average = divide(((surprise.round().long() * active).sum(1) + 1).float(), max(int(active.sum()), 1))
        # A float's bits are a piecewise linear logarithm.
        self._keep(block, residual, (float_bits(average) >> 15) - (135 << 8))

    @property
    def observation(self) -> Observation:
        return Observation(torch.cat([*self._residuals.values()], 1), torch.stack([*self._levels.values()]).int())

    def _keep(self, block: int, residual: Tensor, level: Tensor) -> None:
        self._residuals[block], self._levels[block] = residual, level
        if self._model.regression:
            gain = self._model.residual_gain[block * BLOCK : (block + 1) * BLOCK]
            self._quantized[block] = products.quantize(clean(residual * gain))

    def _rotation(self, block: int) -> tuple[Tensor, Tensor] | None:
        column = int(self._model.rotation[block])
        cos, sin = (part[:, column : column + BLOCK // 2] for part in self._rope)
        return (cos, sin) if column >= 0 else None

    def _regress(self, block: int) -> Tensor:
        """Return the correction to the block's mean, by int8 regression on the earlier blocks' residuals."""
        shift = torch.zeros_like(self._mean[block])
        if self._model.regression:
            weights, scales = self._model.regression
            for earlier in range(block):
                pair, (whole, scale) = block * (block - 1) // 2 + earlier, self._quantized[earlier]
                at = slice(pair * BLOCK, (pair + 1) * BLOCK)
                shift = shift + rows.exact_product(whole, weights[at].T) * scale * scales[at]
        return shift

    def _expect_level(self, block: int) -> Tensor:
        """Return the logarithm of each token's variance over the calibrated one, from its levels so far."""
        total = torch.zeros(len(self._mean[block]), dtype=torch.int64)
        for weight, levels in zip(
            self._model.level_weights[block], [*self._history, *self._levels.values()], strict=False
        ):
            total += weight * levels
        return ((total.int() >> 12) + self._model.level_bias[block]).clamp(-4096, 4096)  # The sum wraps at 32 bits.
