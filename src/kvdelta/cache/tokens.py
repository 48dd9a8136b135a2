"""Token ids, as users give them and as kvdelta holds them."""

from typing import Any

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import CPU, Array
from kvdelta.errors import CacheError
from kvdelta.format import limits

Tokens = Any  # A sequence of integers, a NumPy array or a torch tensor.


def token_array(tokens: Tokens) -> Array:
    """Return one sequence's token ids as int64 on the host. A batch of one is unwrapped."""
    try:
        ids = np.asarray(tokens.detach().to(CPU, copy=True) if arrays.is_tensor(tokens) else tokens)
        if ids.dtype.kind not in "biufc":
            raise TypeError(f"this is a {type(tokens).__name__} that does not hold them")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise CacheError(
            f"Tokens must be one sequence of token ids ({error}). Pass the tokenizer's input_ids."
        ) from error
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1:
        raise CacheError(
            f"Tokens have shape {list(ids.shape)}: kvdelta takes one sequence, not a batch. Pass each alone."
        )
    if len(ids) and ids.dtype.kind not in "iu":
        raise CacheError(f"Tokens are {ids.dtype}. Pass integer token ids.")
    ids = np.require(ids, np.int64, ["C", "W"])
    check_token_ids(ids, limits.MAX_TOKEN_ID + 1)
    return ids


def check_token_ids(ids: Array, vocabulary: int) -> None:
    wrong = ids[(ids < 0) | (ids >= vocabulary)]
    if len(wrong):
        raise CacheError(
            f"Token id {int(wrong[0])} is out of range: ids run from 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer."
        )
