"""Fitting a `LayerModel`: how a layer's residual is spread, and what its earlier blocks say about its later ones."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdelta.fitting import regression, ties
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


def _block_regression(covariance: Tensor, z_held: Tensor) -> Tensor:
    """Return the weights that predict each block from the blocks before it, at the best ridge for the held-out rows.

    With a covariance of `L L^T`, and `D` the block diagonal of `L`, they are `I - D L^-1`.
    """
    block = torch.arange(len(covariance)) // BLOCK
    best, least = torch.zeros_like(covariance), torch.inf
    for ridge in (*regression.RIDGES, 2.0):
        lower = regression.factor(covariance, ridge)
        innovate = torch.linalg.solve_triangular(lower, lower * (block == block[:, None]), upper=False, left=False)
        weights = -innovate * (block < block[:, None])
        loss = regression.log_loss(z_held - z_held @ weights.T)
        if loss >= least:
            break
        best, least = weights, loss
    return best


def _level_weights(levels: Tensor, history: int) -> Tensor:
    """Return the least-squares weights, in 4096ths, that predict each block's level from the levels before it.

    Each block's weights sum to 1, so a cache that is twice as surprising throughout gets twice the scale.
    """
    covariance = torch.cov(levels.double()).view(len(levels), -1)
    weights = torch.zeros(len(levels) - history, len(levels))
    for known in range(max(history, 1), len(levels)):
        system = torch.ones(known + 1, known + 1, dtype=torch.float64)
        system[:known, :known], system[known, known] = covariance[:known, :known] + 25 * torch.eye(known), 0
        target = torch.cat([covariance[:known, known], covariance.new_ones(1)])
        weights[known - history, :known] = torch.linalg.solve(system, target)[:known]
    return (weights * 4096).round().int()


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
        self._history = torch.zeros(0, len(self.sample.tokens), dtype=torch.int32)

    def find_ties(self) -> None:
        """Reorder the layers whose keys follow from their values. Call it before any layer is fitted."""
        for layer, shape in enumerate(self.sample.shapes):
            if found := ties.find(self.residual(layer)[self.sample.held[layer]][::8], self.orders[layer], shape):
                self.orders[layer], self.ties[layer] = found

    def residual(self, layer: int, mean: Tensor | None = None) -> Tensor:
        """Return a layer's elements in coding order, with RoPE undone, less `mean` if one is given.

        A row that the layer lacks is taken to equal `mean`, or without one, the mean of the other rows.
        """
        order, held = self.orders[layer], self.sample.held[layer]
        model, ones = independent_model(order.channels, order.rotation, self.tail), torch.ones(len(order.channels))
        expected = torch.zeros_like(ones).expand(len(held), -1) if mean is None else mean
        residual = self._observe(layer, model, expected, ones).residual
        if not held.all():
            residual[~held] = residual[held].mean(0) if mean is None else 0.0
        return residual

    def spread(self, errors: Tensor, weight: Tensor) -> Tensor:
        """Return each channel's squared scale, from its weighted mean absolute error."""
        size = weight.sqrt() @ errors.abs() / weight.sqrt().sum() / mean_size(self.tail)
        return size.clamp(2.0**-24, 2.0**24).square()

    def fit(
        self, layer: int, mean: Tensor, residual: Tensor, hint: Tensor | None = None, covariance: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Fit a layer's `LayerModel` and spread around `mean`, and return their tensors.

        Args:
            hint: Extra levels, which go before the previous layer's.
            covariance: The residual's, if it is known from other rows than the sample's.
        """
        self._history = self._history if hint is None else torch.cat([hint, self._history])
        order, sample, history = self.orders[layer], self.sample, len(self._history)
        if covariance is None:
            covariance = regression.moment(residual, residual, regression.robust_weights(residual, sample.training))
        gain = regression.gain_for(covariance.diagonal().clamp(min=0).sqrt())
        z = residual * gain
        weights = _block_regression(covariance * gain * gain[:, None], z[sample.held_out]) / gain[:, None]
        if layer in self.ties:
            self.ties[layer].apply_to_regression(weights, gain)
        spread = self.spread(residual - z @ weights.T, regression.robust_weights(residual, sample.typical))
        if layer in self.ties:
            self.ties[layer].apply_to_spread(spread, gain)

        blocks = len(order.rotation)
        later, earlier = torch.tril_indices(blocks, blocks, -1)
        pairs = weights.reshape(blocks, BLOCK, blocks, BLOCK)[later, :, earlier].flatten(0, 1).contiguous()
        whole, scale = self.kernels.quantize(pairs, torch.ones(BLOCK), 1)
        model = independent_model(order.channels, order.rotation, self.tail)
        model = dataclasses.replace(model, residual_gain=gain, regression=(whole, scale) if blocks > 1 else None)
        own = self._observe(layer, model, mean, spread).levels * sample.held[layer]
        levels, self._history = torch.cat([self._history, own]), own

        level_weights = _level_weights(levels[:, sample.typical], history)
        # The bias comes from held-out tokens, on which the maps do worse than on those that they were fitted to.
        misses = (own - level_weights.float() / 4096 @ levels.float())[:, sample.held_out] / 256
        misses = misses.clamp(max=misses.median(1, keepdim=True).values + 2)
        bias = (misses.exp2().mean(1) / mean_size(self.tail)).log2()
        return {
            "channels": order.channels,
            "rotation": order.rotation,
            "level_weights": level_weights,
            "level_bias": (bias * 256).round().int(),
            "residual_gain": gain,
            "regression": whole,
            "regression_scale": scale,
            "spread": spread,
        }

    def _observe(self, layer: int, model: LayerModel, mean: Tensor, spread: Tensor) -> Observation:
        """Run the coder over the sample without coding anything, to get its residual and its levels."""
        bounds = chunk_bounds(0, len(mean))
        spreads = spread.expand(len(bounds) - 1, -1)
        layer_slice = LayerSlice(
            *self.sample.elements(layer), torch.ones_like(spread), mean, spreads, *self._rope, self._history[:0], bounds
        )
        return self.kernels.coder(model).decode(layer_slice, [None] * len(spreads))[1]
