"""The layers of a compressed cache that stay as transformers holds them: sliding windows and recurrent state."""

import copy
from typing import Any

from torch import Tensor
from transformers import cache_utils

from kvdelta.cache import KVCache, Rows, Window, transformers
from kvdelta.cache.layers import Layer, combine, split
from kvdelta.store.snapshots import Kind, Snapshot


def is_plain(layer: Any) -> bool:
    """Whether a transformers cache layer holds a window or a state."""
    return bool(getattr(layer, "is_sliding", False)) or hasattr(layer, "conv_states")


def copied(layer: Any) -> Any:
    """Return a deep copy of a layer, without the `get_seq_length` that ties it to its compressed cache."""
    bare = copy.copy(layer)
    vars(bare).pop("get_seq_length", None)
    return copy.deepcopy(bare)


def nbytes(thing: Any) -> int:
    """Return the size of all the tensors in nested dicts and lists, such as a transformers cache layer's `vars`."""
    if isinstance(thing, Tensor):
        return thing.nbytes
    items = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, tuple | list) else ()
    return sum(map(nbytes, items))


def can_crop(layer: Any) -> bool:
    """Whether a layer can go back. A full window or a state can only while speculative decoding records its past."""
    if getattr(layer, "record_past", False):
        return True
    return not hasattr(layer, "conv_states") and layer.get_seq_length() < layer.sliding_window


def snapshot(layers: list[Any], empty: KVCache, tokens: Tensor, kind: Kind) -> Snapshot:
    """Copy the layers' windows and states. `empty` is a cache of no tokens with the right shapes and producer."""

    def with_window_and_state(ours: Layer, theirs: Layer) -> Layer:
        rows, _ = split(ours)
        window, state = split(theirs)
        # In a snapshot, a compressed layer appears as a window of no rows.
        return combine(window or (rows and Window(rows.parts, window=rows.window or 1)), state)

    kv = copy.copy(empty)
    read = transformers.read_layers(cache_utils.Cache(layers=layers), len(tokens))
    kv.tokens, kv.layers = tokens, [with_window_and_state(*pair) for pair in zip(empty.layers, read, strict=True)]
    return Snapshot.of(kv, kind)


def restore(layers: list[Any], stored: KVCache, tokens: Tensor, device: Any) -> None:
    """Give new layers the windows and states at the end of `stored`."""

    def plain(ours: Any, theirs: Layer) -> Layer:
        rows, state = split(theirs)
        window = ours.sliding_window if getattr(ours, "is_sliding", False) else None
        return combine(Window(rows.parts, window=window) if isinstance(rows, Rows) and window else None, state)

    kept = [plain(*pair) for pair in zip(layers, stored.layers, strict=True)]
    rebuilt = transformers.build_cache([kept], tokens, stored.dtype, None, device)
    for ours, built in zip(layers, rebuilt.layers, strict=True):
        if is_plain(ours):
            vars(ours).update(vars(built))
