"""Temporary folders that are cleared away even if their process is killed.

Each folder has a lock file beside it, which its process holds until it ends. The next process that needs a folder in
the same place removes those whose locks are free.
"""

import atexit
import contextlib
import functools
import gc
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

_log = logging.getLogger(__name__)

HIDDEN = ".kvdelta-"
_RANDOM_DIGITS = 12
_STALE_SECONDS = 86400
_CLEARING_SECONDS = 10  # Listing a large folder for every file that is written in it would be slow.
_unfinished: set[tuple[Path, str]] = set()  # The parents and prefixes of folders that could not be removed.


@contextlib.contextmanager
def folder(parent: Path | None = None, prefix: str = HIDDEN) -> Iterator[Path]:
    """Yield a private folder in `parent`, or in the system's temporary folder. Raises `OSError` if none can be made."""
    parent = parent or Path(tempfile.gettempdir())
    _clear_once_a_period(parent, prefix, time.monotonic() // _CLEARING_SECONDS)
    lock_file = parent / f"{prefix}{secrets.token_hex(_RANDOM_DIGITS // 2)}.lock"
    lock = filelock.FileLock(lock_file, mode=0o600, thread_local=False)
    parent.stat()  # filelock would create a missing parent, which must be an error instead.
    try:
        try:
            lock.acquire(blocking=False)
        except (OSError, NotImplementedError) as error:
            lock_file.touch(0o600)
            _log.debug("Cannot lock %s, so it will be cleared by its age: %s", lock_file, error)
        _folder_of(lock_file).mkdir(0o700)
        yield _folder_of(lock_file)
    finally:
        lock.release()  # First, since Windows cannot delete a file that is locked.
        _remove(lock_file)
        if os.path.lexists(lock_file):
            _unfinished.add((parent.absolute(), prefix))


@atexit.register
def _finish() -> None:
    """Try again to remove this process's folders. Windows keeps one for as long as a file in it is mapped."""
    if _unfinished:
        gc.collect()
    for parent, prefix in _unfinished.copy():
        clear(parent, prefix)


def clear(parent: Path, prefix: str = HIDDEN) -> None:
    """Remove the scratch folders that dead processes left in `parent`."""
    for lock_file in parent.glob(f"{prefix}{'[0-9a-f]' * _RANDOM_DIGITS}.lock"):
        # A lock is taken before its folder is made, so a lock file with no folder may be about to be locked.
        if _is_abandoned(lock_file) if _folder_of(lock_file).exists() else _is_stale(lock_file):
            _remove(lock_file)


def clear_stale(parent: Path, pattern: str) -> None:
    """Remove the files that match `pattern` and have not changed for a day. This is for files that cannot be locked."""
    for path in filter(_is_stale, parent.glob(pattern)):
        _unlink(path)


@functools.lru_cache(64)
def _clear_once_a_period(parent: Path, prefix: str, period: float) -> None:
    clear(parent, prefix)


def _folder_of(lock_file: Path) -> Path:
    return lock_file.with_suffix(".scratch")


def _is_abandoned(lock_file: Path) -> bool:
    try:
        with filelock.FileLock(lock_file, timeout=0, mode=0o600):
            return True
    except filelock.Timeout:
        return False
    except (OSError, NotImplementedError):  # This file system has no locks.
        return _is_stale(_folder_of(lock_file))


def _is_stale(path: Path) -> bool:
    try:
        return path.lstat().st_mtime < time.time() - _STALE_SECONDS
    except OSError:  # Another process has just removed it.
        return False


def _remove(lock_file: Path) -> None:
    """Remove a scratch folder. Its lock file stays if the folder does, so that a later process tries again."""
    shutil.rmtree(_folder_of(lock_file), ignore_errors=True)
    if _folder_of(lock_file).exists():
        _log.info("Cannot remove the scratch folder %s", _folder_of(lock_file))
        with contextlib.suppress(OSError):
            lock_file.touch(0o600)  # On Windows, releasing a lock deletes its file.
    else:
        _unlink(lock_file)


def _unlink(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        _log.info("Cannot remove the temporary file %s: %s", path, error)
