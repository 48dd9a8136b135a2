"""The queue behind `Store.put_later`, which writes caches on a background thread."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kvdelta.cache import KVCache, contents_of
from kvdelta.cache.memory import allocate
from kvdelta.errors import StoreWarning, cause_of
from kvdelta.io.forking import ForkAware
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.threads import use_one_thread
from kvdelta.store.snapshots import Snapshot
from kvdelta.store.write import Saved


class Background(ForkAware):
    """A writer thread with a queue of copied caches. `submit` blocks while a copy would exceed `max_bytes`."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._start_empty()
        self.watch_forks()

    def after_fork(self, in_child: bool) -> None:
        if in_child:  # The parent process saves what was queued, so the child must not save it again.
            self._start_empty()

    def _start_empty(self) -> None:
        self._worker = ThreadPoolExecutor(1, "kvdelta-put", use_one_thread)
        self._room = threading.Condition()
        self._sizes: list[int] = []

    def submit(self, put: Callable[..., Saved], cache: KVCache, snapshots: Sequence[Snapshot]) -> "Future[Saved]":
        """Queue a call of `put` on a copy of the cache."""
        size = cache.nbytes + sum(snapshot.cache.nbytes for snapshot in snapshots)
        with self._room:
            self._room.wait_for(lambda: self._has_room(size))
            # Copied, because the engine may overwrite its cache before the write runs.
            copy = allocate(contents_of(cache), cache.ids.copy(), cache.array_device)
            for ours, theirs in zip(copy.arrays(), cache.arrays(), strict=True):
                as_integers(ours)[...] = as_integers(theirs)
            copy.lineage = cache.lineage
            return self._start(size, functools.partial(put, copy, snapshots))

    def _has_room(self, size: int) -> bool:
        return not self._sizes or sum(self._sizes) + size <= self._max_bytes

    def _start(self, size: int, write: Callable[[], Saved]) -> "Future[Saved]":
        future = self._worker.submit(write)
        self._sizes.append(size)
        future.add_done_callback(lambda done: self._finish(done, size))
        return future

    def _finish(self, done: "Future[Saved]", size: int) -> None:
        try:
            if not done.cancelled() and (error := done.exception()):
                warnings.warn(f"A cache was not saved. {cause_of(error)}", StoreWarning, stacklevel=1)
        finally:
            with self._room:
                self._sizes.remove(size)
                self._room.notify_all()

    def flush(self) -> None:
        with self._room:
            self._room.wait_for(lambda: not self._sizes)
