"""Keeping vLLM from reusing the blocks of a save until every rank has copied them."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from kvdelta.engines.vllm.messages import Save


class Reservations:
    """A reservation is one more reference to a block in vLLM's `BlockPool`, so it outlasts the block's request."""

    def __init__(self, pool: Any, ranks: int) -> None:
        self._pool, self._ranks = pool, ranks
        self._blocks: dict[int, list[Any]] = {}  # By the save's number.
        self._copies = Counter[int]()

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @property
    def free_blocks_soon(self) -> bool:
        """Whether some block is held only by a save, and so will be free once that has been copied."""
        return any(block.ref_cnt == 1 for blocks in self._blocks.values() for block in blocks)

    def add(self, save: Save) -> None:
        self._blocks[save.number] = [self._pool.blocks[block] for table in save.blocks for block in table.values()]
        self._pool.touch(self._blocks[save.number])

    def copied(self, numbers: Iterable[int]) -> None:
        """Count one rank's report for each save, and release the saves that every rank has now copied."""
        for number in numbers:
            self._copies[number] += 1
            if self._copies[number] == self._ranks:
                self.remove(number)

    def remove(self, number: int) -> None:
        self._copies.pop(number, None)
        self._pool.free_blocks(reversed(self._blocks.pop(number)))  # vLLM evicts a sequence's last blocks first.

    def lifted(self, act: Callable[[], bool]) -> bool:
        """Call `act` with every reservation released, and then reserve again. `act` must allocate no block."""
        for blocks in self._blocks.values():
            self._pool.free_blocks(reversed(blocks))
        try:
            return act()
        finally:
            for blocks in self._blocks.values():
                self._pool.touch(blocks)
