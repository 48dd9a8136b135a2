"""vLLM's cache groups, which are sets of layers that share a block table, and the blocks that a position needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvdelta.engines.vllm import versions
from kvdelta.engines.vllm.messages import Blocks
from kvdelta.errors import EngineError

_NULL_BLOCK = 0  # What a block table holds where vLLM has no block.


class CacheGroup(NamedTuple):
    """The size of a cache group's blocks, and whether its layers have a sliding window or a recurrent state."""

    block: int  # In tokens.
    window: int | None = None
    is_state: bool = False

    @classmethod
    def of(cls, group: Any) -> "CacheGroup":
        """Read one of vLLM's cache groups. Raise `EngineError` unless it is plain rows or states that may be reused."""
        kind, block, window, is_cacheable, specs = versions.describe(group)
        if kind not in ("full", "sliding", "state"):
            raise EngineError(f"kvdelta cannot keep the layers that vLLM calls {kind}. Remove the connector.")
        if not (is_cacheable and group.enable_kv_transfer) or group.host_resident:
            raise EngineError(
                "kvdelta cannot keep layers that vLLM leaves out of its prefix cache. Remove the connector."
            )
        for spec in specs.values() if kind != "state" else ():
            if spec.num_head_slots is not None:
                raise EngineError(
                    "kvdelta cannot read a cache that keeps keys and values as separate planes. "
                    "Unset VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT, or use --attention-backend TRITON_ATTN."
                )
            if spec.tokens_per_state != 1:
                raise EngineError("kvdelta cannot keep layers that have no row for each token. Remove the connector.")
        return cls(block, window, kind == "state")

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
