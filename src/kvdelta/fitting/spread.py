"""Fitting a `LayerModel`: how a layer's residual is spread, and what its earlier blocks say about its later ones."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.fitting import linalg, pruning, regression, ties
from kvdelta.fitting.rotary import Order
from kvdelta.fitting.sample import Sample
from kvdelta.format.frame import chunk_bounds
from kvdelta.kernels.interface import BLOCK, Kernels, LayerModel, LayerSlice, Observation
from kvdelta.profiles.parts import Rotary, independent_model

TAIL = 16  # Residuals follow Student's t with 31 degrees of freedom: nearly a Gaussian, with room for outliers.


def mean_size(tail: int) -> float:
    """Return the mean of |x| under Student's t at scale 1."""
    freedom = 2 * tail - 1
    return 2 * math.sqrt(freedom / math.pi) / (freedom - 1) * math.exp(math.lgamma(tail) - math.lgamma(tail - 0.5))


def _block_regression(covariance: Array, z_held: Array, most_pairs: int | None) -> Array:
    """Return the weights that predict each block from the blocks before it, at the best ridge for the held-out rows.

    With a covariance of `L L^T`, and `D` the block diagonal of `L`, they are `I - D L^-1`. With `most_pairs`, only that
    many pairs of blocks have weights.
    """
    blocks, block = len(covariance) // BLOCK, np.arange(len(covariance)) // BLOCK
    least, each = np.inf, np.arange(blocks)
    best = np.zeros_like(covariance), 1.0, np.eye(len(covariance))
    for ridge in (*regression.RIDGES, 2.0):
        lower = regression.factor(covariance, ridge)
        diagonal = lower.reshape(blocks, BLOCK, blocks, BLOCK)[each, :, each]
        inverse = linalg.invert_triangular(lower, upper=False)
        weights = (-diagonal @ inverse.reshape(blocks, BLOCK, -1)).reshape(lower.shape) * (block < block[:, None])
        loss = regression.log_loss(regression.left_over(z_held, z_held, weights.T))
        if loss >= least:
            break
        best, least = (weights, ridge, inverse), loss
    weights, ridge, inverse = best
    return weights if most_pairs is None else pruning.prune(weights, covariance, ridge, inverse, most_pairs)


def _level_weights(levels: Array, history: int) -> Array:
    """Return the least-squares weights, in 4096ths, that predict each block's level from the levels before it.

    Each block's weights sum to 1, so a cache that is twice as surprising throughout gets twice the scale.
    """
    covariance = np.cov(levels).reshape(len(levels), -1)
    weights = np.zeros((len(levels) - history, len(levels)))
    for known in range(max(history, 1), len(levels)):
        system = np.ones((known + 1, known + 1))
        system[:known, :known], system[known, known] = covariance[:known, :known] + 25 * np.eye(known), 0
        weights[known - history, :known] = np.linalg.solve(system, np.append(covariance[:known, known], 1))[:known]
    return (weights * 4096).round().astype(np.int32)


