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
import torch
from torch import Tensor

from kvdelta.errors import ProfileError
from kvdelta.format.frame import CHUNK_TOKENS, damaged
from kvdelta.kernels import codes
from kvdelta.kernels.codes import Planes
from kvdelta.kernels.interface import Activations, Intact, Kernels, Matrix, Product
from kvdelta.kernels.reference.rows import clean, divide
from kvdelta.kernels.tasks import Task, done
from kvdelta.predictors.lossy.base import Quantiser, Target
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
    places: Tensor  # Where each of its channels is in the coding order.
    unit: Tensor  # The unit of a chunk's mean, for each channel.
    analysis: Product
    scales: Tensor  # The scale of each component that gets any bits.
    half_steps: Tensor
    synthesis: Matrix  # From codes, which count half steps, back to the residual.
    restore: Product


class _Fitted(NamedTuple):
    """The keys or the values of a group, as the profile has them for every qp."""

    places: Tensor
    analysis: Matrix
    synthesis: Matrix
    scales: Tensor  # int32 indices, falling.


def _read(tensors: Tensors, places: Tensor) -> _Fitted:
    count = len(places)
    analysis, synthesis = (read_matrix(tensors.under(name), count, count) for name in ("analysis", "synthesis"))
    scales = tensors.get("scales", count, dtype=torch.int32).clamp(-QPS, 2 * QPS).cpu()
    return _Fitted(places, analysis, synthesis, scales)


