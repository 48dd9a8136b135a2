"""`memory://`: a store that lasts as long as the process. `memory://NAME` is shared by all who open that name."""

from collections.abc import Iterator
from typing import ClassVar

from kvdelta.io.forking import Lock
from kvdelta.store.backends.base import Backend


class MemoryBackend(Backend):
    _named: ClassVar[dict[str, "MemoryBackend"]] = {}

    def __init__(self) -> None:
        self._records: dict[str, bytes] = {}
        self._blobs: dict[str, bytes] = {}
        self._lock = Lock()

    @classmethod
    def named(cls, name: str) -> "MemoryBackend":
        return cls._named.setdefault(name, cls()) if name else cls()

    def read(self, name: str) -> bytes | None:
        return self._records.get(name)

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        with self._lock:
            if self._records.get(name) != old:
                return False
            if new is None:
                self._records.pop(name, None)
            else:
                self._records[name] = new
            return True

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        return (item for item in self._records.copy().items() if item[0].startswith(prefix))

    def fetch(self, name: str) -> bytes | None:
        return self._blobs.get(name)

    def holds(self, name: str) -> bool:
        return name in self._blobs

    def upload(self, name: str, blob: bytes) -> None:
        self._blobs[name] = blob

    def delete(self, name: str) -> None:
        self._blobs.pop(name, None)

    def blobs(self, prefix: str) -> Iterator[str]:
        return (name for name in self._blobs.copy() if name.startswith(prefix))
