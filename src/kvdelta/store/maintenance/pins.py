"""Pins, which keep a path from eviction, ageing and expiry.

A pin is a mark at the path's end, and a lease on each of its entries whose deadline never comes.
"""

import functools
from collections.abc import Collection, Sequence

from kvdelta.errors import StoreError
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import Entry, Step, pin_lease
from kvdelta.store.index import directory, marks
from kvdelta.store.index.directory import Place
from kvdelta.store.index.marks import PIN, UNNAMED, Mark
from kvdelta.store.index.settings import Usage
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import Trie, bytes_of, cut
from kvdelta.store.maintenance.eviction import footprint

_MOST_PINNED = 0.9  # The share of the cap that pins may take.
_ATTEMPTS = 20


def _pinned(backend: Backend) -> Usage:
    return Usage(backend, "pinned")


def recount(backend: Backend, survey: Survey) -> None:
    """Correct the running count of the bytes that are pinned."""
    count = _pinned(backend)
    if error := sum(footprint(entry) for entry in survey.reachable if entry.is_pinned) - count.read()[0]:
        count.add(error)


def pin(trie: Trie, root: str, tokens: bytes, max_bytes: float, like: Mark | None = None) -> int:
    """Pin as many of the tokens as are stored, and return their number.

    The pin takes the id and the digest of `like`. Without that, it takes the id of a conversation that ends with it.
    """
    for _ in range(_ATTEMPTS):
        if not (path := trie.match(root, tokens, fresh_from=0)):
            return 0
        _check_room(trie, path, max_bytes)
        (last, length), stored = path[-1], bytes_of(path)
        if like:
            mark = Mark(length, like.id, PIN, like.digest)
        else:
            ending = (each for each in last.marks if each.position == length and each.is_conversation)
            mark = Mark(length, next(ending, marks.unnamed(root, stored)).id, PIN, marks.digest_of(tokens))
        trie.add_marks(last, [mark])
        _change_leases(trie, path, {pin_lease(stored)}, set())
        # An eviction or a merge may have come between.
        after = trie.match(root, stored, fresh_from=0)
        if after and mark in after[-1].entry.marks and all(pin_lease(stored) in (x.leases or ()) for x, _ in after):
            directory.update(trie.backend, mark.id, [Place(mark.id, root, after[-1].entry.key)])
            return length
        _change_leases(trie, after, set(), {pin_lease(stored)})
    raise StoreError("The chunks of these tokens keep changing, so they could not be pinned. Run `gc`, and try again.")


def _check_room(trie: Trie, path: Sequence[Step], max_bytes: float) -> None:
    """Raise `StoreError` if pinning a path would take the pins over their share of the cap."""
    added = sum(footprint(entry) for entry, _ in path if not entry.is_pinned)

    def fits() -> bool:
        return not added or _pinned(trie.backend).read()[0] + added <= _MOST_PINNED * max_bytes

    if not fits():
        recount(trie.backend, trie.survey())
        if not fits():
            raise StoreError(
                f"Pins would take over {_MOST_PINNED:.0%} of the store's cap. Unpin some, or raise the cap."
            )


def remove(trie: Trie, path: Sequence[Step], pins: Collection[Mark], *, keeps_tokens: bool = False) -> None:
    """Undo pins that end on a freshly read path.

    Nothing is erased: a pin becomes a conversation if its tokens belong to no other, or always with `keeps_tokens`.
    """
    for mark in pins:
        own = cut(path, mark.position)
        if not (last := trie.find(own[-1].entry.key, own[-1].entry.id)):
            continue
        rest = last.without_marks(mark.__eq__)
        if not any(each.kind == PIN and each.position == mark.position for each in rest.marks):
            _change_leases(trie, own, set(), {pin_lease(bytes_of(own))})
        heirs = [mark._replace(kind=UNNAMED)] if keeps_tokens or trie.needed_part(rest)[0] < mark.position else []

        def unpin(entry: Entry, mark: Mark = mark, heirs: list[Mark] = heirs) -> Entry:
            return entry.without_marks(mark.__eq__).with_marks(heirs) if mark in entry.marks else entry

        after = trie.change(last.key, last.id, unpin)
        if after and all(each.id != mark.id for each in after.marks):
            directory.update(trie.backend, mark.id, removed_keys=[last.key])


def _change_leases(trie: Trie, path: Sequence[Step], added: set[float], removed: set[float]) -> None:
    """Add and remove leases on every entry of a path, and update the count of pinned bytes."""
    growth: dict[str, int] = {}  # The change in pinned bytes, by entry.

    def change(entry: Entry) -> Entry:
        new = entry._replace(leases=sorted({*(entry.leases or ()), *added} - removed) or None, used=trie.clock())
        growth[entry.id] = footprint(entry) * (new.is_pinned - entry.is_pinned)
        return new

    trie.backend.together([functools.partial(trie.change, entry.key, entry.id, change) for entry, _ in path])
    _pinned(trie.backend).add(sum(growth.values()))
