"""Tokenising the start of a text or a file, without reading or tokenising the rest."""

from typing import Any

from kvdelta.io import files

_MARGIN_TOKENS = 256  # Cutting a text may change its last few tokens, so this many more are read than are wanted.
_MOST_BYTES_PER_TOKEN = 1024
_USUAL_CHARACTERS_PER_TOKEN = 4


def first_tokens(tokenizer: Any, text: str, count: int | None) -> list[int]:
    """Return the first `count` tokens of a text, or all of them if `count` is None."""
    length = len(text) if count is None else _USUAL_CHARACTERS_PER_TOKEN * (count + _MARGIN_TOKENS)
    while True:
        ids = tokenizer(text[:length], verbose=False)["input_ids"]
        if count is None or length >= len(text) or len(ids) >= count + _MARGIN_TOKENS:
            return list(ids[:count])
        length *= 2


def first_tokens_of_file(tokenizer: Any, path: files.StrPath, count: int | None) -> list[int]:
    """Return the first `count` tokens of a text file, or all of them if `count` is None."""
    first_bytes = None if count is None else (count + _MARGIN_TOKENS) * _MOST_BYTES_PER_TOKEN
    return first_tokens(tokenizer, files.read_text(path, first_bytes=first_bytes), count)
