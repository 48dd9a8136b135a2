"""Coding a layer with no help from another layer: around its channels' means, and from its own earlier blocks.

A model's first layer is nearly a function of the token, so a chunk of it may be coded in two passes. The first pass has
each token's first occurrence. The second has the repeats, whose rows are expected to be the same again. A profile may
also hold a table of common tokens' rows, and then every occurrence of such a token counts as a repeat.
"""

import dataclasses
import functools

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP16, FP32, Array
from kvdelta.kernels.interface import Coder, Kernels, chunk_of_rows
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.tasks import Task, call
from kvdelta.predictors.span import Expectation, Span
from kvdelta.profiles.parts import independent_model
from kvdelta.profiles.profile import Tensors, malformed


def first_occurrences(tokens: Array, chunks: Array) -> Array:
    """Return for each token the index of the first token with the same id in the same chunk."""
    _, first, inverse = np.unique(chunks << 32 | tokens, return_index=True, return_inverse=True)
    return first[inverse]


class StandaloneLayer:
    """One layer, or one group of a layer's channels, as its profile describes it."""

    def __init__(self, kernels: Kernels, tensors: Tensors, coder: Coder) -> None:
        model, width = coder.model, len(coder.model.channels)
        self._coder, self._mean, self._spread = coder, tensors.get("mean", width), tensors.get("spread", width)
        self._repeats: tuple[Coder, Array] | None = None  # The second pass's coder and spread.
        self._table: tuple[Array, Array] | None = None  # The common tokens' ids, rising, and their rows.
        if "repeat_spread" in tensors:
            plain = independent_model(model.channels, model.rotation, model.tail)
            self._repeats = kernels.coder(plain), tensors.get("repeat_spread", width)
        if "table_tokens" in tensors:
            ids = arrays.to_host(tensors.get("table_tokens", None, dtype=np.int32)).astype(np.int64)
            rows = tensors.get("table", len(ids), width, dtype=None)
            if not len(ids) or bool((np.diff(ids) <= 0).any()) or rows.dtype not in (FP16, FP32):
                raise malformed("its table of tokens is impossible")
            self._table = ids, rows

    def code(self, span: Span, layer: int, rope: tuple[Array, Array], *, absorb: bool = False) -> Task[Array]:
        """Write or read the layer. With `absorb`, the result is its values before RoPE. Otherwise it means nothing."""
        mean, lossy = np.broadcast_to(self._mean, (len(span.tokens), len(self._mean))), bool(span.chunks[0].qp)
        if absorb or self._repeats or lossy:  # Each of these writes to the mean, so every token needs its own copy.
            shared, mean = mean, arrays.empty(mean.shape, FP32, mean.device)
            yield from call(span.kernels.place, shared[None], mean[None], None)
        expectation = Expectation(self._coder, mean, self._spread, *rope)
        if lossy or not self._repeats:
            return (yield from span.coding(layer, expectation, absorb=absorb, residual=False))

        to_device = functools.partial(arrays.to_device, device=span.device)
        held = np.arange(span.missing(layer), len(span.tokens))  # The tokens for which the layer has a row.
        tokens, chunks = span.tokens[held], chunk_of_rows(span.bounds)[held]
        first = held[first_occurrences(tokens, chunks)]
        is_new = first == held
        if self._table:
            ids, rows = self._table
            entry = np.searchsorted(ids, tokens).clip(max=len(ids) - 1)
            is_listed = is_new & (ids[entry] == tokens)
            mean[to_device(held[is_listed])] = clean(rows[to_device(entry[is_listed])].astype(FP32))
            is_new &= ~is_listed
        with span.pieces(layer, 2) as pieces:
            yield from span.code_rows(layer, held[is_new], expectation, pieces, 0)
            mean[to_device(held[~is_new])] = mean[to_device(first[~is_new])]
            coder, spread = self._repeats
            repeated = dataclasses.replace(expectation, coder=coder, spread=spread)
            yield from span.code_rows(layer, held[~is_new], repeated, pieces, 1)
        return mean
