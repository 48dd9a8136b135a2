"""`linear`: each layer from what is already decoded for the same token. No attention, so chunks are independent.

A token's state is its last decoded layer beside a short memory of the layers before that. One int8 product takes
the state to the next layer's prediction and the next memory.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.frame import Prediction
from kvdelta.kernels.interface import Coder, Kernels, Product
from kvdelta.kernels.reference.rows import clean, exact_product
from kvdelta.predictors.base import FittedPredictor, ModelFinder, SpanCoder
from kvdelta.predictors.embedding import EmbeddingTables
from kvdelta.predictors.parts import Rotary, read_layer_model, read_matrix
from kvdelta.profile import Profile, Tensors, malformed
from kvdelta.spans import Expectation, Span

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
class _Layer:
    coder: Coder
    spread: Tensor
    product: Product | None  # From the last `inputs` columns of the state to the next state.
    inputs: int


class Linear(FittedPredictor):
    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        info, self._tensors = profile.info, profile.tensors()
        if not info.embedding or not info.shapes:
            raise malformed("it has no embedding or no layers")
        self._kernels, self._epsilon, self._rotary = (
            kernels,
            info.embedding.epsilon,
            Rotary.read(self._tensors.under("rope")),
        )
        self._embed = EmbeddingTables(
            info.embedding.digest, info.model.vocabulary, lambda: find_model(info.model).loaded
        )
        self._layers: list[_Layer] = []
        hints, history, state = info.network.hidden if info.network else 0, 0, 0
        for index, shape in enumerate(info.shapes):
            mine = self._tensors.under(index)
            model = read_layer_model(mine, shape, history, len(self._rotary.columns), info.tail)
            width, stored = len(model.channels), mine.under("map")
            if index == 0:
                self._first = FirstLayer(stored, self._embed.width, width)
                product, inputs, state = None, 0, width + self._embed.width
            else:
                inputs, outputs = stored.get("sizes", 2, dtype=torch.int32).tolist()
                if not 0 < inputs <= state or outputs < width:
                    raise malformed(f"layer {index}'s map does not fit its neighbours")
                product, state = kernels.product(read_matrix(stored, stored, inputs + hints, outputs, 1)), outputs
            self._layers.append(_Layer(kernels.coder(model), mine.get("spread", width), product, inputs))
            history = model.blocks

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return functools.partial(self._code, self._rotary.stretched(prediction.stretch), None)

    def _code(self, rotary: Rotary, hints: Hints | None, span: Span) -> None:
        positions = torch.arange(span.start, span.stop)
        turn = rotary.for_coder(positions, span.cache.dtype)
        state, extra = self._first_state(span.tokens, positions), hints(span) if hints else None
        for index, layer in enumerate(self._layers):
            if layer.product:
                inputs = state[:, -layer.inputs :]
                state = layer.product(torch.cat([inputs, next(extra)], 1) if extra else inputs)
            span.code(
                index, Expectation(layer.coder, state[:, : layer.spread.shape[0]], layer.spread, *turn), absorb=True
            )

    def _first_state(self, tokens: Tensor, positions: Tensor) -> Tensor:
        distinct, where = (tokens, None) if self._embed.positional else tokens.unique(return_inverse=True)
        features = token_features(self._kernels, self._embed, self._epsilon, distinct, positions)
        state = torch.cat([self._first(features), features], 1)
        return state if where is None else state.index_select(0, where)
