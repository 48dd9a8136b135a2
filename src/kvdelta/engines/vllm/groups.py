"""vLLM's cache groups: sets of layers that share a block table, and which blocks of it a position needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvdelta.engines.vllm.messages import Blocks
from kvdelta.errors import EngineError

_KINDS = ("FullAttentionSpec", "MLAAttentionSpec", "SlidingWindowSpec", "MambaSpec")
_NULL_BLOCK = 0  # What a block table holds where vLLM has no block.


class Group(NamedTuple):
    block: int  # In tokens.
    window: int | None = None
    is_state: bool = False

    @classmethod
    def of(cls, spec: Any) -> "Group":
        """From a group's or a layer's `KVCacheSpec`."""
        for each in getattr(spec, "kv_cache_specs", {"": spec}).values():
            if (kind := type(each).__name__) not in _KINDS:
                raise EngineError(f"kvdelta cannot keep the layers that vLLM calls {kind}. Remove the connector.")
        return cls(each.block_size, each.sliding_window if kind == "SlidingWindowSpec" else None, kind == "MambaSpec")

    @property
    def needs_checkpoints(self) -> bool:
        return self.is_state or self.window is not None

    def first(self, start: int, stop: int) -> int:
        """Where the rows begin that a model needs to go on at `stop`, if it has those before `start`.

        A window begins with a whole block, since vLLM offers every block that is loaded to other requests.
        """
        return max(start, (stop - self.window + 1) // self.block * self.block) if self.window else start

    def indices(self, start: int, stop: int) -> range:
        """Of the blocks that hold those rows, or the state."""
        first = stop - 1 if self.is_state else self.first(start, stop)
        return range(first // self.block, -(-stop // self.block)) if first < stop else range(0)


def pick(tables: Sequence[Sequence[int]], wanted: Sequence[range]) -> Blocks | None:
    """The blocks at each group's indices, or None if vLLM lacks one."""
    blocks = [dict(zip(at, table[at.start : at.stop], strict=False)) for table, at in zip(tables, wanted, strict=True)]
    whole = all(len(found) == len(at) for found, at in zip(blocks, wanted, strict=True))
    return blocks if whole and not any(_NULL_BLOCK in found.values() for found in blocks) else None
