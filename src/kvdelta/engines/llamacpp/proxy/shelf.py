"""The slot files that the proxy keeps as the server wrote them. They take the place of its cache in host memory.

Such a file has all that its slot had, such as every checkpoint and any images, and is restored without decoding.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvdelta.engines.llamacpp.proxy import folder
from kvdelta.engines.llamacpp.proxy.held import Held, Label
from kvdelta.engines.llamacpp.proxy.model import Model
from kvdelta.engines.llamacpp.proxy.prompts import Ids

_MOST_WAITING_BYTES = 8_000_000_000  # Of files that are not in the store yet, whatever the budget is.
_CHECKPOINTS_SHARE = 1 / 8  # Of the budget.


@dataclass(eq=False)
class File:
    """A slot file, with what is known of the cache in it.

    Args:
        is_checkpoint: Whether it was saved inside a prompt, for a server whose files have no checkpoints.
        waits: Whether it has yet to go into the store.
    """

    path: Path
    size: int
    model: Model
    held: Held
    is_checkpoint: bool
    waits: bool
    readers: int = 0


class Shelf:
    """Keeps the most recently used files.

    Args:
        budget: How many bytes of files are kept once the store has them, and how many may be in memory.
    """

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._files: list[File] = []  # The one that was used longest ago comes first.
        self._deletions: set[asyncio.Task[None]] = set()

    @property
    def waiting(self) -> list[File]:
        return [file for file in self._files if file.waits]

    def has(self, path: Path) -> bool:
        return any(file.path == path for file in self._files)

    def has_memory_for(self, size: float) -> bool:
        """Drop old files if that makes room for one more within the budget."""
        needed = sum(file.size for file in self._files if (file.waits or file.readers) and file.path.is_symlink())
        if fits := needed + size <= self._budget:
            self._drop_oldest([file for file in self._files if not file.waits], self._budget - needed - size)
        return fits

    def add(self, new: File) -> None:
        for old in [file for file in self._files if not file.readers and _supersedes(new, file)]:
            self._drop(old)
        self._files.append(new)
        self._trim()

    def best(self, model: Model, label: Label, ids: Ids) -> tuple[int, File | None]:
        """Return the file that has the most of a prompt, and how many tokens of it the server would reuse."""
        usable = (
            (file.held.usable(ids), file)
            for file in reversed(self._files)
            if file.model.has_rows_of(model) and model.may_use(label, file.held)
        )
        return max(usable, key=lambda pair: pair[0], default=(0, None))

    @contextlib.contextmanager
    def reading(self, file: File) -> Iterator[Path]:
        """Keep a file from being dropped meanwhile."""
        file.readers += 1
        try:
            yield file.path
        finally:
            file.readers -= 1
            self._trim()

    def touch(self, file: File) -> None:
        self._files.sort(key=lambda each: each is file)

    def clear(self) -> None:
        while self._files:
            folder.delete(self._files.pop().path)

    def _trim(self) -> None:
        for lost in [file for file in self._files if not file.readers and not file.path.exists()]:
            self._drop(lost)
        self._drop_oldest(self.waiting[:-1], max(self._budget, _MOST_WAITING_BYTES))
        stored = [file for file in self._files if not file.waits]
        self._drop_oldest([file for file in stored if file.is_checkpoint], _CHECKPOINTS_SHARE * self._budget)
        room = self._budget - sum(file.size for file in self.waiting)
        self._drop_oldest([file for file in self._files if not file.waits], room)

    def _drop_oldest(self, files: list[File], most_bytes: float) -> None:
        total = sum(file.size for file in files)
        for file in files:
            if total > most_bytes and not file.readers:
                total -= file.size
                self._drop(file)

    def _drop(self, file: File) -> None:
        self._files.remove(file)
        self._deletions.add(task := asyncio.create_task(folder.discard(file.path)))
        task.add_done_callback(self._deletions.discard)


def _supersedes(new: File, old: File) -> bool:
    """Whether `new` is a later turn of the same conversation, and has most of what `old` has."""
    same_kind = (new.model, new.held.label, new.held.storable) == (old.model, old.held.label, old.held.storable)
    goes_on = old.held.is_continued_by(new.held.tokens) and 2 * old.held.shared(new.held.tokens) >= old.held.size
    return same_kind and goes_on and not (old.is_checkpoint or new.is_checkpoint)
