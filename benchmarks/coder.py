"""`python -m benchmarks coder`: the entropy coder alone, beside constriction with a Gaussian for each symbol."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from kvdelta import kernels
from kvdelta.format.frame import chunk_bounds
from kvdelta.kernels.interface import BLOCK, LayerSlice, Stream
from kvdelta.predictors.span import lanes_for
from kvdelta.profiles.parts import independent_model
from kvdelta.tools.meters import measure

_TOKENS, _WIDTH = 256, 384


def _gaussian_values(tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return random means, a sigma for each channel, and values that are drawn from them."""
    generator = torch.Generator().manual_seed(0)
    mean, sigma = torch.randn(tokens, _WIDTH, generator=generator), torch.linspace(0.005, 0.02, _WIDTH)
    return mean, sigma, mean + sigma * torch.randn(tokens, _WIDTH, generator=generator)


def own_rate(threads: int) -> float:
    """Return how many values kvdelta's coder decodes in a second, with one chunk for each thread."""
    mean, sigma, true = _gaussian_values(_TOKENS * threads)
    keys, values = true.bfloat16()[None].chunk(2, 2)
    order, none, lanes = torch.arange(_WIDTH, dtype=torch.int32), mean[:, :0], lanes_for(_WIDTH)
    coder = kernels.host(kernels.select()).coder(independent_model(order, torch.full_like(order[::BLOCK], -1), 16))
    spread, bounds = sigma.square().expand(threads, -1), chunk_bounds(0, len(mean))
    batch = LayerSlice(keys, values, torch.ones(_WIDTH), mean, spread, none, none, none.T.int(), bounds)
    streams = [Stream(lanes, data) for data in coder.encode(batch, lanes)[0]]
    empty = dataclasses.replace(batch, keys=torch.empty_like(keys), values=torch.empty_like(values))
    return mean.numel() / measure(lambda: coder.decode(empty, streams), 50).seconds


def values_per_second() -> dict[str, float]:
    import constriction

    mean, sigma, true = _gaussian_values(_TOKENS)
    means, sigmas = ((x * 256).flatten().double().numpy() for x in (mean, sigma.expand_as(mean)))
    family = constriction.stream.model.QuantizedGaussian(-2048, 2048)
    encoder = constriction.stream.stack.AnsCoder()
    encoder.encode_reverse((true * 256).round().flatten().numpy().astype(np.int32), family, means, sigmas)
    data = encoder.get_compressed()
    theirs = measure(lambda: constriction.stream.stack.AnsCoder(data).decode(family, means, sigmas), 20)
    return {"kvdelta": own_rate(1), "constriction": mean.numel() / theirs.seconds}
