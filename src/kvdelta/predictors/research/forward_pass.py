"""The integer forward pass as a language model, with its own KV cache and a next-token distribution.

It depends on the tokens alone, so the encoder and the decoder can both run it.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.kernels import tables
from kvdelta.kernels.reference import rows
from kvdelta.predictors.integer_llama import Context, IntegerLlama

_CATCH_UP_TOKENS = 1024
_LOG2_E = float.fromhex("0x1.715476p0")


def weights_of(logits: Array) -> Array:
    """Return the probabilities for these logits as int64 weights, scaled so that each row's largest is 2 ** 24."""
    logits = rows.clean(logits)
    below = ((logits - logits.max(1, keepdims=True)) * _LOG2_E).clip(min=-40.0)
    return (rows.power_of_two(below) * 2.0**24).astype(np.int64)


class ForwardPass:
    """The state of the integer pass over one sequence: its position, and each layer's keys and values so far."""

    def __init__(self, llama: IntegerLlama) -> None:
        self._llama, self.position = llama, 0
        self.contexts: dict[int, Context] = {}
        self._last = np.zeros((1, llama.network.hidden), FP32)

    def states(self, tokens: Array) -> Iterator[Array]:
        """Run `tokens`, yielding the hidden state that enters each layer, and then the head if there is one.

        Every item is the same array, updated in place.
        """
        llama, positions = self._llama, np.arange(self.position, self.position + len(tokens))
        self.position += len(tokens)
        cos, sin = tables.cos_sin(positions, llama.frequencies, FP32)
        yield (hidden := llama.embed(tokens, positions))
        for index, decoder in enumerate(llama.layers if llama.network.head else llama.layers[:-1]):
            keys, values = decoder.split_heads(decoder.keys_values(hidden), cos, sin)
            if earlier := self.contexts.get(index):
                keys, values = np.concatenate([earlier[0], keys], 1), np.concatenate([earlier[1], values], 1)
            self.contexts[index] = keys, values
            decoder.advance(hidden, cos, sin, (keys, values), 0, decoder.window)
            yield hidden

    def read(self, tokens: Array) -> Array:
        """Run `tokens`, and return the final hidden state of the token before each (zeros before position 0)."""
        hidden = np.concatenate([self._last, deque(self.states(tokens), 1)[0]])
        self._last = hidden[-1:]
        return hidden[:-1]

    def catch_up(self, tokens: Array) -> None:
        """Run whichever of `tokens`, the sequence from its start, have not been run yet."""
        while self.position < len(tokens):
            self.read(tokens[self.position : self.position + _CATCH_UP_TOKENS])

    def weights_before(self, tokens: Array) -> Array:
        """Run `tokens`, and return for each the next-token distribution that the tokens before it gave."""
        return weights_of(self._llama.layers[-1].logits(self.read(tokens)))

    def next_weights(self) -> Array:
        """Return the distribution of the token that comes after those that have been run."""
        return weights_of(self._llama.layers[-1].logits(self._last))
