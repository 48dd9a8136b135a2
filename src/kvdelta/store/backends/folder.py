"""A folder on one host: records in SQLite, and blobs in files, spread over 4,096 folders."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvdelta import files
from kvdelta.errors import StoreError, UsageError
from kvdelta.store.backends.base import Backend

_INDEX = "index.sqlite"
_BUSY_SECONDS = 20
_PAGE = 4096
_ABANDONED_SECONDS = 600


class FolderBackend(Backend):
    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, threading.Lock()
        self._connections: dict[int, sqlite3.Connection] = {}  # By process: one must not be used across a fork.

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UsageError) as error:
            cause = error.__cause__ or error
            raise StoreError(
                f"The store in {self._root} failed: {cause}. Check its permissions and free space."
            ) from error

    def _connect(self) -> sqlite3.Connection:
        index = files.make_folder(self._root) / _INDEX
        if any(self._root.iterdir()) and not index.exists():
            raise StoreError(f"{self._root} holds other files, and is not a store. Name an empty or a new folder.")
        if not index.exists():  # Closing a file that is open elsewhere in this process would drop SQLite's locks.
            with contextlib.suppress(FileExistsError):
                index.touch(mode=0o600, exist_ok=False)  # Its journals take the same mode.
        connection = sqlite3.connect(index, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
                    "CREATE TABLE IF NOT EXISTS records (name TEXT PRIMARY KEY, value BLOB NOT NULL);"
                )
                return connection
            except sqlite3.OperationalError as error:  # Changing the journal mode does not wait for others' locks.
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _execute(self, statement: str, *values: str | bytes | None) -> tuple[list[Any], int]:
        with self._lock, self._reporting():
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = self._connect()
            cursor = self._connections[os.getpid()].execute(statement, values)
            return cursor.fetchall(), cursor.rowcount

    def read(self, name: str) -> bytes | None:
        rows, _ = self._execute("SELECT value FROM records WHERE name = ?", name)
        return rows[0][0] if rows else None

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        if old is None:
            return self._execute("INSERT OR IGNORE INTO records VALUES (?, ?)", name, new)[1] == 1
        if new is None:
            return self._execute("DELETE FROM records WHERE name = ? AND value = ?", name, old)[1] == 1
        return self._execute("UPDATE records SET value = ? WHERE name = ? AND value = ?", new, name, old)[1] == 1

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        query, after = (
            f"SELECT name, value FROM records WHERE name > ? AND name < ? ORDER BY name LIMIT {_PAGE}",
            prefix,
        )
        while rows := self._execute(query, after, prefix + "~")[0]:
            yield from rows
            after = rows[-1][0]

    def _path(self, name: str) -> Path:
        kind, _, rest = name.partition("/")
        return self._root / kind / rest[:3] / rest

    def fetch(self, name: str) -> bytes | None:
        with self._reporting(), contextlib.suppress(FileNotFoundError):
            return self._path(name).read_bytes()
        return None

    def holds(self, name: str) -> bool:
        with self._reporting():
            return self._path(name).exists()

    def upload(self, name: str, blob: bytes) -> None:
        self.read("")  # The index comes first, since it is what marks the folder as a store.
        path = self._path(name)
        with self._reporting():
            for folder in (path.parent.parent, path.parent):
                files.make_folder(folder)
            files.write_bytes(path, blob, overwrite=True)

    def delete(self, name: str) -> None:
        with self._reporting():
            self._path(name).unlink(missing_ok=True)

    def blobs(self, prefix: str) -> Iterator[str]:
        with self._reporting():
            yield from (prefix + path.name for path in (self._root / prefix).glob("???/[!.]*"))

    def scrub(self) -> None:
        self._execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for path in self._root.glob("*/???/.kvdelta-*.part"):
            with self._reporting(), contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()

    def close(self) -> None:
        with self._lock:
            if connection := self._connections.pop(os.getpid(), None):
                connection.close()
