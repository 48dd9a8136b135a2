"""Fitting the transform that lossy rungs quantise in.

A *weighting* says what an error `e` in a layer costs: `|e @ root|^2`, for a lower triangular matrix, its *root*.
`TransformFitter` fits on a sample's rows. The functions that it calls need only covariances, so they also serve a fit
from running sums.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import Shape
from kvdelta.errors import UsageError
from kvdelta.fitting import regression
from kvdelta.fitting.fisher import Gradients
from kvdelta.fitting.regression import Standardised, moment
from kvdelta.fitting.spread import SpreadFitter, mean_size
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import BLOCK, Kernels
from kvdelta.predictors.lossy import transform
from kvdelta.predictors.lossy.adaptive import STEP_INDICES, USUAL, Adaptive
from kvdelta.predictors.lossy.fixed import HALVES
from kvdelta.predictors.lossy.transform import MIDDLE, QPS, Transform, from_index, to_index
from kvdelta.profiles.parts import key_value_places
from kvdelta.profiles.profile import Tensors, prefixed

WEIGHTINGS = ("fisher", "variance")
LOSSY_TAIL = 4  # Components follow Student's t with 7 degrees of freedom.

_OPEN_LOOP_BITS = 0.7  # The rate of the reference step. Loss in the layer before raises it to about 1.
_STREAM_BITS = 8 * 150  # The overhead of one layer's stream in one chunk.
_CODER_BITS = 0.02  # What the coder spends on each value beyond its entropy.
# A token's squared step falls as its importance to this power. Theory says 1, but the importance is only estimated.
_IMPORTANCE_POWER = 0.7
_IMPORTANCE_RIDGE = 0.05


def choose_weighting(weighting: str | None, has_model: bool) -> str:
    """Check the weighting asked for, or return the best one possible. Call it early, so a mistake costs no prefill."""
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


class Weighting(NamedTuple):
    """What errors cost in each layer of a sample."""

    roots: list[Tensor]  # By layer.
    # With gradients only: the indices of some of the sample's rows, and how much each matters, in octaves, by layer.
    rows: Tensor | None = None
    importance: Sequence[Tensor] = ()


def weigh(fitter: SpreadFitter, model: Any, weighting: str | None, track: Progress) -> Weighting:
    """Measure a weighting on the fitter's sample. `model` is a transformers model, or None if there are only caches."""
    if choose_weighting(weighting, model is not None) == "fisher":
        gradients = Gradients(model, fitter, track)
        roots = [root_of(matrix) for matrix in gradients.fisher_matrices()]
        return Weighting(roots, gradients.rows, [gradients.importance(layer, root) for layer, root in enumerate(roots)])
    roots = []
    for layer, (order, shape) in enumerate(zip(fitter.orders, fitter.sample.shapes, strict=True)):
        variances = fitter.sample.training_weights @ _centred(fitter, layer).square()
        roots.append(variance_root(variances, order.channels, shape))
    return Weighting(roots)


def _centred(fitter: SpreadFitter, layer: int) -> Tensor:
    rows = fitter.residual(layer)
    return rows - fitter.sample.training_weights @ rows


def root_of(cost: Tensor) -> Tensor:
    """Return the root for which `|e @ root|^2` is `e @ cost @ e`, but for a small ridge."""
    return regression.factor(cost / cost.diagonal().mean(), 1e-6) * cost.diagonal().mean().sqrt()


