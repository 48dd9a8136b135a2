"""A rank's side of the vLLM connector. It moves rows between its blocks and the store, as `planner` decided.

The model's thread only hands out work and collects what has ended. Other threads do the rest, on streams of their own.
"""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import torch

from kvdelta.engines.vllm.device import Device
from kvdelta.engines.vllm.keys import varied
from kvdelta.engines.vllm.ledger import Ledger, warn_on_failure
from kvdelta.engines.vllm.messages import Report, Save, Shard, Step, Transfer
from kvdelta.engines.vllm.pages import Gathering, PagedLayer, Scattering
from kvdelta.engines.vllm.settings import Settings
from kvdelta.engines.vllm.weights import Weights
from kvdelta.engines.vllm.writer import Copy, Writer
from kvdelta.errors import EngineError
from kvdelta.format.frame import SEGMENT_TOKENS
from kvdelta.io.units import format_size
from kvdelta.store import Store, engine_of

_log = logging.getLogger(__name__)
T = TypeVar("T", bound=Transfer)

_LOADERS = 2  # So that a short load need not wait for a long one.
# A load's peak on the device, in bytes for each value that one token has in the cache. An exact load decodes 1,024
# tokens at a time. A lossy one may meet `sequential`, which holds a segment's rows and floats. See docs/gpu.md.
_EXACT_PEAK, _LOSSY_PEAK = 1024 * 6, SEGMENT_TOKENS * 8
_IDLE_SECONDS = 0.005


class Ended(NamedTuple):
    """Loads that have ended, in vLLM's terms."""

    requests: set[str]
    failed: set[str]  # The requests whose loads failed, and which must start again.
    bad_blocks: set[int]  # The blocks that a load did not fill, where vLLM can keep the blocks before them.


class _Launch(NamedTuple):
    """What a background thread needs to know of the step that started its transfer."""

    event: Any  # It follows all that the step has launched.
    has_same_weights: Callable[[], bool]
    resets: int


