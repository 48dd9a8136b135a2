"""`Stored`, which tells an engine what the store has of a sequence, so that it can give only the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from kvdelta.store.entry import Step
from kvdelta.store.index import replies, windows
from kvdelta.store.index.trie import cut, length_of, marks_on, resume_points

WORTH_A_CHECKPOINT = 16  # The fewest tokens that a checkpoint must save over the one before it, unless it is asked for.


class Stored(NamedTuple):
    path: Sequence[Step] = ()  # The stored path of the tokens, whether or not a model can resume at its end.
    tokens: bytes = b""

    @property
    def rows(self) -> int:
        """How many of the tokens have their rows in the store."""
        return length_of(self.path)

    def resumes_at(self, position: int) -> bool:
        return resume_points(cut(self.path, position))[0].position == position

    def window_from(self, position: int, window: int) -> int:
        """Return the position from which a snapshot at `position` must hold the rows of its sliding layers."""
        gaps = windows.missing(self.path, max(position - window + 1, 0), position)
        return gaps[0].start if gaps else position

    def keeps_reply(self, prompt_end: int, reply_end: int) -> bool:
        """Whether the end of a reply earns a checkpoint, given that there is one at `prompt_end`."""
        return reply_end - prompt_end >= WORTH_A_CHECKPOINT and replies.come_back(self.path, self.tokens)

    @property
    def previous(self) -> str | None:
        """The id of the longest conversation that these tokens extend, if there is one."""
        ends = [mark for _, mark in marks_on(self.path) if mark.is_conversation]
        return max(ends).id if ends else None
