"""The tables that both the terminal and the HTML report show."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvdelta.cli.output import Columns, T, cells, number
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.tools import suite
    from kvdelta.tools.evaluation.intervals import Score
    from kvdelta.tools.evaluation.report import Row

Table = tuple[list[str], list[list[str]]]  # The headings and the rows.


def _without_empty_columns(rows: Sequence[T], columns: Columns[T]) -> Table:
    return cells(rows, {heading: cell for heading, cell in columns.items() if any(map(cell, rows))})


def _megabytes(size: float | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f}"


def costs(report: "suite.Report") -> Table:
    """Return the table of `kvdelta bench`."""
    from kvdelta.tools.rungs import label

    columns: Columns[suite.Row] = {
        "text": lambda row: row.text,
        "method": lambda row: label(row.method),
        "tokens": lambda row: f"{row.tokens:,}",
        "bits/\nvalue": lambda row: number(row.bits_per_value, ".2f"),
        "encode\nMB/s": lambda row: _megabytes(row.encode_bytes_per_core_second),
        "restore\nMB/s": lambda row: _megabytes(row.restore_bytes_per_core_second),
        "in reused\nmemory": lambda row: _megabytes(row.reused_bytes_per_core_second),
        "restore\ntokens/s": lambda row: number(row.restore_tokens_per_second, ",.0f"),
        "encode vs\nprefill": lambda row: number(row.encode_speedup, ".2f", "x"),
        "restore vs\nprefill": lambda row: number(row.restore_speedup, ".2f", "x"),
        "peak\nmemory": lambda row: "" if row.peak_bytes is None else format_size(row.peak_bytes),
    }
    return _without_empty_columns(report.rows, columns)


def _score(score: "Score | None", is_exact: bool) -> str:
    if not score or is_exact:
        return f"{score.right}/{score.asked}" if score else ""
    return f"{'!' if score.is_worse else ''}{score.right} {100 * score.low:+.0f}..{100 * score.high:+.0f}"


def _method(row: "Row") -> str:
    """A row with turns follows that of its rate, so it need not repeat the name."""
    return f"  {row.turns} turns" if row.turns else row.method


def answers(rows: Sequence["Row"]) -> Table:
    """Return the tasks' table of `kvdelta eval`, for one text and length. Its first row is the exact cache's."""

    def task_cell(task: str, row: "Row") -> str:
        return _score(row.tasks[task], row is rows[0])

    columns: Columns[Row] = {
        "method": _method,
        **{task: functools.partial(task_cell, task) for task in rows[0].tasks},
        "all tasks": lambda row: _score(row.all_tasks, row is rows[0]) if len(row.tasks) > 1 else "",
    }
    return _without_empty_columns(rows, columns)


def fidelity(rows: Sequence["Row"]) -> Table:
    """Return the same rows' sizes, speeds and predictions. Beside the tasks, they would not fit a terminal."""
    columns: Columns[Row] = {
        "method": _method,
        "bits/\nvalue": lambda row: number(row.bits_per_value, ".2f"),
        "restore\ntokens/s": lambda row: number(row.restore_tokens_per_second, ",.0f"),
        "KL": lambda row: f"{row.kl:.4f} \u00b1{row.kl_margin:.4f}",
        "KL\ncovers": lambda row: f"{row.kl_coverage:.1%}" if row.perplexity_change is None else "",
        "perplexity\nchange": lambda row: number(row.perplexity_change, "+.2%"),
        "top-1\nagrees": lambda row: f"{row.top1_agreement:.0%}",
    }
    return _without_empty_columns(rows, columns)
