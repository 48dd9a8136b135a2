"""Where kvdelta keeps its data, and how it reads text and writes files atomically."""

import codecs
import gc
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

from kvdelta.errors import UsageError
from kvdelta.io import scratch

if sys.platform == "win32":
    from kvdelta.io import windows

T = TypeVar("T")
StrPath = str | os.PathLike[str]
MAX_TEXT_BYTES = 1 << 28
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()  # In seconds, for `patiently`.


def data_folder() -> Path:
    """Return the folder for data that cannot be made again, such as profiles and chat transcripts."""
    return expanded(os.environ.get("KVDELTA_HOME") or _platform_folders().user_data_dir)


def cache_folder() -> Path:
    """Return the folder for data that can be made again, and so is safe to delete."""
    return data_folder() / "cache" if os.environ.get("KVDELTA_HOME") else Path(_platform_folders().user_cache_dir)


def _platform_folders() -> Any:
    import platformdirs  # Imported late, so that a machine that sets KVDELTA_HOME need not install it.

    return platformdirs.PlatformDirs("kvdelta")


def expanded(path: StrPath) -> Path:
    """Return the path with `~` replaced by the home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise UsageError(f"{path} names a home folder that this machine does not have. Check the path.") from error


def below(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield every file and folder under `folder`. Unlike `Path.rglob`, this skips what is removed meanwhile."""
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *names)):
            with suppress(FileNotFoundError):
                yield path, path.lstat()


def is_file(path: StrPath) -> bool:
    """Whether `path` is a file. Unlike `Path.is_file`, this does not raise for a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


def change_time(path: Path) -> float:
    """Return when a file, or a link itself, was last written, renamed or put in another's place."""
    if sys.platform == "win32":
        return windows.change_time(path)
    return path.lstat().st_ctime


def open_shared(path: StrPath, mode: Literal["rb", "wb+"] = "rb") -> BinaryIO:
    """Open a file so that it can be renamed or deleted while it is open or mapped, which Windows otherwise forbids."""
    if sys.platform == "win32":
        return open(os.fspath(path), mode, opener=windows.open_shared)
    return Path(path).open(mode)


def patiently(action: Callable[[], T]) -> T:
    """Do something to a file. On Windows, try again for a while if it is held, as a virus scanner holds a new one."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return action()
        gc.collect()  # Garbage may be all that still has it mapped.
        time.sleep(pause)
    return action()


@contextmanager
def reporting(action: str, path: StrPath) -> Iterator[None]:
    """Turn an `OSError` in the block into a `UsageError` that says "Cannot `action` `path`" and why."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Cannot {action} {path}: {cause}. Check the path, its permissions and free space.") from error


def make_folder(path: Path) -> Path:
    with reporting("create", path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def check_free(path: Path, overwrite: bool) -> None:
    """Raise `UsageError` if `path` may not be written, so that a job fails before its work instead of after."""
    with reporting("write", path):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name a file.")
        if not path.parent.is_dir():
            raise UsageError(f"The folder {path.parent} does not exist. Create it first.")
        if os.path.lexists(path) and not overwrite:
            raise UsageError(
                f"{path} already exists. Choose another name, or replace it with --force (overwrite=True)."
            )
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file. Name one.")


@contextmanager
def scratch_folder(parent: Path, prefix: str = scratch.HIDDEN) -> Iterator[Path]:
    """Yield a temporary folder in `parent`, and create `parent` first if it is missing."""
    with reporting("write in", parent), scratch.folder(make_folder(parent), prefix) as folder:
        yield folder


@contextmanager
def atomic_path(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary file that becomes `path`, private to the user, only if the block succeeds."""
    check_free(path, overwrite)
    with reporting("write", path), scratch.folder(path.parent) as folder:
        (temporary := folder / "part").touch()
        yield temporary
        temporary.chmod(0o600)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if not overwrite:
            try:
                os.link(temporary, path)  # Unlike a rename, this fails if the name was taken meanwhile.
                return
            except OSError:
                check_free(path, overwrite)  # Still free: this file system has no hard links.
        patiently(lambda: temporary.replace(path))


def write_bytes(path: Path, data: bytes, overwrite: bool) -> None:
    with atomic_path(path, overwrite) as temporary:
        temporary.write_bytes(data)


def read_bytes(path: StrPath) -> bytes:
    with reporting("read", path), open_shared(path) as file:
        return file.read()


def _declared_encoding(opening: bytes) -> str:
    """Return UTF-8, unless the text declares UTF-32 or UTF-16 with a byte-order mark, as docs/usage.md allows."""
    if opening.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _without_nul(text: str, name: StrPath) -> str:
    if "\0" in text:
        raise UsageError(f"{name} holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_text(path: StrPath, *, newlines: bool = True, first_bytes: int | None = None) -> str:
    """Return a file's text. With `newlines`, every kind of line end becomes a line feed.

    With `first_bytes`, only the start of the file is read. Otherwise a file over `MAX_TEXT_BYTES` is refused.
    """
    limit = min(first_bytes or MAX_TEXT_BYTES + 1, MAX_TEXT_BYTES + 1)
    with reporting("read", path), Path(path).open("rb") as file:
        size = 0 if first_bytes else os.fstat(file.fileno()).st_size
        data = file.read(limit) if size <= MAX_TEXT_BYTES else b""
    if not first_bytes and max(size, len(data)) > MAX_TEXT_BYTES:  # A pipe's size shows only as it is read.
        raise UsageError(f"{path} is larger than kvdelta's limit of {MAX_TEXT_BYTES:,} bytes for a text. Give a part.")
    try:
        decoder = codecs.getincrementaldecoder(_declared_encoding(data))()
        text = io.IncrementalNewlineDecoder(decoder, newlines).decode(data, final=len(data) < limit)
        return _without_nul(text, path)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (see byte {error.start:,}). Save it as UTF-8.") from error


def piped_lines(stream: BinaryIO) -> Iterator[str]:
    """Yield the lines of a pipe as they arrive, decoded as a file's would be. The pipe stays open."""
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    text = io.TextIOWrapper(buffered, _declared_encoding(buffered.peek(4)))
    try:
        yield from (_without_nul(line, "The input") for line in text)
    except UnicodeDecodeError as error:
        raise UsageError("The input is not UTF-8 text. Convert it first.") from error
    finally:
        text.detach()
