"""Removing a conversation, down to the last token that it does not share."""

from kvdelta.codec import Codec
from kvdelta.store.entry import Entry
from kvdelta.store.eviction import footprint
from kvdelta.store.reader import Restoration
from kvdelta.store.shelves import Shelves
from kvdelta.store.trie import Survey, Trie, cut
from kvdelta.store.upkeep import Upkeep
from kvdelta.store.writer import shelve


class Removal:
    def __init__(self, codec: Codec, trie: Trie, shelves: Shelves, upkeep: Upkeep) -> None:
        self._codec, self._trie, self._shelves, self._upkeep = codec, trie, shelves, upkeep
        self.survey: Survey = trie.survey()
        self.tokens = 0

    def prune(self, id_: str, position: float) -> None:
        """Remove what leaves an entry at `position` or later, and then all that only led there."""
        entry, children = self.survey.entries.get(id_), self.survey.children
        if entry is None or all(other.id != id_ for other in self.survey.reachable):
            return
        for child in [child for child in children[entry.id] if child.start >= position]:
            self._drop(child)
        while not children[entry.id]:
            self._drop(entry)
            if not entry.parent_key:
                return
            entry = self.survey.entries[entry.parent_id]
        shared = max(child.start for child in children[entry.id])
        if shared < entry.stop:
            self._shorten(entry, shared)

    def _drop(self, top: Entry) -> None:
        for entry in reversed(list(self.survey.below([top]))):
            self._upkeep.discard(entry)
            self.tokens += entry.stop - entry.start
            del self.survey.entries[entry.id]
            if entry.parent_key:
                self.survey.children[entry.parent_id].remove(entry)

    def _shorten(self, entry: Entry, stop: int) -> None:
        """The shared rows keep their bits, so the chunks that were coded against them still decode."""
        restoration = Restoration(self._codec, self._shelves, cut(self.survey.path_to(entry), stop))
        fault, cache = restoration.decode(), restoration.result(to_resume=False)
        if fault and not fault.lasting:
            raise fault.error
        if fault or cache is None:  # Nothing below it could be restored either.
            self._drop(entry)
            return
        short = shelve(self._shelves, Codec().compress(cache, start=entry.start), entry)

        def replace(current: Entry) -> Entry:
            usage = {name: getattr(current, name) for name in ("used", "visits", "leases")}
            return short._replace(**usage) if current.blob == entry.blob else current

        result = self._trie.change(entry.key, entry.id, replace)
        replaced = result is not None and result.blob == short.blob
        self._shelves.delete(entry.blob if replaced else short.blob)
        if replaced:
            self._upkeep.usage.add(footprint(short) - footprint(entry))
            self.survey.entries[entry.id] = short
            if entry.parent_key:
                siblings = self.survey.children[entry.parent_id]
                siblings[siblings.index(entry)] = short
            self.tokens += entry.stop - stop
