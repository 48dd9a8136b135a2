"""Finding how a model rotates its keys, and ordering each layer's channels so that a block holds whole pairs.

A sequence of one token has the same keys at any position, but for RoPE. So the model is run at a few positions, and
each layer gets the frequencies and pairing that explain the difference, or none. No architecture needs to be known.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import KVCache, Shape
from kvdelta.kernels.interface import BLOCK
from kvdelta.kernels.reference.rows import rotate
from kvdelta.models import prefill
from kvdelta.models.configs import frequency_sets
from kvdelta.profiles.parts import Rotary

_HALF = BLOCK // 2


@dataclass(frozen=True)
class Order:
    """A layer's *coding order*: the fields of a `LayerModel` that say where its channels lie, and which have RoPE."""

    channels: Tensor
    rotation: Tensor


@dataclass(frozen=True)
class Pairing:
    """How RoPE pairs a head's channels: `first[i]` rotates towards `second[i]` at the frequency `offset + i`."""

    offset: int
    first: Tensor
    second: Tensor
    in_values: bool = False  # A latent cache keeps its rotated part where other caches keep their values.


def halves(pairs: int) -> Pairing:
    """Return Llama's pairing, of a head's first half with its second."""
    return Pairing(0, torch.arange(pairs), torch.arange(pairs) + pairs)


def candidates(sets: list[Tensor], head_dim: int) -> Iterator[Pairing]:
    """Yield the pairings that models use: halves or neighbours, either way round, at either end of a head."""
    offset = 0
    for frequencies in sets:
        pairs = len(frequencies)
        index = torch.arange(pairs)
        for start in sorted({0, head_dim - 2 * pairs}) if 2 * pairs <= head_dim else ():
            for first, second in ((index, index + pairs), (2 * index, 2 * index + 1)):
                yield Pairing(offset, start + first, start + second)
                yield Pairing(offset, start + second, start + first)
        offset += pairs


def _misfit(keys: Tensor, positions: Tensor, frequencies: Tensor, pairing: Pairing | None) -> float:
    """Return how far one token's `keys`, [heads, positions, head_dim], are from those at position 0 as rotated."""
    expected = keys[:, :1].expand_as(keys).clone()
    if pairing:
        angles = positions[:, None] * frequencies[pairing.offset : pairing.offset + len(pairing.first)]
        rotated = torch.cat([pairing.first, pairing.second])
        expected[..., rotated] = rotate(expected[..., rotated], angles.cos(), angles.sin())
    return float((keys - expected).norm())


def _best_pairing(part: Tensor, positions: Tensor, sets: list[Tensor]) -> Pairing | None:
    options = [None, *candidates(sets, part.shape[2])]
    misfits = [_misfit(part, positions, torch.cat(sets), option) for option in options]
    return options[misfits.index(min(misfits))]


def detect(model: Any, token: Tensor, shapes: tuple[Shape, ...]) -> tuple[Rotary, list[Order]]:
    """Find each layer's RoPE by running one token at a few positions, and return what `arrange` does."""
    positions = torch.tensor([0, 1, 5, 23])
    positions = positions[positions < (prefill.context_limit(model) or 24)]
    probes = []
    for position in positions if frequency_sets(model, model.config) else ():
        cache = prefill.new_cache(model, whole=True)
        prefill.run(model, token, cache, position_ids=position.view(1, 1).to(model.device))
        probes.append([layer.pair for layer in KVCache.from_transformers(cache, token).attention])
    sets = frequency_sets(model, model.config)  # Read again, since the probes have reset a dynamic RoPE.
    frequencies = torch.cat([torch.zeros(0), *sets])
    pairings: list[Pairing | None] = [None] * len(shapes)
    for layer, rows in enumerate(zip(*probes, strict=True)):
        keys, values = (torch.cat(part, 1).cpu().float() for part in zip(*rows, strict=True))
        in_keys, in_values = (_best_pairing(part, positions, sets) for part in (keys, values))
        pairings[layer] = in_keys or (in_values and dataclasses.replace(in_values, in_values=True))
    return arrange(frequencies, pairings, shapes)


def arrange(
    frequencies: Tensor,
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
            heads = torch.arange(shape.key_heads)[:, None] * shape.key_dim
            if pairing.in_values:
                heads = shape.key_channels + torch.arange(shape.value_heads)[:, None] * shape.value_dim
            ids = (pairing.offset + torch.arange(len(pairing.first))).repeat(len(heads))
            pairs = torch.stack([(heads + pairing.first).flatten(), (heads + pairing.second).flatten(), ids])
            for block in pairs.split(_HALF, 1):
                first, second, used = torch.nn.functional.pad(block, (0, _HALF - block.shape[1]), value=-1).tolist()
                channels += first + second
                rotation.append(columns.setdefault(tuple(used), _HALF * len(columns)))
        channels += sorted(set(range(shape.channels)) - set(channels))
        channels += [-1] * (-len(channels) % BLOCK)
        rotation += [-1] * (len(channels) // BLOCK - len(rotation))
        orders.append(Order(torch.tensor(channels, dtype=torch.int32), torch.tensor(rotation, dtype=torch.int32)))
    return Rotary(frequencies, torch.tensor([i for used in columns for i in used], dtype=torch.int32)), orders
