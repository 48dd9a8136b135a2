"""transformers' caches to `KVCache` and back."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from kvdelta.cache import KVCache, Tokens, token_tensor
from kvdelta.errors import CacheError

_ORIGIN = "kvdelta_origin"  # The attribute in which provenance and producer ride along.

# Matched by exact name: a subclass may hold more state, and that must never be dropped silently.
_CACHES = {"Cache", "DynamicCache", "RestoredCache", "StaticCache", "QuantizedCache"}
_FULL = {"DynamicLayer", "StaticLayer"}
_SLIDING = {"DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"}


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

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == 0 and self._starts_over(key_states[0], value_states[0]):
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


def _refuse(what: str, thing: object) -> CacheError:
    return CacheError(
        f"{what} is a {type(thing).__name__}, which may hold state other than plain keys and values (recurrent, "
        "compressed or quantised). kvdelta cannot keep that: use a DynamicCache and a model with attention layers only."
    )


def _single(part: Tensor) -> Tensor:
    if isinstance(part, Tensor) and part.ndim == 4 and len(part) != 1:
        raise CacheError(
            f"The cache holds a batch of {len(part)} sequences, and kvdelta takes one. Select each in turn."
        )
    return part[0]


def from_transformers(cache: Any, tokens: Tokens) -> KVCache:
    ids = token_tensor(tokens)
    if isinstance(cache, tuple | list) and all(isinstance(layer, tuple | list) and len(layer) == 2 for layer in cache):
        return KVCache(ids, [_single(keys) for keys, _ in cache], [_single(values) for _, values in cache])
    if type(cache).__name__ == "CompressedCache":
        raise CacheError("A CompressedCache is not expanded whole. Keep it with its own `save(store)`.")
    if type(cache).__name__ not in _CACHES:
        raise _refuse("The cache", cache)
    keys, values, windows, key_scales, value_scales, placeholders = [], [], [], [], [], []
    for index, layer in enumerate(cache.layers):
        kind = type(layer).__name__
        if kind == "DummyLayer" or (kind in _FULL | _SLIDING and not layer.is_initialized):
            placeholders.append(index)
            continue
        if kind == "Fp8QuantizedLayer":  # It has no public way to its words.
            (k, key_scale), (v, value_scale) = layer._quantized_keys, layer._quantized_values
            key_scales.append(key_scale)
            value_scales.append(value_scale)
        elif kind in _FULL | _SLIDING:
            k, v = layer.keys, layer.values
        else:
            raise _refuse(f"Layer {index}", layer)
        length = int(layer.get_seq_length())
        keys.append(_single(k)[:, :length])
        values.append(_single(v)[:, :length])
        windows.append(int(layer.get_max_length()) if kind in _SLIDING else None)
        if length != len(ids):
            raise CacheError(
                f"Layer {index} has seen {length} tokens, but {len(ids)} token ids were given. "
                "Pass exactly the tokens that the model has run (`generate` has not run its last one)."
            )
    kv = KVCache(
        ids,
        keys,
        values,
        windows=windows,
        key_scales=key_scales or None,
        value_scales=value_scales or None,
        placeholders=placeholders if keys else (),
    )
    vars(kv).update(getattr(cache, _ORIGIN, {}))
    return kv


def to_transformers(kv: KVCache, dtype: torch.dtype | None, device: torch.device | str | None) -> DynamicCache:
    kv.prefix(kv.stop)  # Raises unless it can be resumed.
    dtype = dtype or (torch.bfloat16 if kv.dtype.itemsize == 1 else kv.dtype)

    def plain(parts: list[Tensor], scales: list[Tensor] | None, layer: int) -> Tensor:
        part = parts[layer].to(device)
        return (part if scales is None else part.float() * scales[layer].to(part.device)[:, None, None]).to(dtype)[None]

    layers: list[Any] = []
    for index, window in enumerate(kv.windows):
        layer: Any = (
            cache_utils.DynamicLayer()
            if window is None
            else cache_utils.DynamicSlidingWindowLayer(sliding_window=window)
        )
        if len(kv):
            layer.update(plain(kv.keys, kv.key_scales, index), plain(kv.values, kv.value_scales, index))
        if window is not None:
            layer.cumulative_length = len(kv)
        layers.append(layer)
    for index in kv.placeholders:
        layers.insert(index, getattr(cache_utils, "DummyLayer", cache_utils.DynamicLayer)())
    cache = RestoredCache()
    cache.tokens = kv.tokens
    cache.layers.extend(layers)
    setattr(cache, _ORIGIN, {name: getattr(kv, name) for name in ("provenance", "producer", "quantised", "lineage")})
    return cache
