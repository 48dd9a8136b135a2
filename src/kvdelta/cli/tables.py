"""The tables that both the terminal and the HTML report show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvdelta.cli.output import Columns, T, cells, number
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.tools import quality, suite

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


def fidelity(scored: "quality.Quality") -> Table:
    """Return the table of `kvdelta eval`."""
    columns: Columns[quality.Row] = {
        "text": lambda row: row.text,
        "method": lambda row: row.method,
        "context": lambda row: f"{row.context:,}",
        "bits/\nvalue": lambda row: f"{row.bits_per_value:.2f}",
        "KL": lambda row: f"{row.kl:.5f}",
        "perplexity\nchange": lambda row: f"{row.perplexity_change:+.2%}",
        "top-1\nagreement": lambda row: f"{row.top1_agreement:.1%}",
        "facts\nretrieved": lambda row: number(row.retrieval, ".0%"),
    }
    return _without_empty_columns(scored.rows, columns)
