"""A rank's queue of saves in host memory, and the threads that add them to the store.

While the queue is short, chunks are coded with the store's rung. As it fills they go to `fast`, and they are coded
again once it is empty. Only a save that finds it full is dropped.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from kvdelta.cache import KVCache
from kvdelta.cache.kvcache import NOT_FINITE
from kvdelta.engines.vllm.device import Device
from kvdelta.engines.vllm.ledger import Ledger, warn_on_failure
from kvdelta.engines.vllm.messages import Report, Save
from kvdelta.errors import CacheError, KVDeltaError
from kvdelta.store.encoding import Gap
from kvdelta.store.engine import EngineStore
from kvdelta.store.pacing import Pace
from kvdelta.store.snapshots import Snapshot

_log = logging.getLogger(__name__)

CODERS = min(max((os.cpu_count() or 1) // 2, 2), 8)
_WRITERS = 16  # These mostly wait: for the coders, for the store's index, and for the saves that they build on.
_SECONDS_BETWEEN_TOTALS = 10.0

Copy = tuple[KVCache, list[Snapshot]]


class _Queued(NamedTuple):
    save: Save
    size: int
    written: "Future[None]"


def builds_on(save: Save, earlier: Save) -> bool:
    """Whether a save must follow an earlier one, because it extends all its tokens or needs some of its rows."""
    shared = min(save.start, len(earlier.tokens)) if save.start > earlier.start else len(earlier.tokens)
    return save.producer == earlier.producer and save.tokens[:shared] == earlier.tokens[:shared]


class Writer:
    """`limit` is the queue's size in bytes. Only the writer that `is_first` counts tokens and the store's totals."""

    def __init__(self, store: EngineStore, device: Device, ledger: Ledger, limit: float, *, is_first: bool) -> None:
        self._store, self._ledger, self._limit, self._is_first = store, ledger, limit, is_first
        self._writers, self._idler = device.threads(_WRITERS, "put"), device.threads(1, "recode")
        self._pace = Pace(device.threads(CODERS, "code"), self._is_behind)
        self._lock = threading.RLock()  # It guards the queue and `_tidying`.
        self._queue: dict[int, _Queued] = {}  # By the save's number.
        self._is_closing, self._totals_due = False, 0.0
        self._tidying = self._idler.submit(lambda: None)  # The idler's latest task.

    def add(self, save: Save, size: int, start_copy: Callable[[], "Future[Copy]"]) -> "Future[None] | None":
        """Queue a save of `size` bytes and start its copy, or return None if it does not fit. One alone always does."""
        with self._lock:
            earlier = list(self._queue.values())
            if earlier and size + sum(each.size for each in earlier) > self._limit:
                return None
            written = self._writers.submit(self._write, save, [start_copy()], earlier)
            self._queue[save.number] = _Queued(save, size, written)
        return written

    def wait(self) -> None:
        """Wait until what is queued has been written, and what was hurried has been coded again."""
        with self._lock:
            queued = [each.written for each in self._queue.values()]
        wait(queued)
        while not (tidying := self._tidying).done() or tidying is not self._tidying:
            tidying.result()

    def close(self) -> None:
        """Write what is queued. Chunks that are still on `fast` stay there."""
        self._is_closing = True
        for threads in (self._writers, self._pace.threads, self._idler):
            threads.shutdown()

    def _is_behind(self) -> bool:
        """Whether saves are piling up, or the only one is so large that a second like it would be dropped."""
        with self._lock:
            return sum(each.size for each in self._queue.values()) > self._limit / (4 if len(self._queue) > 1 else 2)

    def _write(self, save: Save, copies: list["Future[Copy]"], earlier: list[_Queued]) -> None:
        """Write a save. Its copy is taken out of the list, so the rows are freed before the queue has room again."""

        def dropped(error: Exception) -> None:
            stored = error.stored if isinstance(error, Gap) else save.start
            self._ledger.add(Report(unsaved=[(save.request, stored)]), dropped_saves=1)

        try:
            with warn_on_failure("saved", dropped):
                self._put(save, *copies.pop().result(), [x.written for x in earlier if builds_on(save, x.save)])
        finally:
            with self._lock:  # In one step, so that `wait` always finds either the save or the task that follows it.
                del self._queue[save.number]
                self._tidy_later()

    def _put(self, save: Save, rows: KVCache, snapshots: list[Snapshot], after: Sequence["Future[None]"]) -> None:
        if not all(each.is_finite() for each in (rows, *(snapshot.cache for snapshot in snapshots))):
            raise CacheError(NOT_FINITE)
        wait(after)  # Threads take saves in order, so each of these has begun.
        began, tokens = time.perf_counter(), [*save.tokens, *save.unsaved]
        saved = self._store.extend(
            tokens, rows, snapshots, continues=save.continues, reply_from=save.reply_from, pace=self._pace
        )
        self._ledger.add(
            saved_tokens=saved.new_tokens * self._is_first,
            saved_bytes=saved.new_bytes,
            save_seconds=time.perf_counter() - began,
        )

    def _tidy_later(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # The threads take no new work once the process is ending.
            self._tidying = self._idler.submit(self._tidy)

    def _tidy(self) -> None:
        """If nothing is queued, code a few hurried chunks again. Read the store's totals if they are due."""
        with warn_on_failure("coded again"):
            if not self._queue and not self._is_closing and self._store.recode_hurried():
                self._tidy_later()
            elif not self._queue or time.monotonic() > self._totals_due:
                self._read_totals()

    def _read_totals(self) -> None:
        self._totals_due = time.monotonic() + _SECONDS_BETWEEN_TOTALS
        try:
            if self._is_first:
                stored, written = self._store.totals()
                self._ledger.set_gauges(store_stored_bytes=stored, store_written_bytes=written)
        except KVDeltaError as error:
            _log.info("The store's totals were not read: %s", error)
