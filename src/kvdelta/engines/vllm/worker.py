"""A rank's side of the vLLM connector. It moves rows between its blocks and the store, as `planner` decided.

The model's thread only hands out work and collects what has ended. Other threads do the rest, on streams of their own.
"""

import contextlib
import dataclasses
import logging
import os
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import torch

from kvdelta.cache import KVCache
from kvdelta.cache.kvcache import NOT_FINITE
from kvdelta.engines.vllm.keys import varied
from kvdelta.engines.vllm.messages import Report, Save, Shard, Step, Transfer
from kvdelta.engines.vllm.pages import Gathering, PagedLayer, Scattering
from kvdelta.engines.vllm.settings import Settings
from kvdelta.errors import CacheError, StoreWarning, cause_of
from kvdelta.kernels.threads import use_one_thread
from kvdelta.store import Store, engine_of
from kvdelta.store.encoding import Gap
from kvdelta.store.snapshots import Snapshot

_log = logging.getLogger(__name__)
T = TypeVar("T", bound=Transfer)

_LOADERS = 2  # So that a short load need not wait for a long one. Each has a buffer of 1,024 tokens.
_IDLE_SECONDS = 0.005


class Ended(NamedTuple):
    """Loads that have ended, in vLLM's terms."""

    requests: set[str]
    failed: set[str]  # The requests whose loads failed, and which must start again.
    bad_blocks: set[int]  # The blocks that a load did not fill, where vLLM can keep the blocks before them.


