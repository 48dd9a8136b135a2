"""The text that is measured."""

from importlib import import_module

import torch
from torch import Tensor

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.models.model import Model
from kvdelta.models.prefill import context_limit

_DOCUMENTED = ("pdb", "doctest", "cmd", "timeit", "wave", "configparser", "codeop", "pickle")  # None is calibrated on.


def read_tokens(model: Model, path: files.StrPath | None) -> Tensor:
    """The tokens of a file, or of some prose from Python's own library."""
    text = (
        "\n\n".join(import_module(name).__doc__ or "" for name in _DOCUMENTED)
        if path is None
        else files.read_text(path)
    )
    return torch.tensor(model.tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)


def enough_tokens(model: Model, path: files.StrPath | None, length: int) -> Tensor:
    ids = read_tokens(model, path)
    if len(ids) < length:
        raise UsageError(
            f"{path or 'The built-in text'} has {len(ids):,} tokens, not {length:,}. Give a longer one with --text."
        )
    return ids


def check_context(model: Model, length: int) -> None:
    if length > (limit := context_limit(model.loaded) or length):
        raise UsageError(f"{length:,} tokens do not fit the model's context of {limit:,}. Ask for fewer with --tokens.")


def windows(model: Model, path: files.StrPath | None, length: int, count: int) -> list[Tensor]:
    """Up to `count` windows that do not overlap, spread evenly over the text."""
    check_context(model, length)
    ids = enough_tokens(model, path, length)
    count = min(count, len(ids) // length)
    return [ids[start : start + length] for start in range(0, len(ids) // count * count, len(ids) // count)]
