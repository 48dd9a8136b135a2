"""An index of token runs, which finds stored chunks that a new one can be coded against as a delta (`sibling`).

The trie only finds conversations with the same prefix. Anchors find the same text at any position: an anchor is a run
of tokens whose hash is a multiple of 32, so the choice depends on the text alone.
"""

import hashlib
import math
from collections.abc import Collection
from typing import NamedTuple

from kvdelta.arrays import Array
from kvdelta.codec import alignment
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import Entry, token_array_of
from kvdelta.store.index.records import Time, parse, seal
from kvdelta.store.index.trie import Trie

_ANCHORS = "anchors/"
_SPACING, _PER_ENTRY = 32, 4


class _Anchor(NamedTuple):
    key: str  # The key and the id of the entry that it points at.
    id: str
    written: Time


def _names(root: str, tokens: Array) -> list[str]:
    hashes = alignment.grams(tokens)
    chosen = dict.fromkeys(hashes[hashes % _SPACING == 0].tolist())
    return [_ANCHORS + hashlib.sha256(f"{root} {gram}".encode()).hexdigest()[:32] for gram in chosen]


def publish(trie: Trie, root: str, entry: Entry) -> None:
    """Point up to `_PER_ENTRY` of a chunk's anchors, evenly spread, at its entry."""
    names, record = _names(root, token_array_of(entry.tokens)), seal(_Anchor(entry.key, entry.id, trie.clock()))
    for name in names[:: max(math.ceil(len(names) / _PER_ENTRY), 1)]:
        trie.backend.update(name, lambda _: record)


def withdraw(trie: Trie, root: str, entry: Entry) -> None:
    """Remove the anchors that point at an entry, after some of its tokens have been erased."""
    if entry.method and entry.method.takes_reference:
        for name in _names(root, token_array_of(entry.tokens)):
            if (anchor := parse(record := trie.backend.read(name), _Anchor)) and anchor.id == entry.id:
                trie.backend.swap(name, record, None)


def find(trie: Trie, root: str, tokens: Array) -> list[Entry]:
    """Return the entries that probably share a run of tokens with these."""
    found = filter(None, (parse(trie.backend.read(name), _Anchor) for name in _names(root, tokens)))
    named = dict.fromkeys((anchor.key, anchor.id) for anchor in found)
    return [entry for key, id_ in named if (entry := trie.find(key, id_))]


def collect(backend: Backend, kept: Collection[str], before: float) -> None:
    """Remove damaged anchors, and those written earlier than `before` whose entry's id is not in `kept`."""
    for name, record in list(backend.scan(_ANCHORS)):
        anchor = parse(record, _Anchor)
        if not anchor or (anchor.id not in kept and anchor.written < before):
            backend.swap(name, record, None)
