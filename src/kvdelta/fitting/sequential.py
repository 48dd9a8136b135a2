"""Fitting `sequential`. The rows wait on disk, and each group of channels is read three times.

The first pass weighs the channels, and the second finds the components. The third runs the scan, to fit the gains of
its prediction and to measure the rate at each step.
"""

import dataclasses
import itertools
from typing import TYPE_CHECKING

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.fitting import heads, linalg, lossy, regression
from kvdelta.fitting.job import CacheCalibration, CacheFit, Fit
from kvdelta.fitting.layerwise import GroupWeighting
from kvdelta.fitting.regression import Standardised
from kvdelta.fitting.rope_finder import RopeFinder, fitter_for
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.scanning import Sequences
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.format.frame import SINKS
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors import token_steps
from kvdelta.predictors.lossy.adaptive import USUAL
from kvdelta.predictors.lossy.transform import MIDDLE, QPS
from kvdelta.predictors.sequential import hadamard_sizes
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.profile import prefixed

if TYPE_CHECKING:
    from kvdelta.fitting.model_job import Calibration

_TAIL = 7  # The profile names one, though only the scan's own tables are used.
_DIFFERENCES = 0.7  # The components suit the differences from matches by this share, and the rows by the rest.
_REFERENCE_BITS = 1.3  # What the components would cost with no prediction, at the step that the gains are fitted for.
_MEASURED_QPS = MIDDLE + 16 * np.arange(-5, 4)


def fit_on_caches(job: CacheCalibration) -> CacheFit:
    sample, finder = Sample(job.excerpts, job.folder), RopeFinder(job.config.frequency_sets)
    return CacheFit(_fit(job.kernels, sample, finder, None, job.track), _TAIL)


def fit_on_model(job: "Calibration") -> Fit:
    sample, finder = job.sample(), RopeFinder(job.frequency_sets())
    has_gradients = lossy.choose_weighting(job.weighting, has_model=True) == "fisher"
    weighting = GroupWeighting(job, fitter_for(job.kernels, finder, sample)) if has_gradients else None
    job.model.release()
    return Fit(sample, _fit(job.kernels, sample, finder, weighting, job.track), _TAIL)


