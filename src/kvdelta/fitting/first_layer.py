"""Fitting a model's first layer as a `StandaloneLayer`, for profiles that have no embedding."""

import numpy as np

from kvdelta.arrays import FP16, FP32, Array, DType
from kvdelta.fitting import linalg
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.predictors.standalone import first_occurrences

_FEWEST_ROWS = 64  # Two passes are fitted only on this many first occurrences, and as many repeats.
_LEAST_SAVING = 3.0  # In bits per value. The second pass has no regression, which would save about half of this.
_TABLE_VALUES = 1 << 21  # The most that the table of common tokens holds.


def fit_first_layer(fitter: SpreadFitter, keep_tokens: bool) -> dict[str, Array]:
    """Fit the sample's layer 0, with a second pass for repeated tokens if that saves enough.

    It does not in a hybrid, or with learnt positions. `keep_tokens` adds the table of common tokens to a second pass.
    """
    sample, rows = fitter.sample, fitter.residual(0)
    held = sample.held[0] & (sample.positions > 0)
    starts_chunk = (np.diff(sample.positions) <= 0) | (np.diff(sample.positions // CHUNK_TOKENS) != 0)
    chunks = np.pad(starts_chunk.cumsum(), (1, 0))
    first = first_occurrences(sample.tokens, np.where(held, chunks, -1))
    repeated = held & (first != np.arange(len(rows)))
    first_pass, tensors = held, {}
    if min(int(repeated.sum()), int((held & ~repeated).sum())) >= _FEWEST_ROWS:
        even = np.ones(int(repeated.sum()), FP32)
        around_first = fitter.spread(rows[repeated] - rows[first[repeated]], even)
        around_mean = fitter.spread(rows[repeated] - linalg.mean(rows[held]), even)
        if np.log2(around_mean / around_first)[fitter.orders[0].channels >= 0].mean() / 2 > _LEAST_SAVING:
            first_pass, tensors = held & ~repeated, {"repeat_spread": around_first}
            if keep_tokens:
                tensors |= _table(sample.tokens[held], rows[held], sample.dtype)
    sample.use(first_pass)
    mean = linalg.mean(rows[sample.training])
    return tensors | {"mean": mean} | fitter.fit(0, np.broadcast_to(mean, rows.shape), rows - mean)


def _table(tokens: Array, rows: Array, dtype: DType) -> dict[str, Array]:
    """Return the ids and the mean rows of the commonest tokens. A token that was seen only once is left out."""
    ids, counts = np.unique(tokens, return_counts=True)
    common = np.argsort(-counts, kind="stable")[: max(_TABLE_VALUES // rows.shape[1], 1)]
    common = np.sort(common[counts[common] > 1])
    places = np.split(np.argsort(tokens), counts.cumsum())  # The rows of each of `ids`.
    means = np.stack([linalg.mean(rows[places[index]]) for index in common])
    return {"table_tokens": ids[common].astype(np.int32), "table": means.astype(FP32 if dtype == FP32 else FP16)}
