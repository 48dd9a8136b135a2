"""`python -m benchmarks speeds`: encoding and restoring a saved cache, with where one thread's time goes."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import roofline
from kvdelta.cache import KVCache
from kvdelta.kernels import threads
from kvdelta.tools import rungs


@dataclass(frozen=True)
class Row:
    rung: str
    work: str  # "encode" or "restore".
    bits_per_value: float
    bytes_per_second: float  # On one thread, by CPU time.
    second_thread: float  # How many times sooner two threads finish. It needs two idle cores.
    shares: dict[str, float]  # Of one thread's time, by step.
    products_per_second: float  # The multiply-adds for each second in the products.
    products_per_value: float


def _least(work: Callable[[], object], clock: Callable[[], float], count: int, repeats: int) -> float:
    times = []
    with threads.using(count):
        for _ in range(repeats):
            began = clock()
            work()
            times.append(clock() - began)
    return min(times)


def run(path: Path, names: Sequence[str], profile: str | None, repeats: int) -> list[Row]:
    kv, rows = KVCache.load(path), []
    for name in names:
        codec = rungs.codec_for_saved(kv, name, None, profile, None)
        blob = codec.compress(kv)
        works: dict[str, Callable[[], object]] = {
            "encode": functools.partial(codec.compress, kv),
            "restore": functools.partial(codec.decompress, blob),
        }
        for label, work in works.items():
            seconds, nanoseconds, counts = _least(work, time.process_time, 1, repeats), Counter[str](), Counter[str]()
            one, two = (_least(work, time.perf_counter, count, repeats) for count in (1, 2))
            with ExitStack() as stack:
                for step in roofline.STEPS:
                    stack.enter_context(roofline.timed(step, nanoseconds, counts, time.process_time_ns))
                total = _least(work, time.process_time_ns, 1, 1)
            shares = {step: spent / total for step, spent in nanoseconds.items()}
            products = 1e9 * counts["products"] / max(nanoseconds["products"], 1), counts["products"] / kv.numel()
            rows.append(Row(name, label, 8 * len(blob) / kv.numel(), kv.nbytes / seconds, one / two, shares, *products))
    return rows
