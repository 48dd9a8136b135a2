"""Splitting a cache into its rows, which go in chunks, and its windows and states, which go in a checkpoint."""

import copy
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.cache import KVCache, Rows, Window, contents_of, copy_rows, worst
from kvdelta.cache.memory import allocate
from kvdelta.errors import CacheError
from kvdelta.format.contents import Contents

# What a checkpoint is for, which decides how long the store keeps it.
#   "shared": many conversations begin with what comes before it, as at the end of a system prompt.
#   "prompt": the conversation's next prompt is sure to share what comes before it.
#   "reply": it ends a reply, which the next prompt may or may not bring back token for token.
Kind = Literal["shared", "prompt", "reply"]


def needs_checkpoints(kv: KVCache) -> bool:
    """Whether a cache has a recurrent state, or a sliding window that has wrapped."""
    return bool(kv.states) or any(kv.firsts)


def _last(layer: Rows, count: int) -> Window:
    """Return a layer's last `count` rows as a window.

    A full layer becomes an empty window of 1, so that every layer keeps its place in a profile's chain.
    """
    parts = {name: part[:, layer.count - count :] for name, part in layer.parts.items()}
    return Window(parts, layer.scales, ggml=layer.ggml, window=layer.window or 1)


def joined(pieces: Sequence[KVCache]) -> KVCache:
    """Copy the rows of consecutive pieces of a sequence into one cache."""
    contents = functools.reduce(Contents.join, map(contents_of, pieces))
    whole = allocate(contents, np.concatenate([piece.ids for piece in pieces]))
    for piece in pieces:
        copy_rows(piece, whole)
    return whole


def rows_only(kv: KVCache) -> KVCache:
    """Return a view of a cache without its states, and without the rows of its sliding layers."""
    rows = kv.without_states()
    rows.attention = tuple(_last(layer, 0) if layer.window else layer for layer in kv.attention)
    return rows


class Snapshot(NamedTuple):
    """The windows and states of a cache at its end, ready to be saved as a checkpoint."""

    # It covers only the last tokens: as many as its longest window needs, or fewer if the store has the earlier rows.
    cache: KVCache
    tokens: Array  # All the tokens up to the snapshot.
    kind: Kind = "prompt"

    @classmethod
    def of(cls, kv: KVCache, kind: Kind = "prompt") -> "Snapshot":
        """Copy a cache's windows and states. The copy keeps none of the engine's tensors alive."""
        if not isinstance(kv, KVCache):
            raise CacheError(f"A checkpoint is a KVCache, not a {type(kv).__name__}. Use KVCache.from_transformers.")
        kv.prefix(kv.stop)  # Raises unless it can be resumed.
        counts = [min((layer.window or 1) - 1, layer.count) for layer in kv.attention]
        part = kv.slice(kv.stop - max(counts, default=0), kv.stop)
        part.attention, part.lineage = tuple(map(_last, part.attention, counts)), None
        return cls(part.map_arrays(lambda x: x.copy()), kv.ids.copy(), kind)

    @property
    def shared_from(self) -> int | None:
        """The position where the windows begin, if checkpoints can share their rows: if all windows are alike."""
        sizes = {(layer.window, layer.count) for layer in self.cache.attention if (layer.window or 1) > 1}
        if len(sizes) != 1:
            return None
        (window, count), stop = sizes.pop(), self.cache.stop
        return max(stop - max((window or 1) - 1, count), 0) if count == len(self.cache) else None

    @property
    def whole_bytes(self) -> int:
        """The raw size of the states and the windows, with any rows that were left out because the store has them."""
        contents, first = contents_of(self.cache), self.shared_from
        return (contents if first is None else windows_from(contents, first)).nbytes


def windows_from(snapshot: Contents, first: int) -> Contents:
    """Return the description of a snapshot whose sliding layers have their rows from position `first` on."""
    firsts = [first if (layer.window or 1) > 1 else snapshot.stop for layer in snapshot.layers]
    return snapshot.with_firsts(first, snapshot.stop, firsts)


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
