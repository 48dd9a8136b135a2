"""The `fixed` quantiser: transform coding at fixed widths, which attention can read in place.

It is larger than `adaptive` at equal quality. Keys and values are each rotated to their own weighted principal
components. A component has the same number of bits in every token, and a token has one scale for its keys and one for
its values. `kernels.codes` gives a stream's layout.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.errors import ProfileError
from kvdelta.format.frame import CHUNK_TOKENS, damaged
from kvdelta.kernels import codes
from kvdelta.kernels.codes import Planes
from kvdelta.kernels.interface import Activations, Intact, Kernels, Matrix, Product, by_chunk, chunk_of_rows
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.tasks import Task, done
from kvdelta.predictors.lossy.base import ResidualQuantiser, Target
from kvdelta.predictors.lossy.transform import QPS, from_index, to_index
from kvdelta.profiles.parts import key_value_places, read_matrix
from kvdelta.profiles.profile import Profile, Tensors

HALVES = ("keys", "values")
# These two tables are for a Gaussian component, by its width from 1 bit on. The first says by how many indices its
# scale must exceed qp to earn that bit. The second is half of its best step, as a share of its scale.
_THRESHOLDS = (-19, -8, 5, 18, 32, 45)
_HALF_STEPS = (0.797, 0.498, 0.293, 0.168, 0.094, 0.052)
# The scales that the encoder tries for a token, in indices above its mean size. The wider ones are for outliers.
_TRIED_SCALES = (2, 5, 8, 13, 20, 28, 36, 46, 60)
# The first components have heavy tails, in just the tokens that attention reads most. So their steps are wider.
_HEADROOM = (3.0, 2.0, 1.5, 1.5)
_MEAN_UNIT = 1 / 32  # A chunk's mean is stored in these fractions of each channel's deviation.


class Half(NamedTuple):
    """The keys or the values of a group, at one qp."""

    planes: Planes
    places: Array  # Where each of its channels is in the coding order.
    unit: Array  # The unit of a chunk's mean, for each channel.
    analysis: Product
    scales: Array  # The scale of each component that gets any bits.
    half_steps: Array
    synthesis: Matrix  # From codes, which count half steps, back to the residual.
    restore: Product


class _Fitted(NamedTuple):
    """The keys or the values of a group, as the profile has them for every qp."""

    places: Array
    analysis: Matrix
    synthesis: Matrix
    scales: Array  # int32 indices, falling.


def _read(tensors: Tensors, places: Array) -> _Fitted:
    count = len(places)
    analysis, synthesis = (read_matrix(tensors.under(name), count, count) for name in ("analysis", "synthesis"))
    scales = arrays.to_host(tensors.get("scales", count, dtype=np.int32)).clip(-QPS, 2 * QPS)
    return _Fitted(places, analysis, synthesis, scales)


def _planes(scales: Array, qp: int) -> Planes:
    """Choose the components' widths for a qp, eight components at a time. Those left over get no bits."""
    sizes = np.minimum.accumulate(scales[: len(scales) // 8 * 8].reshape(-1, 8).sum(1))
    counts = [8 * int((sizes > 8 * (qp + threshold)).sum()) for threshold in _THRESHOLDS]
    counts[-1] = min(counts[-1], codes.WIDEST_COMPONENTS)
    return Planes((max(counts[0], 8 * bool(len(sizes))), *counts[1:]))


class Fixed(ResidualQuantiser):
    name = "fixed"
    fitted = on_gpu = fixed_rate = True

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        if profile is None:
            raise damaged("its quantiser has no profile")
        tensors, self._kernels, self._shapes = profile.tensors(kernels.device), kernels, profile.info.shapes
        if "0.keys.scales" not in tensors:
            raise ProfileError("This profile has no fixed-width codes. Calibrate layerwise-lossy again.")
        self.tensors, self._fitted = tensors, []
        for index, shape in enumerate(self._shapes):
            channels = tensors.under(index).get("channels", None, dtype=np.int32)
            halves = zip(HALVES, key_value_places(arrays.to_host(channels), shape), strict=True)
            self._fitted.append(
                [_read(tensors.under(index).under(name), arrays.to_device(at, kernels.device)) for name, at in halves]
            )
        self.halves = functools.lru_cache(2 * len(self._shapes))(self._prepare)
        self._rate = functools.cache(self._bits_per_value)

    def qp_for(self, bits: float) -> int:
        """Return the finest qp that takes no more than this many bits per value."""
        return bisect.bisect_left(range(QPS - 1), -bits, 1, key=lambda qp: -self._rate(qp))

    def encode(self, target: Target, residual: Array) -> Task[list[bytes]]:
        counts, parts = _counts(target), []
        for half in self.halves(target.layer, target.qp):
            x = clean(np.take(residual, half.places, 1))
            whole = np.rint((x * (256.0 / half.unit)).clip(-(2.0**20), 2.0**20)).astype(np.int64)
            sums = np.concatenate([run.sum(1) for run in by_chunk(whole, target.bounds)])
            means = ((sums // counts[:, None] + 128) >> 8).clip(-127, 127)
            centred = x - _token_means(half, means, target)
            parts.append((means, *_quantise(half, clean(half.analysis(centred)[:, : len(half.scales)]))))
        (key_means, keys, key_scales), (value_means, values, value_scales) = parts
        means = np.concatenate([key_means, value_means], 1).astype(np.int8)
        rows = np.concatenate([keys, values, key_scales, value_scales], 1)
        self._restore(target, means, rows)
        pairs = zip(arrays.to_host(means), np.split(arrays.to_host(rows), target.bounds[1:-1]), strict=True)
        return done([mean.tobytes() + its_rows.tobytes() for mean, its_rows in pairs])

    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]:
        layout = self.checked_layout(target.layer, target.qp, streams, target.bounds)
        self._restore(target, *(arrays.to_device(part, target.mean.device) for part in layout.read(streams)))
        return done(True)

    def checked_layout(
        self, index: int, qp: int, streams: Sequence[bytes | memoryview], bounds: Sequence[int]
    ) -> codes.Layout:
        """Return the layout of a group's streams, having checked that they have the sizes that it implies."""
        if not 0 < qp < QPS:
            raise damaged("a chunk's step is impossible")
        keys, values = self.halves(index, qp)
        layout = codes.Layout(self._shapes[index].channels, keys.planes, values.planes)
        if list(map(len, streams)) != [layout.size(last - first) for first, last in itertools.pairwise(bounds)]:
            raise damaged(f"a stream of layer {index} is malformed")
        return layout

    def _layout(self, index: int, qp: int) -> codes.Layout:
        keys, values = (_planes(each.scales, qp) for each in self._fitted[index])
        return codes.Layout(self._shapes[index].channels, keys, values)

    def _bits_per_value(self, qp: int) -> float:
        size = sum(self._layout(index, qp).size(CHUNK_TOKENS) for index in range(len(self._shapes)))
        return 8 * size / CHUNK_TOKENS / sum(shape.channels for shape in self._shapes)

    def _prepare(self, index: int, qp: int) -> list[Half]:
        halves = [self._narrow(fitted, _planes(fitted.scales, qp)) for fitted in self._fitted[index]]
        return arrays.shareable(halves, self._kernels.device)

    def _narrow(self, fitted: _Fitted, planes: Planes) -> Half:
        """Return a half with only the components that `planes` gives bits to, and their steps in its synthesis."""
        (places, analysis, synthesis, indices), kernels, count = fitted, self._kernels, planes.components
        scales = from_index(indices[:count])
        headroom = np.array([*_HEADROOM, *[1.0] * count][:count], FP32)
        half_steps = arrays.to_device(
            scales * np.array(_HALF_STEPS, FP32)[planes.widths() - 1] * headroom, kernels.device
        )
        width = planes.padded
        gain = arrays.padded_with_zeros(synthesis.gain[:count] * half_steps, 0, after=width - count)
        whole, scale = kernels.quantize(synthesis.weights[:, :width].astype(FP32) * synthesis.scale[:, None], gain, 1)
        matrix = dataclasses.replace(synthesis, weights=whole, scale=scale, centre=gain * 0.0, gain=gain)
        unit = _MEAN_UNIT / analysis.gain[: len(places)].clip(2.0**-30, 2.0**30)
        forwards, backwards = kernels.product(analysis), kernels.product(matrix)
        return Half(
            planes, places, unit, forwards, arrays.to_device(scales, kernels.device), half_steps, matrix, backwards
        )

    def _restore(self, target: Target, means: Array, rows: Array) -> None:
        halves = self.halves(target.layer, target.qp)
        keys = halves[0]
        by_half = means[:, : len(keys.places)], means[:, len(keys.places) :]
        packed = rows[:, : keys.planes.nbytes], rows[:, keys.planes.nbytes : -2]
        for half, mean, bits, scale in zip(halves, by_half, packed, (rows[:, -2], rows[:, -1]), strict=True):
            restored = half.restore.multiply(Activations(half.planes.unpack(bits), from_index(scale)))
            target.mean[:, half.places] += restored + _token_means(half, mean, target)


def _counts(target: Target) -> Array:
    return arrays.to_device(np.diff(target.bounds), target.mean.device)


def _token_means(half: Half, means: Array, target: Target) -> Array:
    """Return for each token the mean of its chunk."""
    return (means.astype(FP32) * half.unit)[arrays.to_device(chunk_of_rows(target.bounds), means.device)]


def _quantise(half: Half, components: Array) -> tuple[Array, Array]:
    """Return each token's packed codes and its scale, which is the best of `_TRIED_SCALES`.

    The sums are of whole numbers, so that every machine picks the same scale.
    """
    on_device = functools.partial(arrays.to_device, device=components.device)
    sizes = np.rint((abs(components) * (256.0 / half.scales)).clip(max=2.0**22)).astype(np.int64).sum(1, keepdims=True)
    usual = to_index((sizes + 1).astype(FP32) / (256.0 * max(len(half.scales), 1)))
    tried = (usual + on_device(np.array(_TRIED_SCALES, np.int32))[:, None, None]).clip(0, QPS - 1)
    steps = from_index(tried) * half.half_steps * 2.0
    levels = on_device((1 << half.planes.widths()).astype(FP32))
    cells = np.minimum(np.floor(components / steps + levels * 0.5).clip(min=0.0), levels - 1.0)
    error_unit = from_index(usual.clip(0, QPS - 1)) * half.scales[-1:]
    errors = (components - (cells - (levels - 1.0) * 0.5) * steps) / error_unit
    costs = np.rint((errors * errors * 64.0).clip(max=2.0**30)).astype(np.int64).sum(2)
    # Adding each scale's index breaks ties alike on every device.
    best = (costs * len(tried) + on_device(np.arange(len(tried)))[:, None]).argmin(0), on_device(np.arange(len(usual)))
    return half.planes.pack(cells[best].astype(np.int32)), tried[best].astype(np.uint8)
