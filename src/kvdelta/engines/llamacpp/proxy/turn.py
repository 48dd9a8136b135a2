"""One request's use of a slot: from claiming it, through the reply, to noting what it holds afterwards."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from kvdelta.engines.llamacpp.client import Caller
from kvdelta.engines.llamacpp.proxy.figures import Figures
from kvdelta.engines.llamacpp.proxy.filling import Filling
from kvdelta.engines.llamacpp.proxy.held import (
    MOST_UNCHECKPOINTED,
    UNSETTLED_TOKENS,
    WORTH_A_CHECKPOINT,
    Held,
    Label,
    ResumeRange,
)
from kvdelta.engines.llamacpp.proxy.pool import Pool
from kvdelta.engines.llamacpp.proxy.prompts import Prompt, PromptTokens
from kvdelta.engines.llamacpp.proxy.report import Record
from kvdelta.engines.llamacpp.proxy.shelf import Saved
from kvdelta.engines.llamacpp.proxy.slot import Slot, State
from kvdelta.engines.llamacpp.proxy.tasks import Tasks
from kvdelta.errors import EngineError, cause_of

T = TypeVar("T")

_JOINING_TOKENS = 2  # So many tokens before a message may be tokenized together with its first words.
_SERVERS_TAIL = 4  # The server makes a checkpoint this many tokens before a prompt's end, and one a microbatch earlier.
_MOST_RANGES = 32
_STOPPING_SECONDS = 0.1  # A reply that is being streamed stops this soon after its client has left.

_log = logging.getLogger(__name__)


class Turn:
    """One request and its reply.

    A client that leaves cancels `run`. That stops a prefill or a reply at once, but never a save or a restore.
    """

    def __init__(
        self, pool: Pool, tasks: Tasks, caller: Caller, prompt: Prompt, tokens: PromptTokens, record: Record
    ) -> None:
        self._pool, self._model, self._tasks, self._caller = pool, pool.model, tasks, caller
        self._prompt, self._tokens, self._ids, self._record = prompt, tokens, tokens.ids, record
        self._label: Label | None = None
        self._before: Held | None = None  # What the slot held when the request was sent.
        self._working: asyncio.Task[Any] | None = None  # The last save or restore.
        self._settling: asyncio.Task[None] | None = None
        self._changes = 0  # The model's count of changes to its adapters, when the label was read.
        self._replies_return = False
        self._diverges_at: int | None = None  # Where the server might find chunks to shift.

    async def fill_only(self) -> None:
        """Put the best cache for the prompt in a slot, and leave it to the server to choose that one."""
        async with self._claimed() as slot:
            await self._finish(self._fill(slot))

    async def run(self, send: Callable[[bytes, Figures], Awaitable[T]]) -> T:
        async with self._claimed() as slot:
            if await self._finish(self._fill(slot)):
                await self._run_ahead(slot)
            body = self._prompt.with_options(self._options(slot))
            return await self._send(slot, len(self._ids), functools.partial(send, body))

    async def record(self) -> Record:
        """Return the request's figures, once the server has left its slot."""
        if self._settling:
            await self._settling
        return self._record

    @contextlib.asynccontextmanager
    async def _claimed(self) -> AsyncIterator[Slot]:
        """Claim a slot, and keep it until any save or restore has ended, even if the client leaves.

        Other requests lock the slots that nobody claims, and could otherwise deadlock with that work.
        """
        label = await self._model.label(self._record.namespace, self._prompt, self._caller, fresh=False)
        leave = await self._pool.gate.enter(label, self._needs_other_labels_out)
        try:
            slot = await self._pool.claim(label, self._ids, self._prompt.slot)
            try:
                await slot.stopped()
                yield slot
            finally:
                _after(self._working, lambda: self._pool.release(slot))
        finally:
            _after(self._working, lambda: _after(self._settling, leave))

    async def _finish(self, work: Coroutine[Any, Any, T]) -> T:
        self._working = task = self._tasks.start(work)
        return await asyncio.shield(task)

    def _options(self, slot: Slot) -> dict[str, Any]:
        """Return the fields that the proxy adds to a request."""
        options: dict[str, Any] = {"id_slot": slot.index}
        if slot.state is State.FOREIGN and self._model.may_mix_rows:
            options["cache_prompt"] = False
        elif slot.held and slot.held.replied and slot.held.shared(self._ids) == len(slot.held.tokens):
            options["n_cache_reuse"] = 0  # A shift of a part of the last reply could not be told from plain reuse.
        return options

    async def _fill(self, slot: Slot) -> bool:
        """Give the slot the best cache that there is, and return whether its contents are then known.

        The adapters are read again here, since they may have changed while the request waited for its slot.
        """
        async with slot.lock:
            try:
                self._changes = self._model.adapter_changes
                self._label = await self._model.label(self._record.namespace, self._prompt, self._caller)
                await Filling(self._pool, slot, self._caller, self._label, self._tokens, self._record).run(self._prompt)
                if self._needs_other_labels_out:
                    await self._pool.vacate_all(self._caller, but=self._label)
            except Exception as error:
                slot.forget()
                self._record.reason = cause_of(error)
                _log.warning("A request goes on without its cache. %s", self._record.reason)
                return False
        return True

    @property
    def _is_placed_by_server(self) -> bool:
        return self._model.is_old_build and self._prompt.is_anthropic

    @property
    def _needs_other_labels_out(self) -> bool:
        return self._is_placed_by_server and (self._model.has_several_keys or bool(self._model.adapters))

    @property
    def _is_storable(self) -> bool:
        return self._tokens.is_exact and self._label is not None and not self._model.is_activated(self._label)

    async def _run_ahead(self, slot: Slot) -> None:
        """Prefill the prompt's beginning separately, and save the slot wherever a checkpoint is wanted.

        The request would have had to run those tokens anyway. An old build's files resume only at their ends, so there
        the slot is also saved where the server makes its own checkpoints. And for Anthropic's dialect such a server
        chooses a slot by itself, which is then this one, as the most similar.
        """
        model, ids = self._model, self._ids
        if not (self._is_storable and self._prompt.wants_cache and len(ids) < model.context):
            return
        stops = dict.fromkeys(await self._shared_ends(slot), Saved.SHARED)
        if model.is_old_build:
            spare, sure = len(ids) - _SERVERS_TAIL - model.microbatch, len(ids) - UNSETTLED_TOKENS
            stops = {spare: Saved.SPARE, sure: Saved.SURE} | stops
        for stop, saved in sorted(stops.items()):
            held = slot.held
            ahead = stop - (held.likely(ids) if held else 0)
            gap = stop - (held.checkpointed if held and held.checkpointed <= held.shared(ids) else 0)
            saves = model.needs_checkpoints and gap > max(MOST_UNCHECKPOINTED * stop, UNSETTLED_TOKENS)
            saves = ahead >= WORTH_A_CHECKPOINT if saved is Saved.SHARED else saves
            if (
                slot.state is not State.FOREIGN
                and ahead > 0
                and (saves or (saved is Saved.SURE and self._is_placed_by_server))
            ):
                try:
                    await self._send(slot, stop, functools.partial(self._prefill, stop, self._options(slot)))
                except EngineError as error:  # The request itself will meet the same fault, and report it.
                    self._record.reason = str(error)
                await slot.stopped()
                if saves:
                    await self._finish(self._save_checkpoint(slot, saved))

    async def _shared_ends(self, slot: Slot) -> list[int]:
        """Return where other conversations are likely to part from this one, on a model that needs checkpoints.

        That is after its system prompt and tools, and where its first prompt has parted from a known one.
        """
        history, ids = self._tokens.history, self._ids
        reusable = slot.held.likely(ids) if slot.held else 0
        if not (self._model.needs_checkpoints and history) or len(ids) - reusable < WORTH_A_CHECKPOINT:
            return []
        if history.earlier and 2 * reusable > len(ids):  # A later turn, which has resumed. This spares it two calls.
            return []
        ends = [await self._prompt.system_length(self._caller, self._model.is_old_build, ids) - _JOINING_TOKENS]
        if not history.earlier and self._record.left_at < len(ids) - UNSETTLED_TOKENS:
            ends.append(self._record.left_at - UNSETTLED_TOKENS)
        return ends

    async def _prefill(self, stop: int, options: dict[str, Any], seen: Figures) -> None:
        ahead = {"prompt": self._ids[:stop].tolist(), "n_predict": 0, "lora": self._label.lora if self._label else []}
        reply = await self._caller.call("/completion", ahead | options | {"response_fields": ["timings"]})
        seen.see(json.dumps(reply, separators=(",", ":")).encode())
        seen.is_complete = True

    async def _save_checkpoint(self, slot: Slot, saved: Saved) -> None:
        async with slot.lock:
            await slot.save(saved)

    async def _send(self, slot: Slot, length: int, send: Callable[[Figures], Awaitable[T]]) -> T:
        """Run a request for the first `length` tokens of the prompt."""
        seen = Figures()
        await slot.lock.acquire()
        try:
            self._before = slot.held
            slot.start(self._caller, self._held_at_least(slot, length))
            return await send(seen)
        finally:
            self._settling = self._tasks.start(self._settle(slot, seen))

    def _held_at_least(self, slot: Slot, length: int) -> Held | None:
        """Return what the slot is sure to hold once the server has been given the first `length` tokens."""
        ids, held = self._ids[:length], slot.held
        if slot.state is State.FOREIGN or not self._label:
            return None
        ranges: tuple[ResumeRange, ...] | None = () if self._model.needs_checkpoints else None
        history = self._tokens.history
        asks = (length,) if history and history.ends_with_user and length == len(self._ids) else ()
        fresh = Held(self._label, ids, length, 0, ranges=ranges, storable=self._is_storable)
        fresh = dataclasses.replace(fresh, history=history, questions=asks)
        if not held or not self._prompt.wants_cache:
            self._diverges_at = None
            return fresh
        shared = held.shared(ids)
        self._diverges_at = shared if shared < len(held.tokens) else None
        earlier = [x for x in held.questions if x < min(shared + UNSETTLED_TOKENS + 1, len(self._ids))]
        return dataclasses.replace(
            fresh,
            computed=min(shared, held.computed),
            ranges=held.ranges and tuple(each for each in held.ranges if each.last <= shared),
            trusted=held.trusted if held.trusted is not None and shared >= held.trusted else None,
            lossy=min(held.lossy, shared),
            checkpointed=held.checkpointed if held.checkpointed <= shared else 0,
            stored=min(held.stored, shared),
            questions=(*earlier, *asks)[-2:],
        )

    async def _settle(self, slot: Slot, seen: Figures) -> None:
        """Note what the slot holds once the server has left it. This releases the lock."""
        pool, caller = self._pool, dataclasses.replace(self._caller, loads=False)
        task, held = None, None
        try:
            status = await self._status_when_idle(slot, caller)
            task = status.get("id_task")
            if slot.held and task not in (None, slot.task) and await self._kept_its_label(caller):
                held = self._outcome(slot.held, status, seen)
            elif slot.held and task == slot.task and not seen.is_complete:  # The server never began the request.
                held = self._before
        except (EngineError, LookupError) as error:
            _log.debug("What slot %s holds is not known. %s", slot.index, cause_of(error))
        finally:
            slot.stop(task, held)
            slot.lock.release()
        for other in pool.slots if pool.excess() > 0 or self._prompt.has_several_replies else ():
            if other is not slot:
                other.assume_purged()
        prefilled, seconds = seen.prefill
        self._model.costs.note_prefill(0, int(prefilled), seconds)
        self._record.note_reused(seen.reused, self._model.costs)

    async def _status_when_idle(self, slot: Slot, caller: Caller) -> Any:
        """The server may go on long after the client has left. The lock is free meanwhile, so that nobody waits."""
        if (status := await slot.status(caller))["is_processing"]:
            await asyncio.sleep(_STOPPING_SECONDS)
            status = await slot.status(caller)
        while status["is_processing"]:
            slot.lock.release()
            try:
                status = (await self._pool.watch(caller))[slot.index]
            finally:
                await slot.lock.acquire()
        return status

    async def _kept_its_label(self, caller: Caller) -> bool:
        same = self._changes == self._model.adapter_changes
        return same and self._label == await self._model.label(self._record.namespace, self._prompt, caller)

    def _outcome(self, held: Held, status: dict[str, Any], seen: Figures) -> Held:
        model, progress = self._model, status["next_token"]
        replied, length = (progress[0] if isinstance(progress, list) else progress)["n_decoded"], len(held.tokens)
        if seen.is_complete or replied:
            replied = max(replied - 1, 0)  # The last token of a reply is never run.
            ranges, reused = held.ranges, seen.reused or 0
            if ranges is not None:
                positions = (length - _SERVERS_TAIL - model.microbatch, length - _SERVERS_TAIL, length + replied)
                ranges = (*ranges, *(ResumeRange(at, at) for at in positions if at >= reused))[-_MOST_RANGES:]
            before = self._before
            self._replies_return |= before is not None and before.prompt_length < before.size <= reused
            held = dataclasses.replace(
                held, computed=length, replied=replied, ranges=ranges, replies_return=self._replies_return
            )
        if not (model.may_shift_rows or self._prompt.asks_for_shifts):
            return held
        shifted_from = [] if held.trusted is None else [held.trusted]
        if not self._tokens.is_exact:
            shifted_from.append(0)
        if self._diverges_at is not None and (seen.reused is None or seen.reused > self._diverges_at):
            shifted_from.append(self._diverges_at)
        if length + replied >= model.context * 63 // 64 and (not model.options or model.options.is_on("context-shift")):
            kept = status["params"]["n_keep"]
            shifted_from.append(kept := min(length if kept < 0 else kept, length, model.context // 2))
            held = dataclasses.replace(held, tokens=held.tokens[:kept], computed=kept, replied=model.context - kept)
        if shifted_from:
            model.note_inexact_rows()
        return dataclasses.replace(held, trusted=min(shifted_from, default=None))


def _after(task: asyncio.Task[Any] | None, action: Callable[[], None]) -> None:
    if task and not task.done():
        task.add_done_callback(lambda _: action())
    else:
        action()
