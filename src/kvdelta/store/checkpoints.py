"""Saving one write's checkpoints, and removing the earlier ones that it makes needless.

A state can weigh as much as thousands of tokens, so a conversation keeps only its first checkpoint and its last few.
One that prompts share, or that another conversation or a pin would resume from, always stays.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, encoder_of
from kvdelta.format import frame
from kvdelta.format.frame import Frame
from kvdelta.store import states
from kvdelta.store.chunks import coding_of, save_window_rows
from kvdelta.store.entry import Attachment, Checkpoint, Entry, Step
from kvdelta.store.index import replies, windows
from kvdelta.store.index.marks import Mark
from kvdelta.store.index.trie import checkpoints_on, cut, length_of, marks_on, resume_points
from kvdelta.store.maintenance.eviction import footprint
from kvdelta.store.parts import Parts
from kvdelta.store.snapshots import Snapshot

DEFAULT_LIMIT = 2  # The one after the last message, and the one before that message, for when it is edited.


class Turn(NamedTuple):
    """What an engine knows of the turn that a write belongs to."""

    tokens: bytes  # The whole conversation's, which may go on past the rows that are written.
    reply_from: int | None = None  # If they end with a reply: where the prompt's last message ends.
    replaces: Collection[str] = ()  # The ids of the conversation's earlier turns.
    keeps: Collection[int] = ()  # Positions at which a later prompt may part, whose checkpoints are kept.
    continues: bool = False  # Whether an earlier part of the turn has been written.


def _without_checkpoint(entry: Entry, position: int) -> Entry:
    return entry.keeping(lambda each: not (isinstance(each, Checkpoint) and each.position == position))


class Checkpoints:
    """The checkpoints of one write.

    Args:
        codec: It codes the windows' rows. If it is lossy, the states are kept in 8 bits.
        limit: How many checkpoints in prompts a conversation keeps, unless this one write gives it more.

    Attributes:
        new_bytes: The size of the frames that `save` added.
        growth: By how many bytes `save` made the store grow, which may be negative.
    """

    def __init__(self, codec: Codec, snapshots: Sequence[Snapshot], limit: int, turn: Turn | None = None) -> None:
        self._is_lossy = codec.rung.provenance == "lossy"
        self._codec = Codec() if codec.rung.method.needs_tokens else codec  # A checkpoint decodes by itself.
        self._snapshots = sorted(snapshots, key=lambda each: -len(each.tokens))  # The deepest has first call on room.
        self._limit, self._turn = limit, turn or Turn(b"")
        self.new_bytes = self.growth = 0

    def save(self, parts: Parts, path: list[Step], max_bytes: float, is_foreign: Callable[[Mark], bool]) -> None:
        """Save the checkpoints, remove the needless ones, and keep `path` up to date.

        Args:
            is_foreign: Whether a mark is that of a pin or of another conversation than the write's.
        """
        self._parts, self._path, self._max_bytes, self._is_foreign = parts, path, max_bytes, is_foreign
        self._now, turn = parts.trie.clock(), self._turn
        reply = replies.note_of(path, turn.tokens, turn.reply_from) if turn.reply_from else None
        for snapshot in self._snapshots:
            if 0 < len(snapshot.tokens) <= length_of(path):
                self._put(snapshot)
        last = next((each for _, each in checkpoints_on(path) if not each.ends_reply), None)
        if last and reply:
            self._revise(last.position, lambda found: found._replace(reply=reply))
        self._thin()

    def _put(self, snapshot: Snapshot) -> None:
        """Save whatever the store lacks of a snapshot, unless a model needs no checkpoint there."""
        position, path = len(snapshot.tokens), self._path
        point = resume_points(cut(path, position))[0]
        if point.position == position and not point.checkpoint:
            return
        known = next((each for _, each in checkpoints_on(path) if each.position == position), None)
        first = known.first if known else snapshot.shared_from
        gaps = [] if first is None else windows.missing(path, first, position)
        if gaps and gaps[0].start < snapshot.cache.start:
            return
        # The checkpoint goes in before its rows, or a sweep could take those for needless.
        if not known and not self._put_frame(snapshot, first):
            return
        for blob in self._window_frames(snapshot.cache, gaps):
            if not self._has_room(len(blob)):
                self._amend(position, lambda entry: _without_checkpoint(entry, position))
                return
            self._attach(save_window_rows(self._parts.storage, blob))

        def with_kind(found: Checkpoint) -> Checkpoint:
            return found._replace(
                written=self._now,
                branch=found.branch or snapshot.kind == "shared",
                ends_reply=found.ends_reply and snapshot.kind == "reply",
            )

        self._revise(position, with_kind)

    def _window_frames(self, cache: KVCache, gaps: Sequence[range]) -> Iterator[bytes]:
        """Yield frames of these rows. One ends at each of the write's checkpoints, so that the later ones share it."""
        encoder, cuts = encoder_of(self._codec), [len(each.tokens) for each in self._snapshots]
        cuts += [frame.SINKS] if self._is_lossy else []  # The rows after them may be quantised later.
        for gap in gaps:
            bounds = sorted({*frame.chunk_bounds(gap.start, gap.stop), *(at for at in cuts if at in gap)})
            yield from encoder.chunk_frames(encoder.adopt(cache.without_states()), frame.cut(bounds))

    def _put_frame(self, snapshot: Snapshot, first: int | None) -> bool:
        """Save a checkpoint with its states, and its windows unless those are shared. Returns whether it fits."""
        cache = snapshot.cache
        own = cache if first is None else cache.slice(cache.stop, cache.stop)
        own = states.quantised(own) if self._is_lossy and own.states else own
        blob = (self._codec if len(own) else Codec("fast")).compress(own)
        if not self._has_room(len(blob)):
            return False
        name, coding = self._parts.storage.save(blob), coding_of(Frame(blob, sound=True).header.prediction)
        new = Checkpoint(cache.stop, name, len(blob), snapshot.whole_bytes, coding, self._now, first=first)
        self._attach(new._replace(branch=snapshot.kind == "shared", ends_reply=snapshot.kind == "reply"))
        return True

    def _has_room(self, size: int) -> bool:
        """Whether the path can take so many more bytes. What only earlier turns need is not counted, as it can go."""
        held = sum(footprint(step.entry) for step in self._path)
        earlier = sum(x.size for _, x in checkpoints_on(self._path) if not x.branch and x.written < self._now)
        first = min(each.shared_from or 0 for each in self._snapshots)
        earlier += sum(x.size for entry, _ in self._path for x in entry.windows if x.position <= first)
        return size + held - earlier <= self._max_bytes

    def _attach(self, new: Attachment) -> None:
        """Add a frame to the path. If another writer came first, that writer's frame stays."""
        entry = self._amend(new.position, lambda x: x.with_attachments([new, *x.attachments]), [new.blob])
        self.new_bytes += new.size if entry and new.blob in entry.blobs else 0

    def _revise(self, position: int, change: Callable[[Checkpoint], Checkpoint]) -> None:
        """Change the record of the checkpoint at a position, if there is one."""

        def revise(entry: Entry) -> Entry:
            found = [change(each) for each in entry.checkpoints or () if each.position == position]
            return entry.with_attachments([*entry.attachments, *found])

        self._amend(position, revise)

    def _amend(self, position: int, change: Callable[[Entry], Entry], offered: Sequence[str] = ()) -> Entry | None:
        """Change the path's entry that holds a position, unless a merge has given it other tokens there."""
        index = len(cut(self._path, position)) - 1
        holder, stop = self._path[index]
        entry, growth = self._parts.upkeep.amend(
            holder, lambda current: change(current) if current.agrees_with(holder, position) else current, offered
        )
        self.growth += growth
        if entry and entry.agrees_with(holder, stop):
            self._path[index] = Step(entry, stop)
        return entry

    def _thin(self) -> None:
        """Remove the conversation's checkpoints that are no longer worth their bytes."""
        on_path = [each for _, each in checkpoints_on(self._path)]
        # Up to where another conversation or a pin ends on the path, the checkpoints are that one's.
        foreign = max((mark.position for _, mark in marks_on(self._path) if self._is_foreign(mark)), default=0)
        own = [each for each in on_path if not each.branch and each.position > foreign]
        given = {len(each.tokens) for each in self._snapshots if each.kind == "prompt"}
        wanted = given | {next((x.position for x in on_path if x.position <= at), 0) for at in self._turn.keeps}
        others = [each.position for each in own if not each.ends_reply and each.position not in wanted]
        room = max(self._limit - sum(each.position in wanted for each in own), 0)
        # With only token ids to go by, the first checkpoint is the nearest thing to the end of a system prompt.
        kept = {*wanted, *others[:room], *(each.position for each in (*on_path[:1], *on_path[-1:]))}
        for checkpoint in own:
            if checkpoint.position not in kept:
                self._amend(checkpoint.position, functools.partial(self._without, checkpoint.position))

    def _without(self, position: int, entry: Entry) -> Entry:
        """Return an entry without a checkpoint, unless that is shared, is pinned, or is where another chat resumes."""
        is_shared = any(each.position == position and each.branch for each in entry.checkpoints or ())
        if is_shared or entry.is_pinned or self._is_resumed_from(entry, position):
            return entry
        return _without_checkpoint(entry, position)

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
