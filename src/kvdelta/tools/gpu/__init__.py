"""`kvdelta bench gpu`: check the kernels, find their best tiles, and time each rung's restore.

This module plans the steps, and never touches the device. `steps.Steps` runs them, in a `Worker`'s process.
"""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvdelta.errors import UsageError
from kvdelta.io import scratch
from kvdelta.predictors.rung import Rung
from kvdelta.tools.gpu.report import Check, Plan, Report, Row, Tile, Trial
from kvdelta.tools.gpu.worker import OUT_OF_TIME, StepFailed, Worker

RUNGS = ("fast", "sequential@2", "static", "layerwise", "linear", "linear@1", "draft")  # The last may lack time.
_WORTH_CHANGING = 0.97  # A tile must take at most this share of the default's time, or the gain may be noise.


class Limit(NamedTuple):
    """The time that a phase has, in seconds."""

    until: float  # From the start. What one phase leaves goes to the next.
    longest: float  # For one step, so that a kernel that hangs leaves time for the others.


CHECKING, TUNING, SAVING, TIMING = Limit(170, 75), Limit(280, 45), Limit(310, 30), Limit(460, 100)


Ask = Callable[..., Any]  # Takes a limit, the name of a method of `Steps`, and its arguments.


def run(
    model: str | None, device: str, names: Sequence[str], lengths: Sequence[int], tell: Callable[[str], None]
) -> Report:
    """Run the whole benchmark in under eight minutes. `tell` is given a line as each phase begins."""
    rungs = [str(Rung.parse(name)) for name in names]
    with (
        scratch.folder(prefix="kvdelta-gpu-") as folder,
        contextlib.closing(Worker(functools.partial(_steps, model, device, folder))) as worker,
    ):
        # A real model's calibration may need all the time that there is.
        return conduct(worker, rungs, lengths, tell, TIMING._replace(longest=TIMING.until) if model else TIMING)


def _steps(model: str | None, device: str, folder: Path) -> object:
    if missing := [name for name in ("torch", "transformers", "triton") if not importlib.util.find_spec(name)]:
        raise UsageError(
            f"It needs {' and '.join(missing)}. On Linux, install the extra: "
            'pip install ".[triton]" in kvdelta\'s folder.'
        )
    from kvdelta.tools.gpu.steps import Steps

    return Steps(model, device, folder)


def conduct(
    worker: Worker, rungs: Sequence[str], lengths: Sequence[int], tell: Callable[[str], None], timing: Limit = TIMING
) -> Report:
    """Take `worker` through the checks, the tuning and the timing. With no `lengths`, its plan gives them."""

    def ask(limit: Limit, method: str, *arguments: Any) -> Any:
        return worker.call(method, *arguments, **limit._asdict())

    try:
        plan: Plan = ask(CHECKING, "plan")
    except StepFailed as failure:
        raise UsageError(f"The benchmark cannot start. {failure}") from failure
    report, tiles = Report(plan.device, plan.model, plan.rehearsal), dict(plan.saved)
    tell(f"Compiling and checking the kernels on {plan.device}")
    report.checks = [Check(case, _failure_of(ask, CHECKING, "check", case)) for case in plan.cases]

    tell("Trying tile sizes")
    for kernel, choices in plan.choices.items():
        report.trials += (trials := _tune(ask, kernel, choices))
        if kept := [trial.tile for trial in trials if trial.kept]:
            tiles[kernel] = kept[0]
        else:  # An earlier run's choice stands, unless it has just failed.
            failed = [trial.tile for trial in trials if trial.failure not in (None, OUT_OF_TIME)]
            tiles = {name: tile for name, tile in tiles.items() if name != kernel or tile not in failed}
    try:
        report.tiles_file = ask(SAVING, "save", tiles)
    except StepFailed as failure:
        report.tiles_failure = str(failure)

    rows = list[Row]()
    for method in (*plan.baselines, *rungs):
        tell(f"Timing {method}")
        rows += _measure(ask, timing, method, sorted(set(lengths or plan.lengths)), tiles)
    prefills = {row.tokens: row.tokens_per_second for row in rows if row.method == plan.baselines[0]}
    for row in sorted(rows, key=lambda row: row.tokens):
        own, prefill = row.tokens_per_second, prefills[row.tokens]
        report.rows.append(dataclasses.replace(row, speedup=own / prefill if own and prefill else None))
    return _without_times(report) if plan.rehearsal else report


def _failure_of(ask: Ask, *step: Any) -> str | None:
    try:
        ask(*step)
    except StepFailed as failure:
        return str(failure)
    return None


def _tune(ask: Ask, kernel: str, choices: Sequence[Tile]) -> list[Trial]:
    """Time each tile, and mark as kept the best that is also right in the kernel's cases of the self-test."""
    trials = []
    for tile in choices:
        try:
            trials.append(Trial(kernel, tile, ask(TUNING, "time_tile", kernel, tile)))
        except StepFailed as failure:
            trials.append(Trial(kernel, tile, failure=str(failure)))
    timed = [(x.seconds * (1 if at else _WORTH_CHANGING), at) for at, x in enumerate(trials) if x.seconds is not None]
    for _, at in sorted(timed):
        wrong = _failure_of(ask, TUNING, "check_tile", kernel, trials[at].tile)
        trials[at] = dataclasses.replace(trials[at], failure=wrong, kept=not wrong)
        if not wrong:
            break
    return trials


def _measure(ask: Ask, limit: Limit, method: str, lengths: Sequence[int], tiles: dict[str, Tile]) -> Iterator[Row]:
    """Measure rising lengths. Only the first is coded on the CPU too, and none is tried after one that fails."""
    failure = None
    for length in lengths:
        if failure:
            yield Row(method, length, failure=failure)
            continue
        try:
            yield ask(limit, "measure", method, length, length == lengths[0], tiles)
        except StepFailed as error:
            yield Row(method, length, failure=str(error))
            failure = OUT_OF_TIME if str(error) == OUT_OF_TIME else "It was not tried, since a shorter one failed."


def _without_times(report: Report) -> Report:
    """Remove a rehearsal's times and speeds, so that nobody can take them for a GPU's."""
    trials = [dataclasses.replace(trial, seconds=None) for trial in report.trials]
    rows = [Row(x.method, x.tokens, x.layers, x.bits_per_value, x.same_as_cpu, failure=x.failure) for x in report.rows]
    return dataclasses.replace(report, trials=trials, rows=rows)
