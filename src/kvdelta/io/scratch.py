"""Temporary folders that do not outlive a killed process for long.

A process holds a lock on its folder, and the system drops that lock when the process dies. Whoever next needs a
folder in the same place removes those that nobody holds.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HIDDEN = ".kvdelta-"
_SUFFIX = ".scratch"
_RANDOM = "[a-z0-9_]" * 8  # What tempfile puts between a prefix and a suffix.
_STALE_SECONDS = 86400
_CLEARING_SECONDS = 10  # Listing a large folder for every file that is written in it would be slow.


@contextlib.contextmanager
def folder(parent: Path | None = None, prefix: str = HIDDEN) -> Iterator[Path]:
    """A private folder in `parent`, or in the system's temporary folder. Raises `OSError` if it cannot be made."""
    parent = parent or Path(tempfile.gettempdir())
    _clear_now_and_then(parent, prefix, time.monotonic() // _CLEARING_SECONDS)
    path, handle = _create(parent, prefix)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        os.close(handle)


def _create(parent: Path, prefix: str) -> tuple[Path, int]:
    """Make and lock a new folder. If another process clears it away before it is locked, make another."""
    while True:
        path = Path(tempfile.mkdtemp(_SUFFIX, prefix, parent))
        with contextlib.suppress(FileNotFoundError):
            handle = os.open(path, os.O_RDONLY)
            with contextlib.suppress(OSError):  # Without locks, `clear` goes by a folder's age.
                fcntl.flock(handle, fcntl.LOCK_EX)
            if path.exists():
                return path, handle
            os.close(handle)


@functools.lru_cache(64)
def _clear_now_and_then(parent: Path, prefix: str, period: float) -> None:
    clear(parent, prefix)


def clear(parent: Path, prefix: str = HIDDEN) -> None:
    """Remove what dead processes left in `parent`."""
    for path in parent.glob(prefix + _RANDOM + _SUFFIX):
        with contextlib.suppress(OSError):
            handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY)
            try:
                if _abandoned(handle):
                    shutil.rmtree(path)
            finally:
                os.close(handle)
    # Release 0.1 took no locks, and named its temporary files and its calibration's folder like this.
    clear_stale(parent, prefix + _RANDOM + (".part" if prefix == HIDDEN else ""))


def _abandoned(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # This file system has no locks.
        return _stale(os.fstat(handle))
    return True


def clear_stale(parent: Path, pattern: str) -> None:
    """For temporary files that cannot be locked: remove those that have not changed for a day."""
    for path in parent.glob(pattern):
        with contextlib.suppress(OSError):
            if _stale(path.lstat()):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _stale(status: os.stat_result) -> bool:
    return status.st_mtime < time.time() - _STALE_SECONDS
