"""Commands on profiles."""

import time
from pathlib import Path
from typing import Annotated

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import UsageError
from kvdelta.io import files, units

app = typer.Typer(
    help="List, export and import profiles. A frame cannot be decoded without its profile.", no_args_is_help=True
)


def calibrate(
    model: options.Model,
    predictor: Annotated[
        str, typer.Option("--predictor", "-p", help="A predictor, or lossy for linear with --bits.")
    ] = "linear",
    text: Annotated[list[Path] | None, typer.Option(help="A text file like what will be cached. Repeatable.")] = None,
    tokens: Annotated[int | None, typer.Option(help="How many tokens to fit on, at most.")] = None,
    name: Annotated[str, typer.Option(help="The name that --profile will know it by.")] = "default",
    memory: Annotated[
        int | None, typer.Option(help="For linear: values carried between layers. More is smaller and slower.")
    ] = None,
    small_model: options.SmallModel = None,
    json: options.Json = False,
) -> None:
    """Fit a predictor to a model, and save the profile."""
    texts = [files.read_text(path) for path in text] if text else None
    from kvdelta.profiles import profile

    start = time.perf_counter()
    digest = kvdelta.calibrate(
        model, predictor, texts=texts, tokens=tokens, name=name, memory=memory, small_model=small_model
    )
    made = profile.by_digest(digest)
    figures = {"tokens": made.info.tokens, "bytes": made.path.stat().st_size, "seconds": time.perf_counter() - start}
    output.fields({"profile": digest, "file": str(made.path), **figures}, json)


@app.command("list")
def list_profiles(json: options.Json = False) -> None:
    """List the profiles on this machine, newest first."""
    from kvdelta.profiles import profile

    found = profile.installed()
    labels = [
        (p.digest, p.info.name, p.info.predictor, p.info.model.name, p.info.tokens, p.path.stat().st_size)
        for p in found
    ]
    headings = ["digest", "name", "predictor", "model", "tokens", "bytes"]
    if json:
        output.as_json([dict(zip(headings, row, strict=True)) for row in labels])
    elif found:
        output.table(
            headings, [(row[0][:12], *row[1:4], f"{row[4]:,}", units.format_size(row[5])) for row in labels], 4
        )
    else:
        output.say("There are no profiles yet. `kvdelta calibrate` makes one.")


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
