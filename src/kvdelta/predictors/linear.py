"""`linear`: each layer from what is already decoded for the same token. No attention, so chunks are independent.

A token's state is its last decoded layer beside a short memory of the layers before that. One int8 product takes
the state to the next layer's prediction and the next memory.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.format.frame import Prediction
from kvdelta.kernels.interface import Coder, Kernels, Product, padded
from kvdelta.kernels.reference.rows import clean, exact_product
from kvdelta.models.model import ModelFinder
from kvdelta.predictors.base import Fitted, Predictor, SpanCoder
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.transform import Transform
from kvdelta.predictors.lossy.transform_fit import TransformFitter
from kvdelta.predictors.lossy.turboquant import TurboQuant, TurboQuantProd
from kvdelta.predictors.span import Expectation, Span
from kvdelta.profiles import derived
from kvdelta.profiles.calibration import regression, rotary
from kvdelta.profiles.calibration.chain import Chain
from kvdelta.profiles.calibration.job import Calibration, Fit
from kvdelta.profiles.calibration.regression import standardise
from kvdelta.profiles.calibration.sample import Sample
from kvdelta.profiles.calibration.spread import TAIL, SpreadFitter
from kvdelta.profiles.embedding import EmbeddingTables, embedding_tables
from kvdelta.profiles.parts import Rotary, read_layer_model, read_matrix
from kvdelta.profiles.profile import Embedding, Profile, ProfileInfo, Tensors, malformed, prefixed

_NOTHING = torch.empty(0)
Hints = Callable[[Span], Iterator[Tensor]]  # More inputs, [tokens, features], for each layer after the first.


def token_features(
    kernels: Kernels, embed: EmbeddingTables, epsilon: float, tokens: Tensor, positions: Tensor
) -> Tensor:
    """The normalised embedding in whole 1024ths, of which the first layer is a linear function in most models."""
    rows = embed(tokens, positions)
    return (clean(rows / kernels.rms(rows, epsilon)[:, None]) * 1024.0).round()


class FirstLayer:
    """A 16-bit map, since int8 would be coarser than the cache's own rounding."""

    def __init__(self, tensors: Tensors, inputs: int, outputs: int) -> None:
        self._weights = tensors.get("weights", outputs, inputs, dtype=torch.int16).double().T
        self._scale, self._bias = tensors.get("scale", outputs), tensors.get("bias", outputs)

    def __call__(self, features: Tensor) -> Tensor:
        return exact_product(features, self._weights) * self._scale + self._bias


@dataclass(frozen=True)
class Link:
    """One layer of a chain of maps."""

    coder: Coder
    spread: Tensor
    product: Product | None  # From the last `inputs` columns of the previous state to this layer's.
    inputs: int

    def mean(self, state: Tensor) -> Tensor:
        return state[:, : self.spread.shape[0]]


def read_chain(
    kernels: Kernels, tensors: Tensors, info: ProfileInfo, columns: int, memory: int, hints: int
) -> list[Link]:
    """The first state has `memory` columns beyond its layer, and each map has `hints` inputs beyond the state."""
    links, history, state = [], 0, 0
    for index, shape in enumerate(info.shapes):
        mine = tensors.under(index)
        model = read_layer_model(mine, shape, history, columns, info.tail)
        width, stored = len(model.channels), mine.under("map")
        if index == 0:
            product, inputs, state = None, 0, width + memory
        else:
            inputs, outputs = stored.get("sizes", 2, dtype=torch.int32).tolist()
            if not 0 < inputs <= state or outputs < width:
                raise malformed(f"layer {index}'s map does not fit its neighbours")
            product, state = kernels.product(read_matrix(stored, stored, inputs + hints, outputs, 1)), outputs
        links.append(Link(kernels.coder(model), mine.get("spread", width), product, inputs))
        history = model.blocks
    return links


def follow(
    links: list[Link], state: Tensor, code: Callable[[int, Link, Tensor], object], hints: Iterator[Tensor] | None = None
) -> Iterator[None]:
    """`code` must leave each layer's true values in place of its mean. Between layers, only int8 inputs are held."""
    code(0, links[0], links[0].mean(state))
    for index, link in enumerate(links):
        if link.product:
            state = state[:, -link.inputs :]
            carried, state = link.product.prepare(torch.cat([state, next(hints)], 1) if hints else state), _NOTHING
            yield
            state = link.product.multiply(carried)
            code(index, link, link.mean(state))
    state = _NOTHING
    yield