class Worker:
    """Runs a rank's loads and saves.

    `by_block` says whether vLLM can keep part of a failed load, which it can with one cache group of full layers.
    """

    def __init__(
        self, store: Store, layers: Sequence[PagedLayer], shard: Shard, settings: Settings, *, by_block: bool
    ) -> None:
        self._store, self._layers, self._shard, self._settings = store, layers, shard, settings
        self._engine_store = engine_of(store)
        self._by_block, self._device = by_block, layers[0].sample.device
        self._runtime: Any = torch.get_device_module(self._device)
        self._loaders = ThreadPoolExecutor(_LOADERS, "kvdelta-load", _leave_the_model_its_core)
        self._copier = ThreadPoolExecutor(1, "kvdelta-copy", _leave_the_model_its_core)
        self._writer = ThreadPoolExecutor(1, "kvdelta-put", _leave_the_model_its_core)
        self._loads: dict[str, tuple[Transfer, Future[tuple[int, float]]]] = {}  # By request.
        self._aborted: set[str] = set()  # The requests whose loads should stop early.
        self._lock = threading.Lock()  # It guards the three attributes below.
        self._report, self._counts, self._pending_bytes = Report(), Counter[str](), 0

    def load(self, step: Step) -> None:
        """Start a step's loads in the background."""
        for load in step.loads:
            self._loads[load.request] = (
                load,
                self._loaders.submit(self._load, self._for_this_rank(load), self._record_event()),
            )
        for asked in step.misses:
            self._engine_store.note_miss(asked)
        if step.prefill_rate:
            self._engine_store.set_prefill_rate(step.prefill_rate)
        if step.is_idle:  # vLLM polls in a loop, which would keep Python's interpreter lock from the loaders.
            wait([result for _, result in self._loads.values()], _IDLE_SECONDS, FIRST_COMPLETED)

    def save(self, step: Step) -> None:
        """Start a step's saves, after its forward pass has been launched. Drop a save that does not fit the queue."""
        if step.timed is not None:
            self._record(Report(timed=[step.timed]))
        for save in step.saves:
            if self._shard.is_replica:
                self._record(Report(copied=[save.number]))
                continue
            gathering = Gathering(self._layers, self._for_this_rank(save))
            if not self._reserve_memory(size := gathering.nbytes):
                self._record(Report(copied=[save.number], unsaved=[(save.request, save.start)]), dropped_saves=1)
                continue
            copy = self._copier.submit(self._copy, save, gathering, self._record_event())
            written = self._writer.submit(self._put, save, copy, size)
            if self._settings.wait_for_save:
                written.result()

    def take_ended(self, finished: Collection[str]) -> Ended:
        """Return the loads that have ended. The load of a `finished`, so aborted, request stops at its next chunk."""
        self._aborted.update(self._loads.keys() & set(finished))
        ended = Ended(set(), set(), set())
        for name in [name for name, (_, result) in self._loads.items() if result.done()]:
            load, result = self._loads.pop(name)
            reached, seconds = result.result()
            ended.requests.add(name)
            self._aborted.discard(name)
            if reached < len(load.tokens) and self._by_block:
                reached -= reached % (size := self._layers[0].group.block)
                ended.bad_blocks.update(block for at, block in load.blocks[0].items() if at * size >= reached)
            elif reached < len(load.tokens):
                ended.failed.add(name)
            size = sum(layer.nbytes(load.start, reached) for layer in self._layers) if reached > load.start else 0
            self._record(Report(loaded=[(name, reached, seconds)]), loaded_bytes=size)
        return ended

    def take_report(self) -> Report:
        with self._lock:
            report, self._report = self._report, Report()
        return report

    def take_counts(self) -> dict[str, float]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return dict(+counts)

    def wait_for_copies(self) -> None:
        self._copier.submit(lambda: None).result()  # One thread runs the copies, in order.

    def close(self) -> None:
        self._aborted.update(self._loads)
        for threads in (self._loaders, self._copier, self._writer):
            threads.shutdown()
        self._store.close()

    def _for_this_rank(self, transfer: T) -> T:
        return dataclasses.replace(transfer, producer=varied(transfer.producer, **self._shard.variation))

    def _record_event(self) -> Any:
        """Return an event that follows everything launched so far on this thread's stream."""
        event = self._runtime.Event()
        event.record()
        return event

    @contextlib.contextmanager
    def _side_stream(self, event: Any) -> Iterator[None]:
        """Wait for `event`, run the body on a new stream, and then wait for that stream."""
        event.synchronize()
        with self._runtime.stream(self._runtime.Stream(self._device)), torch.inference_mode():
            try:
                yield
            finally:
                self._record_event().synchronize()

    def _load(self, load: Transfer, event: Any) -> tuple[int, float]:
        """Return the position that a load reached, and its seconds. Any failure, even for lack of memory, is a miss."""
        began, worked, reached = time.perf_counter(), time.thread_time(), load.start
        options: dict[str, Any] = {"producer": load.producer, "provenance": load.provenance, "start": load.start}
        with _warn_on_failure("loaded"), self._side_stream(event):
            blocks = Scattering(self._layers, load)
            for piece in self._store.stream(load.tokens, device=self._device, **options):
                if load.request in self._aborted or not blocks.write(piece):
                    break
                reached = blocks.reached
        self._record(decode_seconds=time.thread_time() - worked)
        return reached, time.perf_counter() - began

    def _reserve_memory(self, size: int) -> bool:
        """Count a save against `max_pending_bytes`, and return whether it fits. An empty queue takes any size."""
        with self._lock:
            if self._pending_bytes and self._pending_bytes + size > self._settings.pending_limit:
                return False
            self._pending_bytes += size
            return True

    def _copy(self, save: Save, gathering: Gathering, event: Any) -> tuple[KVCache, list[Snapshot]]:
        try:
            with self._side_stream(event):
                rows = gathering.rows()
                self._record(copied_tokens=len(rows) if self._shard.is_first else 0)
                return rows, gathering.snapshots()
        finally:
            self._record(Report(copied=[save.number]))

    def _put(self, save: Save, copy: "Future[tuple[KVCache, list[Snapshot]]]", size: int) -> None:
        def dropped(error: Exception) -> None:
            stored = error.stored if isinstance(error, Gap) else save.start
            self._record(Report(unsaved=[(save.request, stored)]), dropped_saves=1)

        with _warn_on_failure("saved", dropped):
            rows, snapshots = copy.result()
            if not all(each.is_finite() for each in (rows, *(snapshot.cache for snapshot in snapshots))):
                raise CacheError(NOT_FINITE)
            began = time.perf_counter()
            saved = self._engine_store.extend(
                [*save.tokens, *save.unsaved], rows, snapshots, continues=save.continues, reply_from=save.reply_from
            )
            tokens = saved.new_tokens if self._shard.is_first else 0
            self._record(saved_tokens=tokens, saved_bytes=saved.new_bytes, save_seconds=time.perf_counter() - began)
        with self._lock:
            self._pending_bytes -= size

    def _record(self, report: Report | None = None, **amounts: float) -> None:
        """Add to the next report for the planner, and to the counters for vLLM's metrics."""
        with self._lock:
            self._report = self._report + report if report else self._report
            self._counts.update(amounts)


def _leave_the_model_its_core() -> None:
    """Move a new thread to other cores. On a CPU, vLLM binds the model's thread to one, and threads inherit that."""
    use_one_thread()
    if sys.platform == "linux" and len(own := os.sched_getaffinity(0)) == 1:
        try:
            os.sched_setaffinity(0, (os.sched_getaffinity(os.getppid()) - own) or own)
        except OSError as error:
            _log.warning("Loads and saves will share the model's core, because their threads cannot move: %s", error)


@contextlib.contextmanager
def _warn_on_failure(what: str, then: Callable[[Exception], None] = lambda _: None) -> Iterator[None]:
    """Turn any exception into a warning, after passing it to `then`. No failure of a cache may stop the engine."""
    try:
        yield
    except Exception as error:
        then(error)
        warnings.warn(f"A cache was not {what}. {cause_of(error)}", StoreWarning, stacklevel=1)
