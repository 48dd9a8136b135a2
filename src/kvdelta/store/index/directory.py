"""The directory, which leads from a conversation's id to the entries that hold its marks, with no scan of the index.

It is only a hint. The marks are the truth, so whoever finds it out of date reads the whole index instead.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from kvdelta.store.backends.base import Backend
from kvdelta.store.index.marks import SHORTEST_ID
from kvdelta.store.index.records import seal, unseal

_CONVERSATIONS = "conversations/"


class Place(NamedTuple):
    """An entry that holds a mark of some conversation."""

    id: str
    root: str
    key: str  # The entry's key.


def _opened(record: bytes | None) -> list[Place]:
    return [Place(*each[: len(Place._fields)]) for each in opened[0]] if (opened := unseal(record)) else []


def find(backend: Backend, prefix: str) -> list[Place]:
    """Return the places of every id that starts with `prefix`."""
    if len(prefix) < SHORTEST_ID or not (prefix.isascii() and prefix.isalnum()):
        return []
    return [each for each in _opened(backend.read(_CONVERSATIONS + prefix[:SHORTEST_ID])) if each.id.startswith(prefix)]


def every(backend: Backend) -> set[Place]:
    return {place for _, record in backend.scan(_CONVERSATIONS) for place in _opened(record)}


def _change(backend: Backend, id_: str, change: Callable[[set[Place]], set[Place]]) -> list[Place]:
    def apply(record: bytes | None) -> bytes | None:
        places = change(set(_opened(record)))
        return seal(sorted(places)) if places else None

    return [each for each in _opened(backend.update(_CONVERSATIONS + id_[:SHORTEST_ID], apply)) if each.id == id_]


def update(backend: Backend, id_: str, added: Iterable[Place] = (), removed_keys: Collection[str] = ()) -> list[Place]:
    """Add and remove places of one id, and return all the places that it then has."""
    if new := set(added):
        backend.presume_absent(_CONVERSATIONS + id_[:SHORTEST_ID])
    return _change(backend, id_, lambda old: {x for x in old if x.id != id_ or x.key not in removed_keys} | new)


def move(backend: Backend, id_: str, old_keys: Collection[str], new_keys: Collection[str]) -> None:
    """Note that an id's marks have gone from some entries to others under the same root, or to none."""

    def change(places: set[Place]) -> set[Place]:
        left = {each for each in places if each.id == id_ and each.key in old_keys}
        return (places - left) | {each._replace(key=key) for each in left for key in new_keys}

    _change(backend, id_, change)
