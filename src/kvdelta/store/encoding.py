"""The encoding side of a store's `put`: it turns the tokens that the store does not yet hold into chunk frames."""

import logging
from collections.abc import Iterator, Sequence

from kvdelta.cache import KVCache, contents_of, copy_rows
from kvdelta.cache.memory import allocate
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec import Codec, alignment, encoder_of
from kvdelta.errors import FrameError, ProfileError, StoreError, VersionError
from kvdelta.format import frame
from kvdelta.format.frame import Frame
from kvdelta.store.entry import Entry, Step
from kvdelta.store.frames import Damage, restore_alone
from kvdelta.store.index import anchors
from kvdelta.store.index.trie import length_of
from kvdelta.store.pacing import PacedWrite
from kvdelta.store.restoration import Restoration
from kvdelta.store.segments import DamagedPast, past_after
from kvdelta.store.write import Coded, Write

_log = logging.getLogger(__name__)

# A new branch starts with a short chunk, of this many tokens. Other conversations are likely to branch near the same
# place, and a path that leaves a chunk midway still has to decode all of it.
_FIRST_CHUNK_OF_BRANCH = 32
_TOKENS_ALIGNED_AT_ONCE = 2048


class Gap(StoreError):
    """Raised when a write has only a sequence's last rows, and the store lacks some of the earlier ones."""

    def __init__(self, stored: int) -> None:
        super().__init__(f"The store has only the first {stored:,} of the tokens that it builds on.")
        self.stored = stored


class CacheSource:
    """The source of a write's frames, which codes them from a cache."""

    def __init__(self, codec: Codec, write: Write, cache: KVCache, paced: PacedWrite | None = None) -> None:
        self._codec, self._write, self._cache, self._paced = codec, write, cache, paced

    def __call__(self, path: Sequence[Step]) -> Iterator[Coded] | None:
        """Return frames for the tokens after the stored prefix `path`, or None if that prefix is damaged."""
        start, codec, cache = length_of(path), self._codec, self._cache
        if start < cache.start:
            raise Gap(start)
        if codec.rung.method.takes_reference:
            return self._with_deltas(path[-1] if path else None, start)
        bounds = frame.chunk_bounds(start, cache.stop)
        if path and start < path[-1].entry.stop and start + 2 * _FIRST_CHUNK_OF_BRANCH <= bounds[1]:
            bounds.insert(1, start + _FIRST_CHUNK_OF_BRANCH)
        if codec.bits and start < (exact := max(frame.SINKS, cache.quantised)) < cache.stop:
            bounds = sorted({*bounds, exact})  # The rest may be quantised later, and an entry holds just one chunk.
        if codec.rung.method.needs_rows:
            dropped = any(cache.firsts)
            if dropped or any(step.entry.gaps or step.entry.recomputed for step in path):
                # This predictor reads the earlier rows, but they are missing or may be restored with other bits. So
                # fall back to the default codec, which does not read them.
                codec = Codec()
            elif stored := self._on_stored_prefix(path):
                cache = stored
            else:
                return None
        try:
            past = past_after(self._write.storage, path) if codec.prediction.in_segments else None
        except DamagedPast as error:  # Or it has just been merged, and is then not discarded.
            self._write.upkeep.discard(error.entry)
            return None
        if self._paced:
            return self._paced.frames(codec, cache, frame.cut(bounds), past)
        return map(Coded, encoder_of(codec).chunk_frames(cache, frame.cut(bounds), past=past))

    def _with_deltas(self, last: Step | None, start: int) -> Iterator[Coded]:
        """Encode from `start` on, as deltas against stored chunks where that is smaller.

        The candidates are the chunk that the path leaves midway, if any, and the chunks that anchors point to.
        """
        cache, write = self._cache, self._write
        nearest = [last.entry] if last and last.stop < last.entry.stop else []
        for first in range(start, cache.stop, _TOKENS_ALIGNED_AT_ONCE):
            part = cache.slice(first, min(first + _TOKENS_ALIGNED_AT_ONCE, cache.stop))
            found = {entry.id: entry for entry in (*nearest, *anchors.find(write.trie, write.root, part.ids))}
            usable = [(entry, rows) for entry in found.values() if (rows := self._reference(entry))]
            plan = alignment.plan(part, [rows for _, rows in usable])
            for chunk, blob in zip(plan, encoder_of(self._codec).chunk_frames(cache, plan), strict=True):
                used = Frame(blob).header.reference
                yield Coded(blob, next((e for e, rows in usable if used and rows is chunk.reference), None))

    def _reference(self, entry: Entry) -> KVCache | None:
        """Lease a stored chunk and return its rows, or return None if no delta can be coded against it."""
        try:
            if entry.stands_alone and self._write.protect(entry):
                rows = restore_alone(self._codec, self._write.storage, entry)
                return rows if alignment.fits(self._cache, rows) else None
        except Damage:
            self._write.upkeep.discard(entry)
        except (FrameError, ProfileError, VersionError) as error:
            _log.info("A stored chunk cannot serve as a reference: %s", error)
        return None

    def _on_stored_prefix(self, path: Sequence[Step]) -> KVCache | None:
        """Return the cache with its prefix replaced by the stored rows, which a reader will decode against.

        Returns None, after discarding the chunk at fault, if the stored prefix is damaged.
        """
        cache, agreeing = self._cache, 0
        for entry, stop in path:
            if stop < entry.stop or row_digest(cache, entry.start, stop).hex() != entry.digest:
                break
            agreeing += 1
        if agreeing == len(path):
            return cache
        restoration = Restoration(self._codec, self._write.storage, path, cache.array_device)
        if agreeing:
            restoration.borrow(cache, agreeing)
        if fault := restoration.decode(ahead=False):
            if not fault.proven:
                raise fault.error
            self._write.upkeep.discard(fault.entry)
            return None
        merged = allocate(contents_of(cache), cache.ids, cache.array_device)
        for part in filter(None, (restoration.rows(), cache.slice(length_of(path), len(cache)))):
            copy_rows(part, merged)
        return merged
