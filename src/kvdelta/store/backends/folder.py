"""A folder on one host: records in SQLite, and blobs in files, spread over 4,096 folders."""

import contextlib
import logging
import os
import re
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvdelta.errors import StoreError, UsageError
from kvdelta.io import files, scratch
from kvdelta.store.backends import sqlite
from kvdelta.store.backends.base import Backend, DamagedIndex

_log = logging.getLogger(__name__)

_PAGE = 4096
_UPLOAD_ATTEMPTS = 3
_CLUSTER_BYTES = 4096
_OURS = re.compile(r"chunks|copies|profiles|index\.sqlite(-\w+)?")
# What file systems, desktops, sync tools and people leave in a folder that they would still call empty.
_HARMLESS = re.compile(
    r"[.@#$].*|lost\+found|thumbs\.db|desktop\.ini|system volume information|__macosx|cachedir\.tag|readme(\.\w+)?",
    re.IGNORECASE,
)
_REPAIR = "`kvdelta store verify --repair` rebuilds it, and so does the next write."


def _bytes_taken(status: os.stat_result) -> int:
    if sys.platform == "win32":  # Python does not report it there, so NTFS's usual clusters are assumed.
        return status.st_size + -status.st_size % _CLUSTER_BYTES
    return 512 * status.st_blocks


class FolderBackend(Backend):
    """A store's folder. The first write creates it and its index."""

    record_overhead = 8192  # SQLite logs whole pages of 4,096 bytes, and later copies them into the index.

    def __init__(self, root: Path) -> None:
        self._root, self._index, self._accepted = root, sqlite.Index(root), False

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Turn the errors of the file system and of SQLite into `StoreError`."""
        try:
            self._check_contents()
            yield
        except (OSError, sqlite3.Error, UsageError) as error:
            if sqlite.is_damage(error):
                raise DamagedIndex(f"The index of the store in {self._root} is damaged. {_REPAIR}") from error
            remedy = "Check its permissions and free space."
            if "locked" in str(error):
                remedy = "Another process holds its index: resume that one, or end it."
            raise StoreError(f"The store in {self._root} failed: {error.__cause__ or error}. {remedy}") from error

    def _check_contents(self) -> None:
        """Refuse a folder that holds somebody's other files and is not a store."""
        if self._accepted or not self._root.exists():
            return
        names = [path.name for path in self._root.iterdir()]
        strangers = [name for name in names if not _OURS.fullmatch(name) and not _HARMLESS.fullmatch(name)]
        if strangers and sqlite.NAME not in names and not self._has_blobs():
            raise StoreError(
                f"{self._root} holds other files, such as {min(strangers)!r}, and is not a store. "
                "Name an empty or a new folder."
            )
        self._accepted = True

    def _has_blobs(self) -> bool:
        return any(path.name.count("-") > 1 for path in self._files("chunks/"))

    def _files(self, prefix: str) -> Iterator[Path]:
        for folder in (self._root / prefix).glob("???"):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # It goes when it is empty.
                yield from [path for path in folder.iterdir() if not path.name.startswith(".")]

    def _query(self, statement: str, *values: str) -> list[Any]:
        with self._reporting():
            return self._index.query(statement, *values)

    def _change(self, statement: str, *values: str | bytes | None) -> bool:
        with self._reporting():
            return self._index.change(statement, *values) == 1

    def read(self, name: str) -> bytes | None:
        rows = self._query("SELECT value FROM records WHERE name = ?", name)
        return rows[0][0] if rows else None

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        if old is None:
            return self._change("INSERT OR IGNORE INTO records VALUES (?, ?)", name, new)
        if new is None:
            return self._change("DELETE FROM records WHERE name = ? AND value = ?", name, old)
        return self._change("UPDATE records SET value = ? WHERE name = ? AND value = ?", new, name, old)

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        query = f"SELECT name, value FROM records WHERE name > ? AND name < ? ORDER BY name LIMIT {_PAGE}"
        after = prefix
        while rows := self._query(query, after, prefix + "~"):
            yield from rows
            after = rows[-1][0]

    def _path(self, name: str) -> Path:
        kind, _, rest = name.partition("/")
        return self._root / kind / rest[:3] / rest

    def fetch(self, name: str) -> bytes | None:
        path = self._path(name)
        with (
            self._reporting(),
            contextlib.suppress(FileNotFoundError),
            files.patiently(lambda: files.open_shared(path)) as file,
        ):
            return file.read()
        return None

    def holds(self, name: str) -> bool:
        with self._reporting():
            return self._path(name).exists()

    def upload(self, name: str, blob: bytes) -> None:
        path = self._path(name)
        with self._reporting():
            for attempts_left in reversed(range(_UPLOAD_ATTEMPTS)):
                try:
                    for folder in (self._root, path.parent.parent, path.parent):
                        files.make_folder(folder)
                    return files.write_bytes(path, blob, overwrite=True)
                except UsageError:  # Another process may have removed the folder while it was still empty.
                    if not attempts_left:
                        raise
        return None

    def link(self, name: str, file: Path) -> bool:
        path = self._path(name)
        try:
            for folder in (self._root, path.parent.parent):
                files.make_folder(folder)
            with files.scratch_folder(path.parent) as temporary:
                (temporary / "link").hardlink_to(file)
                (temporary / "link").replace(path)
        except (OSError, UsageError) as error:  # The two are on different file systems, or the store is read-only.
            _log.debug("%s could not be linked into the store: %s", file, error)
            return False
        return True

    def delete(self, name: str) -> None:
        with self._reporting():
            files.patiently(lambda: self._path(name).unlink(missing_ok=True))
        with contextlib.suppress(OSError):  # Unless it is empty.
            self._path(name).parent.rmdir()

    def blobs(self, prefix: str) -> Iterator[str]:
        with self._reporting():
            yield from (prefix + path.name for path in self._files(prefix))

    def disk_bytes(self) -> int:
        with self._reporting():
            return sum(_bytes_taken(status) for _, status in files.below(self._root))

    def compact(self) -> None:
        """Rewrite the index once a third of it is free. That takes time in proportion to its size."""
        free, pages = (sum(row[0] for row in self._query(f"PRAGMA {x}")) for x in ("freelist_count", "page_count"))
        if free > max(pages / 3, 8):
            try:
                with self.impatient():
                    self._change("VACUUM")
                    self._change("PRAGMA wal_checkpoint(TRUNCATE)")
            except StoreError as error:  # It needs room for a copy, and the write lock.
                _log.info("The index was not compacted: %s", error)

    def scrub(self) -> None:
        if self.exists():
            self.compact()
            self._change("PRAGMA wal_checkpoint(TRUNCATE)")
        with self._reporting():
            scratch.clear(self._root)
            for folder in (
                each for kind in ("chunks", "copies", "profiles") for each in (self._root / kind).glob("???")
            ):
                with contextlib.suppress(OSError):  # It is gone already, or is not empty.
                    scratch.clear(folder)
                    folder.rmdir()

    def close(self) -> None:
        self._index.close()

    def exists(self) -> bool:
        with self._reporting():
            return self._index.path.exists()

    def check(self) -> str | None:
        with self._reporting():
            if not self._index.path.exists() and self._has_blobs():
                return "The index is missing, and without it the chunks cannot be told apart."
            return "The index is damaged." if self._index.is_damaged() else None

    def repair(self) -> None:
        with self._reporting():
            self._index.repair()

    def impatient(self) -> contextlib.AbstractContextManager[None]:
        return self._index.impatient()
