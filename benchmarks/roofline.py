"""`python -m benchmarks roofline`: where a restore's time goes, beside what each kernel does at best."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import coder
from kvdelta import kernels
from kvdelta.errors import UsageError
from kvdelta.kernels import threads
from kvdelta.kernels.interface import Matrix
from kvdelta.kernels.native import NativeCoder, NativeKernels, NativeProduct
from kvdelta.models.model import Model
from kvdelta.models.prefill import prefill
from kvdelta.tools import rungs, texts
from kvdelta.tools.meters import measure

_REPEATS = 5
_SIDE = 1024


@dataclass(frozen=True)
class Row:
    rung: str
    step: str
    share: float  # The step's share of the restore's time.
    per_second: float | None  # Multiply-adds for products and attention, and otherwise values.
    best_per_second: float | None
    work: int | None = None  # The multiply-adds or values in one restore.


def _attention_work(
    queries: Any, cos: Any, sin: Any, keys: Any, values: Any, gains: Any, sinks: int, window: int
) -> float:
    """Count attention's multiply-adds. A query meets each row in its window once as a key and once as a value."""
    rows_met = np.arange(keys.shape[1] - len(queries), keys.shape[1]) + 1
    return float(2 * queries[0].size * rows_met.clip(max=sinks + window).sum())


# For each step: the class and the method that do it, and a function that counts the work from the method's arguments.
STEPS: dict[str, tuple[type, str, Callable[..., float]]] = {
    "products": (NativeProduct, "multiply", lambda product, x, into=None: x.whole.size * product.rows),
    "quantising": (NativeProduct, "prepare", lambda _, x, epsilon=None, remainder=False: x.size),
    "attention": (NativeKernels, "attend", lambda _, *arguments: _attention_work(*arguments)),
    "coder": (NativeCoder, "decode", lambda _, batch, streams: batch.mean.size),
    "scan": (NativeKernels, "scan", lambda _, job: job.rows.size),
    "rounding": (NativeCoder, "emit", lambda _, batch: batch.mean.size),
}


@contextmanager
def timed(
    step: str, nanoseconds: Counter[str], work: Counter[str], clock: Callable[[], int] = time.perf_counter_ns
) -> Iterator[None]:
    """Add the time and the work of each call of a step's kernel to the two counters."""
    owner, name, count = STEPS[step]
    method = getattr(owner, name)

    def counted(*arguments: Any, **options: Any) -> Any:
        began = clock()
        result = method(*arguments, **options)
        nanoseconds[step] += clock() - began
        work[step] += int(count(*arguments, **options))
        return result

    with mock.patch.object(owner, name, counted):
        yield


def _best() -> dict[str, float]:
    """Return each kernel's rate when it runs alone, on every thread, with data that stays in the CPU's caches."""
    backend, ones = kernels.select(), np.ones(_SIDE, np.float32)
    chance = np.random.default_rng(0)
    whole, scale = backend.quantize(chance.standard_normal((_SIDE // 2, _SIDE), np.float32), ones, 1)
    product = backend.product(Matrix(whole, scale, scale, ones, ones, 1, len(whole)))
    rows = product.prepare(chance.standard_normal((132 * threads.count(), _SIDE), np.float32))
    out = product.multiply(rows)
    products = len(out) * whole.size / measure(lambda: product.multiply(rows, out), 200).seconds
    return {"products": products, "attention": products / 2, "coder": coder.own_rate(threads.count())}


def run(name: str, text: Path | None, tokens: int, names: Sequence[str]) -> list[Row]:
    if not isinstance(kernels.select(), NativeKernels):
        raise UsageError("The roofline is of the C++ kernels. Unset KVDELTA_KERNELS.")
    source, trials, rows = Model(name), [_best()], []
    kv = prefill(source.loaded, texts.windows(source, text, tokens, 1)[0])
    for rung in names:
        codec, nanoseconds, work = rungs.open_codec(name, rung), Counter[str](), Counter[str]()
        codec.decompress(blob := codec.compress(kv))
        with ExitStack() as stack:
            for step in STEPS:
                stack.enter_context(timed(step, nanoseconds, work))
            began = time.perf_counter_ns()
            for _ in range(_REPEATS):
                codec.decompress(blob)
            total = time.perf_counter_ns() - began
        trials.append(_best())  # A shared machine's speed drifts.
        rows += [
            Row(
                rung,
                step,
                nanoseconds[step] / total,
                1e9 * work[step] / nanoseconds[step],
                None,
                work[step] // _REPEATS,
            )
            for step in STEPS
            if nanoseconds[step]
        ]
        rows.append(Row(rung, "the rest", 1 - nanoseconds.total() / total, None, None))
    best = {step: max(trial[step] for trial in trials) for step in trials[0]}
    return [dataclasses.replace(row, best_per_second=best.get(row.step)) for row in rows]
