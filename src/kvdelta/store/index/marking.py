"""Recording the conversation that a write belongs to, and moving its mark on from where it ended before."""

import functools
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from kvdelta.store.entry import Entry, Step, with_provenance
from kvdelta.store.index import directory, replies
from kvdelta.store.index.directory import Place
from kvdelta.store.index.marks import NAMED, PIN, UNNAMED, Mark
from kvdelta.store.index.trie import Trie, cut, marks_on


class Marking:
    """The changes that one write makes to the marks.

    The write puts the mark in each chunk as it adds it, and takes it out of the one before when it releases that one's
    lease. So this costs no round trip of its own, and even a killed writer's chunks belong to their conversation.

    Args:
        replaces: The ids of the conversation's earlier turns, if the caller knows them.
        may_move: Otherwise, whether a write without a name may go on from the conversation of a given id.
        reply_from: If the write ends with a reply: where its prompt's last message ends.

    Attributes:
        elsewhere: Once it has finished: where a named conversation has older marks, which the write replaces.
        path: Once it has finished: the write's path.
        met_merge: Whether an entry was merged before its old marks were removed, so that they are now in another.
    """

    def __init__(
        self,
        trie: Trie,
        root: str,
        mark: Mark,
        replaces: Collection[str] = (),
        may_move: Callable[[str], bool] = lambda _: True,
        reply_from: int | None = None,
    ) -> None:
        self._trie, self.root, self._may_move, self._reply_from = trie, root, may_move, reply_from
        self.mark, self.replaces = mark, set(replaces) - {mark.id}
        self._left_behind = set[Mark]()  # Marks on the write's path that it moves on.
        self._end: Step | None = None  # Where the mark is now.
        self._placeholder, self.met_merge = "", False
        self.elsewhere, self.path = list[Place](), list[Step]()

    @property
    def is_placed(self) -> bool:
        return self._end is not None

    def begin(self) -> None:
        """Add a false place to a named conversation's directory record until `finish`.

        If the writer is killed, a removal then finds the record out of date, and reads the whole index.
        """
        if self.mark.kind == NAMED and not self._placeholder:
            self._placeholder = secrets.token_hex(8)
            directory.update(self._trie.backend, self.mark.id, [Place(self.mark.id, self.root, self._placeholder)])

    def follow(self, path: Sequence[Step]) -> None:
        """Note which marks on the stored prefix the write moves: its own, and that of the turn that it continues.

        Unless the caller has named that turn, it is the deepest conversation that has no name. Several end at one
        position if they had one prompt and their replies were left out. Then only one goes on, and the others stay.
        """
        found = [mark for _, mark in marks_on(path) if mark.is_conversation]
        self._left_behind.update(mark for mark in found if mark.id == self.mark.id or mark.id in self.replaces)
        is_another = self._reply_from is not None and replies.was_asked(path, self._reply_from)
        if self.mark.kind == UNNAMED and not self.replaces and not is_another:
            unnamed = [mark for mark in found if mark.kind == UNNAMED]
            deepest = max((mark.position for mark in unnamed), default=0)
            movable = [x for x in unnamed if x.position == deepest and self._may_move(x.id)]
            moved = self.mark.id if any(x.id == self.mark.id for x in movable) else min(movable, default=self.mark).id
            self._left_behind.update(x for x in movable if x.id == moved)

    def placed(self, end: Step) -> None:
        """Note that the mark has been put at the end of this step."""
        if self._end:
            self._left_behind.add(self.mark.at(self._end.stop))
        self._left_behind.discard(self.mark.at(end.stop))
        self._end = end

    def without_old_marks(self, entry: Entry) -> Entry:
        """Return an entry without the marks that the write moves, once its own mark has been placed."""
        return entry.without_marks(self._left_behind.__contains__) if self._end else entry

    def is_foreign(self, mark: Mark) -> bool:
        """Whether a mark is that of a pin, or of a conversation that this write neither continues nor replaces."""
        is_own = mark in self._left_behind or mark.id == self.mark.id or mark.id in self.replaces
        return mark.kind == PIN or (mark.is_conversation and not is_own)

    def finish(self, path: Sequence[Step], cleaned: Collection[str] = ()) -> None:
        """Remove the marks that were moved, and bring the directory up to date.

        Args:
            cleaned: The ids of the entries to which the caller applies `without_old_marks` itself.
        """
        trie, own, end = self._trie, self.mark.id, self._end
        self.path = list(path)
        holders = [entry for entry, _ in path if end and self._left_behind.intersection(entry.marks)]
        vacated: dict[str, set[str]] = {own: {self._placeholder}}  # The keys of the entries that each id leaves.
        for entry in holders:
            for id_ in {x.id for x in entry.marks} - {x.id for x in self.without_old_marks(entry).marks}:
                vacated.setdefault(id_, set()).add(entry.key)
        new = [Place(own, self.root, end.entry.key)] if end else []
        calls: list[Callable[[], Any]] = [
            functools.partial(directory.update, trie.backend, own, new, vacated.pop(own)),
            *(functools.partial(directory.update, trie.backend, id_, (), keys) for id_, keys in vacated.items()),
            *(functools.partial(self.remove_old_marks, entry) for entry in holders if entry.id not in cleaned),
        ]
        places = trie.backend.together(calls)[0]
        if end and self.mark.kind == NAMED:
            shares_entry = any(self.is_replaced(mark) for mark in self.without_old_marks(end.entry).marks)
            model = with_provenance(self.root, "exact")
            self.elsewhere = [
                each
                for each in places
                if with_provenance(each.root, "exact") == model and (shares_entry or each not in new)
            ]

    def is_replaced(self, mark: Mark) -> bool:
        """Whether a mark is that of the same named conversation, with other tokens."""
        return mark.id == self.mark.id and mark.is_conversation and mark.digest != self.mark.digest

    def record(self, path: Sequence[Step], position: int) -> None:
        """Place the mark on tokens that are stored already, as when a conversation has been copied."""
        *before, (entry, stop) = cut(path, position)
        new = self.mark.at(stop)
        self.follow([*before, Step(entry, stop)])
        if (marked := self._trie.add_marks(entry, [new])) and new in marked.marks:
            path = [*before, Step(marked, stop)]
            self.placed(path[-1])
            self.finish(path)

    def remove_old_marks(self, entry: Entry) -> None:
        """Take the marks that the write has moved out of a stored entry, and note it if that has been merged since."""
        if self.without_old_marks(entry) != entry:
            after = self._trie.change(entry.key, entry.id, self.without_old_marks)
            if after is None or after.links != entry.links:
                self.met_merge = True
