"""The benchmarks of llama.cpp's slot files and of `kvdelta serve`."""

import importlib.util
import sys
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


@app.command()
def conversation(
    models: Annotated[list[str], typer.Argument(help="GGUF files, or `hybrid` and `sliding` for random models.")],
    text: Annotated[Path, typer.Option(help="A text file of at least --tokens.")],
    turns: Annotated[int, typer.Option(min=2)] = 16,
    tokens: Annotated[int, typer.Option(min=2000, help="The conversation's length at its end.")] = 2700,
    pause: Annotated[float, typer.Option(min=0, help="The least seconds between two turns.")] = 3.0,
    setup: Annotated[list[str] | None, typer.Option(help="bare, slot-files or kvdelta. By default, each.")] = None,
    bits: options.Bits = None,
    json: options.Json = False,
) -> None:
    """Measure what a conversation writes and keeps: on a bare llama-server, with whole slot files, and with kvdelta."""
    if sys.platform != "linux":
        raise UsageError("This benchmark reads Linux's counts of the bytes that a process writes. Run it there.")
    from benchmarks import conversation, random_ggufs

    for name in set(models) - random_ggufs.IN_PROPORTION.keys():
        _check_gguf(Path(name))
    columns: output.Columns[conversation.Row] = {
        "model": lambda row: row.model,
        "set-up": lambda row: row.setup,
        "tokens": lambda row: f"{row.tokens:,}",
        "raw MB": lambda row: f"{row.raw_bytes / 1e6:.1f}",
        "written": lambda row: f"{row.written_bytes / row.raw_bytes:.2f}x",
        "kept": lambda row: f"{row.kept_bytes / row.raw_bytes:.3f}x",
        "less profiles": lambda row: f"{(row.kept_bytes - row.profile_bytes) / row.raw_bytes:.3f}x",
        "resumed": lambda row: f"{row.resumed_share:.1%}",
        "server CPU": lambda row: f"{row.server_seconds:.1f} s",
        "kvdelta CPU": lambda row: f"{row.own_seconds:.1f} s",
    }
    if not set(setups := setup or conversation.SETUPS) <= set(conversation.SETUPS):
        raise UsageError(f"There is no such --setup. Choose from {', '.join(conversation.SETUPS)}.")
    rows = conversation.run(models, setups, files.read_text(text), conversation.Plan(turns, tokens, pause, bits))
    output.records(rows, columns, json, text_columns=2)
