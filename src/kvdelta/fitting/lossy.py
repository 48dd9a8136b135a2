"""Fitting the lossy transform.

A *weighting* says what an error `e` in a layer costs: `|e @ root|^2`, for a lower triangular `root`. `TransformFitter`
fits on a sample's rows. The functions before it need only covariances, so they also serve a fit from running sums.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import Shape
from kvdelta.errors import UsageError
from kvdelta.fitting import regression
from kvdelta.fitting.chain import surprise
from kvdelta.fitting.fisher import Gradients
from kvdelta.fitting.heads import head_root, head_variances
from kvdelta.fitting.importance import log_importance
from kvdelta.fitting.regression import Standardised, moment
from kvdelta.fitting.spread import SpreadFitter, mean_size
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import BLOCK, Kernels
from kvdelta.predictors.lossy import transform
from kvdelta.predictors.lossy.adaptive import STEP_INDICES, USUAL, Adaptive
from kvdelta.predictors.lossy.fixed import HALVES
from kvdelta.predictors.lossy.transform import MIDDLE, QPS, Transform, from_index, to_index
from kvdelta.profiles.profile import Tensors, prefixed

WEIGHTINGS = ("fisher", "variance")
TAIL = 4

_OPEN_LOOP_BITS = 0.7  # Quantisation noise in the layer before raises this to about 1.
_STREAM_BITS = 8 * 150
_CODER_BITS = 0.02
# A token's squared step falls as its importance to this power. Theory says 1, but the importance is only estimated.
_IMPORTANCE_POWER = 0.7
_IMPORTANCE_RIDGE = 0.05


def choose_weighting(weighting: str | None, has_model: bool) -> str:
    """The one asked for, or else the best that can be had. Call it early, so that a mistake costs no prefill."""
    if weighting is None:
        return "fisher" if has_model else "variance"
    if weighting == "heads":
        raise UsageError('The weighting "heads" is no longer offered. Use "variance", which measured as well.')
    if weighting not in WEIGHTINGS:
        raise UsageError(f"There is no weighting {weighting!r}. Choose one of {', '.join(WEIGHTINGS)}.")
    if weighting != "variance" and not has_model:
        raise UsageError(
            f'The weighting "{weighting}" runs the model, and this fit has only caches. '
            'Use "variance", or calibrate from the model.'
        )
    return weighting


def variance_root(variances: Tensor, channels: Tensor, shape: Shape) -> Tensor:
    """The root of the weighting "variance", from the variances of a layer's `channels`, or of a group of them."""
    return head_root(1 / head_variances(variances, channels, shape), channels, shape)


def reference_step(covariances: Sequence[Tensor], roots: Sequence[Tensor]) -> float:
    """The step at which residuals of these covariances take about a bit per value, by reverse water-filling."""
    pairs = zip(covariances, roots, strict=True)
    variances = torch.cat([torch.linalg.eigvalsh(root.T @ covariance @ root) for covariance, root in pairs])
    octaves = variances.clamp(min=1e-30).log2() / 2
    levels = torch.linspace(float(octaves.median()) - 8, float(octaves.max()), 400)
    rates = torch.stack([(octaves - level).clamp(min=0).mean() for level in levels])
    return float(levels[(rates - _OPEN_LOOP_BITS).abs().argmin()].exp2() * 12**0.5)


def transform_tensors(
    kernels: Kernels, covariance: Tensor, root: Tensor, rows: Tensor | None = None
) -> dict[str, Tensor]:
    """`analysis.*`, `synthesis.*` and `scales`, for a layer or a group of its channels.

    Args:
        covariance: Of the residual.
        root: The weighting's, divided by the `reference_step`.
        rows: Some of the residual, to measure the components' scales on. Without them it is taken to be Gaussian.
    """
    variances, axes = (x.flip(-1).float() for x in torch.linalg.eigh((root.T @ covariance @ root).double()))
    analysis, synthesis = root @ axes, torch.linalg.solve_triangular(root.T, axes, upper=True).T
    sizes = (variances.clamp(min=0) * 2 / torch.pi).sqrt() if rows is None else (rows @ analysis).abs().mean(0)
    scales, deviation = sizes / mean_size(TAIL), covariance.diagonal().clamp(min=0).sqrt()
    tensors, zeros = {"scales": to_index(scales.clamp(min=1e-9))}, torch.zeros(len(covariance))
    for name, weights, gain in (
        ("analysis", analysis, 1 / deviation.clamp(min=1e-3 * float(deviation.mean()) + 1e-9)),
        ("synthesis", synthesis, scales.clamp(min=0.5).rsqrt()),
    ):
        inputs = Standardised(zeros, zeros, gain)
        tensors |= prefixed(name, regression.quantize_map(kernels, inputs, weights / gain[:, None], zeros))
    return tensors


def rate_tables(scales: Sequence[Tensor], values: int) -> dict[str, Tensor]:
    """For each scale, the mean size of a whole number. For each qp, the rate that it should reach.

    Args:
        scales: Those of every layer or group.
        values: How many a token has in all.
    """
    x = torch.arange(0.0005, 40, 0.001)
    density = (1 + x.square() / (2 * TAIL - 1)) ** -TAIL
    density, stretched = density / density.sum(), [x * scale for scale in from_index(torch.arange(QPS))]
    tables = {"sizes": (torch.stack([density @ each.round() for each in stretched]) * 4096).round().int()}
    for kind in (Transform, Adaptive):
        shares = [torch.bincount((each - kind.dead_zone).round().abs().long(), density) for each in stretched]
        bits = torch.stack([torch.special.entr(each).sum() * 1.4427 + 1 - each[0] + _CODER_BITS for each in shares])
        overhead, rates = len(scales) * (_STREAM_BITS / CHUNK_TOKENS + 8 * kind.scaled_rows), []
        for qp in range(QPS):
            blocks = (torch.cat(list(scales)) - qp + MIDDLE).view(-1, BLOCK)
            rates.append((bits[blocks[blocks[:, 0] > kind.dropped].clamp(0, QPS - 1)].sum() + overhead) / values)
        tables[kind.rates_name] = torch.stack(rates)
    return tables


