"""Fitting `sibling`, on the same texts behind two different headers."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.calibration.chain import Chain
from kvdelta.calibration.rotary import Order
from kvdelta.calibration.sample import Sample
from kvdelta.calibration.spread import Fit, SpreadFitter
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.parts import Rotary
from kvdelta.profile import Profile, prefixed
from kvdelta.progress import Progress


class Pairs(NamedTuple):
    ours: list[Tensor]
    theirs: list[Tensor]
    partner: Tensor  # For each of our tokens, end to end, its row among theirs. -1 in a header.


def pair_up(windows: list[Tensor]) -> Pairs:
    """A header is the start of another window."""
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


def fit_sibling(
    kernels: Kernels, linear: Profile, ours: Sample, theirs: Sample, partner: Tensor, track: Progress
) -> Fit:
    """The result holds a copy of `linear`, for the tokens that have no partner."""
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
    return Fit(tensors, info.tail, info.embedding)
