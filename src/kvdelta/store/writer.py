"""Adding a cache's new tokens to the trie."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import CacheError, StoreError
from kvdelta.format.contents import Contents
from kvdelta.store import anchors, ghosts, referenced
from kvdelta.store.checkpoints import Checkpoints
from kvdelta.store.chunks import ChunkStorage, layout_of, save_chunk
from kvdelta.store.entry import TOKEN_BYTES, Entry, Step, chunk_id, token_bytes
from kvdelta.store.eviction import begin_turn, footprint
from kvdelta.store.ghosts import Ghost
from kvdelta.store.mending import Mender
from kvdelta.store.settings import Settings
from kvdelta.store.trie import Trie, length_of, next_key, resumable
from kvdelta.store.upkeep import LEASE_SECONDS, Upkeep

_FRUITLESS_ATTEMPTS = 50


class Parts(NamedTuple):
    """What the operations on one store share."""

    trie: Trie
    storage: ChunkStorage
    upkeep: Upkeep
    mender: Mender


class Coded(NamedTuple):
    blob: bytes  # A frame of one chunk.
    reference: Entry | None = None


Source = Callable[[Sequence[Step]], Iterator[Coded] | None]  # What follows a path, or None if the path is unsound.


@dataclass(frozen=True)
class Saved:
    tokens: int  # How many of the cache's tokens the store can now restore.
    new_tokens: int
    new_bytes: int
    id: str | None  # Of its last chunk, as `kvdelta store ls` shows it.


class Write:
    """One `put`. It holds a lease on the end of its path, which keeps the whole path from eviction.

    Args:
        aged: For a conversation that is being moved down the ladder, how many rungs it has been through.
        counts: Whether it is a conversation's own turn, from which eviction learns, and not a copy of one.

    Attributes:
        continues: Set it for a later part of a turn, which is then not counted again.
        path, tokens: Once it has run: what the store then has of the cache.
        settled: How many of those tokens it had before.
    """

    def __init__(self, parts: Parts, settings: Settings, root: str, aged: int = 0, *, counts: bool = True) -> None:
        settings.check_known()
        self.trie, self.storage, self.upkeep, self.root = parts.trie, parts.storage, parts.upkeep, root
        self._mender, self._settings, self._aged = parts.mender, settings, aged
        self._counts, self._ghost = counts and not aged, cast(Ghost | None, None)
        self.path, self.tokens, self.settled = list[Step](), b"", 0
        self._passed: list[tuple[Entry, float]] = []  # Leases that the tip has moved on from.
        self._tip: list[tuple[Entry, float]] = []  # Leases, with their deadlines.
        self._references: list[tuple[Entry, float]] = []
        self.coded_bytes = self.raw_bytes = 0  # Of its chunks.
        self._new_tokens = self._uncounted = 0
        self.continues = False

    def run(
        self,
        ids: Tensor,
        contents: Contents,
        needed: Sequence[str | None],
        source: Source,
        cache: KVCache | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> Saved:
        """`needed` is the profiles that its frames use. `cache` has the rows, if they are at hand."""
        sweeping, tokens = False, token_bytes(ids)
        try:
            self.path = path = self._write(tokens, contents, needed, source, cache)
            self.tokens, self.settled = tokens[: length_of(path) * TOKEN_BYTES], length_of(path) - self._new_tokens
            if checkpoints:
                checkpoints.save(self.storage, self.upkeep, path, len(ids), self.trie.clock(), self._settings.max_bytes)
                self._uncounted += checkpoints.growth
            # Until now nothing used the profiles, so `gc` may have taken them.
            publish = functools.partial(self._mender.publish, needed if self._new_tokens or self._uncounted else ())
            total, swept = self._together(self._count, publish, functools.partial(self._release, self._passed))[0]
            if not self._aged:  # The tip's lease keeps what was just written from the sweep.
                sweeping = self.upkeep.sweep_if_due(
                    self._settings, total, swept, functools.partial(self._release, self._tip)
                )
        finally:
            with contextlib.suppress(StoreError):  # A lease that is left behind runs out, and a sweep counts again.
                for leases in (self._references, self._passed, [] if sweeping else self._tip):
                    self._release(leases)
                if self._uncounted:
                    self._count()
        last = path[-1].entry.link_at(length_of(path)) if path else None
        new_bytes = self.coded_bytes + (checkpoints.new_bytes if checkpoints else 0)
        return Saved(length_of(resumable(path)), self._new_tokens, new_bytes, last)

    def _write(
        self, tokens: bytes, contents: Contents, needed: Sequence[str | None], source: Source, cache: KVCache | None
    ) -> list[Step]:
        """Returns the path that can then be read."""
        fruitless, best = 0, -1
        while fruitless <= _FRUITLESS_ATTEMPTS:
            path = self.trie.match(self.root, tokens, 0 if fruitless else math.inf)
            hold, publish = (
                functools.partial(self._hold, path, contents),
                functools.partial(self._mender.publish, needed),
            )
            if self._together(hold, publish, functools.partial(self._find_ghost, path, tokens))[0]:
                readable = self._mender.mend(path, needed, cache)
                if readable is not None and len(readable) < len(path):
                    return readable
                if readable is not None:
                    frames = source(path) if length_of(path) * TOKEN_BYTES < len(tokens) else iter(())
                    if frames is not None and self._extend(path, tokens, frames):
                        return path
            fruitless, best = 0 if length_of(path) > best else fruitless + 1, max(best, length_of(path))
        raise StoreError("The store keeps losing the chunks that this cache builds on. Give it more room.")

    def _together(self, *calls: Callable[[], Any]) -> list[Any]:
        return self.trie.backend.together(calls)

    def _find_ghost(self, path: Sequence[Step], tokens: bytes) -> None:
        rest = tokens[length_of(path) * TOKEN_BYTES :]
        self._ghost = ghosts.find(self.trie.backend, next_key(self.root, path, tokens), rest) if rest else None

    def _count(self) -> tuple[float, float]:
        """Once for the whole write: every writer changes this one record, and S3 limits the writes to one key."""
        size, self._uncounted = self._uncounted, 0
        return self.upkeep.usage.add(size)

    def protect(self, entry: Entry) -> bool:
        """Keep a reference from eviction. False if it has changed."""
        leased = self._lease(entry)
        self._references += leased
        referenced.add(self.trie, entry)
        return any(current.blob == entry.blob for current, _ in leased)

    def _hold(self, path: list[Step], contents: Contents) -> bool:
        """False if the trie changed under the path, and the write must look again."""
        if not path:
            return True
        if path[0].entry.layout != layout_of(contents):
            raise CacheError(
                "The store holds these tokens with other layer shapes or FP8 scales. "
                "Use a namespace for each model, and for each set of scales."
            )
        held, self._tip = self._tip, self._lease(path[-1].entry)
        self._release(held)
        self.trie.refresh(path[:-1], self._settings.ttl)
        return any(entry.stop >= path[-1].stop and entry.links == path[-1].entry.links for entry, _ in self._tip)

    def _extend(self, path: list[Step], tokens: bytes, frames: Iterator[Coded]) -> bool:
        """False if another writer came first."""
        turn, size = 0, sum(footprint(step.entry) for step in path)
        for blob, reference in frames:
            position, now = length_of(path), self.trie.clock()
            parent_key, parent_id = (path[-1].entry.key, path[-1].entry.link_at(position)) if path else ("", self.root)
            key, turn = next_key(self.root, path, tokens), turn or self._begin_turn(path, len(tokens) // TOKEN_BYTES)
            entry = save_chunk(self.storage, blob, Entry(b"", key, "", parent_key, parent_id, position, "", 0, 0))
            entry = entry._replace(
                id=chunk_id(key, entry.tokens, entry.digest),
                turn=turn,
                used=now,
                leases=[now + LEASE_SECONDS],
                reference=[reference.key, reference.id] if reference else None,
                aged=self._aged,
            )
            size += footprint(entry)
            fits = size <= self._settings.max_bytes
            if not fits or not self.trie.add(entry):
                self.storage.delete(entry.blob)
                return not fits
            self._release(self._passed)
            self._passed, self._tip = self._tip, [(entry, now + LEASE_SECONDS)]
            self._uncounted += footprint(entry)
            if entry.method and entry.method.takes_reference and entry.stands_alone:
                anchors.publish(self.trie, self.root, entry)
            self._new_tokens += entry.stop - position
            self.coded_bytes, self.raw_bytes = self.coded_bytes + entry.size, self.raw_bytes + entry.raw_size
            path.append(Step(entry, entry.stop))
        return True

    def _begin_turn(self, path: Sequence[Step], length: int) -> int:
        if not self._counts:
            return 1
        if self.continues and path:
            return path[-1].entry.turn
        if self._ghost:
            self.upkeep.chores.add(self._ghost.key, functools.partial(ghosts.remove, self.trie.backend, [self._ghost]))
        return begin_turn(self.upkeep.traffic, path, self._ghost, length, self.trie.clock())

    def _lease(self, entry: Entry) -> list[tuple[Entry, float]]:
        """Empty if the entry is gone."""
        now = self.trie.clock()

        def lease(current: Entry) -> Entry:
            return current._replace(leases=[*(end for end in current.leases or () if end > now), now + LEASE_SECONDS])

        leased = self.trie.change(entry.key, entry.id, lease)
        return [(leased, now + LEASE_SECONDS)] if leased else []

    def _release(self, leases: list[tuple[Entry, float]]) -> None:
        """An entry's use is dated when it is let go."""
        while leases:
            entry, deadline = leases.pop()

            def release(current: Entry, deadline: float = deadline) -> Entry:
                others = [other for other in current.leases or () if other != deadline]
                return current._replace(used=max(current.used, self.trie.clock()), leases=others or None)

            self.trie.change(entry.key, entry.id, release)
