"""Making the layers of the first Mamba go on from their state when they are given several tokens."""

from typing import Any

from torch import Tensor
from transformers import cache_utils

from kvdelta.errors import CacheError


def has_first_mamba(model: Any) -> bool:
    """Whether it has layers of Mamba 1, which alone project their inputs to a time step with an `x_proj`."""
    return any("x_proj" in name for name, _ in model.named_parameters())


class ResumesFirstMamba(cache_utils.Cache):
    """A base of caches that give these layers the right answer, or else raise.

    In transformers, their scan of several tokens starts from zero, whatever the cache holds. But for speculative
    decoding they go through as many of the last tokens as the cache asks for one by one, from its state. This cache
    asks for all of them.
    """

    stepwise_tokens = 0  # The length of the present pass, if such layers must resume in it. The subclass sets it.

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        usual = super().get_recurrent_states_to_keep(layer_idx)
        return usual if layer_idx is None else max(usual, self.stepwise_tokens)

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        if self.stepwise_tokens > 1 and isinstance(recurrent_states, Tensor):  # Steps give a state for each token.
            raise CacheError(
                "This model's Mamba layers ignore their state when they are given several tokens. Restore the cache "
                "again and give it one token at a time, or use kvdelta.generate."
            )
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)
