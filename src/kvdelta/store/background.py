"""Writes that the caller does not wait for."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from kvdelta.cache import KVCache, copy_rows
from kvdelta.contents import Contents
from kvdelta.errors import KVDeltaError, StoreWarning
from kvdelta.store.writer import Saved


class Background:
    """One thread, and copies of the caches that wait for it. A caller waits while those are over `max_bytes`."""

    def __init__(self, put: Callable[[KVCache], Saved], max_bytes: int) -> None:
        self._put, self._max_bytes = put, max_bytes
        self._worker = ThreadPoolExecutor(1, "kvdelta-put")
        self._room = threading.Condition()
        self._sizes: list[int] = []

    def submit(self, cache: KVCache) -> "Future[Saved]":
        size = cache.nbytes
        with self._room:
            self._room.wait_for(lambda: not self._sizes or sum(self._sizes) + size <= self._max_bytes)
            copy = Contents.of(cache).allocate(cache.tokens.clone(), cache.device)  # The engine may change its own.
            copy_rows(cache, copy)
            copy.lineage = cache.lineage
            future = self._worker.submit(self._put, copy)
            self._sizes.append(size)
        future.add_done_callback(lambda done: self._finish(done, size))
        return future

    def _finish(self, done: "Future[Saved]", size: int) -> None:
        try:
            if not done.cancelled() and isinstance(error := done.exception(), KVDeltaError):
                warnings.warn(f"A cache was not saved. {error}", StoreWarning, stacklevel=1)
        finally:
            with self._room:
                self._sizes.remove(size)
                self._room.notify_all()

    def flush(self) -> None:
        with self._room:
            self._room.wait_for(lambda: not self._sizes)
