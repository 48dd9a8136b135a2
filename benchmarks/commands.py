"""The benchmarks' command line."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.stores import commands as store_commands
from kvdelta.cli import options, output
from kvdelta.cli.bench import Lengths
from kvdelta.cli.output import number
from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.io.units import format_size

app = typer.Typer(
    help="kvdelta's benchmarks.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.add_typer(store_commands.app, name="store")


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
    from benchmarks import resident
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
    from benchmarks import roofline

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
    from benchmarks import slot
    from kvdelta.tools import rungs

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
    from benchmarks.vllm import restart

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
    from benchmarks.vllm import loading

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
    from benchmarks.vllm import turns as workload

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


@app.command()
def llamacpp_restart(
    gguf: Annotated[Path, typer.Argument(help="The model file to serve, made from --model.")],
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Predictor = "linear",
    text: options.Text = None,
    tokens: Annotated[int, typer.Option(min=2, help="The prompt's length.")] = 2048,
    out: Annotated[Path | None, typer.Option("--output", "-o", help="Keep the slot file, for `slot`.")] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Measure a prompt's reuse across a restart of llama-server, which must be on the PATH."""
    if not files.is_file(gguf):
        raise UsageError(f"{gguf} is not a file. Name a GGUF model.")
    if out:
        files.check_free(out, force)
    from benchmarks import llamacpp

    output.fields(llamacpp.run(gguf, model, predictor, text, tokens, out), json)


@app.command()
def serve(
    gguf: Annotated[Path, typer.Argument(help="The model file to serve.")],
    text: Annotated[Path, typer.Option(help="A text file of at least four times --tokens.")],
    tokens: Annotated[int, typer.Option(min=256, help="The length of each conversation's opening.")] = 4096,
    cache_type: Annotated[str, typer.Option(help="As for llama-server's -ctk and -ctv.")] = "q8_0",
    bits: options.Bits = None,
    json: options.Json = False,
) -> None:
    """Measure three chats through `kvdelta serve` across a restart, beside a bare llama-server."""
    if not files.is_file(gguf):
        raise UsageError(f"{gguf} is not a file. Name a GGUF model.")
    if not importlib.util.find_spec("openai"):
        raise UsageError("This benchmark talks through the openai package. Install kvdelta[bench].")
    from benchmarks import serve

    output.fields(serve.run(gguf, files.read_text(text), tokens, cache_type, bits), json)
