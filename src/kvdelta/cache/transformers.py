"""Converting transformers' caches to kvdelta's layers, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from kvdelta.cache.layers import Layer, Rows, State, combine, rows_of, split
from kvdelta.cache.restored import RestoredCache
from kvdelta.errors import CacheError

# Classes are matched by exact name: a subclass may hold more state, and that must never be dropped silently.
_CACHES = {"Cache", "DynamicCache", "RestoredCache", "StaticCache", "QuantizedCache"}
# The class of a dynamic layer, by whether it slides and by what it has besides keys and values.
_DYNAMIC = {
    (False, None): "DynamicLayer",
    (True, None): "DynamicSlidingWindowLayer",
    (False, "recurrent"): "LinearAttentionAndFullAttentionLayer",
    (True, "recurrent"): "LinearAttentionAndSlidingWindowAttentionLayer",
    (False, "compressed"): "DynamicCompressedLayer",
    (True, "compressed"): "DynamicSlidingWindowCompressedLayer",
}
_WITH_ROWS = {name: kind for kind, name in _DYNAMIC.items()} | {
    "StaticLayer": (False, None),
    "StaticSlidingWindowLayer": (True, None),
    "Fp8QuantizedLayer": (False, None),
    "LinearAttentionAndStaticFullAttentionLayer": (False, "recurrent"),
    "LinearAttentionAndStaticSlidingWindowAttentionLayer": (True, "recurrent"),
}
_RECURRENT = ("conv", "recurrent")

Select = Callable[[Tensor], Tensor]  # Picks one sequence out of a batch.


def _refuse(what: str, thing: object) -> CacheError:
    return CacheError(
        f"{what} is a {type(thing).__name__}, which may hold state that kvdelta does not know and so cannot keep. "
        "Use transformers 5.27 or later, a DynamicCache, and a model that keeps all its state in the usual layers."
    )


def _only_sequence(part: Tensor) -> Tensor:
    if len(part) != 1:
        raise CacheError(
            f"The cache holds a batch of {len(part)} sequences, and kvdelta takes one. Select each in turn."
        )
    return part[0]


def read_layers(cache: Any, length: int, sequence: int | None = None, padding: int = 0) -> list[Layer]:
    """Return one sequence's layers from a transformers cache.

    Rows are views. States are copies, because a model changes its own in place.

    Args:
        length: How many tokens the cache has seen, padding included.
        sequence, padding: Which sequence of a batch to read, and how many tokens pad it on the left.
    """
    select: Select = _only_sequence if sequence is None else lambda part: part[sequence]
    if isinstance(cache, tuple | list) and all(isinstance(layer, tuple | list) and len(layer) == 2 for layer in cache):
        return [Rows({"keys": select(keys), "values": select(values)}) for keys, values in cache]
    if type(cache).__name__ == "CompressedCache":
        raise CacheError("A CompressedCache is not expanded whole. Keep it with its own `save(store)`.")
    if type(cache).__name__ not in _CACHES:
        raise _refuse("The cache", cache)
    layers = [_read_layer(index, layer, length, select, padding) for index, layer in enumerate(cache.layers)]
    return layers if any(layers) else []


def _read_layer(index: int, layer: Any, length: int, select: Select, padding: int) -> Layer:
    kind = type(layer).__name__
    if kind == "DummyLayer":
        return None
    if kind == "LinearAttentionLayer":
        return _read_recurrent(index, layer, length, select)
    if kind not in _WITH_ROWS:
        raise _refuse(f"Layer {index}", layer)
    slides, extra = _WITH_ROWS[kind]
    state = _read_recurrent(index, layer, length, select) if extra == "recurrent" else None
    if not layer.is_initialized:
        return state
    _check_length(index, int(layer.get_seq_length()), length)
    if kind == "Fp8QuantizedLayer":  # It has no public accessor for its FP8 elements.
        stored = {"keys": layer._quantized_keys, "values": layer._quantized_values}
        parts = {name: part for name, (part, _) in stored.items()}
        scales = {name: scale.detach().float().cpu().flatten() for name, (_, scale) in stored.items()}
    else:
        parts, scales = {"keys": layer.keys, "values": layer.values}, {}
    parts = {name: select(part)[:, :length] for name, part in parts.items()}
    dropped = length - parts["keys"].shape[1]
    parts = {name: part[:, max(padding - dropped, 0) :] for name, part in parts.items()}
    if extra == "compressed":
        state = _read_compressed(layer, select, parts, length)
    window = (getattr(layer, "sliding_window", None) or int(layer.get_max_length())) if slides else None
    return combine(rows_of(parts, scales, window), state)


def _check_length(index: int, seen: int, length: int) -> None:
    if seen != length:
        raise CacheError(
            f"Layer {index} has seen {seen} tokens, but {length} token ids were given. "
            "Pass exactly the tokens that the model has run (`generate` has not run its last one)."
        )


def _read_recurrent(index: int, layer: Any, length: int, select: Select) -> State | None:
    """Copy a layer's convolutional and recurrent states, as parts named `conv_N` and `recurrent_N`."""
    if not hasattr(layer, "cumulative_length_linear"):
        raise CacheError(
            f"Layer {index} is a {type(layer).__name__} that does not count its tokens, so its state cannot be "
            "placed. Upgrade transformers to 5.25 or later."
        )
    parts = {}
    for name in _RECURRENT:
        for number, part in getattr(layer, f"{name}_states").items():
            if part is not None:  # A convolution that records its past holds more inputs than it needs.
                needed = part[..., -layer.conv_kernel_size[number] :] if name == "conv" else part
                parts[f"{name}_{number}"] = select(needed).clone(memory_format=torch.contiguous_format)
    if length and not parts:
        raise CacheError(
            f"Layer {index} is a {type(layer).__name__} that the model has left empty, so the model keeps that "
            "layer's state elsewhere. kvdelta cannot keep it: use a model that keeps its state in its cache."
        )
    if "conv_0" in parts:
        _check_length(index, int(layer.cumulative_length_linear), length)
    return State(parts) if parts else None


