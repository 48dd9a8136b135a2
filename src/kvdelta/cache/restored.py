"""The transformers cache that `KVCache.to_transformers` returns."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from kvdelta.errors import CacheError


def _alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether rows of [heads, tokens, channels] are the same in every channel, give or take rounding."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.float(), theirs.to(ours.device).float()
    return bool(((ours - theirs).norm(dim=1) <= 0.1 * ours.norm(dim=1)).all())


class RestoredCache(DynamicCache):
    """A `DynamicCache` that raises where `model.generate` would silently run its tokens a second time.

    A cache is told neither tokens nor positions, and the mask is made before it sees a row, so it cannot put such a
    pass right. It can recognise one: the first layer's rows depend only on token and position, so they come again.
    """

    tokens: Tensor  # Those that it was restored with.
    first_with_rows: int | None = None  # The layer to watch. In a batch there is none.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == self.first_with_rows and self._starts_over(key_states[0], value_states[0]):
            raise CacheError(
                "The model is running the cached tokens again, which would change its answer. transformers does so in "
                "prompt-lookup and assisted decoding, and when the cache holds the whole prompt. Use kvdelta.generate, "
                "or decode plainly from a cache that lacks the prompt's last token."
            )
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def _starts_over(self, keys: Tensor, values: Tensor) -> bool:
        length = self.get_seq_length()
        if not 0 < length <= keys.shape[1]:
            return False
        layer: Any = self.layers[self.first_with_rows or 0]
        held = layer.keys[0], layer.values[0]
        first = length - held[0].shape[1]  # A sliding layer has dropped the rows before this.
        if not all(_alike(old, new[:, first:length]) for old, new in zip(held, (keys, values), strict=True)):
            return False
        # Where rows do not depend on position (ALiBi), a text that repeats itself gives them again too. So it takes
        # a token that has other rows at another position to be sure.
        seen: dict[int, int] = {}
        for position, token in enumerate(self.tokens[:length].tolist()):
            if (earlier := seen.setdefault(token, position)) != position:
                return not all(_alike(part[:, earlier, None], part[:, position, None]) for part in (keys, values))
        return False
