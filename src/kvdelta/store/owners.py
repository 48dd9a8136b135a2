"""From a path to its model and its namespace, for listings."""

import contextlib

from kvdelta.store import catalogue, sampling
from kvdelta.store.entry import Entry, with_provenance
from kvdelta.store.reader import fetch_frame
from kvdelta.store.writer import Parts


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
