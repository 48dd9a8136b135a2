"""One of the server's slots. Only this class acts on it, and only this class changes what the proxy knows of it.

docs/architecture.md draws the states and their transitions.
"""

import asyncio
import contextlib
import dataclasses
import enum
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kvdelta.engines.llamacpp import loaded, server, slots
from kvdelta.engines.llamacpp.client import Caller, Refused
from kvdelta.engines.llamacpp.loaded import Forms
from kvdelta.engines.llamacpp.proxy import pacing
from kvdelta.engines.llamacpp.proxy.held import Held, Label
from kvdelta.engines.llamacpp.proxy.keeper import Keeper
from kvdelta.engines.llamacpp.proxy.model import Model
from kvdelta.engines.llamacpp.proxy.shelf import Saved
from kvdelta.errors import EngineError, KVDeltaError
from kvdelta.io.mapped import Maps

T = TypeVar("T")

_NO_TOKENS = np.zeros(0, np.int32)
_PROBE_BYTES = 1 << 20  # A slot of two tokens is larger only by its state, whose size is not known yet.

_log = logging.getLogger(__name__)


class State(enum.Enum):
    FOREIGN = "It may hold anything, because something other than the proxy has used it."
    EMPTY = "It holds nothing."
    RUNNING = "The server has been sent a request for it, and may still be at work on that."
    UNSAVED = "It holds a known cache, which would be lost with it."
    SAVED = "It holds a known cache that will not be saved again: a file or the store has it, or its save failed."


