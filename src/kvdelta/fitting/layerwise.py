"""Fitting `layerwise`. Rows pass through once, and leave only each group's running sums and some held-out rows."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvdelta.arrays import Array
from kvdelta.cache import Shape
from kvdelta.fitting import lossy
from kvdelta.fitting.excerpts import FEWEST_ROWS, Excerpt
from kvdelta.fitting.first_layer import fit_first_layer
from kvdelta.fitting.job import CacheCalibration, CacheFit, Fit
from kvdelta.fitting.rope_finder import RopeFinder, fitter_for
from kvdelta.fitting.running_sums import RunningSums
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import TAIL, SpreadFitter
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.parts import key_value_places, list_layers
from kvdelta.profiles.profile import prefixed

if TYPE_CHECKING:
    from kvdelta.fitting.model_job import Calibration

_FIRST_LAYER_ROWS = 16384  # A lossless fit keeps this many of the first layer's rows, to compare them by token.

# A group of 1,024 channels would have 15.5. docs/benchmarks.md gives what the limit costs in size and gains in speed.
_PAIRS_PER_BLOCK = 10


def fit_on_caches(job: CacheCalibration) -> CacheFit:
    fitter = _GroupFitter(job.kernels, RopeFinder(job.config.frequency_sets), job.lossy)
    for excerpt in job.excerpts:
        for layer in range(len(excerpt.layers)):
            fitter.add(layer, excerpt.of_layer(layer))
    return fitter.fit_lossy(job.track) if job.lossy else fitter.fit_lossless(job.track, job.keep_tokens)


def fit_on_model(job: "Calibration") -> Fit:
    sample, finder = job.sample(), RopeFinder(job.frequency_sets())
    weighting = GroupWeighting(job, fitter_for(job.kernels, finder, sample)) if job.lossy else None
    job.model.release()
    fitter = _GroupFitter(job.kernels, finder, job.lossy)
    for layer in range(len(sample.shapes)):
        for excerpt in sample.excerpts(layer):
            fitter.add(layer, excerpt)
    fit = fitter.fit_lossy(job.track, weighting) if job.lossy else fitter.fit_lossless(job.track, keep_tokens=False)
    return Fit(sample, fit.tensors, fit.tail)


class GroupWeighting:
    """A weighting that was measured on whole layers, narrowed to their groups."""

    def __init__(self, job: "Calibration", whole: SpreadFitter) -> None:
        self._whole, self.measured = whole, job.weigh(whole)

    def root(self, layer: int, group: int, channels: Array) -> Array:
        """Return the root that gives errors in a group's channels the cost that they have in the whole layer."""
        rows = self.measured.roots[layer][self._places(layer, group, channels)] * (channels >= 0)[:, None]
        return lossy.root_of(rows @ rows.T)

    def step_tensors(self, layer: int, group: int, channels: Array) -> dict[str, Array]:
        if not self.measured.importance:
            return {}
        rows = self._whole.residual(layer)[self.measured.rows].take(self._places(layer, group, channels), 1)
        return lossy.step_tensors(self._whole.kernels, rows * (channels >= 0), self.measured.importance[layer])

    def _places(self, layer: int, group: int, channels: Array) -> Array:
        """Return where a group's channels lie in its layer's coding order."""
        shape = self._whole.sample.shapes[layer]
        keys, values = key_value_places(self._whole.orders[layer].channels, shape)
        by_head = keys.reshape(shape.key_heads, 1, -1), values.reshape(shape.value_heads, 1, -1)
        return np.concatenate(groups_of(shape)[group].of(*by_head), axis=None).take(channels)


class _GroupFitter:
    """Collects the statistics of every group of every layer, and then fits them all."""

    def __init__(self, kernels: Kernels, finder: RopeFinder, is_lossy: bool) -> None:
        self._kernels, self._finder, self._keeps_first_layer = kernels, finder, not is_lossy
        self._shapes: dict[int, Shape] = {}
        self._rows = Counter[int]()  # How many usable rows each layer has had.
        self._kept: dict[int, list[Excerpt]] = {}  # The first layer's rows, by group.
        self._sums: dict[tuple[int, int], RunningSums] = {}  # By layer and group.

    def add(self, layer: int, excerpt: Excerpt) -> None:
        """Take in an excerpt that holds only this layer."""
        (shape,), usable = excerpt.shapes, excerpt.held[0] & (excerpt.positions > 0)
        self._shapes[layer] = shape
        self._rows[layer] += int(usable.sum())
        if not usable.any():
            return
        for index, group in enumerate(groups_of(shape)):
            rows = dataclasses.replace(excerpt, layers=[group.of(*excerpt.layers[0])]).select(usable)
            if layer or not self._keeps_first_layer:
                self._sums.setdefault((layer, index), RunningSums(self._kernels, self._finder)).add(rows)
            elif sum(map(len, kept := self._kept.setdefault(index, []))) < _FIRST_LAYER_ROWS:
                kept.append(rows)

    def fit_lossless(self, track: Progress, keep_tokens: bool) -> CacheFit:
        layers = [layer for layer in sorted(self._shapes) if self._rows[layer] >= FEWEST_ROWS]
        self._sums = {key: sums for key, sums in self._sums.items() if key[0] in layers}
        groups = [
            fit_first_layer(fitter_for(self._kernels, self._finder, Sample(self._kept.pop(index))), keep_tokens)
            for index in sorted(self._kept)
            if 0 in layers
        ]
        for _, mean, covariance, fitter in self._finished(track):
            means = np.broadcast_to(mean, (len(fitter.sample.tokens), len(mean)))
            residual = fitter.residual(0, means)
            fitted = fitter.fit(0, means, residual, covariance=covariance, pairs_per_block=_PAIRS_PER_BLOCK)
            groups.append({"mean": mean} | fitted)
        return CacheFit(self._tensors(groups) | list_layers(layers, len(self._shapes)), TAIL)

    def fit_lossy(self, track: Progress, weighting: GroupWeighting | None = None) -> CacheFit:
        """Fit each group's transforms. Without a `weighting`, errors are weighed by their heads' variances."""
        finished, groups = list(self._finished(Progress(False))), []
        roots = [
            weighting.root(*key, fitter.orders[0].channels)
            if weighting
            else lossy.variance_root(covariance.diagonal(), fitter.orders[0].channels, fitter.sample.shapes[0])
            for key, _, covariance, fitter in finished
        ]
        step = lossy.reference_step([covariance for _, _, covariance, _ in finished], roots)
        for _ in track(range(len(finished)), "Calibrating: fitting the layers"):
            _, mean, covariance, fitter = finished.pop(0)  # Popping frees each group's matrices once it is fitted.
            root, rows, order = roots.pop(0) / step, fitter.residual(0) - mean, fitter.orders[0]
            tensors = lossy.fixed_tensors(
                self._kernels, covariance, root, rows, order.channels, fitter.sample.shapes[0]
            )
            groups.append(tensors | {"mean": mean, "spread": np.ones_like(mean), **vars(order)})
        return CacheFit(self._tensors(groups), lossy.LOSSY_TAIL)

    def _finished(self, track: Progress) -> Iterator[tuple[tuple[int, int], Array, Array, SpreadFitter]]:
        """Yield each group's layer and index, and what its `RunningSums.finish` returns."""
        for key in track(sorted(self._sums), "Calibrating: fitting the layers"):
            yield key, *self._sums.pop(key).finish()

    def _tensors(self, groups: list[dict[str, Array]]) -> dict[str, Array]:
        tensors = self._finder.rotary.tensors()
        for index, group in enumerate(groups):
            tensors |= prefixed(index, group)
        return tensors
