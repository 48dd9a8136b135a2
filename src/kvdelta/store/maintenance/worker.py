"""The thread that does a store's upkeep, so that no read or write waits for it."""

import threading
import warnings
from collections.abc import Callable

from kvdelta.errors import StoreWarning, cause_of
from kvdelta.io.forking import ForkAware
from kvdelta.kernels.threads import use_one_thread

_MOST_WAITING = 256


class Worker(ForkAware):
    """A queue of named tasks. Its thread lasts while there is work, and a process waits for it before it exits."""

    def __init__(self) -> None:
        self.after_fork(True)
        self.watch_forks()

    def after_fork(self, in_child: bool) -> None:
        if in_child:  # The parent does what was queued.
            self._changed = threading.Condition()
            self._waiting: dict[str, Callable[[], object]] = {}
            self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None

    def add(self, name: str, task: Callable[[], object]) -> bool:
        """Queue a task. Returns False, and does nothing, if one of that name or too many others are waiting."""
        with self._changed:
            if name in self._waiting or len(self._waiting) >= _MOST_WAITING:
                return False
            if not self._thread:
                thread = threading.Thread(target=self._work, name="kvdelta-upkeep", daemon=False)
                try:
                    thread.start()
                except RuntimeError:  # The interpreter is exiting.
                    return False
                self._thread = thread
            self._waiting[name] = task
            return True

    def wait(self) -> None:
        """Wait until the queue is empty, unless this is the worker's own thread."""
        with self._changed:
            self._changed.wait_for(lambda: self._thread in (None, threading.current_thread()))

    def _work(self) -> None:
        use_one_thread()
        try:
            while task := self._next():
                try:
                    task()
                except Exception as error:
                    warnings.warn(f"The store's upkeep failed. {cause_of(error)}", StoreWarning, stacklevel=1)
        finally:  # A program may have turned warnings into errors.
            with self._changed:
                if self._thread is threading.current_thread():
                    self._thread = None
                    self._waiting.clear()
                    self._changed.notify_all()

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            if self._waiting:
                return self._waiting.pop(next(iter(self._waiting)))
            self._thread = None
            self._changed.notify_all()
            return None
