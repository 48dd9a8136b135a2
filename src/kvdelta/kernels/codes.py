"""Fixed-width codes: their layout, and what attention needs to read them in place.

A stream holds one group of one chunk. It starts with the chunk's mean, as an int8 for each channel of the keys and then
of the values. Each token then has a row: its keys' planes, its values' planes, and a byte for the scale of each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import Array, Device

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

    def widths(self) -> Array:
        """Return the number of bits that each component has."""
        widths: Array = (np.arange(self.components)[:, None] < np.array(self.counts)).sum(1)
        return widths

    def pack(self, cells: Array) -> Array:
        """Pack int32 [tokens, components], each from 0 to 2 ** width - 1, into uint8 [tokens, nbytes]."""
        bits = np.concatenate([cells[:, :count] >> plane & 1 for plane, count in enumerate(self.counts)], 1)
        packed: Array = (bits.reshape(len(bits), self.nbytes, 8) << _shifts(cells.device)).sum(2).astype(np.uint8)
        return packed

    def unpack(self, packed: Array) -> Array:
        """Return the codes of packed rows, as int8 [tokens, padded components]."""
        signs = (packed[:, :, None] >> _shifts(packed.device) & 1).astype(np.int8) * 2 - 1
        signs, whole = (
            signs.reshape(len(packed), 8 * self.nbytes),
            arrays.full((len(packed), self.padded), 0, np.int8, packed.device),
        )
        for plane, count in enumerate(self.counts):
            whole[:, :count] += signs[:, :count] * (1 << plane)
            signs = signs[:, count:]
        return whole


def _shifts(device: Device) -> Array:
    return arrays.to_device(np.arange(8, dtype=np.uint8), device)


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

    def read(self, streams: Sequence[bytes | memoryview]) -> tuple[Array, Array]:
        """Return the streams' int8 means, [chunks, channels], and their uint8 rows, [tokens, row_bytes]."""
        chunks = [np.frombuffer(stream, np.uint8) for stream in streams]
        means = np.stack([chunk[: self.channels] for chunk in chunks]).view(np.int8)
        return means, np.concatenate([chunk[self.channels :] for chunk in chunks]).reshape(-1, self.row_bytes)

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
    frequencies: Array  # [pairs], a multiple of 16.
    weights: Array  # int8 [heads * 2 * pairs, padded components]
    scale: Array  # [heads * 2 * pairs], as are the rest.
    centre: Array
    places: Array  # int32: which byte of a chunk's mean each has.
    unit: Array  # What that byte is multiplied by.


class Attended(NamedTuple):
    """Attention over some runs of tokens, each on its own. A token's weight is `2 ** (score - top)`."""

    top: Array  # [runs, heads, queries]: the highest score.
    total: Array  # [runs, heads, queries]: the sum of the weights.
    # [runs, heads, queries, padded components + value_dim]. The weighted sums of the values' codes times their scales,
    # and then of the head's bytes in the chunks' means.
    sums: Array


class CodedRows(Protocol):
    """Consecutive chunks of one group, where a back end can read them."""

    def attend(self, queries: Array) -> Attended:
        """Attend over every token with `queries`, [heads, queries, 2 * pairs]. Back ends may round differently."""


# Takes the streams of consecutive chunks and the positions that bound them.
CodeReader = Callable[[Sequence[bytes | memoryview], Sequence[int]], CodedRows]
