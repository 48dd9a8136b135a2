"""Options that several commands take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kvdelta.io import files

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MODEL_HELP = "A Hugging Face id or a folder."

Model = Annotated[str, typer.Option("--model", "-m", help=_MODEL_HELP)]
RecordedModel = Annotated[
    str | None, typer.Option("--model", "-m", help=f"{_MODEL_HELP} By default, the one that the file names.")
]
Checkpoint = Annotated[
    str | None, typer.Option("--model", "-m", help=f"{_MODEL_HELP} It takes the place of a server's command.")
]
ServerWords = Annotated[
    list[str] | None,
    typer.Argument(help="After --: the llama-server command that you would run.", show_default=False),
]
SmallModel = Annotated[str | None, typer.Option(help="For small-model: a smaller model with the same tokenizer.")]
Profile = Annotated[str | None, typer.Option(help="A profile's name, digest or file.")]
Dtype = Annotated[str | None, typer.Option(help="bf16, fp16, fp32, fp8_e4m3 or fp8_e5m2. By default, the model's own.")]
Rungs = Annotated[
    list[str] | None,
    typer.Option("--predictor", "-p", help="A rung, such as linear, draft:128 or linear@1.5. Repeatable."),
]
Text = Annotated[Path | None, typer.Option(help="A text file, in place of the built-in text.")]
Texts = Annotated[list[Path] | None, typer.Option("--text", help="A text file that calibration never saw. Repeatable.")]
Lengths = Annotated[list[int] | None, typer.Option("--tokens", min=1, help="Tokens in a passage. Repeatable.")]
Windows = Annotated[int, typer.Option(min=1, help="How many passages to take from each text.")]
Chart = Annotated[Path | None, typer.Option(help="Draw a chart to this .png, .svg or .pdf.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="The file to write.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace the output if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Predictor = Annotated[
    str,
    typer.Option(
        "--predictor", "-p", help="auto, linear, layerwise, sequential, fast, static, draft, sibling or replay."
    ),
]
Bits = Annotated[float | None, typer.Option(help="Lose precision, down to this many bits per value: 0.25 to 4.")]
Device = Annotated[str, typer.Option(help="cpu, or a GPU such as cuda.")]
Threads = Annotated[int | None, typer.Option(min=1, max=1024, help="CPU threads. By default, one for each core.")]
Stores = Annotated[
    list[str] | None,
    typer.Option(
        "--store",
        "-s",
        help="A folder or URL; by default, one in the user's cache folder. Repeat it for tiers, fastest first.",
    ),
]


def rung(
    predictor: str, bits: float | None, window: int | None = None, quantiser: str | None = None, resident: bool = False
) -> str:
    """Return the rung that `predictor` names, with the bits, window and quantiser that are given put into it.

    Unless it is for a `resident` cache, one that cannot write frames is refused now, and not after its calibration.
    """
    from kvdelta.predictors.rung import Rung

    given: dict[str, Any] = {"bits": bits, "window": window, "quantiser": quantiser}
    parsed = Rung.parse(predictor, **{name: x for name, x in given.items() if x is not None})
    if not resident:
        parsed.check_writes_frames()
    return str(parsed)


@contextlib.contextmanager
def on_threads(count: int | None) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def store_locations(given: list[str] | None) -> list[str]:
    """Return the locations that `--store` named, or else the default store's."""
    return given or [str(files.cache_folder() / "store")]
