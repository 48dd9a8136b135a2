"""A view of a store in which changes stay in memory, to find out what a command would remove."""

from collections.abc import Iterator

from kvdelta.store.backends.base import Backend


class DryRunBackend(Backend):
    """An overlay for one thread's writes. The storage below is only ever read."""

    def __init__(self, real: Backend) -> None:
        self._real = real
        self._records: dict[str, bytes | None] = {}  # None is one that was deleted.
        self._blobs: dict[str, bytes | None] = {}

    def read(self, name: str) -> bytes | None:
        return self._records[name] if name in self._records else self._real.read(name)

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        if self.read(name) != old:
            return False
        self._records[name] = new
        return True

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        merged = dict(self._real.scan(prefix)) | self._records
        return ((name, record) for name, record in merged.items() if record and name.startswith(prefix))

    def fetch(self, name: str) -> bytes | None:
        return self._blobs[name] if name in self._blobs else self._real.fetch(name)

    def holds(self, name: str) -> bool:
        return self._blobs[name] is not None if name in self._blobs else self._real.holds(name)

    def upload(self, name: str, blob: bytes) -> None:
        self._blobs[name] = blob

    def delete(self, name: str) -> None:
        self._blobs[name] = None

    def blobs(self, prefix: str) -> Iterator[str]:
        yield from (name for name in self._real.blobs(prefix) if name not in self._blobs)
        yield from [name for name, blob in self._blobs.items() if blob is not None and name.startswith(prefix)]
