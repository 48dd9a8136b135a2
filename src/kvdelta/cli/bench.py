"""`kvdelta bench`, and the benchmarks under it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvdelta.cli import options, output, tables
from kvdelta.cli.output import number
from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.io.units import format_size

if TYPE_CHECKING:
    from kvdelta.bench.suite import Report, Settings

app = typer.Typer()
Lengths = Annotated[list[int] | None, typer.Option("--tokens", min=1, help="Tokens in a window. Repeatable.")]


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-m", help="A Hugging Face id or a folder. By default, the demo's; on a GPU, random weights."
        ),
    ] = None,
    predictor: options.Rungs = None,
    text: options.Texts = None,
    tokens: Lengths = None,
    windows: Annotated[int, typer.Option(min=1, help="Windows from each text.")] = 2,
    cache: Annotated[
        list[Path] | None, typer.Option(help="A raw cache file, in place of a prefill. Repeatable.")
    ] = None,
    threads: options.Threads = None,
    repeats: Annotated[int, typer.Option(min=1, help="Each time is the best of this many.")] = 3,
    dtype: options.Dtype = None,
    profile: options.Profile = None,
    small_model: options.SmallModel = None,
    device: options.Device = "cpu",
    quick: Annotated[bool, typer.Option("--quick", help="Skip the peers, and a slow same-dtype prefill.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write an .html page, with the lossy rungs' quality too.")] = None,
    chart: options.Chart = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Measure size, speed and memory beside prefill and other compressors."""
    if context.invoked_subcommand:
        return None
    if cache and (text or tokens or dtype or report or device != "cpu"):
        raise UsageError("A --cache is measured as it is. Leave out --text, --tokens, --dtype, --device and --report.")
    if device != "cpu":
        return _on_gpu(model, device, predictor, tokens, json)
    from kvdelta.bench import charts, rungs, suite
    from kvdelta.io.progress import Progress

    if chart:
        charts.check_target(chart, force)
    if report:
        charts.check_target(report, force, (".html",))
    if cache:
        model, names = model or "", predictor or list(rungs.WITHOUT_WEIGHTS)
    else:
        model = model or options.DEMO_MODEL
        names = predictor or [*rungs.suitable(model), *(rungs.REPORTED if report else ())]
    settings = suite.Settings(
        model, text or [None], names, tokens or [1024], windows, repeats, dtype, profile, small_model, quick
    )
    with options.on_threads(threads):
        result = suite.run_saved(cache, settings, Progress(True)) if cache else suite.run(settings, Progress(True))
    title = f"{result.model}, {result.dtype} cache, {result.kernels} kernels, {output.threads(result.threads)}"
    if chart:
        charts.save(charts.ladder_chart(result), chart, force)
    if report:
        files.write_bytes(report, _page(title, settings, result), force)
    if json:
        return output.as_json(result)
    output.say(title)
    output.table(*tables.costs(result), 2)
    output.say("MB/s are of the raw cache, for each thread. A restore breaks even with a prefill of its own tokens/s.")
    for name, rate in result.coder_values_per_second.items():
        output.say(f"Decoding on one core, {name}'s coder alone: {rate / 1e6:,.1f} million values/s")
    return output.not_installed(result.not_installed)


def _page(title: str, settings: "Settings", result: "Report") -> bytes:
    from kvdelta.bench import charts, page, quality
    from kvdelta.io.progress import Progress

    names = [*quality.RUNGS, *quality.TURBOQUANT]
    scored = quality.run(
        settings.model,
        settings.texts[:1],
        names,
        settings.lengths[:1],
        settings.windows,
        0,
        None,
        "cpu",
        Progress(True),
    )
    headings, rows = tables.fidelity(scored)
    return page.page(
        title,
        [
            page.section(
                "Size against restore time",
                "Lower and further left is better. Sizes are real bytes. Ratios are to the fastest prefill.",
                charts.ladder_chart(result),
                *tables.costs(result),
            ),
            page.section(
                "Quality against rate",
                f"How far the next {quality.SCORED_TOKENS} predictions move when the cache is lossy.",
                charts.quality_chart(scored),
                headings[:-1],
                [row[:-1] for row in rows],
            ),
            page.section(
                "Bits per layer", "The first layer follows from the token alone.", charts.layers_chart(result)
            ),
        ],
    )


def _on_gpu(model: str | None, device: str, names: list[str] | None, lengths: list[int] | None, json: bool) -> None:
    from kvdelta.bench import gpu

    rows = gpu.run(model, device, names or gpu.RUNGS, lengths or gpu.LENGTHS)
    if json:
        return output.as_json(rows)
    cells = [
        (
            r.method,
            str(r.layers),
            f"{r.tokens:,}",
            number(r.bits_per_value, ".2f"),
            f"{r.seconds * 1e3:,.1f} ms",
            f"{r.cache_bytes_per_second / 1e9:,.1f}",
            f"{r.speedup:.2f}x",
            {None: "", True: "yes", False: "NO"}[r.same_as_cpu],
        )
        for r in rows
    ]
    columns = ["method", "layers", "tokens", "bits/\nvalue", "restore", "GB/s", "vs\nprefill", "same bytes\nas the CPU"]
    return output.table(columns, cells)


