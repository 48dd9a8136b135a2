"""Fitting `sibling`, on pairs of sequences that hold the same text after two different prefixes."""

import random
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.fitting.chain import Chain
from kvdelta.fitting.job import Fit
from kvdelta.fitting.model_job import Calibration
from kvdelta.fitting.rotary import Order
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.predictors.linear import Linear
from kvdelta.profiles.parts import Rotary
from kvdelta.profiles.profile import prefixed


class _Pairs(NamedTuple):
    ours: list[Array]
    theirs: list[Array]
    partner: Array  # For each token of `ours`, concatenated: the index of its twin in `theirs`, or -1 within a prefix.


def _pair_up(windows: list[Array]) -> _Pairs:
    """Put each window's text after two different prefixes, each cut from the start of a random window."""
    chance, ours, theirs, partners, rows = random.Random(0), [], [], [], 0
    for window in windows:
        longest = max(len(window) // 4, 1)
        text = window[longest:]
        own, other = (chance.choice(windows)[: max(round(longest ** chance.uniform(0.3, 1)), 1)] for _ in range(2))
        ours.append(np.concatenate([own, text]))
        theirs.append(np.concatenate([other, text]))
        partners += [np.full_like(own, -1), rows + len(other) + np.arange(len(text))]
        rows += len(theirs[-1])
    return _Pairs(ours, theirs, np.concatenate(partners))


def fit_on_model(job: Calibration) -> Fit:
    """Fit the chain of differences. The result includes a copy of `linear`'s tensors, for chunks with no reference."""
    pairs = _pair_up(job.windows)
    ours, theirs = job.sample(pairs.ours), job.sample(pairs.theirs)
    ours.restrict(pairs.partner >= 0)
    linear = job.other_fit(Linear.name)
    tensors, rotary, info = linear.tensors().all(), Rotary.read(linear.tensors().under("rope")), linear.info
    orders = [Order(tensors[f"{layer}.channels"], tensors[f"{layer}.rotation"]) for layer in range(len(info.shapes))]
    fitter, reference = (SpreadFitter(job.kernels, sample, rotary, orders, info.tail) for sample in (ours, theirs))

    def reference_rows(layer: int) -> Array:
        return reference.residual(layer).take(pairs.partner, 0)

    def difference(layer: int) -> Array:
        return fitter.residual(layer, reference_rows(layer))

    width, hidden = len(orders[0].channels), tensors["0.map.weights"].shape[1]
    chain = Chain(job.kernels, ours, difference, np.zeros((len(pairs.partner), width), FP32), width, hidden, None)
    for layer in job.track(range(len(orders)), "Calibrating: fitting the differences"):
        fitted = chain.predict(layer) if layer else {}
        mean = reference_rows(layer) + chain.mean(len(orders[layer].channels))
        residual = fitter.residual(layer, mean)
        tensors |= prefixed(f"delta.{layer}", fitted | fitter.fit(layer, mean, residual))
        chain.absorb(residual, residual)
    return Fit(ours, tensors, info.tail, info.embedding)