def variance_root(variances: Tensor, channels: Tensor, shape: Shape) -> Tensor:
    """Return the root of the weighting "variance", which divides each squared error by the variance of its head.

    A head's keys and its values count as two heads. `variances` are those of a layer's, or a group's, `channels`.
    """
    index, real = channels.long().clamp(min=0), channels >= 0
    value_heads = shape.key_heads + (index - shape.key_channels) // shape.value_dim
    heads = torch.where(index < shape.key_channels, index // shape.key_dim, value_heads)
    count = shape.key_heads + shape.value_heads
    sums, sizes = torch.bincount(heads[real], variances[real], count), torch.bincount(heads[real], None, count)
    means = (sums / sizes.clamp(min=1)).float()
    means = means.clamp(min=1e-8 * float(means.max()) + 1e-18)  # A head may be constant.
    return (1 / means)[heads].sqrt().diag()


def reference_step(covariances: Sequence[Tensor], roots: Sequence[Tensor]) -> float:
    """Return the step at which such residuals take about a bit per value, by reverse water-filling."""
    pairs = zip(covariances, roots, strict=True)
    variances = torch.cat([torch.linalg.eigvalsh(root.T @ covariance @ root) for covariance, root in pairs])
    octaves = variances.clamp(min=1e-30).log2() / 2
    levels = torch.linspace(float(octaves.median()) - 8, float(octaves.max()), 400)
    rates = torch.stack([(octaves - level).clamp(min=0).mean() for level in levels])
    return float(levels[(rates - _OPEN_LOOP_BITS).abs().argmin()].exp2() * 12**0.5)


def transform_tensors(kernels: Kernels, covariance: Tensor, root: Tensor, rows: Tensor) -> dict[str, Tensor]:
    """Return the tensors `analysis.*`, `synthesis.*` and `scales`, for a layer or a group of its channels.

    Args:
        covariance: The residual's.
        root: The weighting's root, divided by the `reference_step`.
        rows: Some rows of the residual, on which the components' scales are measured.
    """
    axes = torch.linalg.eigh((root.T @ covariance @ root).double()).eigenvectors.flip(-1).float()  # Largest first.
    analysis, synthesis = root @ axes, torch.linalg.solve_triangular(root.T, axes, upper=True).T
    sizes = (rows @ analysis).abs().mean(0)
    scales, deviation = sizes / mean_size(LOSSY_TAIL), covariance.diagonal().clamp(min=0).sqrt()
    tensors, zeros = {"scales": to_index(scales.clamp(min=1e-9))}, torch.zeros(len(covariance))
    for name, weights, gain in (
        ("analysis", analysis, regression.gain_for(deviation)),
        ("synthesis", synthesis, scales.clamp(min=0.5).rsqrt()),
    ):
        inputs = Standardised(zeros, zeros, gain)
        tensors |= prefixed(name, regression.quantize_map(kernels, inputs, weights / gain[:, None], zeros))
    return tensors


def rate_tables(scales: Sequence[Tensor], values: int) -> dict[str, Tensor]:
    """Return the tables of the mean magnitude of a rounded component by its scale, and of the rate by qp.

    Args:
        scales: The components' scales in every layer or group.
        values: How many values a token has in all.
    """
    x = torch.arange(0.0005, 40, 0.001)
    density = (1 + x.square() / (2 * LOSSY_TAIL - 1)) ** -LOSSY_TAIL
    density, stretched = density / density.sum(), [x * scale for scale in from_index(torch.arange(QPS))]
    tables = {"sizes": (torch.stack([density @ each.round() for each in stretched]) * 4096).round().int()}
    for kind in (Transform, Adaptive):
        shares = [torch.bincount((each - kind.dead_zone).round().abs().long(), density) for each in stretched]
        # A value costs the entropy of its magnitude (1.4427 bits to a nat), and a sign unless it is zero.
        bits = torch.stack([torch.special.entr(each).sum() * 1.4427 + 1 - each[0] + _CODER_BITS for each in shares])
        overhead, rates = len(scales) * (_STREAM_BITS / CHUNK_TOKENS + 8 * kind.scaled_rows), []
        for qp in range(QPS):
            blocks = (torch.cat(list(scales)) - qp + MIDDLE).view(-1, BLOCK)
            rates.append((bits[blocks[blocks[:, 0] > kind.dropped].clamp(0, QPS - 1)].sum() + overhead) / values)
        tables[kind.rates_name] = torch.stack(rates)
    return tables


def step_tensors(kernels: Kernels, rows: Tensor, importance: Tensor) -> dict[str, Tensor]:
    """Return `step.*`, the map from a token's keys and values to its step. `importance` is by row, in octaves."""
    steps = importance[:, None] * (-_IMPORTANCE_POWER / 2 * 16 / STEP_INDICES)
    weight = torch.full((len(rows),), 1 / len(rows))
    inputs = regression.standardise(rows, weight)
    ridge = max(_IMPORTANCE_RIDGE, rows.shape[1] / len(rows))  # Few rows leave more to chance.
    weights = regression.solve(moment(inputs.z, inputs.z, weight), moment(inputs.z, steps, weight), ridge)
    return prefixed("step", regression.quantize_map(kernels, inputs, weights, torch.tensor([float(USUAL)])))


def fixed_tensors(
    kernels: Kernels, covariance: Tensor, root: Tensor, rows: Tensor, channels: Tensor, shape: Shape
) -> dict[str, Tensor]:
    """Return `keys.*` and `values.*`, for the `fixed` quantiser: the `transform_tensors` of each half alone."""
    tensors: dict[str, Tensor] = {}
    for name, own in zip(HALVES, key_value_places(channels, shape), strict=True):
        own_root = root_of(root[own] @ root[own].T)
        tensors |= prefixed(name, transform_tensors(kernels, covariance[own][:, own], own_root, rows[:, own]))
    return tensors


class TransformFitter:
    """Fits the lossy coding of a chain's layers in order, each as the one before is restored at about a bit a value."""

    def __init__(self, fitter: SpreadFitter, weighting: Weighting) -> None:
        self._fitter, self._weighting = fitter, weighting
        self._scales: list[Tensor] = []
        # The chain is not fitted yet, so the step comes from what a regression on the previous layer leaves.
        weight, covariances, before = fitter.sample.training_weights, [], _centred(fitter, 0)
        for layer in range(len(weighting.roots)):
            rows = _centred(fitter, layer)
            left, before = regression.unexplained(before, rows, weight), rows
            covariances.append(moment(left, left, weight))
        self._step = reference_step(covariances, weighting.roots)

    def fit(self, layer: int, residual: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return a layer's tensors, and its residual as a decoder would restore it."""
        fitter, weighting, width = self._fitter, self._weighting, residual.shape[1]
        kernels, sample, root = fitter.kernels, fitter.sample, weighting.roots[layer] / self._step
        covariance = moment(residual, residual, regression.robust_weights(residual, sample.training))
        tensors = transform_tensors(kernels, covariance, root, residual[sample.typical][::4])
        tensors |= {"spread": torch.ones(width), **vars(fitter.orders[layer])}
        if weighting.importance:
            tensors |= step_tensors(kernels, fitter.residual(layer)[weighting.rows], weighting.importance[layer])
        self._scales.append(tensors["scales"])
        analysis, synthesis, _ = transform.read_layer(Tensors(tensors), width)
        whole = transform.whole_numbers(Adaptive.quantize(kernels.product(analysis)(residual)))
        return tensors, kernels.product(synthesis)(whole)

    def tables(self) -> dict[str, Tensor]:
        """Return the `rate_tables`, once every layer has been fitted."""
        return rate_tables(self._scales, sum(shape.channels for shape in self._fitter.sample.shapes))
