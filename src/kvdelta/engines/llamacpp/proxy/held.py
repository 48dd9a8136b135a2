"""What the proxy knows of the cache in a slot or in a slot file."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvdelta.engines.llamacpp import slots
from kvdelta.engines.llamacpp.proxy.history import History
from kvdelta.engines.llamacpp.proxy.prompts import Ids, shared_length

# A template may render the last few tokens of a prompt differently once they are history.
UNSETTLED_TOKENS = 8
WORTH_A_CHECKPOINT = 64  # The fewest tokens that a checkpoint must save, over the one before it.
MOST_UNCHECKPOINTED = 1 / 64  # The share of a prompt that may lie past the last checkpoint that is saved.


class Label(NamedTuple):
    """Whose rows a cache holds. A request may use only those that have its own label."""

    namespace: str  # That of the API key.
    scales: tuple[float, ...]  # Of each adapter that the server has loaded.

    @property
    def lora(self) -> list[dict[str, float]]:
        """The value of a request's `lora` field that asks for these scales."""
        return [{"id": id_, "scale": scale} for id_, scale in enumerate(self.scales)]


class ResumeRange(NamedTuple):
    """The positions, from `first` to `last`, at which one window or one recurrent state lets a model resume."""

    first: int
    last: int


@dataclass(frozen=True)
class Held:
    """A slot's tokens are known only in part until it is saved, because the server does not report those of a reply.

    Args:
        label: None if nobody may use the rows.
        tokens: The last prompt. Once the slot is saved, its reply too.
        prompt_length: How many of `tokens` were the prompt.
        computed: How many of `tokens` are sure to be there. A request may have been cut short.
        replied: How many unknown tokens follow `tokens`.
        ranges: Where a model with windows or states can resume. None for a model that can resume anywhere.
        trusted: How many of the first rows are known to be as a prefill would give them, or None for all. The server
            may have shifted the others, or a client may have restored them from a file.
        lossy: How many of the first tokens came from a lossy cache.
        storable: False if tokens alone do not determine the rows, as with images.
        checkpointed: On a server that saves no checkpoints, the deepest position at which the proxy has saved one.
        stored: How many of the first tokens the store has, or is about to be given.
        history: That of the last request, if it was a chat.
        questions: The lengths of the last two prompts that ended with a user's message.
        replies_return: Whether the last prompt repeated the reply before it, token for token.
    """

    label: Label | None
    tokens: Ids
    prompt_length: int
    computed: int
    replied: int = 0
    ranges: tuple[ResumeRange, ...] | None = None
    trusted: int | None = None
    lossy: int = 0
    storable: bool = True
    checkpointed: int = 0
    stored: int = 0
    history: History | None = None
    questions: tuple[int, ...] = ()
    replies_return: bool = False

    @property
    def size(self) -> int:
        return len(self.tokens) + self.replied

    @property
    def fallback(self) -> int:
        """Where the next prompt resumes if the last message is edited, or a tool loop's reasoning is dropped."""
        return max((length for length in self.questions if length < self.prompt_length), default=0)

    @property
    def needs_its_end(self) -> bool:
        """Whether the end of the reply earns a checkpoint, on a model that needs them."""
        if not self.history or (self.replies_return and self.size - self.prompt_length >= WORTH_A_CHECKPOINT):
            return True
        ends = [self.checkpointed, *(each.last for each in self.ranges or ())]
        gap = self.prompt_length - max((end for end in ends if end < self.prompt_length), default=0)
        return gap > MOST_UNCHECKPOINTED * self.prompt_length + WORTH_A_CHECKPOINT

    def shared(self, ids: Ids) -> int:
        return shared_length(self.tokens, ids)

    def is_continued_by(self, ids: Ids) -> bool:
        """Whether `ids` is the next turn of this conversation, or the same turn again."""
        return self.shared(ids) >= max(self.prompt_length - UNSETTLED_TOKENS, self.prompt_length // 2, 1)

    def usable(self, ids: Ids) -> int:
        """Return how many tokens the server is sure to reuse. It always runs a prompt's last token again."""
        shared = min(self.shared(ids[:-1]), self.computed)
        if self.ranges is None:
            return shared
        return max((min(each.last, shared) for each in self.ranges if each.first <= shared), default=0)

    def likely(self, ids: Ids) -> int:
        """Return how many tokens the server would reuse if the prompt repeats the reply."""
        repeats = self.replied and self.shared(ids) == self.computed == len(self.tokens) and len(ids) > self.size
        return self.size if repeats else self.usable(ids)

    def with_file(self, file: slots.SlotFile, window: int | None) -> "Held":
        """Return what is known once the server has written this cache to a file."""
        tokens = file.tokens[: file.length].astype(np.int32)
        shared = self.shared(tokens)
        if shared < min(len(tokens), len(self.tokens)):
            # The proxy's reading of a prompt may differ a little from the server's. If it differs much, a client that
            # reaches the server without the proxy has put another conversation here.
            is_ours = 2 * shared >= min(len(tokens), len(self.tokens))
            return dataclasses.replace(self, storable=self.storable and is_ours)
        ranges = None
        if file.form.needs_checkpoints:
            sliding = [file.attention[1:], *(each.attention for each in file.checkpoints.values())]
            lengths = [len(tokens), *file.checkpoints]
            ranges = tuple(
                _resume_range(length, sections, None if file.recurrent else window)
                for length, sections in zip(lengths, sliding, strict=True)
            )
        prompt_length = min(self.prompt_length, len(tokens))
        return dataclasses.replace(
            self, tokens=tokens, prompt_length=prompt_length, computed=len(tokens), replied=0, ranges=ranges
        )


def _resume_range(length: int, sliding: list[slots.Attention], window: int | None) -> ResumeRange:
    """A sliding model can go back as far as its cells still cover a whole window."""
    if not window or not sliding:
        return ResumeRange(length, length)
    first = int(sliding[0].positions.min())
    return ResumeRange(min(first + window, length) if first else 0, length)
