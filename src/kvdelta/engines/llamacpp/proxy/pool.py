"""One loaded model's slots: which one a request gets, and saving each before its contents are lost."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

from kvdelta.engines.llamacpp import server, slots
from kvdelta.engines.llamacpp.forms import Form
from kvdelta.engines.llamacpp.proxy.costs import Costs
from kvdelta.engines.llamacpp.proxy.held import Held
from kvdelta.engines.llamacpp.proxy.keeper import Keeper, discard
from kvdelta.engines.llamacpp.proxy.prompts import Ids
from kvdelta.engines.llamacpp.proxy.saver import Job
from kvdelta.engines.llamacpp.proxy.upstream import Caller, Refused
from kvdelta.engines.llamacpp.served import Served
from kvdelta.errors import EngineError, KVDeltaError, cause_of
from kvdelta.io import files
from kvdelta.io.mapped import Maps

_OWN_SLOT_SECONDS = 0.05  # A client may send its next turn a moment before the proxy has seen the last one end.
_QUIET_SECONDS, _LONGEST_UNSAVED_SECONDS = 2.0, 60.0  # A save stalls every slot, so it waits for a quiet moment.
_RETRY_SECONDS = 30.0
_ROOM_FOR_REPLY = 256

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Slot:
    index: int
    taken: bool = False  # By a request.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Held by whatever acts on it, which may be a save.
    held: Held | None = None
    clean: bool = False  # Whether it holds nothing that `held` does not describe.
    unsaved: bool = False
    task: int | None = None  # The server's number for the last request that the proxy sent there.
    used: float = -math.inf


@dataclass(frozen=True)
class Setup:
    """What the server says of a model, and what the user does."""

    props: Any
    adapters: Any
    settings: tuple[str, ...]
    gguf: files.StrPath | None

    @property
    def context(self) -> int:
        """Of one slot."""
        return int(self.props["default_generation_settings"]["n_ctx"])

    @property
    def essentials(self) -> object:
        """If any of these changes, nothing that was known of the slots holds."""
        return self.props.get("build_info"), self.props["total_slots"], self.context, self.adapters, self.settings


class Pool:
    def __init__(self, keeper: Keeper, setup: Setup) -> None:
        self.keeper, self.setup, self.costs = keeper, setup, Costs()
        self.slots = [Slot(index) for index in range(setup.props["total_slots"])]
        self.context = setup.context
        self.form: Form | None = None
        self.served: asyncio.Task[Served | None] | None = None
        self.empties_idle_slots = False  # As a server does that has a cache of prompts of its own.
        self._problem, self._retry_at = "", 0.0
        self._freed = asyncio.Event()

    @property
    def problem(self) -> str | None:
        """Why this model's caches cannot be kept just now."""
        return self._problem if time.monotonic() < self._retry_at else None

    async def take(self, namespace: str, ids: Ids, wanted: int | None) -> Slot:
        """The slot that has this conversation, or else the one that was used longest ago."""
        choices = self.slots if wanted is None else [self.slots[wanted % len(self.slots)]]
        patience = time.monotonic() + _OWN_SLOT_SECONDS

        def continued(slot: Slot) -> int:
            held = slot.held
            return held.size if held and held.namespace == namespace and held.is_continued_by(ids) else 0

        while True:
            free, left = [slot for slot in choices if not slot.taken], patience - time.monotonic()
            best = max(free, key=lambda slot: (continued(slot), -slot.used), default=None)
            if best and (left <= 0 or continued(best) == max(map(continued, choices))):
                best.taken = True
                return best
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._freed.wait(), left if best else None)

    def give_back(self, slot: Slot) -> None:
        slot.taken, slot.used = False, time.monotonic()
        self._freed.set()
        self._freed = asyncio.Event()

    def forget(self, slot: Slot) -> None:
        slot.held, slot.clean, slot.unsaved = None, False, False

    async def check(self, slot: Slot, caller: Caller) -> None:
        """Notice if the server has been restarted, or has given the slot to a request that the proxy did not place."""
        task = (await self.status(slot, caller)).get("id_task")
        if task is None and slot.task is not None:
            self.form = self.served = None  # It may have other flags now, or another file under the same name.
            for other in self.slots:
                self.forget(other)
                other.task = None
        if task != slot.task:
            self.forget(slot)
        slot.task, slot.clean = task, slot.clean or task is None

    async def status(self, slot: Slot, caller: Caller) -> dict[str, Any]:
        return dict((await caller.call("/slots"))[slot.index])

    async def run(self, slot: Slot, caller: Caller, completion: dict[str, Any]) -> Any:
        """A completion of the proxy's own."""
        reply = await caller.call("/completion", completion | {"id_slot": slot.index})
        slot.task = (await self.status(slot, caller)).get("id_task")
        return reply

    async def reset(self, slot: Slot, caller: Caller) -> None:
        """Unlike an erase, this also clears the slot's checkpoints and adapters on every server."""
        self.forget(slot)
        await self.run(slot, caller, server.SHORTEST_COMPLETION)
        slot.clean = True

    async def learn_form(self, slot: Slot, caller: Caller) -> None:
        """From a slot of one token. Hashing the GGUF, which may take a while, goes on in the background."""
        path = server.slot_path(self.keeper.folder)
        try:
            await self.reset(slot, caller)
            await caller.call(f"/slots/{slot.index}", {"filename": path.name}, action="save")
            if not path.exists():
                raise EngineError(f"The server did not write in {path.parent}. Give its own --slot-save-path.")
            probe = slots.parse(Maps().read(path))
            if probe.problem:
                raise slots.Unmodelled(probe.problem)
            if not self.form:
                self.form, self.served = probe.form, asyncio.create_task(self._describe(probe.form))
        except slots.Unmodelled as cause:
            self.give_up(f"Its slot file is not understood, since {cause}. Check the free space, or upgrade kvdelta.")
        except Refused as error:
            self.give_up(f"{error} It needs --slot-save-path, and older builds save nothing with --mmproj.")
        finally:
            await discard(path)

    async def _describe(self, form: Form) -> Served | None:
        setup = self.setup
        try:
            served = await asyncio.to_thread(
                server.describe, form, setup.props, setup.adapters, setup.gguf, setup.settings
            )
        except KVDeltaError as error:
            self.give_up(cause_of(error))
            return None
        self.costs.recall(served.producer("stored").identity)
        return served

    def give_up(self, problem: str) -> None:
        if problem != self._problem:
            _log.warning("This model's caches are not kept. %s", problem)
        self.form = self.served = None
        self._problem, self._retry_at = problem, time.monotonic() + _RETRY_SECONDS

    async def save(self, slot: Slot, *, waits: bool = False) -> None:
        """Have the server write the slot to a file, and leave that to the keeper. The caller holds the slot's lock."""
        held, describing = slot.held, self.served
        if not (slot.unsaved and held and describing and held.sound != 0 and (waits or self.keeper.has_room)):
            return None
        slot.unsaved, path = False, server.slot_path(self.keeper.folder)
        caller = dataclasses.replace(held.caller, loads=False)
        try:
            served = await asyncio.shield(describing)
            await self.check(slot, caller)
            if served and slot.held:
                saved = await caller.call(f"/slots/{slot.index}", {"filename": path.name}, action="save")
                self.empties_idle_slots |= bool(held.computed and saved["n_written"] and not saved["n_saved"])
                await self.check(slot, caller)  # A save waits for any request that came between.
            if served and slot.held:
                job = Job(
                    served, path, held.namespace, held.prompt, held.sound, held.inexact, self.costs.prefill.per_second
                )
                return self.keeper.save(job, held)
        except (KVDeltaError, OSError) as error:
            self.keeper.note_failure(error)
        return await discard(path)

    async def save_all(self, *, waits: bool = False) -> None:
        """Those that no request has. With `waits`, however many files are waiting already."""
        for slot in self.slots:
            if not slot.taken:
                await self._lock_and_save(slot, waits)

    async def save_idle(self) -> None:
        patience = _LONGEST_UNSAVED_SECONDS if any(slot.taken for slot in self.slots) else _QUIET_SECONDS
        for slot in self.slots:
            if slot.unsaved and not slot.taken and time.monotonic() - slot.used > patience:
                await self._lock_and_save(slot, False)
                await asyncio.to_thread(self.costs.remember)

    async def _lock_and_save(self, slot: Slot, waits: bool) -> None:
        async with slot.lock:
            await self.save(slot, waits=waits)

    async def vacate(self, slot: Slot, caller: Caller) -> None:
        """Save and empty another slot, unless something is using it."""
        if slot.held and not slot.taken and not slot.lock.locked():
            async with slot.lock:
                await self.save(slot)
                await self.reset(slot, caller)

    async def give_up_others(self, slot: Slot) -> None:
        """Before a request, on a server that then empties its idle slots."""
        for other in self.slots:
            if other is not slot and other.held and not other.taken:
                async with other.lock:
                    await self.save(other)
                    self.forget(other)

    def excess(self, coming: int = 0) -> float:
        """By how many tokens the slots would overfill a cache that they share. The server then drops idle ones."""
        shared = self.form and self.form.attention and self.form.attention[0].streams == 1
        return coming + sum(slot.held.size for slot in self.slots if slot.held) - self.context if shared else -math.inf

    async def make_room(self, slot: Slot, caller: Caller, tokens: int) -> None:
        coming = tokens + _ROOM_FOR_REPLY - (slot.held.size if slot.held else 0)
        for other in sorted(self.slots, key=lambda each: each.used):
            if other is not slot and self.excess(coming) > 0:
                await self.vacate(other, caller)
