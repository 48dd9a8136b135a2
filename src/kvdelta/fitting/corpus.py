"""Calibration text, cut into windows of tokens. The default needs no download."""

import inspect
import itertools
import json
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module, resources
from typing import Any

import torch
from torch import Tensor

from kvdelta.errors import ModelError, UsageError
from kvdelta.fitting.excerpts import FEWEST_TOKENS, check_token_count
from kvdelta.fitting.recipes import WINDOW
from kvdelta.models.model import Model
from kvdelta.models.prefill import context_limit

_MODULES = ("statistics", "heapq", "textwrap", "fractions", "calendar", "difflib", "json.decoder", "argparse", "random")


def _bundled(name: str) -> str:
    return (resources.files(__package__) / "text" / name).read_text(encoding="utf-8")


def _chat(tokenizer: Any) -> list[str]:
    conversations = []
    for turns in json.loads(_bundled("chat.json")):
        messages = [
            {"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), turns)
        ]
        if tokenizer.chat_template:
            conversations.append(str(tokenizer.apply_chat_template(messages, tokenize=False)))
        else:
            conversations.append("".join(f"{m['role'].title()}: {m['content']}\n\n" for m in messages))
    return ["".join(conversations)]


def _library_code() -> list[str]:
    """Return the middles of some modules of Python's own library."""
    pieces = []
    for name in _MODULES:
        try:
            source = inspect.getsource(import_module(name))
        except OSError:  # This Python was installed without its sources.
            continue
        pieces.append(source[len(source) // 3 :][:6000])
    return pieces


def _manual() -> list[str]:
    from pydoc_data.topics import topics

    return [text[:3000] for text in topics.values() if len(text) > 3000]


def _cut(tokenizer: Any, texts: Sequence[str], size: int) -> list[Tensor]:
    """Cut texts into windows that each start as a prompt would, and interleave the texts' windows."""
    opening = tokenizer("")["input_ids"][:1]
    cuts = []
    for text in texts:
        ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.int64)
        cuts.append(
            [torch.cat([ids.new_tensor(opening), piece]) for piece in ids.split(size - len(opening)) if len(piece) > 1]
        )
    return [window for row in itertools.zip_longest(*cuts) for window in row if window is not None]


def _scrambled(pool: list[Tensor], vocabulary: int) -> Iterator[Tensor]:
    """Yield real text with some tokens replaced at random, which reaches words and contexts that the text lacks."""
    generator = torch.Generator().manual_seed(0)
    for window in itertools.cycle(pool):
        replaced = torch.rand(len(window), generator=generator) < 0.15
        replaced[0] = False
        yield window.where(~replaced, (torch.rand(len(window), generator=generator) ** 2 * vocabulary).long())


def _mixture(tokenizer: Any, size: int, vocabulary: int) -> Iterator[Tensor]:
    """Yield the built-in kinds of text, interleaved. Scrambled text takes the place of a kind that has run out."""
    prose = _cut(tokenizer, [_bundled("prose.txt")], size)
    chat, languages = _cut(tokenizer, _chat(tokenizer), size), _cut(tokenizer, [_bundled("languages.txt")], size)
    code = _cut(tokenizer, [_bundled("code.txt")], size)
    library, manual = _cut(tokenizer, _library_code(), size), _cut(tokenizer, _manual(), size)
    scrambled = _scrambled(prose + chat, vocabulary)
    for kind in itertools.cycle([prose, code, chat, prose, library, languages, prose, manual, prose]):
        yield kind.pop(0) if kind else next(scrambled)


def _random(size: int, vocabulary: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    while True:
        yield torch.randint(vocabulary, (size,), generator=generator)


def _spread_out(windows: list[Tensor], tokens: int) -> list[Tensor]:
    """Put an evenly spaced selection of windows first, so that a long text is not judged by its opening."""
    step = max(sum(map(len, windows)) // tokens, 1)
    return [window for offset in range(step) for window in windows[offset::step]]


def _thinned(texts: Sequence[str], tokens: int) -> Sequence[str]:
    """Return evenly spaced passages if the texts are far longer than needed, since tokenising takes much memory."""
    passage, wanted = 1 << 14, max(64 * tokens, 1 << 20)  # In characters.
    if (step := sum(map(len, texts)) // wanted) < 2:
        return texts
    starts = [(text, start) for text in texts for start in range(0, len(text), passage)]
    return [text[start : start + passage] for text, start in starts[::step]]


def windows(model: Model, texts: Sequence[str] | None, tokens: int, longest: int = WINDOW) -> list[Tensor]:
    """Return windows with about `tokens` tokens in all, cut from `texts` or else from the built-in text."""
    check_token_count(tokens)
    rope, vocabulary = model.info.rope, model.info.vocabulary
    size = min(longest, context_limit(model.loaded) or longest, rope.threshold - 1 if rope else longest)
    try:
        tokenizer = model.tokenizer
        if len(tokenizer) > vocabulary:
            raise ModelError(f"The tokenizer of {model.name} has more tokens than the model. Pass the model's own.")
    except ModelError:
        if texts is not None:
            raise
        warnings.warn(f"{model.name} has no usable tokenizer, so it is calibrated on random tokens.", stacklevel=2)
        source = _random(size, vocabulary)
    else:
        if texts is None:
            source = _mixture(tokenizer, size, vocabulary)
        else:
            passages = _thinned([texts] if isinstance(texts, str) else texts, tokens)
            source = iter(_spread_out(_cut(tokenizer, passages, size), tokens))
    chosen, total = [], 0
    while total < tokens - 1 and (window := next(source, None)) is not None:
        chosen.append(window[: tokens - total])
        total += len(chosen[-1])
    if total < FEWEST_TOKENS - 1:
        raise UsageError(
            f"The text has only {total} tokens. Give {FEWEST_TOKENS} at least, and {tokens} for the best result."
        )
    return chosen
