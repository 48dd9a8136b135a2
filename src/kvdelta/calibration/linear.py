"""Fitting `linear`; `small-model`, which has more inputs; and the lossy form, which learns less of each layer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvdelta import derived
from kvdelta.calibration import regression, rotary
from kvdelta.calibration.chain import Chain
from kvdelta.calibration.network import NetworkBuilder
from kvdelta.calibration.regression import standardise
from kvdelta.calibration.sample import Sample
from kvdelta.calibration.spread import Fit, SpreadFitter
from kvdelta.calibration.transform import TransformFitter
from kvdelta.hf.model import Model
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.embedding import EmbeddingTables, embedding_tables
from kvdelta.predictors.linear import FirstLayer, token_features
from kvdelta.predictors.small_model import helper_depths
from kvdelta.profile import Embedding, Tensors, prefixed
from kvdelta.progress import Progress

TAIL = 16


def _first_layer(features: Tensor, x: Tensor, weight: Tensor) -> dict[str, Tensor]:
    inputs = standardise(features, weight)
    z, weight = inputs.z.double(), weight.double()
    covariance, cross = (z.T * weight) @ z, (z.T * weight) @ x.double()
    weights = (regression.solve(covariance, cross, 1e-6) * inputs.gain[:, None]).T
    scale = weights.abs().amax(1).clamp(min=1e-20) / 32767
    whole = (weights / scale[:, None]).round()
    bias = weight @ x.double() - whole @ inputs.mean.double() * scale
    return {"weights": whole.to(torch.int16), "scale": scale.float(), "bias": bias.float()}


def _hints(builder: NetworkBuilder, kernels: Kernels, layers: int) -> Iterator[Tensor]:
    """The small model's run over the sample, as `SmallModel` makes it."""
    depths = helper_depths(len(builder.network.windows), layers)
    for depth, hidden in enumerate(builder.open_loop()):
        for _ in range(depths.count(depth)):
            yield hidden / kernels.rms(hidden, builder.network.epsilon)[:, None]


def fit_linear(
    kernels: Kernels,
    model: Model,
    sample: Sample,
    track: Progress,
    helper: Model | None,
    memory: int | None,
    lossy: bool,
) -> Fit:
    config, layers = model.loaded.config.get_text_config(), len(sample.shapes)
    epsilons = (getattr(config, name, None) for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"))
    embedding = Embedding(derived.save(embedding_tables(model.loaded)), float(next(filter(None, epsilons), 1e-5)))
    embed = EmbeddingTables(embedding.digest, model.info.vocabulary, lambda: model.loaded)
    fitter = SpreadFitter(kernels, sample, *rotary.detect(model.loaded, sample.tokens[1:2], sample.shapes), TAIL)
    transform = TransformFitter(kernels, model.loaded, fitter, track) if lossy else None
    model.release()
    builder = NetworkBuilder(kernels, helper, sample) if helper else None
    hints = _hints(builder, kernels, layers) if builder else None

    features = token_features(kernels, embed, embedding.epsilon, sample.tokens, sample.positions)
    first = _first_layer(features, fitter.residual(0), sample.training / sample.training.sum())
    state = torch.cat([FirstLayer(Tensors(first), embed.width, len(first["bias"]))(features), features], 1)
    # The first layer is itself a function of the embedding, so only that is carried.
    chain, tensors = (
        Chain(kernels, sample, fitter.residual, state, embed.width, embed.width, memory),
        fitter.rope_tensors(),
    )
    del features, state
    for layer in track(range(layers), "Calibrating: fitting the layers"):
        fitted = chain.predict(layer, next(hints) if hints else None) if layer else prefixed("map", first)
        mean = chain.mean(len(fitter.orders[layer].channels))
        residual = fitter.residual(layer, mean)
        coding, restored = (
            transform.fit(layer, residual) if transform else (fitter.fit(layer, mean, residual), residual)
        )
        tensors |= prefixed(layer, fitted | coding)
        chain.absorb(residual, restored)
    if transform:
        return Fit(tensors | transform.tables(), transform.tail, embedding)
    network, floats = builder.finish() if builder else (None, {})
    return Fit(tensors | floats, TAIL, embedding, network)
