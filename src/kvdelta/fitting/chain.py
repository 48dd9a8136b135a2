"""Fitting a chain of maps, in which each layer is predicted from the one before and a memory of the earlier ones."""

from collections.abc import Callable

import numpy as np

from kvdelta.arrays import FP32, Array, padded_with_zeros
from kvdelta.fitting import linalg, regression
from kvdelta.fitting.regression import Standardised, moment, standardise
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.ties import Tie
from kvdelta.kernels.interface import BLOCK, Kernels, padded
from kvdelta.profiles.parts import read_matrix
from kvdelta.profiles.profile import Tensors, prefixed

_HORIZON = 2  # How many layers ahead the memory is chosen to help.
_DECAY = 0.8  # How much each of those layers counts, against the one before it.


def _is_wide(width: int, hidden: int) -> bool:
    """Whether keys and values are so wide that a part of them holds the whole hidden state, and needs no memory."""
    return 2 * width > 3 * hidden


def default_memory(width: int, hidden: int) -> int:
    """Return how many values a token carries from layer to layer, for layers and a hidden state of these widths."""
    return 0 if _is_wide(width, hidden) else min(width, hidden) // 2


class _Future:
    """What a memory could explain: for each later layer, the whitened part that the layer before fails to predict."""

    def __init__(self, target: Callable[[int], Array], layers: int, weight: Array) -> None:
        self._target, self._layers, self._weight = target, layers, weight
        self._known: dict[int, Array] = {}

    def after(self, layer: int) -> list[Array]:
        ahead = range(layer + 1, min(layer + 1 + _HORIZON, self._layers))
        self._known = {j: self._known[j] if j in self._known else self._whitened(j) for j in ahead}
        return list(self._known.values())

    def _whitened(self, layer: int) -> Array:
        weight = self._weight
        z = regression.unexplained(self._target(layer - 1), standardise(self._target(layer), weight).z, weight)
        lower = regression.factor(moment(z, z, weight), 1e-3)
        return z @ linalg.invert_triangular(lower.T, upper=True)


def _memory(inputs: Standardised, covariance: Array, x: Array, future: list[Array], weight: Array, size: int) -> Array:
    """Return the `size` directions of the inputs that tell most about later layers, once this layer, `x`, is known."""
    known = standardise(x, weight).z
    cross = moment(known, inputs.z, weight)
    explained = regression.solve(moment(known, known, weight), cross, 1e-3)
    fresh = regression.left_over(inputs.z, known, explained)
    lower = regression.factor(covariance - cross.T @ explained, 1e-2)
    gains = np.concatenate([moment(fresh, ahead, weight) * _DECAY ** (i / 2) for i, ahead in enumerate(future)], 1)
    gains = linalg.solve_triangular(lower, gains, upper=False)
    directions = np.linalg.eigh(gains @ gains.T).eigenvectors[:, -size:]
    return linalg.solve_triangular(lower.T, directions, upper=True)


class Chain:
    """Fits a chain's links in order. Call `predict` for each layer but the first, and then `absorb` for every layer.

    Args:
        target: Returns a layer's true values, for the whole sample.
        state: The first layer's mean, and then its memory.
        carried: How many of the last columns of `state` predict the second layer.
        hidden: The width of the model's hidden state.
        memory: The width of the memory, or None for `default_memory`.
    """

    def __init__(
        self,
        kernels: Kernels,
        sample: Sample,
        target: Callable[[int], Array],
        state: Array,
        carried: int,
        hidden: int,
        memory: int | None,
    ) -> None:
        self._kernels, self._sample, self._target, self._hidden, self._memory = kernels, sample, target, hidden, memory
        self._state, self._carried, self._at_first_layer = state, carried, True
        self._weight: Array = np.ones(len(state), FP32)
        self._future = _Future(target, len(sample.shapes), sample.training_weights)

    def mean(self, width: int) -> Array:
        """Return a view of the state's prediction of the current layer."""
        return self._state[:, :width]

    def predict(self, layer: int, hint: Array | None = None, tie: Tie | None = None) -> dict[str, Array]:
        """Fit the map that predicts a layer, run the state through it, and return its tensors."""
        x, weight, raw = self._target(layer), self._weight * self._sample.training, self._state[:, -self._carried :]
        weight /= weight.sum()
        raw, width = raw if hint is None else np.concatenate([raw, hint], 1), x.shape[1]
        inputs = standardise(raw, weight)
        covariance = moment(inputs.z, inputs.z, weight)
        weights = regression.ridge_fit(inputs.z, x, weight, self._sample.held_out, covariance)
        wanted = default_memory(width, self._hidden) if self._memory is None else self._memory
        size = min(padded(wanted), raw.shape[1] // BLOCK * BLOCK)
        if size and layer + 1 < len(self._sample.shapes):
            weights = np.concatenate(
                [weights, _memory(inputs, covariance, x, self._future.after(layer), weight, size)], 1
            )
        outputs = weights.shape[1]
        bias = padded_with_zeros(weight @ x, 0, after=outputs - width)
        fitted = regression.quantize_map(self._kernels, inputs, weights, bias, covariance=covariance)
        if tie:
            tie.apply_to_map(fitted)
        fitted["sizes"] = np.array([self._carried, outputs], np.int32)
        self._state = self._kernels.product(read_matrix(Tensors(fitted), raw.shape[1], outputs))(raw)
        self._carried = outputs
        if _is_wide(width, self._hidden):
            self._carried -= max(width - padded(self._hidden), 0)
        self._at_first_layer = False
        return prefixed("map", fitted)

    def absorb(self, residual: Array, restored: Array) -> None:
        """Add `restored`, the residual as a decoder would get it, to the state. The `residual` then weighs the rows."""
        self._state[:, : residual.shape[1]] += restored
        if not self._at_first_layer:
            training = self._sample.training
            weight = regression.robust_weights(residual, training)
            # The next layer may hold other rows.
            self._weight = np.where(training, weight, np.median(weight[training]))
