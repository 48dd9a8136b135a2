"""Predictive transform coding: the residual, weighted by its effect on the model and turned to its principal
components, is quantised with one step and entropy-coded.

A whole number `q` travels as the bf16 word for `192 + q`, whose last place is 1, so the exact coder serves here too.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvdelta.format.frame import damaged
from kvdelta.kernels.interface import (
    BLOCK,
    MAX_LANES,
    Activations,
    Batch,
    Coder,
    Kernels,
    Matrix,
    Product,
    Stream,
)
from kvdelta.kernels.reference.rows import clean
from kvdelta.predictors.lossy.base import Quantiser, Target
from kvdelta.predictors.span import lanes_for
from kvdelta.profiles.parts import independent_model, read_matrix
from kvdelta.profiles.profile import Profile, Tensors, malformed

QPS = 256
MIDDLE = 128  # Scales and steps are indices: 16 to an octave, with this one for 1.
DEAD_ZONE = 0.125
DROPPED = MIDDLE - 42  # A block whose scales, in steps, are all below this is not coded.
_OFFSET = 192.0
_GAINS = 64  # A block's scales are raised by `2 * (gain - 32)` indices.
_REACH = 24  # How far the rate control may move from its first guess.


def from_index(index: Tensor) -> Tensor:
    """A float's bits are a piecewise linear logarithm."""
    return (((index.int() - MIDDLE) << 19) + (127 << 23)).view(torch.float32)


def quantize(components: Tensor) -> Tensor:
    """The words for components that are measured in steps."""
    x = clean(components).clamp(-(2.0**14), 2.0**14)
    return ((x.abs() - DEAD_ZONE).round().copysign(x) + _OFFSET).bfloat16()


def whole_numbers(words: Tensor) -> Tensor:
    return words.float() - _OFFSET


class _Layer(NamedTuple):
    analysis: Matrix
    synthesis: Matrix
    scales: Tensor  # int32 [width], falling.


class _Live(NamedTuple):
    """A layer's first components: those that are worth coding at one qp."""

    analysis: Product
    synthesis: Product
    coder: Coder
    scales: Tensor  # int32 [blocks, BLOCK]
    expected: Tensor  # int64 [gains, blocks]: the sum of a token's sizes in a block, in 4096ths.
    inverse: Tensor
    step: Tensor


def read_layer(tensors: Tensors, width: int) -> _Layer:
    matrices = (
        read_matrix(tensors.under(name), tensors.under(name), width, width, 1) for name in ("analysis", "synthesis")
    )
    return _Layer(next(matrices), next(matrices), tensors.get("scales", width, dtype=torch.int32).clamp(-1024, 1024))


class Transform(Quantiser):
    name, fitted, on_gpu = "transform", True, True

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        if profile is None:
            raise damaged("its quantiser has no profile")
        tensors, self._kernels, self._tail = profile.tensors(kernels.device), kernels, profile.info.tail
        self._rates: list[float] = tensors.get("rates", QPS).tolist()
        self._sizes = tensors.get("sizes", QPS, dtype=torch.int32).long()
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

    def encode(self, target: Target, residual: Tensor) -> list[bytes]:
        live = self._live(target.layer, target.qp)
        words = quantize(live.analysis(residual) * live.inverse)
        whole = whole_numbers(words)
        running = torch.nn.functional.pad(whole.abs().unflatten(1, (-1, BLOCK)).sum(2).long().cumsum(0), (0, 0, 1, 0))
        bounds = torch.tensor(target.bounds, device=words.device)
        seen = running[bounds].diff(dim=0) * 4096 // bounds.diff()[:, None]
        gains = (live.expected < seen[:, None]).sum(1).clamp(max=_GAINS - 1)
        lanes = lanes_for(words.shape[1] // 2)
        streams, _ = live.coder.encode(_batch(live, words, gains, target.bounds), lanes)
        _restore(live, whole, target.mean)
        return [bytes([lanes // BLOCK, *note]) + stream for note, stream in zip(gains.tolist(), streams, strict=True)]

    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> None:
        if not 0 < target.qp < QPS:
            raise damaged("a chunk's step is impossible")
        live = self._live(target.layer, target.qp)
        blocks = live.coder.model.blocks
        if any(
            len(s) <= blocks or not 0 < s[0] * BLOCK <= MAX_LANES or max(s[1 : 1 + blocks]) >= _GAINS for s in streams
        ):
            raise damaged(f"a stream of layer {target.layer} is malformed")
        gains = torch.from_numpy(np.array([list(s[1 : 1 + blocks]) for s in streams])).to(target.mean.device)
        words = target.mean.new_empty(target.bounds[-1], blocks * BLOCK, dtype=torch.bfloat16)
        coded = [Stream(s[0] * BLOCK, s[1 + blocks :]) for s in streams]
        intact, seen = live.coder.decode(_batch(live, words, gains, target.bounds), coded)
        if not intact:
            raise damaged(f"layer {target.layer} does not decode")
        _restore(live, seen.residual, target.mean)

    def _prepare(self, index: int, qp: int) -> _Live:
        scales = (self._layers[index].scales - qp + MIDDLE).view(-1, BLOCK)
        blocks = max(int((scales[:, 0] > DROPPED).sum()), 1)
        raised = _raised(scales[:blocks], torch.arange(_GAINS, device=scales.device)[:, None])
        step = from_index(torch.tensor(qp))
        return _Live(
            *self._products(index, blocks),
            scales[:blocks],
            self._sizes[raised].sum(2),
            (torch.ones_like(step) / step).to(scales.device),
            step.to(scales.device),
        )

    def _narrow(self, index: int, blocks: int) -> tuple[Product, Product, Coder]:
        (analysis, synthesis, scales), count = self._layers[index], blocks * BLOCK
        rows = {name: getattr(analysis, name)[:count] for name in ("weights", "scale", "bias")}
        columns = {name: getattr(synthesis, name)[..., :count].contiguous() for name in ("weights", "centre", "gain")}
        order = torch.arange(count, dtype=torch.int32, device=scales.device)
        model = independent_model(order, torch.full_like(order[::BLOCK], -1), self._tail)
        return (
            self._kernels.product(dataclasses.replace(analysis, outputs=count, **rows)),
            self._kernels.product(dataclasses.replace(synthesis, **columns)),
            self._kernels.coder(model),
        )


def _raised(scales: Tensor, gains: Tensor) -> Tensor:
    return (scales + (2 * gains[:, :, None] - _GAINS)).clamp(0, QPS - 1)


def _batch(live: _Live, words: Tensor, gains: Tensor, bounds: Sequence[int]) -> Batch:
    tokens, count = words.shape
    spread = from_index(_raised(live.scales, gains)).square().flatten(1)
    mean = spread.new_full((1, count), _OFFSET).expand(tokens, -1)
    none = mean[:, :0]
    keys, values = words[None].chunk(2, 2)
    return Batch(keys, values, mean[0], mean, spread, none, none, none.T.int(), bounds)


def _restore(live: _Live, whole: Tensor, mean: Tensor) -> None:
    rows = live.synthesis.prepare(whole)
    live.synthesis.multiply(Activations(rows.whole, rows.scale * live.step), mean)
