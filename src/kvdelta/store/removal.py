"""Removing a conversation from a store. Tokens that it shares with others stay, even if that means cutting a chunk."""

from collections.abc import Callable

from kvdelta.codec import Codec, encoder_of
from kvdelta.format.frame import Chunk
from kvdelta.store.entry import Entry
from kvdelta.store.recoding import Recoder


class Removal:
    def __init__(self, recoder: Recoder) -> None:
        self._recoder, self._survey = recoder, recoder.survey
        self.tokens = 0
        self.touched: set[str] = set()  # The ids of the entries that lost tokens.

    def prune(self, id_: str, position: float) -> None:
        """Remove the branches that leave an entry at `position` or later, and then the tokens that led only to them."""
        entry, children = self._survey.entries.get(id_), self._survey.children
        if entry is None or all(other.id != id_ for other in self._survey.reachable):
            return
        for child in [child for child in children[entry.id] if child.start >= position]:
            self._drop(child)
        while not children[entry.id]:
            self._drop(entry)
            if not entry.parent_key:
                return
            entry = self._survey.entries[entry.parent_id]
        shared = max(child.start for child in children[entry.id])
        if shared < entry.stop:
            self._shorten(entry, shared)

    def _drop(self, top: Entry) -> None:
        for id_ in reversed([entry.id for entry in self._survey.below([top])]):
            entry = self._survey.entries[id_]
            self._recoder.release(entry)
            self._until_done(entry, self._recoder.upkeep.discard)
            self._survey.drop(entry)
            self.touched.add(entry.id)
            self.tokens += entry.stop - entry.start

    def _shorten(self, entry: Entry, stop: int) -> None:
        self._recoder.release(entry)
        if (cache := self._recoder.restore(entry, stop)) is None:  # Nothing below it could be restored either.
            self._drop(entry)
            return
        blob = next(encoder_of(Codec()).chunk_frames(cache, [Chunk(entry.start, stop)]))
        if self._until_done(entry, lambda current: current.stop <= stop or self._recoder.replace(current, blob)):
            self.touched.add(entry.id)
            self.tokens += entry.stop - stop

    def _until_done(self, entry: Entry | None, change: Callable[[Entry], bool]) -> bool:
        """Retry `change`, which fails if the chunk has been coded again meanwhile. False if the chunk is gone."""
        while entry and not change(entry):
            entry = self._recoder.trie.find(entry.key, entry.id)
        return entry is not None
