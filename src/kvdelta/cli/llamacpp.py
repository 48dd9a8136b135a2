"""Commands on a running llama-server."""

from pathlib import Path
from typing import Annotated

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import UsageError
from kvdelta.io import files

app = typer.Typer(help="Keep a running llama-server's slots in a store.", no_args_is_help=True)

Url = Annotated[str, typer.Option(help="The server's address.")]
Folder = Annotated[Path, typer.Option("--slot-save-path", help="The folder that the server was given by that name.")]
Slot = Annotated[int, typer.Option(min=0, help="Which of the server's slots.")]
Gguf = Annotated[Path | None, typer.Option(help="The server's model file, if it is not where the server says.")]
Namespace = Annotated[str, typer.Option(help="Keeps apart servers whose flags, such as RoPE's, change the cache.")]
ApiKey = Annotated[str | None, typer.Option(envvar="LLAMA_API_KEY", help="The server's API key.")]
_URL = "http://127.0.0.1:8080"


@app.command()
def save(
    folder: Folder,
    model: Annotated[str | None, typer.Option("--model", "-m", help="The model that the GGUF was made from.")] = None,
    url: Url = _URL,
    slot: Annotated[int | None, typer.Option(min=0, help="Which slot. By default, every one that is used.")] = None,
    store: options.Stores = None,
    predictor: Annotated[
        str | None,
        typer.Option("--predictor", "-p", help="A rung. By default auto, or linear with --model and --bits."),
    ] = None,
    bits: options.Bits = None,
    namespace: Namespace = "",
    gguf: Gguf = None,
    api_key: ApiKey = None,
    json: options.Json = False,
) -> None:
    """Save a server's slots into a store."""
    from kvdelta.engines.llamacpp.server import LlamaServer
    from kvdelta.predictors.rung import Rung

    server, locations = LlamaServer(url, folder, gguf=gguf, api_key=api_key), options.store_locations(store)
    predictor = predictor or ("linear" if model and bits else "auto")  # The model's gradients make it lose less.
    if model:
        opened = kvdelta.Store.for_model(locations, model, options.rung(predictor, bits), namespace=namespace)
    elif not (rung := Rung.parse(options.rung(predictor, bits))).fit and (rung.method.learns or not rung.bits):
        opened = kvdelta.Store(locations, kvdelta.Codec(rung.predictor, bits=rung.bits), namespace=namespace)
    else:
        raise UsageError("Name the model that the GGUF was made from with --model, or use --predictor auto.")
    with opened:
        used = (server.used_slots() or [0]) if slot is None else [slot]
        saved = [server.save(opened, each) for each in used]
        if opened.codec.rung.method.learns:
            opened.learn()
    totals = {name: sum(getattr(each, name) for each in saved) for name in ("tokens", "new_tokens", "new_bytes")}
    output.fields(totals | {"id": saved[0].id, "slots": used}, json)


@app.command()
def restore(
    folder: Folder,
    prompt: Annotated[
        str | None, typer.Option(help="The prompt that will be sent, with its chat template applied.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A file that holds the prompt.")] = None,
    url: Url = _URL,
    slot: Slot = 0,
    store: options.Stores = None,
    accept_lossy: Annotated[bool, typer.Option("--accept-lossy", help="Take a lossy cache if it is longer.")] = False,
    namespace: Namespace = "",
    gguf: Gguf = None,
    api_key: ApiKey = None,
    json: options.Json = False,
) -> None:
    """Restore into a slot the stored conversation with the longest prefix of a prompt."""
    if (prompt is None) == (prompt_file is None):
        raise UsageError("Give the prompt by --prompt or by --prompt-file, and not both.")
    from kvdelta.engines.llamacpp.server import LlamaServer

    server = LlamaServer(url, folder, gguf=gguf, api_key=api_key)
    tokens = server.tokenize(files.read_text(prompt_file, newlines=False) if prompt_file else prompt or "")
    with kvdelta.Store(options.store_locations(store), namespace=namespace) as opened:
        restored, reason = server.lookup(opened, tokens, slot, "lossy" if accept_lossy else "exact")
    output.fields(
        {"prompt_tokens": len(tokens), "restored_tokens": restored} | ({"reason": reason} if reason else {}), json
    )
