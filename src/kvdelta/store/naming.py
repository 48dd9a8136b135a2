"""From an operator's name for a conversation to its paths, and from a path to its model and its namespace."""

import contextlib
from collections.abc import Sequence

from kvdelta.store import catalogue, sampling
from kvdelta.store.entry import Entry, Step, token_bytes, with_provenance
from kvdelta.store.reader import fetch_frame
from kvdelta.store.survey import Survey
from kvdelta.store.trie import cut, tokens_of
from kvdelta.store.writer import Parts

Located = tuple[list[Step], bytes]  # A path, and the tokens that were asked for, which may go on past it.


def by_id(survey: Survey, prefix: str) -> list[Located]:
    end = survey.named(prefix)
    path = cut(survey.path_to(end.entry), end.stop) if end else []
    return [(path, token_bytes(tokens_of(path)))] if path else []


def by_tokens(
    parts: Parts, survey: Survey, tokens: bytes, roots: Sequence[str], namespace: str | None
) -> list[Located]:
    """Under `roots`, and with a `namespace`, under every other model of that too."""
    paths = [parts.trie.match(root, tokens) for root in roots]
    for root in () if namespace is None else {top.parent_id for top in survey.tops}.difference(roots):
        path = parts.trie.match(root, tokens)
        if path and sampling.producer_in(namespace or "", root, parts.storage, path[0].entry):
            paths.append(path)
    return [(path, tokens) for path in paths if path]


class Owners:
    """Tells a path's model and namespace from its first entry. Either is None if the store has no record of it."""

    def __init__(self, parts: Parts, namespace: str) -> None:
        self._storage, self._namespace = parts.storage, namespace
        self._known: dict[str, tuple[str | None, str | None]] = {
            with_provenance(root, "exact"): (each.producer.name or None, each.namespace)
            for root, each in catalogue.every(parts.trie.backend).items()
        }

    def __call__(self, top: Entry) -> tuple[str | None, str | None]:
        if (root := with_provenance(top.parent_id, "exact")) not in self._known:
            self._known[root] = self._from_frame(top)
        return self._known[root]

    def _from_frame(self, top: Entry) -> tuple[str | None, str | None]:
        """Release 0.1 listed no models. A chunk names its own, and its root shows whether it is in this namespace."""
        with contextlib.suppress(*sampling.UNREADABLE):
            producer = fetch_frame(self._storage, top).header.contents.producer
            ours = sampling.producer_in(self._namespace, top.parent_id, self._storage, top)
            return (producer.name or None) if producer else None, self._namespace if ours else None
        return None, None
