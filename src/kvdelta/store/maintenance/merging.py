"""Merging the short chunks that short turns leave into full ones, which are smaller and restore much sooner.

A run is merged once its conversation has passed the next multiple of 256 tokens, so a token is written twice at most.
The first entry of the run takes over the others, and lists their ids in its `links`. The keys of all that leave the run
therefore stay as they are. A merge that is killed leaves either the old entries, or the new one and some garbage.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, encoder_of
from kvdelta.codec.segments import Past
from kvdelta.errors import FrameError, ProfileError
from kvdelta.format.frame import CHUNK_TOKENS, Chunk
from kvdelta.store.chunks import save_chunk
from kvdelta.store.entry import TOKEN_BYTES, Entry, Fork, Link, Step, child_key, chunk_id
from kvdelta.store.frames import Damage
from kvdelta.store.index import directory
from kvdelta.store.index.marks import MERGE, NAMED, Mark
from kvdelta.store.index.trie import cut
from kvdelta.store.maintenance.eviction import footprint
from kvdelta.store.maintenance.recoding import Recoder
from kvdelta.store.maintenance.upkeep import LEASE_SECONDS
from kvdelta.store.parts import Parts
from kvdelta.store.segments import segment_of

_log = logging.getLogger(__name__)

_FEWEST_MERGED = 3


def can_code(codec: Codec) -> bool:
    """Whether a codec can code merged exact chunks, which must keep their rows' bits and decode by themselves."""
    return not (codec.bits or codec.rung.method.needs_tokens or codec.rung.method.takes_reference)


def _is_free(entry: Entry, now: float) -> bool:
    """Whether an entry can be merged now.

    One that holds a named conversation's mark cannot, since the next turn must find the mark through the directory.
    """
    return entry.is_mergeable and not entry.leased(now) and all(mark.kind != NAMED for mark in entry.marks)


def runs(codec: Codec, path: Sequence[Step], settled: int, now: float) -> Iterator[list[Step]]:
    """Yield the runs of short chunks that are worth merging, among those before position `settled`."""

    def group(step: Step) -> tuple[int, bool, int | None] | None:
        entry, place = step.entry, step.entry.start // CHUNK_TOKENS
        fits = _is_free(entry, now) and (place + 1) * CHUNK_TOKENS <= settled
        segment = None if entry.reach is None else entry.origin
        return (place, entry.lacks_windows, segment) if fits and (segment is not None or can_code(codec)) else None

    for kind, steps in itertools.groupby(path, group):
        if kind and len(run := list(steps)) >= _FEWEST_MERGED:
            yield run


def _links(entry: Entry, start: int, stop: int) -> list[Link]:
    """Return the links that cover an entry's positions after `start`, up to `stop`."""
    earlier = (link for link in entry.links or () if start < link.stop < stop)
    return [*earlier, Link(stop, entry.link_at(stop))]


