"""`linear`: each layer from what is already decoded for the same token. No attention, so chunks are independent.

A token's state is its last decoded layer beside a short memory of the layers before that. One int8 product takes
the state to the next layer's prediction and the next memory.

A profile that was fitted on a checkpoint predicts the first layer from the token's embedding. One that was fitted on
caches has no embedding, and codes that layer alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import ProfileError
from kvdelta.fitting import regression, rotary
from kvdelta.fitting.chain import Chain
from kvdelta.fitting.excerpts import FEWEST_ROWS
from kvdelta.fitting.job import CacheCalibration, CacheFit, Calibration, Fit
from kvdelta.fitting.lossy import TransformFitter
from kvdelta.fitting.regression import standardise
from kvdelta.fitting.rope_finder import RopeFinder, fitter_for
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import TAIL, SpreadFitter
from kvdelta.format.frame import Prediction
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Coder, Kernels, Product, padded
from kvdelta.kernels.reference.rows import clean, exact_product
from kvdelta.kernels.tasks import Task, call, done
from kvdelta.models.model import ModelFinder
from kvdelta.predictors.alone import Alone, fit_first_layer
from kvdelta.predictors.base import Fitted, Predictor, SpanCoder
from kvdelta.predictors.lossy.adaptive import Adaptive
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.transform import Transform
from kvdelta.predictors.lossy.turboquant import TurboQuant, TurboQuantProd
from kvdelta.predictors.span import Expectation, Span
from kvdelta.predictors.static import Static
from kvdelta.profiles import derived
from kvdelta.profiles.embedding import EmbeddingTables, embedding_tables
from kvdelta.profiles.parts import Rotary, fitted_layers, list_layers, read_layer_model, read_matrix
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


class Embedded:
    """From tokens to the first state: the first layer's prediction, and then the embedding as its memory."""

    def __init__(self, kernels: Kernels, embed: EmbeddingTables, epsilon: float, first: FirstLayer) -> None:
        self._kernels, self._embed, self._epsilon, self._first = kernels, embed, epsilon, first

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        distinct, where = (tokens, None) if self._embed.positional else tokens.unique(return_inverse=True)
        features = token_features(self._kernels, self._embed, self._epsilon, distinct, positions)
        state = torch.cat([self._first(features), features], 1)
        return state if where is None else state.index_select(0, where.to(state.device))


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
        history = model.blocks if index or info.embedding else 0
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
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = (Adaptive, Transform, TurboQuant, TurboQuantProd)
    lossy_fit: ClassVar[str | None] = "lossy"
    calibration_tokens, takes_memory = 28672, True
    fits_on_caches: ClassVar[bool] = True
    cache_tokens = calibration_tokens

    @classmethod
    def fit(cls, job: Calibration) -> Fit:
        return fit_chain(job, job.sample())

    @classmethod
    def fit_caches(cls, job: CacheCalibration) -> CacheFit:
        return _fit_caches(job, Sample(job.excerpts, job.folder))

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        info, self._tensors = profile.info, profile.tensors(kernels.device)
        if not info.shapes or not (info.embedding or (info.from_caches and self.fits_on_caches)):
            raise malformed("it has no embedding or no layers")
        self._kernels, self._rotary = kernels, Rotary.read(self._tensors.under("rope"))
        columns = len(self._rotary.columns)
        self._first: Embedded | Alone
        if info.embedding:
            embed = EmbeddingTables(
                info.embedding.digest, info.model.vocabulary, lambda: find_model(info.model).loaded, kernels.device
            )
            hints = info.network.hidden if info.network else 0
            self._links = read_chain(kernels, self._tensors, info, columns, embed.width, hints)
            first = FirstLayer(self._tensors.under("0.map"), embed.width, len(self._links[0].spread))
            self._first = Embedded(kernels, embed, info.embedding.epsilon, first)
        else:
            self._layers = fitted_layers(self._tensors, len(info.shapes))
            fitted = dataclasses.replace(info, shapes=tuple(info.shapes[layer] for layer in self._layers))
            self._links = read_chain(kernels, self._tensors, fitted, columns, 0, 0)
            self._first = Alone(kernels, self._tensors.under(0), self._links[0].coder)
        held = (padded(link.inputs) + 4 * link.coder.model.blocks for link in self._links)
        self.bytes_between_layers = max(held) + 4 + 8 * columns

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        if prediction.quantiser and len(self._links) < len(cache.attention):
            raise ProfileError("This profile leaves out some layers, so it has no lossy form. Leave out bits.")
        return functools.partial(self._code, self._rotary.scaled(prediction.stretch), None)

    def _code(self, rotary: Rotary, hints: Hints | None, span: Span) -> Iterator[None]:
        rope = rotary.for_coder(span.positions, span.cache.dtype)
        if isinstance(self._first, Alone):
            yield from self._code_without_embedding(self._first, span, rope)
            return

        def code(index: int, link: Link, mean: Tensor) -> None:
            span.code(index, Expectation(link.coder, mean, link.spread, *rope), absorb=True)

        yield from follow(self._links, self._first(span.tokens, span.positions), code, hints(span) if hints else None)

    def _code_without_embedding(self, first: Alone, span: Span, rope: tuple[Tensor, Tensor]) -> Iterator[None]:
        def code(index: int, link: Link, mean: Tensor) -> None:
            if index:
                span.code(self._layers[index], Expectation(link.coder, mean, link.spread, *rope), absorb=True)
            else:
                mean.copy_(span.finish(first.code(span, self._layers[0], rope, absorb=True)))

        spread, static = self._links[0].spread, Static(self._kernels)
        chain = follow(self._links, spread.new_empty(len(span.tokens), len(spread)), code)
        for layer in range(len(span.cache.attention)):
            coding: Task[None] = call(chain.__next__) if layer in self._layers else done(None)
            span.finish(span.with_fallback(layer, static.code_layer, coding))
            yield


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
    config = model.loaded.config.get_text_config()
    epsilons = (getattr(config, name, None) for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"))
    embedding = Embedding(derived.save(embedding_tables(model.loaded)), float(next(filter(None, epsilons), 1e-5)))
    embed = EmbeddingTables(embedding.digest, model.info.vocabulary, lambda: model.loaded)
    fitter = SpreadFitter(kernels, sample, *rotary.detect(model.loaded, sample.tokens[1:2], sample.shapes), TAIL)
    fitter.find_ties()
    transform = TransformFitter(kernels, model.loaded, fitter, track, job.weighting) if job.lossy else None
    model.release()

    features = token_features(kernels, embed, embedding.epsilon, sample.tokens, sample.positions)
    first = _first_layer(features, fitter.residual(0), sample.training / sample.training.sum())
    state = torch.cat([FirstLayer(Tensors(first), embed.width, len(first["bias"]))(features), features], 1)
    # The first layer is itself a function of the embedding, so only that is carried.
    chain = Chain(kernels, sample, fitter.residual, state, embed.width, embed.width, job.memory)
    del features, state
    tensors = prefixed(0, prefixed("map", first) | _fit_coding(0, chain, fitter, transform))
    later, tail = _fit_later_layers(chain, fitter, transform, track, hints)
    return Fit(sample, tensors | later, tail, embedding)


def _fit_caches(job: CacheCalibration, sample: Sample) -> CacheFit:
    # A chain through a layer that is seldom there would be fitted on few rows, and so fail the layers after it.
    rows = sample.held.sum(1)
    enough = rows >= (0 if job.lossy else max(int(rows.max()) // 8, FEWEST_ROWS))
    sample.keep_layers(layers := enough.nonzero()[:, 0].tolist())
    fitter = fitter_for(job.kernels, RopeFinder(job.config.frequency_sets), sample)
    transform = TransformFitter(job.kernels, None, fitter, job.track, job.weighting) if job.lossy else None

    state = torch.zeros(len(sample.tokens), len(fitter.orders[0].channels))
    hidden = job.config.hidden or max(shape.channels for shape in sample.shapes)
    chain = Chain(job.kernels, sample, fitter.residual, state, state.shape[1], hidden, job.memory)
    if transform:
        state += (mean := fitter.residual(0)[sample.held[0]].mean(0))
        first = {"mean": mean} | _fit_coding(0, chain, fitter, transform)
    else:
        first = fit_first_layer(fitter, job.keep_tokens)
        state += first["mean"]
        state += fitter.residual(0, state)
        fitter.forget_levels()
    del state
    later, tail = _fit_later_layers(chain, fitter, transform, job.track)
    return CacheFit(prefixed(0, first) | later | list_layers(layers, len(rows)), tail)


def _fit_later_layers(
    chain: Chain,
    fitter: SpreadFitter,
    transform: TransformFitter | None,
    track: Progress,
    hints: Iterator[Tensor] | None = None,
) -> CacheFit:
    """The tensors of every layer but the first, and those that all layers share."""
    tensors = fitter.rotary.tensors()
    for layer in track(range(1, len(fitter.orders)), "Calibrating: fitting the layers"):
        fitter.sample.use(fitter.sample.held[layer])
        fitted = chain.predict(layer, next(hints) if hints else None, fitter.ties.get(layer))
        tensors |= prefixed(layer, fitted | _fit_coding(layer, chain, fitter, transform))
    return CacheFit(tensors | transform.tables(), transform.tail) if transform else CacheFit(tensors, TAIL)


def _fit_coding(layer: int, chain: Chain, fitter: SpreadFitter, transform: TransformFitter | None) -> dict[str, Tensor]:
    """How what the chain leaves of a layer is coded. The chain then learns what a decoder would."""
    fitter.sample.use(fitter.sample.held[layer])
    mean = chain.mean(len(fitter.orders[layer].channels))
    residual = fitter.residual(layer, mean)
    coding, restored = transform.fit(layer, residual) if transform else (fitter.fit(layer, mean, residual), residual)
    chain.absorb(residual, restored)
    return coding
