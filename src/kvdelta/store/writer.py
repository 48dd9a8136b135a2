"""Adding a cache's new tokens to the trie."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from kvdelta import records, transcode
from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.contents import Contents
from kvdelta.digests import RowDigest
from kvdelta.errors import CacheError, StoreError
from kvdelta.frame import Frame, chunk_bounds
from kvdelta.store import profiles
from kvdelta.store.entry import Entry, child_key, chunk_id, token_bytes
from kvdelta.store.eviction import footprint
from kvdelta.store.ledger import Settings
from kvdelta.store.reader import Restoration
from kvdelta.store.shelves import Shelves
from kvdelta.store.trie import Step, Trie, length_of, resumable
from kvdelta.store.upkeep import LEASE_SECONDS, Upkeep

# A path that leaves a chunk midway still decodes all of it. Where one conversation branches, others soon will.
_FIRST_CHUNK_OF_BRANCH = 32
_FRUITLESS_ATTEMPTS = 50


@dataclass(frozen=True)
class Saved:
    tokens: int  # How many of the cache's tokens the store can now restore.
    new_tokens: int
    new_bytes: int
    id: str | None  # Of its last chunk, as `kvdelta store ls` shows it.


def _layout(contents: Contents) -> str:
    return xxhash.xxh3_64_hexdigest(repr(([vars(layer.shape) for layer in contents.layers], contents.scales)).encode())


def shelve(shelves: Shelves, blob: bytes, entry: Entry) -> Entry:
    """Save a frame, and return `entry` with the fields that describe it."""
    frame = Frame(blob)
    contents = frame.header.contents
    gaps = {(layer.first, layer.window) for layer in contents.layers if layer.first and layer.window}
    return entry._replace(
        tokens=token_bytes(frame.tokens),
        blob=shelves.save(blob),
        size=len(blob),
        raw_size=contents.nbytes,
        digest=frame.chunks()[0].digest.hex(),
        layout=_layout(contents),
        coding=xxhash.xxh3_64_hexdigest(records.to_json(frame.header.prediction).encode()),
        gaps=[list(gap) for gap in sorted(gaps)] or None,
    )


class Write:
    """One `put`. It holds a lease on the end of its path, which keeps the whole path from eviction."""

    def __init__(self, codec: Codec, trie: Trie, shelves: Shelves, upkeep: Upkeep, settings: Settings) -> None:
        self._codec, self._trie, self._shelves, self._upkeep, self._settings = codec, trie, shelves, upkeep, settings
        self._lease: tuple[Entry, float] | None = None
        self._new_tokens = self._new_bytes = 0

    def run(self, root: str, cache: KVCache) -> Saved:
        tokens, fruitless, best = token_bytes(cache.tokens), 0, -1
        try:
            while not self._extend(root, cache, path := self._trie.match(root, tokens)):
                fruitless, best = 0 if length_of(path) > best else fruitless + 1, max(best, length_of(path))
                if fruitless > _FRUITLESS_ATTEMPTS:
                    raise StoreError("The store keeps losing the chunks that this cache builds on. Give it more room.")
            self._upkeep.after_write(self._settings)
        finally:
            with contextlib.suppress(StoreError):  # A lease that is left behind runs out.
                self._hold(None)
        last = path[-1].entry.id if path else None
        return Saved(length_of(resumable(path)), self._new_tokens, self._new_bytes, last)

    def _extend(self, root: str, cache: KVCache, path: list[Step]) -> bool:
        """Add to `path` what it lacks. False if the trie changed under it, and the write must look again."""
        start = length_of(path)
        if path and path[0].entry.layout != _layout(Contents.of(cache)):
            raise CacheError(
                "The store holds these tokens with other layer shapes or FP8 scales. "
                "Use a namespace for each model, and for each set of scales."
            )
        if path and not self._take_lease(path[-1]):
            return False
        self._trie.refresh(path[:-1], self._settings.ttl)
        if self._codec.profile:
            profiles.publish(self._shelves.backend, self._codec.profile)
        frames = self._frames(cache, path) if start < len(cache) else iter(())
        if frames is None:
            return False
        turn, size = path[-1].entry.turn + 1 if path else 1, sum(footprint(step.entry) for step in path)
        for blob in frames:
            parent, position, deadline = path[-1].entry if path else None, length_of(path), self._deadline()
            parent_key, parent_id = (parent.key, parent.id) if parent else ("", root)
            key = child_key(parent_id, position, token_bytes(cache.tokens[position : position + 1]))
            blank = Entry(
                b"",
                key,
                "",
                parent_key,
                parent_id,
                position,
                "",
                0,
                0,
                turn=turn,
                used=self._trie.clock(),
                leases=[deadline],
            )
            entry = shelve(self._shelves, blob, blank)
            entry = entry._replace(id=chunk_id(key, entry.tokens, entry.digest))
            size += footprint(entry)
            fits = size <= self._settings.max_bytes
            if not fits or not self._trie.add(entry):
                self._shelves.delete(entry.blob)
                return not fits
            self._hold((entry, deadline))
            self._upkeep.usage.add(footprint(entry))
            self._new_tokens, self._new_bytes = self._new_tokens + entry.stop - position, self._new_bytes + len(blob)
            path.append(Step(entry, entry.stop))
        return True

    def _frames(self, cache: KVCache, path: Sequence[Step]) -> Iterator[bytes] | None:
        start, codec = length_of(path), self._codec
        bounds = chunk_bounds(start, len(cache))
        if path and start < path[-1].entry.stop and start + 2 * _FIRST_CHUNK_OF_BRANCH <= bounds[1]:
            bounds.insert(1, start + _FIRST_CHUNK_OF_BRANCH)
        if not codec.needs_context:
            return codec.compress_chunks(cache, bounds)
        if any(step.entry.gaps for step in path) or any(map(cache.first, range(len(cache.keys)))):
            return Codec().compress_chunks(cache, bounds)  # The rows that a closed loop would read are gone.
        stored = self._on_stored_prefix(cache, path)
        return None if stored is None else codec.compress_chunks(stored, bounds)

    def _on_stored_prefix(self, cache: KVCache, path: Sequence[Step]) -> KVCache | None:
        """`cache` with the prefix's bits as the store has them, since those are what a reader will decode against."""
        agreeing = 0
        for entry, stop in path:
            if stop < entry.stop or RowDigest(cache, entry.start).up_to(stop).hex() != entry.digest:
                break
            agreeing += 1
        if agreeing == len(path):
            return cache
        restoration = Restoration(self._codec, self._shelves, path)
        if agreeing:
            restoration.borrow(cache, agreeing)
        if fault := restoration.decode(ahead=False):
            if not fault.lasting:
                raise fault.error
            self._upkeep.discard(fault.entry)
            return None
        merged = Contents.of(cache).allocate(cache.tokens)
        for part in filter(None, (restoration.result(), cache.slice(length_of(path), len(cache)))):
            transcode.copy_rows(part, merged)
        return merged

    def _deadline(self) -> float:
        return self._trie.clock() + LEASE_SECONDS

    def _take_lease(self, step: Step) -> bool:
        now, deadline = self._trie.clock(), self._deadline()

        def lease(entry: Entry) -> Entry:
            return entry._replace(leases=[*(other for other in entry.leases or () if other > now), deadline])

        leased = self._trie.change(step.entry.key, step.entry.id, lease)
        self._hold(leased and (leased, deadline))
        return leased is not None and leased.stop >= step.stop

    def _hold(self, lease: tuple[Entry, float] | None) -> None:
        """Move on to another lease, or to none. An entry's use is dated when it is let go."""
        held, self._lease = self._lease, lease
        if held:
            now = self._trie.clock()

            def release(entry: Entry) -> Entry:
                others = [other for other in entry.leases or () if other != held[1]]
                return entry._replace(used=max(entry.used, now), leases=others or None)

            self._trie.change(held[0].key, held[0].id, release)
