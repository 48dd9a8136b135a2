"""The CPU's threads. They are torch's OpenMP workers where it has them, so that the two never compete for a core."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from kvdelta.kernels import _native

T = TypeVar("T")


def use_one_thread() -> None:
    """Make kernels single-threaded in the calling thread, so that background work leaves the cores to the engine."""
    torch.get_num_threads()  # torch sets a thread's count on first use, which would undo the next line.
    _native.limit_threads(1)


@contextlib.contextmanager
def using(count: int) -> Iterator[None]:
    """Give the calling thread's kernels this many threads for a while. Other threads keep their own counts."""
    before = torch.get_num_threads()
    _native.limit_threads(count)
    try:
        yield
    finally:
        _native.limit_threads(before)


def share(work: Callable[[T], None], items: Sequence[T]) -> None:
    """Call `work` on each item, in any order, across the threads. This helps if `work` is mostly kernels.

    Kernels release the GIL, so one thread's Python runs beside another's kernel. The threads also synchronise once,
    instead of after every kernel.
    """
    count, inference = torch.get_num_threads(), torch.is_inference_mode_enabled()
    left, failures = iter(items), list[BaseException]()

    def take_items() -> None:
        try:
            use_one_thread()  # OpenMP resets this when the parallel region ends.
            with torch.inference_mode(inference):
                for item in left:
                    if not failures:
                        work(item)
        except BaseException as error:
            failures.append(error)

    if count == 1 or 2 * len(items) <= count:  # With so few items, each kernel's own threads do better.
        for item in items:
            work(item)
    else:
        _native.on_threads(take_items, count)
    if failures:
        raise failures[0]


def _stop_workers() -> None:
    """Stop OpenMP's workers before a fork, or the child would wait for them for ever. They restart on demand."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft, which keeps the thread count.


os.register_at_fork(before=_stop_workers)
