"""Commands that measure."""

from pathlib import Path
from typing import Annotated

import typer

from kvdelta import units
from kvdelta.cli import options, output
from kvdelta.cli.output import number
from kvdelta.errors import KVDeltaError
from kvdelta.units import format_size


def demo(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to cache.")] = 1024,
    json: options.Json = False,
) -> None:
    """Prefill a text, compress its cache, restore it, and check that nothing changed."""
    from kvdelta.bench import demo

    result = demo.run(model, text, tokens, predictor or ["linear", "draft"])
    if json:
        output.as_json(result)
    else:
        output.say(f"{result.model}, {result.tokens:,} tokens")
        output.say(f"Raw cache: {format_size(result.raw_bytes)}. fp32 prefill: {result.fp32_prefill_seconds:.2f} s.")
        rows = [
            (
                o.predictor,
                format_size(o.bytes),
                f"{o.times_smaller:.2f}x",
                f"{o.bits_per_value:.2f}",
                f"{o.encode_seconds:.2f} s",
                f"{o.restore_seconds:.2f} s",
                f"{o.restore_speedup:.1f}x",
                *("identical" if same else "DIFFERENT" for same in (o.same_bits, o.same_continuation)),
            )
            for o in result.outcomes
        ]
        output.table(
            [
                "predictor",
                "size",
                "smaller",
                "bits/\nvalue",
                "encode",
                "restore",
                "vs\nprefill",
                "bits",
                "next\ntokens",
            ],
            rows,
        )
        output.say(f"The model goes on: {result.continuation!r}")
    if not all(o.same_bits and o.same_continuation for o in result.outcomes):
        raise KVDeltaError("A restored cache differs from its original. This is a fault in kvdelta: please report it.")


def bench(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: Annotated[list[Path] | None, typer.Option(help="A text file that calibration never saw. Repeatable.")] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Tokens in a window: 1024 by default. Repeatable.")
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="Windows from each text.")] = 2,
    repeats: Annotated[int, typer.Option(min=1, help="Each time is the best of this many.")] = 3,
    dtype: options.Dtype = None,
    profile: options.Profile = None,
    small_model: options.SmallModel = None,
    quick: Annotated[bool, typer.Option("--quick", help="Skip the peers and the same-dtype prefill.")] = False,
    json: options.Json = False,
) -> None:
    """Measure size, speed and memory beside prefill and other compressors."""
    from kvdelta.bench import rungs, suite
    from kvdelta.progress import Progress

    names = predictor or rungs.suitable(model)
    settings = suite.Settings(
        model, text or [None], names, tokens or [1024], windows, repeats, dtype, profile, small_model, quick
    )
    report = suite.run(settings, Progress(True))
    if json:
        return output.as_json(report)
    output.say(f"{report.model}, {report.dtype} cache, {report.kernels} kernels, {report.threads} threads")
    rows = [
        (
            row.text,
            row.method,
            f"{row.tokens:,}",
            number(row.bits_per_value, ".2f"),
            *(number(rate, ",.0f") for rate in (row.encode_tokens_per_second, row.restore_tokens_per_second)),
            *(number(ratio, ".2f", "x") for ratio in (row.encode_speedup, row.restore_speedup)),
            "" if row.peak_bytes is None else format_size(row.peak_bytes),
        )
        for row in report.rows
    ]
    speeds = ["encode\ntokens/s", "restore\ntokens/s", "encode vs\nprefill", "restore vs\nprefill"]
    output.table(["text", "method", "tokens", "bits/\nvalue", *speeds, "peak\nmemory"], rows, 2)
    for name, rate in report.coder_values_per_second.items():
        output.say(f"Decoding on one core, {name}'s coder alone: {rate / 1e6:,.1f} million values/s")
    if report.not_installed:
        output.say(f"Not installed, so not measured: {', '.join(report.not_installed)}. The `bench` extra brings them.")
    return None


def plan(
    model: options.Model,
    bandwidth: Annotated[str, typer.Option(help="Of the disk or link, such as 200MB/s or 1Gbit/s.")],
    context: Annotated[int, typer.Option(min=1, max=1 << 24, help="Tokens in the conversation.")] = 8192,
    budget: Annotated[str | None, typer.Option(help="Storage for one conversation, such as 100MB.")] = None,
    predictor: options.Rungs = None,
    text: options.Text = None,
    chart: Annotated[Path | None, typer.Option(help="Draw time against bandwidth to this .png, .svg or .pdf.")] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Measure this machine and model, and recommend a rung."""
    speed, room = units.parse_bandwidth(bandwidth), None if budget is None else units.parse_size(budget)
    from kvdelta.bench import charts, plan, rungs
    from kvdelta.progress import Progress

    if chart:
        charts.check_target(chart, force)
    result = plan.run(model, text, predictor or rungs.suitable(model), context, speed, room, Progress(True))
    if chart:
        charts.draw_plan(result, chart, force)
    if json:
        return output.as_json(result)
    output.say(f"{result.model}, {context:,} tokens at {format_size(speed)}/s")
    if result.measured_tokens < context:
        output.say(f"Measured at up to {result.measured_tokens:,} tokens, and extrapolated from there.")
    rows = [
        (
            o.rung,
            format_size(o.bytes) + ("" if o.fits else " (over)"),
            f"{o.compute_seconds:,.2f} s",
            f"{o.total_seconds:,.2f} s",
            *(f"{format_size(rate)}/s" if rate else "" for rate in (o.beats_raw_below, o.beats_prefill_above)),
        )
        for o in result.options
    ]
    output.table(["rung", "size", "compute", "time to\nrestore", "beats raw\nbelow", "beats prefill\nabove"], rows)
    advice = {"raw": "store it raw", "prefill": "keep only the text, and prefill again"}
    return output.say(f"Recommended: {advice.get(result.recommended, result.recommended)}.")
