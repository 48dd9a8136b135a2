"""Filling a store ahead of time with the caches of texts that prompts will start with."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvdelta.engines.transformers import tokenising
from kvdelta.engines.transformers.generation import generate
from kvdelta.errors import StoreError, StoreWarning, UsageError
from kvdelta.io import files
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.store import Store

# The text that follows a document may change its last few tokens, so a checkpoint also goes before them.
_UNSETTLED_TOKENS = 4


@dataclass
class Warmed:
    files: int = 0
    tokens: int = 0
    new_tokens: int = 0
    new_bytes: int = 0
    skipped_files: int = 0


def files_in(paths: Sequence[Path]) -> list[Path]:
    """Return the named files, and the files in the named folders that are not hidden."""
    found = []
    for path in map(files.expanded, paths):
        with files.reporting("read", path):
            path.stat()  # This raises for a path that does not exist.
            if not path.is_dir():
                found.append(path)
            for file in sorted(path.rglob("*")):
                if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
                    found.append(file)
    if not found:
        raise UsageError("Those folders hold no files. Name text files, or folders that have some.")
    return list(dict.fromkeys(found))


def _tokens(model: Model, path: Path, role: str | None) -> list[int]:
    """Return a file's tokens, bare or as a chat's first message. Raise `UsageError` if it is empty or too long."""
    tokenizer, limit = model.tokenizer, prefill.context_limit(model.loaded)

    def check_length(ids: list[int]) -> None:
        if limit and len(ids) >= limit:
            raise UsageError(f"{path} does not fit the model's context of {limit:,} tokens.")

    if limit:  # A huge file is refused after reading only its start.
        check_length(tokenising.first_tokens_of_file(tokenizer, path, limit))
    if not (text := files.read_text(path)).strip():
        raise UsageError(f"{path} is empty.")
    if role:
        text = tokenizer.apply_chat_template([{"role": role, "content": text}], tokenize=False)
    ids = list(tokenizer(text, add_special_tokens=not role)["input_ids"])
    check_length(ids)
    return ids


def warm(model: Model, store: Store, paths: Sequence[Path], role: str | None, pin: bool, track: Progress) -> Warmed:
    """Prefill and save each file, running only what the store lacks.

    A file that is not text, or is too long, is passed over with a warning.
    """
    if role and not model.tokenizer.chat_template:
        raise UsageError(f"{model.name} has no chat template. Leave out --role.")
    warmed = Warmed()
    for path in track(paths, "Prefilling"):
        try:
            ids = _tokens(model, path, role)
        except UsageError as error:
            warnings.warn(f"A file is passed over. {error}", StoreWarning, stacklevel=1)
            warmed.skipped_files += 1
            continue
        checkpoints = [len(ids) - _UNSETTLED_TOKENS] if len(ids) > _UNSETTLED_TOKENS else []
        # A named conversation keeps its end, so removing a chat that went on from the document leaves the document.
        document = store.in_conversation(f"document {model.name} {hashlib.sha256(repr(ids).encode()).hexdigest()}")
        with prefill.quick_products(model.loaded):
            saved = generate(
                model.loaded, document, ids, max_new_tokens=1, do_sample=False, checkpoints=checkpoints
            ).saved
        if not saved or saved.tokens < len(ids):
            raise StoreError(f"The store did not keep all of {path}. Check its cap, and any warning above.")
        if pin and saved.id:
            store.pin(saved.id)
        warmed.files, warmed.tokens = warmed.files + 1, warmed.tokens + len(ids)
        warmed.new_tokens, warmed.new_bytes = warmed.new_tokens + saved.new_tokens, warmed.new_bytes + saved.new_bytes
    if not warmed.files:
        raise UsageError("None of the files could be used. The warnings above say why.")
    return warmed
