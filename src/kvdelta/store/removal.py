"""Removing a conversation from a store. Tokens that it shares with others stay, even if that means cutting a chunk."""

import math
from collections.abc import Callable

from kvdelta.codec import Codec, encoder_of
from kvdelta.format.frame import Chunk
from kvdelta.store import anchors, routes
from kvdelta.store.entry import TOKEN_BYTES, Entry, Step, token_bytes
from kvdelta.store.recoding import Recoder
from kvdelta.store.survey import Survey
from kvdelta.store.trie import tokens_of
from kvdelta.store.writer import Parts


class Outdated(Exception):
    """An entry has been merged or removed since the survey, so the removal has to start again from a new one."""


class Removal:
    def __init__(self, recoder: Recoder, *, spares_pins: bool = False) -> None:
        self._recoder, self._survey, self._spares_pins = recoder, recoder.survey, spares_pins
        self.tokens = 0
        self.touched: set[str] = set()  # The ids of the entries that lost tokens.

    def prune(self, id_: str, position: float) -> None:
        """Remove the branches that leave an entry at `position` or later, and then the tokens that led only to them."""
        entry, children = self._survey.entries.get(id_), self._survey.children
        if entry is None or not self._survey.is_reachable(entry):
            return
        for child in [child for child in children[entry.id] if child.start >= position]:
            self._drop(child)
        while entry and not (self._spares_pins and entry.is_pinned):
            if children[entry.id]:
                if (shared := max(child.start for child in children[entry.id])) < entry.stop:
                    self._shorten(entry, shared)
                return
            self._drop(entry)
            entry = self._survey.parent(entry)

    def _drop(self, top: Entry) -> None:
        for id_ in reversed([entry.id for entry in self._survey.below([top])]):
            entry = self._survey.entries[id_]
            self._recoder.release(entry)
            self._until_done(entry, lambda current: self._recoder.upkeep.discard(current, is_leaf=True))
            self._survey.drop(entry)
            self.touched.add(entry.id)
            self.tokens += entry.stop - entry.start

    def _shorten(self, entry: Entry, stop: int) -> None:
        self._recoder.release(entry)
        if (cache := self._recoder.restore(entry, stop)) is None:
            path = self._survey.path_to(entry)
            if any(self._current(step.entry).blob != step.entry.blob for step in path):
                raise Outdated
            self._drop(entry)  # Nothing below it could be restored either.
            return
        blob = next(encoder_of(Codec()).chunk_frames(cache, [Chunk(entry.start, stop)]))
        self._until_done(entry, lambda current: current.stop <= stop or self._recoder.replace(current, blob))
        self.touched.add(entry.id)
        self.tokens += entry.stop - stop

    def _until_done(self, entry: Entry, change: Callable[[Entry], bool]) -> None:
        """Retry `change`, which fails if the chunk has been coded again meanwhile."""
        while not change(entry):
            entry = self._current(entry)

    def _current(self, entry: Entry) -> Entry:
        current = self._recoder.trie.find(entry.key, entry.id)
        if current is None or current.links != entry.links:
            raise Outdated
        return current


def remove_paths(codec: Codec, parts: Parts, find: Callable[[Survey], list[tuple[list[Step], bool]]]) -> int:
    """Erase the own tokens of the paths that `find` gives, each with whether what goes on from its end goes too."""
    recoder, tokens = Recoder(codec, parts), 0
    wanted = [(path[0].entry.parent_id, token_bytes(tokens_of(path)), shared) for path, shared in find(recoder.survey)]
    while True:
        removal = Removal(recoder)
        try:
            for root, own, shared in wanted:
                for entry, stop in parts.trie.match(root, own, fresh_from=0)[-1:]:
                    with_later = shared and stop * TOKEN_BYTES == len(own)
                    if entry.id not in recoder.survey.entries:
                        raise Outdated
                    if stop == entry.stop or with_later:
                        removal.prune(entry.id, stop if with_later else math.inf)
        except Outdated:
            recoder, tokens = Recoder(codec, parts), tokens + removal.tokens
            continue
        kept = [entry for entry in recoder.survey.entries.values() if entry.id not in removal.touched]
        anchors.collect(parts.trie.backend, {entry.id for entry in kept}, recoder.survey.began)
        routes.collect(parts.trie.backend, {entry.key for entry in kept})
        parts.trie.backend.scrub()
        return tokens + removal.tokens
