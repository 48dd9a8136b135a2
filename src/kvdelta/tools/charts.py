"""Charts, drawn with matplotlib."""

import importlib.util
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.tools import peers
from kvdelta.tools.plan import Plan
from kvdelta.tools.quality import Quality, label
from kvdelta.tools.suite import Report

_MARKS = {"lossless": "C0o", "lossy": "C1s", "others": "C7^"}


def check_target(path: Path, overwrite: bool, suffixes: tuple[str, ...] = (".png", ".svg", ".pdf")) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("Charts need matplotlib. Install it, or kvdelta's `plot` extra.")
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"Cannot draw {path}. End its name in {' or '.join(suffixes)}.")
    files.check_free(path, overwrite)


def _axes() -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 4.8), layout="constrained").subplots()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finish(axes: Any, title: str, x: str, y: str) -> Any:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
    return axes.figure


def save(figure: Any, path: Path, overwrite: bool) -> None:
    with files.atomic_path(path, overwrite) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=130)


def plan_chart(plan: Plan) -> Any:
    axes = _axes()
    bandwidths = np.geomspace(min(1e6, plan.bandwidth / 2), max(1e10, plan.bandwidth * 2), 200)
    for option in plan.options:
        name = f"{option.rung} ({option.bytes / 1e6:,.0f} MB{'' if option.fits else ', over budget'})"
        width, seconds = (
            3 if option.rung == plan.recommended else 1.3,
            option.bytes / bandwidths + option.compute_seconds,
        )
        axes.loglog(bandwidths / 1e6, seconds, "-" if option.fits else ":", label=name, linewidth=width)
    axes.axvline(plan.bandwidth / 1e6, color="grey", linestyle="--", linewidth=1, label="your bandwidth")
    axes.legend()
    return _finish(axes, f"{plan.model}, {plan.context:,} tokens", "bandwidth (MB/s)", "time to restore (s)")


def ladder_chart(report: Report) -> Any:
    """Size against restore time, for the first text and length."""
    axes, first = _axes(), report.rows[0]
    rows = [row for row in report.rows if (row.text, row.tokens) == (first.text, first.tokens)]
    points = [
        (1000 * row.tokens / row.restore_tokens_per_second, row.bits_per_value)
        for row in rows
        if row.restore_tokens_per_second and row.bits_per_value
    ]
    for row in rows:
        if not row.restore_tokens_per_second:
            axes.axhline(row.bits_per_value, color="grey", linestyle=":", linewidth=1)
            axes.annotate(
                row.method, (0.01, row.bits_per_value), xycoords=("axes fraction", "data"), va="bottom", color="grey"
            )
            continue
        time = 1000 * row.tokens / row.restore_tokens_per_second
        if row.bits_per_value is None:
            axes.axvline(time, color="grey", linestyle="--", linewidth=1)
            axes.annotate(
                row.method,
                (time, 0.98),
                xycoords=("data", "axes fraction"),
                rotation=90,
                ha="right",
                va="top",
                color="grey",
            )
            continue
        kind = "others" if row.method in peers.NAMES else "lossy" if "@" in row.method else "lossless"
        axes.plot(time, row.bits_per_value, _MARKS[kind], label=kind)
        point = time, row.bits_per_value
        crowded = any(1 < x / time < 3 and abs(point[1] - y) < 0.55 for x, y in points)  # By one to its right.
        offset = (-6, -3) if crowded else (6, -3)
        axes.annotate(label(row.method), point, offset, textcoords="offset points", ha="right" if crowded else "left")
    axes.set(xscale="log", ylim=(0, None))
    axes.margins(x=0.12)
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles.keys(), loc="lower left")
    return _finish(
        axes, f"{report.model}, {first.tokens:,} tokens in {report.dtype}", "time to restore (ms)", "bits per value"
    )


def layers_chart(report: Report) -> Any:
    axes, first = _axes(), report.rows[0]
    for row in report.rows:
        if row.bits_by_layer and (row.text, row.tokens) == (first.text, first.tokens):
            axes.plot(row.bits_by_layer, label=label(row.method))
    axes.set(ylim=(0, None))
    axes.figure.legend(loc="outside right center")
    return _finish(axes, "Bits in each layer", "layer", "bits per value")


def quality_chart(quality: Quality) -> Any:
    """Averaged over texts and contexts."""
    axes, points = _axes(), defaultdict[str, list[tuple[float, float]]](list)
    for row in quality.rows:
        if row.kl > 0:
            points[row.method].append((row.bits_per_value, row.kl))
    families = defaultdict[str, list[Any]](list)
    for method, each in points.items():
        families[re.sub(r"[@ ][0-9.]+", "", method)].append(np.mean(each, 0))
    for family, each in families.items():
        axes.loglog(*np.array(sorted(map(tuple, each))).T, "o-", label=family)
    axes.legend()
    return _finish(
        axes, f"{quality.model}: lower is better", "bits per value", "KL from the exact cache (nats per token)"
    )
