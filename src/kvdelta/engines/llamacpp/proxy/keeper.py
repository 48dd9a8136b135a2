"""The proxy's side of the store: slot files that wait to be coded, look-ups, and restores. None of it fails a reply."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch

from kvdelta.engines.llamacpp.proxy.held import Held
from kvdelta.engines.llamacpp.proxy.prompts import Ids
from kvdelta.engines.llamacpp.proxy.saver import Job, Saver
from kvdelta.engines.llamacpp.served import Offer, Served, Written
from kvdelta.errors import KVDeltaError, cause_of
from kvdelta.io.mapped import Maps
from kvdelta.store import Store
from kvdelta.store.reports import Stats

T = TypeVar("T")

_MOST_WAITING, _MOST_WAITING_BYTES = 16, 8_000_000_000  # Beyond these, a slot is not saved. The files are on disk.
_LOOKUP_SECONDS, _PAUSE_SECONDS = 5.0, 20.0  # A store that takes longer than the first is left alone for the second.
_STATS_SECONDS = 5.0

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Waiting:
    """A slot file that is not yet in the store. It is deleted only under `lock`, so the server can restore it."""

    job: Job
    held: Held
    size: int
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Keeper:
    def __init__(self, store: Store, folder: Path) -> None:
        self.folder, self._store, self._saver = folder, store, Saver(store)
        self._lookups, self._restores = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self.waiting: dict[Waiting, asyncio.Task[None]] = {}
        self.failed_saves = 0
        self._paused_until = 0.0
        self._stats: tuple[float, asyncio.Future[tuple[Stats, str]]] | None = None

    @property
    def has_room(self) -> bool:
        return len(self.waiting) < _MOST_WAITING and sum(each.size for each in self.waiting) < _MOST_WAITING_BYTES

    def save(self, job: Job, held: Held) -> None:
        """Takes over the job's file."""
        waiting = Waiting(job, held, job.path.stat().st_size)
        self.waiting[waiting] = asyncio.create_task(self._save(waiting))

    def note_failure(self, error: BaseException) -> None:
        self.failed_saves += 1
        _log.warning("A cache was not saved. %s", cause_of(error))

    async def _save(self, waiting: Waiting) -> None:
        try:
            await self._saver.save(waiting.job)
        except Exception as error:
            self.note_failure(error)
        finally:
            async with waiting.lock:
                del self.waiting[waiting]
                await discard(waiting.job.path)

    async def offer(self, served: Served, namespace: str, ids: Ids) -> Offer:
        if time.monotonic() < self._paused_until:
            return Offer(0, 0, "the store did not answer a moment ago")
        look = functools.partial(served.offer, self._store.in_namespace(namespace), torch.from_numpy(ids).long())
        try:
            offer = await asyncio.wait_for(_in_thread(self._lookups, look), _LOOKUP_SECONDS)
        except asyncio.TimeoutError:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return Offer(0, 0, "the store did not answer in time")
        if not offer.length:
            self._store.note_miss(len(ids))
        return offer

    async def write(self, served: Served, namespace: str, ids: Ids, offer: Offer, path: Path) -> Written:
        def write() -> Written:
            store, tokens, maps = self._store.in_namespace(namespace), torch.from_numpy(ids).long(), Maps()
            allocate = functools.partial(maps.create, path)
            return served.write(
                store, tokens[: offer.length], offer.order, None, allocate, seen=lambda _: maps.release()
            )

        return await _in_thread(self._restores, write)

    async def stats(self) -> tuple[Stats, str] | None:
        """The store's figures and its rung, unless it does not answer. They take a scan, so they are kept a while."""

        def read() -> tuple[Stats, str]:
            rungs = sorted({choice.chosen.rung for choice in self._store.choices()})
            return self._store.stats(), ", ".join(rungs) or self._store.codec.prediction.predictor

        if not self._stats or (self._stats[1].done() and time.monotonic() - self._stats[0] > _STATS_SECONDS):
            self._stats = time.monotonic(), _in_thread(self._lookups, read)
        with contextlib.suppress(KVDeltaError, asyncio.TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._stats[1]), _LOOKUP_SECONDS)
        return None

    async def close(self) -> None:
        await asyncio.gather(*self.waiting.values())
        await self._saver.close()

    def abandon(self) -> None:
        """Stop whatever is still at work. A store is sound whenever its writer is killed."""
        self._saver.kill()
        for threads in (self._lookups, self._restores):
            threads.shutdown(wait=False, cancel_futures=True)


def _in_thread(threads: ThreadPoolExecutor, work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, work)


async def discard(path: Path) -> None:
    """Deleting a large file takes long enough to hold up the replies that are streaming."""
    with contextlib.suppress(OSError):
        await asyncio.to_thread(path.unlink)
