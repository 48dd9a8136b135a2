"""Keeping a store within its cap, and free of what nothing refers to."""

import time
from collections.abc import Callable, Iterable, Sequence

from kvdelta.store import anchors, eviction
from kvdelta.store.chunks import CHUNKS, LOW_WATER, ChunkStorage, save_chunk, written_at
from kvdelta.store.entry import Checkpoint, Entry
from kvdelta.store.eviction import POLICIES, footprint
from kvdelta.store.settings import Settings, Usage
from kvdelta.store.trie import Survey, Trie

LEASE_SECONDS = 600  # How long a writer may take over one step, and so how long a killed one's traces are kept.


def named(blob: str) -> Callable[[Checkpoint], bool]:
    return lambda checkpoint: checkpoint.blob == blob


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
        excess = held - LOW_WATER * settings.max_bytes if held > settings.max_bytes else 0
        thinned = self._thin(survey, excess)
        if ages := bool(settings.ladder) and excess > thinned:
            self._age(settings, excess - thinned)
        if ages or thinned:
            counted, survey = self.usage.read()[0], self._trie.survey()
        freed: list[Entry] = []

        def forget(entry: Entry) -> None:
            freed.append(entry)
            self._delete(entry.blobs)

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
        removed: list[Entry] = []

        def remove(current: Entry) -> Entry | None:
            removed[:] = [current] if current.blob == entry.blob else []
            return None if removed else current

        if self._trie.change(entry.key, entry.id, remove) is not None or not removed:
            return False
        self._delete(removed[0].blobs)
        self.usage.add(-footprint(removed[0]))
        return True

    def replace(self, entry: Entry, blob: bytes) -> Entry | None:
        """One compare-and-swap changes an entry's frame for one that needs no reference. None if it had changed."""
        new = save_chunk(self._storage, blob, entry._replace(reference=None))

        def swap(current: Entry) -> Entry:
            kept = [each for each in current.checkpoints or () if each.position <= new.stop] or None
            usage = {name: getattr(current, name) for name in ("used", "visits", "leases")}
            return new._replace(checkpoints=kept, **usage) if current.blob == entry.blob else current

        result, growth = self.amend(entry, swap, [new.blob])
        if growth:
            self.usage.add(growth)
        return result if result and result.blob == new.blob else None

    def amend(
        self, entry: Entry, change: Callable[[Entry], Entry], offered: Sequence[str] = ()
    ) -> tuple[Entry | None, int]:
        """Change an entry, and delete the frames, among its own and those `offered` to it, that it then does not name.

        Returns what it then is, and by how many bytes it grew. The caller adds those to `usage`.
        """
        before: list[Entry] = []

        def remembering(current: Entry) -> Entry:
            before[:] = [current]
            return change(current)

        after = self._trie.change(entry.key, entry.id, remembering)
        if after is None:
            self._delete(offered)
            return None, 0
        self._delete({*before[0].blobs, *offered} - set(after.blobs))
        return after, footprint(after) - footprint(before[0])

    def drop_checkpoints(self, entry: Entry, unwanted: Callable[[Checkpoint], bool]) -> int:
        """Returns the bytes freed. The caller takes those off `usage`."""

        def without(current: Entry) -> Entry:
            return current._replace(checkpoints=[c for c in current.checkpoints or () if not unwanted(c)] or None)

        return -self.amend(entry, without)[1]

    def _delete(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            self._storage.delete(blob)

    def _thin(self, survey: Survey, excess: float) -> int:
        """Before any rows go: remove, oldest first, the checkpoints that a later turn has gone on from."""
        if excess <= 0:
            return 0
        newest: dict[str, float] = {}  # When the last checkpoint in an entry or below it was written.
        passed = []
        for entry in reversed(survey.reachable):
            own, children = entry.checkpoints or [], survey.children[entry.id]
            newest[entry.id] = max([0.0, *(c.written for c in own), *(newest[child.id] for child in children)])
            for each in own:
                deeper = [c.written for c in own if c.position > each.position]
                deeper += [newest[child.id] for child in children if child.start >= each.position]
                if not each.branch and max(deeper, default=0) > each.written:
                    passed.append((each, entry))
        freed = 0
        for each, entry in sorted(passed, key=lambda pair: (pair[0].written, pair[0].position)):
            if freed < excess:
                freed += self.drop_checkpoints(entry, named(each.blob))
        if freed:
            self.usage.add(-freed)
        return freed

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
        backend, wanted = (
            self._trie.backend,
            {CHUNKS + blob for entry in survey.entries.values() for blob in entry.blobs},
        )
        for name, record in survey.damaged:
            backend.swap(name, record, None)
        anchors.collect(backend, survey.entries, survey.began)
        abandoned = min(survey.began, time.time()) - LEASE_SECONDS
        for name in set(backend.blobs(CHUNKS)) - wanted:
            written = written_at(name.removeprefix(CHUNKS))
            if written is not None and written < abandoned:
                self._storage.delete(name.removeprefix(CHUNKS))
