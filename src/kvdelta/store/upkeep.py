"""Keeping a store within its cap, and free of what nothing refers to."""

import time
from collections.abc import Callable

from kvdelta.store import anchors, eviction
from kvdelta.store.chunks import CHUNKS, LOW_WATER, ChunkStorage, save_chunk, written_at
from kvdelta.store.entry import Entry
from kvdelta.store.eviction import POLICIES, footprint
from kvdelta.store.settings import Settings, Usage
from kvdelta.store.trie import Survey, Trie

LEASE_SECONDS = 600  # How long a writer may take over one step, and so how long a killed one's traces are kept.


class Upkeep:
    def __init__(self, trie: Trie, storage: ChunkStorage, age: Callable[[Settings, float], None]) -> None:
        """`age` is asked to save some bytes before any are evicted."""
        self._age = age
        self._trie, self._storage, self.usage = trie, storage, Usage(trie.backend)

    def sweep_if_due(self, settings: Settings, total: float, swept: float) -> None:
        """`total` and `swept` are the usage record's."""
        if total > settings.max_bytes or self._trie.clock() - swept > min(settings.ttl / 4, 86400):
            self.sweep(settings)

    def sweep(self, settings: Settings) -> int:
        """Evict, expire, collect garbage and count again. Returns the bytes freed."""
        settings.check_known()
        counted, survey = self.usage.read()[0], self._trie.survey()
        held = sum(map(footprint, survey.entries.values()))
        if settings.ladder and held > settings.max_bytes:
            self._age(settings, held - LOW_WATER * settings.max_bytes)
            counted, survey = self.usage.read()[0], self._trie.survey()
        freed: list[Entry] = []

        def forget(entry: Entry) -> None:
            freed.append(entry)
            self._storage.delete(entry.blob)

        for orphan in self._orphans(survey):
            if self._trie.remove_unchanged(orphan):
                forget(orphan)
        before = sum(map(footprint, survey.entries.values()))
        total = before - sum(map(footprint, freed))
        excess = total - LOW_WATER * settings.max_bytes if total > settings.max_bytes else 0
        eviction.evict(self._trie, survey, POLICIES[settings.policy], excess, settings.ttl, forget)
        self._collect(survey)
        size = sum(map(footprint, freed))
        self.usage.add(before - size - counted, swept=survey.began)
        return held - before + size

    def discard(self, entry: Entry) -> bool:
        """Remove an entry whatever its use, unless its chunk has been replaced meanwhile."""
        found: list[bool] = []

        def remove(current: Entry) -> Entry | None:
            found[:] = [current.blob == entry.blob]
            return None if found[0] else current

        removed = self._trie.change(entry.key, entry.id, remove) is None and found == [True]
        if removed:
            self._storage.delete(entry.blob)
            self.usage.add(-footprint(entry))
        return removed

    def replace(self, entry: Entry, blob: bytes) -> Entry | None:
        """One compare-and-swap changes an entry's frame for one that needs no reference. None if it had changed."""
        new = save_chunk(self._storage, blob, entry._replace(reference=None))

        def swap(current: Entry) -> Entry:
            usage = {name: getattr(current, name) for name in ("used", "visits", "leases")}
            return new._replace(**usage) if current.blob == entry.blob else current

        result = self._trie.change(entry.key, entry.id, swap)
        replaced = result is not None and result.blob == new.blob
        self._storage.delete(entry.blob if replaced else new.blob)
        if replaced:
            self.usage.add(footprint(new) - footprint(entry))
        return new if replaced else None

    def _orphans(self, survey: Survey) -> list[Entry]:
        """Entries below a chunk that was lost. A survey can miss a new parent, so each is looked for again."""
        reachable = {entry.id for entry in survey.reachable}
        attached = {child.id for children in survey.children.values() for child in children}
        tops = []
        for entry in survey.entries.values():
            if entry.id not in reachable and entry.id not in attached:
                parent = self._trie.change(entry.parent_key, entry.parent_id, lambda current: current)
                if parent is None or entry.start > parent.stop:
                    tops.append(entry)
        return list(survey.below(tops))

    def _collect(self, survey: Survey) -> None:
        backend, wanted = self._trie.backend, {CHUNKS + entry.blob for entry in survey.entries.values()}
        for name, record in survey.damaged:
            backend.swap(name, record, None)
        anchors.collect(backend, survey.entries, survey.began)
        abandoned = min(survey.began, time.time()) - LEASE_SECONDS
        for name in set(backend.blobs(CHUNKS)) - wanted:
            written = written_at(name.removeprefix(CHUNKS))
            if written is not None and written < abandoned:
                self._storage.delete(name.removeprefix(CHUNKS))
