"""Fitting a model's first layer as a `StandaloneLayer`, for profiles that have no embedding."""

import torch
from torch import Tensor

from kvdelta.fitting.spread import SpreadFitter
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.predictors.standalone import first_occurrences

_FEWEST_ROWS = 64  # Two passes are fitted only on this many first occurrences, and as many repeats.
_LEAST_SAVING = 3.0  # In bits per value. The second pass has no regression, which would save about half of this.
_TABLE_VALUES = 1 << 21  # The most that the table of common tokens holds.


def fit_first_layer(fitter: SpreadFitter, keep_tokens: bool) -> dict[str, Tensor]:
    """Fit the sample's layer 0, with a second pass for repeated tokens if that saves enough.

    It does not in a hybrid, or with learnt positions. `keep_tokens` adds the table of common tokens to a second pass.
    """
    sample, rows = fitter.sample, fitter.residual(0)
    held = sample.held[0] & (sample.positions > 0)
    starts_chunk = (sample.positions.diff() <= 0) | ((sample.positions // CHUNK_TOKENS).diff() != 0)
    chunks = torch.nn.functional.pad(starts_chunk.cumsum(0), (1, 0))
    first = first_occurrences(sample.tokens, chunks.where(held, -1))
    repeated = held & (first != torch.arange(len(rows)))
    first_pass, tensors = held, {}
    if min(int(repeated.sum()), int((held & ~repeated).sum())) >= _FEWEST_ROWS:
        even = torch.ones(int(repeated.sum()))
        around_first = fitter.spread(rows[repeated] - rows[first[repeated]], even)
        around_mean = fitter.spread(rows[repeated] - rows[held].mean(0), even)
        if (around_mean / around_first).log2()[fitter.orders[0].channels >= 0].mean() / 2 > _LEAST_SAVING:
            first_pass, tensors = held & ~repeated, {"repeat_spread": around_first}
            if keep_tokens:
                tensors |= _table(sample.tokens[held], rows[held], sample.dtype)
    sample.use(first_pass)
    mean = rows[sample.training].mean(0)
    return tensors | {"mean": mean} | fitter.fit(0, mean.expand_as(rows), rows - mean)


def _table(tokens: Tensor, rows: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the ids and the mean rows of the commonest tokens. A token that was seen only once is left out."""
    ids, inverse, counts = tokens.unique(return_inverse=True, return_counts=True)
    common = counts.argsort(descending=True, stable=True)[: max(_TABLE_VALUES // rows.shape[1], 1)]
    common = common[counts[common] > 1].sort().values
    sums = torch.zeros(len(ids), rows.shape[1], dtype=torch.float64).index_add_(0, inverse, rows.double())
    means = (sums[common] / counts[common, None]).to(torch.float32 if dtype == torch.float32 else torch.float16)
    return {"table_tokens": ids[common].int(), "table": means}