class Merge:
    """The merge of one run of entries, which are its members.

    Where the path leaves a member midway, the rest of that member becomes an entry of its own, called a tail.
    Chunks of a segment keep their quantised numbers, so their rows do not change, and their children still decode.
    """

    def __init__(self, codec: Codec, parts: Parts, path: Sequence[Step], run: Sequence[Step]) -> None:
        """`path` leads at least as far as the run."""
        self._codec, self._parts, self._run = codec, parts, run
        self._before = cut(path, run[0].entry.start)
        self._trie, self._storage, self._upkeep = parts.trie, parts.storage, parts.upkeep
        self._deadline = self._trie.clock() + LEASE_SECONDS
        self._tails: dict[str, Entry] = {}  # By a member's id: what is left of it where the path leaves it midway.
        self._growth = 0

    def run(self) -> None:
        """Merge the run, unless any of its entries has changed, is in use, or cannot be read here."""
        claims = [functools.partial(self._claim, step.entry) for step in self._run]
        members, merged = self._trie.backend.together(claims), None
        try:
            if all(members):
                run = [Step(entry, step.stop) for entry, step in zip(members, self._run, strict=True) if entry]
                try:
                    merged = self._merge(run)
                except (FrameError, ProfileError) as error:
                    _log.info("Some short chunks cannot be read here, and were not merged: %s", error)
            if merged:
                self._repoint([merged, *self._tails.values()])
        finally:
            for tail in () if merged else self._tails.values():
                self._remove_tail(tail)
            for entry in filter(None, [merged, *self._tails.values()] if merged else members):
                self._trie.change(entry.key, entry.id, self._released)
            if self._growth:
                self._upkeep.usage.add(self._growth)

    def _repoint(self, successors: Sequence[Entry]) -> None:
        """Point the members' children and directory records at the entries that took their place."""
        trie, holders, removed = self._trie, dict[str, list[str]](), list[Fork]()
        for successor in filter(None, (trie.find(each.key, each.id) for each in successors)):
            if successor.key != successors[0].key and self._is_unowned(successor):
                self._upkeep.remove_leaf(successor)  # It is what was left of a reply that has been replaced.
                removed.append(successor.fork)
                continue
            for mark in (each for each in successor.marks if not each.is_transient):
                holders.setdefault(mark.id, []).append(successor.key)
            for fork in successor.children or ():
                # The first member's children point at the merged entry already, and a shared prompt has many.
                is_right = successor.key == successors[0].key and fork[0] <= self._run[0].stop
                if not is_right and (child := trie.find_child(successor, fork)):
                    trie.change(child.key, child.id, functools.partial(Entry._replace, parent_key=successor.key))
        if removed and (merged := trie.find(successors[0].key, successors[0].id)) and merged.leases == [self._deadline]:
            gone = [fork for fork in removed if not trie.find_child(merged, fork)]
            trie.change(merged.key, merged.id, lambda e: e.without_children(gone) if e == merged else e)
        for id_, keys in holders.items():
            directory.move(trie.backend, id_, [entry.key for entry, _ in self._run], keys)

    def _is_unowned(self, tail: Entry) -> bool:
        """Whether no conversation or pin needs any of a tail's tokens."""
        return all(mark.kind == MERGE for mark in tail.marks) and self._trie.needed_part(tail)[0] == tail.start

    def _claim(self, entry: Entry) -> Entry | None:
        """Lease an entry that nobody else holds, which keeps it from eviction and from other merges."""

        def claim(current: Entry) -> Entry:
            free = current.blob == entry.blob and _is_free(current, self._trie.clock())
            if not free:
                return current
            return current._replace(leases=[self._deadline]).with_marks(
                [Mark(entry.stop, repr(self._deadline), MERGE, "")]
            )

        claimed = self._trie.change(entry.key, entry.id, claim)
        return claimed if claimed and claimed.leases == [self._deadline] else None

    def _released(self, entry: Entry) -> Entry:
        """Return an entry without this merge's lease and marks."""
        entry = entry.without_marks(lambda mark: mark.kind == MERGE and mark.id == repr(self._deadline))
        return entry._replace(leases=[each for each in entry.leases or () if each != self._deadline] or None)

    def _frame(self, rows: KVCache, start: int, stop: int, segment: Past | None) -> bytes:
        if segment:
            return encoder_of(self._codec).recut_frame(rows, segment.up_to(stop), start)
        return next(encoder_of(self._codec).chunk_frames(rows, [Chunk(start, stop)]))

    def _rows(self, run: Sequence[Step], start: int) -> KVCache:
        """Decode some of the members, from position `start` on."""
        rows = Recoder(self._codec, self._parts).restore([*self._before, *run], start)
        if rows is None:
            raise Damage("a chunk that was to be merged is missing")
        return rows

    def _merge(self, run: list[Step]) -> Entry | None:
        """Write the merged entry and remove the other members. Returns the entry, or None if it gave up."""
        first, storage = run[0].entry, self._storage
        segment = None if first.reach is None else segment_of(storage, [*self._before, *run])
        rows = self._rows(run, first.start)
        self._parts.mender.publish([None if segment else self._codec.profile])
        for index, (entry, stop) in enumerate(run):
            if stop < entry.stop and not self._split(run[: index + 1]):
                return None
        links = [link for entry, stop in run for link in _links(entry, entry.start, stop)]
        blob = self._frame(rows, rows.start, rows.stop, segment)
        new = save_chunk(storage, blob, _emptied(first)._replace(links=links))
        new = new.with_children(tail.fork for tail in self._tails.values())
        new = functools.reduce(_absorbing, (_up_to(*step) for step in run), new._replace(turn=run[-1].entry.turn))

        def commit(current: Entry) -> Entry:
            if current.blob != first.blob or current.dependants or self._trie.clock() >= self._deadline:
                return current
            updated = _with_changes(new, _up_to(*run[0]), _up_to(current, run[0].stop))
            return updated._replace(parent_key=current.parent_key)

        before, merged = self._supersede(run[0], None, commit)
        if not (before and merged and merged.blob == new.blob):
            storage.delete(new.blob)
            return None
        storage.delete(first.blob)
        self._growth += footprint(merged) - footprint(before)
        # The members go from the front, so that a writer that finds an entry can also find the next.
        for entry, stop in run[1:]:
            last, _ = self._supersede(Step(entry, stop), merged, lambda _: None)
            if last:
                storage.delete(last.blob)
                self._growth -= footprint(last)
            if last is None or last.stop < stop:  # It has been erased meanwhile.
                self._upkeep.replace(merged, self._frame(rows, rows.start, last.stop if last else entry.start, segment))
                break
        return merged

    def _split(self, members: Sequence[Step]) -> bool:
        """Give the rest of the last of these members, which is another conversation's, an entry of its own."""
        entry, stop = members[-1]
        whole = [*members[:-1], Step(entry, entry.stop)]
        segment = None if entry.reach is None else segment_of(self._storage, [*self._before, *whole])
        own, link = entry.tokens[(stop - entry.start) * TOKEN_BYTES :], entry.link_at(stop)
        tail = entry._replace(key=child_key(link, stop, own), parent_key=self._run[0].entry.key, parent_id=link)
        tail = _emptied(tail)._replace(start=stop, links=_links(entry, stop, entry.stop))
        tail = save_chunk(self._storage, self._frame(self._rows(whole, stop), stop, entry.stop, segment), tail)
        tail = _absorbing(tail._replace(id=chunk_id(tail.key, own, tail.digest)), entry)
        if not self._trie.add(tail):
            self._storage.delete(tail.blob)
            return False
        self._tails[entry.id] = tail
        self._growth += footprint(tail)
        return True

    def _remove_tail(self, tail: Entry) -> None:
        """Remove a tail's record and its frame. Its checkpoints stay, since they are still the member's."""
        while current := self._trie.find(tail.key, tail.id):
            if self._trie.swap(current, None):
                self._storage.delete(current.blob)
                self._growth -= footprint(current)
                return

    def _supersede(
        self, step: Step, merged: Entry | None, replacement: Callable[[Entry], Entry | None]
    ) -> tuple[Entry | None, Entry | None]:
        """Replace or remove a member's record, and return that record as it was before and after.

        Writers may have changed the member since it was claimed. Those changes are first copied to the merged entry and
        the member's tail, so that a writer who finds the member gone is sure to find its lease and its marks there.
        """
        member = copied = step.entry
        while True:
            current = self._trie.find(member.key, member.id)
            if member.id in self._tails and (current is None or current.stop < member.stop):  # Its end has been erased.
                self._remove_tail(self._tails.pop(member.id))
            if current is None:
                return None, None
            for successor, stop in ((merged, step.stop), (self._tails.get(member.id), member.stop)):
                if successor and current != copied:
                    copy = functools.partial(_with_changes, before=_up_to(copied, stop), after=_up_to(current, stop))
                    self._growth += self._upkeep.amend(successor, copy)[1]
            copied, new = current, replacement(current)
            if new == current or self._trie.swap(current, new):
                return current, new


