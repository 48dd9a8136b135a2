"""Time and memory."""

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
    peak_bytes: int | None  # Above what the process held before, the result included. Linux only.


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def reset_peak() -> int | None:
    """Returns the resident size. Freed memory goes back to the system first, or reusing it would go unseen."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        return None
    return _status("VmRSS")


def measure(work: Callable[[], T], repeats: int = 1) -> Measured[T]:
    before, times = reset_peak(), []
    for repeat in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        if repeat == 0:
            peak = None if before is None else max(_status("VmHWM") - before, 0)
    return Measured(result, min(times), peak)