class Slot:
    """A state machine for one slot. Whoever awaits one of its transitions must hold `lock`."""

    def __init__(self, index: int, model: Model, keeper: Keeper) -> None:
        self.index, self._model, self._keeper = index, model, keeper
        self._state = State.FOREIGN
        self._held: Held | None = None
        self._task: int | None = None  # The server's number for the last request that is known to have run here.
        self._caller: Caller | None = None  # With the key under which it was filled.
        self.lock, self._stopped = asyncio.Lock(), asyncio.Event()
        self._is_claimed, self._used, self._was_ours = False, -math.inf, False
        self._stopped.set()

    @property
    def state(self) -> State:
        return self._state

    @property
    def held(self) -> Held | None:
        """What it holds. While it runs, that is what it is sure to hold afterwards."""
        return self._held

    @property
    def task(self) -> int | None:
        return self._task

    @property
    def is_claimed(self) -> bool:
        """Whether a request has it, or is about to."""
        return self._is_claimed

    @property
    def used(self) -> float:
        """When a request last left it."""
        return self._used

    def _become(self, state: State, held: Held | None = None) -> None:
        self._state, self._held = state, held
        self._was_ours |= state is not State.FOREIGN
        if state is State.RUNNING:
            self._stopped.clear()
        else:
            self._stopped.set()

    def claim(self) -> None:
        self._is_claimed = True

    def release(self) -> None:
        self._is_claimed, self._used = False, time.monotonic()

    async def stopped(self) -> None:
        await self._stopped.wait()

    def observe(self, task: int | None) -> None:
        """Take note of the last request that the server says has run here."""
        if task is not None and (self._task is None or task > self._task):
            self._task = task
            self._become(State.FOREIGN)

    @property
    def is_busy(self) -> bool:
        return self.lock.locked() or self._state is State.RUNNING

    def forget(self) -> None:
        """Stop relying on what the slot was known to hold."""
        self._become(State.RUNNING if self._state is State.RUNNING else State.FOREIGN)

    def assume_purged(self) -> None:
        """Record that the server may have emptied the slot to make room for another."""
        if self._held and not self.is_busy:
            self._become(self._state, dataclasses.replace(self._held, computed=0))

    async def status(self, caller: Caller) -> Any:
        return (await caller.call("/slots"))[self.index]

    def start(self, caller: Caller, held: Held | None) -> None:
        """Record that a request is being sent. `held` is None if its rows cannot be known."""
        self._caller = caller
        self._become(State.RUNNING, held)

    def stop(self, task: int | None, held: Held | None) -> None:
        """Record that the request has ended, and has left `held`."""
        self._task = task if task is not None else self._task
        if held and self._held:
            self._become(State.UNSAVED, held)
        else:
            self._become(State.FOREIGN)

    async def empty(self, caller: Caller) -> None:
        """Drop what the slot holds, saved or not."""
        if self._state is not State.EMPTY:
            self._become(State.FOREIGN)
            if self._model.forms:
                await self._act(caller, "erase")
            else:
                await self._overwrite(caller, None)
            self._become(State.EMPTY)

    async def restore(self, caller: Caller, path: Path, held: Held) -> None:
        """Replace what the slot holds with a file. If the server refuses it, the slot is empty."""
        model = self._model
        # A file names no adapters, and an old build would keep the checkpoints of the slot's last conversation.
        if model.adapters or (model.is_old_build and model.needs_checkpoints):
            await self.empty(caller)
            await self._overwrite(caller, held.label)
        self._become(State.FOREIGN)
        try:
            await self._act(caller, "restore", path)
        except Refused:
            await self.empty(caller)
            raise
        self._caller = caller
        self._become(State.SAVED, held)

    def is_worth_saving(self, *, is_quiet: bool) -> bool:
        """Whether a crash would lose enough of the slot to outweigh a save."""
        if self._state is not State.UNSAVED or not self._held:
            return False
        in_memory = self._keeper.has_memory_for(self._model.file_bytes(self._held))
        return pacing.is_worth_saving(self._model, self._held, is_quiet=is_quiet, in_memory=in_memory)

    async def save(self, saved: Saved = Saved.AT_END, *, is_due: bool = False) -> None:
        """Have the server write an unsaved slot to a file, which the keeper takes over. A failure is only logged.

        Args:
            is_due: Whether the file goes into the store at once, however little of it is new.
        """
        if self._state is not State.UNSAVED or not (self._held and self._caller and self._model.forms):
            return
        held, caller, task = self._held, dataclasses.replace(self._caller, loads=False), self._task
        began = time.perf_counter()
        try:
            async with self._dumped(caller, self._model.file_bytes(held)) as path:
                self._model.note_save(held, time.perf_counter() - began)
                # A save waits for any request that came between, so the file may not be of what the proxy put here.
                if (await self.status(caller)).get("id_task") != task:
                    self._become(State.FOREIGN)
                    return
                try:
                    filed = await _read(path, lambda file: held.with_file(file, self._model.window))
                except slots.Empty:
                    self._become(State.EMPTY)
                    return
                except slots.UnknownLayout:  # It has media, which only the server itself can read.
                    filed = dataclasses.replace(held, storable=False)
                if saved in (Saved.SHARED, Saved.SURE):
                    filed = dataclasses.replace(filed, checkpointed=filed.size)
                filed = self._keeper.keep(path, self._model, filed, saved, is_due=is_due)
        except (KVDeltaError, OSError) as error:
            self._keeper.note_failure(error)
            self._become(State.SAVED, held)  # Trying again at once would stall the server for nothing.
            return
        if self._model.is_old_build and filed.ranges:  # The slot keeps its checkpoints, which such a file lacks.
            filed = dataclasses.replace(filed, ranges=tuple(dict.fromkeys((*filed.ranges, *(held.ranges or ())))))
        self._become(State.SAVED, filed)

    async def adopt(self, caller: Caller, namespace: str | None) -> None:
        """Find out what a foreign slot holds, and save it.

        Args:
            namespace: Where its rows belong, or None if that is not known.
        """
        if self._state is not State.FOREIGN or not self._model.forms:
            return
        model, task = self._model, (await self.status(caller)).get("id_task")
        unknown = Held(None, _NO_TOKENS, 0, 0, model.context)

        def describe(file: slots.SlotFile) -> tuple[Held, str | None]:
            doubt = loaded.reason_to_distrust(file, model.options, model.props, model.adapters)
            if task is None:
                doubt = "it was restored from a file, which any model may have written"
            elif model.has_inexact_rows:
                doubt = doubt or "the server may have built it on rows that were shifted, lossy or from a file"
            if namespace is None:
                doubt = "it could belong to any of the server's API keys"
            label = None if model.adapters or namespace is None else Label(namespace, ())
            held = Held(label, _NO_TOKENS, len(file.tokens), 0, trusted=0 if doubt else None)
            return held.with_file(file, model.window), doubt

        async with self._dumped(caller, model.file_bytes(unknown)) as path:
            self._task = task
            try:
                held, doubt = await _read(path, describe)
            except slots.Empty:
                self._become(State.EMPTY)
                return
            except slots.UnknownLayout as cause:
                held, doubt = unknown, str(cause)
            if task is None:
                model.note_inexact_rows()
            if doubt and not self._was_ours:
                kept = path.replace(path.with_name(path.name.replace("kvdelta-", f"slot-{self.index}-")))
                _log.warning("What slot %s held is kept in %s, and not stored, since %s.", self.index, kept, doubt)
            elif held.label:
                held = self._keeper.keep(path, model, held, Saved.AT_END)
        self._caller = caller
        self._become(State.SAVED, held)

    async def probe(self, caller: Caller) -> Forms:
        """Learn the form of the server's files. Raises `UnknownLayout` or `Refused` if slots cannot be restored."""
        with contextlib.suppress(slots.Empty):
            return await self._forms(caller, None)
        await self._overwrite(caller, None)
        try:
            return await self._forms(caller, _PROBE_BYTES)
        finally:
            await self._act(caller, "erase")
            self._become(State.EMPTY)

    async def _forms(self, caller: Caller, size: int | None) -> Forms:
        async with self._dumped(caller, size) as path:
            status = await self.status(caller)
            return await _read(path, lambda file: Forms.of(file, status))

    async def _overwrite(self, caller: Caller, label: Label | None) -> None:
        """Run the shortest completion, which also resets the slot's checkpoints and its adapters."""
        lora = label.lora if label else []
        self._become(State.FOREIGN)
        await caller.call("/completion", server.SHORTEST_COMPLETION | {"id_slot": self.index, "lora": lora})
        self._task = (await self.status(caller)).get("id_task")

    @contextlib.asynccontextmanager
    async def _dumped(self, caller: Caller, size: int | None) -> AsyncIterator[Path]:
        """Yield a file of the slot, in memory if `size` fits there. It is deleted unless the keeper has taken it."""
        for wanted in (size, None):  # Memory may have less room than it seems to.
            async with self._keeper.new_file(wanted) as path:
                if await self._write(caller, path):
                    yield path
                    return
                if not path.is_symlink():
                    break
        raise EngineError(
            f"The server did not write a slot file in {path.parent}. "
            "Check the free space, and that this is its --slot-save-path."
        )

    async def _write(self, caller: Caller, path: Path) -> bool:
        """Return whether the file is whole. Old builds report a write that failed as one of no bytes."""
        try:
            written = (await self._act(caller, "save", path))["n_written"]
        except Refused as error:
            if error.status != 500:
                raise
            written = 0
        return bool(written) and path.exists() and path.stat().st_size >= written

    async def _act(self, caller: Caller, action: str, path: Path | None = None) -> Any:
        return await caller.call(f"/slots/{self.index}", {"filename": path.name} if path else {}, action=action)


async def _read(path: Path, describe: Callable[[slots.SlotFile], T]) -> T:
    """Return a description of a slot file, which is no longer mapped by then. Windows could not delete it otherwise."""

    def read() -> T | slots.UnknownLayout:
        try:
            return describe(slots.parse(Maps().read(path)))
        except slots.UnknownLayout as cause:
            return type(cause)(*cause.args)  # Its traceback holds views of the file.

    if isinstance(found := await asyncio.to_thread(read), slots.UnknownLayout):
        raise found
    return found
