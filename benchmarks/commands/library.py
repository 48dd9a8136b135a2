"""The benchmarks that need only the library and a transformers model."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from kvdelta.cli import options, output
from kvdelta.cli.output import number
from kvdelta.errors import UsageError
from kvdelta.io.progress import Progress
from kvdelta.io.units import format_size

app = typer.Typer()

Tokens = Annotated[int, typer.Option(min=2, help="Tokens in the cache.")]


@app.command()
def resident(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: options.Lengths = None,
    steps: Annotated[int, typer.Option(min=2, help="Tokens to generate.")] = 32,
    facts: Annotated[int, typer.Option(min=0, help="Numbers to plant in the context, and to ask for.")] = 0,
    drafted: Annotated[int, typer.Option(min=0, help="Tokens for a lossless cache to generate by drafts.")] = 0,
    json: options.Json = False,
) -> None:
    """Measure generating from a CompressedCache, beside DynamicCache and QuantizedCache."""
    from benchmarks import resident

    columns: output.Columns[resident.Row] = {
        "cache": lambda row: row.cache,
        "tokens": lambda row: f"{row.tokens:,}",
        "holds": lambda row: format_size(row.held_bytes),
        "peak memory\nin a step": lambda row: "" if row.step_peak_bytes is None else format_size(row.step_peak_bytes),
        "prefill": lambda row: number(row.prefill_seconds, ".1f", " s"),
        "tokens/s": lambda row: f"{row.tokens_per_second:.2f}",
        "KL": lambda row: number(row.kl, ".4f"),
        "recalled": lambda row: " ".join(map(output.yes_or_no, row.recalled or ())),
        "drafts\naccepted": lambda row: number(row.acceptance, ".0%"),
    }
    names = predictor or ["layerwise@2.5", "linear"]
    rows = resident.run(model, text, names, tokens or [1024], steps, Progress(True), facts, drafted)
    output.records(rows, columns, json)


@app.command()
def roofline(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: Tokens = 1024,
    json: options.Json = False,
) -> None:
    """Show where a restore's time goes, beside what each kernel does at best."""
    from benchmarks import roofline

    columns: output.Columns[roofline.Row] = {
        "rung": lambda row: row.rung,
        "step": lambda row: row.step,
        "time": lambda row: f"{row.share:.0%}",
        "achieved\n(G/s)": lambda row: number(row.per_second and row.per_second / 1e9, ",.2f"),
        "at best\n(G/s)": lambda row: number(row.best_per_second and row.best_per_second / 1e9, ",.2f"),
    }
    rows = roofline.run(model, text, tokens, predictor or ["linear", "linear@1", "draft"])
    output.records(rows, columns, json, text_columns=2)


@app.command()
def reuse(
    cache: Annotated[Path, typer.Argument(help="A raw cache file.")],
    predictor: options.Rungs = None,
    profile: options.Profile = None,
    tokens: Tokens = 1024,
    repeats: Annotated[int, typer.Option(min=1, help="Each time is the best of this many.")] = 10,
    json: options.Json = False,
) -> None:
    """Measure restores into fresh pages and into reused memory, beside zipnn, in MB for each second of CPU time."""
    from benchmarks import reuse

    columns: output.Columns[reuse.Row] = {
        "method": lambda row: row.method,
        "bits per value": lambda row: f"{row.bits_per_value:.2f}",
        "fresh pages": lambda row: f"{row.fresh_bytes_per_second / 1e6:,.0f}",
        "reused memory": lambda row: f"{row.reused_bytes_per_second / 1e6:,.0f}",
    }
    output.records(reuse.run(cache, tokens, predictor or ["fast"], profile, repeats), columns, json)


@app.command()
def speeds(
    cache: Annotated[Path, typer.Argument(help="A raw cache file.")],
    predictor: options.Rungs = None,
    profile: options.Profile = None,
    repeats: Annotated[int, typer.Option(min=1, help="Each time is the best of this many.")] = 3,
    json: options.Json = False,
) -> None:
    """Measure encoding and restoring on one thread and on two, and show where the time goes."""
    from benchmarks import speeds

    columns: output.Columns[speeds.Row] = {
        "rung": lambda row: row.rung,
        "work": lambda row: row.work,
        "steps": lambda row: ", ".join(f"{step} {share:.0%}" for step, share in row.shares.items()),
        "bits per\nvalue": lambda row: f"{row.bits_per_value:.2f}",
        "MB/s": lambda row: f"{row.bytes_per_second / 1e6:,.0f}",
        "two\nthreads": lambda row: f"{row.second_thread:.2f}x",
        "products\nper value": lambda row: f"{row.products_per_value:,.0f}",
        "products\n(G/s)": lambda row: f"{row.products_per_second / 1e9:,.0f}",
    }
    output.records(speeds.run(cache, predictor or ["fast"], profile, repeats), columns, json, text_columns=3)


@app.command()
def lossy(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    profile: options.Profile = None,
    text: options.Texts = None,
    agent: Annotated[bool, typer.Option("--agent", help="Add an agent's session, which reads one file twice.")] = False,
    tokens: Tokens = 3072,
    scored: Annotated[int, typer.Option(min=1, help="How many predictions to score after the cache.")] = 512,
    rotations: Annotated[int, typer.Option(min=1, help="TurboQuant's KL is the mean over this many.")] = 3,
    json: options.Json = False,
) -> None:
    """Measure the KL of lossy rungs on the start of each text, beside that of 4-bit TurboQuant."""
    from benchmarks import lossy

    columns: output.Columns[lossy.Row] = {
        "text": lambda row: row.text,
        "method": lambda row: row.method,
        "bits per value": lambda row: f"{row.bits_per_value:.2f}",
        "KL": lambda row: f"{row.kl:.4f}",
    }
    paths, names = [*(text or ()), *([None] if agent or not text else ())], predictor or ["sequential@1"]
    rows = lossy.run(model, paths, names, profile, tokens, scored, rotations, Progress(True))
    output.records(rows, columns, json, text_columns=2)


@app.command()
def guards(
    model: options.Model = options.DEMO_MODEL,
    tokens: Tokens = 1024,
    rounds: Annotated[int, typer.Option(min=1, help="Each time is the median of this many.")] = 15,
    json: options.Json = False,
) -> None:
    """Measure what each guard against wrong rows costs, in decoding steps."""
    from benchmarks import guards

    columns: output.Columns[guards.Row] = {
        "work": lambda row: row.work,
        "CPU time": lambda row: f"{1000 * row.seconds:,.1f} ms",
        "steps": lambda row: f"{row.steps:.2f}",
    }
    output.records(guards.run(model, tokens, rounds), columns, json)


@app.command()
def published(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: Tokens = 1024,
    windows: options.Windows = 2,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Measure the ideal bits per value of speculative KV coding as published, beside real ones of some rungs."""
    from benchmarks import published

    output.fields(published.run(model, predictor or ["static", "draft"], text, tokens, windows, dtype), json)


@app.command()
def coder(json: options.Json = False) -> None:
    """Measure the values that the entropy coder alone decodes in a second on one core, beside constriction."""
    if not importlib.util.find_spec("constriction"):
        raise UsageError("This benchmark compares with the constriction package. Install kvdelta[bench].")
    from benchmarks import coder

    output.fields(coder.values_per_second(), json)
