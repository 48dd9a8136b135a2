"""The interface between a store and the place that holds its data: a folder, memory, Redis or S3."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from kvdelta.errors import StoreError
from kvdelta.io.forking import Lock

T = TypeVar("T")

_COUNTING = Lock()


class DamagedIndex(StoreError):
    """The records cannot be used until `Backend.repair` has run."""


class Backend(ABC):
    """Storage for small records, which change by compare-and-swap, and for large blobs, which never change.

    Names are made of ASCII letters, digits, hyphens and slashes. A write is atomic. Failures raise `StoreError`.
    """

    is_remote = False  # Whether each request takes a round trip over a network.
    record_overhead = 0  # About how many bytes the storage writes for each change to a record, beyond the record.
    _written = 0

    @property
    def largest_blob(self) -> float:
        return math.inf

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        """Replace a record if it is still `old`, and say whether it was. None means absent, to create or delete."""

    @abstractmethod
    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        """Yield the records whose names start with `prefix`, each once.

        A record that changes meanwhile may be missed.
        """

    @abstractmethod
    def fetch(self, name: str) -> bytes | None: ...

    @abstractmethod
    def holds(self, name: str) -> bool: ...

    @abstractmethod
    def upload(self, name: str, blob: bytes) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def blobs(self, prefix: str) -> Iterator[str]: ...

    def together(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Make calls that do not depend on each other, and return their results. Remote storage makes them at once."""
        return [call() for call in calls]

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        return self.together([functools.partial(self.read, name) for name in names])

    def link(self, name: str, file: Path) -> bool:
        """Make a blob of a file that never changes, with no second copy on this machine. Returns False if it cannot."""
        return False

    def note_written(self, size: int) -> None:
        with _COUNTING:
            self._written += size

    def take_written(self) -> int:
        """Return the bytes that have been noted as written since the last call."""
        with _COUNTING:
            size, self._written = self._written, 0
        return size

    def disk_bytes(self) -> int | None:
        """Return how much of this machine's disk the storage takes, or None if it is elsewhere."""
        return None

    def compact(self) -> None:  # noqa: B027
        """Give back the room of deleted records, if there is much of it."""

    def scrub(self) -> None:  # noqa: B027
        """Erase what deletions and interrupted writes have left behind."""

    def close(self) -> None:  # noqa: B027
        pass

    def exists(self) -> bool:
        """Whether anything has been written here."""
        return self.read("settings") is not None

    def check(self) -> str | None:
        """Describe any damage to the storage itself, as opposed to one record or blob, or return None if it is
        sound.
        """
        return None

    def repair(self) -> None:  # noqa: B027
        """Mend what `check` finds, keeping all that can be kept."""

    def impatient(self) -> AbstractContextManager[None]:
        """Return a context in which this thread's writes fail instead of waiting for another writer."""
        return nullcontext()

    def presume_absent(self, name: str) -> None:  # noqa: B027
        """Say that a record is probably new, so that the next `update` of it need not read it first."""

    def update(self, name: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Apply `change` to a record, retrying if another writer got in between. Returns the record's new value."""
        for _ in range(1000):
            old = self.read(name)
            new = change(old)
            if new == old or self._swap_counted(name, old, new):
                return new
        raise StoreError(
            f"The store's record {name} never stops changing. Check that its server honours conditional writes."
        )

    def _swap_counted(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        if swapped := self.swap(name, old, new):
            self.note_written(len(new or b"") + self.record_overhead)
        return swapped
