"""One request's use of a slot: filling it with the best cache that there is, and noting what it holds afterwards."""

import asyncio
import contextlib
import dataclasses
import logging
import re
import time
from pathlib import Path
from typing import Any

from kvdelta.engines.llamacpp import server
from kvdelta.engines.llamacpp.forms import TURNS_RECORDED
from kvdelta.engines.llamacpp.proxy.held import UNSETTLED_TOKENS, Held
from kvdelta.engines.llamacpp.proxy.keeper import Waiting, discard
from kvdelta.engines.llamacpp.proxy.pool import Pool, Slot
from kvdelta.engines.llamacpp.proxy.prompts import Ids, Prompt
from kvdelta.engines.llamacpp.proxy.report import Record
from kvdelta.engines.llamacpp.proxy.upstream import Caller
from kvdelta.engines.llamacpp.served import Offer, Served
from kvdelta.errors import EngineError, KVDeltaError, cause_of

# Each dialect's name for the tokens that were reused, and the prefill's figures. In a string, the quotes are escaped.
_FIGURES = re.compile(rb'"(cache_n|cached_tokens|cache_read_input_tokens|prompt_n|prompt_ms)":([0-9.]+)[,}]')
_LONGEST_FIGURE = 64
_DESCRIBING_SECONDS = 3.0  # A request waits no longer than this for a new GGUF to be hashed.
_MOST_UNCHECKPOINTED = 1 / 64  # Of a prompt.
_FEWEST_TO_MISS = 64
_POLL_SECONDS = 0.05

_log = logging.getLogger(__name__)


