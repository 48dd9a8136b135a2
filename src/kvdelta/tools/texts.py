"""Reading the tokens that a command prefills or measures."""

from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from kvdelta.engines.transformers import tokenising
from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.models.model import Model
from kvdelta.models.prefill import context_limit

# The built-in text is the docstrings of these modules. No built-in calibration uses them.
_BUILT_IN_MODULES = ("pdb", "doctest", "cmd", "timeit", "wave", "configparser", "codeop", "pickle")


def read_tokens(model: Model, path: files.StrPath | None, count: int | None = None) -> Tensor:
    """Return the first `count` tokens, or all, of a file. Without a path, read the built-in text."""
    if path is None:
        text = "\n\n".join(import_module(name).__doc__ or "" for name in _BUILT_IN_MODULES)
        ids = tokenising.first_tokens(model.tokenizer, text, count)
    else:
        ids = tokenising.first_tokens_of_file(model.tokenizer, path, count)
    return torch.tensor(ids, dtype=torch.int64)


def name_of(path: Path | None) -> str:
    return path.name if path else "built-in"


def prompt_tokens(model: Model, path: files.StrPath, count: int | None) -> Tensor:
    """Return the first `count` tokens, or all, of a file. Raise `UsageError` if they do not fit the context."""
    limit = context_limit(model.loaded)
    ids = read_tokens(model, path, count if limit is None else min(count or limit + 1, limit + 1))
    if limit and len(ids) > limit:
        raise UsageError(
            f"The tokens of {path} do not fit the model's context of {limit:,}. Ask for fewer with --tokens."
        )
    return ids


def enough_tokens(model: Model, path: files.StrPath | None, length: int) -> Tensor:
    """Return all the tokens of a text. Raise `UsageError` if there are fewer than `length`."""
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
    """Return up to `count` passages of `length` tokens, spread evenly over a text without overlapping."""
    check_context(model, length)
    ids = enough_tokens(model, path, length)
    count = min(count, len(ids) // length)
    stride = len(ids) // count
    return [ids[index * stride :][:length] for index in range(count)]
