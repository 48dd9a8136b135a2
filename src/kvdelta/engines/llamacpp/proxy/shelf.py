"""The slot files that the proxy keeps as the server wrote them. They take the place of its cache in host memory.

Such a file has all that its slot had, such as every checkpoint and any images, and is restored without decoding.
A file may wait here until it is due for the store, and often a later turn's file has taken its place by then.
"""

import asyncio
import contextlib
import enum
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kvdelta.engines.llamacpp.proxy import folder
from kvdelta.engines.llamacpp.proxy.held import Held, Label
from kvdelta.engines.llamacpp.proxy.model import Model
from kvdelta.engines.llamacpp.proxy.prompts import Ids

_MOST_WAITING_BYTES = 8_000_000_000  # Of files that are not in the store yet, whatever the budget is.
_CHECKPOINTS_SHARE = 1 / 8  # Of the budget.

_log = logging.getLogger(__name__)


class Saved(enum.Enum):
    """Where in its conversation a slot was saved."""

    AT_END = "As a request left it."
    SHARED = "Where other conversations will part from it, as at the end of a system prompt."
    SURE = "At the last point that the next prompt is sure to share, on a server whose files have no checkpoints."
    SPARE = "Where such a server makes one more checkpoint. The store is not given this one."


@dataclass(eq=False)
class File:
    """A slot file, with what is known of the cache in it.

    Args:
        waits: Whether it has yet to go into the store.
        is_due: Whether it should go there now.
    """

    path: Path
    size: int
    model: Model
    held: Held
    saved: Saved
    waits: bool
    is_due: bool
    made: float = field(default_factory=time.perf_counter)
    readers: int = 0

    @property
    def is_checkpoint(self) -> bool:
        return self.saved is not Saved.AT_END


class Shelf:
    """Keeps the most recently used files.

    Args:
        budget: How many bytes of files are kept once the store has them, and how many may be in memory.
    """

    def __init__(self, budget: float) -> None:
        self._budget, self._most_waiting = budget, max(budget, _MOST_WAITING_BYTES)
        self._files: list[File] = []  # The one that was used longest ago comes first.
        self._deletions: set[asyncio.Task[None]] = set()

    @property
    def waiting(self) -> list[File]:
        """The files that the store has yet to be given, the oldest first."""
        return sorted((file for file in self._files if file.waits), key=lambda file: file.made)

    @property
    def due(self) -> list[File]:
        return [file for file in self.waiting if file.is_due]

    def bytes_in(self, *, memory: bool) -> int:
        return sum(file.size for file in self._files if file.path.is_symlink() == memory)

    def has(self, path: Path) -> bool:
        return any(file.path == path for file in self._files)

    @property
    def spare_memory(self) -> float:
        """How much of the budget is free, or is taken by files that could be dropped."""
        needed = (file for file in self._files if (file.waits or file.readers) and file.path.is_symlink())
        return self._budget - sum(file.size for file in needed)

    def keep_all_waiting(self) -> None:
        """Lift the limit on the files that wait. At the exit every slot is saved at once, and none may be lost."""
        self._most_waiting = math.inf

    def make_room(self, size: float) -> None:
        self._drop_oldest([file for file in self._files if not file.waits], self.spare_memory - size)

    def add(self, new: File) -> None:
        for old in _outdated(new, self.waiting):
            old.waits, new.is_due = False, new.is_due or old.is_due
        for old in [file for file in self._files if not (file.readers or file.waits) and _supersedes(new, file)]:
            self._drop(old)
        self._files.append(new)
        if new.is_due:
            self.make_due(new)
        if sum(file.size for file in self.waiting) > self._budget / 2:  # The next file needs room too.
            self.make_due(*self.waiting)
        self._trim()

    def make_due(self, *files: File) -> None:
        """Have these files go into the store, after the checkpoints that were saved on the way to them."""
        for old in self.waiting:
            old.is_due |= any(old is file or (old.is_checkpoint and _extends(file, old)) for file in files)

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
        self._drop_oldest(self.waiting[:-1], self._most_waiting)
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
        if file.waits:
            _log.warning("A slot file of %s tokens was lost before the store could take it.", f"{file.held.size:,}")
        self._files.remove(file)
        self._deletions.add(task := asyncio.create_task(folder.discard(file.path)))
        task.add_done_callback(self._deletions.discard)


def _same_kind(new: File, old: File) -> bool:
    return (new.model, new.held.label, new.held.storable) == (old.model, old.held.label, old.held.storable)


def _extends(new: File, old: File) -> bool:
    return _same_kind(new, old) and old.held.shared(new.held.tokens) == old.held.size


def _supersedes(new: File, old: File) -> bool:
    """Whether `new` is a later turn of the same conversation, and has most of what `old` has."""
    goes_on = old.held.is_continued_by(new.held.tokens) and 2 * old.held.shared(new.held.tokens) >= old.held.size
    return _same_kind(new, old) and goes_on and not (old.is_checkpoint or new.is_checkpoint)


def _outdated(new: File, waiting: list[File]) -> list[File]:
    """Return the earlier turns that the store need not be given, since it would replace them by `new`."""
    if not new.waits or new.saved is Saved.SHARED or new.held.trusted is not None:
        return []

    def is_earlier_turn(old: File) -> bool:
        if new.held.history and old.held.history:
            return _same_kind(new, old) and new.held.history.follows(old.held.history)
        return _extends(new, old) or _supersedes(new, old)

    earlier = [old for old in waiting if old.saved is not Saved.SHARED and is_earlier_turn(old)]
    # An old build's file resumes only at its end, so the other checkpoints for the store are in earlier files.
    on_path = [old for old in earlier if old.is_checkpoint and _extends(new, old)]
    needed = [old for old in on_path if old.held.size <= new.held.fallback][-1:]
    return [old for old in earlier if old not in needed and (new.is_checkpoint or old not in on_path[-1:])]
