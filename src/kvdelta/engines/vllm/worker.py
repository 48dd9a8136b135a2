"""A rank's half of the vLLM connector. It moves rows between its blocks and the store, as `planner` decided.

The model's thread only hands out work and collects what has ended. Other threads do the rest, on streams of their own.
"""

import contextlib
import dataclasses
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
from kvdelta.engines.vllm.messages import Report, Save, Shard, Step, Transfer
from kvdelta.engines.vllm.pages import Gathering, PagedLayer, Scattering
from kvdelta.engines.vllm.settings import Settings, varied
from kvdelta.errors import CacheError, StoreWarning, cause_of
from kvdelta.kernels.threads import use_one_thread
from kvdelta.store import Store, engine_of
from kvdelta.store.encoding import Gap
from kvdelta.store.snapshots import Snapshot

T = TypeVar("T", bound=Transfer)

_LOADERS = 2  # So that a short load need not wait for a long one. Each has a buffer of 1,024 tokens.
_IDLE_SECONDS = 0.005


class Ended(NamedTuple):
    """Loads that have ended, in vLLM's terms."""

    requests: set[str]
    failed: set[str]  # Those of them that must start again.
    bad_blocks: set[int]  # Of those that keep what came before these blocks.


class Worker:
    """`by_block` says whether vLLM can keep part of a failed load, which it can with one group of full layers."""

    def __init__(
        self, store: Store, layers: Sequence[PagedLayer], shard: Shard, settings: Settings, *, by_block: bool
    ) -> None:
        self._store, self._layers, self._shard, self._settings = store, layers, shard, settings
        self._by_block, self._device = by_block, layers[0].sample.device
        self._runtime: Any = torch.get_device_module(self._device)
        self._loaders = ThreadPoolExecutor(_LOADERS, "kvdelta-load", _leave_the_model_its_core)
        self._copier = ThreadPoolExecutor(1, "kvdelta-copy", _leave_the_model_its_core)
        self._writer = ThreadPoolExecutor(1, "kvdelta-put", _leave_the_model_its_core)
        self._loads: dict[str, tuple[Transfer, Future[tuple[int, float]]]] = {}  # By request.
        self._unwanted: set[str] = set()
        self._lock = threading.Lock()  # For what follows.
        self._report, self._counts, self._pending_bytes = Report(), Counter[str](), 0

    def load(self, step: Step) -> None:
        for load in step.loads:
            self._loads[load.request] = load, self._loaders.submit(self._load, self._own(load), self._mark())
        for asked in step.misses:
            engine_of(self._store).note_miss(asked)
        if step.prefill_rate:
            engine_of(self._store).set_prefill_rate(step.prefill_rate)
        if step.is_idle:  # vLLM polls in a loop, which would keep Python's interpreter lock from the loaders.
            wait([result for _, result in self._loads.values()], _IDLE_SECONDS, FIRST_COMPLETED)

    def save(self, step: Step) -> None:
        """After the forward pass has been launched. A save that does not fit in the queue is dropped."""
        self._tell(Report(timed=[] if step.timed is None else [step.timed]))
        for save in step.saves:
            if self._shard.is_replica:
                self._tell(Report(copied=[save.number]))
            elif self._reserve(size := (gathering := Gathering(self._layers, self._own(save))).nbytes):
                copy = self._copier.submit(self._copy, save, gathering, self._mark())
                written = self._writer.submit(self._put, save, copy, size)
                if self._settings.wait_for_save:
                    written.result()
            else:
                self._tell(Report(copied=[save.number], unsaved=[(save.request, save.start)]), dropped_saves=1)

    def take_ended(self, finished: Collection[str]) -> Ended:
        """A load for a request that has `finished`, which means that it was aborted, stops at its next chunk."""
        self._unwanted.update(self._loads.keys() & set(finished))
        ended = Ended(set(), set(), set())
        for name in [name for name, (_, result) in self._loads.items() if result.done()]:
            load, result = self._loads.pop(name)
            reached, seconds = result.result()
            ended.requests.add(name)
            self._unwanted.discard(name)
            if reached < len(load.tokens) and self._by_block:
                reached -= reached % (size := self._layers[0].group.block)
                ended.bad_blocks.update(block for at, block in load.blocks[0].items() if at * size >= reached)
            elif reached < len(load.tokens):
                ended.failed.add(name)
            size = sum(layer.nbytes(load.start, reached) for layer in self._layers) if reached > load.start else 0
            self._tell(Report(loaded=[(name, reached, seconds)]), loaded_bytes=size)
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
        self._copier.submit(bool).result()

    def close(self) -> None:
        self._unwanted.update(self._loads)
        for threads in (self._loaders, self._copier, self._writer):
            threads.shutdown()
        self._store.close()

    def _own(self, transfer: T) -> T:
        return dataclasses.replace(transfer, producer=varied(transfer.producer, **self._shard.variation))

    def _mark(self) -> Any:
        """An event after all that the model's thread has launched so far."""
        event = self._runtime.Event()
        event.record()
        return event

    @contextlib.contextmanager
    def _after(self, mark: Any) -> Iterator[None]:
        """Work on a side stream, which has ended by the time that the block is left."""
        mark.synchronize()
        with self._runtime.stream(self._runtime.Stream(self._device)), torch.inference_mode():
            try:
                yield
            finally:
                self._mark().synchronize()

    def _load(self, load: Transfer, mark: Any) -> tuple[int, float]:
        """How far it got, and in how many seconds. Any failure, such as the device's memory running out, is a miss."""
        began, worked, reached = time.perf_counter(), time.thread_time(), load.start
        options: dict[str, Any] = {"producer": load.producer, "provenance": load.provenance, "start": load.start}
        with _warning("loaded"), self._after(mark):
            blocks = Scattering(self._layers, load)
            for piece in self._store.stream(load.tokens, device=self._device, **options):
                if load.request in self._unwanted or not blocks.write(piece):
                    break
                reached = blocks.reached
        self._tell(decode_seconds=time.thread_time() - worked)
        return reached, time.perf_counter() - began

    def _reserve(self, size: int) -> bool:
        with self._lock:
            fits = not self._pending_bytes or self._pending_bytes + size <= self._settings.pending_limit
            self._pending_bytes += size * fits
        return fits

    def _copy(self, save: Save, gathering: Gathering, mark: Any) -> tuple[KVCache, list[Snapshot]]:
        try:
            with self._after(mark):
                rows = gathering.rows()
                self._tell(copied_tokens=len(rows) * self._shard.is_first)
                return rows, gathering.snapshots()
        finally:
            self._tell(Report(copied=[save.number]))

    def _put(self, save: Save, copy: "Future[tuple[KVCache, list[Snapshot]]]", size: int) -> None:
        def dropped(error: Exception) -> None:
            stored = error.stored if isinstance(error, Gap) else save.start
            self._tell(Report(unsaved=[(save.request, stored)]), dropped_saves=1)

        with _warning("saved", dropped):
            rows, snapshots = copy.result()
            if not all(each.is_finite() for each in (rows, *(snapshot.cache for snapshot in snapshots))):
                raise CacheError(NOT_FINITE)
            began = time.perf_counter()
            saved = engine_of(self._store).extend(save.tokens, rows, snapshots, continues=save.continues)
            tokens = saved.new_tokens * self._shard.is_first
            self._tell(saved_tokens=tokens, saved_bytes=saved.new_bytes, save_seconds=time.perf_counter() - began)
        with self._lock:
            self._pending_bytes -= size

    def _tell(self, report: Report | None = None, **amounts: float) -> None:
        with self._lock:
            self._report = self._report + report if report else self._report
            self._counts.update(amounts)


def _leave_the_model_its_core() -> None:
    """On a CPU, vLLM binds the model's thread to one core, and a new thread inherits that."""
    use_one_thread()
    if sys.platform == "linux" and len(own := os.sched_getaffinity(0)) == 1:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()) - own or own)


@contextlib.contextmanager
def _warning(what: str, then: Callable[[Exception], None] = lambda _: None) -> Iterator[None]:
    """No failure of a cache may stop the engine."""
    try:
        yield
    except Exception as error:
        then(error)
        warnings.warn(f"A cache was not {what}. {cause_of(error)}", StoreWarning, stacklevel=1)
