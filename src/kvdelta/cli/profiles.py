"""The commands `calibrate` and `profile`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import UsageError
from kvdelta.io import files, units

if TYPE_CHECKING:
    from kvdelta.models.configs import ModelConfig

app = typer.Typer(
    help="List, export and import profiles. A frame cannot be decoded without its profile.", no_args_is_help=True
)


_STORE_TOKENS = 32768  # How many a fit reads from a store, unless --tokens says otherwise.


def calibrate(
    caches: Annotated[
        list[Path] | None, typer.Argument(help="Raw caches or llama.cpp slot files to fit on, in place of a model.")
    ] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="A Hugging Face id or a folder, to run.")] = None,
    predictor: Annotated[
        str, typer.Option("--predictor", "-p", help="A predictor. For --bits: sequential, lossy or layerwise-lossy.")
    ] = "linear",
    text: Annotated[list[Path] | None, typer.Option(help="A text file like what will be cached. Repeatable.")] = None,
    store: Annotated[str | None, typer.Option("--store", "-s", help="Fit on the caches in this folder or URL.")] = None,
    namespace: Annotated[str | None, typer.Option(help="With --store: whose caches.")] = None,
    config: Annotated[
        str | None, typer.Option(help="For caches: the model's GGUF, or its config's id or path. No weights are read.")
    ] = None,
    keep_tokens: Annotated[
        bool, typer.Option("--keep-tokens", help="For caches: list their common tokens, for smaller frames.")
    ] = False,
    weighting: Annotated[
        str | None, typer.Option(help="For a lossy fit: fisher, or variance, which needs no model.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(help="How many tokens to fit on, at most.")] = None,
    name: Annotated[
        str | None, typer.Option(help="The name that --profile will know it by: default, or for caches, learned.")
    ] = None,
    memory: Annotated[
        int | None, typer.Option(help="For linear: values carried between layers. More is smaller and slower.")
    ] = None,
    small_model: options.SmallModel = None,
    json: options.Json = False,
) -> None:
    """Fit a predictor to a model, or to caches that it has made, and save the profile."""
    if sum(map(bool, (caches, model, store))) != 1:
        raise UsageError("Give one thing to fit on: a model (--model), cache files, or a store (--store).")
    unsuited: dict[str, object] = {"--namespace": namespace and not store}
    if model:
        unsuited |= {"--config": config, "--keep-tokens": keep_tokens}
    else:
        unsuited |= {"--text": text, "--small-model": small_model}
    if given := [option for option, value in unsuited.items() if value]:
        source = "a model" if model else "a store" if store else "cache files"
        raise UsageError(f"{given[0]} does not suit a fit on {source}. Leave it out.")
    texts = [files.read_text(path) for path in text] if text else None
    from kvdelta.fitting.calibration import fit_from_caches, read_config
    from kvdelta.profiles import profile

    start = time.perf_counter()
    shared: dict[str, Any] = {"tokens": tokens, "memory": memory, "weighting": weighting, "progress": True}
    if name is not None:
        shared["name"] = name
    if model:
        made = profile.by_digest(kvdelta.calibrate(model, predictor, texts=texts, small_model=small_model, **shared))
    else:
        settings = read_config(config)
        found = (
            _caches_in_store(store, namespace, tokens or _STORE_TOKENS)
            if store
            else _caches_in_files(caches or [], settings)
        )
        made = fit_from_caches(found, settings, predictor, keep_tokens=keep_tokens, **shared)
    figures = {"tokens": made.info.tokens, "bytes": made.path.stat().st_size, "seconds": time.perf_counter() - start}
    output.fields({"profile": made.digest, "name": made.info.name, "file": str(made.path), **figures}, json)


def _caches_in_files(paths: list[Path], config: "ModelConfig") -> Iterator["kvdelta.KVCache"]:
    from kvdelta.engines.llamacpp import fitting

    slots = [path for path in paths if fitting.is_slot_file(path)]
    interleaved = bool(slots) and fitting.is_interleaved(max(slots, key=lambda path: path.stat().st_size), config)
    for path in paths:
        yield fitting.read_cache(path, config, interleaved) if path in slots else kvdelta.KVCache.load(path)


def _caches_in_store(location: str, namespace: str | None, tokens: int) -> Iterator["kvdelta.KVCache"]:
    from kvdelta.store import admin_of

    with kvdelta.Store(location, namespace=namespace or "") as store:
        yield from admin_of(store).caches(tokens)


@app.command("list")
def list_profiles(json: options.Json = False) -> None:
    """List the profiles on this machine, newest first."""
    from kvdelta.profiles import profile

    found = profile.installed()
    rows = [
        (p.digest, p.info.name, p.info.predictor, p.info.model.name, p.info.tokens, p.path.stat().st_size)
        for p in found
    ]
    headings = ["digest", "name", "predictor", "model", "tokens", "bytes"]
    if json:
        output.as_json([dict(zip(headings, row, strict=True)) for row in rows])
    elif found:
        cells = [(digest[:12], *names, f"{tokens:,}", units.format_size(size)) for digest, *names, tokens, size in rows]
        output.table(headings, cells, 4)
    else:
        output.say("There are no profiles yet. `kvdelta calibrate` makes one.")


@app.command("prune")
def prune_profiles(
    store: Annotated[
        list[str] | None,
        typer.Option("--store", "-s", help="A store whose profiles stay. Repeatable. The default store's always do."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them, and remove nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    json: options.Json = False,
) -> None:
    """Remove this machine's profiles that newer ones have replaced, and the derived weights that none needs."""
    from kvdelta.profiles import pruning
    from kvdelta.store import admin_of

    needed: set[str | None] = set()
    for location in [*options.store_locations(None), *(store or ())]:
        with kvdelta.Store(location) as opened:
            needed |= admin_of(opened).needed_profiles()
    unused = pruning.unused(needed)
    if not json:
        for each in unused:
            output.say(f"{units.format_size(each.size):>9}  {each.what}")
    if any(each.is_profile for each in unused) and not (dry_run or yes):
        warning = "A .kvd file that one of these profiles wrote can never be decoded again."
        if not sys.stdin.isatty():
            raise UsageError(f"{warning} Give --yes to remove them.")
        typer.confirm(f"{warning} Remove them?", abort=True, err=True)
    if not dry_run:
        for each in unused:
            with files.reporting("remove", each.path):
                each.path.unlink(missing_ok=True)
    size = sum(each.size for each in unused)
    output.fields({"files": len(unused), "would_free_bytes" if dry_run else "freed_bytes": size}, json)


@app.command("export")
def export_profile(
    which: Annotated[str, typer.Argument(help="A profile's digest, or a frame that needs the profile.")],
    out: options.Output = None,
    force: options.Force = False,
) -> None:
    """Copy a profile to a file."""
    from kvdelta.format.frame import Frame
    from kvdelta.profiles import profile

    digest = which if profile.is_digest(which) else Frame(files.read_bytes(which)).header.prediction.profile
    if digest is None:
        raise UsageError(f"{which} needs no profile, so there is nothing to export.")
    found = profile.by_digest(digest)
    target = out or Path(f"{found.digest[:12]}.safetensors")
    profile.export(found, target, force)
    output.say(f"Wrote {target}")


@app.command("import")
def import_profile(file: Annotated[Path, typer.Argument(help="A file from `profile export`.")]) -> None:
    """Add a profile to this machine."""
    from kvdelta.profiles import profile

    added = profile.install(file)
    output.say(
        f"Imported {added.digest[:12]}: {added.info.predictor} for {added.info.model.name}, named {added.info.name}"
    )
