"""The entropy coder alone, on one core, beside constriction with a Gaussian for each symbol."""

import dataclasses

import numpy as np
import torch

from kvdelta import kernels
from kvdelta.bench.meters import measure
from kvdelta.kernels.interface import BLOCK, Batch, Stream
from kvdelta.predictors.parts import independent_model

_TOKENS, _WIDTH = 256, 384


def values_per_second() -> dict[str, float]:
    import constriction

    generator = torch.Generator().manual_seed(0)
    mean, sigma = torch.randn(_TOKENS, _WIDTH, generator=generator), torch.linspace(0.005, 0.02, _WIDTH)
    noise = sigma * torch.randn(_TOKENS, _WIDTH, generator=generator)

    keys, values = (mean + noise).bfloat16()[None].chunk(2, 2)
    order = torch.arange(_WIDTH, dtype=torch.int32)
    coder = kernels.select().coder(independent_model(order, torch.full_like(order[::BLOCK], -1), 16))
    none = mean[:, :0]
    batch = Batch(keys, values, torch.ones(_WIDTH), mean, sigma.square()[None], none, none, none.T.int(), [0, _TOKENS])
    streams = [Stream(BLOCK, data) for data in coder.encode(batch, BLOCK)[0]]  # One chunk, and so one thread.
    empty = dataclasses.replace(batch, keys=torch.empty_like(keys), values=torch.empty_like(values))
    ours = measure(lambda: coder.decode(empty, streams), 20)

    means, sigmas = ((x * 256).flatten().double().numpy() for x in (mean, sigma.expand_as(mean)))
    family = constriction.stream.model.QuantizedGaussian(-2048, 2048)
    encoder = constriction.stream.stack.AnsCoder()
    encoder.encode_reverse(((mean + noise) * 256).round().flatten().numpy().astype(np.int32), family, means, sigmas)
    data = encoder.get_compressed()
    theirs = measure(lambda: constriction.stream.stack.AnsCoder(data).decode(family, means, sigmas), 20)
    return {"kvdelta": mean.numel() / ours.seconds, "constriction": mean.numel() / theirs.seconds}
