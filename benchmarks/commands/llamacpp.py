"""The benchmarks of llama.cpp's slot files and of `kvdelta serve`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from kvdelta.cli import options, output
from kvdelta.errors import UsageError
from kvdelta.io import files

app = typer.Typer()


def _check_gguf(gguf: Path) -> None:
    if not files.is_file(gguf):
        raise UsageError(f"{gguf} is not a file. Name a GGUF model.")


@app.command()
def slot(
    file: Annotated[Path, typer.Argument(help="A llama.cpp slot file.")],
    model: options.Model = options.DEMO_MODEL,
    predictor: options.Rungs = None,
    json: options.Json = False,
) -> None:
    """Measure a slot file's size under each rung, beside other compressors."""
    from benchmarks import slot
    from kvdelta.tools import rungs

    columns: output.Columns[slot.Row] = {
        "method": lambda row: row.method,
        "bits/value": lambda row: f"{row.bits_per_value:.2f}",
        "restore": lambda row: f"{row.restore_seconds:.3f} s",
        "same bytes": lambda row: output.yes_or_no(row.same_bytes),
    }
    output.records(slot.run(file, model, predictor or rungs.suitable(model)), columns, json)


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
    _check_gguf(gguf)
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
    _check_gguf(gguf)
    if not importlib.util.find_spec("openai"):
        raise UsageError("This benchmark talks through the openai package. Install kvdelta[bench].")
    from benchmarks import serve

    output.fields(serve.run(gguf, files.read_text(text), tokens, cache_type, bits), json)


@app.command()
def footprint(
    gguf: Annotated[Path, typer.Argument(help="The model file to serve.")],
    environment: Annotated[Path, typer.Option(help="A virtual environment that has only kvdelta's base install.")],
    text: Annotated[Path, typer.Option(help="A text file of at least 6,144 tokens.")],
    rounds: Annotated[int, typer.Option(min=1, help="How many starts of each server to time.")] = 9,
    json: options.Json = False,
) -> None:
    """Measure `kvdelta serve`'s size on disk, its idle memory, and its start beside that of a bare llama-server."""
    _check_gguf(gguf)
    from benchmarks import footprint

    output.fields(footprint.run(gguf, environment, files.read_text(text), rounds), json)
