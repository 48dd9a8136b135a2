"""Places that can hold a store."""

import importlib.util
import re
from pathlib import Path

from kvdelta.errors import UsageError
from kvdelta.files import StrPath
from kvdelta.store.backends.base import Backend
from kvdelta.store.backends.folder import FolderBackend
from kvdelta.store.backends.memory import MemoryBackend


def _require(package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise UsageError(f"This store needs the package {package}. Install it, or kvdelta's `{extra}` extra.")


def connect(location: StrPath) -> Backend:
    """Nothing is contacted or created until it is used."""
    url = str(location)
    found = re.match(r"([A-Za-z][\w+]*)://", url)
    scheme = found[1].lower() if found else None
    if not url:
        raise UsageError("The store's location is empty. Give a folder or a URL.")
    if scheme in (None, "file"):
        return FolderBackend(Path(url[found.end() :] if found else url).expanduser().absolute())
    if scheme == "memory":
        return MemoryBackend.named(url[len("memory://") :])
    if scheme in ("redis", "rediss"):
        _require("redis", "redis")
        from kvdelta.store.backends.redis import RedisBackend

        return RedisBackend(url)
    if scheme == "s3":
        _require("boto3", "s3")
        from kvdelta.store.backends.s3 import S3Backend

        return S3Backend(url)
    raise UsageError(f"There is no {scheme}:// store. Give a folder, or a memory://, redis:// or s3:// URL.")
