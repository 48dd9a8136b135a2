"""Predictive transform coding: the residual, weighted by its effect on the model and turned to its principal
components, is quantised with one step and entropy-coded.

A whole number `q` travels as the bf16 element for `192 + q`, whose last place is 1, so the exact coder serves here too.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvdelta.format.frame import damaged
from kvdelta.kernels.interface import (
    BLOCK,
    MAX_LANES,
    Coder,
    Intact,
    Kernels,
    LayerSlice,
    Matrix,
    Product,
    Stream,
)
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.tasks import Task, call
from kvdelta.predictors.lossy.base import Quantiser, Target
from kvdelta.predictors.span import constant, lanes_for
from kvdelta.profiles.parts import independent_model, read_matrix
from kvdelta.profiles.profile import Profile, Tensors, malformed

QPS = 256
MIDDLE = 128  # Scales and steps are indices: 16 to an octave, with this one for 1.
_OFFSET = 192.0
GAINS = 64  # A block's scales are raised by `2 * (gain - 32)` indices.
_REACH = 24  # How far the rate control may move from its first guess.


def from_index(index: Tensor) -> Tensor:
    """A float's bits are a piecewise linear logarithm."""
    return (((index.int() - MIDDLE) << 19) + (127 << 23)).view(torch.float32)


def to_index(scale: Tensor) -> Tensor:
    return ((scale.float().view(torch.int32) - (127 << 23) + (1 << 18)) >> 19) + MIDDLE


def whole_numbers(elements: Tensor) -> Tensor:
    return elements.float() - _OFFSET


class _Layer(NamedTuple):
    analysis: Matrix
    synthesis: Matrix
    scales: Tensor  # int32 [width], falling.


class Live(NamedTuple):
    """A layer's first components: those that are worth coding at one qp. Its tensors are on the host."""

    analysis: Product
    synthesis: Product
    coder: Coder
    scales: Tensor  # int32 [blocks, BLOCK]
    expected: Tensor  # int64 [gains, blocks]: the sum of a token's sizes in a block, in 4096ths.
    inverse: float
    step: float


def read_layer(tensors: Tensors, width: int) -> _Layer:
    matrices = (
        read_matrix(tensors.under(name), tensors.under(name), width, width, 1) for name in ("analysis", "synthesis")
    )
    scales = tensors.get("scales", width, dtype=torch.int32).cpu().clamp(-1024, 1024)
    return _Layer(next(matrices), next(matrices), scales)


class Transform(Quantiser):
    name, fitted, on_gpu = "transform", True, True
    replaced_by: ClassVar[str | None] = "adaptive"
    rates_name: ClassVar[str] = "rates"  # The profile's table of the rate that each qp should reach.
    scaled_rows: ClassVar[bool] = False  # Whether each row has a byte that sets its own step and scale.
    dropped: ClassVar[int] = MIDDLE - 42  # A block whose scales, in steps, are all below this is not coded.
    dead_zone: ClassVar[float] = 0.125  # How far towards zero a component is moved before it is rounded.

    @classmethod
    def quantize(cls, components: Tensor) -> Tensor:
        """The elements for components that are measured in steps."""
        x = clean(components).clamp(-(2.0**14), 2.0**14)
        return ((x.abs() - cls.dead_zone).round().copysign(x) + _OFFSET).bfloat16()

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        if profile is None:
            raise damaged("its quantiser has no profile")
        tensors, self._kernels, self._tail = profile.tensors(kernels.device), kernels, profile.info.tail
        self._tensors = tensors
        self._rates: list[float] = tensors.get(self.rates_name, QPS).tolist()
        self._sizes = tensors.get("sizes", QPS, dtype=torch.int32).cpu().long()
        if not all(math.isfinite(rate) and rate > 0 for rate in self._rates):
            raise malformed("its rates are impossible")
        self._layers = [
            read_layer(tensors.under(index), len(tensors.under(index).get("channels", None, dtype=torch.int32)))
            for index in range(len(profile.info.shapes))
        ]
        self._live = functools.lru_cache(64 * len(self._layers))(self._prepare)
        self._products = functools.cache(self._narrow)

    def qp_for(self, bits: float) -> int:
        return min(range(1, QPS), key=lambda qp: abs(self._rates[qp] - bits))

    def correct(self, qp: int, reached: float, wanted: float) -> int:
        """A better guess, given the rate that one reached. A few tokens are mostly overhead, which no step removes."""
        first = self.qp_for(wanted)
        return min(max(self.qp_for(self._rates[qp] * wanted / reached), first - _REACH), first + _REACH)

    def encode(self, target: Target, residual: Tensor) -> Task[list[bytes]]:
        live = self._live(target.layer, target.qp)
        elements = self.quantize(live.analysis(residual) * live.inverse)
        whole = whole_numbers(elements)
        running = torch.nn.functional.pad((yield from block_sizes(whole)).cumsum(0), (0, 0, 1, 0))
        bounds = torch.tensor(target.bounds)
        seen = running[bounds].diff(dim=0) * 4096 // bounds.diff()[:, None]
        gains = (live.expected < seen[:, None]).sum(1).clamp(max=GAINS - 1)
        streams = yield from write(live, elements, gains, target.bounds, [b""] * len(gains))
        yield from _restore(live, whole, target)
        return streams

    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]:
        live = self._checked(target)
        gains, _, coded = split(live, target, streams, [0] * len(streams))
        intact, whole = yield from read(live, target, coded, gains, target.bounds)
        yield from _restore(live, whole, target)
        return intact

    def _checked(self, target: Target) -> Live:
        if not 0 < target.qp < QPS:
            raise damaged("a chunk's step is impossible")
        return self._live(target.layer, target.qp)

    def _prepare(self, index: int, qp: int) -> Live:
        scales = (self._layers[index].scales - qp + MIDDLE).view(-1, BLOCK)
        blocks = max(int((scales[:, 0] > self.dropped).sum()), 1)
        raised = _raised(scales[:blocks], torch.arange(GAINS)[:, None])
        step = from_index(torch.tensor(qp))
        return Live(
            *self._products(index, blocks),
            scales[:blocks],
            self._sizes[raised].sum(2),
            float(torch.ones_like(step) / step),
            float(step),
        )

    def _narrow(self, index: int, blocks: int) -> tuple[Product, Product, Coder]:
        (analysis, synthesis, _), count = self._layers[index], blocks * BLOCK
        rows = {name: getattr(analysis, name)[:count] for name in ("weights", "scale", "bias")}
        columns = {name: getattr(synthesis, name)[..., :count].contiguous() for name in ("weights", "centre", "gain")}
        order = torch.arange(count, dtype=torch.int32, device=self._kernels.device)
        level_weights = order.new_zeros(blocks, self.scaled_rows + blocks)
        level_weights[:, : int(self.scaled_rows)] = 4096
        model = independent_model(order, torch.full_like(order[::BLOCK], -1), self._tail, level_weights)
        return (
            self._kernels.product(dataclasses.replace(analysis, outputs=count, **rows)),
            self._kernels.product(dataclasses.replace(synthesis, **columns)),
            self._kernels.coder(model),
        )


