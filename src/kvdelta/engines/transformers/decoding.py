"""Which of transformers' ways of decoding `kvdelta.generate` takes."""

from typing import Any

from transformers import GenerationConfig

from kvdelta.errors import UsageError

# The modes that are tested against plain transformers. Any other is refused, including those of later releases.
_SPECULATIVE = "assisted_generation"
_MODES = ("greedy_search", "sample", _SPECULATIVE)
_DEFAULTS = {"top_k": 50}  # The one default of transformers' that bears on the mode: contrastive search needs it.


def settings_of(model: Any, options: dict[str, Any]) -> Any:
    """The `GenerationConfig` that holds: the options, over their `generation_config`, over the model's own."""
    given = options.get("generation_config")
    if given is not None and not isinstance(given, GenerationConfig):
        raise UsageError(f"`generation_config` is a {type(given).__name__}. Pass a transformers.GenerationConfig.")
    settings = GenerationConfig()
    for name in list(vars(settings)):
        values = getattr(given, name, None), getattr(model.generation_config, name, None), _DEFAULTS.get(name)
        setattr(settings, name, options.get(name, next((value for value in values if value is not None), None)))
    return settings


def is_speculative(settings: Any, options: dict[str, Any]) -> bool:
    return bool(settings.get_generation_mode(options.get("assistant_model")) == _SPECULATIVE)


def check_mode(settings: Any, options: dict[str, Any]) -> None:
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
    """A restored token does not run, so it has no hidden states or attention weights for anything to read."""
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
