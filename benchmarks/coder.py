"""`python -m benchmarks coder`: the entropy coder alone, beside constriction with a Gaussian for each symbol."""

import dataclasses

import numpy as np

from kvdelta import kernels
from kvdelta.arrays import BF16, Array
from kvdelta.format.frame import chunk_bounds
from kvdelta.kernels.interface import BLOCK, LayerSlice, Stream
from kvdelta.predictors.span import lanes_for
from kvdelta.profiles.parts import independent_model
from kvdelta.tools.meters import measure

_TOKENS, _WIDTH = 256, 384


def _gaussian_values(tokens: int) -> tuple[Array, Array, Array]:
    """Return random means, a sigma for each channel, and values that are drawn from them."""
    mean, noise = np.random.default_rng(0).standard_normal((2, tokens, _WIDTH), np.float32)
    sigma = np.linspace(0.005, 0.02, _WIDTH, dtype=np.float32)
    return mean, sigma, mean + sigma * noise


def own_rate(threads: int) -> float:
    """Return how many values kvdelta's coder decodes in a second, with one chunk for each thread."""
    mean, sigma, true = _gaussian_values(_TOKENS * threads)
    keys, values = np.split(true.astype(BF16)[None], 2, 2)
    order, none, lanes = np.arange(_WIDTH, dtype=np.int32), mean[:, :0], lanes_for(_WIDTH)
    coder = kernels.host(kernels.select()).coder(independent_model(order, np.full_like(order[::BLOCK], -1), 16))
    spread, bounds = np.tile(sigma**2, (threads, 1)), chunk_bounds(0, len(mean))
    batch = LayerSlice(keys, values, np.ones_like(sigma), mean, spread, none, none, none.T.astype(np.int32), bounds)
    streams = [Stream(lanes, data) for data in coder.encode(batch, lanes)[0]]
    empty = dataclasses.replace(batch, keys=np.empty_like(keys), values=np.empty_like(values))
    return mean.size / measure(lambda: coder.decode(empty, streams), 50).seconds


def values_per_second() -> dict[str, float]:
    import constriction

    mean, sigma, true = _gaussian_values(_TOKENS)
    means, sigmas = ((x * 256).ravel().astype(np.float64) for x in (mean, np.broadcast_to(sigma, mean.shape)))
    family = constriction.stream.model.QuantizedGaussian(-2048, 2048)
    encoder = constriction.stream.stack.AnsCoder()
    encoder.encode_reverse((true * 256).round().ravel().astype(np.int32), family, means, sigmas)
    data = encoder.get_compressed()
    theirs = measure(lambda: constriction.stream.stack.AnsCoder(data).decode(family, means, sigmas), 20)
    return {"kvdelta": own_rate(1), "constriction": mean.size / theirs.seconds}