def block_sizes(whole: Tensor) -> Task[Tensor]:
    """int64 [rows, blocks], on the host: the sums of the whole numbers' sizes."""
    return call(whole.abs().unflatten(1, (-1, BLOCK)).sum(2).long().cpu)


def write(
    live: Live, elements: Tensor, gains: Tensor, bounds: Sequence[int], sides: list[bytes], levels: Tensor | None = None
) -> Task[list[bytes]]:
    """Each chunk's stream: its lanes, its gains, its side information and its coded elements."""
    lanes = lanes_for(elements.shape[1] // 2)
    streams, _ = yield from call(live.coder.encode, _layer_slice(live, elements, gains, bounds, levels), lanes, False)
    parts = zip(gains.tolist(), sides, streams, strict=True)
    return [bytes([lanes // BLOCK, *its_gains]) + side + stream for its_gains, side, stream in parts]


def split(
    live: Live, target: Target, streams: Sequence[bytes | memoryview], side_sizes: Sequence[int]
) -> tuple[Tensor, Tensor, list[Stream]]:
    """The streams' gains, their bytes of side information end to end, and their coded elements."""
    side = 1 + live.coder.model.blocks  # Where that starts.
    pairs = list(zip(streams, side_sizes, strict=True))
    if any(len(s) < side + size or not 0 < s[0] * BLOCK <= MAX_LANES or max(s[1:side]) >= GAINS for s, size in pairs):
        raise damaged(f"a stream of layer {target.layer} is malformed")
    gains, sides = (
        torch.from_numpy(np.frombuffer(b"".join(pieces), np.uint8).astype(np.int64))
        for pieces in ([s[1:side] for s in streams], [s[side : side + size] for s, size in pairs])
    )
    return gains.view(len(streams), -1), sides, [Stream(s[0] * BLOCK, s[side + size :]) for s, size in pairs]


def read(
    live: Live, target: Target, coded: list[Stream], gains: Tensor, bounds: Sequence[int], levels: Tensor | None = None
) -> Task[tuple[Intact, Tensor]]:
    """Whether the streams were sound, and the whole numbers."""
    elements = target.mean.new_empty(bounds[-1], live.scales.numel(), dtype=torch.bfloat16)
    intact, seen = yield from call(live.coder.decode, _layer_slice(live, elements, gains, bounds, levels), coded)
    return intact, seen.residual


def _raised(scales: Tensor, gains: Tensor) -> Tensor:
    return (scales + (2 * gains[:, :, None] - GAINS)).clamp(0, QPS - 1)


def _layer_slice(
    live: Live, elements: Tensor, gains: Tensor, bounds: Sequence[int], levels: Tensor | None
) -> LayerSlice:
    tokens, count = elements.shape
    spread = from_index(_raised(live.scales, gains)).square().flatten(1)
    mean = constant(_OFFSET, (count,), elements.device).expand(tokens, -1)
    none = mean[:, :0]
    keys, values = elements[None].chunk(2, 2)
    levels = torch.empty(0, tokens, dtype=torch.int32) if levels is None else levels
    return LayerSlice(keys, values, mean[0], mean, spread, none, none, levels, bounds)


def _restore(live: Live, whole: Tensor, target: Target) -> Task[None]:
    steps = torch.full((len(whole),), live.step, dtype=torch.float32)
    return call(live.synthesis.add_scaled, whole, steps, target.mean, target.bounds, False)
