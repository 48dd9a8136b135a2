"""Sweeps, which keep a store within its cap, and the changes to entries that also delete frames or count bytes."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from kvdelta.store.chunks import CHUNKS, LOW_WATER, ChunkStorage, save_chunk, save_window_rows, written_at
from kvdelta.store.entry import Entry, WindowRows
from kvdelta.store.index import anchors, routes, windows
from kvdelta.store.index.marks import Mark
from kvdelta.store.index.settings import Settings, Usage
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import Trie
from kvdelta.store.maintenance import eviction
from kvdelta.store.maintenance.eviction import POLICIES, footprint
from kvdelta.store.maintenance.reconciling import reconcile
from kvdelta.store.maintenance.traffic import Traffic
from kvdelta.store.maintenance.worker import Worker

LEASE_SECONDS = 600  # How long a writer may take over one step, and so how long a killed one's traces are kept.
_HIGH_WATER = 1.05  # A write that takes the store past this multiple of its cap waits for the sweep.
_MOST_INHERITED = 8  # How many of the conversations that went through a lost chunk keep a mark on what is before it.


class Upkeep:
    def __init__(self, trie: Trie, storage: ChunkStorage, age: Callable[[Settings, float], None]) -> None:
        """A sweep calls `age(settings, excess)` to save some bytes before it evicts any."""
        self._age = age
        self._trie, self._storage, self.usage = trie, storage, Usage(trie.backend)
        self.worker, self.traffic = Worker(), Traffic(trie.backend)

    def sweep_if_due(self, settings: Settings, total: float, swept: float, then: Callable[[], None]) -> bool:
        """Sweep if the store's `total` bytes are over its cap, or if the last sweep, at time `swept`, was long ago.

        Returns True if the sweep goes on in the background, and only then calls `then`, when it has ended.
        """

        def is_old(when: float) -> bool:
            return self._trie.clock() - when > min(settings.ttl / 4, 86400)

        def sweep() -> None:
            now_held, last = self.usage.read()
            if now_held > settings.max_bytes or is_old(last):
                self.sweep(settings, thorough=is_old(last))

        def sweep_and_then() -> None:
            try:
                sweep()
            finally:
                then()

        if total <= settings.max_bytes and not is_old(swept):
            return False
        # Before the first sweep, the count may have been lost.
        if total <= _HIGH_WATER * settings.max_bytes and swept > 0 and threading.main_thread().is_alive():
            return self.worker.add("sweep", sweep_and_then)
        self.worker.wait()
        sweep()
        return False

    def sweep(self, settings: Settings, *, thorough: bool = True) -> int:
        """Remove old checkpoints, age, evict and expire as need be, and correct the count. Returns the bytes freed.

        It reads the index once and frees a twentieth of the cap, so it reads about 20 entries for each that it removes.

        Args:
            thorough: Also mend the record of conversations, and list every frame, to remove what killed writers left.
        """
        settings.check_known()
        counted, survey = self.usage.read()[0], self._trie.survey()
        if thorough:
            reconcile(self._trie, survey)
        held = sum(map(footprint, survey.entries.values()))
        excess = held - LOW_WATER * settings.max_bytes if held > settings.max_bytes else 0
        thinned = self._thin(survey, excess)
        survey = self._trie.survey() if thinned else survey
        thinned += self.drop_unneeded_windows(survey.reachable)
        if ages := bool(settings.ladder) and excess > thinned:
            self._age(settings, excess - thinned)
        if ages or thinned:
            counted, survey = self.usage.read()[0], self._trie.survey()
        freed = self._remove_orphans(survey)

        def forget(entry: Entry) -> None:
            freed.append(entry)
            self._delete(entry.blobs)

        before = sum(map(footprint, survey.entries.values()))
        total = before - sum(map(footprint, freed))
        excess = total - LOW_WATER * settings.max_bytes if total > settings.max_bytes else 0
        policy = POLICIES[settings.policy](self.traffic.read(survey.began), survey.began)
        eviction.evict(self._trie, survey, policy, excess, settings.ttl, forget)
        if thorough:
            self._collect(survey, freed)
        size = sum(map(footprint, freed))
        self.usage.add(before - size - counted, swept=survey.began if thorough else None)
        self._trie.backend.compact()
        return held - before + size

    def remove_orphans(self) -> None:
        """Remove the entries that no look-up can reach, as a sweep does."""
        self.usage.add(-sum(map(footprint, self._remove_orphans(self._trie.survey()))))

    def _remove_orphans(self, survey: Survey) -> list[Entry]:
        removed = list(filter(self._trie.remove_unchanged, self._orphans(survey)))
        reached = {blob for entry in survey.reachable for blob in entry.blobs} if removed else set()
        for orphan in removed:
            self._delete(set(orphan.blobs) - reached)  # A merged entry has taken over its members' checkpoints.
        return removed

    def remove_leaf(self, entry: Entry) -> bool:
        """Remove an entry that has no children, with its frames. Returns False if it has changed since it was read."""
        if not self._trie.remove_unchanged(entry):
            return False
        self._delete(entry.blobs)
        self.usage.add(-footprint(entry))
        return True

    def discard(self, entry: Entry) -> bool:
        """Remove a damaged entry whatever its use, unless its chunk has been replaced meanwhile.

        Its conversations then end in its parent.
        """
        removed: list[Entry] = []

        def remove(current: Entry) -> Entry | None:
            removed[:] = [current] if current.blob == entry.blob else []
            return None if removed else current

        if self._trie.change(entry.key, entry.id, remove) is not None or not removed:
            return False
        self._trie.note_break()
        self._delete(removed[0].blobs)
        self.usage.add(-footprint(removed[0]))
        if (parent := self._trie.find(removed[0].parent_key)) and parent.key_of_child(entry.fork) == entry.key:
            marks = [mark.at(entry.start) for mark in self._first_marks_below(removed[0])]
            self._trie.add_marks(parent, marks)
        return True

    def _first_marks_below(self, top: Entry) -> list[Mark]:
        """Return the marks of the first few conversations that end in an entry or below it."""
        marks, waiting = [mark for mark in top.marks if mark.is_conversation], [(top, x) for x in top.children or ()]
        while waiting and len(marks) < _MOST_INHERITED:
            if child := self._trie.find_child(*waiting.pop()):
                marks += [mark for mark in child.marks if mark.is_conversation]
                waiting += [(child, fork) for fork in child.children or ()]
        return marks

    def replace(self, entry: Entry, blob: bytes, moved: Sequence[Mark] | None = None) -> Entry | None:
        """Give an entry a frame that needs no reference, and return the new entry, or None if it had changed.

        Args:
            moved: For a frame with fewer tokens: the marks that move back to its end. Any change to the entry then
                counts, since a writer may have added a mark or a child to the part that goes.
        """
        new = save_chunk(self._storage, blob, entry._replace(reference=None))

        def swap(current: Entry) -> Entry:
            if current.blob != entry.blob or (moved is not None and current != entry):
                return current
            # A merge would put the exact rows back, under chunks that continue the quantised ones.
            if new.rung != entry.rung and new.reach is not None and current.is_being_merged(self._trie.clock()):
                return current
            usage = {name: getattr(current, name) for name in ("used", "visits", "leases", "parent_key", "dependants")}
            bare = new._replace(marks=(), children=None if current.children is None else (), **usage)
            bare = bare.with_attachments(current.attachments)
            return bare.with_marks([*current.marks, *(moved or ())]).with_children(current.children or ())

        result, growth = self.amend(entry, swap, [new.blob])
        if growth:
            self.usage.add(growth)
        return result if result and result.blob == new.blob else None

    def amend(
        self, entry: Entry, change: Callable[[Entry], Entry], offered: Sequence[str] = ()
    ) -> tuple[Entry | None, int]:
        """Change an entry, and delete any of its frames, or of the `offered` ones, that it then does not name.

        Returns the new entry, and by how many bytes it grew. The caller adds those bytes to `usage`.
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

    def detach(self, entry: Entry, blob: str) -> int:
        """Remove the checkpoint or the windows' rows whose frame has this name, and return the bytes freed."""
        freed = -self.amend(entry, lambda current: current.keeping(lambda each: each.blob != blob))[1]
        self.usage.add(-freed)
        return freed

    def replace_rows(self, entry: Entry, piece: WindowRows, blob: bytes) -> None:
        """Give some windows' rows another frame, unless they have been removed or replaced meanwhile."""
        new = save_window_rows(self._storage, blob)

        def swap(current: Entry) -> Entry:
            return current.with_attachments([*current.attachments, new]) if piece in current.windows else current

        self.usage.add(self.amend(entry, swap, [new.blob])[1])

    def drop_unneeded_windows(self, entries: Sequence[Entry]) -> int:
        """Remove from these entries the windows' rows that no checkpoint covers, and return the bytes freed."""
        unneeded, freed = {piece.blob for piece in windows.unneeded(entries, self._trie.find)}, 0
        for entry in entries:
            if unneeded.intersection(entry.blobs):
                freed -= self.amend(entry, lambda current: current.keeping(lambda x: x.blob not in unneeded))[1]
        if freed:
            self.usage.add(-freed)
        return freed

    def _delete(self, blobs: Iterable[str]) -> None:
        for blob in blobs:
            self._storage.delete(blob)

    def _thin(self, survey: Survey, excess: float) -> int:
        """Free up to `excess` bytes by removing the checkpoints that later turns have passed, the oldest first."""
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
                is_an_end = any(mark.position == each.position for mark in entry.marks)
                if not (each.branch or is_an_end or entry.is_pinned) and max(deeper, default=0) > each.written:
                    passed.append((each, entry))
        freed = 0
        for each, entry in sorted(passed, key=lambda pair: (pair[0].written, pair[0].position)):
            if freed < excess:
                freed += self.detach(entry, each.blob)
        return freed

    def _orphans(self, survey: Survey) -> list[Entry]:
        """Return the unreachable entries: those below a chunk that was lost, and those that a killed merge left.

        A scan can miss a parent that is being written or merged. So they must be orphans in a second one too.
        """
        found = [entry for entry in survey.entries.values() if not survey.is_reachable(entry)]
        if not (found := [entry for entry in found if not entry.leased(survey.began) or entry.is_pinned]):
            return []
        again = self._trie.survey()
        still = (entry for entry in found if again.entries.get(entry.id) == entry and not again.is_reachable(entry))
        return sorted(still, key=lambda entry: entry.start)

    def _collect(self, survey: Survey, freed: Sequence[Entry]) -> None:
        """Remove damaged records, stale anchors and routes, and the frames that killed writers left."""
        backend = self._trie.backend
        for name, record in survey.damaged:
            backend.swap(name, record, None)
        anchors.collect(backend, survey.entries, survey.began)
        routes.collect(backend, {entry.key for entry in survey.entries.values()} - {entry.key for entry in freed})
        abandoned = min(survey.began, time.time()) - LEASE_SECONDS
        names = (name.removeprefix(CHUNKS) for name in backend.blobs(CHUNKS))
        unwanted = {name for name in names if (written_at(name) or abandoned) < abandoned} - _blobs_in(survey)
        if unwanted:  # A scan can miss a checkpoint that a merge is moving to another entry.
            self._delete(unwanted - _blobs_in(self._trie.survey()))


def _blobs_in(survey: Survey) -> set[str]:
    return {blob for entry in survey.entries.values() for blob in entry.blobs}
