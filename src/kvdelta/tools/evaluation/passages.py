"""Turning a text and the tasks into tokens: the contexts that are cached, and what is asked of each."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvdelta.errors import UsageError
from kvdelta.tools.evaluation import tasks, texts
from kvdelta.tools.evaluation.engine import Tokenizer

SCORED_TOKENS = 64
ROOM = 128  # The most tokens that are run on top of a context.
_READ_CHARACTERS, _MOST_CHARACTERS_PER_TOKEN = 2_000_000, 16  # The rest of a huge text is not tokenized.
_REQUEST = "\n\nGo on with this text, or quote from it exactly."
_MARK = "\ue000"  # A character for private use, which no template has.


class Question(NamedTuple):
    """The tokens of a right reply, and the positions of those that the model must choose by itself."""

    task: str
    tokens: list[int]
    positions: list[int]


@dataclass(frozen=True)
class Passage:
    """A context, the text that follows it, and the questions about what was planted in it."""

    context: list[int]
    continuation: list[int]
    questions: list[Question]


class Wrapping(NamedTuple):
    """The tokens before a context's text, and those after it, which end where the model's reply begins."""

    before: list[int]
    after: list[int]

    @classmethod
    def as_chat(cls, tokenizer: Tokenizer) -> "Wrapping":
        """Render the reply as an earlier turn's. Templates give those no thinking, whatever a new turn would get."""
        turns = [("user", f"{_MARK}{_REQUEST}"), ("assistant", _MARK), ("user", "Thanks.")]
        parts = (tokenizer.render([{"role": role, "content": text} for role, text in turns]) or "").split(_MARK)
        if len(parts) != 3:
            return cls(tokenizer.start_tokens(), tokenizer.tokenize("\n\n"))
        before, after, _ = parts
        return cls(
            tokenizer.tokenize_markup(before, starts_prompt=True), tokenizer.tokenize_markup(after, starts_prompt=False)
        )


def _question(tokenizer: Tokenizer, task: str, steps: Sequence[tasks.Step]) -> Question:
    """Tokenize the reply whole, as a note is. A step's answer is all that the text before it does not settle."""
    reply, tokens, positions = "", list[int](), list[int]()
    for given, answer in steps:
        before, reply = tokenizer.tokenize(reply + given), reply + given + answer
        tokens = tokenizer.tokenize(reply)
        settled = next((at for at, token in enumerate(before) if tokens[at] != token), len(before))
        positions += range(settled, len(tokens))
    return Question(task, tokens, positions)


def _planted(tokenizer: Tokenizer, seed: int, count: int, most_tokens: int) -> list[tuple[Question, list[list[int]]]]:
    """Return up to `count` questions of each task, with the tokens of their notes, as far as those fit."""
    planted, size = [], 0
    for problems in zip(*(tasks.problems(task, seed, count) for task in tasks.TASKS), strict=True):
        notes = [[tokenizer.tokenize(f"\n{note}\n") for note in problem.notes] for problem in problems]
        if (size := size + sum(len(note) for each in notes for note in each)) > most_tokens:
            break
        for task, problem, lines in zip(tasks.TASKS, problems, notes, strict=True):
            planted.append((_question(tokenizer, task, problem.steps), lines))
    return planted


def _passage(tokenizer: Tokenizer, chat: Wrapping, text: list[int], length: int, count: int, seed: int) -> Passage:
    """Plant notes at random depths, in up to half of the context. With none to plant, the context is bare text."""
    planted = _planted(tokenizer, seed, count, (length - len(chat.before) - len(chat.after)) // 2)
    before, after = chat if planted else Wrapping(tokenizer.start_tokens(), [])
    kept = length - len(before) - len(after) - sum(len(note) for _, notes in planted for note in notes)
    chance, placed = random.Random(seed), list[tuple[int, list[int]]]()
    for _, notes in planted:
        placed += zip(sorted(chance.sample(range(kept), len(notes))), notes, strict=True)
    body = text[:kept]
    for at, note in sorted(placed, reverse=True):
        body[at:at] = note
    return Passage([*before, *body, *after], text[kept:][: SCORED_TOKENS + 1], [question for question, _ in planted])


def of_text(tokenizer: Tokenizer, name: str, text: str, length: int, windows: int, questions: int) -> list[Passage]:
    """Return up to `windows` passages, spread evenly over a text without overlapping.

    Args:
        questions: How many of each task to ask of each passage.
    """
    needed = length + SCORED_TOKENS + 1
    ids = tokenizer.tokenize(text[: max(_READ_CHARACTERS, _MOST_CHARACTERS_PER_TOKEN * needed * windows)])
    if len(ids) < needed:
        raise UsageError(
            f"The text {name} has {len(ids):,} tokens, not {needed:,}. "
            "Give a longer one with --text, or a shorter --context."
        )
    count, chat = min(windows, len(ids) // needed), Wrapping.as_chat(tokenizer)
    stride = len(ids) // count
    found = [_passage(tokenizer, chat, ids[n * stride :][:needed], length, questions, n) for n in range(count)]
    if questions and not all(each.questions for each in found):
        raise UsageError(
            f"A context of {length:,} tokens has no room for the tasks. Use a longer one, or --facts 0 for KL alone."
        )
    return found


def other_chats(tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    """Yield contexts of `length` tokens, from the text that is kept for fitting."""
    (before, after), ids = Wrapping.as_chat(tokenizer), list[int]()
    if 2 * (len(before) + len(after)) > length:
        before, after = tokenizer.start_tokens(), []
    kept = length - len(before) - len(after)
    for piece in texts.for_fitting():
        ids += tokenizer.tokenize(piece)
        while len(ids) >= kept:
            yield [*before, *ids[:kept], *after]
            del ids[:kept]
