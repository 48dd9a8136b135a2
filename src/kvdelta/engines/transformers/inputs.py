"""Checking what `generate` is given, and taking a padded batch apart."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import Tokens, token_array
from kvdelta.errors import UsageError

# An option whose name contains one of these words changes the cache without changing the tokens.
_NOT_TOKENS = ("pixel", "image", "video", "audio", "_embeds", "position", "token_type", "adapter_names")
_OWN_CACHE = ("cache", "past_key_values", "cache_implementation")
_GUIDANCE = ("negative_prompt_ids", "negative_prompt_attention_mask")  # These run with a cache of their own.


def check_options(model: Any, options: dict[str, Any]) -> None:
    """Refuse options that would shape the cache in a way that its tokens do not show, since tokens are its key."""
    for name, value in options.items():
        if value is None or name in (*_GUIDANCE, "attention_mask"):
            continue
        if (isinstance(value, Tensor) and not name.endswith("_token_id")) or any(word in name for word in _NOT_TOKENS):
            raise UsageError(
                f"`{name}` changes the cache but not its tokens, so no store can key it. Call model.generate."
            )
        if name in _OWN_CACHE:
            raise UsageError(f"`{name}` cannot be used, because the store supplies the cache. Leave it out.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UsageError(
            "Prompt tuning adds rows that no token stands for, so no store can key them. Call model.generate."
        )


def padded_batch(input_ids: Tokens | None, mask: Any, pad_token: int | None) -> tuple[Tensor, list[int]]:
    """Return the ids as `[prompts, tokens]`, and how many tokens pad each prompt on the left."""
    given: Any = [] if input_ids is None else input_ids
    is_list_of_prompts = isinstance(given, list | tuple) and given and hasattr(given[0], "__len__")
    rows = [token_array(row) for row in (given if is_list_of_prompts or getattr(given, "ndim", 0) == 2 else [given])]
    if len({len(row) for row in rows}) > 1:
        raise UsageError("The prompts differ in length. Pad them on the left, and pass their `attention_mask`.")
    if not rows or not len(rows[0]):
        raise UsageError("The prompt is empty. Pass its token ids as `input_ids`.")
    ids = as_tensor(np.stack(rows))
    if mask is None:
        if len(ids) > 1 and pad_token is not None and bool((ids[:, 0] == pad_token).any()):
            raise UsageError("The batch seems to be padded. Pass its `attention_mask` too.")
        return ids, [0] * len(ids)
    is_real = torch.as_tensor(mask).cpu().bool()
    if is_real.numel() != ids.numel() or not _pads_only_on_the_left(is_real.view(ids.shape)):
        raise UsageError(
            "A mask may only pad prompts on the left: any other changes the cache but not its tokens. "
            "Tokenise with padding_side='left'."
        )
    return ids, (~is_real.view(ids.shape)).sum(1).tolist()


def _pads_only_on_the_left(is_real: Tensor) -> bool:
    return bool(is_real[:, -1].all() and not (is_real[:, :-1] & ~is_real[:, 1:]).any())
