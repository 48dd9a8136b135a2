"""The text that is measured."""

from importlib import import_module

import torch
from torch import Tensor

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.models.model import Model
from kvdelta.models.prefill import context_limit

_DOCUMENTED = ("pdb", "doctest", "cmd", "timeit", "wave", "configparser", "codeop", "pickle")  # None is calibrated on.
_UNSETTLED = 256  # Cutting a text may change its last few tokens, so this many more are read than are wanted.
_MOST_BYTES_PER_TOKEN = 1024


def read_tokens(model: Model, path: files.StrPath | None, count: int | None = None) -> Tensor:
    """The tokens of a file, or of some prose from Python's own library.

    With a `count`, they are only the first so many, and no more of the file is read or tokenised than that takes.
    """
    if path is None:
        text = "\n\n".join(import_module(name).__doc__ or "" for name in _DOCUMENTED)
    else:
        text = files.read_text(path, first_bytes=count and (count + _UNSETTLED) * _MOST_BYTES_PER_TOKEN)
    length = len(text) if count is None else 4 * (count + _UNSETTLED)
    while True:
        ids = model.tokenizer(text[:length], verbose=False)["input_ids"]
        if count is None or length >= len(text) or len(ids) >= count + _UNSETTLED:
            return torch.tensor(ids[:count], dtype=torch.int64)
        length *= 2


def prompt_tokens(model: Model, path: files.StrPath, count: int | None) -> Tensor:
    """The first `count` tokens of a file, or all of them. Raises `UsageError` if they do not fit the context."""
    limit = context_limit(model.loaded)
    ids = read_tokens(model, path, count if limit is None else min(count or limit + 1, limit + 1))
    if limit and len(ids) > limit:
        raise UsageError(
            f"The tokens of {path} do not fit the model's context of {limit:,}. Ask for fewer with --tokens."
        )
    return ids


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
