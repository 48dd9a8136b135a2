"""The scheduler's choice of what to save, and when: only what the store lacks, soon after it has been computed."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvdelta.cache import Producer, Provenance, worst
from kvdelta.engines.message_ends import first_message_end, last_message_end
from kvdelta.engines.vllm.groups import CacheGroup, pick
from kvdelta.engines.vllm.lookups import Lookup
from kvdelta.engines.vllm.messages import Save
from kvdelta.engines.vllm.reservations import Reservations
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.predictors.rung import Rung
from kvdelta.store.snapshots import Kind

_TOKENS_PER_SAVE = 2048  # A long prompt or reply is saved in parts of about this many tokens.

StateBlock = tuple[int, int, int]  # As vLLM offers a state: its group, its block and its position.


@dataclass
class Tracked:
    """A request that uses the store."""

    request: Any
    producer: Producer
    lookup: Lookup
    held: int = 0  # The length of the prefix that vLLM's own cache had.
    loaded: int = 0  # The position at which its last load ended.
    is_admitted: bool = False  # Whether its look-up has been acted on. If it is preempted, it needs another.
    is_running: bool = False  # Whether its blocks hold what its count of computed tokens says.
    has_failed: bool = False  # Whether a load for it has failed.
    stored: int | None = None  # How far the store has its rows or soon will. None: as far as the look-up says.
    planned: int = 0  # The position at which its last save was due.
    saved: int = 0  # The position at which its last save ended, if it has had one.

    @functools.cached_property
    def message_ends(self) -> tuple[int, int]:
        """The position after the prompt's first message, or 0, and the last one that the next prompt will share."""
        request, length = self.request, self.request.num_prompt_tokens
        end_tokens = request.sampling_params.all_stop_token_ids if request.sampling_params else ()
        prompt = request.all_token_ids[:length]
        last = last_message_end(prompt, end_tokens) or length
        return first_message_end(prompt, end_tokens), min(last, length - 1)  # The same prompt leaves a token to run.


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

    def boundary(self, tracked: Tracked) -> int:
        """Return where vLLM should offer a state, besides at the prompt's last whole block. It takes one such place."""
        if not self._needs_checkpoints:
            return 0
        prompt_end, usual = self._prompt_end(tracked), self._round_to_block(tracked.request.num_prompt_tokens - 1)
        return max(self._shared(tracked), default=prompt_end if prompt_end < usual else 0)

    def computes(self, tracked: Tracked, stop: int, states: Sequence[StateBlock]) -> None:
        """Queue the saves that fall due in a step that computes a request up to `stop`."""
        request, prompt = tracked.request, tracked.request.num_prompt_tokens
        stop = min(stop, max(prompt, request.num_tokens - 1))  # Later tokens are unchecked drafts.
        if self._needs_checkpoints:
            prompt_end = self._prompt_end(tracked)
            if states if self._has_state else tracked.planned < prompt_end:
                self._save_checkpoints(tracked, stop, states)
            stop = min(stop, prompt_end)  # Later rows are of use only if the end of the reply earns a checkpoint.
        elif tracked.planned < self._round_to_block(prompt) <= stop:
            self._save(tracked, self._round_to_block(prompt))
        if stop - tracked.planned >= _TOKENS_PER_SAVE + self._block and not self._rung.method.needs_tokens:
            self._save(tracked, self._round_to_block(stop - stop % CHUNK_TOKENS))

    def finishes(self, tracked: Tracked) -> None:
        """Queue a request's last save, before vLLM frees its blocks.

        The blocks hold windows and states only for the request's very end, which may be within a block. Unless that
        earns a checkpoint, the conversation stays where its prompt was saved, and the store only notes the reply.
        """
        request, lookup = tracked.request, tracked.lookup
        computed = request.num_computed_tokens
        stop = min(computed - request.num_in_flight_tokens * self._speculates, request.num_tokens)
        if not self._needs_checkpoints:
            self._save(tracked, self._round_to_block(stop))
            return
        prompt_end = max(tracked.saved, self._resume_point(tracked))
        has_end = not (self._has_state and (self._speculates or stop != computed))
        if has_end and lookup.done and lookup.keeps_reply(prompt_end, stop, self._filed_as):
            tables, states = self._manager.get_block_ids(request.request_id), dict[int, int]()
            for index, group in enumerate(self._groups):
                if group.is_state:
                    states[index] = tables[index][(stop - 1) // group.block]
            self._save(tracked, stop, "reply", states)
        elif 0 < prompt_end < stop:
            self._save(tracked, prompt_end, unsaved=request.all_token_ids[prompt_end:stop])

    def take(self) -> list[Save]:
        saves, self._queued = self._queued, []
        return saves

    def drop_queued(self) -> None:
        for save in self.take():
            self._reservations.remove(save.number)

    def _round_to_block(self, tokens: int) -> int:
        return tokens - tokens % self._block

    def _prompt_end(self, tracked: Tracked) -> int:
        """Return the end of the last whole block that the conversation's next prompt is sure to share."""
        return self._round_to_block(tracked.message_ends[1])

    def _resume_point(self, tracked: Tracked) -> int:
        """Return the deepest position in the prompt from which the store could already resume."""
        if not tracked.lookup.done or tracked.has_failed:
            return 0
        return tracked.lookup.resume_point(tracked.request.num_prompt_tokens, self._filed_as)

    def _shared(self, tracked: Tracked) -> set[int]:
        """Return the positions that other conversations are likely to share, and that still lack a checkpoint."""
        first, last = tracked.message_ends
        branch = tracked.lookup.branch(self._filed_as) if tracked.lookup.done else 0
        ahead = range(self._resume_point(tracked) + 1, self._prompt_end(tracked) + 1)
        return {at for at in (branch, self._round_to_block(first) if first < last else 0) if at in ahead}

    def _save_checkpoints(self, tracked: Tracked, stop: int, states: Iterable[StateBlock]) -> None:
        """Queue the checkpoints in a prompt that has been computed up to `stop`."""
        request, prompt_end, shared = tracked.request, self._prompt_end(tracked), self._shared(tracked)
        # A state within the reply's opening is taken only if vLLM could not be asked for the one before that.
        last = prompt_end if request.shared_prefix_boundary == prompt_end else request.num_prompt_tokens
        offered = defaultdict[int, dict[int, int]](dict)
        for group, block, position in states:
            if position <= last:
                offered[position][group] = block
        tracked.planned = max(tracked.planned, self._resume_point(tracked))
        for position in sorted(offered if self._has_state else {*shared, prompt_end}):
            if tracked.planned < position <= stop:
                self._save(tracked, position, "shared" if position in shared else "prompt", offered[position])

    def _save(
        self,
        tracked: Tracked,
        stop: int,
        checkpoint: Kind | None = None,
        states: Mapping[int, int] | None = None,
        unsaved: Sequence[int] = (),
    ) -> None:
        """Queue a save of the rows up to `stop` that the store lacks.

        Args:
            checkpoint: The kind of checkpoint to save there too, if any.
            states: For a checkpoint: the block that each recurrent cache group has its state in.
            unsaved: The conversation's tokens after `stop`, for the store to take note of.
        """
        name, lookup = tracked.request.request_id, tracked.lookup
        if tracked.stored is None:  # What vLLM still holds has most likely been saved.
            tracked.stored = lookup.shared(self._filed_as) if lookup.done else tracked.held
        start, tracked.planned = min(tracked.stored, stop), max(tracked.planned, stop)
        if start == stop and not checkpoint and not unsaved:
            return
        start = 0 if self._rung.method.needs_tokens else start
        tables, wanted = list(self._manager.get_block_ids(name)), list[range]()
        for index, group in enumerate(self._groups):
            if not group.needs_checkpoints:
                wanted.append(group.indices(start, stop))
            else:
                wanted.append(group.indices(0, stop) if checkpoint else range(0))
            if group.is_state and checkpoint:
                tables[index] = [(states or {}).get(index, 0)] * wanted[-1].stop  # Block 0 means that none was offered.
        if (blocks := pick(tables, wanted)) is not None:
            tokens, number = list(tracked.request.all_token_ids[:stop]), next(self._numbers)
            transfer = name, tracked.producer, self._provenance, tokens, start, blocks
            reply_from = tracked.message_ends[1] if unsaved or checkpoint == "reply" else None
            quantised = min(max(tracked.held, tracked.loaded), stop) if self._provenance == "lossy" else 0
            save = Save(*transfer, number, checkpoint, bool(tracked.saved), list(unsaved), reply_from, quantised)
            tracked.stored, tracked.saved = max(tracked.stored, stop), stop
            self._queued.append(save)
            self._reservations.add(save)
