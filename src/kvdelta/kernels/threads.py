"""The CPU's threads. In a process that has loaded torch they are its OpenMP workers, so the two never compete."""

import contextlib
import contextvars
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import psutil

from kvdelta.kernels import _native

T = TypeVar("T")

_own = threading.local()  # Its `count` is set in a thread that has a limit of its own.


@functools.cache
def _default_count() -> int:
    """Return `OMP_NUM_THREADS`, as torch would, or else the number of cores that this process may use."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "").strip()).isdecimal() and int(asked):
        return min(int(asked), os.cpu_count() or 1)
    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def _process_count() -> int:
    return getattr(sys.modules.get("torch"), "get_num_threads", _default_count)()


def count() -> int:
    """Return how many threads the calling thread's kernels use. Where torch is loaded, its setting decides."""
    return getattr(_own, "count", 0) or _process_count()


def use_one_thread() -> None:
    """Make kernels and torch single-threaded in this thread, so that background work leaves the cores to the engine."""
    _process_count()  # torch sets a thread's count on first use, which would undo the limit.
    _own.count = 1
    _native.limit_threads(1)


@contextlib.contextmanager
def using(wanted: int) -> Iterator[None]:
    """Give the calling thread's kernels this many threads for a while. Other threads keep their own counts."""
    own, before = getattr(_own, "count", 0), _process_count()
    _own.count = wanted
    _native.limit_threads(wanted)
    try:
        yield
    finally:
        _own.count = own
        _native.limit_threads(before)


def share(work: Callable[[T], None], items: Sequence[T]) -> None:
    """Call `work` on each item, in any order, across the threads. This helps if `work` is mostly kernels.

    Kernels release the GIL, so one thread's Python runs beside another's kernel. The threads also synchronise once,
    instead of after every kernel.
    """
    team, context = count(), contextvars.copy_context()  # The context holds NumPy's handling of float errors.
    left, failures = iter(items), list[BaseException]()

    def take_items() -> None:
        try:
            with using(1):
                for item in left:
                    if not failures:
                        context.copy().run(work, item)
        except BaseException as error:
            failures.append(error)

    if team == 1 or 2 * len(items) <= team:  # With so few items, each kernel's own threads do better.
        for item in items:
            work(item)
    else:
        _native.on_threads(take_items, team)
    if failures:
        raise failures[0]


def _stop_workers() -> None:
    """Stop OpenMP's workers before a fork, or the child would wait for them for ever. They restart on demand."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft, which keeps the thread count.


if sys.platform != "win32":
    os.register_at_fork(before=_stop_workers)