def _emptied(entry: Entry) -> Entry:
    return entry._replace(checkpoints=None, windows=(), marks=(), children=())


def _up_to(member: Entry, stop: int) -> Entry:
    """Return a member without the attachments, marks and children that lie past position `stop`."""
    return member.keeping(lambda each: each.position <= stop)._replace(
        marks=tuple(mark for mark in member.marks if mark.position <= stop),
        children=tuple(fork for fork in member.children or () if fork[0] <= stop),
    )


def _with_changes(entry: Entry, before: Entry, after: Entry) -> Entry:
    """Return an entry that has absorbed a member as it was `before`, with the member's changes since then applied.

    Only the differences are applied, since other processes may have changed the entry itself too.
    """
    gone, ended = set(before.blobs).difference(after.blobs), set(before.leases or ()).difference(after.leases or ())
    kept = entry.without_marks(set(before.marks).difference(after.marks).__contains__)
    kept = kept.keeping(lambda each: each.blob not in gone)._replace(
        leases=[each for each in entry.leases or () if each not in ended]
    )
    added = after.without_marks(before.marks.__contains__).keeping(lambda each: each.blob not in before.blobs)
    return _absorbing(kept, added._replace(leases=[x for x in after.leases or () if x not in (before.leases or ())]))


def _absorbing(entry: Entry, member: Entry) -> Entry:
    """Return an entry with a member's use and leases added, and the attachments, marks and children that fit it."""
    return (
        entry.with_marks(member.marks)
        .with_children(member.children or ())
        .with_attachments([*entry.attachments, *member.attachments])
        ._replace(
            used=max(entry.used, member.used),
            visits=max(entry.visits, member.visits),
            leases=sorted({*(entry.leases or ()), *(member.leases or ())}) or None,
        )
    )