class Worker:
    """Runs a rank's loads and saves.

    `by_block` says whether vLLM can keep part of a failed load, which it can with one cache group of full layers.
    """

    def __init__(
        self,
        store: Store,
        layers: Sequence[PagedLayer],
        weights: Weights,
        shard: Shard,
        settings: Settings,
        *,
        by_block: bool,
    ) -> None:
        self._store, self._layers, self._shard, self._settings = store, layers, shard, settings
        self._engine_store, self._weights, self._by_block = engine_of(store), weights, by_block
        self._device, self.ledger = Device(layers[0].sample.device), Ledger()
        self._copier, self._timer = self._device.threads(1, "copy"), self._device.threads(1, "time")
        self._writer = Writer(
            self._engine_store, self._device, self.ledger, settings.pending_limit, is_first=shard.is_first
        )
        self._loaders: ThreadPoolExecutor | None = None
        self._decodes_on = self._device.torch_device
        self._loads: dict[str, tuple[Transfer, Future[tuple[int, float]]]] = {}  # By request.
        self._aborted: set[str] = set()  # The requests whose loads should stop early.
        self._resets = 0  # The `Step.resets` under which the weights were accepted.
        self._began = self._last_end = 0.0

    def begin(self, step: Step) -> None:
        """Note that a step begins. The key after a reset stands for the weights that first compute under it."""
        self._began = time.monotonic()
        if step.resets != self._resets and not step.is_idle:
            self._resets = step.resets
            self._weights.accept()

    def load(self, step: Step) -> None:
        """Start a step's loads in the background."""
        if step.loads:
            self._loaders = loaders = self._loaders or self._start_loaders()
            launch = self._launch(step)
            for load in step.loads:
                self._loads[load.request] = load, loaders.submit(self._load, self._for_this_rank(load), launch)
        for asked in step.misses:
            self._engine_store.note_miss(asked)
        if step.prefill_rate:
            self._engine_store.set_prefill_rate(step.prefill_rate)
        if step.is_idle:  # vLLM polls in a loop, which would keep Python's interpreter lock from the loaders.
            wait([result for _, result in self._loads.values()], _IDLE_SECONDS, FIRST_COMPLETED)

    def save(self, step: Step) -> None:
        """Start a step's saves, after its forward pass has been launched. Drop a save that does not fit the queue."""
        if step.timed is not None:
            self._timer.submit(self._time, step.timed, self._began, self._device.record_event())
        if self._shard.is_replica:
            self.ledger.add(Report(copied=[save.number for save in step.saves]))
        elif step.saves:
            launch = self._launch(step)
            for save in step.saves:
                if (written := self._queue(self._for_this_rank(save), launch)) and self._settings.wait_for_save:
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
            if reached < len(load.tokens) and self._by_block and load.blocks:
                reached -= reached % (size := self._layers[0].group.block)
                ended.bad_blocks.update(block for at, block in load.blocks[0].items() if at * size >= reached)
            elif reached < len(load.tokens):
                ended.failed.add(name)
            size = sum(layer.nbytes(load.start, reached) for layer in self._layers) if reached > load.start else 0
            self.ledger.add(Report(loaded=[(name, reached, seconds)]), loaded_bytes=size)
        return ended

    def take_metrics(self) -> dict[str, float]:
        return self.ledger.take_metrics()

    def wait_for_copies(self) -> None:
        self._copier.submit(lambda: None).result()  # One thread runs the copies, in order.

    def wait_for_writes(self) -> None:
        self._writer.wait()

    def close(self) -> None:
        self._aborted.update(self._loads)
        for threads in filter(None, (self._loaders, self._timer, self._copier)):
            threads.shutdown()
        self._writer.close()
        self._store.close()
        self._weights.let_go()

    def _for_this_rank(self, transfer: T) -> T:
        return dataclasses.replace(transfer, producer=varied(transfer.producer, **self._shard.variation))

    def _launch(self, step: Step) -> _Launch:
        has_same_weights = self._weights.check()
        return _Launch(self._device.record_event(), has_same_weights, step.resets)

    def _check_weights(self, launch: _Launch) -> None:
        if not launch.has_same_weights():
            self.ledger.add(Report(updated=[launch.resets]))
            raise EngineError("The weights have changed, so the store is left alone until the connector is reset.")

    def _time(self, number: int, began: float, event: Any) -> None:
        """Report a step's seconds once the device has run it. vLLM may launch a step while the previous one runs."""
        event.synchronize()
        began, self._last_end = max(began, self._last_end), time.monotonic()
        self.ledger.add(Report(timed=[(number, self._last_end - began)]))

    def _start_loaders(self) -> ThreadPoolExecutor:
        """Start as many loaders as fit in half of the memory that vLLM has left free, or else decode on the host.

        This waits for the first load, since vLLM has then taken all that its own steps need.
        """
        values = sum(x.nbytes(0, 1) // x.sample.itemsize for x in self._layers if not x.group.needs_checkpoints)
        peak = max(values, 1) * (_LOSSY_PEAK if self._settings.provenance == "lossy" else _EXACT_PEAK)
        spare = self._device.free_bytes() / 2
        if not (count := int(min(spare / peak, _LOADERS))):
            self._decodes_on = torch.device("cpu")
            _log.warning(
                "Loads will be decoded on the CPU. Lower --gpu-memory-utilization to leave another %s free for them.",
                format_size(round(2 * (peak - spare))),
            )
        return self._device.threads(count or _LOADERS, "load")

    def _load(self, load: Transfer, launch: _Launch) -> tuple[int, float]:
        """Return the position that a load reached, and its seconds. Any failure, even for lack of memory, is a miss."""
        began, worked, reached = time.perf_counter(), time.thread_time(), load.start
        options: dict[str, Any] = {"producer": load.producer, "provenance": load.provenance, "start": load.start}
        with warn_on_failure("loaded"), self._device.after(launch.event):
            self._check_weights(launch)
            if not load.blocks:
                raise EngineError("vLLM allocated other blocks than the load needs.")
            blocks = Scattering(self._layers, load)
            for piece in self._store.stream(load.tokens, device=self._decodes_on, **options):
                if load.request in self._aborted or not blocks.write(piece):
                    break
                reached = blocks.reached
        self.ledger.add(decode_seconds=time.thread_time() - worked)
        return reached, time.perf_counter() - began

    def _queue(self, save: Save, launch: _Launch) -> "Future[None] | None":
        gathering = Gathering(self._layers, save)
        start_copy = functools.partial(self._copier.submit, self._copy, save, gathering, launch)
        if not (written := self._writer.add(save, gathering.nbytes, start_copy)):
            self.ledger.add(Report(copied=[save.number], unsaved=[(save.request, save.start)]), dropped_saves=1)
        return written

    def _copy(self, save: Save, gathering: Gathering, launch: _Launch) -> Copy:
        try:
            with self._device.after(launch.event):
                self._check_weights(launch)
                rows = gathering.rows()
                self.ledger.add(copied_tokens=len(rows) * self._shard.is_first)
                return rows, gathering.snapshots()
        finally:
            self.ledger.add(Report(copied=[save.number]))
