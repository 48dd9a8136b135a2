"""Finding a conversation by its id or its tokens, and removing, pinning or unpinning it."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kvdelta.codec import Codec
from kvdelta.store.auto import sampling
from kvdelta.store.entry import TOKEN_BYTES, Step, with_provenance
from kvdelta.store.index import catalogue, directory, marks
from kvdelta.store.index.directory import Place
from kvdelta.store.index.marking import Marking
from kvdelta.store.index.marks import NAMED, PIN, SHORTEST_ID, Mark
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import bytes_of, cut, marks_on
from kvdelta.store.maintenance import pins
from kvdelta.store.maintenance.recoding import Recoder
from kvdelta.store.maintenance.reconciling import reconcile
from kvdelta.store.maintenance.removal import Incomplete, Removal
from kvdelta.store.parts import Parts

_log = logging.getLogger(__name__)

_PASSES = 5


class Located(NamedTuple):
    """A mark, with the root and the path that lead to it."""

    root: str
    path: list[Step]  # It ends at the mark.
    mark: Mark


class Conversations:
    def __init__(self, codec: Codec, parts: Parts) -> None:
        self._recoder, self._parts, self._trie = Recoder(codec, parts), parts, parts.trie

    def by_id(self, prefixes: Collection[str], *, mends: bool = True) -> list[Located]:
        """Find the marks whose ids start with these prefixes. A prefix that several ids share finds none.

        The index is read whole only if the directory lacks an id or is out of date.

        Args:
            mends: Whether to correct the store's records in that case.
        """
        prefixes = [each.strip().lower() for each in prefixes if len(each.strip()) >= SHORTEST_ID]
        found, is_complete = self._in_directory(prefixes)
        if not is_complete or not all(any(x.mark.id.startswith(prefix) for x in found) for prefix in prefixes):
            found = self._in_survey(self._mended_survey() if mends else self._trie.survey(), tuple(prefixes))
            found += self._in_directory(prefixes)[0]  # A scan can miss what is being merged.
        matches = [{x.mark.id for x in found if x.mark.id.startswith(prefix)} for prefix in prefixes]
        return [each for each in found if {each.mark.id} in matches]

    def roots_in(self, namespace: str, tokens: bytes) -> list[str]:
        """Return the roots that may hold these tokens: one for each model, adapter, dtype and provenance."""
        listed, unlisted = catalogue.roots(self._trie.backend, namespace)
        walks = [functools.partial(self._trie.match, root, tokens[:TOKEN_BYTES]) for root in unlisted]
        return listed + [
            root
            for root, path in zip(unlisted, self._trie.backend.together(walks), strict=True)
            if path and sampling.producer_in(namespace, root, self._parts.storage, path[0].entry)
        ]

    def by_tokens(self, roots: Sequence[str], tokens: bytes) -> list[Located]:
        """Find the conversations and pins of just these tokens.

        The last token of a reply is sampled but never run, so `tokens` may end with that one or without it.
        """
        whole, run = marks.digest_of(tokens), marks.digest_of(tokens[:-TOKEN_BYTES])
        with_sampled = f"{run}+{int.from_bytes(tokens[-TOKEN_BYTES:], 'little')}"
        on_paths = [
            Located(root, cut(path, mark.position), mark)
            for root in dict.fromkeys(roots)
            for path in [self._trie.match(root, tokens, fresh_from=0)]
            for _, mark in marks_on(path)
        ]
        found = [
            each
            for each in on_paths
            if each.mark.digest == with_sampled
            or each.mark.digest.partition("+")[0] == whole
            or _is_pin_of(each.mark, len(tokens) // TOKEN_BYTES)
        ]
        if not any(each.mark.is_conversation for each in found):  # An earlier release did not record what was sampled.
            found += [each for each in on_paths if each.mark.digest == f"{run}+"]
        return found

    def remove(self, found: Sequence[Located]) -> int:
        """Remove these marks and the tokens that then belong to no mark, and return how many tokens that erased."""
        wanted = {(each.mark.id, each.mark.digest) for each in found}
        names = {each.mark.id for each in found if each.mark.kind == NAMED}

        def is_removed(mark: Mark) -> bool:
            return (mark.id, mark.digest) in wanted or (mark.kind == NAMED and mark.id in names)

        removal, ids = Removal(self._recoder, is_removed), tuple({id_ for id_, _ in wanted})
        if any(entry.children is None for each in found for entry, _ in each.path):
            self._mended_survey()  # An older release wrote to the store while it was being upgraded.
        for _ in range(_PASSES):
            for each in sorted(found, key=lambda each: -each.mark.position):
                removal.run(each.root, bytes_of(each.path))
            found, is_complete = self._in_directory(ids)
            if not is_complete:  # A lost chunk has cut off a part of it, or its last writer was killed.
                self._parts.upkeep.remove_orphans()
                found = self._in_survey(self._mended_survey(), ids) + self._in_directory(ids)[0]
            if not (found := [each for each in found if is_removed(each.mark)]):
                return removal.tokens
        raise Incomplete(f"{found[0].mark.position:,} tokens are left, since it is being written again. Try again.")

    def remove_replaced(self, marking: Marking, namespace: str = "") -> None:
        """Remove the earlier turns that a write has replaced.

        No chunk on the write's own path is coded again to cut off an old reply, since that would happen in every turn.
        """
        self._remove_at(marking.elsewhere, marking.is_replaced, marking.path)
        if marking.is_placed and (ids := marking.replaces):
            backend = self._trie.backend
            found = backend.together([functools.partial(directory.find, backend, id_) for id_ in ids])
            # An id from another namespace replaces nothing.
            roots = [marking.root, *(each.root for each in catalogue.in_namespace(backend, namespace))]
            models = {with_provenance(root, "exact") for root in roots}
            places = [x for each in found for x in each if with_provenance(x.root, "exact") in models]
            self._remove_at(places, lambda mark: mark.id in ids and mark.is_conversation, marking.path)

    def pin(self, found: Sequence[Located], max_bytes: float) -> int:
        """Pin the conversations that were found, and return the length of the longest."""
        wanted = [each for each in found if each.mark.is_conversation] or found
        return max((pins.pin(self._trie, x.root, bytes_of(x.path), max_bytes, x.mark) for x in wanted), default=0)

    def unpin(self, found: Sequence[Located]) -> int:
        """Undo the pins among the marks that were found, and return the length of the longest."""
        pinned = [each for each in found if each.mark.kind == PIN]
        for each in pinned:
            pins.remove(self._trie, each.path, [each.mark])
        return max((each.mark.position for each in pinned), default=0)

    def _remove_at(self, places: Sequence[Place], is_removed: Callable[[Mark], bool], kept: Sequence[Step]) -> None:
        removal = Removal(self._recoder, is_removed, uncut={entry.id for entry, _ in kept})
        for each in (x for place in places for x in self._at(place, kept) if is_removed(x.mark)):
            try:
                removal.run(each.root, bytes_of(each.path))
            except Incomplete as error:  # It stays recorded, and goes with its conversation or by eviction.
                _log.info("A replaced turn was not wholly removed: %s", error)

    def _in_directory(self, prefixes: Collection[str]) -> tuple[list[Located], bool]:
        """Return the marks that the directory leads to, and whether all its places for these ids were right."""
        at_places = [self._at(place) for prefix in prefixes for place in directory.find(self._trie.backend, prefix)]
        return [each for located in at_places for each in located], all(at_places)

    def _at(self, place: Place, known: Sequence[Step] = ()) -> list[Located]:
        """Find an id's marks in one entry, with their paths. The result is empty if the place is out of date."""
        entry = self._trie.find(place.key)
        own = [mark for mark in entry.marks if mark.id == place.id] if entry else []
        path = self._trie.climb(entry, known) if entry and own else []
        return [Located(path[0].entry.parent_id, cut(path, mark.position), mark) for mark in own] if path else []

    def _mended_survey(self) -> Survey:
        reconcile(self._trie, survey := self._trie.survey())
        return survey

    def _in_survey(self, survey: Survey, prefixes: tuple[str, ...]) -> list[Located]:
        return [
            Located(path[0].entry.parent_id, cut(path, mark.position), mark)
            for entry in survey.reachable
            for mark in survey.marks_in(survey.entries[entry.id])
            if not mark.is_transient and mark.id.startswith(prefixes)
            for path in [survey.path_to(survey.entries[entry.id])]
        ]


def _is_pin_of(mark: Mark, length: int) -> bool:
    return mark.kind == PIN and mark.position == length
