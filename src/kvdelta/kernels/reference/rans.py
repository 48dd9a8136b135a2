"""Interleaved rANS: a 32-bit state per lane, kept at 2 ** 16 or above by 16-bit words from one shared stream.

Each call acts on the first lanes, as many as its arguments are long. Lanes take words in rising order.
"""

import numpy as np

from kvdelta.arrays import Array

LOWEST_STATE = 1 << 16


def to_bytes(numbers: Array, size: int) -> bytes:
    return numbers.astype(f"<u{size}").tobytes()


def from_bytes(data: bytes | memoryview, size: int) -> Array:
    return np.frombuffer(data, f"<u{size}", len(data) // size).astype(np.int64)


class Writer:
    """Collects symbols. rANS is last in, first out, so `finish` codes them backwards to be read in order."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._symbols: list[tuple[Array, Array, int]] = []

    def push(self, start: Array, frequency: Array, bits: int) -> None:
        """Add a symbol that owns `frequency` of 2 ** `bits` slots."""
        self._symbols.append((start, frequency, bits))

    def finish(self) -> bytes:
        states = np.full(self._lanes, LOWEST_STATE)
        words = []
        for start, frequency, bits in reversed(self._symbols):
            state = states[: len(start)]
            full = state >> (32 - bits) >= frequency
            words.append(state[full] & 0xFFFF)
            state = np.where(full, state >> 16, state)
            states[: len(start)] = (state // frequency << bits) + state % frequency + start
        return to_bytes(states, 4) + to_bytes(np.concatenate(words[::-1]), 2)


class Reader:
    """Reads a `Writer`'s stream. Past the end of its data it reads zeros, and `finished` is then False."""

    def __init__(self, lanes: int, data: bytes | memoryview) -> None:
        self._states = from_bytes(bytes(data[: 4 * lanes]).ljust(4 * lanes, b"\0"), 4)
        self._words = np.append(from_bytes(data[4 * lanes :], 2), 0)
        self._taken, self._size = 0, len(data) - 4 * lanes

    def peek(self, lanes: int, bits: int) -> Array:
        return self._states[:lanes] & ((1 << bits) - 1)

    def pop(self, start: Array, frequency: Array, bits: int) -> None:
        lanes = len(start)
        state = frequency * (self._states[:lanes] >> bits) + self.peek(lanes, bits) - start
        needs_word = state < LOWEST_STATE
        at = (self._taken + needs_word.cumsum(0) - 1).clip(0, len(self._words) - 1)
        self._states[:lanes] = np.where(needs_word, state << 16 | self._words[at], state)
        self._taken += int(needs_word.sum())

    @property
    def finished(self) -> bool:
        return 2 * self._taken == self._size and bool((self._states == LOWEST_STATE).all())
