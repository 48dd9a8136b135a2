"""The form of a server's slot files: all that stays the same from one file to the next.

In llama.cpp's terms, a cell holds one token's keys and values, and a stream is one of a server's separate KV buffers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import BF16, FP8_E4M3, FP16, FP32, DType

MAGIC = b"qsgg"
VERSIONS = range(2, 5)
CURRENT_VERSION = 4  # The first with the server's checkpoints, its draft model's cache, and the rotations of its rows.


class Type(NamedTuple):
    """One of ggml's types. One block of it holds `channels` elements in `size` bytes."""

    name: str
    channels: int
    size: int
    dtype: DType = np.dtype(np.uint8)

    @property
    def is_quantised(self) -> bool:
        return self.channels > 1


TYPES = {  # By ggml's number.
    0: Type("f32", 1, 4, FP32),
    1: Type("f16", 1, 2, FP16),
    30: Type("bf16", 1, 2, BF16),
    43: Type("f8_e4m3", 1, 1, FP8_E4M3),
    2: Type("q4_0", 32, 18),
    3: Type("q4_1", 32, 20),
    6: Type("q5_0", 32, 22),
    7: Type("q5_1", 32, 24),
    8: Type("q8_0", 32, 34),
    20: Type("iq4_nl", 32, 18),
}


@dataclass(frozen=True)
class PartForm:
    """One layer's keys or values, or one recurrent state."""

    number: int  # ggml's number for its type.
    size: int  # The bytes of one cell.

    @property
    def type(self) -> Type:
        return TYPES[self.number]

    @property
    def channels(self) -> int:
        return self.size // self.type.size * self.type.channels


@dataclass(frozen=True)
class AttentionForm:
    """A section of attention layers."""

    keys: tuple[PartForm, ...]
    values: tuple[PartForm, ...]  # A latent model has none.
    transposed: bool = False  # Values are channel by channel, as without flash attention.
    streams: int = 1
    extension: int = 0  # How many more words each cell has: M-RoPE's two other positions, and then perhaps its token.
    rotations: tuple[int, ...] = ()  # The sizes of the keys' and values' Hadamard matrices, or 0, if recorded.

    @property
    def cell_bytes(self) -> int:
        return sum(part.size for part in (*self.keys, *self.values))


@dataclass(frozen=True)
class RecurrentForm:
    """A section of recurrent layers: each one's convolution, and then each one's state."""

    parts: tuple[PartForm, ...]
    layers: int  # How many the whole model has.
    lists_sequence: bool = False  # The state of a whole context names the cell's sequence, and a slot file does not.


@dataclass(frozen=True)
class Form:
    version: int
    attention: tuple[AttentionForm, ...]  # The full layers, and then any sliding ones.
    recurrent: RecurrentForm | None = None

    @property
    def needs_checkpoints(self) -> bool:
        return len(self.attention) > 1 or self.recurrent is not None

    @property
    def types(self) -> list[str]:
        """The names of the types of its keys and values, each given once."""
        parts = (part for section in self.attention for part in (*section.keys, *section.values))
        return list(dict.fromkeys(part.type.name for part in parts))
