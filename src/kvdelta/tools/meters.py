"""Measuring the time and the peak memory of a call."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Measured(Generic[T]):
    result: T
    seconds: float  # The best of the repeats.
    peak_bytes: int | None  # How far the first run raised the process's memory. None, except on Linux.


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def reset_peak() -> int | None:
    """Reset the kernel's record of this process's peak memory, and return its resident size.

    Freed memory goes back to the system first, since reusing it would not show in the peak. Return None on a system
    that cannot do this.
    """
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        return None
    return _status_bytes("VmRSS")


def measure(work: Callable[[], T], repeats: int = 1) -> Measured[T]:
    before, times = reset_peak(), []
    for repeat in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        if repeat == 0:
            peak = None if before is None else max(_status_bytes("VmHWM") - before, 0)
    return Measured(result, min(times), peak)
