"""Fixed-width codes: their layout, and what attention needs to read them in place.

A stream holds one group of one chunk. It starts with the chunk's mean, as an int8 for each channel of the keys and then
of the values. Each token then has a row: its keys' planes, its values' planes, and a byte for the scale of each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

PLANES = 6
WIDEST_COMPONENTS = 16  # How many may have the most bits, 6. With more, a row would break the limits of `int8_gain`.


@dataclass(frozen=True)
class Planes:
    """The bit planes in which one token's keys or values are stored.

    Plane p has bit p of each of the first `counts[p]` components, eight to a byte, the lowest first. A component's code
    is the sum over its planes of 2 ** p, negated where the bit is 0.
    """

    counts: tuple[int, ...]  # For each of the `PLANES`: falling multiples of 8.

    @property
    def components(self) -> int:
        return self.counts[0]

    @property
    def padded(self) -> int:
        """The number of components, rounded up to whole blocks of 32."""
        return max(-(-self.components // 32), 1) * 32

    @property
    def nbytes(self) -> int:
        return sum(self.counts) // 8

    def widths(self) -> Tensor:
        """Return the number of bits that each component has."""
        return (torch.arange(self.components)[:, None] < torch.tensor(self.counts)).sum(1)

    def pack(self, cells: Tensor) -> Tensor:
        """Pack int32 [tokens, components], each from 0 to 2 ** width - 1, into uint8 [tokens, nbytes]."""
        bits = torch.cat([cells[:, :count] >> plane & 1 for plane, count in enumerate(self.counts)], 1)
        return (bits.view(len(bits), self.nbytes, 8) << torch.arange(8, device=cells.device)).sum(2).to(torch.uint8)

    def unpack(self, packed: Tensor) -> Tensor:
        """Return the codes of packed rows, as int8 [tokens, padded components]."""
        shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
        signs = (packed[:, :, None] >> shifts & 1).flatten(1).to(torch.int8) * 2 - 1
        whole = signs.new_zeros(len(packed), self.padded)
        for plane, part in enumerate(signs.split(self.counts, 1)):
            whole[:, : part.shape[1]] += part * (1 << plane)
        return whole


class Layout(NamedTuple):
    """Where the means, keys, values and scales lie in a stream of fixed-width codes."""

    channels: int
    keys: Planes
    values: Planes

    @property
    def row_bytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes + 2

    def size(self, tokens: int) -> int:
        return self.channels + tokens * self.row_bytes

    def read(self, streams: Sequence[bytes | memoryview]) -> tuple[Tensor, Tensor]:
        """Return the streams' int8 means, [chunks, channels], and their uint8 rows, [tokens, row_bytes]."""
        arrays = [np.frombuffer(stream, np.uint8) for stream in streams]
        means = np.stack([array[: self.channels] for array in arrays]).view(np.int8)
        rows = np.concatenate([array[self.channels :] for array in arrays])
        return torch.from_numpy(means), torch.from_numpy(rows).view(-1, self.row_bytes)

    def cut(self, stream: bytes | memoryview, start: int, stop: int) -> bytes:
        """Return a stream that holds only the tokens of `stream` from index `start` to `stop`."""
        return b"".join([stream[: self.channels], stream[self.size(start) : self.size(stop)]])


@dataclass(frozen=True)
class CodeModel:
    """How a group's keys follow from its codes.

    Here a head's keys are `2 * pairs` channels. RoPE rotates channel `i` with `pairs + i` at `frequencies[i]`.
    """

    layout: Layout
    heads: int
    value_dim: int
    frequencies: Tensor  # [pairs], a multiple of 16.
    weights: Tensor  # int8 [heads * 2 * pairs, padded components]
    scale: Tensor  # [heads * 2 * pairs], as are the rest.
    centre: Tensor
    places: Tensor  # int32: which byte of a chunk's mean each has.
    unit: Tensor  # What that byte is multiplied by.


class Attended(NamedTuple):
    """Attention over some runs of tokens, each on its own. A token's weight is `2 ** (score - top)`."""

    top: Tensor  # [runs, heads, queries]: the highest score.
    total: Tensor  # [runs, heads, queries]: the sum of the weights.
    # [runs, heads, queries, padded components + value_dim]. The weighted sums of the values' codes times their scales,
    # and then of the head's bytes in the chunks' means.
    sums: Tensor


class CodedRows(Protocol):
    """Consecutive chunks of one group, where a back end can read them."""

    def attend(self, queries: Tensor) -> Attended:
        """Attend over every token with `queries`, [heads, queries, 2 * pairs]. Back ends may round differently."""


# Takes the streams of consecutive chunks and the positions that bound them.
CodeReader = Callable[[Sequence[bytes | memoryview], Sequence[int]], CodedRows]