class _Group:
    """One group of one layer's channels. It reads its rows from the sample whenever they are needed."""

    def __init__(self, kernels: Kernels, sample: Sample, finder: RopeFinder, layer: int, index: int) -> None:
        self._kernels, self._whole, self._finder, self.layer, self.index = kernels, sample, finder, layer, index
        own = self._sample()
        self.order = finder.order(own, 0)
        self.sequences = Sequences(kernels, own.tokens, own.positions)
        rows, depth = self.rows(own), layer / max(len(sample.shapes) - 1, 1)
        self._weight = regression.robust_weights(
            rows - np.median(rows[:: len(rows) // 64 + 1], 0), self.sequences.training
        )
        mean = self._weight @ rows
        rows -= mean
        ranks = heads.effective_ranks(own.shapes[0], self.order, _some(rows))
        self.moments = heads.Moments(own.shapes[0], self.order, depth, mean, self._weight @ np.square(rows), ranks)

    def _sample(self) -> Sample:
        group = groups_of(self._whole.shapes[self.layer])[self.index]
        return Sample(
            dataclasses.replace(excerpt, layers=[group.of(*excerpt.layers[0])]).select(usable)
            for excerpt in self._whole.excerpts(self.layer)
            if (usable := excerpt.held[0] & (excerpt.positions >= SINKS)).any()
        )

    def rows(self, own: Sample | None = None) -> Array:
        """Return the rows in coding order, with RoPE undone."""
        return SpreadFitter(self._kernels, own or self._sample(), self._finder.rotary, [self.order]).residual(0)

    def fit(self, weights: Array, weighting: GroupWeighting | None) -> dict[str, Array]:
        """Return all its tensors but the gains, for a step of 1. Without a `weighting`, its channels have `weights`."""
        rows, place = self.rows() - self.moments.mean, (self.layer, self.index, self.order.channels)
        root = weighting.root(*place) if weighting else np.diag(np.sqrt(weights))
        analysis, synthesis = self._components(rows, root)
        leading = analysis[:, : token_steps.MAP_OUTPUTS - 1]
        typical = np.exp(np.log(np.square(_some(rows) @ leading).sum(1) + 1e-12).mean())
        leading = leading * np.sqrt(token_steps.USUAL_ENERGY / typical)
        if weighting:
            choice = self._measured_choice(rows, leading, weighting.measured)
        else:
            choice = heads.token_weights(self.moments, weights, _some(rows)) * token_steps.CHOICES_PER_OCTAVE
        steps = self._step_map(np.column_stack([choice, leading]))
        return vars(self.order) | self._transform(rows, root, analysis, synthesis) | steps

    def _measured_choice(self, rows: Array, leading: Array, measured: lossy.Weighting) -> Array:
        """Return the map from centred rows to a choice of step, for what gradients show beyond the encoder's signs."""
        usable = np.flatnonzero(self._whole.held[self.layer] & (self._whole.positions >= SINKS))
        at = np.flatnonzero(np.isin(usable, np.asarray(measured.rows)))
        known = self.sequences.novelties[at] + token_steps.prominence(rows[at] @ leading)
        inputs, weights = lossy.step_weights(rows[at], measured.importance[self.layer], known)
        choice: Array = weights[:, 0] * inputs.gain
        return choice

    def _step_map(self, weights: Array) -> dict[str, Array]:
        """Return `step.*`, given its weights from centred rows."""
        gain, bias = regression.gain_for(np.sqrt(self.moments.variance)), np.zeros(token_steps.MAP_OUTPUTS, FP32)
        inputs, bias[0] = Standardised(np.zeros_like(gain), self.moments.mean, gain), USUAL
        return prefixed("step", regression.quantize_map(self._kernels, inputs, weights / gain[:, None], bias))

    def _components(self, rows: Array, root: Array) -> tuple[Array, Array]:
        """Return the maps from centred rows to their components and back, if an error `e` costs `|e @ root|^2`."""
        weight, matches = self._weight, self.sequences.matches
        covariance = regression.moment(rows, rows, weight)
        if len(paired := np.flatnonzero((matches >= 0) & (weight > 0) & (weight[matches] > 0))):
            changes = rows[paired] - rows[matches[paired]]
            of_changes = regression.moment(changes, changes, weight[paired] / weight[paired].sum())
            share = _DIFFERENCES * min(4 * len(paired) / len(rows), 1)  # A few pairs would give only a few directions.
            covariance += share * (of_changes - covariance)
        axes = np.linalg.eigh(root.T @ covariance @ root).eigenvectors[:, ::-1].copy()  # Largest first.
        return root @ axes, linalg.solve_triangular(root.T, axes, upper=True).T

    def _transform(self, rows: Array, root: Array, analysis: Array, synthesis: Array) -> dict[str, Array]:
        """Return `analysis.*`, `synthesis.*` and `spreads`, given `_components`."""
        # The last components are far larger in rows that the fit has not seen than in those that it has.
        spreads = abs(rows[self.sequences.held_out] @ analysis).mean(0) * (np.pi / 2) ** 0.5
        # A product's inputs and weights are both rounded to int8, so each takes half of the range of the inputs' sizes.
        costs, mean = np.linalg.norm(root, axis=1), self.moments.mean
        tensors, zeros = {"spreads": spreads}, np.zeros_like(mean)
        for name, weights, centre, gain, bias in (
            ("analysis", analysis, mean, costs * _balance(costs * np.sqrt(self.moments.variance)), zeros),
            ("synthesis", synthesis, zeros, _balance(spreads), mean),
        ):
            inputs, size = Standardised(zeros, centre, gain), hadamard_sizes(len(mean))[name]
            tensors |= prefixed(
                name, regression.quantize_map(self._kernels, inputs, weights / gain[:, None], bias, size)
            )
        return tensors


def _some(rows: Array) -> Array:
    return rows[:: len(rows) // 2048 + 1]


def _balance(sizes: Array) -> Array:
    gain: Array = 1 / np.sqrt(sizes.clip(min=float(sizes.max()) / 128 + 1e-12))
    return gain


def _reference_step(spreads: Array) -> float:
    """Return the step at which components of these spreads take `_REFERENCE_BITS`, by reverse water-filling."""
    octaves = np.log2(spreads.clip(min=1e-15))
    levels = np.linspace(float(octaves.max()) - 16, float(octaves.max()), 400)
    rates = np.array([(octaves - level).clip(min=0).mean() for level in levels])
    return float(2 ** levels[abs(rates - _REFERENCE_BITS).argmin()] * 12**0.5)


def _fit(
    kernels: Kernels, sample: Sample, finder: RopeFinder, weighting: GroupWeighting | None, track: Progress
) -> dict[str, Array]:
    places = [(layer, index) for layer, shape in enumerate(sample.shapes) for index in range(len(groups_of(shape)))]
    groups = [_Group(kernels, sample, finder, *place) for place in track(places, "Calibrating: reading the layers")]
    weights, fitted = heads.channel_weights([group.moments for group in groups]), []
    for group, own_weights in zip(track(groups, "Calibrating: fitting the layers"), weights, strict=True):
        fitted.append(group.fit(own_weights, weighting))
    step, bits = _reference_step(np.concatenate([own["spreads"] for own in fitted])), np.zeros(len(_MEASURED_QPS))
    for group, own in zip(track(groups, "Calibrating: measuring the rates"), fitted, strict=True):
        own["spreads"] /= step
        own["analysis.scale"] /= step
        own["synthesis.scale"] *= step
        own["gains"], its_bits = group.sequences.fit(own, group.rows(), _MEASURED_QPS.tolist())
        bits += its_bits
    rates = np.interp(np.arange(QPS), _MEASURED_QPS, np.sqrt(bits / sum(shape.channels for shape in sample.shapes)))
    named = itertools.chain.from_iterable(prefixed(index, own).items() for index, own in enumerate(fitted))
    return finder.rotary.tensors() | dict(named) | {"rates": np.square(rates).astype(FP32)}
