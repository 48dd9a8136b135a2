"""Re-encoding stored chunks in place, for upkeep such as ageing and removal.

The new frame decodes to the same bits as the old one, so whatever was coded against the chunk still decodes.
"""

import logging
from collections.abc import Sequence

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, decoder_of, encoder_of
from kvdelta.format.frame import Chunk
from kvdelta.store.entry import Entry, Step
from kvdelta.store.frames import Damage, fetch_frame, obtain_profile, restore_alone
from kvdelta.store.index.survey import Survey
from kvdelta.store.parts import Parts
from kvdelta.store.restoration import Restoration
from kvdelta.store.segments import segment_of

_log = logging.getLogger(__name__)


class Recoder:
    """Restores chunks and replaces their frames. If it is given a `survey`, it keeps that up to date too."""

    def __init__(self, codec: Codec, parts: Parts, survey: Survey | None = None) -> None:
        self.codec, self.parts, self._survey = codec, parts, survey
        self.trie, self.storage, self.upkeep = parts.trie, parts.storage, parts.upkeep

    def restore(self, path: Sequence[Step], start: int = 0) -> KVCache | None:
        """Decode a path from position `start` on. Returns None if a chunk that this needs is damaged."""
        restoration = Restoration(self.codec, self.storage, path, start=start)
        fault = restoration.decode(ahead=False)
        if fault and not fault.proven:
            raise fault.error
        return None if fault else restoration.rows()

    def cut_frame(self, path: Sequence[Step], rows: KVCache) -> bytes:
        """Return a frame of a path's last chunk, with only the tokens that the path uses. `rows` has their rows."""
        entry, stop = path[-1]
        if entry.reach is None:
            return next(encoder_of(Codec()).chunk_frames(rows, [Chunk(entry.start, stop)]))
        return encoder_of(self.codec).recut_frame(rows, segment_of(self.storage, path), entry.start)

    def replace(self, entry: Entry, blob: bytes) -> bool:
        """Make `blob` the entry's frame. Returns False if the entry has changed since it was read."""
        new = self.upkeep.replace(entry, blob)
        if new and self._survey:
            self._survey.replace(new)
        return new is not None

    def release(self, reference: Entry) -> None:
        """Re-encode the deltas against `reference` so that they no longer need it. Damaged ones are skipped."""
        for key in reference.dependants:
            if entry := self.trie.find_dependant(reference, key):
                try:
                    frame = fetch_frame(self.storage, entry)
                    obtain_profile(self.storage, frame)
                    rows = decoder_of(self.codec).restore(
                        frame, reference=restore_alone(self.codec, self.storage, reference)
                    )
                    plan = [Chunk(entry.start, entry.stop)]
                    self.replace(entry, next(encoder_of(self.codec).chunk_frames(rows, plan, frame.header.prediction)))
                except Damage as error:
                    _log.info("A damaged delta was not coded again: %s", error)
