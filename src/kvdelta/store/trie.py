"""The store's index: a radix trie over token ids, in which each edge is one chunk and has one record (an `Entry`).

A chunk can branch off its parent at any token. Its key follows from its parent, its position and its first token, so a
look-up reads one record for each chunk on its path and one more. No record lists children, and no lock is ever held:
each change is one compare-and-swap.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import TOKEN_BYTES, Checkpoint, Entry, child_key, token_tensor_of

_ENTRIES = "entries/"


class Step(NamedTuple):
    """One chunk on a path through the trie. The path uses its tokens up to position `stop`, which may be mid-chunk."""

    entry: Entry
    stop: int


def _shared_tokens(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // TOKEN_BYTES
    if a[: len(b)] == b[: len(a)]:
        return count
    return int((np.frombuffer(a, "<u4", count) != np.frombuffer(b, "<u4", count)).argmax())


def cut(path: Sequence[Step], length: int) -> list[Step]:
    return [Step(entry, min(stop, length)) for entry, stop in path if entry.start < length]


def tokens_of(path: Sequence[Step]) -> Tensor:
    return token_tensor_of(b"".join(entry.tokens[: (stop - entry.start) * TOKEN_BYTES] for entry, stop in path))


def length_of(path: Sequence[Step]) -> int:
    return path[-1].stop if path else 0


class ResumePoint(NamedTuple):
    position: int
    entry: Entry | None = None  # The entry that holds the checkpoint.
    checkpoint: Checkpoint | None = None  # None where the chunks' own rows suffice.


def checkpoints_on(path: Sequence[Step]) -> list[tuple[Entry, Checkpoint]]:
    """The checkpoints that lie on a path, each with the entry that holds it, the deepest first."""
    found = [(entry, each) for entry, stop in path for each in entry.checkpoints or () if each.position <= stop]
    return sorted(found, key=lambda pair: -pair[1].position)


def resume_points(path: Sequence[Step]) -> list[ResumePoint]:
    """The positions on a path from which a model can resume, the deepest first.

    The last one needs no checkpoint, because the chunks' own rows suffice there. It may be position 0.
    """
    length = length_of(path)
    for entry, stop in reversed(path):
        if any(length < min(first, stop) + window - 1 for first, window in entry.gaps or ()):
            length = entry.start
    if any("state" in (entry.lacks or ()) for entry, _ in path):
        length = 0
    deeper = [ResumePoint(each.position, entry, each) for entry, each in checkpoints_on(path) if each.position > length]
    return [*deeper, ResumePoint(length)]


def resumable(path: Sequence[Step]) -> list[Step]:
    return cut(path, resume_points(path)[0].position)


class Trie:
    def __init__(self, backend: Backend, clock: Callable[[], float] = time.time) -> None:
        self.backend, self.clock = backend, clock

    def find(self, key: str, id_: str | None = None) -> Entry | None:
        entry = Entry.from_record(self.backend.read(_ENTRIES + key))
        return entry if entry and entry.key == key and id_ in (None, entry.id) else None

    def match(self, root: str, tokens: bytes) -> list[Step]:
        """The path of the longest stored prefix of `tokens`."""
        return list(self.walk(root, tokens))

    def walk(self, root: str, tokens: bytes) -> Iterator[Step]:
        parent, position = root, 0
        while first := tokens[position * TOKEN_BYTES : (position + 1) * TOKEN_BYTES]:
            if (entry := self.find(child_key(parent, position, first))) is None:
                break
            position += _shared_tokens(entry.tokens, tokens[position * TOKEN_BYTES : entry.stop * TOKEN_BYTES])
            yield Step(entry, position)
            parent = entry.id

    def add(self, entry: Entry) -> bool:
        """Insert an entry. Returns False if another writer took its key first. A damaged record is overwritten."""

        def claim(old: bytes | None) -> bytes | None:
            other = Entry.from_record(old)
            return old if other and other.key == entry.key else entry.to_record()

        # Compare frame names, not whole records. If the reply to our write was lost, a reader may have recorded a visit
        # in the entry before we read it back.
        holder = Entry.from_record(self.backend.update(_ENTRIES + entry.key, claim))
        return holder is not None and holder.blob == entry.blob

    def change(self, key: str, id_: str, change: Callable[[Entry], Entry | None]) -> Entry | None:
        """Apply `change` to an entry if it still exists, and return the result. A result of None removes the entry."""

        def apply(record: bytes | None) -> bytes | None:
            current = Entry.from_record(record)
            if current is None or current.id != id_:
                return record
            changed = change(current)
            return changed and changed.to_record()

        result = Entry.from_record(self.backend.update(_ENTRIES + key, apply))
        return result if result and result.id == id_ else None

    def touch(self, entry: Entry, visits: int = 1) -> None:
        now = self.clock()
        self.change(entry.key, entry.id, lambda e: e._replace(used=max(e.used, now), visits=e.visits + visits))

    def refresh(self, path: Sequence[Step], ttl: float) -> None:
        """Keep a path's entries from expiring. A hit records its time only in the path's last entry, so the others are
        touched here once they are older than a sixteenth of `ttl`.
        """
        for entry, _ in path:
            if self.clock() - entry.used > ttl / 16:
                self.touch(entry, visits=0)

    def remove_unchanged(self, entry: Entry) -> bool:
        return self.backend.swap(_ENTRIES + entry.key, entry.to_record(), None)

    def survey(self) -> "Survey":
        return Survey(self)


class Survey:
    """A snapshot of the whole index, linked into a tree. It comes from one scan, so it is not atomic."""

    def __init__(self, trie: Trie) -> None:
        self.began, self.index_bytes = trie.clock(), 0
        self.entries: dict[str, Entry] = {}
        self.damaged: list[tuple[str, bytes]] = []
        for name, record in trie.backend.scan(_ENTRIES):
            entry = Entry.from_record(record)
            if entry and name == _ENTRIES + entry.key:
                self.entries[entry.id] = entry
                self.index_bytes += len(name) + len(record)
            else:
                self.damaged.append((name, record))
        self.children: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries.values():
            parent = self.entries.get(entry.parent_id)
            if parent and entry.start <= parent.stop:
                self.children[parent.id].append(entry)
        self.tops = [entry for entry in self.entries.values() if not entry.parent_key]
        self.reachable = list(self.below(self.tops))
        self.dependants: dict[str, list[str]] = defaultdict(list)  # The ids of the deltas against each entry.
        for entry in self.reachable:
            if entry.reference:
                self.dependants[entry.reference[1]].append(entry.id)

    def replace(self, entry: Entry) -> None:
        """Note that an entry has been coded again."""
        self.entries[entry.id] = entry
        siblings = self.children[entry.parent_id]
        siblings[:] = [entry if other.id == entry.id else other for other in siblings]

    def drop(self, entry: Entry) -> None:
        del self.entries[entry.id]
        siblings = self.children[entry.parent_id]
        siblings[:] = [other for other in siblings if other.id != entry.id]

    def below(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """These entries and their descendants, each before its children."""
        stack = list(entries)
        while stack:
            yield (entry := stack.pop())
            stack += self.children[entry.id]

    @property
    def leaves(self) -> list[Entry]:
        return [entry for entry in self.reachable if not self.children[entry.id]]

    def is_end(self, entry: Entry) -> bool:
        """Whether a conversation ends with this entry: nothing goes on from its last token."""
        return all(child.start < entry.stop for child in self.children[entry.id])

    def path_to(self, entry: Entry) -> list[Step]:
        path = [Step(entry, entry.stop)]
        while (entry := path[-1].entry).parent_key:
            path.append(Step(self.entries[entry.parent_id], entry.start))
        return path[::-1]
