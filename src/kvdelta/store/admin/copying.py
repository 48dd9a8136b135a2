"""Copying a store's conversations into another, which may hold some of them already and be in use.

Frames are copied as they are wherever they fit. A chunk is coded again, by `fast`, if the other store has a part of it,
if it is a delta, or if it was coded against earlier rows whose bits differ there. A chunk of `sequential` stays on that
rung, in part or whole, as long as the other store has the same start of its segment.
"""

import functools
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, encoder_of
from kvdelta.errors import CacheError, FrameError, ModelError, ProfileError, StoreWarning
from kvdelta.format.frame import Chunk, Frame
from kvdelta.io.progress import Progress
from kvdelta.store import profiles
from kvdelta.store.auto import status
from kvdelta.store.conversations import Conversations
from kvdelta.store.entry import Attachment, Entry, Step
from kvdelta.store.frames import Damage, fetch_attachment, fetch_frame, obtain_profile
from kvdelta.store.index import catalogue
from kvdelta.store.index.marking import Marking
from kvdelta.store.index.marks import PIN, Mark, unnamed
from kvdelta.store.index.settings import Settings
from kvdelta.store.index.trie import bytes_of, cut, length_of, tokens_of
from kvdelta.store.maintenance import pins
from kvdelta.store.maintenance.recoding import Recoder
from kvdelta.store.maintenance.removal import Removal
from kvdelta.store.parts import Parts
from kvdelta.store.restoration import Restoration
from kvdelta.store.segments import last_segment, segment_of
from kvdelta.store.write import Coded, Write

_log = logging.getLogger(__name__)

_ATTEMPTS = 5  # The source may be merging or recoding a conversation's chunks as they are read.


@dataclass
class Copied:
    """The result of `Store.copy_to`."""

    conversations: int = 0
    new_tokens: int = 0
    new_bytes: int = 0
    skipped: int = 0  # Conversations that could not be read, or that did not fit under the cap.


def _unless_learnt(copied: status.Status, own: status.Status) -> status.Status:
    """Return the status of `auto` that the target keeps: its own if it has learnt a profile, or else the source's."""
    return own if own.profile else copied._replace(lease=0.0)


def _extents(path: Sequence[Step]) -> list[tuple[int, int, str]]:
    return [(entry.start, stop, entry.digest) for entry, stop in path]


