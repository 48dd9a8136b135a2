"""Fitting the transform that lossy rungs quantise in.

A *weighting* says what an error `e` in a layer costs: `|e @ root|^2`, for a lower triangular matrix, its *root*.
`TransformFitter` fits on a sample's rows. The functions that it calls need only covariances, so they also serve a fit
from running sums.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache import Shape
from kvdelta.errors import UsageError
from kvdelta.fitting import linalg, regression
from kvdelta.fitting.regression import Standardised, moment
from kvdelta.fitting.spread import SpreadFitter, mean_size
from kvdelta.format.frame import CHUNK_TOKENS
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

    roots: list[Array]  # By layer.
    # With gradients only: the indices of some of the sample's rows, and how much each matters, in octaves, by layer.
    rows: Array | None = None
    importance: Sequence[Array] = ()


def weigh_by_variance(fitter: SpreadFitter) -> Weighting:
    """Measure the weighting "variance" on the fitter's sample."""
    roots = []
    for layer, (order, shape) in enumerate(zip(fitter.orders, fitter.sample.shapes, strict=True)):
        variances = fitter.sample.training_weights @ np.square(_centred(fitter, layer))
        roots.append(variance_root(variances, order.channels, shape))
    return Weighting(roots)


def _centred(fitter: SpreadFitter, layer: int) -> Array:
    rows = fitter.residual(layer)
    rows -= fitter.sample.training_weights @ rows
    return rows


def root_of(cost: Array) -> Array:
    """Return the root for which `|e @ root|^2` is `e @ cost @ e`, but for a small ridge."""
    size = float(cost.diagonal().mean())
    return regression.factor(cost / size, 1e-6) * math.sqrt(size)


