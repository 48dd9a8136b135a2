"""Tables that both the terminal and the report show."""

from typing import TYPE_CHECKING

from kvdelta.cli.output import number
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.bench.quality import Quality
    from kvdelta.bench.suite import Report

Table = tuple[list[str], list[tuple[str, ...]]]


def costs(report: "Report") -> Table:
    from kvdelta.bench.quality import label

    rows = [
        (
            row.text,
            label(row.method),
            f"{row.tokens:,}",
            number(row.bits_per_value, ".2f"),
            *(number(rate, ",.0f") for rate in (row.encode_tokens_per_second, row.restore_tokens_per_second)),
            *(number(ratio, ".2f", "x") for ratio in (row.encode_speedup, row.restore_speedup)),
            "" if row.peak_bytes is None else format_size(row.peak_bytes),
        )
        for row in report.rows
    ]
    speeds = ["encode\ntokens/s", "restore\ntokens/s", "encode vs\nprefill", "restore vs\nprefill"]
    return ["text", "method", "tokens", "bits/\nvalue", *speeds, "peak\nmemory"], rows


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
