"""The store's index: a radix trie over token ids, in which each edge is one chunk and has one record (an `Entry`).

A chunk can branch off its parent at any token. Its key follows from its parent, its position and its first token, so a
look-up reads one record for each chunk on its path and one more. No lock is ever held: each change is one
compare-and-swap.
"""

import copy
import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.errors import StoreError
from kvdelta.io.recent import Recent
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import ENTRIES, TOKEN_BYTES, Checkpoint, Entry, Fork, Step, child_key, token_array_of
from kvdelta.store.index import routes, windows
from kvdelta.store.index.marks import Mark
from kvdelta.store.index.records import seal
from kvdelta.store.index.survey import Survey

_log = logging.getLogger(__name__)

_REMEMBERED_ENTRIES = 8192
# How many entries at a path's end are always read afresh, and how many if its model needs checkpoints.
_ALWAYS_CHECKED, _CHECKED_ENTRIES = 4, 16


def _shared_tokens(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // TOKEN_BYTES
    if a[: len(b)] == b[: len(a)]:
        return count
    return int((np.frombuffer(a, "<u4", count) != np.frombuffer(b, "<u4", count)).argmax())


def cut(path: Sequence[Step], length: int) -> list[Step]:
    """Return the part of a path that holds its first `length` tokens."""
    return [Step(entry, min(stop, length)) for entry, stop in path if entry.start < length]


def bytes_of(path: Sequence[Step]) -> bytes:
    """Return a path's tokens, in the form that `token_bytes` gives."""
    return b"".join(entry.tokens[: (stop - entry.start) * TOKEN_BYTES] for entry, stop in path)


def tokens_of(path: Sequence[Step]) -> Array:
    return token_array_of(bytes_of(path))


def marks_on(path: Sequence[Step]) -> list[tuple[Entry, Mark]]:
    """Return the marks that lie on a path, each with the entry that holds it."""
    return [(entry, mark) for entry, stop in path for mark in entry.marks if mark.position <= stop]


def length_of(path: Sequence[Step]) -> int:
    return path[-1].stop if path else 0


class ResumePoint(NamedTuple):
    """A position on a path from which a model can resume."""

    position: int
    entry: Entry | None = None  # The entry that holds the checkpoint.
    checkpoint: Checkpoint | None = None  # None where the chunks' own rows suffice.


def checkpoints_on(path: Sequence[Step]) -> list[tuple[Entry, Checkpoint]]:
    """Return the checkpoints that lie on a path, each with the entry that holds it, the deepest first."""
    found = [(entry, each) for entry, stop in path for each in entry.checkpoints or () if each.position <= stop]
    return sorted(found, key=lambda pair: -pair[1].position)


def resume_points(path: Sequence[Step]) -> list[ResumePoint]:
    """Return the positions on a path from which a model can resume, the deepest first.

    The last one needs no checkpoint, because the chunks' own rows suffice there. It may be position 0.
    """
    length = length_of(path)
    for entry, stop in reversed(path):
        if any(length < min(first, stop) + window - 1 for first, window in entry.gaps or ()):
            length = entry.start
    if any(entry.lacks_state for entry, _ in path):
        length = 0
    deeper = [
        ResumePoint(each.position, entry, each)
        for entry, each in checkpoints_on(path)
        if each.position > length and (each.first is None or not windows.missing(path, each.first, each.position))
    ]
    return [*deeper, ResumePoint(length)]


def resumable(path: Sequence[Step]) -> list[Step]:
    """Return the longest part of a path that a model can resume from."""
    return cut(path, resume_points(path)[0].position)


def next_key(root: str, path: Sequence[Step], tokens: bytes) -> str:
    """Return the key of the entry that would follow a path, given tokens that go beyond it."""
    position = length_of(path)
    parent = path[-1].entry.link_at(position) if path else root
    return child_key(parent, position, tokens[position * TOKEN_BYTES : (position + 1) * TOKEN_BYTES])


def _follow(root: str, tokens: bytes, path: list[Step], find: Callable[[str], Entry | None]) -> list[Step]:
    """Extend `path` in place, as far as `find` gives entries."""
    while length_of(path) * TOKEN_BYTES < len(tokens) and (entry := find(next_key(root, path, tokens))):
        if entry.start != length_of(path):
            break
        own = tokens[entry.start * TOKEN_BYTES : entry.stop * TOKEN_BYTES]
        path.append(Step(entry, entry.start + _shared_tokens(entry.tokens, own)))
    return path


class Trie:
    def __init__(self, backend: Backend, clock: Callable[[], float] = time.time) -> None:
        self.backend, self.clock = backend, clock
        # For a remote store: entries as they were last seen, by key, and the epoch that they are from.
        self._copies, self._routes = Recent[Entry](_REMEMBERED_ENTRIES), routes.Routes(backend)
        self._epoch = [0]  # It is in a list so that the views from `at_time` share it.

    def at_time(self, moment: float) -> "Trie":
        """Return a view of the trie whose writes are dated at `moment`."""
        view = copy.copy(self)
        view.clock = lambda: moment
        return view

    def _seen(self, key: str, record: bytes | None) -> Entry | None:
        """Parse a record that has just been read or written, and keep a copy of it if the store is remote."""
        entry = Entry.from_record(record)
        entry = entry if entry and entry.key == key else None
        if self.backend.is_remote:
            self._copies.set(key, entry)
        return entry

    def find(self, key: str, id_: str | None = None) -> Entry | None:
        """Read the entry under a key. The result is None if there is none, or if `id_` is given and is not its id."""
        entry = self._seen(key, self.backend.read(ENTRIES + key))
        return entry if entry and id_ in (None, entry.id) else None

    def find_child(self, entry: Entry, fork: Fork) -> Entry | None:
        return self.find(entry.key_of_child(fork))

    def find_dependant(self, entry: Entry, key: str) -> Entry | None:
        found = self.find(key)
        return found if found and found.reference == (entry.key, entry.id) else None

    def needed_part(self, entry: Entry) -> tuple[int, list[Fork]]:
        """Return the position up to which an entry's marks and children need it, which is its start if none does.

        It reads the listed children, the deepest first, until one exists, and also returns those that are gone.
        """
        needed, gone = max((x.position for x in entry.marks if not x.is_transient), default=entry.start), list[Fork]()
        for fork in reversed(entry.children or ()):
            if fork[0] <= needed:
                break
            if self.find_child(entry, fork):
                return fork[0], gone
            gone.append(fork)
        return needed, gone

    def climb(self, entry: Entry, known: Sequence[Step] = ()) -> list[Step]:
        """Return the path from the root to an entry's end, or an empty one if the link to some parent is broken.

        It reads parents only until it meets the `known` path.
        """
        path, depths = [Step(entry, entry.stop)], {step.entry.id: depth for depth, step in enumerate(known)}
        while (child := path[-1].entry).parent_key:
            if child.id in depths:
                return [*known[: depths[child.id]], *reversed(path)]
            parent = self.find(child.parent_key)
            if (
                not parent
                or not parent.start < child.start <= parent.stop
                or parent.key_of_child(child.fork) != child.key
            ):
                return []
            path.append(Step(parent, child.start))
        return path[::-1]

    def match(self, root: str, tokens: bytes, fresh_from: float = math.inf) -> list[Step]:
        """Return the path of the longest stored prefix of `tokens`. See `walk`."""
        self.walk(root, tokens, path := list[Step](), fresh_from)
        return path

    def walk(self, root: str, tokens: bytes, path: list[Step], fresh_from: float = math.inf) -> None:
        """Fill in the empty `path`, which keeps what was found if an error is raised.

        On a remote store most of it may be copies, from this process's memory or from routes. Only leaves are evicted,
        so only the last few are checked. A copy may name a frame that has been replaced since.

        Args:
            fresh_from: No entry past this position is a copy.
        """
        if self.backend.is_remote:
            return self._skip(root, tokens, path, fresh_from)
        while _follow(root, tokens, path, self.find) and self._was_merged(path[-1]):
            path.clear()
        return None

    def _was_merged(self, last: Step) -> bool:
        """Whether the walk stopped only because the next entry has just been merged into an earlier one."""
        if last.stop < last.entry.stop or not last.entry.is_mergeable:
            return False
        current = self.find(last.entry.key, last.entry.id)
        return current is None or current.links != last.entry.links

    def _skip(self, root: str, tokens: bytes, path: list[Step], fresh_from: float) -> None:
        """Extend `path` in a few round trips: guess it from copies and routes, then read what may have changed."""
        guess, records = _follow(root, tokens, [], self._copies.get), dict[str, bytes | None]()

        def read(keys: Sequence[str]) -> bool:
            """Read the records under these keys, and return whether the epoch is still that of the copies."""
            *found, counted = self.backend.read_many([*(ENTRIES + key for key in keys), routes.EPOCH])
            records.update(zip(keys, found, strict=True))
            return self._in_epoch(routes.epoch_in(counted))

        def find(key: str) -> Entry | None:
            return self._seen(key, records[key]) if key in records else copies.get(key)

        copies, listed, trusted = {entry.key: entry for entry, _ in guess}, list[str](), True
        if len(tokens) // TOKEN_BYTES - length_of(guess) > routes.SHORT:
            loaded, epoch = self._routes.load(root, tokens, length_of(guess))
            trusted, listed = self._in_epoch(epoch) or not guess, loaded.keys
            copies = {entry.key: entry for entry in loaded.copies} | copies
        last = sorted(copies.values(), key=lambda entry: entry.start)
        checked = last[-_CHECKED_ENTRIES:] if any(entry.lacks for entry in last) else last[-_ALWAYS_CHECKED:]
        checked += [entry for entry in last if entry.checkpoints or entry.stop > fresh_from]
        guess = _follow(root, tokens, [], copies.get)
        trusted &= read(
            list(dict.fromkeys([*listed, *(entry.key for entry in checked), next_key(root, guess, tokens)]))
        )
        kept = {entry.id for key in list(records) if (entry := find(key))}
        if not trusted or any(entry.id not in kept for entry in checked):  # The guess is stale: read all of it.
            fresh_from = 0
            read([key for key in copies if key not in records])
        for key in copies.keys() - records.keys():
            self._copies.set(key, copies[key])
        _follow(root, tokens, path, lambda key: find(key) if key in records or key in copies else self.find(key))
        self._read_windows(path, copies.keys() - records.keys())
        if fresh_from < math.inf:
            self._routes.doubt(root, tokens, int(fresh_from))
            try:
                self._routes.remove(root, tokens, length_of(path), last[-1].stop if last else 0)
            except StoreError as error:
                _log.debug("Some stale routes were not removed: %s", error)

    def _read_windows(self, path: list[Step], copied: Collection[str]) -> None:
        """Read afresh the `copied` entries under the windows of a path's last checkpoint, as a copy may lack rows."""
        last = next((each for _, each in checkpoints_on(path)), None)
        if not last or last.first is None:
            return
        under = {x.key: at for at, (x, stop) in enumerate(cut(path, last.position)) if stop > last.first}
        keys = [key for key in under if key in copied]
        for key, record in zip(keys, self.backend.read_many([ENTRIES + x for x in keys]) if keys else (), strict=True):
            (old, stop), entry = path[under[key]], self._seen(key, record)
            if entry and entry.id == old.id and entry.agrees_with(old, stop):
                path[under[key]] = Step(entry, stop)

    def _in_epoch(self, epoch: int) -> bool:
        """Return whether the store's epoch is still that of this process's copies, and forget them if it is not."""
        same, self._epoch[0] = epoch == self._epoch[0], epoch
        if not same:
            self._copies.clear()
        return same

    def note_break(self) -> None:
        """Make every process stop trusting its copies, after an entry that may have had children was removed."""
        if self.backend.is_remote:
            self.backend.update(routes.EPOCH, lambda record: seal([routes.epoch_in(record) + 1]))

    def lacks_routes(self, root: str, tokens: bytes) -> bool:
        return self.backend.is_remote and bool(self._routes.missing(root, tokens))

    def doubt_routes(self, root: str, tokens: bytes, start: int) -> None:
        self._routes.doubt(root, tokens, start)

    def forget_routes(self, root: str, tokens: bytes, start: int) -> None:
        """Remove the routes that lead to a path's tokens from position `start` on, after those have been erased."""
        if self.backend.is_remote:
            self._routes.doubt(root, tokens, start)
            self._routes.remove(root, tokens, start, len(tokens) // TOKEN_BYTES)

    def write_routes(self, root: str, tokens: bytes) -> None:
        if self.lacks_routes(root, tokens):
            path = self.match(root, tokens)
            self._routes.write(
                self._routes.missing(root, tokens[: length_of(path) * TOKEN_BYTES]), path, self._epoch[0]
            )

    def add(self, entry: Entry) -> bool:
        """Insert an entry. Returns False if another writer took its key first. A damaged record is overwritten."""

        def claim(old: bytes | None) -> bytes | None:
            other = Entry.from_record(old)
            return old if other and other.key == entry.key else entry.to_record()

        # Compare frame names, not whole records. If the reply to our write was lost, a reader may have recorded a visit
        # in the entry before we read it back.
        holder = self._seen(entry.key, self.backend.update(ENTRIES + entry.key, claim))
        return holder is not None and holder.blob == entry.blob

    def change(self, key: str, id_: str, change: Callable[[Entry], Entry | None]) -> Entry | None:
        """Apply `change` to an entry if it still exists, and return the result. A result of None removes the entry."""

        def apply(record: bytes | None) -> bytes | None:
            current = Entry.from_record(record)
            if current is None or current.id != id_:
                return record
            changed = change(current)
            return changed and changed.to_record()

        result = self._seen(key, self.backend.update(ENTRIES + key, apply))
        return result if result and result.id == id_ else None

    def add_marks(self, entry: Entry, marks: Sequence[Mark]) -> Entry | None:
        """Add marks to an entry, except where a merge has changed its tokens, and return the result."""

        def add(current: Entry) -> Entry:
            return current.with_marks(mark for mark in marks if current.agrees_with(entry, mark.position))

        return self.change(entry.key, entry.id, add)

    def touch(self, entry: Entry, visits: int = 1) -> None:
        """Record a use of an entry."""
        now = self.clock()
        self.change(entry.key, entry.id, lambda e: e._replace(used=max(e.used, now), visits=e.visits + visits))

    def refresh(self, path: Sequence[Step], ttl: float) -> None:
        """Keep a path's entries from expiring.

        A hit records its time only in the last entry, so the others are touched once a sixteenth of `ttl` has passed.
        """
        due = [entry for entry, _ in path if self.clock() - entry.used > ttl / 16]
        self.backend.together([functools.partial(self.touch, entry, visits=0) for entry in due])

    def swap(self, entry: Entry, new: Entry | None) -> bool:
        """Replace an entry, or with None remove it. Returns False if it has changed since it was read."""
        self._copies.set(entry.key, None)
        return self.backend.swap(ENTRIES + entry.key, entry.to_record(), new.to_record() if new else None)

    def remove_unchanged(self, entry: Entry) -> bool:
        return self.swap(entry, None)

    def survey(self) -> Survey:
        return Survey(self.backend, self.clock())
