"""Telling whether two caches hold the same model's rows, up to the rounding of another pass."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP16, FP32, Array
from kvdelta.cache.kvcache import KVCache
from kvdelta.cache.layers import Rows, split
from kvdelta.errors import CacheError
from kvdelta.format.frame import SINKS

# A pass of another length rounds differently. This is how far a token's rows may then move, relative to their length
# and in units of their dtype's precision. Each layer adds to it.
_TOLERANCE, _TOLERANCE_PER_LAYER = 2.0, 0.25
_FINEST = float(np.finfo(FP16).eps)  # A GPU may multiply fp32 with no more bits than fp16 has.


def _floats(layer: Rows, name: str) -> Array:
    part = arrays.to_host(layer.parts[name]).astype(FP32)
    return part * layer.scales[name][:, None, None] if name in layer.scales else part


def _are_close(ours: Array, theirs: Array, tolerance: float) -> bool:
    """Compare two [heads, tokens, channels] by the median token, since rounding may send one to another expert."""
    with arrays.ignoring_float_errors():
        errors = np.linalg.norm(ours - theirs, axis=(0, 2)) - tolerance * np.linalg.norm(ours, axis=(0, 2))
        return bool(np.quantile(errors, 0.5, method="lower") <= 0)


def agree(fresh: KVCache, kv: KVCache, start: int, slack: float = 1.0) -> bool:
    """Whether two caches agree up to rounding, in the rows that both hold from `start` on and in their states."""
    if fresh.shapes != kv.shapes or fresh.states.keys() != kv.states.keys():
        return False
    kinds = [ml_dtypes.finfo(each.array_dtype) for each in (fresh, kv)]
    precision = max(_FINEST if kind.bits == 8 else max(float(kind.eps), _FINEST) for kind in kinds)
    # FP8 rounds a row once, and is not computed in.
    fp8 = max(float(kind.eps) if kind.bits == 8 else 0 for kind in kinds)

    def tolerance(depth: int) -> float:
        return float(slack * precision * (_TOLERANCE + _TOLERANCE_PER_LAYER * depth) + fp8)

    depths = [depth for depth, layer in enumerate(kv.array_layers) if split(layer)[0]]
    for index, depth in enumerate(depths):
        if (first := max(start, kv.first(index), fresh.first(index))) < fresh.stop:
            ours, theirs = (each.slice(first, fresh.stop).attention[index] for each in (fresh, kv))
            if ours.parts.keys() != theirs.parts.keys() or not all(
                _are_close(_floats(ours, name), _floats(theirs, name), tolerance(depth)) for name in ours.parts
            ):
                return False
    if not (fresh.stop == kv.stop and fresh.holds_state and kv.holds_state):
        return True
    for depth, state in fresh.states.items():
        for name, part in state.parts.items():
            ours_flat, theirs_flat = (
                arrays.to_host(x).astype(FP32).reshape(1, 1, -1) for x in (part, kv.states[depth].parts[name])
            )
            if not _are_close(ours_flat, theirs_flat, tolerance(depth)):
                return False
    return True


def check_against_stored(kv: KVCache, get: Callable[[Array], KVCache | None]) -> None:
    """Raise `CacheError` if a store's `get` gives other rows for the first tokens. This needs no model."""
    stored = get(kv.ids[:SINKS] if kv.resumable(min(SINKS, len(kv))) else kv.ids)
    if stored and not agree(stored.slice(0, min(SINKS, len(stored))), kv, 0):
        raise CacheError(
            "The store has another model's rows for these tokens, and its codec has no model by which to tell the "
            "two apart. Open it with Store.for_model, or give each model a namespace."
        )
