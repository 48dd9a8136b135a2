"""The scheduler's choice of what to save, and when: only what the store lacks, soon after it has been computed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvdelta.cache import Producer, Provenance, worst
from kvdelta.engines.vllm.groups import CacheGroup, pick
from kvdelta.engines.vllm.lookups import Lookup
from kvdelta.engines.vllm.messages import Save
from kvdelta.engines.vllm.reservations import Reservations
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.predictors.rung import Rung

_TOKENS_PER_SAVE = 2048  # A long prompt or reply is saved in parts of about this many tokens.

StateBlock = tuple[int, int, int]  # As vLLM offers a state: its group, its block and its position.


@dataclass
class Tracked:
    """A request that uses the store."""

    request: Any
    producer: Producer
    lookup: Lookup
    held: int = 0  # The length of the prefix that vLLM's own cache had.
    is_admitted: bool = False  # Whether its look-up has been acted on. If it is preempted, it needs another.
    is_running: bool = False  # Whether its blocks hold what its count of computed tokens says.
    has_failed: bool = False  # Whether a load for it has failed.
    stored: int | None = None  # How far the store has its rows or soon will. None: as far as the look-up says.
    planned: int = 0  # The position at which its last save was due.
    has_saved: bool = False


def row_block(groups: Sequence[CacheGroup]) -> int:
    """Return the fewest tokens that fill whole blocks in every cache group with rows, or else a state's block."""
    return math.lcm(*[group.block for group in groups if not group.is_state] or [groups[0].block])


class Saving:
    """Queues saves, and reserves their blocks.

    `manager` is vLLM's `KVCacheManager`. If the engine `speculates`, a state may be the one after a rejected token.
    """

    def __init__(
        self, manager: Any, groups: Sequence[CacheGroup], reservations: Reservations, rung: Rung, *, speculates: bool
    ) -> None:
        self._manager, self._groups, self._reservations, self._rung = manager, groups, reservations, rung
        self._block, self._speculates = row_block(groups), speculates
        self._has_state = any(group.is_state for group in groups)
        self._needs_checkpoints = any(group.needs_checkpoints for group in groups)
        self._numbers, self._queued = itertools.count(), list[Save]()
        # The worst provenance loaded so far, which every later save is marked with. Rows computed on top of inexact
        # ones are inexact, and vLLM shares blocks between requests.
        self._provenance: Provenance = "exact"

    @property
    def _filed_as(self) -> Provenance:
        """The provenance under which the store will file this process's saves."""
        return self._provenance if self._rung.provenance == "exact" else self._rung.provenance

    def note_load(self, provenance: Provenance) -> None:
        self._provenance = worst(self._provenance, provenance)

    def branch(self, tracked: Tracked) -> int:
        """Return the position at which other conversations branch off a request and want a checkpoint, or 0."""
        return tracked.lookup.branch(self._filed_as) if self._needs_checkpoints and tracked.lookup.done else 0

    def computes(self, tracked: Tracked, stop: int, states: Iterable[StateBlock]) -> None:
        """Queue the saves that fall due in a step that computes a request up to `stop`."""
        request, prompt = tracked.request, tracked.request.num_prompt_tokens
        stop = min(stop, max(prompt, request.num_tokens - 1))  # Later tokens are unchecked drafts.
        offered = defaultdict[int, dict[int, int]](dict)
        for group, block, position in states:
            if position <= prompt:
                offered[position][group] = block
        if self._has_state:
            due = list(offered)
        elif tracked.planned >= self._round_to_block(prompt):
            due = []
        elif self._needs_checkpoints:  # The same prompt will resume before its last token.
            due = [self.branch(tracked), self._round_to_block(prompt - 1)]
        else:
            due = [self._round_to_block(prompt)]
        for position in sorted(due):
            if tracked.planned < position <= stop:
                self._save(tracked, position, offered[position] if self._needs_checkpoints else None)
        if stop - tracked.planned >= _TOKENS_PER_SAVE + self._block and not self._rung.method.needs_tokens:
            self._save(tracked, self._round_to_block(stop - stop % CHUNK_TOKENS), None)

    def finishes(self, tracked: Tracked) -> None:
        """Queue a request's last save, before vLLM frees its blocks.

        The blocks hold windows and states only for the request's very end, which may be within a block.
        """
        request = tracked.request
        computed = request.num_computed_tokens
        stop = min(computed - request.num_in_flight_tokens * self._speculates, request.num_tokens)
        if not self._needs_checkpoints or (self._has_state and (self._speculates or stop != computed)):
            self._save(tracked, self._round_to_block(stop), None)
        elif stop >= min(self._block, CHUNK_TOKENS):
            tables, states = self._manager.get_block_ids(request.request_id), dict[int, int]()
            for index, group in enumerate(self._groups):
                if group.is_state:
                    states[index] = tables[index][(stop - 1) // group.block]
            self._save(tracked, stop, states)

    def take(self) -> list[Save]:
        saves, self._queued = self._queued, []
        return saves

    def drop_queued(self) -> None:
        for save in self.take():
            self._reservations.remove(save.number)

    def _round_to_block(self, tokens: int) -> int:
        return tokens - tokens % self._block

    def _save(self, tracked: Tracked, stop: int, states: dict[int, int] | None) -> None:
        """Queue a save of the rows up to `stop` that the store lacks.

        Unless `states` is None, also save a checkpoint there. `states` maps each recurrent cache group to its block.
        """
        name, lookup = tracked.request.request_id, tracked.lookup
        if tracked.stored is None:  # What vLLM still holds has most likely been saved.
            tracked.stored = lookup.shared(self._filed_as) if lookup.done else tracked.held
        start, tracked.planned = min(tracked.stored, stop), max(tracked.planned, stop)
        has_checkpoint = lookup.done and not tracked.has_failed and lookup.resumes_at(stop, self._filed_as)
        if start == stop and (states is None or has_checkpoint):
            return
        start = 0 if self._rung.method.needs_tokens else start
        tables, wanted = list(self._manager.get_block_ids(name)), list[range]()
        for index, group in enumerate(self._groups):
            if not group.needs_checkpoints:
                wanted.append(group.indices(start, stop))
            else:
                wanted.append(range(0) if states is None else group.indices(0, stop))
            if group.is_state and states is not None:
                tables[index] = [states.get(index, 0)] * wanted[-1].stop  # Block 0 means that vLLM offered none.
        if (blocks := pick(tables, wanted)) is not None:
            tokens = list(tracked.request.all_token_ids[:stop])
            save = Save(
                name,
                tracked.producer,
                self._provenance,
                tokens,
                start,
                blocks,
                next(self._numbers),
                checkpoint=states is not None,
                branch=stop == self.branch(tracked),
                continues=tracked.has_saved,
            )
            tracked.stored, tracked.has_saved = max(tracked.stored, stop), True
            self._queued.append(save)
            self._reservations.add(save)
