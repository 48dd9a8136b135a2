"""Keeps `model.generate` from running tokens again that its cache already holds.

transformers leaves the cached tokens out of its first forward pass, except in speculative decoding and when the cache
holds the whole prompt. There it passes the prompt from its start, so the cache would get every row twice. A hook on the
model cuts those tokens from the pass. It acts only on passes with one particular cache, so other threads can go on
using the model.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import GenerationMixin

from kvdelta.cache.calls import first_position
from kvdelta.models.prefill import cache_argument

Inputs = dict[str, Any]  # The keyword arguments of a forward pass.
Edit = Callable[[Any, Inputs], Inputs]  # Takes a cache and a pass's inputs, and returns the inputs to run instead.

_ONE_FOR_EACH_TOKEN = ("input_ids", "position_ids", "cache_position", "token_type_ids")


def generating_module(model: Any) -> Any:
    """Return the module that `generate` calls, from within any wrappers of PEFT or `torch.compile`."""
    return next((module for module in model.modules() if isinstance(module, GenerationMixin)), model)


def _hook(
    owner: "weakref.ref[Any]", edit: Edit, _: object, arguments: tuple[Any, ...], inputs: Inputs | None = None
) -> tuple[tuple[Any, ...], Inputs] | None:
    # torch leaves `inputs` out if a pass in another thread meets the hook while it is being added or removed.
    cache = owner()
    if cache is None or not inputs or inputs.get(cache_argument()) is not cache or inputs.get("input_ids") is None:
        return None
    return arguments, edit(cache, inputs)


def edit_passes(model: Any, cache: Any, edit: Edit) -> RemovableHandle:
    """Apply `edit` before each pass that uses `cache`. The latest edit goes first, and none keeps the cache alive."""
    hook = functools.partial(_hook, weakref.ref(cache), edit)
    handle: RemovableHandle = generating_module(model).register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
    return handle


def without_first(count: int, inputs: Inputs) -> Inputs:
    """Return a pass's inputs without their first `count` tokens. The mask stays, as it covers cached tokens too."""
    return inputs | {name: inputs[name][..., count:] for name in _ONE_FOR_EACH_TOKEN if inputs.get(name) is not None}


@contextlib.contextmanager
def skipping_cached(model: Any, cache: Any, prompt: Tensor) -> Iterator[None]:
    """Keep one call of `model.generate` from running the start of `prompt`, which `cache` already holds."""

    def skip(cache: Any, inputs: Inputs) -> Inputs:
        held, ids = int(cache.get_seq_length()), inputs["input_ids"][0, : len(prompt)]
        starts_over = held < len(prompt) and not first_position(inputs) and torch.equal(ids.cpu(), prompt)
        return without_first(held, inputs) if starts_over else inputs

    with edit_passes(model, cache, skip):
        yield
