"""What the *scan* kernel is given. It is the loop over tokens of the `sequential` rung (docs/format.md).

A scan takes one group of channels through a run of tokens. It predicts each token's coefficients from those of earlier
tokens, and reads or writes the rounded difference. Coefficients are measured in steps.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array

HISTORIES = (1, 2, 4, 8, 16)  # A match of class `c` has the same last `HISTORIES[c - 1]` token ids. Class 0 is none.
CLASSES = len(HISTORIES) + 1
SOURCES = 5  # The previous token, the match, the token before the match, the mean of the id, and the recent mean.
MAX_GAIN = 8.0
ID_RATE, RECENT_RATE = 0.3125, 0.0625  # How far each of those two means moves towards a token.
SECTION = 64  # So many coefficients share a correction to their expected sizes.

TABLES = 40  # There are four for each octave of the expected magnitude, from 2 ** -8 up to 4.
SYMBOLS = 64  # Symbol `i` stands for the number `i - 32`, and the last symbol is the escape.
SLOTS = 1 << 11

_TAIL = 7  # The numbers follow Student's t with 2 * _TAIL - 1 degrees of freedom.


class ScanModel(NamedTuple):
    gains: Array  # [CLASSES, blocks, SOURCES]: the weight of each source, within MAX_GAIN.
    sizes: Array  # int32 [width]: the magnitude that each rounded difference is first expected to have, in 1024ths.


class Part(NamedTuple):
    """One chunk's coded numbers."""

    data: bytes | memoryview
    rows: int  # How many tokens it holds.
    used: int  # How many of those, from the first, the run has. A branch may leave a chunk midway.


class Scan(NamedTuple):
    """A run of tokens. The first are read from `parts`, and the rest are written as new parts of `counts` tokens.

    `matches` and `steps` are on the host, whatever the back end.
    """

    model: ScanModel
    matches: Array  # int32 [tokens, 3], from `find_matches`.
    steps: Array  # [tokens]: what each token's step is multiplied by.
    rows: Array  # [tokens, width]. It has the coefficients of the tokens to write, and gets all as they are restored.
    means: Array  # [distinct ids, width], as scratch.
    parts: Sequence[Part]
    counts: Sequence[int] = ()


def lanes_for(rows: int) -> int:
    """Return the number of rANS states in a part. Each costs about three bytes, so a short part has fewer."""
    return 32 if rows >= 64 else 16


def find_matches(tokens: Array) -> Array:
    """Return for each token its match's index or -1, the match's class, and the rank of its id among those present.

    A token's *match* is the earlier token with the longest equal history among `HISTORIES`, and the latest of those.
    """
    count, found = len(tokens), np.zeros((len(tokens), 3), np.int32)
    found[:, 0] = -1
    found[:, 2] = ranks = np.unique(tokens, return_inverse=True)[1]
    for kind, history in enumerate(HISTORIES, 1):
        if half := history // 2:  # A history is two of half its length. One that starts too early equals no other.
            before = np.concatenate([count + np.arange(half), ranks])[:count]
            ranks = np.unique(before * count + ranks, return_inverse=True)[1]
        order = ranks.argsort(kind="stable")
        repeats = np.flatnonzero(ranks[order[1:]] == ranks[order[:-1]])
        found[order[repeats + 1], 0], found[order[repeats + 1], 1] = order[repeats], kind
    return found


def occurrences(matches: Array) -> Array:
    """Return for each token of `find_matches` how many earlier ones have its id."""
    ranks, counts = matches[:, 2], np.empty(len(matches), np.int64)
    order = ranks.argsort(kind="stable")
    counts[order] = np.arange(len(ranks)) - np.searchsorted(ranks[order], ranks[order])
    return counts


@functools.cache
def frequencies() -> Array:
    """Return how many slots each symbol has in each table, as int32 [TABLES, SYMBOLS]. A rare number has none.

    Each step is an integer operation or a single IEEE one, so that all machines agree.
    """
    numbers, table = abs(np.arange(1 - SYMBOLS // 2, SYMBOLS // 2 - 1)), np.arange(TABLES)[:, None]
    wanted = (9 + 2 * (table % 4)) << table // 4  # The middle of the table's expected magnitudes, in 2048ths.
    knees = np.zeros((TABLES, 1), np.int64)  # In 4096ths: the largest whose mean magnitude is at most that.
    for bit in reversed(range(22)):
        density = _density(knees + (1 << bit), numbers)
        knees += (2048 * (density @ numbers)[:, None] <= wanted * density.sum(1, keepdims=True)) << bit
    density = _density(knees, numbers)
    slots: Array = np.pad(SLOTS * density * 3 // density.sum(1, keepdims=True) + 2, ((0, 0), (1, 1))) // 3
    slots[:, -1] = 1
    slots[:, SYMBOLS // 2] += SLOTS - slots.sum(1)
    return slots.astype(np.int32)


def _density(knees: Array, numbers: Array) -> Array:
    ratio = knees / (knees + 4096 * numbers * numbers)
    power: Array = functools.reduce(np.multiply, [ratio] * _TAIL)
    return (power * 2.0**32).astype(np.int64)
