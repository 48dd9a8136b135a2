"""The `next-token` predictor: a token's keys and values as expected from the model's next-token distribution.

This is sequential KV cache compression (Magarshak, arXiv 2604.15356). The expectation is either a linear map of the
expected embedding, or a weighted sum over the `top_k` likeliest tokens, each of which is run through the integer pass.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache import KVCache
from kvdelta.format import limits
from kvdelta.format.frame import Prediction
from kvdelta.kernels import tables
from kvdelta.kernels.interface import Kernels
from kvdelta.kernels.reference.rows import exact_product, pieces
from kvdelta.predictors.base import Fitted, ModelFinder, Predictor, SpanCoder
from kvdelta.predictors.integer_llama import IntegerLlama, check_shapes
from kvdelta.predictors.linear import token_features
from kvdelta.predictors.lossy.turboquant import TurboQuant, TurboQuantProd
from kvdelta.predictors.research.forward_pass import ForwardPass
from kvdelta.predictors.span import Expectation, Span
from kvdelta.profiles.embedding import EmbeddingTables
from kvdelta.profiles.parts import Rotary, read_layer_model, read_matrix
from kvdelta.profiles.profile import Profile

TOKENS_AT_ONCE = 128
_GAINS = (-1, 0, 1)  # The powers of two that the encoder tries on a chunk's spread.


class Guesses(NamedTuple):
    """For each position: its likeliest tokens with their weights, and how surprising the true one was, in bits."""

    tokens: Array
    weights: Array
    surprisal: Array


def guess(runs: Iterable[tuple[Array, Array]]) -> Guesses:
    """Build `Guesses` from pieces of a sequence, each a run of tokens with the distribution that preceded each one."""
    found = []
    for tokens, weights in runs:
        # Each weight carries its token's id in its low bits, so that ties break alike on every machine.
        marked, count = weights << 32 | np.arange(weights.shape[1]), min(limits.MAX_TOP_K, weights.shape[1])
        ranked = np.sort(np.partition(marked, -count)[:, -count:])[:, ::-1]
        odds = weights.sum(1).astype(FP32) / (weights[np.arange(len(tokens)), tokens] + 1).astype(FP32)
        surprisal = (odds.view(np.int32) - (127 << 23)).clip(min=0).astype(FP32) * 2.0**-23  # A rough logarithm.
        found.append((ranked & 0xFFFFFFFF, ranked >> 32, surprisal))
    return Guesses(*map(np.concatenate, zip(*found, strict=True)))


def expected_features(kernels: Kernels, embed: EmbeddingTables, epsilon: float, guesses: Guesses) -> Array:
    """Return for each position the mean of its likeliest tokens' `token_features`, weighted by their probabilities."""
    means = []
    runs = zip(pieces(guesses.tokens, TOKENS_AT_ONCE), pieces(guesses.weights, TOKENS_AT_ONCE), strict=True)
    for tokens, weights in runs:
        ids = tokens.flatten()  # They also stand in for the positions, which a Llama's embedding ignores.
        features = token_features(kernels, embed, epsilon, ids, ids).reshape(*tokens.shape, -1)
        means.append(exact_product(weights[:, None], features)[:, 0] / weights.sum(1, keepdims=True).astype(FP32))
    return np.concatenate(means)


class NextToken(Fitted, Predictor):
    name = "next-token"
    suffix_means = "top_k"
    needs_tokens = True
    quantisers = (TurboQuant, TurboQuantProd)

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        self._kernels, self._llama = kernels, IntegerLlama(kernels, profile, find_model, with_head=True)
        info, tensors, history = profile.info, profile.tensors(), 0
        check_shapes(self._llama.network, info.shapes)
        self._rotary, self._layers = Rotary.read(tensors.under("rope")), []
        for index, shape in enumerate(info.shapes):
            own = tensors.under(index)
            model = read_layer_model(own, shape, 1 + history, len(self._rotary.columns), info.tail)
            width, history = len(model.channels), model.blocks
            matrix = read_matrix(own.under("map"), self._llama.network.hidden, width)
            self._layers.append((kernels.coder(model), own.get("spread", width), kernels.product(matrix)))

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        rotary = self._rotary.scaled(prediction.stretch)
        return functools.partial(self._code, rotary, prediction.top_k, cache.ids, ForwardPass(self._llama))

    def _code(
        self, rotary: Rotary, top_k: int | None, tokens: Array, forward: ForwardPass, span: Span
    ) -> Iterator[None]:
        forward.catch_up(tokens[: span.start])
        guesses = guess((piece, forward.weights_before(piece)) for piece in pieces(span.tokens, TOKENS_AT_ONCE))
        means = self._run_candidates(forward, span, guesses, top_k) if top_k else self._map_embedding(guesses)
        rope = rotary.for_coder(span.positions, span.cache.array_dtype)
        for index, ((coder, spread, _), mean) in enumerate(zip(self._layers, means, strict=False)):
            span.code(index, Expectation(coder, mean, spread, *rope, _GAINS, guesses.surprisal))
            yield

    def _map_embedding(self, guesses: Guesses) -> Iterator[Array]:
        """Yield each layer's mean as a linear map of the expected embedding."""
        features = expected_features(self._kernels, self._llama.embed, self._llama.network.epsilon, guesses)
        return (product(features) for _, _, product in self._layers)

    def _run_candidates(self, forward: ForwardPass, span: Span, guesses: Guesses, top_k: int) -> Iterator[Array]:
        """Yield each layer's mean as the weighted sum of the rows that the `top_k` likeliest tokens would have."""
        llama, tokens, weights = self._llama, guesses.tokens[:, :top_k], guesses.weights[:, :top_k]
        count, shares = tokens.shape[1], weights.astype(FP32) / weights.sum(1, keepdims=True).astype(FP32)
        positions = span.positions.repeat(count)
        cos, sin = tables.cos_sin(positions, llama.frequencies, FP32)
        hidden = llama.embed(tokens.flatten(), positions)
        for index, (decoder, (coder, _, _)) in enumerate(zip(llama.layers, self._layers, strict=True)):
            predicted = decoder.keys_values(hidden)
            terms = (predicted.reshape(*tokens.shape, -1) * shares[:, :, None]).transpose(1, 0, 2)
            yield np.take(functools.reduce(np.add, terms), coder.model.channels.clip(min=0), 1)
            queries, candidates, attended = decoder.queries(hidden), decoder.split_heads(predicted, cos, sin), []
            for row, position in enumerate(range(span.start, span.stop)):
                # Each candidate must see the true context and itself, but no other candidate. So the whole context is
                # passed as attention sinks, with a window of 1.
                some, first = slice(row * count, (row + 1) * count), max(position - decoder.window + 1, 0)
                pairs = zip(forward.contexts[index], candidates, strict=True)
                keys, values = (np.concatenate([before[:, first:position], new[:, some]], 1) for before, new in pairs)
                attended.append(
                    decoder.attend(queries[some], cos[some], sin[some], (keys, values), position - first, 1)
                )
            decoder.finish(hidden, np.concatenate(attended))
