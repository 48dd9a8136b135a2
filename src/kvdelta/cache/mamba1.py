"""A workaround that makes Mamba 1 layers resume from their state when a pass gives them several tokens."""

from typing import Any

from torch import Tensor
from transformers import cache_utils

from kvdelta.errors import CacheError


def has_mamba1(model: Any) -> bool:
    """Whether the model has Mamba 1 layers. Only those have a projection named `x_proj`."""
    return any("x_proj" in name for name, _ in model.named_parameters())


class ResumesMamba1(cache_utils.Cache):
    """A base class for caches on which Mamba 1 layers resume correctly, or else raise `CacheError`.

    In transformers, such a layer scans several tokens from a zero state, whatever the cache holds. For speculative
    decoding, though, it steps from the cached state through as many of the last tokens as the cache asks it to keep
    states for. This cache asks for all of the pass's tokens.
    """

    stepwise_tokens = 0  # The subclass sets this to the length of a pass in which Mamba 1 layers must resume.

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        usual = super().get_recurrent_states_to_keep(layer_idx)
        return usual if layer_idx is None else max(usual, self.stepwise_tokens)

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        # A layer that stepped gives a state for each token. A single tensor means that it scanned from zero.
        if self.stepwise_tokens > 1 and isinstance(recurrent_states, Tensor):
            raise CacheError(
                "This model's Mamba layers ignore their state when they are given several tokens. Restore the cache "
                "again and give it one token at a time, or use kvdelta.generate."
            )
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)
