"""Filling a store ahead of time with the caches of texts that prompts will start with, whatever the engine."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvdelta.errors import StoreError, StoreWarning, UsageError
from kvdelta.io import files
from kvdelta.io.progress import Progress
from kvdelta.store import Store
from kvdelta.store.write import Saved

# The text that follows a document may change its last few tokens, so a checkpoint goes before them.
UNSETTLED_TOKENS = 4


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


def name_of(model: str, ids: list[int]) -> str:
    """Name a document's conversation. That keeps its end, so removing a chat that went on from it leaves it."""
    return f"document {model} {hashlib.sha256(repr(ids).encode()).hexdigest()}"


def warm(
    store: Store,
    paths: Sequence[Path],
    tokens_of: Callable[[Path], list[int]],
    save: Callable[[list[int]], Sequence[Saved | None]],
    pin: bool,
    track: Progress,
) -> Warmed:
    """Prefill and save each file. One for which `tokens_of` raises `UsageError` is passed over with a warning.

    Args:
        save: Prefills tokens and saves them, in one namespace of the store or in several.
    """
    warmed = Warmed()
    for path in track(paths, "Prefilling"):
        try:
            ids = tokens_of(path)
        except UsageError as error:
            warnings.warn(f"A file is passed over. {error}", StoreWarning, stacklevel=1)
            warmed.skipped_files += 1
            continue
        for saved in save(ids):
            if not saved or saved.tokens < len(ids):
                raise StoreError(f"The store did not keep all of {path}. Check its cap, and any warning above.")
            if pin and saved.id:
                store.pin(saved.id)
            warmed.new_tokens += saved.new_tokens
            warmed.new_bytes += saved.new_bytes
        warmed.files, warmed.tokens = warmed.files + 1, warmed.tokens + len(ids)
    if not warmed.files:
        raise UsageError("None of the files could be used. The warnings above say why.")
    if store.codec.rung.method.learns and store.codec.bits:  # Closing would give up the fit that quantises.
        store.learn()
    return warmed
