"""Coding stored chunks again with the same bits, so that whatever was coded against them still decodes."""

import contextlib

from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.contents import Contents
from kvdelta.errors import CacheError, FrameError, ProfileError
from kvdelta.frame import Chunk
from kvdelta.store.entry import Entry
from kvdelta.store.eviction import footprint
from kvdelta.store.reader import Restoration, fetch_frame, obtain_profile, restore_alone
from kvdelta.store.shelves import Shelves
from kvdelta.store.trie import Trie, cut
from kvdelta.store.upkeep import Upkeep
from kvdelta.store.writer import shelve


class Recoder:
    """It keeps its survey up to date with its own changes."""

    def __init__(self, codec: Codec, trie: Trie, shelves: Shelves, upkeep: Upkeep) -> None:
        self.codec, self.trie, self.shelves, self.upkeep, self.survey = codec, trie, shelves, upkeep, trie.survey()

    def restore(self, entry: Entry, stop: int) -> KVCache | None:
        """The path through `entry` up to `stop`, or None if it is damaged."""
        restoration = Restoration(self.codec, self.shelves, cut(self.survey.path_to(entry), stop))
        fault = restoration.decode(ahead=False)
        if fault and not fault.lasting:
            raise fault.error
        return None if fault else restoration.result(to_resume=False)

    def replace(self, entry: Entry, blob: bytes) -> bool:
        """One compare-and-swap changes an entry's frame for one that needs no reference. False if it had changed."""
        new = shelve(self.shelves, blob, entry._replace(reference=None))

        def swap(current: Entry) -> Entry:
            usage = {name: getattr(current, name) for name in ("used", "visits", "leases")}
            return new._replace(**usage) if current.blob == entry.blob else current

        result = self.trie.change(entry.key, entry.id, swap)
        replaced = result is not None and result.blob == new.blob
        self.shelves.delete(entry.blob if replaced else new.blob)
        if replaced:
            self.upkeep.usage.add(footprint(new) - footprint(entry))
            self.survey.replace(new)
        return replaced

    def release(self, reference: Entry) -> None:
        """Code the deltas against an entry without it. One that cannot be decoded is of no more use anyway."""
        for id_ in self.survey.dependants.pop(reference.id, ()):
            if (entry := self.survey.entries.get(id_)) and entry.reference:
                with contextlib.suppress(FrameError, ProfileError, CacheError):
                    frame = fetch_frame(self.shelves, entry)
                    obtain_profile(self.shelves, frame)
                    rows = self.codec.restore(
                        frame, Contents.allocate, reference=restore_alone(self.codec, self.shelves, reference)
                    )
                    plan = [Chunk(entry.start, entry.stop)]
                    self.replace(entry, next(self.codec.compress_chunks(rows, plan, frame.header.prediction)))
