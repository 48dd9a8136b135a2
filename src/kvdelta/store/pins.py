"""Pins, which keep a path from eviction, ageing and expiry.

A pin is a lease on each of the path's entries whose deadline never comes, so every release honours it. The deadline's
digits hold the pinned tokens' number and a hash of them, which tells one pin from another.
"""

import functools
from collections.abc import Sequence

import xxhash

from kvdelta.errors import StoreError
from kvdelta.store.entry import PINNED, TOKEN_BYTES, Entry, Step
from kvdelta.store.eviction import footprint
from kvdelta.store.trie import Trie, length_of

_HASH_BITS = 24
_MOST_PINNED = 0.9  # Of the cap.


def _pin_of(tokens: bytes) -> float:
    return PINNED + (len(tokens) // TOKEN_BYTES << _HASH_BITS | xxhash.xxh32_intdigest(tokens) % (1 << _HASH_BITS))


def _lengths(entry: Entry) -> dict[float, int]:
    return {pin: int(pin - PINNED) >> _HASH_BITS for pin in entry.leases or () if PINNED <= pin < 2 * PINNED}


def is_pinned_at(entry: Entry, position: int) -> bool:
    """Whether a pin ends there. Others may only pass through."""
    return position in _lengths(entry).values()


def lengths_on(path: Sequence[Step], tokens: bytes) -> list[int]:
    """Of the pins whose tokens are the first of `tokens`."""
    found = _lengths(path[0].entry) if path else {}
    return [length for pin, length in found.items() if _pin_of(tokens[: length * TOKEN_BYTES]) == pin]


def pin(trie: Trie, root: str, tokens: bytes, max_bytes: float) -> int:
    """Pin as many of the tokens as are stored, and return their number."""
    while path := trie.match(root, tokens, fresh_from=0):
        pinned = {entry.id: entry for entry in trie.survey().reachable if entry.is_pinned}
        if sum(map(footprint, (pinned | {entry.id: entry for entry, _ in path}).values())) > _MOST_PINNED * max_bytes:
            raise StoreError(
                f"Pins would take over {_MOST_PINNED:.0%} of the store's cap. Unpin some, or raise the cap."
            )
        own = _pin_of(tokens[: length_of(path) * TOKEN_BYTES])
        _change(trie, path, {own}, set())
        # An eviction or a merge may have come between.
        after = trie.match(root, tokens[: length_of(path) * TOKEN_BYTES], fresh_from=0)
        if length_of(after) == length_of(path) and all(own in (entry.leases or ()) for entry, _ in after):
            return length_of(path)
        _change(trie, after, set(), {own})
    return 0


def unpin(trie: Trie, root: str, tokens: bytes) -> int:
    """Remove the pins on these tokens and on their prefixes. Returns the length of the longest."""
    lengths = lengths_on(path := trie.match(root, tokens, fresh_from=0), tokens)
    _change(trie, path if lengths else [], set(), {_pin_of(tokens[: length * TOKEN_BYTES]) for length in lengths})
    return max(lengths, default=0)


def _change(trie: Trie, path: Sequence[Step], added: set[float], removed: set[float]) -> None:
    def change(entry: Entry) -> Entry:
        return entry._replace(leases=sorted({*(entry.leases or ()), *added} - removed) or None, used=trie.clock())

    trie.backend.together([functools.partial(trie.change, entry.key, entry.id, change) for entry, _ in path])
