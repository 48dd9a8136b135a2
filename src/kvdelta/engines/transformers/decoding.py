"""Checking that `kvdelta.generate` is asked for a way of decoding that can resume from a cache."""

from typing import Any

import torch
from transformers import GenerationConfig

from kvdelta.errors import UsageError

# The modes that are tested against plain transformers. Any other is refused, including those of later releases.
_SPECULATIVE = "assisted_generation"
_MODES = ("greedy_search", "sample", _SPECULATIVE)
_DEFAULTS = {"top_k": 50}  # The only default of transformers that affects the mode, through contrastive search.


def settings_of(model: Any, options: dict[str, Any]) -> Any:
    """Return the `GenerationConfig` in force: the options, then their `generation_config`, then the model's own."""
    given = options.get("generation_config")
    if given is not None and not isinstance(given, GenerationConfig):
        raise UsageError(f"`generation_config` is a {type(given).__name__}. Pass a transformers.GenerationConfig.")
    settings = GenerationConfig()
    for name in list(vars(settings)):
        values = getattr(given, name, None), getattr(model.generation_config, name, None), _DEFAULTS.get(name)
        setattr(settings, name, options.get(name, next((value for value in values if value is not None), None)))
    return settings


def end_tokens(settings: Any) -> set[int]:
    """Return the tokens that end a reply. The settings may hold one, a list, a tensor or None."""
    return set(torch.as_tensor([] if settings.eos_token_id is None else settings.eos_token_id).flatten().tolist())


def is_speculative(settings: Any, options: dict[str, Any]) -> bool:
    return bool(settings.get_generation_mode(options.get("assistant_model")) == _SPECULATIVE)


def check_mode(settings: Any, options: dict[str, Any]) -> None:
    """Raise `UsageError` unless the settings ask for a way of decoding that is known to resume correctly."""
    if (settings.num_beams or 1) > 1 or settings.token_healing:
        raise UsageError("Beam search and token healing do not keep one cache. Call model.generate.")
    if options.get("custom_generate") is not None:
        raise UsageError("`custom_generate` may do anything with the cache, so no store keeps it. Call model.generate.")
    mode = settings.get_generation_mode(options.get("assistant_model"))
    if mode not in _MODES:
        raise UsageError(
            f"The options or the model's generation config ask for {getattr(mode, 'value', mode)}, which is not known "
            "to resume from a cache. Use greedy search, sampling or speculative decoding, or call model.generate."
        )
    if mode == _SPECULATIVE:
        _check_speculation(settings, options.get("assistant_model"))
    chunk = settings.prefill_chunk_size
    if chunk is not None and (not isinstance(chunk, int) or chunk < 1):
        raise UsageError(f"`prefill_chunk_size` is {chunk!r}. Give a positive number of tokens, or leave it out.")


def _check_speculation(settings: Any, assistant: Any) -> None:
    """Refuse speculation that reads hidden states or attention weights, which restored tokens do not have."""
    drafters = assistant, settings.prompt_lookup_num_tokens, settings.assistant_early_exit
    reads_states = (
        getattr(settings, "use_mtp", None)
        or getattr(settings, "speculation_type", None)
        or "Assistant" in type(assistant).__name__  # transformers too knows Gemma 4's drafters by their class's name.
    )
    if reads_states or all(drafter is None for drafter in drafters):
        raise UsageError(
            "This kind of speculative decoding (MTP, DFlash or the like) drafts from the model's own states, which a "
            "restored prompt lacks. Use prompt lookup, early exit or an ordinary assistant, or call model.generate."
        )
    if settings.return_dict_in_generate and (settings.output_attentions or settings.output_hidden_states):
        raise UsageError(
            "Speculative decoding returns attentions and hidden states only if it runs the whole prompt. "
            "Leave them out, or call model.generate."
        )
