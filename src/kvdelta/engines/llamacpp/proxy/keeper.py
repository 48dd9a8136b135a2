"""The proxy's side of the store: slot files that wait to be coded, look-ups, and restores. None of it fails a reply."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvdelta.engines.llamacpp.proxy import pacing
from kvdelta.engines.llamacpp.proxy.coder import Job
from kvdelta.engines.llamacpp.proxy.folder import SlotFolder, discard
from kvdelta.engines.llamacpp.proxy.held import Held
from kvdelta.engines.llamacpp.proxy.model import Model
from kvdelta.engines.llamacpp.proxy.prompts import Ids
from kvdelta.engines.llamacpp.proxy.saver import Saver
from kvdelta.engines.llamacpp.proxy.shelf import File, Saved, Shelf
from kvdelta.engines.llamacpp.served import Offer, Served, Written
from kvdelta.engines.llamacpp.storing import Keeping
from kvdelta.errors import KVDeltaError, cause_of
from kvdelta.io import units
from kvdelta.predictors.sequential import Sequential
from kvdelta.store import Store, admin_of, engine_of
from kvdelta.store.admin.reports import Stats
from kvdelta.store.snapshots import Kind

T = TypeVar("T")

_LOOKUP_SECONDS, _PAUSE_SECONDS = 5.0, 20.0  # A store that takes longer than the first is left alone for the second.
_STATS_SECONDS = 5.0
_SMALLEST_USEFUL_CAP = 100_000
_EXACT_STAY = "Conversations that were stored without --bits (%s) stay exact until they go on, and then become lossy."
_LOSSY_UNUSED = (
    "Conversations that were stored as lossy (%s) are not used without --bits. Each is computed again when it goes on, "
    "or is evicted in its turn."
)

_log = logging.getLogger(__name__)


class Keeper:
    """Takes over the files that slots are saved in, and gets caches back from the store.

    Attributes:
        problem: Why the last cache was not saved, if it was not.
        written_bytes: The size of all the slot files that have been written to disk, and not to memory.
    """

    def __init__(self, store: Store, folder: SlotFolder, shelf: Shelf) -> None:
        self.shelf, self._folder, self._store, self._saver = shelf, folder, store, Saver(store)
        self._lookups, self._restores = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self.failed_saves = self.written_bytes = 0
        self.problem: str | None = None
        self._paused_until = 0.0
        self._storing: asyncio.Task[None] | None = None
        self._stats: tuple[float, asyncio.Future[tuple[Stats, str]]] | None = None

    @property
    def rung(self) -> str:
        """The rung that was asked for, and whether it is lossy."""
        codec = self._store.codec
        return f"{Sequential.name}@{codec.bits:g}, lossy" if codec.bits else str(codec.rung)

    async def explain_bits(self) -> None:
        """If --bits has been turned on or off since conversations were stored, say what becomes of those."""
        with contextlib.suppress(KVDeltaError, asyncio.TimeoutError):
            counting = _in_thread(self._lookups, admin_of(self._store).unlike_new_ones)
            if count := await asyncio.wait_for(counting, _LOOKUP_SECONDS):
                _log.info(_EXACT_STAY if self._store.codec.bits else _LOSSY_UNUSED, f"{count:,}")

    async def check_store(self) -> float | None:
        """Return the store's cap, or None if it cannot be written. A store that can keep nothing is the `problem`."""
        try:
            cap = await asyncio.wait_for(_in_thread(self._lookups, engine_of(self._store).prepare), _LOOKUP_SECONDS)
        except (KVDeltaError, asyncio.TimeoutError) as error:
            self._note(cause_of(error) if isinstance(error, KVDeltaError) else "The store does not answer. Check it.")
            return None
        if cap < _SMALLEST_USEFUL_CAP:
            self._note_cap(cap)
        return cap

    def has_memory_for(self, size: int) -> bool:
        return size <= self.shelf.spare_memory and self._folder.has_memory_for(size)

    @contextlib.asynccontextmanager
    async def new_file(self, size: int | None) -> AsyncIterator[Path]:
        """Yield a path in the slot folder, in memory if `size` fits there. It is deleted unless it has been kept."""
        if in_memory := size is not None and self.has_memory_for(size):
            self.shelf.make_room(size or 0)
        path = self._folder.new_file(in_memory=in_memory)
        try:
            yield path
        finally:
            if not path.is_symlink() and path.exists():
                self.written_bytes += path.stat().st_size
            if not self.shelf.has(path):
                await discard(path)

    def keep(self, path: Path, model: Model, held: Held, saved: Saved, *, is_due: bool = False) -> Held:
        """Take over a slot file, which goes into the store once it is due. Returns what is then known of its cache."""
        is_storable = held.storable and held.trusted != 0 and not model.problem and saved is not Saved.SPARE
        is_due = is_storable and (is_due or pacing.is_worth_storing(model, held))
        held = dataclasses.replace(held, stored=held.size) if is_due else held
        has_only_its_end = model.needs_checkpoints and model.is_old_build and saved is Saved.AT_END
        waits = is_storable and (held.needs_its_end or not has_only_its_end)
        self.shelf.add(File(path, path.stat().st_size, model, held, saved, waits, is_due))
        self.tend()
        return held

    def tend(self) -> None:
        """Start on the files that are due, or have waited long. If there are none, let an idle coder end."""
        now = time.perf_counter()
        self.shelf.make_due(*(x for x in self.shelf.waiting if now - x.made > pacing.long_idle_seconds(x.model)))
        if (self.shelf.due or self._saver.is_idle) and (not self._storing or self._storing.done()):
            self._storing = asyncio.create_task(self._store_due())

    def note_failure(self, error: BaseException) -> None:
        self.failed_saves += 1
        self._note(cause_of(error))

    def _note(self, cause: str) -> None:
        if (problem := f"Caches are not being saved. {cause}") != self.problem:
            _log.warning("%s", problem)
        self.problem = problem

    async def _store_due(self) -> None:
        if not self.shelf.due:
            await self._saver.end_unless_busy()
        while due := self.shelf.due:
            with self.shelf.reading(file := due[0]):
                try:
                    await self._store_file(file)
                except Exception as error:
                    self.note_failure(error)
                file.waits = False

    async def _store_file(self, file: File) -> None:
        held, model = file.held, file.model
        await model.hashed()
        if not held.label or not (served := model.served(held.label)):
            return
        job = Job(served, file.path, held.label.namespace, _keeping(file), model.costs.prefill_rate)
        kept, cap = await self._saver.save(job)
        if kept or held.trusted is not None:
            self.problem = None
        else:
            self._note_cap(cap)

    def _note_cap(self, cap: float) -> None:
        self._note(f"The store's cap of {units.format_size(cap)} has no room for one. Raise it with --max-bytes.")

    async def offer(self, served: Served, namespace: str, ids: Ids) -> Offer:
        if time.monotonic() < self._paused_until:
            return Offer(0, 0, "the store did not answer a moment ago")
        look = functools.partial(served.offer, self._store.in_namespace(namespace), ids.astype(np.int64))
        try:
            offer = await asyncio.wait_for(_in_thread(self._lookups, look), _LOOKUP_SECONDS)
        except asyncio.TimeoutError:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return Offer(0, 0, "the store did not answer in time")
        if not offer.length:
            engine_of(self._store).note_miss(len(ids))
        return offer

    async def write(self, served: Served, namespace: str, ids: Ids, offer: Offer, path: Path) -> Written:
        store, tokens = self._store.in_namespace(namespace), ids[: offer.length].astype(np.int64)
        return await _in_thread(self._restores, lambda: served.write_file(store, tokens, offer.order, None, path))

    async def stats(self) -> tuple[Stats, str] | None:
        """Return the store's figures and its rung, if it answers. They take a scan, so they are kept a while."""

        def read() -> tuple[Stats, str]:
            if self._store.codec.bits:
                return self._store.stats(), self.rung
            rungs = sorted({choice.chosen.rung for choice in self._store.choices()} - {Sequential.name})
            return self._store.stats(), ", ".join(rungs) or self._store.codec.prediction.predictor

        if not self._stats or (self._stats[1].done() and time.monotonic() - self._stats[0] > _STATS_SECONDS):
            self._stats = time.monotonic(), _in_thread(self._lookups, read)
        with contextlib.suppress(KVDeltaError, asyncio.TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._stats[1]), _LOOKUP_SECONDS)
        return None

    async def close(self) -> None:
        self.shelf.make_due(*self.shelf.waiting)
        self.tend()
        if self._storing:
            await self._storing
        await self._saver.close()

    def abandon(self) -> None:
        """Stop whatever is still at work. A store is sound whenever its writer is killed."""
        self._saver.kill()
        self.shelf.clear()
        for threads in (self._lookups, self._restores):
            threads.shutdown(wait=False, cancel_futures=True)


def _keeping(file: File) -> Keeping:
    """Return what the store should keep of a file."""
    held = file.held
    checkpoints: dict[int, Kind] = {held.size: "shared"}
    if file.saved is Saved.SURE:
        checkpoints = {held.fallback: "prompt", held.size: "prompt"}
    elif file.saved is Saved.AT_END:
        checkpoints = {held.fallback: "prompt", held.prompt_length - 1: "prompt"}
        checkpoints |= {held.size: "reply"} if held.needs_its_end else {}
    names = (held.history.name, *held.history.earlier) if held.history else ()
    return Keeping(held.trusted, held.lossy, checkpoints, names)


def _in_thread(threads: ThreadPoolExecutor, work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, work)
