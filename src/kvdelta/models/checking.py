"""Telling whether a model computed a cache, by computing a few of its rows again. This needs torch."""

from typing import Any

from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache
from kvdelta.cache.agreement import agree
from kvdelta.format.frame import SINKS
from kvdelta.models import prefill

_SLACK_ON_RESTORE = 2.0  # On a restore the model's key has matched, and a false alarm would cost every later hit.

OTHER_ROWS = (
    "the store's rows for these tokens are not those that the model computes now (if the model is as it should be, "
    "remove that conversation)"
)


def starts_alike(model: Any, kv: KVCache, slack: float = _SLACK_ON_RESTORE) -> bool:
    """Whether the model gives the cache's first rows, which even a lossy rung keeps exact. It takes one short pass.

    A cache whose layers have all dropped their first rows passes unchecked.
    """
    return all(kv.firsts) or agree(prefill.run_fresh(model, as_tensor(kv.ids[:SINKS])), kv, 0, slack)


def computed_by(model: Any, kv: KVCache, *, in_one_pass: bool = False) -> bool:
    """Whether the model gives the cache's rows at its start, in its middle and at its end.

    The tokens are prefilled whole if the cache cannot be resumed at those places, or with `in_one_pass`, which is for
    a model whose rows depend on a pass's length.
    """
    if int(kv.ids.max()) >= model.get_input_embeddings().weight.shape[0]:
        return False
    starts = {max(len(kv) - SINKS, 0), max(len(kv) // 2, kv.quantised)} - {0, len(kv)}
    if in_one_pass or not all(map(kv.resumable, starts)) or kv.states:
        with prefill.quick_products(model):
            fresh = prefill.run_fresh(model, as_tensor(kv.ids))
        return agree(fresh, kv, 0) and agree(fresh, kv, max(len(kv) - SINKS, 0))
    return starts_alike(model, kv, 1.0) and all(agree(_continued(model, kv, start), kv, start) for start in starts)


def _continued(model: Any, kv: KVCache, start: int) -> KVCache:
    """Return the cache up to `start`, with the next few rows computed on top of it by the model."""
    cache = prefill.resumed_cache(kv.prefix(start), dtype=model.dtype, device=model.device)
    tokens = as_tensor(kv.ids[: start + SINKS])
    prefill.run(model, tokens[start:], cache)
    return KVCache.from_transformers(cache, tokens)
