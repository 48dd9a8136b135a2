"""A layer that is coded with no help from another: from its channels' means, and from its own earlier blocks.

A model's first layer is nearly a function of the token. There, a chunk is coded in two passes. The first has each
token's first occurrence, and the second has the repeats, whose rows are expected to be the same again. A profile may
also have a table of common tokens' rows, which makes a repeat of their every occurrence.
"""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from kvdelta.fitting.spread import SpreadFitter
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.kernels.interface import Coder, Kernels
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.tasks import Task, call
from kvdelta.predictors.span import Expectation, Span
from kvdelta.profiles.parts import independent_model
from kvdelta.profiles.profile import Tensors, malformed

_FEWEST_ROWS = 64  # Of first occurrences, and of repeats, to fit two passes on.
_LEAST_SAVING = 3.0  # In bits per value. The second pass has no regression, which would save about half of this.
_TABLE_VALUES = 1 << 21


def _first_occurrences(tokens: Tensor, chunks: Tensor) -> Tensor:
    """For each token, where its chunk first has it."""
    _, first, kind = np.unique((chunks << 32 | tokens).numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first[kind])


class Alone:
    def __init__(self, kernels: Kernels, tensors: Tensors, coder: Coder) -> None:
        model, width = coder.model, len(coder.model.channels)
        self._coder, self._mean, self._spread = coder, tensors.get("mean", width), tensors.get("spread", width)
        self._repeats: tuple[Coder, Tensor] | None = None
        self._table: tuple[Tensor, Tensor] | None = None
        if "repeat_spread" in tensors:
            plain = independent_model(model.channels, model.rotation, model.tail)
            self._repeats = kernels.coder(plain), tensors.get("repeat_spread", width)
        if "table_tokens" in tensors:
            ids = tensors.get("table_tokens", None, dtype=torch.int32).cpu().long()
            rows = tensors.get("table", len(ids), width, dtype=None)
            if not len(ids) or bool((ids.diff() <= 0).any()) or rows.dtype not in (torch.float16, torch.float32):
                raise malformed("its table of tokens is impossible")
            self._table = ids, rows

    def code(self, span: Span, layer: int, rope: tuple[Tensor, Tensor], *, absorb: bool = False) -> Task[Tensor]:
        """With `absorb`, the result is the layer's values, rotated back. Otherwise it means nothing."""
        mean, lossy = self._mean.expand(len(span.tokens), -1), bool(span.chunks[0].qp)
        if absorb or self._repeats or lossy:  # These write to it.
            mean = mean.new_empty(mean.shape)
            yield from call(span.kernels.place, self._mean.expand(1, *mean.shape), mean[None], None)
        expectation = Expectation(self._coder, mean, self._spread, *rope)
        if lossy or not self._repeats:
            return (yield from span.coding(layer, expectation, absorb=absorb, residual=False))

        lengths = torch.tensor(span.bounds).diff()
        moved = functools.partial(Tensor.to, device=span.device, non_blocking=True)
        held = torch.arange(span.missing(layer), len(span.tokens))
        tokens, chunks = span.tokens[held], torch.arange(len(lengths)).repeat_interleave(lengths)[held]
        source = held[_first_occurrences(tokens, chunks)]
        new = source == held
        if self._table:
            ids, rows = self._table
            entry = torch.searchsorted(ids, tokens).clamp(max=len(ids) - 1)
            listed = new & (ids[entry] == tokens)
            mean[moved(held[listed])] = clean(rows[moved(entry[listed])].float())
            new &= ~listed
        with span.pieces(layer, 2) as pieces:
            yield from span.code_rows(layer, held[new], expectation, pieces, 0)
            mean[moved(held[~new])] = mean[moved(source[~new])]
            again = dataclasses.replace(expectation, coder=self._repeats[0], spread=self._repeats[1])
            yield from span.code_rows(layer, held[~new], again, pieces, 1)
        return mean


def fit_first_layer(fitter: SpreadFitter, keep_tokens: bool) -> dict[str, Tensor]:
    """The sample's layer 0, in two passes if that is smaller. In a hybrid, or with learnt positions, it is not."""
    sample, x = fitter.sample, fitter.residual(0)
    held = sample.held[0] & (sample.positions > 0)
    starts = (sample.positions.diff() <= 0) | ((sample.positions // CHUNK_TOKENS).diff() != 0)
    chunks = torch.nn.functional.pad(starts.cumsum(0), (1, 0))
    source = _first_occurrences(sample.tokens, chunks.where(held, -1))
    repeated, tensors = held & (source != torch.arange(len(x))), {}
    if min(int(repeated.sum()), int((held & ~repeated).sum())) >= _FEWEST_ROWS:
        even = torch.ones(int(repeated.sum()))
        near, far = (fitter.spread(x[repeated] - guess, even) for guess in (x[source[repeated]], x[held].mean(0)))
        if (far / near).log2()[fitter.orders[0].channels >= 0].mean() / 2 > _LEAST_SAVING:
            tensors = {"repeat_spread": near}
    if tensors and keep_tokens:
        tensors |= _table(sample.tokens[held], x[held], sample.dtype)
    sample.use(held & ~repeated if tensors else held)
    mean = x[sample.training].mean(0)
    return tensors | {"mean": mean} | fitter.fit(0, mean.expand_as(x), x - mean)


def _table(tokens: Tensor, x: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """The mean rows of the commonest tokens. A token that was seen only once is left out."""
    ids, kind, counts = tokens.unique(return_inverse=True, return_counts=True)
    common = counts.argsort(descending=True, stable=True)[: max(_TABLE_VALUES // x.shape[1], 1)]
    common = common[counts[common] > 1].sort().values
    sums = torch.zeros(len(ids), x.shape[1], dtype=torch.float64).index_add_(0, kind, x.double())
    rows = (sums[common] / counts[common, None]).to(torch.float32 if dtype == torch.float32 else torch.float16)
    return {"table_tokens": ids[common].int(), "table": rows}