@dataclass
class SpreadFitter:
    """Fits how each layer is coded around any prediction. Fit the layers in order: each reads the last one's levels."""

    kernels: Kernels
    sample: Sample
    rotary: Rotary
    orders: list[Order]
    tail: int = TAIL

    def __post_init__(self) -> None:
        self.ties: dict[int, ties.Tie] = {}
        self._rope = self.sample.rope(self.rotary)
        self.forget_levels()

    def forget_levels(self) -> None:
        """Have the next layer read no levels from the one before."""
        self._history: Array = np.zeros((0, len(self.sample.tokens)), np.int32)

    def find_ties(self) -> None:
        """Reorder the layers whose keys follow from their values. Call it before any layer is fitted."""
        for layer, shape in enumerate(self.sample.shapes):
            rows = self.residual(layer)[np.flatnonzero(self.sample.held[layer])[::8]]
            if found := ties.find(rows, self.orders[layer], shape):
                self.orders[layer], self.ties[layer] = found

    def residual(self, layer: int, mean: Array | None = None) -> Array:
        """Return a layer's elements in coding order, with RoPE undone, less `mean` if one is given.

        A row that the layer lacks is taken to equal `mean`, or without one, the mean of the other rows.
        """
        order, held = self.orders[layer], self.sample.held[layer]
        model, ones = independent_model(order.channels, order.rotation, self.tail), np.ones(len(order.channels), FP32)
        expected = np.broadcast_to(np.zeros_like(ones), (len(held), len(ones))) if mean is None else mean
        residual = self._observe(layer, model, expected, ones).residual
        if not held.all():
            residual[~held] = linalg.mean(residual[held]) if mean is None else 0.0
        return residual

    def spread(self, errors: Array, weight: Array) -> Array:
        """Return each channel's squared scale, from its weighted mean absolute error."""
        root = np.sqrt(weight)
        size = regression.mean_magnitude(errors, root / root.sum()) / mean_size(self.tail)
        spread: Array = np.square(size.clip(2.0**-24, 2.0**24))
        return spread

    def fit(
        self,
        layer: int,
        mean: Array,
        residual: Array,
        hint: Array | None = None,
        covariance: Array | None = None,
        pairs_per_block: int | None = None,
    ) -> dict[str, Array]:
        """Fit a layer's `LayerModel` and spread around `mean`, and return their tensors.

        Args:
            hint: Extra levels, which go before the previous layer's.
            covariance: The residual's, if it is known from other rows than the sample's.
            pairs_per_block: The most earlier blocks that a block's regression reads, on average.
        """
        self._history = self._history if hint is None else np.concatenate([hint, self._history])
        order, sample, history = self.orders[layer], self.sample, len(self._history)
        if covariance is None:
            covariance = regression.moment(residual, residual, regression.robust_weights(residual, sample.training))
        gain = regression.gain_for(np.sqrt(covariance.diagonal().clip(min=0)))
        blocks = len(order.rotation)
        later, earlier = np.tril_indices(blocks, -1)
        most_pairs = pairs_per_block * blocks if pairs_per_block and pairs_per_block * blocks < len(later) else None
        weights = _block_regression(covariance * gain * gain[:, None], residual[sample.held_out] * gain, most_pairs)
        weights = weights / gain[:, None]
        if layer in self.ties:
            self.ties[layer].apply_to_regression(weights, gain)
        spread = self.spread(
            regression.left_over(residual, residual, (weights * gain).T),
            regression.robust_weights(residual, sample.typical),
        )
        if layer in self.ties:
            self.ties[layer].apply_to_spread(spread, gain)

        pairs = weights.reshape(blocks, BLOCK, blocks, BLOCK)[later, :, earlier].reshape(-1, BLOCK)
        whole, scale = self.kernels.quantize(pairs, np.ones(BLOCK, FP32), 1)
        if most_pairs:  # The kernels pass over a pair of blocks whose scales are zero.
            scale[~pairs.reshape(len(later), -1).any(1).repeat(BLOCK)] = 0
        model = independent_model(order.channels, order.rotation, self.tail)
        model = dataclasses.replace(model, residual_gain=gain, regression=(whole, scale) if blocks > 1 else None)
        own = self._observe(layer, model, mean, spread).levels * sample.held[layer]
        levels, self._history = np.concatenate([self._history, own]), own

        level_weights = _level_weights(levels[:, sample.typical], history)
        # The bias comes from held-out tokens, on which the maps do worse than on those that they were fitted to.
        misses = (own[:, sample.held_out] - level_weights / 4096 @ levels[:, sample.held_out]) / 256
        misses = misses.clip(max=np.median(misses, 1, keepdims=True) + 2)
        bias = np.log2(np.exp2(misses).mean(1) / mean_size(self.tail))
        return {
            "channels": order.channels,
            "rotation": order.rotation,
            "level_weights": level_weights,
            "level_bias": (bias * 256).round().astype(np.int32),
            "residual_gain": gain,
            "regression": whole,
            "regression_scale": scale,
            "spread": spread,
        }

    def _observe(self, layer: int, model: LayerModel, mean: Array, spread: Array) -> Observation:
        """Run the coder over the sample without coding anything, to get its residual and its levels."""
        bounds = chunk_bounds(0, len(mean))
        spreads = np.broadcast_to(spread, (len(bounds) - 1, len(spread)))
        layer_slice = LayerSlice(
            *self.sample.elements(layer), np.ones_like(spread), mean, spreads, *self._rope, self._history[:0], bounds
        )
        return self.kernels.coder(model).decode(layer_slice, [None] * len(spreads))[1]
