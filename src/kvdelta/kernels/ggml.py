"""The types that llama.cpp keeps rows in, as far as kvdelta predicts them. A block is 32 channels."""

from dataclasses import dataclass
from typing import Literal

GgmlType = Literal["f16", "bf16", "q8_0", "q4_0"]

NUMBERS: dict[GgmlType, int] = {"f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2}  # As ggml numbers them.
_BLOCK_BYTES: dict[GgmlType, int] = {"f16": 64, "bf16": 64, "q8_0": 34, "q4_0": 18}
_BLOCK = 32


@dataclass(frozen=True)
class Ggml:
    """How to read a part that is held as ggml's own bytes.

    Args:
        turn: The size of the Hadamard rotation that llama.cpp applied to the channels, or 1 for none. The frame format
            fixes this field's name.
        interleaved: For keys: whether the two halves of a head alternate, channel by channel.
    """

    type: GgmlType
    turn: int = 1
    interleaved: bool = False

    @property
    def block_bytes(self) -> int:
        return _BLOCK_BYTES[self.type]

    @property
    def quantised(self) -> bool:
        return self.block_bytes < 2 * _BLOCK

    def channels(self, head_bytes: int) -> int:
        return head_bytes // self.block_bytes * _BLOCK

    def fits(self, head_bytes: int) -> bool:
        """Whether a head of this many bytes holds whole blocks, and whole Hadamard rotations."""
        is_hadamard = self.turn == 1 or (self.turn >= _BLOCK and self.turn.bit_count() == 1)
        whole_blocks = self.type in NUMBERS and head_bytes % self.block_bytes == 0
        return is_hadamard and whole_blocks and self.channels(head_bytes) % self.turn == 0
