"""The process that codes slot files into the store, and fits `auto`'s profiles.

It is a process, with a low priority, so that its work takes neither the interpreter from the proxy nor cores from the
server. If it dies, only the caches that were waiting for it are lost.
"""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from kvdelta.engines.llamacpp import slots
from kvdelta.engines.llamacpp.served import Served
from kvdelta.errors import CacheError, StoreError
from kvdelta.io.mapped import Maps
from kvdelta.io.signals import STOP_SIGNALS
from kvdelta.kernels import threads
from kvdelta.store import Store, engine_of

T = TypeVar("T")

_LOW_PRIORITY = psutil.BELOW_NORMAL_PRIORITY_CLASS if sys.platform == "win32" else 10
_TIMED_TOKENS = 1024
_store: Store  # In the saver's own process.


class Job(NamedTuple):
    served: Served
    path: Path
    namespace: str
    trusted: int | None  # How many of the first tokens have the rows that a prefill would give, if not all.
    lossy: int  # How many of them came from a lossy cache.
    prefill_rate: float | None


def _start(store: Store) -> None:
    global _store
    _store = store
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threads.use_one_thread()
    warnings.showwarning = lambda message, *_, **__: print(f"kvdelta: {message}", file=sys.stderr, flush=True)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _save(job: Job) -> tuple[int, float]:
    """Return how many of the slot's tokens the store can now restore, and the store's cap."""
    try:
        slot, cap = slots.parse(Maps().read(job.path)), engine_of(_store).prepare()
        served, store = dataclasses.replace(job.served, form=slot.form), _store.in_namespace(job.namespace)
        if job.prefill_rate:
            engine_of(store).note_prefill(served.producer("stored"), 0, _TIMED_TOKENS, _TIMED_TOKENS / job.prefill_rate)
        return served.save(store, slot, job.path.parent, limit=job.trusted, lossy=job.lossy).tokens, cap
    except slots.UnknownLayout as cause:
        raise CacheError(f"A slot cannot go in a store, since {cause}.") from cause


def _close() -> None:
    _store.close()


class Saver:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._worker = self._new_worker()

    def _new_worker(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (self._store,))

    def _submit(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """Hand work to the process, which starts with stop signals blocked, so that Ctrl-C leaves it time to save."""
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return asyncio.wrap_future(self._worker.submit(work, *arguments))
        finally:
            if sys.platform != "win32":
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            for process in multiprocessing.active_children():
                with contextlib.suppress(psutil.Error):  # It has just died, or the proxy's own priority is lower.
                    psutil.Process(process.pid).nice(_LOW_PRIORITY)

    async def save(self, job: Job) -> tuple[int, float]:
        with contextlib.suppress(StoreError):  # On Windows, Ctrl-C ends a process that is still starting.
            return await self._save_once(job)
        return await self._save_once(job)

    async def _save_once(self, job: Job) -> tuple[int, float]:
        worker = self._worker
        try:
            return await self._submit(_save, job)
        except BrokenProcessPool as error:
            if worker is self._worker:
                self._worker = self._new_worker()
            raise StoreError("The process that codes caches died, and is started again.") from error

    async def close(self) -> None:
        """End the process. A fit that is under way is given up after its current step."""
        if multiprocessing.active_children():
            await asyncio.gather(self._submit(_close), return_exceptions=True)
        self._worker.shutdown()

    def kill(self) -> None:
        for process in multiprocessing.active_children():
            process.kill()
