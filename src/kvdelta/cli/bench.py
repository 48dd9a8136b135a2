"""`kvdelta bench`, and the benchmarks under it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvdelta.cli import options, output, tables
from kvdelta.cli.output import number
from kvdelta.errors import UsageError
from kvdelta.io import files

if TYPE_CHECKING:
    from kvdelta.tools.suite import Report, Settings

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
    from kvdelta.io.progress import Progress
    from kvdelta.tools import charts, rungs, suite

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
    from kvdelta.io.progress import Progress
    from kvdelta.tools import charts, page, quality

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
    from kvdelta.tools import gpu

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