def _read_compressed(layer: Any, select: Select, rows: dict[str, Tensor], length: int) -> State | None:
    """Read a compressed-attention layer's extra streams, and return those that pool tokens as its state.

    A stream with an entry for each token, such as an indexer's, is added to `rows` instead.
    """
    state = {}
    for name, stream in layer.compressed_states.items():
        tail = layer.compression_tails.get(name)
        if tail is None and rows["keys"].shape[1] == length == stream.shape[1]:
            rows[name] = select(stream)[None]
        else:
            state[f"stream_{name}"] = select(stream).clone()
            if tail is not None:
                state[f"tail_{name}"] = select(tail).clone()
    return State(state) if state else None


def takes_checkpoints(cache: Any) -> bool:
    """Whether a transformers cache has layers that cannot be trimmed to an earlier length."""
    return any(type(layer).__name__ not in ("DynamicLayer", "DummyLayer") for layer in cache.layers)


def can_pad(layers: Sequence[Layer]) -> bool:
    """Whether sequences of different lengths can share a batch. Compressed streams cannot be padded."""
    return all(_extra_state_kind(*split(layer)) != "compressed" for layer in layers)


def _extra_state_kind(rows: Rows | None, state: State | None) -> str | None:
    """Return what a layer holds besides keys and values: "recurrent", "compressed" or None."""
    if state and all(name.rpartition("_")[0] in _RECURRENT for name in state.parts):
        return "recurrent"
    return "compressed" if state or (rows and len(rows.parts) > 2) else None


