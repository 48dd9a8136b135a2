"""Fitting `layerwise`. Rows pass through once, and leave only each group's running sums and some held-out rows."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvdelta.cache import Shape
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.models.configs import frequency_sets
from kvdelta.predictors.alone import fit_first_layer
from kvdelta.predictors.lossy import transform_fit
from kvdelta.predictors.lossy.transform_fit import TransformFitter
from kvdelta.profiles.calibration import regression
from kvdelta.profiles.calibration.excerpts import Excerpt
from kvdelta.profiles.calibration.job import CacheCalibration, CacheFit, Calibration, Fit
from kvdelta.profiles.calibration.rope_finder import RopeFinder, fitter_for
from kvdelta.profiles.calibration.running import RunningSums
from kvdelta.profiles.calibration.sample import Sample
from kvdelta.profiles.calibration.spread import TAIL, SpreadFitter
from kvdelta.profiles.groups import Group, groups_of
from kvdelta.profiles.profile import prefixed

_FIRST_LAYER_ROWS = 16384  # A lossless fit compares these by token, so it keeps them whole.

# A layer's weighting, as `TransformFitter` has it: the channels in coding order, and the root.
_Weighting = tuple[Tensor, Tensor]


def fit_on_caches(job: CacheCalibration) -> CacheFit:
    fitter = _GroupFitter(job.kernels, RopeFinder(job.config.frequency_sets), job.lossy)
    for excerpt in job.excerpts:
        for layer in range(len(excerpt.layers)):
            fitter.add(layer, excerpt.of_layer(layer))
    return fitter.lossy(job.track) if job.lossy else fitter.lossless(job.track, job.keep_tokens)


def fit_on_model(job: Calibration) -> Fit:
    sample, model = job.sample(), job.model.loaded
    finder, weightings = RopeFinder(frequency_sets(model, model.config)), []
    if job.lossy:
        whole = fitter_for(job.kernels, finder, sample)
        roots = TransformFitter(job.kernels, model, whole, job.track, job.weighting, chained=False).roots
        weightings = [(order.channels, root) for order, root in zip(whole.orders, roots, strict=True)]
    del model
    job.model.release()
    fitter = _GroupFitter(job.kernels, finder, job.lossy)
    for layer in range(len(sample.shapes)):
        for excerpt in sample.excerpts(layer):
            fitter.add(layer, excerpt)
    return Fit(sample, *(fitter.lossy(job.track, weightings) if job.lossy else fitter.lossless(job.track, False)))


class _GroupFitter:
    def __init__(self, kernels: Kernels, finder: RopeFinder, lossy: bool) -> None:
        self._kernels, self._finder, self._keeps_first_layer = kernels, finder, not lossy
        self._shapes: dict[int, Shape] = {}
        self._kept: dict[int, list[Excerpt]] = {}  # The first layer's, by group.
        self._sums: dict[tuple[int, int], RunningSums] = {}  # By layer and group.

    def add(self, layer: int, excerpt: Excerpt) -> None:
        (shape,), usable = excerpt.shapes, excerpt.held[0] & (excerpt.positions > 0)
        self._shapes[layer] = shape
        for index, group in enumerate(groups_of(shape)) if usable.any() else ():
            rows = dataclasses.replace(excerpt, layers=[group.of(*excerpt.layers[0])]).select(usable)
            if layer or not self._keeps_first_layer:
                self._sums.setdefault((layer, index), RunningSums(self._kernels, self._finder)).add(rows)
            elif sum(map(len, kept := self._kept.setdefault(index, []))) < _FIRST_LAYER_ROWS:
                kept.append(rows)

    def lossless(self, track: Progress, keep_tokens: bool) -> CacheFit:
        groups = [
            fit_first_layer(fitter_for(self._kernels, self._finder, Sample(self._kept.pop(index))), keep_tokens)
            for index in sorted(self._kept)
        ]
        for _, mean, covariance, fitter in self._finished(track):
            means = mean.expand(len(fitter.sample.tokens), -1)
            groups.append({"mean": mean} | fitter.fit(0, means, fitter.residual(0, means), covariance=covariance))
        return CacheFit(self._tensors(groups), TAIL)

    def lossy(self, track: Progress, weightings: Sequence[_Weighting] = ()) -> CacheFit:
        """Without `weightings`, errors are weighed by their heads' variances."""
        finished, roots, groups = list(self._finished(Progress(False))), [], []
        for (layer, index), _, covariance, fitter in finished:
            channels, shape = fitter.orders[0].channels, self._shapes[layer]
            roots.append(
                _narrowed(weightings[layer], _in_layer(channels, groups_of(shape)[index], shape))
                if weightings
                else transform_fit.variance_root(covariance.diagonal(), channels, fitter.sample.shapes[0])
            )
        step = transform_fit.reference_step([covariance for _, _, covariance, _ in finished], roots)
        for _ in track(range(len(finished)), "Calibrating: fitting the layers"):
            (_, mean, covariance, fitter), root = finished.pop(0), roots.pop(0)
            tensors = transform_fit.transform_tensors(self._kernels, covariance, root / step, fitter.residual(0) - mean)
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


def _in_layer(channels: Tensor, group: Group, shape: Shape) -> Tensor:
    """A group's channels as its layer numbers them. Padding stays -1."""
    keys, values = torch.arange(shape.channels).tensor_split([shape.key_channels])
    parts = group.of(keys.view(shape.key_heads, 1, -1), values.view(shape.value_heads, 1, -1))
    return torch.cat([part.flatten() for part in parts])[channels].where(channels >= 0, -1)


def _narrowed(weighting: _Weighting, channels: Tensor) -> Tensor:
    """The root that gives errors in these channels the cost that they have in the whole layer."""
    order, root = weighting
    places = order.argsort()[int((order < 0).sum()) :]
    rows = root[places[channels]] * (channels >= 0)[:, None]
    cost = rows @ rows.T
    return regression.factor(cost / cost.diagonal().mean(), 1e-6) * cost.diagonal().mean().sqrt()