class Linear(Fitted, Predictor):
    name, on_gpu = "linear", True
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = (Transform, TurboQuant, TurboQuantProd)
    lossy_fit: ClassVar[str | None] = "lossy"
    calibration_tokens, takes_memory = 28672, True

    @classmethod
    def fit(cls, job: Calibration) -> Fit:
        return fit_chain(job, job.sample())

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        info, self._tensors = profile.info, profile.tensors(kernels.device)
        if not info.embedding or not info.shapes:
            raise malformed("it has no embedding or no layers")
        self._kernels, self._epsilon = kernels, info.embedding.epsilon
        self._rotary = Rotary.read(self._tensors.under("rope"))
        self._embed = EmbeddingTables(
            info.embedding.digest, info.model.vocabulary, lambda: find_model(info.model).loaded, kernels.device
        )
        hints = info.network.hidden if info.network else 0
        self._links = read_chain(kernels, self._tensors, info, len(self._rotary.columns), self._embed.width, hints)
        self._first = FirstLayer(self._tensors.under("0.map"), self._embed.width, len(self._links[0].spread))
        held = (padded(link.inputs) + 4 * link.coder.model.blocks for link in self._links)
        self.bytes_between_layers = max(held) + 4 + 8 * len(self._rotary.columns)

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return functools.partial(self._code, self._rotary.scaled(prediction.stretch), None)

    def _code(self, rotary: Rotary, hints: Hints | None, span: Span) -> Iterator[None]:
        turn = rotary.for_coder(span.positions, span.cache.dtype)

        def code(index: int, link: Link, mean: Tensor) -> None:
            span.code(index, Expectation(link.coder, mean, link.spread, *turn), absorb=True)

        yield from follow(
            self._links, self._first_state(span.tokens, span.positions), code, hints(span) if hints else None
        )

    def _first_state(self, tokens: Tensor, positions: Tensor) -> Tensor:
        distinct, where = (tokens, None) if self._embed.positional else tokens.unique(return_inverse=True)
        features = token_features(self._kernels, self._embed, self._epsilon, distinct, positions)
        state = torch.cat([self._first(features), features], 1)
        return state if where is None else state.index_select(0, where.to(state.device))


def _first_layer(features: Tensor, x: Tensor, weight: Tensor) -> dict[str, Tensor]:
    inputs = standardise(features, weight)
    z, weight = inputs.z.double(), weight.double()
    covariance, cross = (z.T * weight) @ z, (z.T * weight) @ x.double()
    weights = (regression.solve(covariance, cross, 1e-6) * inputs.gain[:, None]).T
    scale = weights.abs().amax(1).clamp(min=1e-20) / 32767
    whole = (weights / scale[:, None]).round()
    bias = weight @ x.double() - whole @ inputs.mean.double() * scale
    return {"weights": whole.to(torch.int16), "scale": scale.float(), "bias": bias.float()}


def fit_chain(job: Calibration, sample: Sample, hints: Iterator[Tensor] | None = None) -> Fit:
    """`hints` gives more inputs for each layer after the first. A lossy fit learns less of each layer."""
    kernels, model, track = job.kernels, job.model, job.track
    config, layers = model.loaded.config.get_text_config(), len(sample.shapes)
    epsilons = (getattr(config, name, None) for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"))
    embedding = Embedding(derived.save(embedding_tables(model.loaded)), float(next(filter(None, epsilons), 1e-5)))
    embed = EmbeddingTables(embedding.digest, model.info.vocabulary, lambda: model.loaded)
    fitter = SpreadFitter(kernels, sample, *rotary.detect(model.loaded, sample.tokens[1:2], sample.shapes), TAIL)
    fitter.find_ties()
    transform = TransformFitter(kernels, model.loaded, fitter, track) if job.lossy else None
    model.release()

    features = token_features(kernels, embed, embedding.epsilon, sample.tokens, sample.positions)
    first = _first_layer(features, fitter.residual(0), sample.training / sample.training.sum())
    state = torch.cat([FirstLayer(Tensors(first), embed.width, len(first["bias"]))(features), features], 1)
    # The first layer is itself a function of the embedding, so only that is carried.
    chain, tensors = (
        Chain(kernels, sample, fitter.residual, state, embed.width, embed.width, job.memory),
        fitter.rope_tensors(),
    )
    del features, state
    for layer in track(range(layers), "Calibrating: fitting the layers"):
        hint = next(hints) if hints and layer else None
        fitted = chain.predict(layer, hint, fitter.ties.get(layer)) if layer else prefixed("map", first)
        mean = chain.mean(len(fitter.orders[layer].channels))
        residual = fitter.residual(layer, mean)
        coding, restored = (
            transform.fit(layer, residual) if transform else (fitter.fit(layer, mean, residual), residual)
        )
        tensors |= prefixed(layer, fitted | coding)
        chain.absorb(residual, restored)
    if transform:
        return Fit(sample, tensors | transform.tables(), transform.tail, embedding)
    return Fit(sample, tensors, TAIL, embedding)
