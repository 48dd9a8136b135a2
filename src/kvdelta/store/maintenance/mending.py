"""Keeping the chunks that a write builds on readable, when the store has lost their frames or a profile."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence

from kvdelta.cache import KVCache
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec import Codec, encoder_of
from kvdelta.errors import ProfileError, StoreWarning
from kvdelta.format.frame import Chunk, Prediction
from kvdelta.store import profiles
from kvdelta.store.chunks import CHUNKS, ChunkStorage, coding_of, written_at
from kvdelta.store.entry import Entry, Step
from kvdelta.store.frames import Damage, fetch_frame
from kvdelta.store.index.trie import cut
from kvdelta.store.maintenance.upkeep import Upkeep


class Mender:
    """Puts back, on behalf of a write, what the store has lost of the path that the write builds on."""

    def __init__(self, storage: ChunkStorage, upkeep: Upkeep, own: Prediction) -> None:
        self._storage, self._upkeep = storage, upkeep
        self._profiles = {coding_of(own): own.profile}  # By `Entry.coding`. Only a frame's header names its profile.

    def publish(self, digests: Iterable[str | None]) -> None:
        """Make sure that the store has these profiles."""
        for digest in filter(None, digests):
            profiles.publish(self._storage.backend, digest)

    def discard_lost(self, path: Sequence[Step], *, reads: bool) -> bool:
        """Take a path's lost frames out of the index, so that the write saves them again. Returns whether it had any.

        Args:
            reads: Whether to fetch each frame and check it, and not only see that it exists.
        """
        backend, storage = self._storage.backend, self._storage.without_tiers()

        def is_lost(name: str) -> bool:
            return bool(written_at(name)) and not (storage.fetch(name) if reads else backend.holds(CHUNKS + name))

        frames = [(entry, name) for entry, _ in reversed(path) for name in reversed(entry.blobs)]
        lost = list(itertools.compress(frames, backend.together([functools.partial(is_lost, x) for _, x in frames])))
        for entry, name in lost:
            if name == entry.blob:
                self._upkeep.discard(entry)
            else:
                self._upkeep.detach(entry, name)
        return bool(lost)

    def mend(self, path: Sequence[Step], published: Sequence[str | None], cache: KVCache | None) -> list[Step] | None:
        """Return the part of a path that can be read, or None if a damaged chunk has been removed from it.

        A profile that this machine has goes back into the store. Otherwise a chunk is coded again from `cache`,
        but only with the very same bits, since a host that does have the profile can still read it.
        """
        lost: dict[str | None, ProfileError | None] = dict.fromkeys([None, *published])
        for step in path:
            entry = step.entry
            try:
                digest = self._profile_of(entry)
            except Damage:
                self._upkeep.discard(entry)
                return None
            if digest not in lost:
                lost[digest] = self._put_back(digest)
            if lost[digest] and not (cache and self._recode(step, cache)):
                message = f"Tokens from {entry.start:,} on are stored, but cannot be restored. {lost[digest]}"
                warnings.warn(message, StoreWarning, stacklevel=4)
                return cut(path, entry.start)
        return list(path)

    def _profile_of(self, entry: Entry) -> str | None:
        if entry.coding not in self._profiles:
            self._profiles[entry.coding] = fetch_frame(self._storage, entry).header.prediction.profile
        return self._profiles[entry.coding]

    def _put_back(self, digest: str | None) -> ProfileError | None:
        """Give the store this machine's copy of a profile, and return the error if there is no copy."""
        try:
            self.publish([digest])
        except ProfileError as error:
            return error
        return None

    def _recode(self, step: Step, cache: KVCache) -> bool:
        """Code a chunk again without a profile, if `cache` has its very bits. Returns whether it did."""
        entry = step.entry
        is_at_hand = cache.start <= entry.start and step.stop == entry.stop
        # Other branches may continue a chunk of a segment, and they need its streams, not only its rows.
        if (
            entry.reach is not None
            or not is_at_hand
            or row_digest(cache, entry.start, entry.stop).hex() != entry.digest
        ):
            return False
        blob = next(encoder_of(Codec()).chunk_frames(cache, [Chunk(entry.start, entry.stop)]))
        return self._upkeep.replace(entry, blob) is not None