def variance_root(variances: Array, channels: Array, shape: Shape) -> Array:
    """Return the root of the weighting "variance", which divides each squared error by the variance of its head.

    A head's keys and its values count as two heads. `variances` are those of a layer's, or a group's, `channels`.
    """
    index, real = channels.clip(min=0), channels >= 0
    value_heads = shape.key_heads + (index - shape.key_channels) // shape.value_dim
    heads = np.where(index < shape.key_channels, index // shape.key_dim, value_heads)
    count = shape.key_heads + shape.value_heads
    sums, sizes = np.bincount(heads[real], variances[real], count), np.bincount(heads[real], None, count)
    means = (sums / sizes.clip(min=1)).astype(FP32)
    means = means.clip(min=1e-8 * float(means.max()) + 1e-18)  # A head may be constant.
    return np.diag(np.sqrt(1 / means)[heads])


def reference_step(covariances: Sequence[Array], roots: Sequence[Array]) -> float:
    """Return the step at which such residuals take about a bit per value, by reverse water-filling."""
    pairs = zip(covariances, roots, strict=True)
    variances = np.concatenate([np.linalg.eigvalsh(root.T @ covariance @ root) for covariance, root in pairs])
    octaves = np.log2(variances.clip(min=1e-30)) / 2
    levels = np.linspace(float(np.median(octaves)) - 8, float(octaves.max()), 400)
    rates = np.array([(octaves - float(level)).clip(min=0).mean() for level in levels])
    return float(2 ** levels[np.abs(rates - _OPEN_LOOP_BITS).argmin()] * 12**0.5)


def transform_tensors(kernels: Kernels, covariance: Array, root: Array, rows: Array) -> dict[str, Array]:
    """Return the tensors `analysis.*`, `synthesis.*` and `scales`, for a layer or a group of its channels.

    Args:
        covariance: The residual's.
        root: The weighting's root, divided by the `reference_step`.
        rows: Some rows of the residual, on which the components' scales are measured.
    """
    axes = np.linalg.eigh(root.T @ covariance @ root).eigenvectors[:, ::-1].copy()  # Largest first.
    analysis, synthesis = root @ axes, linalg.solve_triangular(root.T, axes, upper=True).T
    sizes = np.abs(rows @ analysis).mean(0)
    scales, deviation = sizes / mean_size(LOSSY_TAIL), np.sqrt(covariance.diagonal().clip(min=0))
    tensors, zeros = {"scales": to_index(scales.clip(min=1e-9))}, np.zeros(len(covariance), FP32)
    for name, weights, gain in (
        ("analysis", analysis, regression.gain_for(deviation)),
        ("synthesis", synthesis, 1 / np.sqrt(scales.clip(min=0.5))),
    ):
        inputs = Standardised(zeros, zeros, gain)
        tensors |= prefixed(name, regression.quantize_map(kernels, inputs, weights / gain[:, None], zeros))
    return tensors


def rate_tables(scales: Sequence[Array], values: int) -> dict[str, Array]:
    """Return the tables of the mean magnitude of a rounded component by its scale, and of the rate by qp.

    Args:
        scales: The components' scales in every layer or group.
        values: How many values a token has in all.
    """
    x = np.arange(0.0005, 40, 0.001).astype(FP32)
    density = (1 + np.square(x, dtype=np.float64) / (2 * LOSSY_TAIL - 1)) ** -LOSSY_TAIL
    density, every_scale = density / density.sum(), from_index(np.arange(QPS))
    sizes = np.array([density @ np.rint(x * scale) for scale in every_scale])
    tables = {"sizes": np.rint(sizes * 4096).astype(np.int32)}
    indices = np.concatenate(scales).reshape(-1, BLOCK) + MIDDLE
    for kind in (Transform, Adaptive):
        bits = np.array([_bits(np.abs(np.rint(x * scale - kind.dead_zone)), density) for scale in every_scale])
        overhead, rates = len(scales) * (_STREAM_BITS / CHUNK_TOKENS + 8 * kind.scaled_rows), []
        for qp in range(QPS):
            blocks = indices[indices[:, 0] - qp > kind.dropped] - qp
            rates.append((bits.take(blocks, mode="clip").sum() + overhead) / values)
        tables[kind.rates_name] = np.array(rates, FP32)
    return tables


def _bits(magnitudes: Array, density: Array) -> float:
    """Return what a value costs: the entropy of its magnitude, and a sign unless it is zero."""
    shares = np.bincount(magnitudes.astype(np.int64), density)
    possible = shares[shares > 0]
    return float(-possible @ np.log2(possible) + 1 - shares[0] + _CODER_BITS)


def step_weights(rows: Array, importance: Array, allowed_for: Array | float = 0.0) -> tuple[Standardised, Array]:
    """Return the standardised rows, and the [channels, 1] weights from those to each token's choice of step.

    `importance` is by row, in octaves. The encoder has other signs of the part that is `allowed_for`.
    """
    steps = (_IMPORTANCE_POWER * importance - allowed_for)[:, None] * (-8 / STEP_INDICES)
    weight = np.full(len(rows), 1 / len(rows), FP32)
    inputs = regression.standardise(rows, weight)
    ridge = max(_IMPORTANCE_RIDGE, rows.shape[1] / len(rows))  # Few rows leave more to chance.
    return inputs, regression.solve(moment(inputs.z, inputs.z, weight), moment(inputs.z, steps, weight), ridge)


def step_tensors(kernels: Kernels, rows: Array, importance: Array) -> dict[str, Array]:
    """Return `step.*`, the map from a token's keys and values to its step. `importance` is by row, in octaves."""
    return prefixed("step", regression.quantize_map(kernels, *step_weights(rows, importance), np.array([USUAL], FP32)))


def fixed_tensors(
    kernels: Kernels, covariance: Array, root: Array, rows: Array, channels: Array, shape: Shape
) -> dict[str, Array]:
    """Return `keys.*` and `values.*`, for the `fixed` quantiser: the `transform_tensors` of each half alone."""
    tensors: dict[str, Array] = {}
    for name, own in zip(HALVES, key_value_places(channels, shape), strict=True):
        own_root, own_covariance = root_of(root[own] @ root[own].T), covariance[own].take(own, 1)
        tensors |= prefixed(name, transform_tensors(kernels, own_covariance, own_root, rows.take(own, 1)))
    return tensors


class TransformFitter:
    """Fits the lossy coding of a chain's layers in order, each as the one before is restored at about a bit a value."""

    def __init__(self, fitter: SpreadFitter, weighting: Weighting) -> None:
        self._fitter, self._weighting = fitter, weighting
        self._scales: list[Array] = []
        # The chain is not fitted yet, so the step comes from what a regression on the previous layer leaves.
        weight, covariances, before = fitter.sample.training_weights, [], _centred(fitter, 0)
        for layer in range(len(weighting.roots)):
            rows = _centred(fitter, layer)
            left, before = regression.unexplained(before, rows, weight), rows
            covariances.append(moment(left, left, weight))
        self._step = reference_step(covariances, weighting.roots)

    def fit(self, layer: int, residual: Array) -> tuple[dict[str, Array], Array]:
        """Return a layer's tensors, and its residual as a decoder would restore it."""
        fitter, weighting, width = self._fitter, self._weighting, residual.shape[1]
        kernels, sample, root = fitter.kernels, fitter.sample, weighting.roots[layer] / self._step
        covariance = moment(residual, residual, regression.robust_weights(residual, sample.training))
        tensors = transform_tensors(kernels, covariance, root, residual[sample.typical][::4])
        tensors |= {"spread": np.ones(width, FP32), **vars(fitter.orders[layer])}
        if weighting.importance:
            tensors |= step_tensors(kernels, fitter.residual(layer)[weighting.rows], weighting.importance[layer])
        self._scales.append(tensors["scales"])
        analysis, synthesis, _ = transform.read_layer(Tensors(tensors), width)
        whole = transform.whole_numbers(Adaptive.quantize(kernels.product(analysis)(residual)))
        return tensors, kernels.product(synthesis)(whole)

    def tables(self) -> dict[str, Array]:
        """Return the `rate_tables`, once every layer has been fitted."""
        return rate_tables(self._scales, sum(shape.channels for shape in self._fitter.sample.shapes))