@app.command()
def resident(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: Lengths = None,
    steps: Annotated[int, typer.Option(min=2, help="Tokens to generate.")] = 32,
    facts: Annotated[int, typer.Option(min=0, help="Numbers to plant in the context, and to ask for.")] = 0,
    drafted: Annotated[int, typer.Option(min=0, help="Tokens for a lossless cache to generate by drafts.")] = 0,
    json: options.Json = False,
) -> None:
    """Generating from a CompressedCache, beside DynamicCache and QuantizedCache."""
    from kvdelta.bench import resident
    from kvdelta.io.progress import Progress

    names = predictor or ["layerwise@2.5", "linear"]
    rows = resident.run(model, text, names, tokens or [1024], steps, Progress(True), facts, drafted)
    if json:
        return output.as_json(rows)
    cells = [
        (
            r.cache,
            f"{r.tokens:,}",
            format_size(r.held_bytes),
            "" if r.step_peak_bytes is None else format_size(r.step_peak_bytes),
            "" if r.prefill_seconds is None else f"{r.prefill_seconds:.1f} s",
            f"{r.tokens_per_second:.2f}",
            "" if r.kl is None else f"{r.kl:.4f}",
            " ".join("yes" if each else "no" for each in r.recalled or ()),
            "" if r.acceptance is None else f"{r.acceptance:.0%}",
        )
        for r in rows
    ]
    headings = ["cache", "tokens", "holds", "process's peak\nin a step", "prefill", "tokens/s", "KL", "recalled"]
    return output.table([*headings, "drafts\naccepted"], cells)


@app.command()
def roofline(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=1)] = 1024,
    json: options.Json = False,
) -> None:
    """Where a restore's time goes, beside what each kernel does at best."""
    from kvdelta.bench import roofline

    rows = roofline.run(model, text, tokens, predictor or ["linear", "linear@1", "draft"])
    if json:
        return output.as_json(rows)
    cells = [
        (r.rung, r.step, f"{r.share:.0%}", *(number(x and x / 1e9, ",.2f") for x in (r.per_second, r.best_per_second)))
        for r in rows
    ]
    return output.table(["rung", "step", "time", "achieved\n(G/s)", "at best\n(G/s)"], cells, 2)


@app.command()
def slot(
    file: Annotated[Path, typer.Argument(help="A llama.cpp slot file.")],
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    json: options.Json = False,
) -> None:
    """A slot file's size under each rung, beside other compressors."""
    from kvdelta.bench import rungs, slot

    rows = slot.run(file, model, predictor or rungs.suitable(model))
    if json:
        return output.as_json(rows)
    cells = [
        (
            r.method,
            f"{r.bits_per_value:.2f}",
            f"{r.restore_seconds:.3f} s",
            {None: "", True: "yes", False: "no"}[r.same_bytes],
        )
        for r in rows
    ]
    return output.table(["method", "bits/value", "restore", "same bytes"], cells)


@app.command()
def vllm(
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "linear",
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=2)] = 2048,
    json: options.Json = False,
) -> None:
    """The connector across a restart of vLLM, which must be installed."""
    from kvdelta.bench.vllm import restart

    output.fields(restart.run(model, predictor, text, tokens), json)


@app.command()
def vllm_load(
    store: Annotated[str, typer.Argument(help="A redis:// or s3:// URL on this machine, with its port.")],
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "auto",
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=128)] = 4096,
    delay: Annotated[float, typer.Option(min=0, help="Seconds added to each of the store's requests.")] = 0.05,
    json: options.Json = False,
) -> None:
    """Another request's time between tokens, while vLLM loads a long prefix from a distant store."""
    from kvdelta.bench.vllm import loading

    output.fields(loading.run(model, store, predictor, text, tokens, delay), json)


@app.command()
def vllm_turns(
    model: options.Model = options.DEMO_MODEL,
    rungs: Annotated[str, typer.Option(help="With commas between them.")] = "auto",
    text: options.Text = None,
    conversations: Annotated[int, typer.Option(min=1)] = 8,
    turns: Annotated[int, typer.Option(min=1)] = 4,
    budget: Annotated[float, typer.Option(min=0.01, help="Each store's share of the conversations' raw size.")] = 0.5,
    json: options.Json = False,
) -> None:
    """More conversations than vLLM's cache holds: with no connector, with LMCache if installed, and with kvdelta."""
    from kvdelta.bench.vllm import turns as workload

    rows = workload.run(model, rungs.split(","), text, conversations, turns, budget)
    if json:
        return output.as_json(rows)
    cells = [
        (
            r.method,
            f"{r.hit_rate:.1%}",
            f"{r.first_token_seconds:.2f} s",
            f"{r.requests_per_second:.2f}",
            f"{r.bits_per_value:.2f}" if r.bits_per_value else "",
        )
        for r in rows
    ]
    return output.table(["method", "tokens reused", "first token", "requests/s", "bits/value"], cells)
