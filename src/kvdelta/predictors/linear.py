"""The `linear` predictor, which predicts each layer from the same token's earlier layers.

It uses no attention, so chunks are independent. A token's *state* is its last decoded layer beside a short *memory* of
the layers before that. One int8 product takes the state to the next layer's prediction and the next memory. These
products form a *chain*, with a *link* for each layer.

A profile that was fitted on a model predicts the first layer from the token's embedding. A profile that was fitted on
caches has no embedding, and codes the first layer on its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.cache import KVCache
from kvdelta.errors import ProfileError
from kvdelta.format.frame import Prediction
from kvdelta.kernels.interface import Coder, Kernels, Product, padded
from kvdelta.kernels.reference.rows import clean, exact_product
from kvdelta.kernels.tasks import Task, call, done
from kvdelta.predictors.base import Fitted, ModelFinder, Predictor, SpanCoder
from kvdelta.predictors.lossy.adaptive import Adaptive
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.lossy.transform import Transform
from kvdelta.predictors.lossy.turboquant import TurboQuant, TurboQuantProd
from kvdelta.predictors.span import Expectation, Span
from kvdelta.predictors.standalone import StandaloneLayer
from kvdelta.predictors.static import Static
from kvdelta.profiles.embedding import EmbeddingTables
from kvdelta.profiles.parts import Rotary, fitted_layers, read_layer_model, read_matrix
from kvdelta.profiles.profile import Profile, ProfileInfo, Tensors, malformed

Hints = Callable[[Span], Iterator[Array]]  # Yields extra inputs, [tokens, features], for each layer after the first.


def token_features(kernels: Kernels, embed: EmbeddingTables, epsilon: float, tokens: Array, positions: Array) -> Array:
    """Return the normalised embeddings in whole 1024ths. In most models, the first layer is linear in them."""
    rows = embed(tokens, positions)
    return np.rint(clean(rows / kernels.rms(rows, epsilon)[:, None]) * 1024.0)


class FirstLayerMap:
    """The map from `token_features` to the first layer. It has 16 bits, as int8 would be coarser than the cache is."""

    def __init__(self, tensors: Tensors, inputs: int, outputs: int) -> None:
        self._weights = tensors.get("weights", outputs, inputs, dtype=np.int16).astype(np.float64).T
        self._scale, self._bias = tensors.get("scale", outputs), tensors.get("bias", outputs)

    def __call__(self, features: Array) -> Array:
        first_layer: Array = exact_product(features, self._weights) * self._scale + self._bias
        return first_layer


class FirstState:
    """Computes each token's first state: the first layer's prediction, with the embedding as its memory."""

    def __init__(self, kernels: Kernels, embed: EmbeddingTables, epsilon: float, first: FirstLayerMap) -> None:
        self._kernels, self._embed, self._epsilon, self._first = kernels, embed, epsilon, first

    def __call__(self, tokens: Array, positions: Array) -> Array:
        distinct, where = (tokens, None) if self._embed.positional else np.unique(tokens, return_inverse=True)
        features = token_features(self._kernels, self._embed, self._epsilon, distinct, positions)
        state = np.concatenate([self._first(features), features], 1)
        return state if where is None else state[arrays.to_device(where, state.device)]


@dataclass(frozen=True)
class Link:
    """One layer of a chain: the product that predicts it, and how its residual is coded."""

    coder: Coder
    spread: Array
    product: Product | None  # From the last `inputs` columns of the previous state to this layer's.
    inputs: int

    def mean(self, state: Array) -> Array:
        """Return a view of the columns of `state` that predict this layer. The rest are the memory."""
        return state[:, : self.spread.shape[0]]


def read_chain(
    kernels: Kernels, tensors: Tensors, info: ProfileInfo, columns: int, memory: int, hints: int
) -> list[Link]:
    """Read a profile's links.

    Args:
        columns: The number of columns of RoPE's cos and sin.
        memory: The width of the first state's memory.
        hints: How many inputs each product has beyond the state.
    """
    links, history, state_width = [], 0, 0
    for index, shape in enumerate(info.shapes):
        own = tensors.under(index)
        model = read_layer_model(own, shape, history, columns, info.tail)
        width, stored = len(model.channels), own.under("map")
        if index == 0:
            product, inputs, state_width = None, 0, width + memory
        else:
            inputs, outputs = stored.get("sizes", 2, dtype=np.int32).tolist()
            if not 0 < inputs <= state_width or outputs < width:
                raise malformed(f"layer {index}'s map does not fit its neighbours")
            product, state_width = kernels.product(read_matrix(stored, inputs + hints, outputs)), outputs
        links.append(Link(kernels.coder(model), own.get("spread", width), product, inputs))
        history = model.blocks if index or info.embedding else 0
    return links


def run_chain(
    links: list[Link], state: Array, code: Callable[[int, Link, Array], object], hints: Iterator[Array] | None = None
) -> Iterator[None]:
    """Predict and code each layer from the first `state`, yielding after each.

    `code(index, link, mean)` must write or read a layer, and overwrite `mean` with the layer's decoded values.
    """
    code(0, links[0], links[0].mean(state))
    for index, link in enumerate(links):
        if link.product:
            state = state[:, -link.inputs :]
            carried = link.product.prepare(np.concatenate([state, next(hints)], 1) if hints else state)
            del state  # A caller may pause many spans at this yield, so each holds only its int8 inputs.
            yield
            state = link.product.multiply(carried)
            code(index, link, link.mean(state))
    del state
    yield


class Linear(Fitted, Predictor):
    name = "linear"
    lossy_fit: ClassVar[str | None] = "lossy"
    on_gpu = True
    fits_on_caches: ClassVar[bool] = True
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = (Adaptive, Transform, TurboQuant, TurboQuantProd)

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        info, self._tensors = profile.info, profile.tensors(kernels.device)
        if not info.shapes or not (info.embedding or (info.from_caches and self.fits_on_caches)):
            raise malformed("it has no embedding or no layers")
        self._kernels, self._rotary = kernels, Rotary.read(self._tensors.under("rope"))
        columns = len(self._rotary.columns)
        self._first: FirstState | StandaloneLayer
        if info.embedding:
            embed = EmbeddingTables(
                info.embedding.digest, info.model.vocabulary, lambda: find_model(info.model).loaded, kernels.device
            )
            hints = info.network.hidden if info.network else 0
            self._links = read_chain(kernels, self._tensors, info, columns, embed.width, hints)
            first = FirstLayerMap(self._tensors.under("0.map"), embed.width, len(self._links[0].spread))
            self._first = FirstState(kernels, embed, info.embedding.epsilon, first)
        else:
            self._layers = fitted_layers(self._tensors, len(info.shapes))
            fitted = dataclasses.replace(info, shapes=tuple(info.shapes[layer] for layer in self._layers))
            self._links = read_chain(kernels, self._tensors, fitted, columns, 0, 0)
            self._first = StandaloneLayer(kernels, self._tensors.under(0), self._links[0].coder)
        # A paused span holds int8 inputs with their scale, a level for each block, and cos and sin.
        held = (padded(link.inputs) + 4 * link.coder.model.blocks for link in self._links)
        self.bytes_between_layers = max(held) + 4 + 8 * columns

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        if prediction.quantiser and len(self._links) < len(cache.attention):
            raise ProfileError("This profile leaves out some layers, so it has no lossy form. Leave out bits.")
        return functools.partial(self._code, self._rotary.scaled(prediction.stretch), None)

    def _code(self, rotary: Rotary, hints: Hints | None, span: Span) -> Iterator[None]:
        rope = rotary.for_coder(span.positions, span.cache.array_dtype)
        if isinstance(self._first, StandaloneLayer):
            yield from self._code_without_embedding(self._first, span, rope)
            return

        def code(index: int, link: Link, mean: Array) -> None:
            span.code(index, Expectation(link.coder, mean, link.spread, *rope), absorb=True)

        yield from run_chain(
            self._links, self._first(span.tokens, span.positions), code, hints(span) if hints else None
        )

    def _code_without_embedding(self, first: StandaloneLayer, span: Span, rope: tuple[Array, Array]) -> Iterator[None]:
        """Code a span with a profile that was fitted on caches. `static` takes the layers that the profile lacks."""

        def code(index: int, link: Link, mean: Array) -> None:
            if index:
                span.code(self._layers[index], Expectation(link.coder, mean, link.spread, *rope), absorb=True)
            else:
                mean[...] = span.finish(first.code(span, self._layers[0], rope, absorb=True))

        spread, static = self._links[0].spread, Static(self._kernels)
        chain = run_chain(self._links, arrays.empty((len(span.tokens), len(spread)), FP32, spread.device), code)
        for layer in range(len(span.cache.attention)):
            coding: Task[None] = call(chain.__next__) if layer in self._layers else done(None)
            span.finish(span.with_fallback(layer, static.code_layer, coding))
            yield
