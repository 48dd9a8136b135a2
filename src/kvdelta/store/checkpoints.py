"""Saving one write's checkpoints, and thinning those that it makes needless.

A state can weigh as much as thousands of tokens, so a conversation keeps only its last few.
"""

from collections.abc import Sequence
from typing import Any

from kvdelta.codec import Codec
from kvdelta.format.frame import Frame
from kvdelta.store.chunks import ChunkStorage, coding_of
from kvdelta.store.entry import Checkpoint, Entry, Step
from kvdelta.store.index.marks import NAMED, PIN
from kvdelta.store.index.trie import checkpoints_on, cut, length_of, resume_points
from kvdelta.store.maintenance.eviction import footprint
from kvdelta.store.maintenance.upkeep import Upkeep, named
from kvdelta.store.snapshots import Snapshot

DEFAULT_LIMIT = 4  # The three of a turn, and one before its message, for when that is edited.
_MOST_LINKS = 16


class Checkpoints:
    """The checkpoints of one write.

    Args:
        snapshots: Those within the cache, and the one at its end if it can be resumed there.
        limit: How many a path keeps, besides those at branches.
    """

    def __init__(self, codec: Codec, snapshots: Sequence[Snapshot], limit: int) -> None:
        self._codec = Codec() if codec.rung.method.needs_tokens else codec  # A checkpoint decodes by itself.
        self._snapshots, self._limit = sorted(snapshots, key=lambda each: -len(each.tokens)), limit
        self.new_bytes = self.growth = 0

    def save(
        self,
        storage: ChunkStorage,
        upkeep: Upkeep,
        path: list[Step],
        length: int,
        now: float,
        max_bytes: float,
        foreign: int,
    ) -> None:
        """Save the checkpoints, thin the earlier ones, and keep `path` up to date.

        Args:
            length: That of the whole cache, which the path may fall short of.
            foreign: Where another conversation or a pin ends on the path. The checkpoints up to there are its own.
        """
        self._storage, self._upkeep, self._path = storage, upkeep, path
        later: list[list[Any]] = []
        for snapshot in self._snapshots:
            position = len(snapshot.tokens)
            in_prompt = position < length and not snapshot.branch
            if 0 < position <= length_of(path) and (
                entry := self._put(snapshot, later if in_prompt else None, now, max_bytes)
            ):
                later = later if snapshot.branch else [*later, [entry.key, entry.id, position]]
        own = [len(each.tokens) for each in self._snapshots if len(each.tokens) < length and not each.branch]
        if own:
            self._drop_unfollowed(min(own))
        ordinary = [
            (entry, each) for entry, each in checkpoints_on(path) if not each.branch and each.position > foreign
        ]
        for entry, checkpoint in ordinary[self._limit :]:
            self.growth -= 0 if entry.is_pinned else upkeep.drop_checkpoints(entry, named(checkpoint.blob))

    def _put(self, snapshot: Snapshot, later: list[list[Any]] | None, now: float, max_bytes: float) -> Entry | None:
        """The entry that then has a checkpoint at this position, if any has."""
        position, path = len(snapshot.tokens), self._path
        index = len(cut(path, position)) - 1
        point = resume_points(cut(path, position))[0]
        if point.position == position and not point.checkpoint:
            return None
        offered = []
        if (new := point.checkpoint) is None or point.position < position:
            blob = self._codec.compress(snapshot.cache)
            # Earlier turns' checkpoints do not count, since a full store removes those first.
            earlier = sum(each.size for _, each in checkpoints_on(path) if not each.branch and each.written < now)
            if len(blob) + sum(footprint(step.entry) for step in path) - earlier > max_bytes:
                return None
            header = Frame(blob).header
            offered = [self._storage.save(blob)]
            new = Checkpoint(position, offered[0], len(blob), header.contents.nbytes, coding_of(header.prediction), now)

        def attach(current: Entry) -> Entry:
            """The first writer's frame stands."""
            others = [each for each in current.checkpoints or () if each.position != position]
            found = next(
                (each for each in current.checkpoints or () if each.position == position), new if offered else None
            )
            if found is None or position > current.stop:
                return current
            links = found.later
            if later is not None:
                links = [*(link for link in links or () if link not in later), *later][-_MOST_LINKS:]
            found = found._replace(written=now, branch=found.branch or snapshot.branch, later=links)
            return current._replace(checkpoints=sorted([*others, found], key=lambda each: each.position))

        entry, growth = self._upkeep.amend(path[index].entry, attach, offered)
        self.growth += growth
        if entry:
            path[index] = path[index]._replace(entry=entry)
            self.new_bytes += new.size if offered and new.blob in entry.blobs else 0
        return entry

    def _drop_unfollowed(self, turn_start: int) -> None:
        """A template may render a reply differently once it is history. The path then leaves that reply behind.

        So where the path has an earlier turn's prompt, and the end of none of its replies, the rest of that turn's
        checkpoints serve nobody.
        """
        reached = {step.entry.id: step.stop for step in self._path}
        on_path = checkpoints_on(self._path)
        ends = {(entry.id, each.position) for entry, each in on_path if each.later is None}
        for _, checkpoint in on_path:
            links = checkpoint.later or ()
            if checkpoint.position < turn_start and not any((id_, position) in ends for _, id_, position in links):
                for key, id_, position in links:
                    if position > reached.get(id_, 0):
                        self._drop_at(key, id_, position)

    def _drop_at(self, key: str, id_: str, position: int) -> None:
        def drop(entry: Entry) -> Entry:
            if any(mark.position >= position and mark.kind in (NAMED, PIN) for mark in entry.marks):
                return entry
            kept = [each for each in entry.checkpoints or () if each.position != position or each.branch]
            return entry._replace(checkpoints=kept or None)

        self.growth += self._upkeep.amend(Entry(b"", key, id_, "", "", 0, "", 0, 0), drop)[1]
