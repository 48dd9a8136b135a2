"""What a `LayerModel` expects of each block of one chunk, and what it learns from the block's true values."""

from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels.interface import BLOCK, LayerModel, LayerSlice, Observation
from kvdelta.kernels.reference import products, rows
from kvdelta.kernels.reference.elements import float_bits
from kvdelta.kernels.reference.rows import clean, pieces


class Expected(NamedTuple):
    mean: Array  # [tokens, BLOCK], rotated.
    variance: Array
    shift: Array  # What the regression added to the mean, before rotation.
    level: Array  # [tokens]


class ChunkModel:
    """Predicts one chunk's blocks in order: call `expect` and then `learn` for each. The mean is per token."""

    def __init__(self, model: LayerModel, layer_slice: LayerSlice, chunk: int) -> None:
        self.tokens = tokens = slice(*layer_slice.bounds[chunk : chunk + 2])
        self._model, self._spread = model, pieces(layer_slice.spread[chunk], BLOCK)
        self._mean = pieces(layer_slice.mean[tokens], BLOCK, 1)
        self._rope = layer_slice.cos[tokens], layer_slice.sin[tokens]
        self._history = list(layer_slice.history[:, tokens].astype(np.int64))
        self._levels: dict[int, Array] = {}
        self._residuals: dict[int, Array] = {}
        self._quantized: dict[int, tuple[Array, Array]] = {}

    def channels(self, block: int) -> Array:
        return self._model.channels[block * BLOCK : (block + 1) * BLOCK]

    def expect(self, block: int) -> Expected:
        """Return the block's mean and variance, given the blocks before it."""
        shift, level, spread = self._regress(block), self._expect_level(block), self._spread[block]
        mean, variance = self._mean[block] + shift, spread
        if rope := self._rotation(block):
            cos, sin = rope
            mean = rows.rotate(mean, cos, sin)
            variance = spread * np.tile(cos * cos, 2) + np.roll(spread, BLOCK // 2) * np.tile(sin * sin, 2)
        return Expected(mean, variance * ((level + (127 << 7)) << 16).view(np.float32)[:, None], shift, level)

    def assume(self, block: int, expected: Expected) -> None:
        """Let later blocks use this block's expected values, until `learn` is given its true ones."""
        self._keep(block, np.where(self.channels(block) >= 0, expected.shift, 0.0), expected.level.astype(np.int64))

    def learn(self, block: int, x: Array, expected: Expected) -> None:
        """Record the residual and the level of a block whose true values are `x`."""
        active, rope = self.channels(block) >= 0, self._rotation(block)
        residual = np.where(active, clean((rows.rotate(x, rope[0], -rope[1]) if rope else x) - self._mean[block]), 0.0)
        gain = 256.0 / np.sqrt(self._spread[block])
        surprise = np.rint(np.minimum(np.abs(clean(residual - expected.shift)) * gain, 2.0**22)).astype(np.int64)
        average = ((surprise * active).sum(1) + 1).astype(np.float32) / max(int(active.sum()), 1)
        # A float's bits are a piecewise linear logarithm.
        self._keep(block, residual, (float_bits(average) >> 15) - (135 << 8))

    @property
    def observation(self) -> Observation:
        levels = np.stack([*self._levels.values()]).astype(np.int32)
        return Observation(np.concatenate([*self._residuals.values()], 1), levels)

    def _keep(self, block: int, residual: Array, level: Array) -> None:
        self._residuals[block], self._levels[block] = residual, level
        if self._model.regression:
            gain = self._model.residual_gain[block * BLOCK : (block + 1) * BLOCK]
            self._quantized[block] = products.quantize(clean(residual * gain))

    def _rotation(self, block: int) -> tuple[Array, Array] | None:
        column = int(self._model.rotation[block])
        cos, sin = (part[:, column : column + BLOCK // 2] for part in self._rope)
        return (cos, sin) if column >= 0 else None

    def _regress(self, block: int) -> Array:
        """Return the correction to the block's mean, by int8 regression on the earlier blocks' residuals."""
        shift = np.zeros_like(self._mean[block])
        if self._model.regression:
            weights, scales = self._model.regression
            for earlier in range(block):
                pair, (whole, scale) = block * (block - 1) // 2 + earlier, self._quantized[earlier]
                at = slice(pair * BLOCK, (pair + 1) * BLOCK)
                shift = shift + rows.exact_product(whole, weights[at].T) * scale * scales[at]
        return shift

    def _expect_level(self, block: int) -> Array:
        """Return the logarithm of each token's variance over the calibrated one, from its levels so far."""
        total = np.zeros(len(self._mean[block]), np.int64)
        for weight, levels in zip(
            self._model.level_weights[block], [*self._history, *self._levels.values()], strict=False
        ):
            total += weight * levels
        level: Array = (total.astype(np.int32) >> 12) + self._model.level_bias[block]  # The sum wraps at 32 bits.
        return level.clip(-4096, 4096)
