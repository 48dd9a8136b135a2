"""vLLM's cache groups, which are sets of layers that share a block table, and the blocks that a position needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvdelta.engines.vllm.messages import Blocks
from kvdelta.errors import EngineError

_KINDS = ("FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec", "MambaSpec")
_NULL_BLOCK = 0  # What a block table holds where vLLM has no block.


class CacheGroup(NamedTuple):
    """The size of a cache group's blocks, and whether its layers have a sliding window or a recurrent state."""

    block: int  # In tokens.
    window: int | None = None
    is_state: bool = False

    @classmethod
    def of(cls, spec: Any) -> "CacheGroup":
        """Read a cache group's or a layer's `KVCacheSpec`."""
        for each in getattr(spec, "kv_cache_specs", {"": spec}).values():
            if (kind := type(each).__name__) not in _KINDS:
                raise EngineError(f"kvdelta cannot keep the layers that vLLM calls {kind}. Remove the connector.")
        return cls(each.block_size, each.sliding_window if kind == "SlidingWindowSpec" else None, kind == "MambaSpec")

    @property
    def needs_checkpoints(self) -> bool:
        return self.is_state or self.window is not None

    def first(self, start: int, stop: int) -> int:
        """Return the first position whose rows a model needs to go on at `stop`, if it has those before `start`.

        A window begins with a whole block, since vLLM offers every loaded block to other requests.
        """
        return max(start, (stop - self.window + 1) // self.block * self.block) if self.window else start

    def indices(self, start: int, stop: int) -> range:
        """Return the indices in a block table of the blocks that a model needs to go on at `stop`."""
        first = stop - 1 if self.is_state else self.first(start, stop)
        return range(first // self.block, -(-stop // self.block)) if first < stop else range(0)


def pick(tables: Sequence[Sequence[int]], wanted: Sequence[range]) -> Blocks | None:
    """Return the blocks at the wanted indices of each block table, or None if vLLM lacks any of them."""
    blocks = []
    for table, indices in zip(tables, wanted, strict=True):
        if any(index >= len(table) or table[index] == _NULL_BLOCK for index in indices):
            return None
        blocks.append({index: table[index] for index in indices})
    return blocks
