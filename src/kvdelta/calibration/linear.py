"""Fitting `linear`, and `small-model`, which is `linear` with more inputs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvdelta import derived
from kvdelta.calibration import regression, rotary
from kvdelta.calibration.network import NetworkBuilder
from kvdelta.calibration.regression import Standardised, moment, standardise
from kvdelta.calibration.sample import Sample
from kvdelta.calibration.spread import Fit, SpreadFitter
from kvdelta.hf.model import Model
from kvdelta.kernels.interface import BLOCK, Kernels, padded
from kvdelta.predictors.embedding import EmbeddingTables, embedding_tables
from kvdelta.predictors.linear import FirstLayer, token_features
from kvdelta.predictors.llama import split_heads
from kvdelta.predictors.parts import read_matrix
from kvdelta.predictors.small_model import helper_depths
from kvdelta.profile import Embedding, Tensors, prefixed
from kvdelta.progress import Progress

_TAIL = 16
_HORIZON = 3  # How many layers ahead the memory is chosen to help.
_DECAY = 0.8


def _is_wide(width: int, hidden: int) -> bool:
    """Keys and values this wide hold the whole hidden state, so part of them will do as inputs, with no memory."""
    return 2 * width > 3 * hidden


def _default_memory(width: int, hidden: int) -> int:
    return 0 if _is_wide(width, hidden) else min(width, hidden) // 2


def _first_layer(features: Tensor, x: Tensor, weight: Tensor) -> dict[str, Tensor]:
    inputs = standardise(features, weight)
    z, weight = inputs.z.double(), weight.double()
    covariance, cross = (z.T * weight) @ z, (z.T * weight) @ x.double()
    weights = (regression.solve(covariance, cross, 1e-6) * inputs.gain[:, None]).T
    scale = weights.abs().amax(1).clamp(min=1e-20) / 32767
    whole = (weights / scale[:, None]).round()
    bias = weight @ x.double() - whole @ inputs.mean.double() * scale
    return {"weights": whole.to(torch.int16), "scale": scale.float(), "bias": bias.float()}


class _Future:
    """For each layer, what the layer before it fails to predict, whitened: the part that a memory could explain."""

    def __init__(self, fitter: SpreadFitter, weight: Tensor) -> None:
        self._fitter, self._weight = fitter, weight
        self._known: dict[int, Tensor] = {}

    def after(self, layer: int) -> list[Tensor]:
        ahead = range(layer + 1, min(layer + 1 + _HORIZON, len(self._fitter.orders)))
        self._known = {j: self._known[j] if j in self._known else self._surprise(j) for j in ahead}
        return list(self._known.values())

    def _surprise(self, layer: int) -> Tensor:
        weight = self._weight
        before, z = (standardise(self._fitter.residual(j), weight).z for j in (layer - 1, layer))
        z -= before @ regression.solve(moment(before, before, weight), moment(before, z, weight), 1e-3)
        lower = regression.factor(moment(z, z, weight), 1e-3)
        return torch.as_tensor(torch.linalg.solve_triangular(lower.T, z, upper=True, left=False))


def _memory(
    inputs: Standardised, covariance: Tensor, x: Tensor, future: list[Tensor], weight: Tensor, size: int
) -> Tensor:
    """The directions of the inputs that tell most about later layers once `x`, the layer being predicted, is known."""
    known = standardise(x, weight).z
    cross = moment(known, inputs.z, weight)
    explained = regression.solve(moment(known, known, weight), cross, 1e-3)
    fresh = inputs.z - known @ explained
    lower = regression.factor(covariance - cross.T @ explained, 1e-2)
    gains = torch.cat([moment(fresh, surprise, weight) * _DECAY ** (i / 2) for i, surprise in enumerate(future)], 1)
    gains = torch.linalg.solve_triangular(lower, gains, upper=False)
    directions = torch.linalg.eigh(gains @ gains.T).eigenvectors[:, -size:]
    return torch.as_tensor(torch.linalg.solve_triangular(lower.T, directions, upper=True))


def _hints(builder: NetworkBuilder, kernels: Kernels, layers: int) -> Iterator[Tensor]:
    """The small model's run over the sample, as `small_model.Helper` makes it."""
    reached, predicted = 0, builder.open(0)
    for depth in helper_depths(len(builder.network.windows), layers):
        while reached < depth:
            builder.advance(split_heads(builder.network, predicted, builder.cos, builder.sin))
            reached += 1
            predicted = builder.open(reached)
        yield builder.hidden / kernels.rms(builder.hidden, builder.network.epsilon)[:, None]


def fit_linear(
    kernels: Kernels, model: Model, sample: Sample, track: Progress, helper: Model | None, memory: int | None
) -> Fit:
    config, layers = model.loaded.config.get_text_config(), len(sample.shapes)
    epsilons = (getattr(config, name, None) for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"))
    embedding = Embedding(derived.save(embedding_tables(model.loaded)), float(next(filter(None, epsilons), 1e-5)))
    embed = EmbeddingTables(embedding.digest, model.info.vocabulary, lambda: model.loaded)
    fitter = SpreadFitter(kernels, sample, *rotary.detect(model.loaded, sample.tokens[1:2], sample.shapes), _TAIL)
    model.release()
    builder = NetworkBuilder(kernels, helper, sample) if helper else None
    hints = _hints(builder, kernels, layers) if builder else None
    tensors, weight = fitter.rope_tensors(), sample.training / sample.training.sum()
    future = _Future(fitter, weight)
    for layer in track(range(layers), "Calibrating: fitting the layers"):
        x = fitter.residual(layer)
        width = x.shape[1]
        if layer == 0:
            features = token_features(kernels, embed, embedding.epsilon, sample.tokens, sample.positions)
            fitted = _first_layer(features, x, weight)
            state = torch.cat([FirstLayer(Tensors(fitted), embed.width, width)(features), features], 1)
            carried = embed.width  # The first layer is itself a function of the embedding.
        else:
            raw = torch.cat([state[:, -carried:], next(hints)], 1) if hints else state[:, -carried:]
            inputs = standardise(raw, weight)
            covariance = moment(inputs.z, inputs.z, weight)
            weights = regression.ridge_fit(inputs.z, x, weight, sample.held_out, covariance)
            size = min(
                padded(_default_memory(width, embed.width) if memory is None else memory), raw.shape[1] // BLOCK * BLOCK
            )
            if size and layer + 1 < layers:
                weights = torch.cat([weights, _memory(inputs, covariance, x, future.after(layer), weight, size)], 1)
            outputs = weights.shape[1]
            fitted = regression.quantize_map(
                kernels, inputs, weights, torch.nn.functional.pad(weight @ x, (0, outputs - width))
            )
            fitted["sizes"] = torch.tensor([carried, outputs], dtype=torch.int32)
            state = kernels.product(read_matrix(Tensors(fitted), Tensors(fitted), raw.shape[1], outputs, 1))(raw)
            carried = outputs - (max(width - padded(embed.width), 0) if _is_wide(width, embed.width) else 0)
        mean = state[:, :width]
        residual = fitter.residual(layer, mean)
        tensors |= prefixed(layer, prefixed("map", fitted) | fitter.fit(layer, mean, residual))
        mean += residual
        if layer:
            weight = regression.robust_weights(residual, sample.training)
    network, floats = builder.finish() if builder else (None, {})
    return Fit(tensors | floats, _TAIL, embedding, network)
