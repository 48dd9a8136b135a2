"""Filling a request's slot with the best cache that there is: its own, a file from the shelf, or the store's."""

import dataclasses
import time
from pathlib import Path

from kvdelta.engines.llamacpp.client import Caller, Refused
from kvdelta.engines.llamacpp.proxy.held import UNSETTLED_TOKENS, Held, Label, ResumeRange
from kvdelta.engines.llamacpp.proxy.pool import SIMILAR_SHARE, Pool
from kvdelta.engines.llamacpp.proxy.prompts import Prompt, PromptTokens
from kvdelta.engines.llamacpp.proxy.report import Record
from kvdelta.engines.llamacpp.proxy.slot import Slot, State
from kvdelta.engines.llamacpp.served import Offer, Served
from kvdelta.errors import KVDeltaError

_HASHING_SECONDS = 3.0  # A request waits no longer than this for a new GGUF to be hashed.
_FEW_TOKENS = 64
_LOADED_FOR_EACH_GAINED = 64  # A file loads at least this many tokens in the time that one takes to prefill.
_ROOM_FOR_REPLY = 256


class Filling:
    """Prepares one slot for one prompt. Its caller holds the slot's lock."""

    def __init__(
        self, pool: Pool, slot: Slot, caller: Caller, label: Label | None, tokens: PromptTokens, record: Record
    ) -> None:
        self._pool, self._model, self._slot, self._caller = pool, pool.model, slot, caller
        self._label, self._tokens, self._ids, self._record = label, tokens, tokens.ids, record

    async def run(self, prompt: Prompt) -> None:
        pool, slot, ids = self._pool, self._slot, self._ids
        await pool.check(self._caller, slot)
        await pool.adopt(slot, self._caller)
        if slot.held and (not self._keeps(slot.held) or slot.is_worth_saving(is_quiet=False)):
            await slot.save()
        if not self._may_use(slot.held):
            await slot.empty(self._caller)
        # The server gives further replies slots of its own choice, and images take more cells than their stand-ins.
        if prompt.has_several_replies or (not self._tokens.is_exact and any(self._model.props["modalities"].values())):
            await pool.save_all()
        await pool.make_room(slot, self._caller, len(ids) + _ROOM_FOR_REPLY, len(ids) + prompt.longest_reply)
        self._record.left_at = self._record.in_slot = self._in_slot()
        if self._label and self._model.forms and prompt.wants_cache and 1 < len(ids) < self._model.context:
            await self._restore(self._label)
        if slot.held and self._may_be_swapped(slot.held):
            await slot.save()
            await slot.empty(self._caller)

    def _in_slot(self) -> int:
        return self._slot.held.likely(self._ids) if self._slot.held else 0

    def _keeps(self, held: Held) -> bool:
        """Whether the request leaves so much of the slot as it is that a save is not worth its stall."""
        if held.label != self._label:
            return False
        if not held.storable or held.trusted is not None:
            return 2 * held.shared(self._ids) >= len(held.tokens)
        drops_long_reply = len(self._ids) <= held.prompt_length and 2 * held.prompt_length < held.size
        return held.is_continued_by(self._ids) and not drops_long_reply

    def _may_use(self, held: Held | None) -> bool:
        if not held or not self._model.may_use(self._label, held):
            return False
        # A few shifted rows would keep all of a new conversation out of the store.
        shifted = held.shared(self._ids) - held.trusted if held.trusted is not None else 0
        gains_little = shifted > 0 and shifted < _FEW_TOKENS and not held.is_continued_by(self._ids)
        return not (self._tokens.is_exact and (gains_little or (held.trusted == 0 and not held.shared(self._ids))))

    def _may_be_swapped(self, held: Held) -> bool:
        """Whether the server might swap the slot's cache for one in host memory that the request must not have."""
        model, shared = self._model, held.shared(self._ids)
        similar = model.options.number("slot-prompt-similarity", SIMILAR_SHARE) if model.options else SIMILAR_SHARE
        loses_much = 2 * shared < held.size or shared <= similar * len(self._ids)
        return model.has_own_cache and model.may_mix_rows and not model.is_old_build and loses_much

    async def _restore(self, label: Label) -> None:
        model, slot, record, ids = self._model, self._slot, self._record, self._ids
        began, served, offer = time.perf_counter(), None, Offer(0, 0, model.problem)
        if self._tokens.is_exact and len(ids) - 1 - record.in_slot > UNSETTLED_TOKENS:
            await model.hashed(_HASHING_SECONDS)
            served = model.served(label)
        # A file may leave the shelf for the store at any moment, so the shelf is asked first.
        restored = await self._restore_shelved(label)
        if served and not model.is_activated(label):
            # The server runs the last token again anyway, and cannot go back from a checkpoint to do so.
            offer = await self._pool.keeper.offer(served, label.namespace, ids[:-1])
            if offer.length > self._in_slot() + UNSETTLED_TOKENS:
                restored |= await self._restore_stored(served, label, offer)
        if offer.shared >= self._in_slot() or not served:
            record.reason = record.reason or offer.reason
        record.left_at = max(self._in_slot(), offer.shared, slot.held.shared(ids) if slot.held else 0)
        if restored:
            record.restored, record.restore_seconds = self._in_slot() - record.in_slot, time.perf_counter() - began

    async def _restore_shelved(self, label: Label) -> bool:
        shelf, slot = self._pool.keeper.shelf, self._slot
        usable, file = shelf.best(self._model, label, self._ids)
        if not file or not self._is_worth_loading(file.held, usable - self._in_slot()):
            return False
        with shelf.reading(file) as path:
            await slot.save()  # Its file also tells exactly how much of the prompt the slot has.
            if not self._is_worth_loading(file.held, usable - self._in_slot()):
                return False
            shelf.touch(file)
            return await self._replace(path, file.held)

    def _is_worth_loading(self, held: Held, gained: int) -> bool:
        """A file loads far faster than a prefill runs, but the slot's own checkpoints are worth a few tokens."""
        fewest = UNSETTLED_TOKENS if self._in_slot() else 0
        pays = gained >= min(held.size / _LOADED_FOR_EACH_GAINED, _FEW_TOKENS)
        return gained > fewest and pays and self._may_use(held)

    async def _restore_stored(self, served: Served, label: Label, offer: Offer) -> bool:
        model, keeper, began = self._model, self._pool.keeper, time.perf_counter()
        if not model.costs.is_worth(offer.length, offer.length - self._in_slot()):
            if offer.length > self._in_slot() + _FEW_TOKENS:
                self._record.reason = f"the store has {offer.length:,} tokens, but a prefill of the rest is quicker"
            return False
        await self._slot.save()
        if offer.length <= self._in_slot():
            return False
        try:
            async with keeper.new_file(model.file_bytes(self._stored(label, offer.length, True))) as path:
                length, exact = await keeper.write(served, label.namespace, self._ids, offer, path)
                if length <= self._in_slot():
                    self._record.reason = "the stored chunks could not be read"
                    return False
                if not exact:
                    model.note_inexact_rows()
                if not await self._replace(path, self._stored(label, length, exact)):
                    return False
        except KVDeltaError as error:
            self._record.reason = str(error)
            return False
        model.costs.note_restore(length, time.perf_counter() - began)
        return True

    def _stored(self, label: Label, length: int, exact: bool) -> Held:
        ranges = (ResumeRange(length, length),) if self._model.needs_checkpoints else None
        held = Held(label, self._ids[:length], length, length, ranges=ranges, lossy=0 if exact else length)
        return dataclasses.replace(held, checkpointed=length, stored=length)

    async def _replace(self, path: Path, held: Held) -> bool:
        """The server refuses a file for which it has too few cells, so a second try has those of all idle slots."""
        pool, slot = self._pool, self._slot
        await pool.make_room(slot, self._caller, held.size, held.size)
        for is_last in (False, True):
            try:
                await slot.restore(self._caller, path, held)
                return True
            except Refused as error:
                if is_last or not self._model.shares_cells or slot.state is not State.EMPTY or not path.exists():
                    self._record.reason = str(error)
                    break
                await pool.vacate_all(self._caller)
        return False
