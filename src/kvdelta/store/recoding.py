"""Re-encoding stored chunks in place, for upkeep such as ageing and removal.

The new frame decodes to the same bits as the old one, so whatever was coded against the chunk still decodes.
"""

import contextlib

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, decoder_of, encoder_of
from kvdelta.format.frame import Chunk
from kvdelta.store.entry import Entry
from kvdelta.store.reader import Damage, fetch_frame, obtain_profile, restore_alone
from kvdelta.store.restoration import Restoration
from kvdelta.store.trie import cut
from kvdelta.store.writer import Parts


class Recoder:
    """Restores and replaces chunks. It holds a snapshot of the index, `survey`, and applies its own changes to it."""

    def __init__(self, codec: Codec, parts: Parts) -> None:
        self.codec, self.parts, self.survey = codec, parts, parts.trie.survey()
        self.trie, self.storage, self.upkeep = parts.trie, parts.storage, parts.upkeep

    def restore(self, entry: Entry, stop: int) -> KVCache | None:
        """Decode the path through `entry` up to position `stop`. Returns None if a chunk on it is damaged."""
        restoration = Restoration(self.codec, self.storage, cut(self.survey.path_to(entry), stop))
        fault = restoration.decode(ahead=False)
        if fault and not fault.proven:
            raise fault.error
        return None if fault else restoration.rows()

    def replace(self, entry: Entry, blob: bytes) -> bool:
        """Make `blob` the entry's frame. Returns False if the entry has changed since it was read."""
        new = self.upkeep.replace(entry, blob)
        if new:
            self.survey.replace(new)
        return new is not None

    def release(self, reference: Entry) -> None:
        """Re-encode the deltas against `reference` so that they no longer need it. Damaged ones are skipped."""
        for id_ in self.survey.dependants.pop(reference.id, ()):
            if (entry := self.survey.entries.get(id_)) and entry.reference:
                with contextlib.suppress(Damage):
                    frame = fetch_frame(self.storage, entry)
                    obtain_profile(self.storage, frame)
                    rows = decoder_of(self.codec).restore(
                        frame, reference=restore_alone(self.codec, self.storage, reference)
                    )
                    plan = [Chunk(entry.start, entry.stop)]
                    self.replace(entry, next(encoder_of(self.codec).chunk_frames(rows, plan, frame.header.prediction)))
