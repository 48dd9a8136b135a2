"""Parting a cache into rows, which chunks hold once, and what is valid at one position, which checkpoints hold."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import KVCache, Rows, Window, worst
from kvdelta.errors import CacheError
from kvdelta.format.contents import Contents


def needs_checkpoints(kv: KVCache) -> bool:
    """Whether it has a state, or a window that has wrapped."""
    return bool(kv.states) or any(kv.firsts)


def _last(layer: Rows, count: int) -> Window:
    """A full layer becomes a window of 1, which needs no rows. So every layer keeps its place in a profile's chain."""
    parts = {name: part[:, layer.count - count :] for name, part in layer.parts.items()}
    return Window(parts, layer.scales, ggml=layer.ggml, window=layer.window or 1)


def rows_only(kv: KVCache) -> KVCache:
    """A view without states, and without the rows of sliding layers."""
    rows = kv.without_states()
    rows.attention = tuple(_last(layer, 0) if layer.window else layer for layer in kv.attention)
    return rows


class Snapshot(NamedTuple):
    """What `rows_only` leaves out of a cache, ready to be saved as a checkpoint."""

    cache: KVCache  # Of the last tokens only: as many as its longest window needs.
    tokens: Tensor  # All of them.
    branch: bool = False

    @classmethod
    def of(cls, kv: KVCache, *, branch: bool = False) -> "Snapshot":
        """A copy, which keeps none of the engine's tensors alive."""
        if not isinstance(kv, KVCache):
            raise CacheError(f"A checkpoint is a KVCache, not a {type(kv).__name__}. Use KVCache.from_transformers.")
        kv.prefix(kv.stop)  # Raises unless it can be resumed.
        counts = [min((layer.window or 1) - 1, layer.count) for layer in kv.attention]
        part = kv.slice(kv.stop - max(counts, default=0), kv.stop)
        part.attention, part.lineage = tuple(map(_last, part.attention, counts)), None
        return cls(
            part.map(lambda x: x.detach().clone(memory_format=torch.contiguous_format)), kv.tokens.clone(), branch
        )


def check_matches(chunks: Contents, snapshot: Contents) -> None:
    if (snapshot.row_layout(), snapshot.state_parts().keys()) != (chunks.row_layout(), chunks.state_parts().keys()):
        raise CacheError("A checkpoint has other layers than its chunks. Use a namespace for each model.")


def completed(rows: KVCache, snapshot: KVCache) -> KVCache:
    """`rows`, which ends where a snapshot was taken, with that one's windows and states."""
    whole = copy.copy(rows)
    pairs = zip(rows.attention, snapshot.attention, strict=True)
    whole.attention = tuple(theirs if (theirs.window or 1) > 1 else ours for ours, theirs in pairs)
    whole.states, whole.provenance = snapshot.states, worst(rows.provenance, snapshot.provenance)
    whole.quantised = max(rows.quantised, snapshot.quantised)
    return whole
