"""What `generate` does for a batch: joining the prompts' caches, and finding where each reply ends."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import transformers
from kvdelta.engines.transformers.prompt import Prompt
from kvdelta.engines.transformers.resuming import Inputs
from kvdelta.errors import UsageError
from kvdelta.models import prefill
from kvdelta.store.snapshots import Snapshot


def joined_cache(model: Any, prompts: Sequence[Prompt], copies: int, ids: Tensor) -> Any:
    """Return one padded cache with `copies` sequences for each prompt, and release the prompts' own caches."""
    prompt_layers = [prompt.read(prompt.cache, prompt.ids[:-1], None).layers for prompt in prompts]
    for prompt in prompts:
        prompt.cache = None
    if not any(prompt_layers):
        return prefill.new_cache(model)
    if any(prompt.padding for prompt in prompts) and not all(map(transformers.can_pad, prompt_layers)):
        raise UsageError("This model's indexer cannot resume a padded batch. Pass each prompt alone.")
    sequences = [layers for layers in prompt_layers for _ in range(copies)]
    return transformers.build_cache(sequences, ids[0, :-1], model.dtype, None, None)


class ReplyEnds:
    """Copies a sequence's windows and states when its reply ends, before the padding that follows moves them on."""

    def __init__(self, sequence_prompts: Sequence[Prompt], end_tokens: Collection[int]) -> None:
        self._prompts, self._end_tokens = sequence_prompts, end_tokens
        self._cached_tokens = [prompt.ids[:-1].tolist() for prompt in sequence_prompts]
        self.snapshots: dict[int, Snapshot] = {}  # By the sequence's index in the batch.

    def before_pass(self, cache: Any, inputs: Inputs) -> Inputs:
        for index, token in enumerate(inputs["input_ids"][:, -1].tolist()):
            prompt, cached = self._prompts[index], self._cached_tokens[index]
            ends_reply = token in self._end_tokens and len(cached) >= len(prompt.ids)
            if ends_reply and index not in self.snapshots:
                self.snapshots[index] = Snapshot.of(prompt.read(cache, torch.tensor(cached), index), "reply")
            cached.append(token)
        return inputs


def last_position(sequence: Tensor, start: int, end_tokens: Collection[int], pad_token: int | None) -> int:
    """Return the position of the last token of the reply that begins at `start`. Padding may follow it."""
    tokens = sequence.tolist()
    last = next((position for position in range(start, len(tokens)) if tokens[position] in end_tokens), len(tokens) - 1)
    while last > start and tokens[last] == pad_token and pad_token not in end_tokens:
        last -= 1
    return last
