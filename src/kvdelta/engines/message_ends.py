"""Finding, from token ids alone, where a prompt's messages end. Those are the places worth a checkpoint."""

from collections.abc import Collection, Sequence

from kvdelta.store.stored import WORTH_A_CHECKPOINT

OPENING_TOKENS = 32  # A chat template adds at most about this many after the last message, to open the reply.


def first_message_end(prompt: Sequence[int], end_tokens: Collection[int]) -> int:
    """Return the position after the first message, or 0. If it is a system prompt, other conversations share it."""
    return next((at for at in range(WORTH_A_CHECKPOINT, len(prompt) + 1) if prompt[at - 1] in end_tokens), 0)


def last_message_end(prompt: Sequence[int], end_tokens: Collection[int]) -> int:
    """Return the position after the last message, or 0. The next turn's prompt agrees with this one up to there."""
    near_end = range(len(prompt), max(len(prompt) - OPENING_TOKENS, 0), -1)
    return next((at for at in near_end if prompt[at - 1] in end_tokens), 0)
