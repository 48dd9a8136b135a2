"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from kvdelta import files

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MODEL_HELP = "A Hugging Face id or a folder."

Model = Annotated[str, typer.Option("--model", "-m", help=_MODEL_HELP)]
RecordedModel = Annotated[
    str | None, typer.Option("--model", "-m", help=f"{_MODEL_HELP} By default, the one that the file names.")
]
SmallModel = Annotated[str | None, typer.Option(help="For small-model: a smaller model with the same tokenizer.")]
Profile = Annotated[str | None, typer.Option(help="A profile's name, digest or file.")]
Dtype = Annotated[
    str | None, typer.Option(help="bf16, fp16, fp32, fp8_e4m3 or fp8_e5m2. By default, the checkpoint's.")
]
Rungs = Annotated[
    list[str] | None, typer.Option("--predictor", "-p", help="A predictor, or draft:N for a window of N. Repeatable.")
]
Text = Annotated[Path | None, typer.Option(help="A text file, in place of the built-in text.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="The file to write.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace the output if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Predictor = Annotated[str, typer.Option("--predictor", "-p", help="linear, draft, small-model or static.")]
Stores = Annotated[
    list[str] | None,
    typer.Option(
        "--store",
        "-s",
        help="A folder or URL; by default, one in the user's cache folder. Repeat it for tiers, fastest first.",
    ),
]


def store_locations(given: list[str] | None) -> list[str]:
    return given or [str(files.cache_folder() / "store")]
