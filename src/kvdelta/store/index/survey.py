"""`Survey`: a store's whole index, read into memory and linked into a tree."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import ENTRIES, TOKEN_BYTES, Entry, Step, pin_lease
from kvdelta.store.index import marks
from kvdelta.store.index.marks import PIN, UNNAMED, Mark


class Survey:
    """The entries that one scan of the index found. The scan is not atomic, so it can miss concurrent changes.

    Attributes:
        reachable: The entries that a look-up can reach, each before its children.
        children, dependants: By an entry's id: the entries that leave it, and the ids of the deltas against it.
    """

    def __init__(
        self, backend: Backend, now: float, parse: Callable[[bytes], Entry | None] = Entry.from_record
    ) -> None:
        self.began, self.index_bytes = now, 0
        self.entries: dict[str, Entry] = {}
        self.damaged: list[tuple[str, bytes]] = []
        by_parent: dict[str, list[Entry]] = defaultdict(list)
        for name, record in backend.scan(ENTRIES):
            entry = parse(record)
            if entry and entry.id and name == ENTRIES + entry.key:
                self.entries[entry.id] = entry
                self.index_bytes += len(name) + len(record)
                by_parent[entry.parent_id].append(entry)
            else:
                self.damaged.append((name, record))
        self.tops = [entry for entry in self.entries.values() if not entry.parent_key]
        self.children: dict[str, list[Entry]] = defaultdict(list)
        self.dependants: dict[str, list[str]] = defaultdict(list)
        self._parents: dict[str, str] = {}
        self.reachable: list[Entry] = []
        for entry in self.below(self.tops):
            self.reachable.append(entry)
            for id_ in entry.link_ids:
                for child in by_parent.get(id_, ()):
                    if _leaves(child, entry) and child.id not in self._parents:
                        self._attach(child, entry)
            if entry.reference:
                self.dependants[entry.reference[1]].append(entry.id)

    def _attach(self, child: Entry, parent: Entry) -> None:
        self.children[parent.id].append(child)
        self._parents[child.id] = parent.id

    def parent(self, entry: Entry) -> Entry | None:
        return self.entries.get(self._parents.get(entry.id, ""))

    def is_reachable(self, entry: Entry) -> bool:
        return entry.id in self.entries and (not entry.parent_key or entry.id in self._parents)

    def replace(self, entry: Entry) -> None:
        """Note that an entry has changed."""
        self.entries[entry.id] = entry
        siblings = self.children[self._parents.get(entry.id, "")]
        siblings[:] = [entry if other.id == entry.id else other for other in siblings]

    def include(self, path: Sequence[Step]) -> None:
        """Note the entries of a path, which may be new."""
        for index, (entry, _) in enumerate(path):
            if index and entry.id not in self._parents:
                self._attach(entry, path[index - 1].entry)
            if self.entries.get(entry.id) != entry:
                self.replace(entry)

    def drop(self, entry: Entry) -> None:
        """Note that an entry has been removed."""
        del self.entries[entry.id]
        siblings = self.children[self._parents.get(entry.id, "")]
        siblings[:] = [other for other in siblings if other.id != entry.id]

    def below(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Yield these entries and their descendants, each before its children."""
        stack = list(entries)
        while stack:
            yield (entry := stack.pop())
            stack += self.children[entry.id]

    @property
    def leaves(self) -> list[Entry]:
        return [entry for entry in self.reachable if not self.children[entry.id]]

    def is_end(self, entry: Entry) -> bool:
        """Whether no child continues from an entry's last token."""
        return all(child.start < entry.stop for child in self.children[entry.id])

    def path_to(self, entry: Entry) -> list[Step]:
        path = [Step(entry, entry.stop)]
        while parent := self.parent(path[-1].entry):
            path.append(Step(parent, path[-1].entry.start))
        return path[::-1]

    def marks_in(self, entry: Entry) -> list[Mark]:
        """Return an entry's marks. Where none were recorded, they are inferred from the trie's shape.

        That is so throughout a store of version 1 or 2, and in a leaf that a crash has left without any.
        """
        recorded = entry.live_marks(self.began)
        if entry.children is not None and (recorded or self.children[entry.id] or entry.leased(self.began)):
            return recorded
        pins = {lease: length for lease, length in entry.pin_lengths.items() if entry.start < length <= entry.stop}
        if not (pins or self.is_end(entry)):
            return []
        path = self.path_to(entry)
        tokens = b"".join(each.tokens[: (stop - each.start) * TOKEN_BYTES] for each, stop in path)
        # The ids are those that earlier releases showed, and that their chats' transcripts hold.
        found = [Mark(entry.stop, entry.end_id, UNNAMED, marks.digest_of(tokens) + "+")] if self.is_end(entry) else []
        for lease, length in pins.items():
            if pin_lease(own := tokens[: length * TOKEN_BYTES]) == lease:
                mark = marks.unnamed(path[0].entry.parent_id, own)._replace(position=length, kind=PIN)
                found.append(mark._replace(id=entry.end_id) if length == entry.stop else mark)
        return sorted(found)


def _leaves(child: Entry, parent: Entry) -> bool:
    """Whether a child really branches off its parent. A killed merge leaves entries whose tokens the parent now has."""
    at = (child.start - parent.start) * TOKEN_BYTES
    inside = 0 < at <= len(parent.tokens) and (not parent.links or parent.link_at(child.start) == child.parent_id)
    return inside and parent.tokens[at : at + TOKEN_BYTES] != child.tokens[:TOKEN_BYTES]
