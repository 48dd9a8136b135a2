"""Fitting `layerwise`. Rows pass through once, and leave only each group's running sums and some held-out rows."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from kvdelta.cache import Shape
from kvdelta.fitting import lossy as transform_fit
from kvdelta.fitting import regression
from kvdelta.fitting.excerpts import FEWEST_ROWS, Excerpt
from kvdelta.fitting.job import CacheCalibration, CacheFit, Calibration, Fit
from kvdelta.fitting.lossy import TransformFitter
from kvdelta.fitting.rope_finder import RopeFinder, fitter_for
from kvdelta.fitting.running import RunningSums
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import TAIL, SpreadFitter
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.models.configs import frequency_sets
from kvdelta.predictors.alone import fit_first_layer
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.parts import list_layers
from kvdelta.profiles.profile import prefixed

_FIRST_LAYER_ROWS = 16384  # A lossless fit compares these by token, so it keeps them whole.


def fit_on_caches(job: CacheCalibration) -> CacheFit:
    fitter = _GroupFitter(job.kernels, RopeFinder(job.config.frequency_sets), job.lossy)
    for excerpt in job.excerpts:
        for layer in range(len(excerpt.layers)):
            fitter.add(layer, excerpt.of_layer(layer))
    return fitter.lossy(job.track) if job.lossy else fitter.lossless(job.track, job.keep_tokens)


def fit_on_model(job: Calibration) -> Fit:
    sample, model = job.sample(), job.model.loaded
    finder = RopeFinder(frequency_sets(model, model.config))
    weighting = _ModelWeighting(job, fitter_for(job.kernels, finder, sample)) if job.lossy else None
    del model
    job.model.release()
    fitter = _GroupFitter(job.kernels, finder, job.lossy)
    for layer in range(len(sample.shapes)):
        for excerpt in sample.excerpts(layer):
            fitter.add(layer, excerpt)
    return Fit(sample, *(fitter.lossy(job.track, weighting) if job.lossy else fitter.lossless(job.track, False)))


class _ModelWeighting:
    """A weighting that runs the model sees whole layers. This narrows it to groups."""

    def __init__(self, job: Calibration, whole: SpreadFitter) -> None:
        weighed = TransformFitter(job.kernels, job.model.loaded, whole, job.track, job.weighting, chained=False)
        self._whole, self._roots, self._importance = whole, weighed.roots, weighed.importance

    def root(self, layer: int, index: int, channels: Tensor) -> Tensor:
        """It gives errors in a group's channels the cost that they have in the whole layer."""
        rows = self._roots[layer][self._places(layer, index, channels)] * (channels >= 0)[:, None]
        cost = rows @ rows.T
        return regression.factor(cost / cost.diagonal().mean(), 1e-6) * cost.diagonal().mean().sqrt()

    def step_tensors(self, layer: int, index: int, channels: Tensor) -> dict[str, Tensor]:
        if not self._importance:
            return {}
        rows, importance = self._importance
        x = self._whole.residual(layer)[rows][:, self._places(layer, index, channels)] * (channels >= 0)
        return transform_fit.step_tensors(self._whole.kernels, x, importance[layer])

    def _places(self, layer: int, index: int, channels: Tensor) -> Tensor:
        """Where a group's channels are in its layer's coding order."""
        shape, order = self._whole.sample.shapes[layer], self._whole.orders[layer].channels
        keys, values = order.argsort()[-shape.channels :].tensor_split([shape.key_channels])
        parts = groups_of(shape)[index].of(keys.view(shape.key_heads, 1, -1), values.view(shape.value_heads, 1, -1))
        return torch.cat([part.flatten() for part in parts])[channels]


class _GroupFitter:
    def __init__(self, kernels: Kernels, finder: RopeFinder, lossy: bool) -> None:
        self._kernels, self._finder, self._keeps_first_layer = kernels, finder, not lossy
        self._shapes: dict[int, Shape] = {}
        self._rows = Counter[int]()  # By layer.
        self._kept: dict[int, list[Excerpt]] = {}  # The first layer's, by group.
        self._sums: dict[tuple[int, int], RunningSums] = {}  # By layer and group.

    def add(self, layer: int, excerpt: Excerpt) -> None:
        (shape,), usable = excerpt.shapes, excerpt.held[0] & (excerpt.positions > 0)
        self._shapes[layer] = shape
        self._rows[layer] += int(usable.sum())
        for index, group in enumerate(groups_of(shape)) if usable.any() else ():
            rows = dataclasses.replace(excerpt, layers=[group.of(*excerpt.layers[0])]).select(usable)
            if layer or not self._keeps_first_layer:
                self._sums.setdefault((layer, index), RunningSums(self._kernels, self._finder)).add(rows)
            elif sum(map(len, kept := self._kept.setdefault(index, []))) < _FIRST_LAYER_ROWS:
                kept.append(rows)

    def lossless(self, track: Progress, keep_tokens: bool) -> CacheFit:
        layers = [layer for layer in sorted(self._shapes) if self._rows[layer] >= FEWEST_ROWS]
        self._sums = {key: sums for key, sums in self._sums.items() if key[0] in layers}
        groups = [
            fit_first_layer(fitter_for(self._kernels, self._finder, Sample(self._kept.pop(index))), keep_tokens)
            for index in sorted(self._kept)
            if 0 in layers
        ]
        for _, mean, covariance, fitter in self._finished(track):
            means = mean.expand(len(fitter.sample.tokens), -1)
            groups.append({"mean": mean} | fitter.fit(0, means, fitter.residual(0, means), covariance=covariance))
        return CacheFit(self._tensors(groups) | list_layers(layers, len(self._shapes)), TAIL)

    def lossy(self, track: Progress, weighting: _ModelWeighting | None = None) -> CacheFit:
        """Without a `weighting`, errors are weighed by their heads' variances."""
        finished, groups = list(self._finished(Progress(False))), []
        roots = [
            weighting.root(*key, fitter.orders[0].channels)
            if weighting
            else transform_fit.variance_root(covariance.diagonal(), fitter.orders[0].channels, fitter.sample.shapes[0])
            for key, _, covariance, fitter in finished
        ]
        step = transform_fit.reference_step([covariance for _, _, covariance, _ in finished], roots)
        for _ in track(range(len(finished)), "Calibrating: fitting the layers"):
            (key, mean, covariance, fitter), root = finished.pop(0), roots.pop(0)
            fitted = self._kernels, covariance, root / step, fitter.residual(0) - mean
            tensors = transform_fit.transform_tensors(*fitted)
            tensors |= transform_fit.fixed_tensors(*fitted, fitter.orders[0].channels, fitter.sample.shapes[0])
            tensors |= weighting.step_tensors(*key, fitter.orders[0].channels) if weighting else {}
            groups.append(tensors | {"mean": mean, "spread": torch.ones_like(mean), **vars(fitter.orders[0])})
        values = sum(shape.channels for shape in self._shapes.values())
        tables = transform_fit.rate_tables([group["scales"] for group in groups], values)
        return CacheFit(self._tensors(groups) | tables, transform_fit.TAIL)

    def _finished(self, track: Progress) -> Iterator[tuple[tuple[int, int], Tensor, Tensor, SpreadFitter]]:
        for key in track(sorted(self._sums), "Calibrating: fitting the layers"):
            yield key, *self._sums.pop(key).finish()

    def _tensors(self, groups: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        tensors = self._finder.rotary.tensors()
        for index, group in enumerate(groups):
            tensors |= prefixed(index, group)
        return tensors