class Copy:
    """One copy of a whole store into another."""

    def __init__(self, codec: Codec, source: Parts, target: Parts, settings: Settings) -> None:
        """`settings` are those of the target."""
        self._codec, self._source, self._target, self._settings = codec, source, target, settings
        self._copied, self._ids = Copied(), set[str]()

    def run(self, track: Progress) -> Copied:
        survey, ours, theirs = self._source.trie.survey(), self._source.trie.backend, self._target.trie.backend
        branchings = dict.fromkeys((top.id for top in survey.tops), 0)
        for entry in survey.reachable:
            for child in survey.children[entry.id]:
                branchings[child.id] = branchings[entry.id] + (child.start < entry.stop)
        # A chunk goes in whole before any conversation that leaves it midway.
        ends = sorted(filter(survey.is_end, survey.reachable), key=lambda end: (branchings[end.id], end.used))
        for listed in catalogue.every(ours).values():
            catalogue.add(theirs, listed)
        catalogue.add_unlisted(theirs, {top.parent_id for top in survey.tops}.difference(catalogue.every(ours)))
        marks = {entry.id: [x for x in survey.marks_in(entry) if not x.is_transient] for entry in survey.reachable}
        self._ids = {mark.id for each in marks.values() for mark in each}
        stand_in = unnamed("", os.urandom(16))  # It owns what no conversation does, until the copy is complete.
        unowned: list[tuple[str, list[Step]]] = []
        for end in track(ends, "Copying"):
            path = survey.path_to(end)
            root, own, there = path[0].entry.parent_id, self._take_marks(path, marks), self._path(path)
            if there and all(mark.position < length_of(there) for mark in own):
                # It ends with the rest of a replaced reply, which was copied so that its chunk stays as it is.
                Marking(self._target.trie, root, stand_in, may_move=lambda _: False).record(there, length_of(there))
                unowned.append((root, there))
            self._record(root, there, own)
        for root, there in unowned:
            uncut = {entry.id for entry, _ in there}
            Removal(Recoder(self._codec, self._target), lambda x: x.id == stand_in.id, uncut).run(root, bytes_of(there))
        for root, learnt in status.every(ours).items():
            try:
                for digest in learnt.profiles:
                    self._publish(digest)
                status.change(theirs, root, functools.partial(_unless_learnt, learnt))
            except ProfileError as error:
                _log.warning("A learnt profile was not copied: %s", error)
        return self._copied

    @staticmethod
    def _take_marks(path: Sequence[Step], waiting: dict[str, list[Mark]]) -> list[Mark]:
        """Return the marks on a path that no earlier path had, the deepest first, and take them out of `waiting`."""
        taken = [mark for entry, stop in path for mark in waiting[entry.id] if mark.position <= stop]
        for entry, stop in path:
            waiting[entry.id] = [mark for mark in waiting[entry.id] if mark.position > stop]
        return taken[::-1]

    def _record(self, root: str, there: Sequence[Step], marks: Sequence[Mark]) -> None:
        """Record these conversations and pins on the path that the target now has."""
        for mark in marks:
            is_whole = mark.position <= length_of(there)
            if mark.kind != PIN:
                self._copied.conversations += is_whole
                self._copied.skipped += not is_whole
            if there and mark.kind == PIN:
                pins.pin(self._target.trie, root, bytes_of(cut(there, mark.position)), self._settings.max_bytes, mark)
            elif there:
                marking = Marking(self._target.trie, root, mark, may_move=lambda id_: id_ not in self._ids)
                marking.record(there, mark.position)
                Conversations(self._codec, self._target).remove_replaced(marking)

    def _path(self, path: list[Step]) -> list[Step]:
        """Copy a path's chunks and checkpoints, and return what the target then has of it."""
        root, tokens = path[0].entry.parent_id, bytes_of(path)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._write(root, path)
            except (FrameError, ProfileError, ModelError, CacheError) as error:
                fresh = self._source.trie.match(root, tokens, fresh_from=0)
                if fresh and attempt < _ATTEMPTS and [x.entry.blobs for x in fresh] != [x.entry.blobs for x in path]:
                    path = fresh
                    continue
                if fresh:  # Otherwise it has been removed meanwhile.
                    warnings.warn(
                        f"Conversation {path[-1].entry.id[:12]} was not copied. {error}", StoreWarning, stacklevel=1
                    )
                break
        return []

    def _write(self, root: str, path: list[Step]) -> list[Step]:
        last = path[-1].entry
        dated = self._target._replace(trie=self._target.trie.at_time(last.used))
        write = Write(dated, self._settings, root, last.aged, counts=False)
        contents = fetch_frame(self._source.storage, path[0].entry).header.contents
        saved = write.run(tokens_of(path), contents, [], lambda there: self._frames(path, there))
        self._copied.new_tokens += saved.new_tokens
        self._copied.new_bytes += saved.new_bytes
        for attachment in (each for entry, stop in path for each in entry.attachments if each.position <= stop):
            if attachment.position <= length_of(write.path):
                self._attach(cut(write.path, attachment.position)[-1].entry, attachment)
        return write.path

    def _frames(self, path: Sequence[Step], there: Sequence[Step]) -> Iterator[Coded]:
        """Yield frames for the part of the source's `path` that the target lacks. `there` is the part that it has."""
        start, rows = length_of(there), None
        same_bits = _extents(there) == _extents(cut(path, start))
        same_segment = self._has_same_segment(path, there)
        for entry, stop in (step for step in path if step.stop > start):
            is_whole, first = start <= entry.start and stop == entry.stop, max(start, entry.start)
            in_segment = entry.reach is not None and (entry.origin >= start or same_segment)
            is_free = in_segment or not (entry.reference or entry.reach)
            if is_whole and is_free and (same_bits or entry.recomputed or not entry.looks_back):
                yield Coded(self._as_it_is(fetch_frame(self._source.storage, entry)))
                continue
            if rows is None:
                rows = self._rows(self._source, path, first)
            if in_segment:
                segment = segment_of(self._source.storage, cut(path, stop))
                yield Coded(self._as_it_is(Frame(encoder_of(self._codec).recut_frame(rows, segment, first))))
            else:
                yield Coded(next(encoder_of(Codec("fast")).chunk_frames(rows, [Chunk(first, stop)])))

    def _has_same_segment(self, path: Sequence[Step], there: Sequence[Step]) -> bool:
        """Whether the target's path ends in a segment that the source's goes on with, and has the same rows in it."""
        ours = cut(path, length_of(there))
        if not last_segment(ours) or not last_segment(there):
            return False
        own, other = ours[-1].entry, there[-1].entry
        if (own.origin, own.coding) != (other.origin, other.coding):
            return False
        if _extents(last_segment(ours)) == _extents(last_segment(there)):
            return True
        return self._rows(self._source, ours, own.origin).same_bits(self._rows(self._target, there, own.origin))

    def _rows(self, parts: Parts, path: Sequence[Step], start: int) -> KVCache:
        restoration = Restoration(self._codec, parts.storage, path, start=start)
        if fault := restoration.decode():
            raise fault.error
        if (rows := restoration.rows()) is None:
            raise Damage("it holds no rows")
        return rows

    def _as_it_is(self, frame: Frame) -> bytes:
        """Return a frame's bytes, after giving the target the profile that the frame needs."""
        obtain_profile(self._source.storage, frame)
        self._publish(frame.header.prediction.profile)
        return bytes(frame)

    def _publish(self, digest: str | None) -> None:
        if digest and not profiles.is_published(self._target.trie.backend, digest):
            profiles.obtain(self._source.trie.backend, digest)
            self._target.mender.publish([digest])

    def _attach(self, entry: Entry, attachment: Attachment) -> None:
        """Copy a checkpoint or windows' rows into one of the target's entries, unless that has its like already."""

        def attach(current: Entry) -> Entry:
            is_in_place = current.agrees_with(entry, attachment.position)
            return current.with_attachments([new, *current.attachments]) if is_in_place else current

        if entry.with_attachments([attachment, *entry.attachments]) != entry:
            blob = self._as_it_is(fetch_attachment(self._source.storage, attachment))
            new = attachment._replace(blob=self._target.storage.save(blob))
            growth = self._target.upkeep.amend(entry, attach, [new.blob])[1]
            self._target.upkeep.usage.add(growth)
            self._copied.new_bytes += new.size if growth else 0
