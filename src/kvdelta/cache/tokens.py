"""Token ids, as users give them and as kvdelta holds them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvdelta.errors import CacheError
from kvdelta.format import limits

Tokens = Tensor | Sequence[int]


def token_tensor(tokens: Tokens) -> Tensor:
    """Return one sequence's token ids as int64 on the CPU. A batch of one is unwrapped."""
    try:
        ids = torch.as_tensor(tokens).detach().cpu()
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
    if len(ids) and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise CacheError(f"Tokens are {ids.dtype}. Pass integer token ids.")
    ids = ids.long()
    check_token_ids(ids, limits.MAX_TOKEN_ID + 1)
    return ids


def check_token_ids(ids: Tensor, vocabulary: int) -> None:
    wrong = ids[(ids < 0) | (ids >= vocabulary)]
    if len(wrong):
        raise CacheError(
            f"Token id {int(wrong[0])} is out of range: ids run from 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer."
        )
