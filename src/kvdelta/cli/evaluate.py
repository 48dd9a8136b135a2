"""`kvdelta eval`."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from kvdelta.cli import options, output, tables
from kvdelta.errors import UsageError
from kvdelta.io import environment
from kvdelta.io.progress import Progress

if TYPE_CHECKING:
    from kvdelta.tools.evaluation.report import Report
    from kvdelta.tools.evaluation.run import Plan

_EXAMPLE = "kvdelta eval -- llama-server -m model.gguf"
_LEGEND = (
    "A task's cell is the answers that were right. After it, in points, is the 95% interval of the change from the "
    "exact cache on the same questions. A ! marks an interval that lies wholly below zero."
)


def evaluate(
    command: options.ServerWords = None,
    model: options.Checkpoint = None,
    bits: Annotated[
        list[float] | None, typer.Option(help="A rate: 0.25, 1, 1.5, 2 and 3 by default. Repeatable.")
    ] = None,
    text: options.Texts = None,
    context: Annotated[
        list[int] | None, typer.Option(min=64, help="Tokens in the cache: 4096 by default. Repeatable.")
    ] = None,
    windows: options.Windows = 4,
    facts: Annotated[int, typer.Option(min=0, max=1000, help="Questions of each task, for each passage.")] = 16,
    predictor: options.Rungs = None,
    profile: Annotated[list[str] | None, typer.Option(help="A profile's name, digest or file. Repeatable.")] = None,
    weighting: Annotated[
        list[str] | None,
        typer.Option(help="fisher or variance. Each is calibrated once, under a name of its own. Repeatable."),
    ] = None,
    device: options.Device = "cpu",
    chart: options.Chart = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Measure what each lossy rate costs your model in right answers, and recommend one."""
    from kvdelta.tools import charts
    from kvdelta.tools.evaluation import run, texts

    if command and (model or predictor or profile or weighting or device != "cpu"):
        raise UsageError(
            "-m, -p, --profile, --weighting and --device are for a checkpoint, and not for a server's command. "
            f"Put the server's own flags after --, as in: {_EXAMPLE}"
        )
    if model and model.lower().endswith(".gguf"):
        raise UsageError(f"llama.cpp runs a GGUF. Give its server's command after --, as in: {_EXAMPLE}")
    if chart:
        charts.check_target(chart, force)
    plan = run.Plan(texts.by_name(text or ()), context or (), windows, facts, run.TURNS)
    rates = sorted(set(bits or ()))
    if command:
        report = _with_server(command, rates, plan)
    else:
        from kvdelta.models.model import Model
        from kvdelta.tools.evaluation import transformers

        source = Model(model or options.DEMO_MODEL)
        names = _rungs(rates, predictor or (), has_profiles=bool(profile or weighting))
        chosen = transformers.rates(source, names, profile or (), weighting or ())
        report = transformers.evaluate(source, device, chosen, plan, output.notice)
    output.as_json(report) if json else _show(report)
    if chart:
        charts.save(charts.quality_chart(report), chart, force)


def _with_server(command: Sequence[str], bits: Sequence[float], plan: "Plan") -> "Report":
    from kvdelta.engines.llamacpp.own_server import OwnServer
    from kvdelta.tools.evaluation import llamacpp, run

    rates = list(map(llamacpp.rate, bits or run.RATES))
    output.notice("Starting the server.")
    with OwnServer.started(command) as server:
        engine = llamacpp.LlamaCppEngine(server)
        # This keeps the fitted profile, and the notes of which slots are lossy, out of the user's data folder.
        with environment.variable("KVDELTA_HOME", str(server.folder / "home")):
            return run.Evaluation(engine, rates, server.folder, Progress(True), output.notice).run(plan)


def _rungs(bits: Sequence[float], named: Sequence[str], *, has_profiles: bool) -> list[str]:
    """Return the rungs to score on a checkpoint: each rate as a store learns it, and as `linear` calibrates it."""
    from kvdelta.tools.evaluation.run import RATES

    predictors = ["linear"] if has_profiles else ["auto", "linear"] if bits else ["auto"]
    rates = bits or (() if named else RATES)
    return list(dict.fromkeys([*(options.rung(each, rate) for each in predictors for rate in rates), *named]))


def _show(report: "Report") -> None:
    def say(paragraph: str) -> None:
        output.say("\n".join(textwrap.fill(line, 80) for line in paragraph.splitlines()))

    for text, context in dict.fromkeys((row.text, row.context) for row in report.rows):
        output.say(f"\n{report.model}, {context:,} tokens of {text}")
        rows = [row for row in report.rows if (row.text, row.context) == (text, context)]
        output.table(*tables.fidelity(rows))
        if rows[0].tasks:
            output.table(*tables.answers(rows))
        for each in report.left_out:
            if (each.text, each.context) == (text, context):
                say(f"The task '{each.task}' is left out: the exact cache got only {each.right} of {each.asked}.")
    for note in [*([_LEGEND] if any(row.tasks for row in report.rows) else []), *report.notes]:
        say(note)
    output.not_installed(report.not_installed)
    output.say("")
    say(report.recommendation.summary)
