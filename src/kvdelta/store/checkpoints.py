"""Saving one write's checkpoints, and removing the earlier ones that it makes needless.

A state can weigh as much as thousands of tokens, so a conversation keeps only its last few checkpoints. The one that
another conversation or a pin would resume from always stays.
"""

from collections.abc import Callable, Sequence

from kvdelta.codec import Codec
from kvdelta.format.frame import Frame
from kvdelta.store.chunks import coding_of
from kvdelta.store.entry import Checkpoint, CheckpointPlace, Entry, Step
from kvdelta.store.index.marks import NAMED, Mark
from kvdelta.store.index.trie import checkpoints_on, cut, length_of, marks_on, resume_points
from kvdelta.store.maintenance.eviction import footprint
from kvdelta.store.parts import Parts
from kvdelta.store.snapshots import Snapshot

DEFAULT_LIMIT = 4  # The three of a turn, and one before its message, for when that is edited.
_MOST_LATER = 16  # How many later checkpoints one checkpoint lists.


class Checkpoints:
    """The checkpoints of one write.

    Args:
        snapshots: The snapshots within the cache, and the one at its end if it can be resumed there.
        limit: How many checkpoints a conversation keeps, besides those at branches.

    Attributes:
        new_bytes: The size of the frames that `save` added.
        growth: By how many bytes `save` made the store grow, which may be negative.
    """

    def __init__(self, codec: Codec, snapshots: Sequence[Snapshot], limit: int) -> None:
        self._codec = Codec() if codec.rung.method.needs_tokens else codec  # A checkpoint decodes by itself.
        self._snapshots, self._limit = sorted(snapshots, key=lambda each: -len(each.tokens)), limit
        self.new_bytes = self.growth = 0

    def save(
        self, parts: Parts, path: list[Step], length: int, max_bytes: float, is_foreign: Callable[[Mark], bool]
    ) -> None:
        """Save the checkpoints, remove the needless ones, and keep `path` up to date.

        Args:
            length: The length of the whole cache, which the path may fall short of.
            is_foreign: Whether a mark is that of a pin or of another conversation than the write's.
        """
        self._parts, self._path, self._is_foreign = parts, path, is_foreign
        now, later, in_prompt = parts.trie.clock(), list[CheckpointPlace](), list[int]()
        for snapshot in self._snapshots:
            position = len(snapshot.tokens)
            if is_in_prompt := position < length and not snapshot.branch:
                in_prompt.append(position)
            if 0 < position <= length_of(path):
                entry = self._put(snapshot, later if is_in_prompt else None, now, max_bytes)
                if entry and not snapshot.branch:
                    later.append(CheckpointPlace(entry.key, entry.id, position))
        if in_prompt:
            self._drop_unfollowed(min(in_prompt))
        # Up to where another conversation or a pin ends on the path, the checkpoints are that one's.
        foreign = max((mark.position for _, mark in marks_on(path) if is_foreign(mark)), default=0)
        own = [(entry, each) for entry, each in checkpoints_on(path) if not each.branch and each.position > foreign]
        for entry, checkpoint in own[self._limit :]:
            self._drop(CheckpointPlace(entry.key, entry.id, checkpoint.position))

    def _put(
        self, snapshot: Snapshot, later: Sequence[CheckpointPlace] | None, now: float, max_bytes: float
    ) -> Entry | None:
        """Save a snapshot unless the store has it or needs none there. Returns the entry that then holds it."""
        position, path = len(snapshot.tokens), self._path
        index, point = len(cut(path, position)) - 1, resume_points(cut(path, position))[0]
        if point.position == position and not point.checkpoint:
            return None
        holder, new = path[index].entry, None
        if point.position < position:
            blob = self._codec.compress(snapshot.cache)
            # Earlier turns' checkpoints do not count, since a full store removes those first.
            earlier = sum(each.size for _, each in checkpoints_on(path) if not each.branch and each.written < now)
            if len(blob) + sum(footprint(step.entry) for step in path) - earlier > max_bytes:
                return None
            header, name = Frame(blob).header, self._parts.storage.save(blob)
            new = Checkpoint(position, name, len(blob), header.contents.nbytes, coding_of(header.prediction), now)

        def attach(current: Entry) -> Entry:
            """Add the checkpoint, or if another writer came first, keep that writer's frame."""
            by_position = {each.position: each for each in current.checkpoints or ()}
            if (found := by_position.get(position, new)) is None or not current.agrees_with(holder, position):
                return current
            if later is not None:
                known = (place for place in found.later or () if place not in later)
                found = found._replace(later=[*known, *later][-_MOST_LATER:])
            by_position[position] = found._replace(written=now, branch=found.branch or snapshot.branch)
            return current._replace(checkpoints=[by_position[at] for at in sorted(by_position)])

        entry, growth = self._parts.upkeep.amend(holder, attach, [new.blob] if new else [])
        self.growth += growth
        if entry and entry.agrees_with(holder, path[index].stop):
            path[index] = path[index]._replace(entry=entry)
            self.new_bytes += new.size if new and new.blob in entry.blobs else 0
        return entry

    def _drop_unfollowed(self, turn_start: int) -> None:
        """Remove the checkpoints within earlier replies that the path has left behind.

        A template may render a reply differently once it is history. The path then has that turn's prompt, but not
        the end of its reply.
        """
        reached = {step.entry.id: step.stop for step in self._path}
        on_path = checkpoints_on(self._path)
        reply_ends = {(entry.id, each.position) for entry, each in on_path if each.later is None}
        for _, checkpoint in on_path:
            later = checkpoint.later or ()
            if checkpoint.position < turn_start and not any((x.id, x.position) in reply_ends for x in later):
                for place in later:
                    if place.position > reached.get(place.id, 0):
                        self._drop(place, is_off_path=True)

    def _drop(self, place: CheckpointPlace, *, is_off_path: bool = False) -> None:
        """Remove a checkpoint, unless it is at a branch, is pinned, or is where another conversation resumes."""

        def drop(current: Entry) -> Entry:
            kept = [each for each in current.checkpoints or () if each.position != place.position or each.branch]
            if len(kept) == len(current.checkpoints or ()) or current.is_pinned:
                return current
            # A named conversation replaces its own replies, so it keeps all the checkpoints of its last one.
            if is_off_path and any(x.kind == NAMED and x.position >= place.position for x in current.marks):
                return current
            return (
                current
                if self._is_resumed_from(current, place.position)
                else current._replace(checkpoints=kept or None)
            )

        if entry := self._parts.trie.find(place.key, place.id):
            self.growth += self._parts.upkeep.amend(entry, drop)[1]

    def _is_resumed_from(self, holder: Entry, position: int) -> bool:
        """Whether another conversation or a pin ends at a checkpoint, or after it with no other one in between."""
        waiting = [holder]
        while waiting:
            entry = waiting.pop()
            later = (each.position for each in entry.checkpoints or () if each.position > position)
            span = range(position, min(later, default=entry.stop + 1))
            if any(mark.position in span and self._is_foreign(mark) for mark in entry.marks):
                return True
            forks = (fork for fork in entry.children or () if fork[0] in span)
            waiting += filter(None, (self._parts.trie.find_child(entry, fork) for fork in forks))
        return False
