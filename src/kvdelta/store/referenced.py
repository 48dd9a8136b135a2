"""The short chunks that deltas refer to, which must not be merged. An entry does not know its own dependants."""

from collections.abc import Sequence

from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import Entry, seal, unseal
from kvdelta.store.trie import Trie

_REFERENCED = "referenced"


def add(trie: Trie, entry: Entry) -> None:
    """Before a delta is written against `entry`. Until a store's first merge there is no list to add it to."""

    def change(record: bytes | None) -> bytes | None:
        return seal([sorted({*opened[0][0], entry.id})]) if (opened := unseal(record)) else record

    if entry.is_mergeable:
        trie.backend.update(_REFERENCED, change)


def among(trie: Trie, storage: ChunkStorage, entries: Sequence[Entry]) -> bool:
    """The first call on a store reads its whole index, once release 0.1 has been shut out of it."""
    storage.require_version(2)
    if not (opened := unseal(trie.backend.read(_REFERENCED))):
        survey = trie.survey()
        ids = [id_ for id_ in survey.dependants if id_ in survey.entries and survey.entries[id_].is_mergeable]
        opened = unseal(trie.backend.update(_REFERENCED, lambda record: record if unseal(record) else seal([ids])))
    return not {entry.id for entry in entries}.isdisjoint(opened[0][0] if opened else ())
