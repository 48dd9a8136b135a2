"""Tables that both the terminal and the report show."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvdelta.cli.output import number
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.tools.quality import Quality
    from kvdelta.tools.suite import Report, Row

Table = tuple[list[str], list[tuple[str, ...]]]


def costs(report: "Report") -> Table:
    from kvdelta.tools.quality import label

    def megabytes(rate: float | None) -> str:
        return number(rate and rate / 1e6, ",.0f")

    columns: dict[str, Callable[[Row], str]] = {
        "text": lambda row: row.text,
        "method": lambda row: label(row.method),
        "tokens": lambda row: f"{row.tokens:,}",
        "bits/\nvalue": lambda row: number(row.bits_per_value, ".2f"),
        "encode\nMB/s": lambda row: megabytes(row.encode_bytes_per_core_second),
        "restore\nMB/s": lambda row: megabytes(row.restore_bytes_per_core_second),
        "in reused\nmemory": lambda row: megabytes(row.reused_bytes_per_core_second),
        "restore\ntokens/s": lambda row: number(row.restore_tokens_per_second, ",.0f"),
        "encode vs\nprefill": lambda row: number(row.encode_speedup, ".2f", "x"),
        "restore vs\nprefill": lambda row: number(row.restore_speedup, ".2f", "x"),
        "peak\nmemory": lambda row: "" if row.peak_bytes is None else format_size(row.peak_bytes),
    }
    filled = {heading: cell for heading, cell in columns.items() if any(map(cell, report.rows))}
    return list(filled), [tuple(cell(row) for cell in filled.values()) for row in report.rows]


def fidelity(quality: "Quality") -> Table:
    rows: list[tuple[str, ...]] = [
        (
            r.text,
            r.method,
            f"{r.context:,}",
            f"{r.bits_per_value:.2f}",
            f"{r.kl:.5f}",
            f"{r.perplexity_change:+.2%}",
            f"{r.top1_agreement:.1%}",
            number(r.retrieval, ".0%"),
        )
        for r in quality.rows
    ]
    return [
        "text",
        "method",
        "context",
        "bits/\nvalue",
        "KL",
        "perplexity\nchange",
        "top-1\nagreement",
        "facts\nretrieved",
    ], rows