def _planes(scales: Tensor, qp: int) -> Planes:
    """Choose the components' widths for a qp, eight components at a time. Those left over get no bits."""
    sizes = scales[: len(scales) // 8 * 8].view(-1, 8).sum(1).cummin(0).values
    counts = [8 * int((sizes > 8 * (qp + threshold)).sum()) for threshold in _THRESHOLDS]
    counts[-1] = min(counts[-1], codes.WIDEST_COMPONENTS)
    return Planes((max(counts[0], 8 * bool(len(sizes))), *counts[1:]))


class Fixed(Quantiser):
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
            channels = tensors.under(index).get("channels", None, dtype=torch.int32)
            halves = zip(HALVES, key_value_places(channels.cpu(), shape), strict=True)
            self._fitted.append([_read(tensors.under(index).under(name), at.to(kernels.device)) for name, at in halves])
        self.halves = functools.lru_cache(2 * len(self._shapes))(self._prepare)
        self._rate = functools.cache(self._bits_per_value)

    def qp_for(self, bits: float) -> int:
        """Return the finest qp that takes no more than this many bits per value."""
        return bisect.bisect_left(range(QPS - 1), -bits, 1, key=lambda qp: -self._rate(qp))

    def encode(self, target: Target, residual: Tensor) -> Task[list[bytes]]:
        counts, parts = _counts(target), []
        for half in self.halves(target.layer, target.qp):
            x = clean(residual.index_select(1, half.places))
            whole = (x * divide(256.0, half.unit)).clamp(-(2.0**20), 2.0**20).round().long()
            sums = torch.nn.functional.pad(whole.cumsum(0), (0, 0, 1, 0))[list(target.bounds)].diff(dim=0)
            means = ((sums // counts[:, None] + 128) >> 8).clamp(-127, 127)
            centred = x - _token_means(half, means, target)
            parts.append((means, *_quantise(half, clean(half.analysis(centred)[:, : len(half.scales)]))))
        (key_means, keys, key_scales), (value_means, values, value_scales) = parts
        means = torch.cat([key_means, value_means], 1).to(torch.int8)
        rows = torch.cat([keys, values, key_scales, value_scales], 1)
        self._restore(target, means, rows)
        pairs = zip(means.cpu().numpy(), np.split(rows.cpu().numpy(), target.bounds[1:-1]), strict=True)
        return done([mean.tobytes() + its_rows.tobytes() for mean, its_rows in pairs])

    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]:
        layout = self.checked_layout(target.layer, target.qp, streams, target.bounds)
        self._restore(target, *(part.to(target.mean.device) for part in layout.read(streams)))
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
        return [self._narrow(fitted, _planes(fitted.scales, qp)) for fitted in self._fitted[index]]

    def _narrow(self, fitted: _Fitted, planes: Planes) -> Half:
        """Return a half with only the components that `planes` gives bits to, and their steps in its synthesis."""
        (places, analysis, synthesis, indices), kernels, count = fitted, self._kernels, planes.components
        scales = from_index(indices[:count])
        headroom = torch.tensor([*_HEADROOM, *[1.0] * count][:count])
        half_steps = (scales * torch.tensor(_HALF_STEPS)[planes.widths() - 1] * headroom).to(kernels.device)
        width = planes.padded
        gain = torch.nn.functional.pad(synthesis.gain[:count] * half_steps, (0, width - count))
        whole, scale = kernels.quantize(synthesis.weights[:, :width].float() * synthesis.scale[:, None], gain, 1)
        matrix = dataclasses.replace(synthesis, weights=whole, scale=scale, centre=gain * 0.0, gain=gain)
        unit = divide(_MEAN_UNIT, analysis.gain[: len(places)].clamp(2.0**-30, 2.0**30))
        forwards, backwards = kernels.product(analysis), kernels.product(matrix)
        return Half(planes, places, unit, forwards, scales.to(kernels.device), half_steps, matrix, backwards)

    def _restore(self, target: Target, means: Tensor, rows: Tensor) -> None:
        halves = self.halves(target.layer, target.qp)
        by_half = means.split([len(half.places) for half in halves], 1)
        *packed, scales = rows.split([*(half.planes.nbytes for half in halves), 2], 1)
        for half, mean, bits, scale in zip(halves, by_half, packed, scales.T, strict=True):
            restored = half.restore.multiply(Activations(half.planes.unpack(bits), from_index(scale)))
            restored = restored + _token_means(half, mean, target)
            target.mean.index_copy_(1, half.places, target.mean.index_select(1, half.places) + restored)


def _counts(target: Target) -> Tensor:
    return torch.tensor(target.bounds, device=target.mean.device).diff()


def _token_means(half: Half, means: Tensor, target: Target) -> Tensor:
    """Return for each token the mean of its chunk."""
    return (means.float() * half.unit).repeat_interleave(_counts(target), 0, output_size=target.bounds[-1])


def _quantise(half: Half, components: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's packed codes and its scale, which is the best of `_TRIED_SCALES`.

    The sums are of whole numbers, so that every machine picks the same scale.
    """
    sizes = (components.abs() * divide(256.0, half.scales)).clamp(max=2.0**22).round().long().sum(1, keepdim=True)
    usual = to_index(divide((sizes + 1).float(), 256.0 * max(len(half.scales), 1)))
    tried = (usual + usual.new_tensor(_TRIED_SCALES)[:, None, None]).clamp(0, QPS - 1)
    steps = from_index(tried) * half.half_steps * 2.0
    levels = (1 << half.planes.widths()).to(components.device).float()
    cells = torch.minimum((components / steps + levels * 0.5).floor().clamp(min=0.0), levels - 1.0)
    error_unit = from_index(usual.clamp(0, QPS - 1)) * half.scales[-1:]
    errors = (components - (cells - (levels - 1.0) * 0.5) * steps) / error_unit
    costs = (errors * errors * 64.0).clamp(max=2.0**30).round().long().sum(2, keepdim=True)
    # Adding each scale's index breaks ties alike on every device.
    best = (costs * len(tried) + torch.arange(len(tried), device=costs.device)[:, None, None]).argmin(0, keepdim=True)
    return half.planes.pack(cells.take_along_dim(best, 0)[0].int()), tried.take_along_dim(best, 0)[0].to(torch.uint8)
