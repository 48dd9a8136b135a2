"""Charts, drawn with matplotlib."""

import importlib.util
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.tools import peers
from kvdelta.tools.plan import Plan
from kvdelta.tools.rungs import label

if TYPE_CHECKING:
    from kvdelta.tools.evaluation import report as evaluation
    from kvdelta.tools.suite import Report, Row

_MARKS = {"lossless": "C0o", "lossy": "C1s", "others": "C7^"}


def check_target(path: Path, overwrite: bool, suffixes: tuple[str, ...] = (".png", ".svg", ".pdf")) -> None:
    """Raise `UsageError` now if a chart could not be written to `path` after the measurement."""
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("Charts need matplotlib. Install it, or kvdelta's `plot` extra.")
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"Cannot draw {path}. End its name in {' or '.join(suffixes)}.")
    files.check_free(path, overwrite)


def _stacked_axes(count: int) -> list[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.4 + 2.4 * count), layout="constrained")
    stacked = list(figure.subplots(count, sharex=True, squeeze=False).flat)
    for axes in stacked:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return stacked


def _axes() -> Any:
    return _stacked_axes(1)[0]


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
    """Draw each rung's time to restore against the bandwidth."""
    axes = _axes()
    bandwidths = np.geomspace(min(1e6, plan.bandwidth / 2), max(1e10, plan.bandwidth * 2), 200)
    for option in plan.options:
        name = f"{option.rung} ({option.bytes / 1e6:,.0f} MB{'' if option.fits else ', over budget'})"
        width = 3 if option.rung == plan.recommended else 1.3
        seconds = option.bytes / bandwidths + option.compute_seconds
        axes.loglog(bandwidths / 1e6, seconds, "-" if option.fits else ":", label=name, linewidth=width)
    axes.axvline(plan.bandwidth / 1e6, color="grey", linestyle="--", linewidth=1, label="your bandwidth")
    axes.legend()
    return _finish(axes, f"{plan.model}, {plan.context:,} tokens", "bandwidth (MB/s)", "time to restore (s)")


def _first_case(report: "Report") -> list["Row"]:
    """Return the rows of a report's first text and length."""
    first = report.rows[0]
    return [row for row in report.rows if (row.text, row.tokens) == (first.text, first.tokens)]


def ladder_chart(report: "Report") -> Any:
    """Draw each method's size against its restore time. A prefill has no size, so it is a vertical line."""
    axes, rows = _axes(), _first_case(report)
    points = {}
    for row in rows:
        milliseconds = 1000 * row.tokens / row.restore_tokens_per_second
        if row.bits_per_value is None:
            axes.axvline(milliseconds, color="grey", linestyle="--", linewidth=1)
            style = {"rotation": 90, "ha": "right", "va": "top", "color": "grey"}
            axes.annotate(row.method, (milliseconds, 0.98), xycoords=("data", "axes fraction"), **style)
        else:
            points[row.method] = milliseconds, row.bits_per_value
    handles = {}
    for method, (time, bits) in points.items():
        kind = "others" if method in peers.NAMES else "lossy" if "@" in method else "lossless"
        (handles[kind],) = axes.plot(time, bits, _MARKS[kind])
        crowded_on_right = any(1 < x / time < 3 and abs(bits - y) < 0.55 for x, y in points.values())
        offset, alignment = ((-6, -3), "right") if crowded_on_right else ((6, -3), "left")
        axes.annotate(label(method), (time, bits), offset, textcoords="offset points", ha=alignment)
    axes.set(xscale="log", ylim=(0, None))
    axes.margins(x=0.12)
    axes.legend(handles.values(), handles.keys(), loc="lower left")
    title = f"{report.model}, {rows[0].tokens:,} tokens in {report.dtype}"
    return _finish(axes, title, "time to restore (ms)", "bits per value")


def layers_chart(report: "Report") -> Any:
    """Draw the bits per value that each rung spends on each layer."""
    axes = _axes()
    for row in _first_case(report):
        if row.bits_by_layer:
            axes.plot(row.bits_by_layer, label=label(row.method))
    axes.set(ylim=(0, None))
    axes.figure.legend(loc="outside right center")
    return _finish(axes, "Bits in each layer", "layer", "bits per value")


def quality_chart(quality: "evaluation.Report") -> Any:
    """Draw KL against bits per value, and under it the share of right answers, with a line for each family of rates.

    Both are averaged over the texts and the contexts.
    """
    points = defaultdict[str, list[tuple[float, float, float]]](list)
    for row in quality.rows:
        if row.bits_per_value:
            right = 100 * row.all_tasks.right / row.all_tasks.asked if row.all_tasks else np.nan
            points[row.method].append((row.bits_per_value, row.kl or np.nan, right))
    families = defaultdict[str, list[Any]](list)
    for method, each in points.items():
        families[re.sub(r"@[0-9.]+| [0-9.]+$", "", method)].append(np.mean(each, 0))
    has_tasks = any(row.all_tasks for row in quality.rows)
    top, *below = _stacked_axes(1 + has_tasks)
    for family, each in families.items():
        bits, kl, right = np.array(sorted(map(tuple, each))).T
        top.loglog(bits, kl, "o-", label=family)
        for axes in below:
            axes.semilogx(bits, right, "o-")
    top.figure.legend(loc="outside right center")
    for axes in below:
        _finish(axes, "", "bits per value", "right answers (%)")
    return _finish(top, quality.model, "" if below else "bits per value", "KL from the exact cache (nats per token)")
