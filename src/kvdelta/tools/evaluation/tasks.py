"""Tasks with right answers. Each plants notes in a text, and asks for them afterwards. All come from a seed.

A question is the beginning of the model's reply, which it must go on with. So no model gets to think or to chat first,
and an answer takes only as many passes as it has tokens.
"""

import itertools
import random
import string
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

_COLOURS = "black blue brown green orange pink red white"
_NOUNS = """anchor apple arrow badge barn basket beach bell bench berry blanket boat bottle bread brick bridge brush
    butter cabin camera candle carpet castle chair cheese cherry circle cliff clock cloud coat coffee copper cotton
    crown desert diamond drum engine feather fence flower forest garden glass grape hammer helmet honey island jacket
    kettle ladder lake lamp lemon magnet maple marble meadow mirror moon needle ocean olive onion paper pearl pencil
    pepper piano pillow planet pocket pond rabbit ribbon river rocket rope saddle salt shadow shell spoon stone sugar
    temple thunder tower tunnel valley violin wagon wheel winter"""
_CONSONANTS = "BCDFGHJKLMNPQRSTVWXZ"


class Step(NamedTuple):
    """Text that the model is given, and the text that it must put after that."""

    given: str
    answer: str


class Problem(NamedTuple):
    """The lines to plant, in their order, and the steps of the reply. It is solved only if every step is right."""

    notes: list[str]
    steps: list[Step]


def _names(chance: random.Random, words: list[str]) -> Iterator[str]:
    """Yield the words in a random order, and then again with a number after each, so that no name comes twice."""
    for number in itertools.chain([""], itertools.count(2)):
        yield from (f"{word}{number}" for word in chance.sample(words, len(words)))


def _facts(chance: random.Random) -> Iterator[Problem]:
    """Recall one number among look-alikes. Each has a twin with the same noun, and others with the same colour."""
    for noun in _names(chance, _NOUNS.split()):
        asked, twin = (f"Code for {colour} {noun}:" for colour in chance.sample(_COLOURS.split(), 2))
        right, wrong = chance.sample(range(1000, 10_000), 2)
        yield Problem(chance.sample([f"{asked} {right}.", f"{twin} {wrong}."], 2), [Step(asked, f" {right}")])


def _chains(chance: random.Random) -> Iterator[Problem]:
    """Follow two or three assignments from a variable back to its number, a line for each.

    Each line starts with the variable that the model has just named, so one wrong link loses the whole chain.
    """
    names = _names(chance, ["".join(letters) for letters in itertools.permutations(_CONSONANTS, 3)])
    for hops in itertools.cycle((2, 3)):
        chain = [*itertools.islice(names, hops), str(chance.randrange(100, 1000))]
        notes = [f"{name} = {value}" for name, value in itertools.pairwise(chain)]
        yield Problem(notes[::-1], [Step(f"\n{name} =", f" {value}") for name, value in itertools.pairwise(chain)])


def _copies(chance: random.Random) -> Iterator[Problem]:
    """Copy a path or an id, which no model could guess, into a tool call."""
    for index, name in enumerate(_names(chance, _NOUNS.split())):
        if index % 2:
            tool, field, value = "close_ticket", "id", str(uuid.UUID(int=chance.getrandbits(128)))[:18]
        else:
            folder, file = chance.sample(_NOUNS.split(), 2)
            tags = ["".join(chance.choices(string.ascii_lowercase + string.digits, k=5)) for _ in range(2)]
            tool, field, value = "read_file", "path", f"src/{folder}/{tags[0]}/{file}_{tags[1]}.py"
        arguments = f'name="{name}", {field}="'
        yield Problem([f'Entry: {arguments}{value}"'], [Step(f"{tool}({arguments}", value)])


TASKS: dict[str, Callable[[random.Random], Iterator[Problem]]] = {
    "facts": _facts,
    "chains": _chains,
    "copies": _copies,
}


def problems(task: str, seed: int, count: int) -> list[Problem]:
    return list(itertools.islice(TASKS[task](random.Random(f"{task} {seed}")), count))
