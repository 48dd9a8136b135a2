"""Charts, drawn with matplotlib."""

import importlib.util
from pathlib import Path

import numpy as np

from kvdelta import files
from kvdelta.bench.plan import Plan
from kvdelta.errors import UsageError


def check_target(path: Path, overwrite: bool) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("Charts need matplotlib. Install it, or kvdelta's `plot` extra.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"Cannot draw {path}. End its name in .png, .svg or .pdf.")
    files.check_free(path, overwrite)


def draw_plan(plan: Plan, path: Path, overwrite: bool) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    bandwidths = np.geomspace(min(1e6, plan.bandwidth / 2), max(1e10, plan.bandwidth * 2), 200)
    for option in plan.options:
        label = f"{option.rung} ({option.bytes / 1e6:,.0f} MB{'' if option.fits else ', over budget'})"
        width = 3 if option.rung == plan.recommended else 1.3
        axes.loglog(
            bandwidths / 1e6,
            option.bytes / bandwidths + option.compute_seconds,
            "-" if option.fits else ":",
            label=label,
            linewidth=width,
        )
    axes.axvline(plan.bandwidth / 1e6, color="grey", linestyle="--", linewidth=1, label="your bandwidth")
    axes.set(xlabel="bandwidth (MB/s)", ylabel="time to restore (s)")
    axes.set_title(f"{plan.model}, {plan.context:,} tokens", parse_math=False)
    axes.grid(alpha=0.25)
    axes.legend()
    with files.atomic_path(path, overwrite) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=130)
