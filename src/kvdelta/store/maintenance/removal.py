"""Removing marks, and then the tokens that belong to no mark. Only the entries on and beside their path are read."""

import time
from collections.abc import Callable, Collection, Sequence

from kvdelta.errors import KVDeltaError, StoreError
from kvdelta.store.entry import Entry, Step
from kvdelta.store.index import anchors, directory
from kvdelta.store.index.marks import MERGE, PIN, WRITE, Mark, announces
from kvdelta.store.index.trie import bytes_of, cut, length_of, marks_on
from kvdelta.store.maintenance import pins
from kvdelta.store.maintenance.recoding import Recoder
from kvdelta.store.segments import DamagedPast

_ATTEMPTS = 50
_LAST_ATTEMPTS = 10  # These go ahead in the midst of a merge, which may have been killed.
_PAUSE_SECONDS = 0.05  # Between attempts, while a write is in the way.


class Incomplete(StoreError):
    """Some of a conversation's tokens could not be erased. It stays recorded, so it can be removed again."""


class _Outdated(Exception):
    """An entry has changed since the path was read, so the removal has to read it again."""


class _Busy(Exception):
    """A write or a merge is at work on tokens that would otherwise be erased."""


class Removal:
    """Removes the marks for which `is_removed` holds.

    A mark moves up to the parent before its entry goes, so a removal that is killed can be run again.

    Args:
        uncut: The ids of the entries that are not coded again to erase their ends. Those ends then belong to nobody,
            and go when the chunk is merged or when a conversation that passes through it is removed.

    Attributes:
        tokens: How many it has erased.
    """

    def __init__(self, recoder: Recoder, is_removed: Callable[[Mark], bool], uncut: Collection[str] = ()) -> None:
        self._recoder, self._trie, self._upkeep = recoder, recoder.trie, recoder.upkeep
        self._is_removed, self._uncut = is_removed, uncut
        self._vacated: dict[str, set[str]] = {}  # For each id, the keys of the entries that no longer hold it.
        self._waits_for_merges = True
        self.tokens = 0

    def run(self, root: str, tokens: bytes) -> None:
        """Remove the chosen marks from the path of these tokens. Raises `Incomplete` if some tokens must stay."""
        problem = "Other processes keep changing the conversation's chunks, and some are left. Try again."
        for attempt in range(_ATTEMPTS):
            self._waits_for_merges = attempt < _ATTEMPTS - _LAST_ATTEMPTS
            path = self._trie.match(root, tokens, fresh_from=0)
            try:
                self._trim(root, path)
                kept = self._cut_unowned_ends(root, tokens)
            except _Outdated:
                continue
            except _Busy as busy:
                problem = str(busy)
                time.sleep(_PAUSE_SECONDS)
                continue
            for id_, keys in self._vacated.items():
                directory.update(self._trie.backend, id_, removed_keys=keys)
            self._vacated.clear()
            self._trie.forget_routes(root, tokens, kept)
            return
        raise Incomplete(problem)

    def _trim(self, root: str, path: list[Step]) -> None:
        """Remove the marks from a path, from its end towards the root."""
        # In the midst of a merge, a mark may be in an entry that the path no longer leads through.
        live = (x for entry, _ in path if entry.id not in self._uncut for x in entry.live_marks(self._trie.clock()))
        if self._waits_for_merges and any(mark.kind == MERGE for mark in live):
            raise _Busy("The conversation's chunks are being merged, and some are left. Try again.")
        found = [mark for _, mark in marks_on(path) if self._is_removed(mark)]
        if any(mark.kind == PIN for mark in found):
            pins.remove(self._trie, path, [mark for mark in found if mark.kind == PIN], keeps_tokens=True)
            raise _Outdated
        path = cut(path, max((mark.position for mark in found), default=0))
        while path:
            entry, stop = path.pop()
            if removed := [mark for mark in entry.marks if mark.position <= stop and self._is_removed(mark)]:
                self._trim_entry(root, path, entry, removed)

    def _cut_unowned_ends(self, root: str, tokens: bytes) -> int:
        """Erase what replaced replies have left in the part of the path that stays, and return that part's length."""
        path = self._trie.match(root, tokens, fresh_from=0)
        for index, (entry, stop) in enumerate(path):
            if stop < entry.stop and entry.id not in self._uncut and not entry.is_being_written(self._trie.clock()):
                needed = self._trie.needed_part(entry)[0]
                if stop <= needed < entry.stop and not self._shorten(root, [*path[:index], Step(entry, needed)], ()):
                    raise _Outdated
                path[index] = Step(self._trie.find(entry.key, entry.id) or entry, stop)
        return length_of(path)

    def _trim_entry(self, root: str, before: list[Step], entry: Entry, removed: Sequence[Mark]) -> None:
        """Take marks out of an entry, and erase the tokens that no mark then needs. `before` leads to the entry."""
        live, cuts = entry.live_marks(self._trie.clock()), entry.id not in self._uncut
        if cuts and self._waits_for_merges and any(mark.kind == MERGE for mark in live):
            raise _Outdated
        rest = entry.without_marks(removed.__contains__)
        needed, gone = self._trie.needed_part(rest)
        for mark in removed:
            if all(other.id != mark.id for other in rest.marks):
                self._vacated.setdefault(mark.id, set()).add(entry.key)
        writes = [mark.position for mark in live if mark.kind == WRITE]
        if cuts and max(writes, default=0) > needed:
            raise _Busy(
                f"The first {entry.stop:,} tokens are left, since a write in flight builds on them. Try again when it "
                "has ended. A killed writer holds them for ten minutes."
            )
        needed = max([needed, *writes])
        if needed == entry.start:
            self._drop(root, before, entry, removed)
            return
        if cuts and needed < entry.stop:
            self._shorten(root, [*before, Step(entry, needed)], removed)
            raise _Outdated

        def unmark(current: Entry) -> Entry:
            if current == entry:  # Otherwise a writer may have added one of these children again.
                current = current.without_children(gone).keeping(lambda each: each.position <= needed)
            return current.without_marks(removed.__contains__)

        after, growth = self._upkeep.amend(entry, unmark)
        if growth:
            self._upkeep.usage.add(growth)
        if after is None or after.links != entry.links:
            raise _Outdated

    def _drop(self, root: str, before: list[Step], entry: Entry, removed: Sequence[Mark]) -> None:
        """Remove a whole entry, after moving the marks that are being removed up to its parent."""
        if before:
            parent, moved = before[-1].entry, [mark.at(entry.start) for mark in removed]

            def take_over(current: Entry) -> Entry:
                if current.links != parent.links:  # It has been merged, and may now hold another branch there.
                    return current
                # After a merge, the mark of the write that added the entry may still be here.
                return current.without_marks(lambda mark: announces(mark, entry.fork)).with_marks(moved)

            marked = self._trie.change(parent.key, parent.id, take_over)
            if marked is None or marked.links != parent.links:
                raise _Outdated
            before[-1] = Step(marked, entry.start)
        self._recoder.release(entry)
        if not self._upkeep.remove_leaf(entry):
            raise _Outdated
        anchors.withdraw(self._trie, root, entry)
        self.tokens += entry.stop - entry.start

    def _shorten(self, root: str, path: list[Step], removed: Sequence[Mark]) -> bool:
        """Code the path's last chunk again with only the tokens that the path uses. Returns whether it did."""
        entry, stop = path[-1]
        try:
            self._recoder.release(entry)
            cache = self._recoder.restore(path, entry.start)
            blob = None if cache is None else self._recoder.cut_frame(path, cache)
        except DamagedPast:
            blob = None
        except KVDeltaError as error:
            raise Incomplete(
                f"The first {entry.stop:,} tokens are left, since their last chunk is partly another conversation's "
                f"and cannot be decoded here. {error}"
            ) from error
        if blob is None:  # It is damaged, unless it has just been coded again or merged.
            fresh = self._trie.match(root, bytes_of(path), fresh_from=0)
            if [step.entry.blob for step in fresh] == [step.entry.blob for step in path]:
                self._upkeep.discard(entry)
            return False
        if not self._upkeep.replace(entry, blob, moved=[mark.at(min(mark.position, stop)) for mark in removed]):
            return False
        anchors.withdraw(self._trie, root, entry)
        self.tokens += entry.stop - stop
        return True
