"""The `replay` rung, which stores only the tokens. Restoring recomputes the cache with a prefill.

With a profile, the tokens are entropy-coded under the next-token distribution of the integer forward pass.
"""

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import Array
from kvdelta.cache import check_token_ids
from kvdelta.format import limits
from kvdelta.format.frame import Chunk, damaged
from kvdelta.kernels.interface import Kernels
from kvdelta.kernels.reference.rows import pieces
from kvdelta.predictors.base import ModelFinder, TokenCoder
from kvdelta.predictors.integer_llama import IntegerLlama
from kvdelta.predictors.research.forward_pass import ForwardPass
from kvdelta.profiles.profile import Profile

_SLOT_BITS = 32
_LOWEST_STATE = 1 << 40  # One rANS lane, refilled a byte at a time.
_STATE_BYTES = 6
_TOKENS_AT_ONCE = 128


def _slot_ends(weights: Array) -> Array:
    """Share the rANS slots among the tokens by their weights, one at least each, and return where each share ends."""
    spare = (1 << _SLOT_BITS) - weights.shape[1]
    ends: Array = (weights * spare // weights.sum(1, keepdims=True) + 1).cumsum(1)
    return ends


class Replay(TokenCoder):
    """The entropy coder for the tokens. A store lists its tokens uncoded, so it needs neither this nor a profile."""

    name = "replay"

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        self._llama = IntegerLlama(kernels, profile, find_model, with_head=True)
        self._channels = sum(shape.channels for shape in profile.info.shapes)

    def encode(self, tokens: Array, start: int) -> bytes:
        forward, symbols = self._pass_over(tokens[:start]), []
        for piece in pieces(tokens[start:], _TOKENS_AT_ONCE):
            ends = arrays.padded_with_zeros(_slot_ends(forward.weights_before(piece)), 1, before=1)
            symbols += np.take_along_axis(ends, np.stack([piece, piece + 1], 1), 1).tolist()
        state, out = _LOWEST_STATE, bytearray()
        for low, high in reversed(symbols):
            while state >= (high - low) * (_LOWEST_STATE << 8 >> _SLOT_BITS):
                out.append(state & 255)
                state >>= 8
            state = (state // (high - low) << _SLOT_BITS) + state % (high - low) + low
        return state.to_bytes(_STATE_BYTES, "little") + out[::-1]

    def decode(self, chunk: Chunk, earlier: Array) -> Array:
        """Decode a chunk's tokens, given those before it.

        Memory is checked first: a few bytes can declare any number of tokens, and the integer pass keeps float32 keys
        and values for them all.
        """
        limits.check_memory("Replaying this frame", 4 * chunk.stop * self._channels)
        forward, data, tokens = self._pass_over(earlier), bytes(chunk.streams[0]), []
        state, at = int.from_bytes(data[:_STATE_BYTES], "little"), _STATE_BYTES
        for _ in range(chunk.stop - chunk.start):
            ends, slot = _slot_ends(forward.next_weights())[0], state & ((1 << _SLOT_BITS) - 1)
            token = int(np.searchsorted(ends, slot, side="right"))
            if token == len(ends) or state < _LOWEST_STATE:
                raise damaged("its tokens do not decode")
            low, high = int(ends[token - 1]) if token else 0, int(ends[token])
            state = (high - low) * (state >> _SLOT_BITS) + slot - low
            while state < _LOWEST_STATE and at < len(data):
                state, at = state << 8 | data[at], at + 1
            tokens.append(token)
            forward.read(np.array([token]))
        if (state, at) != (_LOWEST_STATE, len(data)):
            raise damaged("its tokens do not decode")
        return np.array(tokens, np.int64)

    def _pass_over(self, tokens: Array) -> ForwardPass:
        check_token_ids(tokens, self._llama.network.model.vocabulary)
        forward = ForwardPass(self._llama)
        forward.catch_up(tokens)
        return forward
