"""Finding the calls of `forward` and `generate` that are using a transformers cache.

transformers tells a cache neither its tokens nor its model, and `generate` drops the part of a prompt that it takes the
cache to hold before any hook could see it. The calls' own arguments are the only record, so they are read from the
stack. Nothing there is changed.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from kvdelta.errors import CacheError

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__
OTHER_PROMPT = "These tokens do not start with those that the cache holds. Crop it, or use a new one."


class Generate(NamedTuple):
    """The arguments of a running call of transformers' `generate`."""

    settings: Any  # The call's own copy of the generation config. Its identity tells one call from the next.
    prompt: Tensor | None  # [sequences, tokens], or None if the ids leave out the tokens that the cache holds.


class Forward(NamedTuple):
    """The arguments of a running forward pass."""

    model: Any  # The outermost wrapper, such as PEFT's, which is the model as its user knows it.
    ids: Tensor | None  # As [sequences, tokens]. None if it was given embeddings.
    length: int  # How many tokens it runs for each sequence.
    start: int | None  # The position of its first token, if its mask or its positions say.
    mask: Any = None
    positions: Tensor | None = None

    def irregularity(self, held: int) -> str | None:
        """Say why this pass's rows depend on more than its tokens and the `held` before them, or return None."""
        if self.ids is None:
            return "a pass was given embeddings in place of tokens"
        if self.mask is not None and not (isinstance(self.mask, Tensor) and self.mask.ndim == 2 and self.mask.all()):
            return "a pass had padding or a mask of its own"
        if self.positions is not None and not (self.positions.cpu() == torch.arange(held, held + self.length)).all():
            return "a pass had positions of its own"
        return None


def _model_calls() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the code and local variables of each running `forward` or `generate` of a model, innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_code.co_name in ("forward", "generate"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and hasattr(owner, "get_input_embeddings"):
                yield frame.f_code, dict(frame.f_locals)


def _was_given(variables: dict[str, Any], cache: Any) -> bool:
    return any(value is cache for value in (*variables.values(), *variables.get("kwargs", {}).values()))


def generate_call(cache: Any) -> Generate | None:
    """Return the call of `generate` that was given this cache, if this thread is inside one."""
    for code, variables in _model_calls():
        if code is _GENERATE and "input_ids" in variables and _was_given(variables, cache):
            prompt, mask = variables["input_ids"], variables["kwargs"].get("attention_mask")
            follows = mask is not None and mask.shape[-1] > prompt.shape[1] > 0
            return Generate(variables["generation_config"], None if follows else prompt)
    return None


def forward_call(cache: Any) -> Forward | None:
    """Return the forward pass that was given this cache, if this thread is inside one."""
    calls = [variables for _, variables in _model_calls() if _was_given(variables, cache)]
    passes = [each for each in calls if "input_ids" in each and "generation_config" not in each]
    if not passes:
        return None
    # An inner `forward` replaces the mask and the positions with its own, so those are taken from the outermost.
    inputs = passes[-1].get("kwargs", {}) | passes[-1]
    if (ids := inputs["input_ids"]) is None:
        return Forward(calls[-1]["self"], None, inputs["inputs_embeds"].shape[1], None)
    mask = inputs.get("attention_mask")
    if len(passes) == 1 and getattr(mask, "ndim", None) != 2:  # The decoder built this mask itself.
        mask = None
    return Forward(calls[-1]["self"], ids, ids.shape[1], first_position(inputs), mask, inputs.get("position_ids"))


def first_position(inputs: dict[str, Any]) -> int | None:
    """Return the position of a pass's first token, or None if neither its mask nor its positions say."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None:  # The mask is preferred, because positions do not count padding.
        return mask.shape[1] - inputs["input_ids"].shape[1] if isinstance(mask, Tensor) and mask.ndim == 2 else None
    return None if positions is None else int(positions.flatten()[0])


def check_prompt(call: Generate, held: Tensor) -> None:
    """Raise `CacheError` unless each of the call's prompts agrees with the `held` tokens, as far as both go."""
    if call.prompt is None or not len(held):
        return
    if not call.prompt.shape[1]:
        raise CacheError("`generate` was given no token ids to compare with the cache's. Pass `input_ids`.")
    prompts = call.prompt[:, : len(held)].cpu()
    if not torch.equal(prompts, held[: prompts.shape[1]].expand_as(prompts)):
        raise CacheError(OTHER_PROMPT)
