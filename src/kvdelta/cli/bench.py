"""`kvdelta bench` and `kvdelta bench gpu`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvdelta.cli import gpu_report, options, output, tables
from kvdelta.errors import UsageError
from kvdelta.io import files

if TYPE_CHECKING:
    from kvdelta.tools.suite import Report, Settings

_REPORTED_RATES = (0.25, 0.5, 0.75, 1, 1.4, 2, 4)

app = typer.Typer()


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="A Hugging Face id or a folder. By default, the demo's.")
    ] = None,
    predictor: options.Rungs = None,
    text: options.Texts = None,
    tokens: options.Lengths = None,
    windows: options.Windows = 2,
    cache: Annotated[
        list[Path] | None, typer.Option(help="A raw cache file, in place of a prefill. Repeatable.")
    ] = None,
    threads: options.Threads = None,
    repeats: Annotated[int, typer.Option(min=1, help="Each time is the best of this many.")] = 3,
    dtype: options.Dtype = None,
    profile: options.Profile = None,
    small_model: options.SmallModel = None,
    device: Annotated[str, typer.Option(help="With a GPU's name, the same as `bench gpu`.")] = "cpu",
    quick: Annotated[bool, typer.Option("--quick", help="Skip other compressors and any slow prefill.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write an .html page, with the lossy rungs' quality too.")] = None,
    chart: options.Chart = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Measure size, speed and memory beside prefill and other compressors."""
    if context.invoked_subcommand:
        given = {
            name for name in context.params if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"
        }
        if given:
            raise UsageError(f"Options go after `{context.invoked_subcommand}`. Move them there.")
        return None
    if cache and (text or tokens or dtype or report or device != "cpu"):
        raise UsageError("A --cache is measured as it is. Leave out --text, --tokens, --dtype, --device and --report.")
    if device != "cpu":
        return gpu(model, predictor, tokens, device, json)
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

    return output.not_installed(result.not_installed)


def _page(title: str, settings: "Settings", result: "Report") -> bytes:
    """Score the lossy rungs on the first text, and return the HTML page of all the results."""
    from kvdelta.models.model import Model
    from kvdelta.tools import charts, page
    from kvdelta.tools.evaluation import passages, run, texts, transformers

    source, length = Model(settings.model), max(settings.lengths[0], run.SHORTEST_CONTEXT)
    first = texts.by_name([path for path in settings.texts[:1] if path])
    rates = transformers.rates(source, [f"linear@{bits:g}" for bits in _REPORTED_RATES], (), ())
    scored = transformers.evaluate(
        source, "cpu", rates, run.Plan(first, [length], settings.windows, 0, 0), output.notice
    )
    ladder = page.section(
        "Size against restore time",
        "Lower and further left is better. Sizes are real bytes. Ratios are to the fastest prefill.",
        charts.ladder_chart(result),
        *tables.costs(result),
    )
    fidelity = page.section(
        "Quality against rate",
        f"How far the next {passages.SCORED_TOKENS} predictions move when the cache is lossy.",
        charts.quality_chart(scored),
        *tables.fidelity(scored.rows),
    )
    layers = page.section(
        "Bits per layer", "The first layer follows from the token alone.", charts.layers_chart(result)
    )
    return page.page(title, [ladder, fidelity, layers])


@app.command()
def gpu(
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="A Hugging Face id or a folder. By default, random weights.")
    ] = None,
    predictor: options.Rungs = None,
    tokens: options.Lengths = None,
    device: Annotated[str, typer.Option(help="The GPU to measure.")] = "cuda",
    json: options.Json = False,
) -> None:
    """Check the kernels on a GPU, keep their best tile sizes, and time restores, in under eight minutes."""
    from kvdelta.tools import gpu

    report = gpu.run(model, device, predictor or gpu.RUNGS, tokens or (), output.notice)
    if json:
        output.as_json(report)
    else:
        gpu_report.show(report)
    if report.failed:
        raise typer.Exit(1)
