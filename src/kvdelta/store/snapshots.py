"""Splitting a cache into its rows, which go in chunks, and its windows and states, which go in a checkpoint."""

import copy
from typing import NamedTuple

from kvdelta.arrays import Array
from kvdelta.cache import KVCache, Rows, Window, worst
from kvdelta.errors import CacheError
from kvdelta.format.contents import Contents


def needs_checkpoints(kv: KVCache) -> bool:
    """Whether a cache has a recurrent state, or a sliding window that has wrapped."""
    return bool(kv.states) or any(kv.firsts)


def _last(layer: Rows, count: int) -> Window:
    """Return a layer's last `count` rows as a window.

    A full layer becomes an empty window of 1, so that every layer keeps its place in a profile's chain.
    """
    parts = {name: part[:, layer.count - count :] for name, part in layer.parts.items()}
    return Window(parts, layer.scales, ggml=layer.ggml, window=layer.window or 1)


def rows_only(kv: KVCache) -> KVCache:
    """Return a view of a cache without its states, and without the rows of its sliding layers."""
    rows = kv.without_states()
    rows.attention = tuple(_last(layer, 0) if layer.window else layer for layer in kv.attention)
    return rows


class Snapshot(NamedTuple):
    """The windows and states of a cache at its end, ready to be saved as a checkpoint."""

    cache: KVCache  # It covers only the last tokens: as many as its longest window needs.
    tokens: Array  # All the tokens up to the snapshot.
    branch: bool = False  # Whether prompts have been seen to diverge here.

    @classmethod
    def of(cls, kv: KVCache, *, branch: bool = False) -> "Snapshot":
        """Copy a cache's windows and states. The copy keeps none of the engine's tensors alive."""
        if not isinstance(kv, KVCache):
            raise CacheError(f"A checkpoint is a KVCache, not a {type(kv).__name__}. Use KVCache.from_transformers.")
        kv.prefix(kv.stop)  # Raises unless it can be resumed.
        counts = [min((layer.window or 1) - 1, layer.count) for layer in kv.attention]
        part = kv.slice(kv.stop - max(counts, default=0), kv.stop)
        part.attention, part.lineage = tuple(map(_last, part.attention, counts)), None
        return cls(part.map_arrays(lambda x: x.copy()), kv.ids.copy(), branch)


def check_matches(chunks: Contents, snapshot: Contents) -> None:
    if (snapshot.row_layout(), snapshot.state_parts().keys()) != (chunks.row_layout(), chunks.state_parts().keys()):
        raise CacheError("A checkpoint has other layers than its chunks. Use a namespace for each model.")


def completed(rows: KVCache, snapshot: KVCache) -> KVCache:
    """Return `rows` with the windows and states of the snapshot that was taken at its end."""
    whole = copy.copy(rows)
    pairs = zip(rows.attention, snapshot.attention, strict=True)
    whole.attention = tuple(theirs if (theirs.window or 1) > 1 else ours for ours, theirs in pairs)
    whole.states, whole.provenance = snapshot.states, worst(rows.provenance, snapshot.provenance)
    whole.quantised = max(rows.quantised, snapshot.quantised)
    return whole
