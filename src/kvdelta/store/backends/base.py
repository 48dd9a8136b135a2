"""What a store needs of the place that holds it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from kvdelta.errors import StoreError


class DamagedIndex(StoreError):
    """The records cannot be used until `Backend.repair` has run."""


class Backend(ABC):
    """Small records that change by compare-and-swap, and large blobs that never change.

    Names are made of ASCII letters, digits, hyphens and slashes. A write is atomic. Failures raise `StoreError`.
    """

    @property
    def largest_blob(self) -> float:
        return math.inf

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        """Replace a record if it is still `old`. None is no record, so this creates and deletes too."""

    @abstractmethod
    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        """The records whose names start with `prefix`, each once. Those that change meanwhile may be missed."""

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

    def scrub(self) -> None:  # noqa: B027
        """Erase what deletions and interrupted writes have left behind."""

    def close(self) -> None:  # noqa: B027
        pass

    def exists(self) -> bool:
        """Whether anything has been written here."""
        return self.read("settings") is not None

    def check(self) -> str | None:
        """What is wrong with the place itself, as opposed to a record or a blob in it."""
        return None

    def repair(self) -> None:  # noqa: B027
        """Mend what `check` finds, keeping all that can be kept."""

    def impatient(self) -> AbstractContextManager[None]:
        """Within it, this thread's writes fail rather than wait for another writer."""
        return nullcontext()

    def update(self, name: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Apply `change` to a record, again if another writer got in between. Returns what the record then is."""
        for _ in range(1000):
            old = self.read(name)
            new = change(old)
            if new == old or self.swap(name, old, new):
                return new
        raise StoreError(
            f"The store's record {name} never stops changing. Check that its server honours conditional writes."
        )
