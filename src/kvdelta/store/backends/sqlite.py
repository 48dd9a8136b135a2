"""A folder store's index: one SQLite file, which may be read-only, damaged, or replaced while it is open."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock

from kvdelta.io import files
from kvdelta.io.forking import ForkAware

NAME = "index.sqlite"
_PATIENT_SECONDS, _IMPATIENT_SECONDS = 20.0, 0.02
_LOG_BYTES = 1 << 22  # What SQLite lets its log grow to between checkpoints. It is cut back to this.
_TABLE = "CREATE TABLE IF NOT EXISTS records (name TEXT PRIMARY KEY, value BLOB NOT NULL)"
_DAMAGE = ("malformed", "not a database")  # Python 3.10 has SQLite's messages, and not its codes.

Stamp = tuple[int, int, int]


def is_damage(error: Exception) -> bool:
    return isinstance(error, sqlite3.DatabaseError) and any(words in str(error) for words in _DAMAGE)


class _Connection:
    """One connection, with the lock that its users take, and the files that it was opened on."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.database: sqlite3.Connection | None = None
        self.stamp: Stamp | None = None

    def close(self) -> None:
        if self.database:
            self.database.close()
        self.database = self.stamp = None


class Index(ForkAware):
    """The SQLite file. Reads have their own connection, so that they never queue behind a write that is waiting."""

    def __init__(self, root: Path) -> None:
        self.path, self._log = root / NAME, root / f"{NAME}-wal"
        self._reader, self._writer, self._thread = _Connection(), _Connection(), threading.local()
        self.watch_forks()

    def query(self, statement: str, *values: str) -> list[Any]:
        """Run a statement that reads, and return its rows.

        An index that does not exist has none, and is not created.
        """
        reader = self._reader
        with reader.lock:
            if reader.stamp != self._stamp():
                reader.close()
                self._open_to_read()
            try:
                return reader.database.execute(statement, values).fetchall() if reader.database else []
            except sqlite3.OperationalError as error:
                if "no such table" not in str(error):  # Its first writer is still making it.
                    raise
                return []

    def change(self, statement: str, *values: str | bytes | None) -> int:
        """Run a statement that writes, and return how many rows it changed. A missing index is created."""
        patience = getattr(self._thread, "patience", _PATIENT_SECONDS)
        if not self._writer.lock.acquire(timeout=-1 if patience == _PATIENT_SECONDS else patience):
            raise sqlite3.OperationalError("database is locked")
        try:
            database = self._open_to_write(patience)
            database.execute(f"PRAGMA busy_timeout = {round(1000 * patience)}")
            return database.execute(statement, values).rowcount
        finally:
            self._writer.lock.release()

    @contextlib.contextmanager
    def impatient(self) -> Iterator[None]:
        before, self._thread.patience = getattr(self._thread, "patience", _PATIENT_SECONDS), _IMPATIENT_SECONDS
        try:
            yield
        finally:
            self._thread.patience = before

    def is_damaged(self) -> bool:
        """Whether SQLite finds damage, on a new connection that has cached nothing."""
        with self._reader.lock:
            self._reader.close()
        try:
            return self.query("PRAGMA quick_check") not in ([], [("ok",)])
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            return True

    def repair(self) -> None:
        with self._writer.lock:
            self._rebuild()
            self._open_to_write(_PATIENT_SECONDS)

    def close(self) -> None:
        for connection in (self._writer, self._reader):
            with connection.lock:
                connection.close()

    def before_fork(self) -> None:
        """Close the connections. A child would believe that it held the parent's locks, and write without any."""
        for connection in (self._writer, self._reader):
            connection.lock.acquire()
            connection.close()

    def after_fork(self, in_child: bool) -> None:
        self._reader.lock.release()
        self._writer.lock.release()

    def _stamp(self) -> Stamp | None:
        """Return a value that changes when the index or its log is replaced, or it is written while it has no log."""
        try:
            index = self.path.stat()
        except FileNotFoundError:
            return None
        try:
            return index.st_ino, self._log.stat().st_ino, 0
        except FileNotFoundError:
            return index.st_ino, 0, index.st_mtime_ns

    def _connect(self, mode: str, patience: float = _PATIENT_SECONDS) -> sqlite3.Connection:
        # `Path.as_uri` would make a host of a Windows share's server, which SQLite refuses.
        uri = f"file:{quote(os.fsencode(self.path), safe='')}?{mode}"
        return sqlite3.connect(uri, patience, isolation_level=None, check_same_thread=False, uri=True)

    def _open_to_read(self) -> None:
        reader = self._reader
        if not (before := self._stamp()):
            return
        try:
            reader.database = self._connect("mode=rw")
            reader.database.execute("PRAGMA schema_version")
        except sqlite3.OperationalError:  # Even a reader makes a log, which a read-only or a full disk refuses.
            reader.close()
            if self._log.exists() and self._log.stat().st_size:
                raise
            reader.database = self._connect("immutable=1")
        reader.stamp = self._stamp_if_still(before)

    def _stamp_if_still(self, before: Stamp) -> Stamp:
        """Return the stamp after opening, which may have made a log, or a false one if the index was replaced."""
        after = self._stamp()
        return after if after and after[0] == before[0] else (0, 0, 0)

    def _open_to_write(self, patience: float) -> sqlite3.Connection:
        writer = self._writer
        while writer.database is None or writer.stamp != self._stamp():
            writer.close()
            if not (before := self._stamp()):
                self._create()
                continue
            writer.database, deadline = self._connect("mode=rw", patience), time.monotonic() + patience
            while True:
                try:
                    writer.database.executescript(
                        f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; {_TABLE};"
                        f"PRAGMA journal_size_limit = {_LOG_BYTES}; SELECT 1 FROM records LIMIT 1"
                    )
                    break
                except sqlite3.OperationalError as error:  # Changing the journal mode does not wait for others' locks.
                    if "locked" not in str(error) or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)
            writer.stamp = self._stamp_if_still(before)
        return writer.database

    def _alone(self) -> filelock.BaseFileLock:
        """Return the lock that a process holds while it puts a new index in place.

        The lock has a file of its own, since the folder's owner may hold one on the folder, as `flock DIR` does.
        """
        return filelock.FileLock(files.make_folder(self.path.parent) / f"{NAME}-lock", mode=0o600)

    def _create(self) -> None:
        with self._alone():
            if not self.path.exists():
                self._remove_logs()
                self.path.touch(mode=0o600)  # Its logs take the same mode.

    def _remove_logs(self) -> None:
        """Delete the logs of an index that is gone, which a process that has it open must not share with the new
        one.
        """
        for suffix in ("-wal", "-shm"):
            self.path.with_name(NAME + suffix).unlink(missing_ok=True)

    def _rebuild(self) -> None:
        """Replace a damaged index by one with every record that can still be read. Each has a checksum of its own."""
        self._writer.close()
        with self._alone():
            if not self.is_damaged():  # Another process came first.
                return
            with files.scratch_folder(self.path.parent) as folder:
                (fresh := folder / NAME).touch(mode=0o600)
                with contextlib.closing(sqlite3.connect(fresh)) as database, database:
                    database.execute(_TABLE)
                    database.executemany("INSERT OR IGNORE INTO records VALUES (?, ?)", self._salvage())
                with self._reader.lock:
                    self._reader.close()  # Windows cannot delete a file that SQLite has open.
                    files.patiently(self.path.unlink)  # First, so that nobody opens it without its log.
                    self._remove_logs()
                    files.patiently(lambda: fresh.replace(self.path))

    def _salvage(self) -> Iterator[tuple[str, bytes]]:
        """Yield the rows up to the table's first damaged page, and then any others that its index of names leads to."""
        with contextlib.closing(self._connect("mode=rw")) as old:
            old.text_factory = lambda data: data.decode(errors="replace")

            def rows(statement: str, *values: int) -> Iterator[Any]:
                with contextlib.suppress(sqlite3.DatabaseError):
                    yield from old.execute(statement, values)

            select, last = "SELECT name, value, rowid FROM records", 0
            for name, value, number in rows(f"{select} ORDER BY rowid"):
                yield name, value
                last = number
            for order in ("ASC", "DESC"):
                for (number,) in rows(f"SELECT rowid FROM records ORDER BY name {order}"):
                    if number > last:
                        yield from (row[:2] for row in rows(f"{select} WHERE rowid = ?", number))
