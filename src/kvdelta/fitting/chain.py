"""Fitting a chain of maps, in which each layer is predicted from the one before and a memory of the earlier ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvdelta.fitting import regression
from kvdelta.fitting.regression import Standardised, moment, standardise
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.ties import Tie
from kvdelta.kernels.interface import BLOCK, Kernels, padded
from kvdelta.profiles.parts import read_matrix
from kvdelta.profiles.profile import Tensors, prefixed

_HORIZON = 2  # How many layers ahead the memory is chosen to help.
_DECAY = 0.8


def _is_wide(width: int, hidden: int) -> bool:
    """Keys and values this wide hold the whole hidden state, so part of them will do as inputs, with no memory."""
    return 2 * width > 3 * hidden


def default_memory(width: int, hidden: int) -> int:
    return 0 if _is_wide(width, hidden) else min(width, hidden) // 2


def surprise(before: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """What a regression on `before` leaves of `x`."""
    z, x = standardise(before, weight).z, x - weight @ x
    return x - z @ regression.solve(moment(z, z, weight), moment(z, x, weight), 1e-3)


class _Future:
    """For each layer, what the layer before it fails to predict, whitened: the part that a memory could explain."""

    def __init__(self, target: Callable[[int], Tensor], layers: int, weight: Tensor) -> None:
        self._target, self._layers, self._weight = target, layers, weight
        self._known: dict[int, Tensor] = {}

    def after(self, layer: int) -> list[Tensor]:
        ahead = range(layer + 1, min(layer + 1 + _HORIZON, self._layers))
        self._known = {j: self._known[j] if j in self._known else self._whitened(j) for j in ahead}
        return list(self._known.values())

    def _whitened(self, layer: int) -> Tensor:
        weight = self._weight
        z = surprise(self._target(layer - 1), standardise(self._target(layer), weight).z, weight)
        lower = regression.factor(moment(z, z, weight), 1e-3)
        return torch.as_tensor(torch.linalg.solve_triangular(lower.T, z, upper=True, left=False))


def _memory(
    inputs: Standardised, covariance: Tensor, x: Tensor, future: list[Tensor], weight: Tensor, size: int
) -> Tensor:
    """The directions of the inputs that tell most about later layers once `x`, the layer being predicted, is known."""
    known = standardise(x, weight).z
    cross = moment(known, inputs.z, weight)
    explained = regression.solve(moment(known, known, weight), cross, 1e-3)
    fresh = inputs.z - known @ explained
    lower = regression.factor(covariance - cross.T @ explained, 1e-2)
    gains = torch.cat([moment(fresh, surprise, weight) * _DECAY ** (i / 2) for i, surprise in enumerate(future)], 1)
    gains = torch.linalg.solve_triangular(lower, gains, upper=False)
    directions = torch.linalg.eigh(gains @ gains.T).eigenvectors[:, -size:]
    return torch.as_tensor(torch.linalg.solve_triangular(lower.T, directions, upper=True))


class Chain:
    """For each layer but the first call `predict`, and for every layer `absorb`.

    Args:
        target: A layer's true values, for the whole sample.
        state: The first layer's mean, and then its memory. Its last `carried` columns predict the second layer.
    """

    def __init__(
        self,
        kernels: Kernels,
        sample: Sample,
        target: Callable[[int], Tensor],
        state: Tensor,
        carried: int,
        hidden: int,
        memory: int | None,
    ) -> None:
        self._kernels, self._sample, self._target, self._hidden, self._memory = kernels, sample, target, hidden, memory
        self._state, self._carried, self._weight, self._first = state, carried, torch.ones(len(state)), True
        self._future = _Future(target, len(sample.shapes), sample.training / sample.training.sum())

    def mean(self, width: int) -> Tensor:
        return self._state[:, :width]

    def predict(self, layer: int, hint: Tensor | None = None, tie: Tie | None = None) -> dict[str, Tensor]:
        """Fit a layer's map, and move the state on through it."""
        x, weight, raw = self._target(layer), self._weight * self._sample.training, self._state[:, -self._carried :]
        weight /= weight.sum()
        raw, width = raw if hint is None else torch.cat([raw, hint], 1), x.shape[1]
        inputs = standardise(raw, weight)
        covariance = moment(inputs.z, inputs.z, weight)
        weights = regression.ridge_fit(inputs.z, x, weight, self._sample.held_out, covariance)
        wanted = default_memory(width, self._hidden) if self._memory is None else self._memory
        if (size := min(padded(wanted), raw.shape[1] // BLOCK * BLOCK)) and layer + 1 < len(self._sample.shapes):
            weights = torch.cat([weights, _memory(inputs, covariance, x, self._future.after(layer), weight, size)], 1)
        outputs = weights.shape[1]
        bias = torch.nn.functional.pad(weight @ x, (0, outputs - width))
        fitted = regression.quantize_map(self._kernels, inputs, weights, bias, covariance=covariance)
        if tie:
            tie.apply_to_map(fitted)
        fitted["sizes"] = torch.tensor([self._carried, outputs], dtype=torch.int32)
        self._state = self._kernels.product(read_matrix(Tensors(fitted), Tensors(fitted), raw.shape[1], outputs, 1))(
            raw
        )
        self._carried = outputs - (max(width - padded(self._hidden), 0) if _is_wide(width, self._hidden) else 0)
        self._first = False
        return prefixed("map", fitted)

    def absorb(self, residual: Tensor, restored: Tensor) -> None:
        """`restored` is what a decoder learns of `residual`."""
        self.mean(residual.shape[1]).add_(restored)
        if not self._first:
            training = self._sample.training
            weight = regression.robust_weights(residual, training)
            self._weight = weight.where(training, weight[training].median())  # The next layer may hold other rows.
