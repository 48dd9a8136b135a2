"""Whether a conversation's replies come back token for token, and so whether the end of the next earns a checkpoint.

A template may render a reply differently once it is history, and its text may be tokenized otherwise than it was
sampled. So the last checkpoint in each prompt notes a digest of the reply that followed, for the next turn to check.
"""

from collections.abc import Sequence

from kvdelta.store.entry import TOKEN_BYTES, Checkpoint, Reply, Step
from kvdelta.store.index.marks import digest_of
from kvdelta.store.index.trie import checkpoints_on


def _last_noted(path: Sequence[Step]) -> Checkpoint | None:
    return next((each for _, each in checkpoints_on(path) if each.reply), None)


def come_back(path: Sequence[Step], tokens: bytes) -> bool:
    """Whether these tokens hold the last reply that their path has noted, and all before it came back too."""
    reply = last.reply if (last := _last_noted(path)) else None
    return (
        reply is not None and not reply.is_doubted and digest_of(tokens[: reply.length * TOKEN_BYTES]) == reply.digest
    )


def was_asked(path: Sequence[Step], reply_from: int) -> bool:
    """Whether a prompt that ends at this position has had a reply before, and so is not that conversation's next."""
    reply = last.reply if (last := _last_noted(path)) else None
    return reply is not None and reply.start == reply_from


def note_of(path: Sequence[Step], tokens: bytes, reply_from: int) -> Reply:
    """Return the note for a conversation that ends with these tokens.

    After one reply has failed to come back, all are doubted, since each later failure would strand a checkpoint. The
    note on a shared checkpoint may be another conversation's, and casts no doubt.
    """
    last, is_doubted = _last_noted(path), False
    if last and last.reply and not last.branch:
        is_doubted = last.reply.is_doubted if last.reply.start == reply_from else not come_back(path, tokens)
    return Reply(reply_from, len(tokens) // TOKEN_BYTES, digest_of(tokens), is_doubted)
