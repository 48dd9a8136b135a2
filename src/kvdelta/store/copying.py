"""Copying a store's conversations into another, which may hold some of them already and be in use.

Frames are copied as they are wherever they fit. A chunk is coded again, by `fast`, if the other store has a part of it,
if it is a delta, or if it was coded against earlier rows whose bits differ there.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvdelta.codec import Codec, encoder_of
from kvdelta.errors import CacheError, FrameError, ModelError, ProfileError, StoreWarning
from kvdelta.format.frame import Chunk, Frame
from kvdelta.io.progress import Progress
from kvdelta.store import catalogue, lessons, pins, profiles
from kvdelta.store.entry import Checkpoint, Entry, Step, token_bytes
from kvdelta.store.reader import Damage, fetch_checkpoint, fetch_frame, obtain_profile
from kvdelta.store.restoration import Restoration
from kvdelta.store.settings import SharedSettings
from kvdelta.store.trie import checkpoints_on, cut, length_of, tokens_of
from kvdelta.store.writer import Coded, Parts, Write

_ATTEMPTS = 5  # The source may be merging or recoding a conversation's chunks as they are read.


@dataclass
class Copied:
    conversations: int = 0
    new_tokens: int = 0
    new_bytes: int = 0
    skipped: int = 0  # Conversations that could not be read, or that did not fit under the cap.


def _extents(path: Sequence[Step]) -> list[tuple[int, int, str]]:
    return [(entry.start, stop, entry.digest) for entry, stop in path]


class Copy:
    def __init__(self, codec: Codec, source: Parts, target: Parts, settings: SharedSettings) -> None:
        """`settings` are the target's."""
        self._codec, self._source, self._target, self._settings = codec, source, target, settings
        self._copied = Copied()

    def run(self, track: Progress) -> Copied:
        survey, ours, theirs = self._source.trie.survey(), self._source.trie.backend, self._target.trie.backend
        branchings = dict.fromkeys((top.id for top in survey.tops), 0)
        for entry in survey.reachable:
            for child in survey.children[entry.id]:
                branchings[child.id] = branchings[entry.id] + (child.start < entry.stop)
        # A chunk goes in whole before any conversation that leaves it midway.
        ends = sorted(filter(survey.is_end, survey.reachable), key=lambda end: (branchings[end.id], end.used))
        for listed in catalogue.every(ours).values():
            self._settings.save()
            catalogue.add(theirs, listed)
        for end in track(ends, "Copying"):
            self._conversation(survey.path_to(end))
        for root, lesson in lessons.every(ours).items():
            with contextlib.suppress(ProfileError):
                self._publish(lesson.profile)
                lessons.change(theirs, root, lambda own, new=lesson: own if own.profile else new._replace(lease=0.0))  # type: ignore[misc]
        return self._copied

    def _conversation(self, path: list[Step]) -> None:
        root, tokens = path[0].entry.parent_id, token_bytes(tokens_of(path))
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                whole = self._write(root, path, tokens)
            except (FrameError, ProfileError, ModelError, CacheError) as error:
                fresh = self._source.trie.match(root, tokens, fresh_from=0)
                if fresh and attempt < _ATTEMPTS and [x.entry.blobs for x in fresh] != [x.entry.blobs for x in path]:
                    path = fresh
                    continue
                if fresh:  # Otherwise it has been removed meanwhile.
                    warnings.warn(
                        f"Conversation {path[-1].entry.id[:12]} was not copied. {error}", StoreWarning, stacklevel=1
                    )
                whole = False
            self._copied.conversations += whole
            self._copied.skipped += not whole
            return

    def _write(self, root: str, path: list[Step], tokens: bytes) -> bool:
        settings, used = self._settings.save(), path[-1].entry.used
        write = Write(
            self._target._replace(trie=self._target.trie.at_time(used)),
            settings,
            root,
            path[-1].entry.aged,
            counts=False,
        )
        contents = fetch_frame(self._source.storage, path[0].entry).header.contents
        saved = write.run(tokens_of(path), contents, [], lambda there: self._frames(path, there))
        self._copied.new_tokens += saved.new_tokens
        self._copied.new_bytes += saved.new_bytes
        for _, checkpoint in checkpoints_on(path):
            if checkpoint.position <= length_of(write.path):
                self._checkpoint(cut(write.path, checkpoint.position)[-1].entry, checkpoint)
        for length in pins.lengths_on(path, tokens):
            pins.pin(self._target.trie, root, token_bytes(tokens_of(cut(path, length))), settings.max_bytes)
        return length_of(write.path) == length_of(path)

    def _frames(self, path: Sequence[Step], there: Sequence[Step]) -> Iterator[Coded]:
        start, rows = length_of(there), None
        same_bits = _extents(there) == _extents(cut(path, start))
        for entry, stop in (step for step in path if step.stop > start):
            is_whole = start <= entry.start and stop == entry.stop
            if is_whole and not entry.reference and (same_bits or entry.recomputed or not entry.looks_back):
                yield Coded(self._as_it_is(fetch_frame(self._source.storage, entry)))
                continue
            if rows is None:
                restoration = Restoration(self._codec, self._source.storage, path, start=max(start, entry.start))
                if fault := restoration.decode():
                    raise fault.error
                if (rows := restoration.rows()) is None:
                    raise Damage("it holds no rows")
            yield Coded(next(encoder_of(Codec("fast")).chunk_frames(rows, [Chunk(max(start, entry.start), stop)])))

    def _as_it_is(self, frame: Frame) -> bytes:
        obtain_profile(self._source.storage, frame)
        self._publish(frame.header.prediction.profile)
        return bytes(frame)

    def _publish(self, digest: str | None) -> None:
        if digest and not profiles.is_published(self._target.trie.backend, digest):
            profiles.obtain(self._source.trie.backend, digest)
            self._target.mender.publish([digest])

    def _checkpoint(self, entry: Entry, checkpoint: Checkpoint) -> None:
        def lacks(each: Entry) -> bool:
            return all(other.position != checkpoint.position for other in each.checkpoints or ())

        def attach(current: Entry) -> Entry:
            both = sorted([*(current.checkpoints or ()), new], key=lambda each: each.position)
            return current._replace(checkpoints=both) if lacks(current) else current

        if lacks(entry):
            self._target.storage.require_version(2)
            blob = self._as_it_is(fetch_checkpoint(self._source.storage, checkpoint))
            new = checkpoint._replace(blob=self._target.storage.save(blob), later=None)
            growth = self._target.upkeep.amend(entry, attach, [new.blob])[1]
            self._target.upkeep.usage.add(growth)
            self._copied.new_bytes += new.size if growth else 0
