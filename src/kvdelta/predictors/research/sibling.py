"""The `sibling` predictor, which codes tokens that another cache also holds as an exact delta against its rows.

That cache is the *reference*. Its keys are de-rotated from their own positions, and a chain of maps like `linear`'s
predicts each layer's difference from those of the earlier layers. A chunk with no reference is coded by `linear`.
"""

import functools
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.fitting.chain import Chain
from kvdelta.fitting.job import Calibration, Fit
from kvdelta.fitting.rotary import Order
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.format.frame import Chunk, Prediction, damaged
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.models.model import ModelFinder
from kvdelta.predictors.base import SpanCoder
from kvdelta.predictors.linear import Linear, Link, follow, read_chain
from kvdelta.predictors.span import Expectation, Span, units
from kvdelta.profiles.parts import Rotary, derotated, independent_model
from kvdelta.profiles.profile import Profile, prefixed


def _aligned(chunk: Chunk, cache: KVCache) -> KVCache:
    other: KVCache | None = chunk.reference
    start = chunk.reference_at or 0
    stop = start + chunk.stop - chunk.start
    if not other or other.shapes != cache.shapes or stop > other.stop or max(other.firsts) > start:
        raise damaged(f"tokens {chunk.start} to {chunk.stop} lie outside their reference")
    return other.slice(start, stop)


class Sibling(Linear):
    name, on_gpu, quantisers, lossy_fit, takes_reference = "sibling", False, (), None, True
    calibration_tokens, takes_memory, fits_on_caches = 16384, False, False

    @classmethod
    def fit(cls, job: Calibration) -> Fit:
        """Fit on pairs of sequences that hold the same text after two different prefixes."""
        pairs = _pair_up(job.windows)
        ours, theirs = job.sample(pairs.ours), job.sample(pairs.theirs)
        return _fit(job.kernels, job.other_fit(Linear.name), ours, theirs, pairs.partner, job.track)

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        super().__init__(kernels, profile, find_model)
        self._deltas = read_chain(kernels, self._tensors.under("delta"), profile.info, len(self._rotary.columns), 0, 0)
        models = [link.coder.model for link in self._deltas]
        self._readers = [kernels.coder(independent_model(m.channels, m.rotation, m.tail)) for m in models]

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return functools.partial(self._choose, self._rotary.scaled(prediction.stretch))

    def _choose(self, rotary: Rotary, span: Span) -> Iterator[None]:
        return self._code(rotary, None, span) if span.chunks[0].reference_at is None else self._code_delta(rotary, span)

    def _code_delta(self, rotary: Rotary, span: Span) -> Iterator[None]:
        others = [_aligned(chunk, span.cache) for chunk in span.chunks]
        their_ropes = [rotary.for_coder(torch.arange(other.start, other.stop), other.dtype) for other in others]
        rope = rotary.for_coder(span.positions, span.cache.dtype)

        def code(index: int, link: Link, delta: Tensor) -> None:
            reader = self._readers[index]
            base = [
                derotated(
                    reader,
                    other.rows(index, other.start, other.stop),
                    units(other, index, reader.model.channels),
                    theirs,
                )
                for other, theirs in zip(others, their_ropes, strict=True)
            ]
            delta += span.code(index, Expectation(link.coder, torch.cat(base).add_(delta), link.spread, *rope))

        yield from follow(
            self._deltas, torch.zeros(len(span.tokens), len(self._deltas[0].spread), dtype=torch.float32), code
        )


class Pairs(NamedTuple):
    ours: list[Tensor]
    theirs: list[Tensor]
    partner: Tensor  # For each token of `ours`, concatenated: the index of its twin in `theirs`, or -1 within a prefix.


def _pair_up(windows: list[Tensor]) -> Pairs:
    """Put each window's text after two different prefixes, each cut from the start of a random window."""
    chance, ours, theirs, partners, rows = random.Random(0), [], [], [], 0
    for window in windows:
        longest = max(len(window) // 4, 1)
        text = window[longest:]
        mine, other = (chance.choice(windows)[: max(round(longest ** chance.uniform(0.3, 1)), 1)] for _ in range(2))
        ours.append(torch.cat([mine, text]))
        theirs.append(torch.cat([other, text]))
        partners += [torch.full_like(mine, -1), rows + len(other) + torch.arange(len(text))]
        rows += len(theirs[-1])
    return Pairs(ours, theirs, torch.cat(partners))


def _fit(kernels: Kernels, linear: Profile, ours: Sample, theirs: Sample, partner: Tensor, track: Progress) -> Fit:
    """Fit the chain of differences. The result includes a copy of `linear`'s tensors, for chunks with no reference."""
    known, info = linear.tensors(), linear.info
    tensors, rotary = known.all(), Rotary.read(known.under("rope"))
    orders = [Order(tensors[f"{layer}.channels"], tensors[f"{layer}.rotation"]) for layer in range(len(info.shapes))]
    ours.restrict(partner >= 0)
    fitter, reference = (SpreadFitter(kernels, sample, rotary, orders, info.tail) for sample in (ours, theirs))

    def base(layer: int) -> Tensor:
        return reference.residual(layer)[partner]

    width = len(orders[0].channels)
    hidden = tensors["0.map.weights"].shape[1]
    chain = Chain(
        kernels, ours, lambda j: fitter.residual(j, base(j)), torch.zeros(len(partner), width), width, hidden, None
    )
    for layer in track(range(len(orders)), "Calibrating: fitting the differences"):
        fitted = chain.predict(layer) if layer else {}
        mean = base(layer) + chain.mean(len(orders[layer].channels))
        residual = fitter.residual(layer, mean)
        tensors |= prefixed(f"delta.{layer}", fitted | fitter.fit(layer, mean, residual))
        chain.absorb(residual, residual)
    return Fit(ours, tensors, info.tail, info.embedding)
