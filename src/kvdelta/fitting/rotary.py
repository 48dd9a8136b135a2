"""The ways in which RoPE pairs a head's channels, and ordering a layer's channels so that a block holds whole pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache import Shape
from kvdelta.kernels.interface import BLOCK
from kvdelta.profiles.parts import Rotary

_HALF = BLOCK // 2


@dataclass(frozen=True)
class Order:
    """A layer's *coding order*: the fields of a `LayerModel` that say where its channels lie, and which have RoPE."""

    channels: Array
    rotation: Array


@dataclass(frozen=True)
class Pairing:
    """How RoPE pairs a head's channels: `first[i]` rotates towards `second[i]` at the frequency `offset + i`."""

    offset: int
    first: Array
    second: Array
    in_values: bool = False  # A latent cache keeps its rotated part where other caches keep their values.


def halves(pairs: int) -> Pairing:
    """Return Llama's pairing, of a head's first half with its second."""
    return Pairing(0, np.arange(pairs), np.arange(pairs) + pairs)


def candidates(sets: list[Array], head_dim: int) -> Iterator[Pairing]:
    """Yield the pairings that models use: halves or neighbours, either way round, at either end of a head."""
    offset = 0
    for frequencies in sets:
        pairs = len(frequencies)
        index = np.arange(pairs)
        for start in sorted({0, head_dim - 2 * pairs}) if 2 * pairs <= head_dim else ():
            for first, second in ((index, index + pairs), (2 * index, 2 * index + 1)):
                yield Pairing(offset, start + first, start + second)
                yield Pairing(offset, start + second, start + first)
        offset += pairs


def joined(sets: Sequence[Array]) -> Array:
    """Return sets of frequencies end to end, as a pairing's `offset` counts them. There may be no sets."""
    return np.concatenate([np.zeros(0, FP32), *sets])


def arrange(
    frequencies: Array,
    pairings: list[Pairing | None],
    shapes: tuple[Shape, ...],
    columns: dict[tuple[int, ...], int] | None = None,
) -> tuple[Rotary, list[Order]]:
    """Return the RoPE and each layer's coding order: the rotated pairs, 16 to a block, and then the other channels.

    Calls that share `columns` share one `Rotary`, which the last of them returns.
    """
    columns = {} if columns is None else columns
    orders = []
    for pairing, shape in zip(pairings, shapes, strict=True):
        channels: list[int] = []
        rotation = []
        if pairing:
            heads = np.arange(shape.key_heads)[:, None] * shape.key_dim
            if pairing.in_values:
                heads = shape.key_channels + np.arange(shape.value_heads)[:, None] * shape.value_dim
            ids = np.tile(pairing.offset + np.arange(len(pairing.first)), len(heads))
            pairs = np.stack([(heads + pairing.first).flatten(), (heads + pairing.second).flatten(), ids])
            pairs = np.pad(pairs, ((0, 0), (0, -len(ids) % _HALF)), constant_values=-1)
            for start in range(0, len(ids), _HALF):
                first, second, used = pairs[:, start : start + _HALF].tolist()
                channels += first + second
                rotation.append(columns.setdefault(tuple(used), _HALF * len(columns)))
        channels += sorted(set(range(shape.channels)) - set(channels))
        channels += [-1] * (-len(channels) % BLOCK)
        rotation += [-1] * (len(channels) // BLOCK - len(rotation))
        orders.append(Order(np.array(channels, np.int32), np.array(rotation, np.int32)))
    return Rotary(frequencies, np.array([i for used in columns for i in used], np.int32)), orders
