"""Fetching the earlier chunks that a chunk of `sequential` continues. `kvdelta.codec.segments` explains segments."""

import functools
from collections.abc import Sequence

from kvdelta.codec.segments import Past
from kvdelta.format.frame import SEGMENT_TOKENS, Frame
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import Entry, Step
from kvdelta.store.frames import Damage, fetch_current
from kvdelta.store.index.trie import length_of

_BYTES_AT_ONCE = 1 << 29


class DamagedPast(Damage):
    """Damage to an earlier chunk of a segment, which is `entry`, and not to the chunk that continues it."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(f"the chunk at token {entry.start:,}, which later ones continue, is missing or has changed")
        self.entry = entry


def rows_at_once(entry: Entry) -> int:
    """Return how many rows like this chunk's to hold uncompressed: a whole segment's, unless those are very large."""
    return min(_BYTES_AT_ONCE * (entry.stop - entry.start) // max(entry.raw_size, 1), SEGMENT_TOKENS)


def last_segment(path: Sequence[Step]) -> list[Step]:
    """Return the steps of the segment that a path ends in, or none if its last chunk is in no segment."""
    if not path or path[-1].entry.reach is None:
        return []
    return [step for step in path if step.entry.start >= path[-1].entry.origin]


def segment_of(storage: ChunkStorage, path: Sequence[Step]) -> Past:
    """Fetch the chunks of the segment that a path ends in, as far as the path follows them."""

    def fetch(entry: Entry) -> Frame:
        try:
            return fetch_current(storage, entry)[1]
        except Damage as error:
            raise DamagedPast(entry) from error

    past, steps = Past(), last_segment(path)
    frames = storage.backend.together([functools.partial(fetch, entry) for entry, _ in steps])
    for frame, (_, stop) in zip(frames, steps, strict=True):
        past = past.then_frame(frame, stop)
    return past


def past_after(storage: ChunkStorage, path: Sequence[Step]) -> Past:
    """Fetch what a new chunk at the end of a path can continue."""
    return segment_of(storage, path) if length_of(path) % SEGMENT_TOKENS else Past()