def restored_dtype(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """Return the dtype in which a model is given rows that are stored as `own`. No model takes FP8."""
    return wanted or (torch.bfloat16 if own.itemsize == 1 else own)


def build_cache(
    sequences: Sequence[Sequence[Any]],
    tokens: Tensor,
    own: torch.dtype,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> RestoredCache:
    """Build a transformers cache for a batch of sequences, padding the shorter ones on the left.

    Args:
        sequences: Each sequence's layers. An empty list is a sequence with no tokens.
        tokens: The tokens of the longest sequence.
        own, dtype: The sequences' dtype, and the one to convert it and FP8 to. Other parts keep theirs.
    """
    target = restored_dtype(own, dtype)

    def convert(part: Tensor, scale: Tensor | None = None) -> Tensor:
        part = part.to(device)
        if scale is not None:
            return (part.float() * scale.to(part.device)[:, None, None]).to(target)
        return part.to(target) if part.dtype == own or part.dtype.itemsize == 1 else part

    cache, filled = RestoredCache(tokens), [layers for layers in sequences if layers]
    for index in range(len(filled[0]) if filled else 0):
        pairs = [split(layers[index]) if layers else (None, None) for layers in sequences]
        if any(each and each.ggml for each, _ in pairs):
            raise CacheError("This cache is in llama.cpp's own types, which transformers cannot use. Prefill instead.")
        rows = [
            {name: convert(part, each.scales.get(name)) for name, part in each.parts.items()} if each else None
            for each, _ in pairs
        ]
        states = [{name: convert(part) for name, part in each.parts.items()} if each else None for _, each in pairs]
        window = max((each.window or 0 for each, _ in pairs if each), default=0)
        extra = _extra_state_kind(*split(filled[0][index]))
        cache.layers.append(
            _build_layer(index, _stack(rows, len(tokens), window), _stack(states), window, extra, len(tokens))
        )
    return cache


def _stack(
    sequences: Sequence[dict[str, Tensor] | None], length: int | None = None, window: int = 0
) -> dict[str, Tensor]:
    """Stack each named part across a batch, with zeros for padding and for a sequence with no tokens.

    If `length` is given, the parts are rows, and are padded to that many, or to what `window` keeps.
    """
    stacked = {}
    for name, like in next(filter(None, sequences), {}).items():
        parts = [each[name] if each else torch.zeros_like(like) for each in sequences]
        if length is not None:
            count = min(length, window - 1) if window else length
            parts = [
                x if x.shape[1] == count else torch.nn.functional.pad(x, (0, 0, count - x.shape[1], 0)) for x in parts
            ]
        stacked[name] = parts[0][None] if len(parts) == 1 else torch.stack(parts)
    return stacked


def _build_layer(
    index: int, rows: dict[str, Tensor], state: dict[str, Tensor], window: int, extra: str | None, length: int
) -> Any:
    """Create the transformers layer that holds these rows and this state after `length` tokens."""
    if not rows and not state:
        return getattr(cache_utils, "DummyLayer", cache_utils.DynamicLayer)()
    kind = _DYNAMIC[bool(window), extra] if rows else "LinearAttentionLayer"
    foreign = [name for name in state if extra != "recurrent" and not (rows and name.startswith(("stream_", "tail_")))]
    if foreign or (rows and not {"keys", "values"} <= rows.keys()) or not hasattr(cache_utils, kind):
        raise CacheError(
            f"This release of transformers has no layer for the parts {[*rows, *state]} of layer {index}. "
            "Give the cache to the engine that made it."
        )
    options = {"sliding_window": window} if window else {}
    if extra == "recurrent":
        options["number_of_states"] = 1 + max(int(name.rpartition("_")[2]) for name in state)
    layer = getattr(cache_utils, kind)(**options)
    if not length:
        return layer
    if rows:
        layer.update(rows.pop("keys"), rows.pop("values"))
    if window:
        layer.cumulative_length = length
    for name, part in rows.items():
        layer.compressed_states[name] = part[:, 0].clone()
    for name, part in state.items():
        role, _, key = name.partition("_")
        if role in _RECURRENT:
            getattr(layer, f"update_{role}_state")(part, state_idx=int(key))
        else:
            (layer.compressed_states if role == "stream" else layer.compression_tails)[key] = part.clone()
    if extra == "recurrent":
        layer.cumulative_length_linear.fill_(length)
    return layer
