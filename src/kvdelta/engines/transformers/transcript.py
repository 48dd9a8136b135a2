"""The saved text of named chats. It is kept in the data folder, outside any store, so eviction never touches it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from kvdelta.format import records
from kvdelta.io import files
from kvdelta.io.names import checked

HIDDEN = "***"  # It stands for a password in a recorded location.


@dataclass(frozen=True)
class Turn:
    user: str
    assistant: str
    first: int = 0  # The earliest turn that was still in the model's context.
    system: str | None = None
    chunk: str | None = None  # Only in turns that release 0.1 wrote: the id of the turn's cache.
    model: str | None = None
    conversation: str | None = None  # The chat's name in the store. It is random, since many users may share a store.
    store: tuple[str, ...] = ()  # The locations of that store, as `recorded_location` gives them.


def recorded_location(location: str) -> str:
    """Return a store's location as a transcript keeps it: a folder's absolute path, or a URL without its secrets."""
    if "://" not in location:
        return str(files.expanded(location).absolute())
    if location.startswith("file://"):
        return location
    return re.sub(r"(?i)(?<=://).*(?=@|%40)|(?<=password=).*", HIDDEN, location)


def _folder() -> Path:
    return files.data_folder() / "chats"


def names() -> list[str]:
    with files.reporting("read", _folder()):
        return sorted(path.stem for path in _folder().glob("[!.]*.jsonl"))


class Transcript:
    """A chat's file, with one line of JSON for each turn. Lines are only ever added, and unknown fields are ignored."""

    def __init__(self, name: str) -> None:
        stem = checked(name, "conversation")
        self.path = _folder() / f"{name if name in names() else stem}.jsonl"
        self.turns: list[Turn] = []
        self.unreadable: list[int] = []  # Line numbers.
        text = files.read_text(self.path) if files.is_file(self.path) else ""
        for number, line in enumerate(text.split("\n"), 1):
            try:
                if line.strip():
                    self.turns.append(records.from_json(Turn, line, skip_unknown=True))
            except ValueError:
                self.unreadable.append(number)

    def append(self, turn: Turn) -> None:
        files.make_folder(self.path.parent)
        with files.reporting("write", self.path), open(self.path, "a+b", opener=_private) as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # A crash cut the last line short.
                file.write(b"\n")
            file.write(records.to_json(turn).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.turns.append(turn)

    def delete(self) -> None:
        with files.reporting("delete", self.path):
            self.path.unlink()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
