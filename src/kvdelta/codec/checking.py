"""Telling whether a model computed a cache, by computing a few of its rows again."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP16, FP32, Array
from kvdelta.cache import KVCache, Rows
from kvdelta.cache.layers import split
from kvdelta.errors import CacheError
from kvdelta.format.frame import SINKS

# A pass of another length rounds differently. This is how far a token's rows may then move, relative to their length
# and in units of their dtype's precision. Each layer adds to it.
_TOLERANCE, _TOLERANCE_PER_LAYER = 2.0, 0.25
_FINEST = float(np.finfo(FP16).eps)  # A GPU may multiply fp32 with no more bits than fp16 has.
_SLACK_ON_RESTORE = 2.0  # On a restore the model's key has matched, and a false alarm would cost every later hit.

OTHER_ROWS = (
    "the store's rows for these tokens are not those that the model computes now (if the model is as it should be, "
    "remove that conversation)"
)


def _floats(layer: Rows, name: str) -> Array:
    part = arrays.to_host(layer.parts[name]).astype(FP32)
    return part * layer.scales[name][:, None, None] if name in layer.scales else part


def _are_close(ours: Array, theirs: Array, tolerance: float) -> bool:
    """Compare two [heads, tokens, channels] by the median token, since rounding may send one to another expert."""
    with arrays.ignoring_float_errors():
        errors = np.linalg.norm(ours - theirs, axis=(0, 2)) - tolerance * np.linalg.norm(ours, axis=(0, 2))
        return bool(np.quantile(errors, 0.5, method="lower") <= 0)


def _agree(fresh: KVCache, kv: KVCache, start: int, slack: float = 1.0) -> bool:
    """Whether two caches agree up to rounding, in the rows that both hold from `start` on and in their states."""
    if fresh.shapes != kv.shapes or fresh.states.keys() != kv.states.keys():
        return False
    kinds = [ml_dtypes.finfo(each.array_dtype) for each in (fresh, kv)]
    precision = max(_FINEST if kind.bits == 8 else max(float(kind.eps), _FINEST) for kind in kinds)
    fp8 = max(
        float(kind.eps) if kind.bits == 8 else 0 for kind in kinds
    )  # FP8 rounds a row once, and is not computed in.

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


def starts_alike(model: Any, kv: KVCache, slack: float = _SLACK_ON_RESTORE) -> bool:
    """Whether the model gives the cache's first rows, which even a lossy rung keeps exact. It takes one short pass.

    A cache whose layers have all dropped their first rows passes unchecked.
    """
    from kvdelta.arrays.tensors import as_tensor
    from kvdelta.models import prefill

    return all(kv.firsts) or _agree(prefill.run_fresh(model, as_tensor(kv.ids[:SINKS])), kv, 0, slack)


def computed_by(model: Any, kv: KVCache, *, in_one_pass: bool = False) -> bool:
    """Whether the model gives the cache's rows at its start, in its middle and at its end.

    The tokens are prefilled whole if the cache cannot be resumed at those places, or with `in_one_pass`, which is for
    a model whose rows depend on a pass's length.
    """
    from kvdelta.arrays.tensors import as_tensor
    from kvdelta.models import prefill

    if int(kv.ids.max()) >= model.get_input_embeddings().weight.shape[0]:
        return False
    starts = {max(len(kv) - SINKS, 0), max(len(kv) // 2, kv.quantised)} - {0, len(kv)}
    if in_one_pass or not all(map(kv.resumable, starts)) or kv.states:
        with prefill.quick_products(model):
            fresh = prefill.run_fresh(model, as_tensor(kv.ids))
        return _agree(fresh, kv, 0) and _agree(fresh, kv, max(len(kv) - SINKS, 0))
    return starts_alike(model, kv, 1.0) and all(_agree(_continued(model, kv, start), kv, start) for start in starts)


def check_against_stored(kv: KVCache, get: Callable[[Array], KVCache | None]) -> None:
    """Raise `CacheError` if a store's `get` gives other rows for the first tokens. This needs no model."""
    stored = get(kv.ids[:SINKS] if kv.resumable(min(SINKS, len(kv))) else kv.ids)
    if stored and not _agree(stored.slice(0, min(SINKS, len(stored))), kv, 0):
        raise CacheError(
            "The store has another model's rows for these tokens, and its codec has no model by which to tell the "
            "two apart. Open it with Store.for_model, or give each model a namespace."
        )


def _continued(model: Any, kv: KVCache, start: int) -> KVCache:
    """Return the cache up to `start`, with the next few rows computed on top of it by the model."""
    from kvdelta.arrays.tensors import as_tensor
    from kvdelta.models import prefill

    cache = prefill.resumed_cache(kv.prefix(start), dtype=model.dtype, device=model.device)
    tokens = as_tensor(kv.ids[: start + SINKS])
    prefill.run(model, tokens[start:], cache)
    return KVCache.from_transformers(cache, tokens)