class Turn:
    """Args:
    ids: The prompt's tokens, or None if its rows must stay out of the store.
    """

    def __init__(self, pool: Pool, slot: Slot, caller: Caller, prompt: Prompt, ids: Ids | None, record: Record) -> None:
        self._pool, self._slot, self._caller, self._prompt, self._ids = pool, slot, caller, prompt, ids
        self._record, self._options = record, dict[str, Any](id_slot=slot.index)
        self._figures: dict[bytes, float] = {}
        self._tail = b""
        self._expected = 0  # How many tokens the slot was thought to have for it, before any restore.
        self._reused: int | None = None  # By a completion of the proxy's own.
        self._diverges_at: int | None = None  # Where the server might find chunks to shift.
        self.completed = False

    @property
    def _needs_checkpoints(self) -> bool:
        return self._pool.form is not None and self._pool.form.needs_checkpoints

    @property
    def _is_early_server(self) -> bool:
        """Those save no checkpoints, and ignore `id_slot` in Anthropic's dialect."""
        return self._pool.form is not None and self._pool.form.version < TURNS_RECORDED

    async def prepare(self) -> bytes:
        """Returns the body to send. It takes the slot's lock, which `settle` gives back."""
        await self._slot.lock.acquire()
        try:
            await self._prepare()
        except Exception as error:
            self._pool.forget(self._slot)
            self._record.reason = cause_of(error)
            _log.warning("A request goes on without its cache. %s", self._record.reason)
        return self._prompt.with_options(self._options)

    async def _prepare(self) -> None:
        pool, slot, caller, ids = self._pool, self._slot, self._caller, self._ids
        await pool.check(slot, caller)
        own = slot.held if slot.held and slot.held.namespace == self._record.namespace and ids is not None else None
        if not (own and ids is not None and own.is_continued_by(ids)):
            await pool.save(slot)
        if pool.empties_idle_slots:
            await pool.give_up_others(slot)
        if not pool.form:
            await pool.learn_form(slot, caller)
        unusable = not own or ids is None or own.shared(ids) < own.floor or own.sound == 0
        if not slot.clean or (slot.held and unusable):
            await pool.reset(slot, caller)
        if ids is None:
            return pool.forget(slot)
        await pool.make_room(slot, caller, len(ids))
        self._expected = slot.held.usable(ids, self._needs_checkpoints) if slot.held else 0
        self._record.left_at = self._expected
        if self._prompt.wants_cache and len(ids) < pool.context:
            await self._restore(ids)
        slot.held = self._going_on(slot.held, ids)
        if self._is_early_server and self._prompt.wants_cache and len(ids) < pool.context:
            await self._run_ahead(slot.held)
        return None

    def _going_on(self, held: Held | None, ids: Ids) -> Held:
        """What the slot is sure to hold once the server has been given `ids`."""
        if not held:
            return Held(self._caller, self._record.namespace, ids, 0)
        shared = held.shared(ids)
        if shared < held.computed:
            self._diverges_at = shared
        else:  # `--cache-reuse` could shift a part of the last reply, and that could not be told from plain reuse.
            self._options["n_cache_reuse"] = 0
        keeps_shifted = held.sound is not None and shared >= held.sound
        kept = (held.sound if keeps_shifted else None), held.inexact if shared else 0, held.floor
        return Held(self._caller, held.namespace, ids, shared, 0, *kept, min(held.checkpointed, shared))

    async def _restore(self, ids: Ids) -> None:
        """From the store, or from a slot file that is still waiting to go there."""
        pool, record, served = self._pool, self._record, None
        if pool.served and len(ids) - 1 - self._expected > UNSETTLED_TOKENS:
            with contextlib.suppress(asyncio.TimeoutError):
                served = await asyncio.wait_for(asyncio.shield(pool.served), _DESCRIBING_SECONDS)
        if not served:
            record.reason = pool.problem
            return
        began = time.perf_counter()
        # A file may enter the store at any moment, so it is tried first, and the store is asked afterwards.
        waiting = max(self._waiting(served, ids), key=lambda pair: pair[0], default=None)
        have = await self._restore_waiting(*waiting) if waiting else self._expected
        # The server runs the last token again anyway, and cannot go back from a checkpoint to do so.
        offer = await pool.keeper.offer(served, record.namespace, ids[:-1])
        if offer.shared >= have:
            record.left_at, record.reason = offer.shared, offer.reason
        if pool.costs.is_worth(offer.length, offer.length - have):
            have = await self._restore_stored(served, ids, offer) or have
        elif offer.length > have + _FEWEST_TO_MISS:
            record.reason = f"the store has {offer.length:,} tokens, but a prefill of the rest is quicker"
        record.left_at = max(record.left_at, have)
        record.restored, record.restore_seconds = have - self._expected, time.perf_counter() - began

    def _waiting(self, served: Served, ids: Ids) -> list[tuple[int, Waiting]]:
        """An early server's file resumes only at its very end, which is known only if no reply follows the prompt."""
        at_end_only = self._needs_checkpoints and self._is_early_server
        return [
            (each.held.usable(ids, self._needs_checkpoints), each)
            for each in self._pool.keeper.waiting
            if each.job.served == served and each.held.namespace == self._record.namespace
            if not at_end_only or (each.held.shared(ids[:-1]) == each.held.size)
        ]

    async def _restore_waiting(self, usable: int, waiting: Waiting) -> int:
        async with waiting.lock:
            if waiting not in self._pool.keeper.waiting or not self._pool.costs.is_worth(
                usable, usable - self._expected
            ):
                return self._expected
            floor = waiting.held.computed - UNSETTLED_TOKENS * (not self._is_early_server)
            await self._replace(waiting.job.path, waiting.held, floor)
        return usable

    async def _restore_stored(self, served: Served, ids: Ids, offer: Offer) -> int:
        pool, namespace, began = self._pool, self._record.namespace, time.perf_counter()
        path = server.slot_path(pool.keeper.folder)
        try:
            try:
                length, exact = await pool.keeper.write(served, namespace, ids, offer, path)
            except KVDeltaError as error:  # The slot is untouched.
                self._record.reason = str(error)
                return 0
            if length <= self._expected:
                self._record.reason = "the stored chunks could not be read"
                return 0
            await self._replace(
                path, Held(self._caller, namespace, ids[:length], length, inexact=length * (not exact)), length
            )
        finally:
            await discard(path)
        pool.costs.note_restore(length, time.perf_counter() - began)
        return length

    async def _replace(self, path: Path, held: Held, floor: int) -> None:
        pool, slot = self._pool, self._slot
        await pool.save(slot)
        if self._needs_checkpoints and self._is_early_server and slot.held:
            await pool.reset(slot, self._caller)
        await self._caller.call(f"/slots/{slot.index}", {"filename": path.name}, action="restore")
        floor *= self._needs_checkpoints
        slot.held, slot.unsaved = dataclasses.replace(held, floor=floor, checkpointed=floor), False

    async def _run_ahead(self, held: Held) -> None:
        """Prefill all but the prompt's last few tokens, which the request would have had to do anyway.

        The server then picks this slot by itself, as the most similar. And the slot can be saved at a point that the
        next prompt will share, whereas the reply may come back with other tokens.
        """
        pool, slot, stop = self._pool, self._slot, len(held.prompt) - UNSETTLED_TOKENS
        saves = self._needs_checkpoints and stop - held.checkpointed > max(
            _MOST_UNCHECKPOINTED * stop, UNSETTLED_TOKENS
        )
        if stop <= held.computed or not (saves or self._prompt.is_anthropic):
            return
        ahead = {
            "prompt": held.prompt[:stop].tolist(),
            "n_predict": 0,
            "n_cache_reuse": 0,
            "response_fields": ["timings"],
        }
        timings = (await pool.run(slot, self._caller, ahead))["timings"]
        pool.costs.prefill.add(timings["prompt_n"], timings["prompt_ms"] / 1000)
        self._reused, self._diverges_at = timings["cache_n"], None
        if saves:
            slot.held, slot.unsaved = dataclasses.replace(held, prompt=held.prompt[:stop], computed=stop), True
            await pool.save(slot)
        if slot.held:
            checkpointed = stop if saves and not slot.unsaved else held.checkpointed
            slot.held = dataclasses.replace(held, computed=stop, checkpointed=checkpointed)

    def see(self, piece: bytes) -> None:
        """A piece of the reply."""
        text = self._tail + piece
        self._tail = text[-_LONGEST_FIGURE:]
        for name, number in _FIGURES.findall(text):
            self._figures[name if name.startswith(b"prompt") else b"reused"] = float(number)

    async def settle(self) -> None:
        """Once the reply has ended or the client has gone."""
        pool, slot = self._pool, self._slot
        try:
            while (status := await pool.status(slot, dataclasses.replace(self._caller, loads=False)))["is_processing"]:
                await asyncio.sleep(_POLL_SECONDS)
            ran, slot.task = status.get("id_task") != slot.task, status.get("id_task")
            if slot.held and ran and slot.task is not None:
                slot.held, slot.unsaved = self._outcome(slot.held, status), True
            elif self.completed or slot.task is None:
                pool.forget(slot)
        except (EngineError, LookupError):
            pool.forget(slot)
        finally:
            slot.lock.release()
        for other in pool.slots if pool.excess() > 0 else ():
            if other is not slot and other.held and not other.taken:  # The server may have dropped it to make room.
                other.held = dataclasses.replace(other.held, computed=0)
        self._report()

    def _outcome(self, held: Held, status: dict[str, Any]) -> Held:
        progress = status["next_token"]
        replied = (progress[0] if isinstance(progress, list) else progress)["n_decoded"]
        sound, reused = held.sound, self._figures.get(b"reused")
        if self._diverges_at is not None and (reused is None or reused > self._diverges_at):
            sound = min(self._diverges_at, len(held.prompt) if sound is None else sound)
        if len(held.prompt) + replied >= self._pool.context * 63 // 64:  # The context may have been shifted.
            sound = 0
        computed = len(held.prompt) if self.completed or replied else held.computed
        return dataclasses.replace(held, computed=computed, replied=replied, sound=sound)

    def _report(self) -> None:
        pool, record, figures = self._pool, self._record, self._figures
        pool.costs.prefill.add(figures.get(b"prompt_n", 0), figures.get(b"prompt_ms", 0) / 1000)
        reused = figures.get(b"reused") if self._reused is None else self._reused
        if reused is not None:
            record.reused, record.restored = int(reused), min(record.restored, max(int(reused) - self._expected, 0))
            if (
                not reused
                and self._expected >= _FEWEST_TO_MISS
                and self._prompt.wants_cache
                and not self._needs_checkpoints
            ):
                pool.empties_idle_slots = True
        record.seconds_saved = pool.costs.seconds_saved(record.restored, record.restore_seconds)
