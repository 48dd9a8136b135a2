"""The kinds of storage that can hold a store, and how a location names each."""

import importlib.util
import re
from pathlib import Path

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.io.files import StrPath
from kvdelta.store.backends import sqlite
from kvdelta.store.backends.base import Backend
from kvdelta.store.backends.folder import FolderBackend
from kvdelta.store.backends.memory import MemoryBackend

_SCHEME = re.compile(r"([A-Za-z][\w+]+)://")  # A single letter is a drive, as in C://caches.
# A URL with a slip in it, or a server's address without its scheme.
_NEAR_URL = re.compile(
    r"(rediss?|valkey|s3|memory|file)(:|//|\\\\).*|.*://.*|[A-Za-z\d.-]+:\d{2,5}(/\d*)?", re.IGNORECASE
)
_OPTION = re.compile(r"[?&]([\w-]+)=")
_FORMS = "a folder, or a URL like memory://, redis://host:6379 or s3://bucket"


def _require(package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise UsageError(f"This store needs the package {package}. Install it, or kvdelta's `{extra}` extra.")


def scheme_of(location: StrPath) -> str | None:
    found = _SCHEME.match(str(location).strip())
    return found[1].lower() if found else None


def folder_of(location: StrPath) -> Path | None:
    """Return the folder that a location names, or None for a URL. What looks like a mistyped URL is refused."""
    text, scheme = str(location), scheme_of(location)
    if scheme not in (None, "file"):
        return None
    text = text.strip()[len("file://") :] if scheme else text
    if scheme and Path(text.removeprefix("/")).drive:  # As in file:///C:/caches.
        text = text.removeprefix("/")
    path = files.expanded(text).absolute()
    if text and files.is_file(path / sqlite.NAME):  # A store that exists opens under whatever name it has.
        return path
    if not (text := text.strip()) or "\0" in text:
        raise UsageError(f"The store's location is empty or holds a NUL. Give {_FORMS}.")
    if _NEAR_URL.fullmatch(text) and not Path(text).drive:  # It is not shown, since it may hold a password.
        raise UsageError(f"The store's location is nearly a URL. Give {_FORMS}. For a folder, start with ./")
    _refuse_options(text)
    return files.expanded(text).absolute()


def _refuse_options(text: str) -> None:
    if found := _OPTION.search(text):
        raise UsageError(
            f"A folder or a memory:// store has no option {found[1]!r}. A tier takes ?max_bytes=, and the other "
            "settings are arguments of Store, or options of `kvdelta store gc`."
        )


def connect(location: StrPath) -> Backend:
    """Return the storage at a location. Nothing is contacted or created until it is used."""
    if folder := folder_of(location):
        return FolderBackend(folder)
    scheme = scheme_of(location)
    url = f"{scheme}://{str(location).strip().partition('://')[2]}"
    if scheme == "memory":
        _refuse_options(url)
        return MemoryBackend.named(url[len("memory://") :])
    if scheme in ("redis", "rediss"):
        _require("redis", "redis")
        from kvdelta.store.backends.redis import RedisBackend

        return RedisBackend(url)
    if scheme == "s3":
        _require("boto3", "s3")
        from kvdelta.store.backends.s3 import S3Backend

        return S3Backend(url)
    raise UsageError(f"There is no {scheme}:// store. Give {_FORMS}.")
