"""Keeping locks, threads and connections usable after `os.fork`, whose child has only the thread that called it."""

import os
import sys
import threading
import weakref


class ForkAware:
    """A base class whose two hooks are called around every fork, once an instance has called `watch_forks`."""

    def watch_forks(self) -> None:
        with _lock:
            _watching.add(self)

    def before_fork(self) -> None:
        pass

    def after_fork(self, in_child: bool) -> None:
        pass


class Lock(ForkAware):
    """A lock that is free in a forked child, even if another of the parent's threads held it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.watch_forks()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._lock = threading.Lock()


_lock = threading.RLock()  # Held from before a fork until after it.
_watching: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_prepared: list[ForkAware] = []  # The watchers whose `before_fork` has run for the fork in progress.


def _before() -> None:
    _lock.acquire()
    for watcher in list(_watching):
        watcher.before_fork()
        _prepared.append(watcher)


def _after(in_child: bool) -> None:
    while _prepared:
        _prepared.pop().after_fork(in_child)
    _lock.release()


if sys.platform != "win32":
    os.register_at_fork(before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True))
