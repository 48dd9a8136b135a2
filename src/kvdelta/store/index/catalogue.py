"""Which models each namespace has caches of. A root is only a hash, so listings and reasons for a miss need this."""

import functools
import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple, get_args

from kvdelta.cache import Producer, Provenance
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import TOKEN_BYTES, child_key, root_id
from kvdelta.store.index.records import seal, unseal
from kvdelta.store.index.trie import Trie

_MODELS = "models/"
_MOST_MODELS = 32  # A namespace's record lists this many of its latest models.
# The record of the other roots: those beyond that limit, and those from version 1 of the store, which listed none.
_UNLISTED = "unlisted"


class Listed(NamedTuple):
    """A model's place in a store: everything that its root is a hash of."""

    namespace: str
    producer: Producer
    provenance: Provenance
    adapters: list[str] | None = None  # The names of the active adapters, if they are known.

    @property
    def root(self) -> str:
        return root_id(self.namespace, self.producer, self.provenance)


def _name(namespace: str) -> str:
    return _MODELS + hashlib.sha256(namespace.encode(errors="surrogatepass")).hexdigest()[:32]


def _opened(record: bytes | None) -> list[Listed]:
    namespace, models, *_ = opened[0] if (opened := unseal(record)) else ("", [])
    return [Listed(namespace, Producer(*each[:4]), each[4], each[5]) for each in models]


def add(backend: Backend, new: Listed) -> None:
    """List a model in its namespace's record, unless it is listed already."""

    def change(record: bytes | None) -> bytes | None:
        listed = _opened(record)
        if new.root in [each.root for each in listed]:
            return record
        if len(listed) >= _MOST_MODELS:
            add_unlisted(backend, [listed[0].root])
        models = [[*vars(x.producer).values(), x.provenance, x.adapters] for x in [*listed, new][-_MOST_MODELS:]]
        return seal([new.namespace, models])

    backend.update(_name(new.namespace), change)


def _unlisted(record: bytes | None) -> set[str]:
    return set(opened[0][0]) if (opened := unseal(record)) else set()


def _change_unlisted(backend: Backend, added: Collection[str], removed: Collection[str] = ()) -> None:
    backend.update(_UNLISTED, lambda record: seal([sorted(_unlisted(record).union(added).difference(removed))]))


def add_unlisted(backend: Backend, new: Collection[str]) -> None:
    if new:
        _change_unlisted(backend, new)


def note_roots(backend: Backend, in_use: set[str]) -> None:
    """Make sure that `roots` can find each root that is in use, and forget the unlisted ones that are not."""
    before, wanted = _unlisted(backend.read(_UNLISTED)), in_use.difference(every(backend))
    if wanted != before:
        _change_unlisted(backend, wanted, before - in_use)


def roots(backend: Backend, namespace: str) -> tuple[list[str], list[str]]:
    """Return the roots that a namespace lists, and the unlisted ones, which may be of any namespace."""
    own, others = backend.read_many([_name(namespace), _UNLISTED])
    return [each.root for each in _opened(own)], sorted(_unlisted(others))


def every(backend: Backend) -> dict[str, Listed]:
    """Return the listed models of every namespace, by root."""
    return {each.root: each for _, record in backend.scan(_MODELS) for each in _opened(record)}


def in_namespace(backend: Backend, namespace: str) -> list[Listed]:
    return _opened(backend.read(_name(namespace)))


def explain(trie: Trie, asked: Sequence[Listed], tokens: bytes) -> str | None:
    """Return why the tokens missed, if another model of the namespace than the `asked` ones has their first token."""
    roots = {each.root for each in asked}
    others = [each for each in _opened(trie.backend.read(_name(asked[0].namespace))) if each.root not in roots]
    keys = [child_key(each.root, 0, tokens[:TOKEN_BYTES]) for each in others]
    found = trie.backend.together([functools.partial(trie.find, key) for key in keys])
    differences = [
        _difference(ours, theirs) for theirs, top in zip(others, found, strict=True) if top for ours in asked
    ]
    return f"the store has a cache that starts with the same token, but {min(differences)[1]}" if differences else None


def _difference(asked: Listed, stored: Listed) -> tuple[int, str]:
    """Describe how a stored model differs from the one asked for, with a rank that is lowest for the nearest miss."""
    ours, theirs = asked.producer, stored.producer
    if ours.same_as(theirs):
        worse = get_args(Provenance).index(stored.provenance)
        return 0, f"it is {stored.provenance}, which was not accepted" if worse else "it was not asked for"
    if (ours.identity, ours.dtype) == (theirs.identity, theirs.dtype):
        return 1, "it was computed under the RoPE of another length"
    if asked.adapters is not None and stored.adapters is not None and asked.adapters != stored.adapters:
        if ours.name == theirs.name:
            return 2, f"it was computed with {_adapters(stored.adapters)}, and this is with {_adapters(asked.adapters)}"
    elif ours.dtype != theirs.dtype and (ours.identity == theirs.identity or ours.name == theirs.name):
        return 3 if ours.identity == theirs.identity else 5, f"its dtype is {theirs.dtype}, and not {ours.dtype}"
    if ours.name == theirs.name:
        return 4, "the model's weights or settings were different then"
    return 6, f"it is from other weights, those of {theirs.name or 'a model with no name'}"


def _adapters(names: list[str]) -> str:
    return f"the adapter {' and '.join(names)}" if names else "no adapter"
