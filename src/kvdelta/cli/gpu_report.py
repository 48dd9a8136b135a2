"""Printing what `kvdelta bench gpu` found."""

from typing import TYPE_CHECKING

from kvdelta.cli import output
from kvdelta.cli.output import number

if TYPE_CHECKING:
    from kvdelta.tools.gpu.report import Report, Row, Trial

_TRIALS: "output.Columns[Trial]" = {
    "kernel": lambda trial: trial.kernel,
    "tile": lambda trial: _tile(trial),
    "time": lambda trial: "failed" if trial.failure else number(trial.seconds and trial.seconds * 1e6, ",.0f", " us"),
    "kept": lambda trial: "yes" if trial.kept else "",
}
_ROWS: "output.Columns[Row]" = {
    "method": lambda row: row.method,
    "tokens": lambda row: f"{row.tokens:,}",
    "layers": lambda row: number(row.layers, "d"),
    "bits/\nvalue": lambda row: number(row.bits_per_value, ".2f"),
    "time": lambda row: "failed" if row.failure else number(row.seconds and row.seconds * 1e3, ",.1f", " ms"),
    "GB/s": lambda row: number(row.cache_bytes_per_second and row.cache_bytes_per_second / 1e9, ",.1f"),
    "tokens/s": lambda row: number(row.tokens_per_second, ",.0f"),
    "vs\nprefill": lambda row: number(row.speedup, ",.2f", "x"),
    "same bytes\nas the CPU": lambda row: output.yes_or_no(row.same_as_cpu),
}


def _tile(trial: "Trial") -> str:
    return " ".join(f"{name.lower().removeprefix('num_')}={size}" for name, size in trial.tile.items())


def show(report: "Report") -> None:
    output.say(f"{report.model}, on {report.device}")
    if report.rehearsal:
        output.say("This is a rehearsal in Triton's interpreter. No GPU ran anything, so no time or speed is shown.")
    passed = sum(not check.failure for check in report.checks)
    output.say(f"{passed} of {len(report.checks)} checks of the kernels gave the CPU's results.")
    output.records(report.trials, _TRIALS, text_columns=2)
    if report.tiles_file:
        output.say(f"The tiles are kept in {report.tiles_file}.")
    output.records(report.rows, _ROWS)
    if not report.rehearsal:
        output.say("GB/s are of the raw cache. Tokens/s are for all the model's layers, however many were measured.")
    for name, failure in (
        *((f"The check {check.name!r}", check.failure) for check in report.checks),
        *((f"The tile {_tile(trial)} for {trial.kernel}", trial.failure) for trial in report.trials),
        ("Saving the tiles", report.tiles_failure),
        *((f"{row.method} at {row.tokens:,} tokens", row.failure) for row in report.rows),
    ):
        if failure:
            output.say(f"{name} failed. {failure}")
    if passed < len(report.checks):
        output.say("kvdelta repeats the checks when it first uses a device, and codes on the CPU if any fails.")
