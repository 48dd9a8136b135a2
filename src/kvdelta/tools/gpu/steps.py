"""The steps of `kvdelta bench gpu`, which run in the process that holds the device."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from kvdelta import arrays, kernels
from kvdelta.arrays import CPU, Device
from kvdelta.cache import KVCache
from kvdelta.codec import encoder_of
from kvdelta.errors import UsageError
from kvdelta.io import environment
from kvdelta.kernels import selftest
from kvdelta.kernels.triton import launch, tuning
from kvdelta.predictors.rung import Rung
from kvdelta.tools.gpu import workloads
from kvdelta.tools.gpu.report import Plan, Row, Tile
from kvdelta.tools.gpu.subjects import RandomModel, RealModel
from kvdelta.tools.gpu.worker import StepFailed

_RAW_COPY = "raw copy"
_LENGTHS, _REPEATS = ((6,), 1) if launch.INTERPRETED else ((1024, 16384), 3)


def _usable(name: str) -> Device:
    """Return the device to measure. A rehearsal leaves any GPU alone, since the interpreter cannot read its memory."""
    if os.environ.get("KVDELTA_KERNELS"):
        raise UsageError("It compares two back ends, and KVDELTA_KERNELS forces one. Unset that.")
    if launch.INTERPRETED and torch.cuda.is_available():
        return CPU
    try:
        device = arrays.device_of(name)
    except UsageError:
        if torch.cuda.is_available():
            raise
        device = CPU
    if device.startswith("cuda") or launch.INTERPRETED:
        return device
    if torch.cuda.is_available():
        raise UsageError(f"The GPU kernels do not run on {device}. Name a CUDA device.")
    raise UsageError(
        f"There is no GPU that torch {torch.__version__} can use. Run this on a CUDA machine, with a CUDA build of "
        "torch, or set TRITON_INTERPRET=1 to rehearse it on the CPU."
    )


class Steps:
    """Each public method is one step. It sets the tiles that it needs, since any step may get a new process."""

    def __init__(self, model: str | None, device: str, scratch: Path) -> None:
        self._device, self._model, self._scratch = _usable(device), model, scratch
        self._gpu, self._host = torch.device(self._device), kernels.select()
        self._kernels = kernels.untested_triton(self._device)  # So one kernel's fault does not rule out the others.
        self._subject = RealModel(model, self._device) if model else RandomModel(self._device, launch.INTERPRETED)
        self._expected = functools.cache(lambda work: work(self._host, workloads.size_for(launch.INTERPRETED, 1)))

    def plan(self) -> Plan:
        return Plan(
            device=tuning.device_name(self._gpu),
            model=self._subject.name,
            rehearsal=launch.INTERPRETED,
            lengths=[min(length, self._subject.most_tokens) for length in _LENGTHS],
            baselines=(self._subject.prefill_name, _RAW_COPY),
            cases=list(selftest.GOLDEN),
            choices=tuning.CHOICES,
            saved=dict(tuning.in_use(self._gpu)),
        )

    def check(self, case: str, tiles: Mapping[str, Tile] | None = None) -> None:
        self._use(tiles or {})
        if selftest.digest(self._kernels, case) != selftest.GOLDEN[case]:
            raise StepFailed(f"The results of the case {case!r} are not the CPU's.")

    def check_tile(self, kernel: str, tile: Tile) -> None:
        for case in workloads.TUNED[kernel].cases:
            self.check(case, {kernel: tile})

    def time_tile(self, kernel: str, tile: Tile) -> float:
        """Return the time that a kernel's own launches take in its workload, whose results must be the CPU's."""
        tuned, totals = workloads.TUNED[kernel], list[float]()

        def timed(program: Any, start: Callable[[], None]) -> None:
            seconds = self._once(start)
            totals[-1] += seconds if program.fn.__name__ == tuned.program else 0

        self._use({kernel: tile})
        for _ in range(_REPEATS):  # The first also compiles.
            totals.append(0.0)
            with launch.watched(timed):
                found = tuned.work(self._kernels, workloads.size_for(launch.INTERPRETED))
            if found != self._expected(tuned.work):
                raise StepFailed("Its results are not the CPU's.")
        return min(totals)

    def save(self, tiles: Mapping[str, Tile]) -> str:
        return str(tuning.save(self._gpu, tiles))

    def measure(self, method: str, length: int, with_cpu: bool, tiles: Mapping[str, Tile]) -> Row:
        """Time a rung's restore, or one of the plan's baselines."""
        self._use(tiles)
        # The profiles of a random model are of no use afterwards, so they go to a scratch folder.
        with environment.variable("KVDELTA_HOME", None if self._model else str(self._scratch)):
            return self._measure(method, length, with_cpu)

    def _measure(self, method: str, length: int, with_cpu: bool) -> Row:
        if method == self._subject.prefill_name:
            with torch.inference_mode():
                layers, prefill = self._subject.prefill(length)
                return self._timed(Row(method, length, layers), prefill, None)
        kv = self._subject.cache(rung := Rung.parse("fast" if method == _RAW_COPY else method), length)
        if method == _RAW_COPY:
            pinned = torch.zeros(kv.nbytes, dtype=torch.uint8, device=CPU, pin_memory=self._device != CPU)
            there, row = torch.empty(kv.nbytes, dtype=torch.uint8, device=self._gpu), _row(method, kv, kv.nbytes)
            return self._timed(row, lambda: there.copy_(pinned, non_blocking=True), kv.nbytes)

        # Without a device, a rehearsal reaches the kernels only by forcing them.
        with environment.variable("KVDELTA_KERNELS", "triton" if self._device == CPU else None):
            codec = self._subject.codec(rung)
            if encoder_of(codec).loader.kernels_for(codec.prediction, self._device) is not self._kernels:
                raise StepFailed("This rung has no GPU kernels.")
            restore = functools.partial(codec.decompress, blob := codec.compress(kv), device=self._device)
            row = self._timed(_row(method, kv, len(blob)), restore, kv.nbytes)
        if not with_cpu:
            return row
        # A frame has the checksums of its restored rows, so with the same frame, the GPU's rows were the CPU's too.
        if self._subject.codec(rung).compress(kv.to(CPU)) != blob:
            raise StepFailed("Its frame is not the CPU's.")
        return dataclasses.replace(row, same_as_cpu=True)

    def _timed(self, row: Row, work: Callable[[], object], size: int | None) -> Row:
        """Fill in a row from the fastest of a few runs. The first also moves weights."""
        seconds = min(self._once(work) for _ in range(_REPEATS))
        speed = row.tokens * (row.layers or 0) / self._subject.layers / seconds
        return dataclasses.replace(
            row, seconds=seconds, cache_bytes_per_second=size and size / seconds, tokens_per_second=speed
        )

    def _once(self, work: Callable[[], object]) -> float:
        wait = functools.partial(torch.get_device_module(self._gpu).synchronize, self._gpu)
        wait()
        start = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - start

    def _use(self, tiles: Mapping[str, Tile]) -> None:
        (in_use := tuning.in_use(self._gpu)).clear()
        in_use.update(tiles)


def _row(method: str, kv: KVCache, size: int) -> Row:
    return Row(method, len(kv), len(kv.attention), 8 * size / kv.numel())
