"""`kvdelta demo` and `floors`."""

from typing import Annotated

import typer

from kvdelta.cli import options, output
from kvdelta.cli.output import number
from kvdelta.errors import KVDeltaError
from kvdelta.io.units import format_size


def demo(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to cache.")] = 1024,
    json: options.Json = False,
) -> None:
    """Prefill a text, compress its cache, restore it, and check that nothing changed."""
    from kvdelta.tools import demo

    result = demo.run(model, text, tokens, predictor or ["linear", "draft"])
    if json:
        output.as_json(result)
    else:
        output.say(f"{result.model}, {result.tokens:,} tokens")
        output.say(f"Raw cache: {format_size(result.raw_bytes)}. Fastest prefill: {result.prefill_seconds:.2f} s.")
        columns: output.Columns[demo.Outcome] = {
            "predictor": lambda row: row.predictor,
            "size": lambda row: format_size(row.bytes),
            "smaller": lambda row: f"{row.times_smaller:.2f}x",
            "bits/\nvalue": lambda row: f"{row.bits_per_value:.2f}",
            "encode": lambda row: f"{row.encode_seconds:.2f} s",
            "restore": lambda row: f"{row.restore_seconds:.2f} s",
            "vs\nprefill": lambda row: f"{row.restore_speedup:.1f}x",
            "bits": lambda row: "identical" if row.same_bits else "DIFFERENT",
            "next\ntokens": lambda row: "identical" if row.same_continuation else "DIFFERENT",
        }
        output.records(result.outcomes, columns)
        output.say(f"The model goes on: {result.continuation!r}")
        if quick := [row for row in result.outcomes if row.profile == demo.QUICK_PROFILE]:
            output.say(
                f"{' and '.join(row.predictor for row in quick)}: from a quick calibration on "
                f"{quick[0].calibration_tokens:,} tokens, which only the demo uses. "
                "A full one (`kvdelta calibrate`) gives smaller sizes."
            )
    if not all(row.same_bits and row.same_continuation for row in result.outcomes):
        raise KVDeltaError("A restored cache differs from its original. This is a fault in kvdelta: please report it.")


def floors(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many tokens to cache.")] = 1024,
    config_only: Annotated[
        bool, typer.Option("--config-only", help="Use only the model's config, or a config.json.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Show bits per token, from the raw cache down to the text's own entropy."""
    from kvdelta.io.progress import Progress
    from kvdelta.models.geometry import read_geometry
    from kvdelta.tools import floors, rungs

    if config_only:
        rows = floors.from_config(read_geometry(model))
    else:
        usual = [] if predictor else rungs.suitable(model)
        names = predictor or [*usual, "static@3", "linear@1", "linear@0.25", *(["replay"] if "draft" in usual else [])]
        rows = floors.measured(model, text, tokens, names, Progress(True))
    columns: output.Columns[floors.Floor] = {
        "": lambda row: row.name,
        "basis": lambda row: row.basis,
        "bits per token": lambda row: f"{row.bits_per_token:,.2f}",
        "smaller than raw": lambda row: f"{row.times_smaller:,.1f}x",
        "restore": lambda row: number(row.restore_seconds, ".3f", " s"),
    }
    output.records(rows, columns, json, text_columns=2)
