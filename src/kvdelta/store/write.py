"""Adding a cache's new tokens to the trie."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvdelta.arrays import Array
from kvdelta.cache import KVCache
from kvdelta.errors import CacheError, StoreError
from kvdelta.format.contents import Contents
from kvdelta.store.checkpoints import Checkpoints
from kvdelta.store.chunks import layout_of, save_chunk
from kvdelta.store.entry import TOKEN_BYTES, Entry, Step, chunk_id, fork_of, token_bytes
from kvdelta.store.index import anchors, marks
from kvdelta.store.index.marking import Marking
from kvdelta.store.index.settings import Settings
from kvdelta.store.index.trie import length_of, next_key, resumable
from kvdelta.store.maintenance import ghosts
from kvdelta.store.maintenance.eviction import begin_turn, footprint
from kvdelta.store.maintenance.ghosts import Ghost
from kvdelta.store.maintenance.upkeep import LEASE_SECONDS
from kvdelta.store.parts import Parts

_log = logging.getLogger(__name__)

_FRUITLESS_ATTEMPTS = 50  # How often in a row a write may start again without getting any further.


class _Lease(NamedTuple):
    entry: Entry
    deadline: float


class Coded(NamedTuple):
    """A chunk that is ready to be written."""

    blob: bytes  # A frame of one chunk.
    reference: Entry | None = None
    saved_as: str = ""  # The frame's name, if it is in the storage already.


# Gives the frames of the tokens that follow a stored path, or None if it finds that path damaged.
Source = Callable[[Sequence[Step]], Iterator[Coded] | None]


@dataclass(frozen=True)
class Saved:
    """The result of a `put`."""

    tokens: int  # How many of the cache's tokens the store can now restore.
    new_tokens: int
    new_bytes: int
    id: str | None  # The conversation's, as `kvdelta store ls` shows it. None if nothing could be stored.


class Write:
    """One write of a cache. It holds a lease on the end of its path, which keeps the whole path from eviction.

    Args:
        aged: For a conversation that is being moved down the ladder, how many rungs it has been through.
        counts: Whether it is a conversation's own turn, from which eviction learns, and not a copy of one.

    Attributes:
        marking: Set it to record the conversation. A copy has none, and is given its marks afterwards.
        continues: Set it for a later part of a turn, which is then not counted again.
        path, tokens: Once it has run: what the store then has of the cache.
        settled: How many of those tokens it had before.
        added: The entries that it wrote.
    """

    def __init__(self, parts: Parts, settings: Settings, root: str, aged: int = 0, *, counts: bool = True) -> None:
        settings.check_known()
        self.trie, self.storage, self.upkeep, self.root = parts.trie, parts.storage, parts.upkeep, root
        self._parts, self._mender, self._settings, self._aged = parts, parts.mender, settings, aged
        self._counts = counts and not aged
        self.marking: Marking | None = None
        self.continues = False
        self.path, self.tokens, self.settled = list[Step](), b"", 0
        self.added: list[Entry] = []
        self._new_tokens = 0
        self._uncounted = 0  # The bytes that have not been added to the store's running count yet.
        self._ghost: Ghost | None = None  # What is remembered of this conversation, if it was evicted before.
        self._tip: list[_Lease] = []  # The lease on the last entry of the path so far, if there is one.
        self._passed: list[_Lease] = []  # The lease on the entry before that, until it is released.
        self._references: list[_Lease] = []  # The leases on the chunks that deltas are coded against.
        self._missed = set[float]()  # The deadlines of leases whose entries were merged before they were released.
        self._cleaned = set[str]()  # The ids of the entries whose release has taken out the marks that were moved.

    def run(
        self,
        ids: Array,
        contents: Contents,
        needed: Sequence[str | None],
        source: Source,
        cache: KVCache | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> Saved:
        """Write the tokens that the store lacks, with frames from `source`, and then the checkpoints.

        `needed` is the profiles that the new frames use. `cache` has the rows, if the caller has them.
        """
        sweeping, tokens, marking = False, token_bytes(ids), self.marking
        try:
            self.path = path = self._write(tokens, contents, needed, source, cache)
            self.tokens, self.settled = tokens[: length_of(path) * TOKEN_BYTES], length_of(path) - self._new_tokens
            if checkpoints:
                is_foreign = marking.is_foreign if marking else lambda mark: not mark.is_transient
                checkpoints.save(self._parts, path, self._settings.max_bytes, is_foreign)
                self._uncounted += checkpoints.growth
            # Until now nothing used the profiles, so `gc` may have taken them.
            publish = functools.partial(self._mender.publish, needed if self._new_tokens or self._uncounted else ())
            self._cleaned.update(entry.id for entry, _ in self._passed)
            release = functools.partial(self._release, self._passed, passed=True)
            total, swept = self._together(self._count, publish, release, self._finish_marking)[0]
            self._follow_merges(tokens)
            if not self._aged:  # The tip's lease keeps what was just written from the sweep.
                sweeping = self.upkeep.sweep_if_due(
                    self._settings, total, swept, functools.partial(self._release, self._tip)
                )
        finally:
            self._let_go(tokens, keeps_tip=sweeping)
        id_ = marking.mark.id if marking and marking.is_placed else None
        new_bytes = sum(entry.size for entry in self.added) + (checkpoints.new_bytes if checkpoints else 0)
        return Saved(length_of(resumable(path)), self._new_tokens, new_bytes, id_)

    def _let_go(self, tokens: bytes, *, keeps_tip: bool) -> None:
        """Release every lease and count the new bytes, whether or not the write succeeded."""
        try:
            self._release(self._passed, passed=True)
            self._release(self._references)
            if not keeps_tip:
                self._release(self._tip)
            self._follow_merges(tokens)
            if self._uncounted:
                self._count()
        except StoreError as error:  # A lease that is left behind runs out, and a sweep counts again.
            _log.info("A write could not release its leases: %s", error)

    def _follow_merges(self, tokens: bytes) -> None:
        """Release the leases, and remove the old marks, that a merge has meanwhile copied to other entries."""
        marking = self.marking
        while self._missed or (marking and marking.met_merge):
            deadlines, self._missed = self._missed, set()
            if marking:
                marking.met_merge = False
            for entry, _ in self.trie.match(self.root, tokens, fresh_from=0):
                self._release([_Lease(entry, each) for each in deadlines.intersection(entry.leases or ())])
                if marking:
                    marking.remove_old_marks(entry)

    def _finish_marking(self) -> None:
        if self.marking:
            self.marking.finish(self.path, self._cleaned)

    def _write(
        self, tokens: bytes, contents: Contents, needed: Sequence[str | None], source: Source, cache: KVCache | None
    ) -> list[Step]:
        """Add the chunks, starting again whenever another writer interferes, and return the path that can be read."""
        fruitless, best = 0, -1
        while fruitless <= _FRUITLESS_ATTEMPTS:
            path = self.trie.match(self.root, tokens, 0 if fruitless else math.inf)
            calls: list[Callable[[], Any]] = [
                functools.partial(self._hold, path, tokens, contents),
                functools.partial(self._mender.publish, needed),
                functools.partial(self._find_ghost, list(path), tokens),
                *([self.marking.begin] if self.marking else []),
            ]
            is_held = self._together(*calls)[0] and not self._discard_lost(path, best)
            if is_held and (readable := self._mender.mend(path, needed, cache)) is not None:
                if len(readable) < len(path):
                    return readable
                frames = source(path) if length_of(path) * TOKEN_BYTES < len(tokens) else iter(())
                if frames is not None and self._extend(path, tokens, frames):
                    return path
            fruitless, best = 0 if length_of(path) > best else fruitless + 1, max(best, length_of(path))
        raise StoreError("The store keeps losing the chunks that this cache builds on. Give it more room.")

    def _discard_lost(self, path: Sequence[Step], reached: int) -> bool:
        """Look for lost frames on the path, and return whether there were any.

        Entries that appear past where an earlier attempt `reached` may be the children of a lost chunk that it wrote
        again, so their frames are read. To ask a server about all the others would cost each write too much.
        """
        appeared = [step for step in path if step.entry.start >= reached >= 0]
        if self._mender.discard_lost(appeared, reads=True):
            return True
        return not self.trie.backend.is_remote and self._mender.discard_lost(path, reads=False)

    def _together(self, *calls: Callable[[], Any]) -> list[Any]:
        return self.trie.backend.together(calls)

    def _find_ghost(self, path: Sequence[Step], tokens: bytes) -> None:
        rest = tokens[length_of(path) * TOKEN_BYTES :]
        self._ghost = ghosts.find(self.trie.backend, next_key(self.root, path, tokens), rest) if rest else None

    def _count(self) -> tuple[float, float]:
        """Add the write's bytes to the running count.

        That is done once, since every writer changes this one record, and S3 limits the writes to one key.
        """
        size, self._uncounted = self._uncounted, 0
        return self.upkeep.usage.add(size)

    def protect(self, entry: Entry) -> bool:
        """Keep a delta's reference from eviction until the write ends. Returns False if the chunk has changed."""
        leased = self._lease(entry)
        self._references += leased
        return any(current.blob == entry.blob for current, _ in leased)

    def _hold(self, path: list[Step], tokens: bytes, contents: Contents) -> bool:
        """Lease the path's last entry, and put the mark in it or list the child that is to follow.

        Returns False if the trie changed under the path, and the write must look again.
        """
        if not path:
            return True
        if path[0].entry.layout != layout_of(contents):
            raise CacheError(
                "The store holds these tokens with other layer shapes or FP8 scales. "
                "Use a namespace for each model, and for each set of scales."
            )
        (last, stop), marking = path[-1], self.marking
        rest = tokens[stop * TOKEN_BYTES :]

        def is_unchanged(entry: Entry) -> bool:
            return entry.stop >= stop and entry.links == last.links

        def prepare(entry: Entry, deadline: float) -> Entry:
            if not is_unchanged(entry):
                return entry
            if rest:
                return entry.with_children([fork_of(stop, rest)]).with_marks(
                    [marks.of_write(fork_of(stop, rest), deadline)]
                )
            return entry.with_marks([marking.mark.at(stop)] if marking else [])

        held, self._tip = self._tip, self._lease(last, prepare)
        self._release(held)
        self.trie.refresh(path[:-1], self._settings.ttl)
        if not (self._tip and is_unchanged(self._tip[0].entry)):
            return False
        leased = self._tip[0].entry
        if marking:
            # If the mark is new here, it must not hide the one that it moves.
            hidden = [] if marking.mark.at(stop) in last.marks else [marking.mark.at(stop)]
            marking.follow([*path[:-1], Step(leased.without_marks(hidden.__contains__), stop)])
            if not rest:
                marking.placed(Step(leased, stop))
        path[-1] = Step(leased, stop)
        return True

    def _extend(self, path: list[Step], tokens: bytes, frames: Iterator[Coded]) -> bool:
        """Add the frames to the end of `path`, as far as they fit under the cap.

        Returns False if another writer came first.
        """
        turn, size = 0, sum(footprint(step.entry) for step in path)
        for blob, reference, saved_as in frames:
            position, now = length_of(path), self.trie.clock()
            parent_key, parent_id = (path[-1].entry.key, path[-1].entry.link_at(position)) if path else ("", self.root)
            key, turn = next_key(self.root, path, tokens), turn or self._begin_turn(path, len(tokens) // TOKEN_BYTES)
            blank = Entry(b"", key, "", parent_key, parent_id, position, "", 0, 0)
            entry = save_chunk(self.storage, blob, blank, saved_as)
            entry = entry._replace(
                id=chunk_id(key, entry.tokens, entry.digest),
                turn=turn,
                used=now,
                leases=[now + LEASE_SECONDS],
                reference=(reference.key, reference.id) if reference else None,
                aged=self._aged,
                children=(),
            )
            rest = tokens[entry.stop * TOKEN_BYTES :]
            entry = entry.with_children([fork_of(entry.stop, rest)] if rest else [])
            entry = entry.with_marks([self.marking.mark.at(entry.stop)] if self.marking else [])
            size += footprint(entry)
            fits = size <= self._settings.max_bytes
            if not fits or (reference and not self._list_dependant(reference, key)) or not self.trie.add(entry):
                self.storage.delete(entry.blob)
                return not fits
            if self.marking:
                self.marking.placed(Step(entry, entry.stop))
            self._cleaned.update(passed.id for passed, _ in self._passed)
            self._release(self._passed, passed=True)
            self._passed, self._tip = self._tip, [_Lease(entry, now + LEASE_SECONDS)]
            self._uncounted += footprint(entry)
            if entry.method and entry.method.takes_reference and entry.stands_alone:
                anchors.publish(self.trie, self.root, entry)
            self._new_tokens += entry.stop - position
            self.added.append(entry)
            path.append(Step(entry, entry.stop))
        return True

    def _list_dependant(self, reference: Entry, key: str) -> bool:
        """Note in a reference that a delta is about to be written against it. Returns False if it has changed."""

        def add(current: Entry) -> Entry:
            return current._replace(dependants=tuple(sorted({*current.dependants, key})))

        listed = self.trie.change(reference.key, reference.id, add)
        return listed is not None and listed.digest == reference.digest

    def _begin_turn(self, path: Sequence[Step], length: int) -> int:
        """Count the write for eviction, and return which turn of its conversation it is."""
        if not self._counts:
            return 1
        if self.continues and path:
            return path[-1].entry.turn
        if self._ghost:
            self.upkeep.worker.add(self._ghost.key, functools.partial(ghosts.remove, self.trie.backend, [self._ghost]))
        return begin_turn(self.upkeep.traffic, path, self._ghost, length, self.trie.clock())

    def _lease(self, entry: Entry, prepare: Callable[[Entry, float], Entry] | None = None) -> list[_Lease]:
        """Lease an entry, and in the same swap apply `prepare(entry, deadline)`. The result is empty if it is gone."""
        now = self.trie.clock()

        def lease(current: Entry) -> Entry:
            leases = [*(end for end in current.leases or () if end > now), now + LEASE_SECONDS]
            current = current._replace(leases=leases, marks=tuple(current.live_marks(now)))
            return prepare(current, now + LEASE_SECONDS) if prepare else current

        leased = self.trie.change(entry.key, entry.id, lease)
        return [_Lease(leased, now + LEASE_SECONDS)] if leased else []

    def _release(self, leases: list[_Lease], *, passed: bool = False) -> None:
        """Release leases, and date their entries' use. Entries that the write has `passed` also lose its old marks."""
        while leases:
            entry, deadline = leases.pop()

            def release(current: Entry, deadline: float = deadline) -> Entry:
                now, others = self.trie.clock(), list(current.leases or ())
                if deadline in others:  # A second lease may have the same deadline.
                    others.remove(deadline)
                current = current._replace(used=max(current.used, now), leases=others or None)
                current = current._replace(marks=tuple(current.live_marks(now)))
                return self.marking.without_old_marks(current) if passed and self.marking else current

            after = self.trie.change(entry.key, entry.id, release)
            if after is None or after.links != entry.links:
                self._missed.add(deadline)
