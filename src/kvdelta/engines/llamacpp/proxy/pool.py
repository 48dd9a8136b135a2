"""One model's slots together: which one a request gets, and what happens to the others meanwhile."""

import asyncio
import contextlib
import dataclasses
import math
import time
from typing import Any

from kvdelta.engines.llamacpp import slots
from kvdelta.engines.llamacpp.client import Caller, Refused
from kvdelta.engines.llamacpp.proxy import pacing
from kvdelta.engines.llamacpp.proxy.gate import Gate
from kvdelta.engines.llamacpp.proxy.held import Label
from kvdelta.engines.llamacpp.proxy.keeper import Keeper
from kvdelta.engines.llamacpp.proxy.model import Model
from kvdelta.engines.llamacpp.proxy.prompts import Ids
from kvdelta.engines.llamacpp.proxy.slot import Slot, State
from kvdelta.errors import EngineError, KVDeltaError, cause_of

SIMILAR_SHARE = 0.1  # The server takes a slot for a prompt's own if it has more than this share of the prompt.
_OWN_SLOT_SECONDS = 0.05  # A client may send its next turn a moment before the proxy has seen the last one end.
# The server looks for a client that has left only after a second in which it has answered nobody.
_WATCH_SECONDS = 1.25


class Pool:
    """Hands out one model's slots.

    Args:
        namespace: The namespace for rows that are found in a foreign slot. None if the server has several API keys.
    """

    def __init__(self, model: Model, keeper: Keeper, namespace: str | None) -> None:
        self.model, self.keeper, self._namespace, self.gate = model, keeper, namespace, Gate()
        self.slots = [Slot(index, model, keeper) for index in range(model.props["total_slots"])]
        self._freed, self._probing = asyncio.Event(), asyncio.Lock()
        self._watching: asyncio.Task[Any] | None = None

    async def open(self, caller: Caller) -> None:
        """Find out whether the slots can be saved and restored, and what any foreign ones hold."""
        async with self._probing:
            if self.model.is_due_for_probe:
                await self._probe(caller)
        if not self.model.is_left_alone and any(slot.state is State.FOREIGN for slot in self._idle()):
            for slot, status in zip(self.slots, await self.check(caller), strict=True):
                if slot in self._idle() and not status["is_processing"]:
                    async with slot.lock:
                        await self.adopt(slot, caller)

    async def _probe(self, caller: Caller) -> None:
        try:
            slot = self.slots[min(await caller.call("/slots"), key=lambda each: each["is_processing"])["id"]]
            async with slot.lock:
                self.model.learn(await slot.probe(caller))
        except slots.UnknownLayout as cause:
            self.model.give_up(f"Its slot files cannot be used, since {cause}. Upgrade llama.cpp.", for_good=True)
        except Refused as error:
            remedy = "It needs --slots and --slot-save-path, and older builds save nothing with --mmproj."
            self.model.give_up(f"{error} {remedy}", for_good=error.status != 503)
        except KVDeltaError as error:
            self.model.give_up(cause_of(error), for_good=False)

    async def adopt(self, slot: Slot, caller: Caller) -> None:
        try:
            await slot.adopt(caller, self._namespace)
        except (KVDeltaError, OSError) as error:
            self.keeper.note_failure(error)

    async def check(self, caller: Caller, own: Slot | None = None) -> Any:
        """Notice requests that the proxy did not place, and a server that has loaded its model again.

        Returns the reply of `/slots`. `own` is a slot whose lock the caller holds.
        """
        before = [slot.task for slot in self.slots]
        statuses = await caller.call("/slots")
        if len(statuses) != len(before) or any(
            known is not None and "id_task" not in status for known, status in zip(before, statuses, strict=True)
        ):
            self.model.is_stale = True
            for slot in self.slots:
                slot.forget()
            raise EngineError("The server has loaded its model again.")
        for slot, status in zip(self.slots, statuses, strict=True):
            if slot is own or not slot.is_busy:
                slot.observe(status.get("id_task"))
        return statuses

    async def notice(self, caller: Caller) -> None:
        """`check`, where the server may have acted by itself."""
        with contextlib.suppress(EngineError):  # The next request checks again, and reports the fault.
            await self.check(dataclasses.replace(caller, loads=False))

    async def watch(self, caller: Caller) -> Any:
        """Return the reply of `/slots` after a pause. All who wait share one call, to leave the server in peace."""

        async def later() -> Any:
            await asyncio.sleep(_WATCH_SECONDS)
            return await caller.call("/slots")

        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(later())
        return await asyncio.shield(self._watching)

    async def claim(self, label: Label | None, ids: Ids, wanted: int | None) -> Slot:
        """Claim the slot with the longest prefix of a prompt.

        If none has much of it, or a file on the shelf has more, claim an empty or the least recently used slot.
        """
        choices = self.slots if wanted is None else [self.slots[wanted % len(self.slots)]]
        patience = time.monotonic() + _OWN_SLOT_SECONDS

        def rank(slot: Slot) -> tuple[int, bool, bool, float]:
            held, shared = slot.held, 0
            if held and self.model.may_use(label, held):
                shared = held.size if held.is_continued_by(ids) else held.shared(ids)
                # A reply that outlives its client may hold a slot for minutes.
                is_free = slot.state is not State.RUNNING or held.is_continued_by(ids)
                shared = shared if is_free and shared > SIMILAR_SHARE * len(ids) and shared >= shelved else 0
            return shared, slot.state is not State.RUNNING, slot.state is State.EMPTY, -slot.used

        while True:
            shelved = self.keeper.shelf.best(self.model, label, ids)[0] if label else 0
            best = max((slot for slot in choices if not slot.is_claimed), key=rank, default=None)
            left = patience - time.monotonic()
            if best and (left <= 0 or rank(best)[0] == max(rank(slot)[0] for slot in choices)):
                best.claim()
                return best
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._freed.wait(), left if best else None)

    def release(self, slot: Slot) -> None:
        slot.release()
        self._freed.set()
        self._freed = asyncio.Event()

    def _idle(self) -> list[Slot]:
        """The slots that no request has, the one that was used longest ago first."""
        return sorted((slot for slot in self.slots if not slot.is_claimed), key=lambda slot: slot.used)

    async def save_all(self) -> None:
        """Save the slots that no request has."""
        for slot in self._idle():
            await self._save(slot)

    async def save_idle(self) -> None:
        """Save the slots that are worth their stall, and those that have been idle for long."""
        for slot in self._idle():
            if slot.state is not State.UNSAVED or not (slot.held and slot.held.storable) or self.model.problem:
                continue
            idle, is_quiet = time.monotonic() - slot.used, not any(each.is_claimed for each in self.slots)
            is_long_idle = idle > pacing.long_idle_seconds(self.model)
            if is_long_idle or (idle > pacing.QUIET_SECONDS and slot.is_worth_saving(is_quiet=is_quiet)):
                await self._save(slot, is_due=True)
                await asyncio.to_thread(self.model.costs.save_prefill_rate)

    async def _save(self, slot: Slot, *, is_due: bool = False) -> None:
        if not slot.is_claimed:
            async with slot.lock:
                await slot.save(is_due=is_due)

    async def _vacate(self, slot: Slot, caller: Caller) -> None:
        if not slot.is_claimed:
            async with slot.lock:
                if slot.state is not State.RUNNING:
                    await slot.save()
                    await slot.empty(caller)

    async def vacate_all(self, caller: Caller, but: Label | None = None) -> None:
        """Save and empty the slots that no request has, except those with the label `but`."""
        for slot in self._idle():
            if not (but and slot.held and slot.held.label == but):
                await self._vacate(slot, caller)

    def excess(self, own: Slot | None = None, needed: float = 0) -> float:
        """Return by how many cells the slots would overfill a cache that they share, if `own` took `needed`."""
        if not self.model.shares_cells:
            return -math.inf
        others = sum(slot.held.size for slot in self.slots if slot.held and slot is not own)
        return others + needed - self.model.context

    async def make_room(self, own: Slot, caller: Caller, needed: int, most: float) -> None:
        """Free the cells that a request needs. It may take up to `most`, for which the server would drop idle slots."""
        for slot in self._idle():
            if self.model.needs_idle_slots_empty or self.excess(own, needed) > 0:
                await self._vacate(slot, caller)
            elif self.excess(own, most) > 0:
                await self._save(slot)