def step_tensors(kernels: Kernels, rows: Tensor, importance: Tensor) -> dict[str, Tensor]:
    """`step.*`: the map from a token's keys and values to its step. `importance` is each row's, in octaves."""
    steps = importance[:, None] * (-_IMPORTANCE_POWER / 2 * 16 / STEP_INDICES)
    weight = torch.full((len(rows),), 1 / len(rows))
    inputs = regression.standardise(rows, weight)
    ridge = max(_IMPORTANCE_RIDGE, rows.shape[1] / len(rows))  # Few rows leave more to chance.
    weights = regression.solve(moment(inputs.z, inputs.z, weight), moment(inputs.z, steps, weight), ridge)
    return prefixed("step", regression.quantize_map(kernels, inputs, weights, torch.tensor([float(USUAL)])))


def fixed_tensors(
    kernels: Kernels, covariance: Tensor, root: Tensor, rows: Tensor, channels: Tensor, shape: Shape
) -> dict[str, Tensor]:
    """`keys.*` and `values.*`: the `transform_tensors` of each alone, with their channels in their own order."""
    tensors, places = dict[str, Tensor](), channels.argsort()[-shape.channels :].tensor_split([shape.key_channels])
    for name, own in zip(HALVES, places, strict=True):
        cost = root[own] @ root[own].T
        alone = regression.factor(cost / cost.diagonal().mean(), 1e-6) * cost.diagonal().mean().sqrt()
        tensors |= prefixed(name, transform_tensors(kernels, covariance[own][:, own], alone, rows[:, own]))
    return tensors


class TransformFitter:
    """Fits the layers in turn, each on what the one before restores at about a bit per value.

    Args:
        model: A transformers model, or None if there are only caches.
        weighting: One of `WEIGHTINGS`, or None for the best that can be had.
        chained: Whether the predictor reads the previous layer.

    Attributes:
        roots: Each layer's weighting.
        importance: With gradients: some of the sample's rows, and how much each matters, by layer, in octaves.
    """

    tail = TAIL

    def __init__(
        self,
        kernels: Kernels,
        model: Any,
        fitter: SpreadFitter,
        track: Progress,
        weighting: str | None = None,
        *,
        chained: bool = True,
    ) -> None:
        self._kernels, self._fitter, self._scales = kernels, fitter, list[Tensor]()
        self._weight = fitter.sample.training / fitter.sample.training.sum()
        self.importance: tuple[Tensor, Tensor] | None = None
        if choose_weighting(weighting, model is not None) == "fisher":
            self.roots, self.importance = self._weigh_by_gradients(Gradients(model, fitter, track))
        else:
            self.roots = self._weigh_by_variances()
        self._step = reference_step(self._unpredicted(chained), self.roots)

    def fit(self, layer: int, residual: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The layer's tensors, and its residual as restored."""
        sample, root, width = self._fitter.sample, self.roots[layer] / self._step, residual.shape[1]
        covariance = moment(residual, residual, regression.robust_weights(residual, sample.training))
        tensors = transform_tensors(self._kernels, covariance, root, residual[sample.typical][::4])
        tensors |= {"spread": torch.ones(width), **vars(self._fitter.orders[layer])}
        if self.importance:
            rows, importance = self.importance
            tensors |= step_tensors(self._kernels, self._fitter.residual(layer)[rows], importance[layer])
        self._scales.append(tensors["scales"])
        forwards, backwards, _ = transform.read_layer(Tensors(tensors), width)
        whole = transform.whole_numbers(Adaptive.quantize(self._kernels.product(forwards)(residual)))
        return tensors, self._kernels.product(backwards)(whole)

    def tables(self) -> dict[str, Tensor]:
        return rate_tables(self._scales, sum(shape.channels for shape in self._fitter.sample.shapes))

    def _weigh_by_gradients(self, gradients: Gradients) -> tuple[list[Tensor], tuple[Tensor, Tensor]]:
        roots = [
            regression.factor(f / f.diagonal().mean(), 1e-6) * f.diagonal().mean().sqrt()
            for f in gradients.fisher_matrices()
        ]
        places = self._fitter.sample.positions[gradients.rows], gradients.windows
        importance = [log_importance(gradients.of(layer), root, *places) for layer, root in enumerate(roots)]
        return roots, (gradients.rows, torch.stack(importance))

    def _weigh_by_variances(self) -> list[Tensor]:
        layers = enumerate(zip(self._fitter.orders, self._fitter.sample.shapes, strict=True))
        return [
            variance_root(self._weight @ self._centred(layer).square(), order.channels, shape)
            for layer, (order, shape) in layers
        ]

    def _centred(self, layer: int) -> Tensor:
        x = self._fitter.residual(layer)
        return x - self._weight @ x

    def _unpredicted(self, chained: bool) -> list[Tensor]:
        """The covariance of each layer. If `chained`, of what the previous layer's true values leave of it."""
        covariances, before = [], self._centred(0)
        for layer in range(len(self.roots)):
            x = self._centred(layer)
            left, before = surprise(before, x, self._weight) if chained else x, x
            covariances.append(moment(left, left, self._weight))
        return covariances
