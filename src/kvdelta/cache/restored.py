"""The transformers cache that `KVCache.to_transformers` returns."""

from typing import Any, cast

from torch import Tensor
from transformers import DynamicCache

from kvdelta.errors import CacheError

_FEWEST_TO_TELL = 16  # Fewer tokens than this may well come again by chance.
_RUN_AGAIN = (
    "The model is running the cached tokens again, which would change its answer. transformers does so in "
    "prompt-lookup and assisted decoding, and when the cache holds the whole prompt. Use kvdelta.generate, "
    "or decode plainly from a cache that lacks the prompt's last token."
)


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
    watching = False  # Not in a batch, nor under `kvdelta.generate`, which never runs a token twice.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.watching and layer_idx == 0 and self._rows_start_over(key_states[0], value_states[0]):
            raise CacheError(_RUN_AGAIN)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Tensor:
        if self.watching and layer_idx == state_idx == 0 and self._inputs_start_over(conv_states[:1]):
            raise CacheError(_RUN_AGAIN)
        return super().update_conv_state(conv_states, layer_idx, state_idx, **kwargs)

    def _inputs_start_over(self, inputs: Tensor) -> bool:
        """`inputs` is what a first layer that is recurrent convolves, as [1, channels, tokens].

        Each column depends on its token alone. The state has only the last few, so the others are checked by whether
        they repeat where the cached tokens do.
        """
        length, layer = len(self.tokens), cast(Any, self.layers[0])
        if not _FEWEST_TO_TELL <= length <= inputs.shape[2] or length != self.get_seq_length():
            return False
        held, seen = layer.conv_states[0][:1, :, -length:], dict[int, int]()
        firsts = [seen.setdefault(token, position) for position, token in enumerate(self.tokens.tolist())]
        return _alike(held, inputs[..., length - held.shape[2] : length]) and _alike(
            inputs[..., :length], inputs[..., firsts]
        )

    def _rows_start_over(self, keys: Tensor, values: Tensor) -> bool:
        length = self.get_seq_length()
        if not 0 < length <= keys.shape[1]:
            return False
        layer: Any = self.layers[0]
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
