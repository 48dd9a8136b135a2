"""Finding how a model rotates its keys, by running it.

A sequence of one token has the same keys at any position, but for RoPE. So the model is run at a few positions, and
each layer gets the frequencies and pairing that explain the difference, or none. No architecture needs to be known.
"""

import dataclasses
from typing import Any

import numpy as np
import torch

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache, Shape
from kvdelta.fitting.rotary import Order, Pairing, arrange, candidates, joined
from kvdelta.kernels.reference.rows import rotate
from kvdelta.models import prefill
from kvdelta.models.transformers_config import frequency_sets
from kvdelta.profiles.parts import Rotary

_POSITIONS = (0, 1, 5, 23)


def _misfit(keys: Array, positions: Array, frequencies: Array, pairing: Pairing | None) -> float:
    """Return how far one token's `keys`, [heads, positions, head_dim], are from those at position 0 as rotated."""
    expected = keys[:, :1].repeat(len(positions), 1)
    if pairing:
        angles = positions[:, None] * frequencies[pairing.offset : pairing.offset + len(pairing.first)]
        rotated = np.concatenate([pairing.first, pairing.second])
        expected[..., rotated] = rotate(expected[..., rotated], np.cos(angles), np.sin(angles))
    return float(np.linalg.norm(keys - expected))


def _best_pairing(part: Array, positions: Array, sets: list[Array]) -> Pairing | None:
    options = [None, *candidates(sets, part.shape[2])]
    misfits = [_misfit(part, positions, joined(sets), option) for option in options]
    return options[misfits.index(min(misfits))]


def detect(model: Any, token: Array, shapes: tuple[Shape, ...]) -> tuple[Rotary, list[Order]]:
    """Find each layer's RoPE by running one token at a few positions, and return what `arrange` does."""
    limit = prefill.context_limit(model)
    positions = [position for position in _POSITIONS if not limit or position < limit]
    probes = []
    for position in positions if frequency_sets(model, model.config) else ():
        cache = prefill.new_cache(model, whole=True)
        prefill.run(model, as_tensor(token), cache, position_ids=torch.tensor([[position]], device=model.device))
        probes.append([layer.pair for layer in KVCache.from_transformers(cache, token).attention])
    sets = frequency_sets(model, model.config)  # Read again, since the probes have reset a dynamic RoPE.
    pairings: list[Pairing | None] = [None] * len(shapes)
    for layer, rows in enumerate(zip(*probes, strict=True)):
        parts = (np.concatenate([arrays.to_host(x).astype(FP32) for x in part], 1) for part in zip(*rows, strict=True))
        in_keys, in_values = (_best_pairing(part, np.array(positions, FP32), sets) for part in parts)
        pairings[layer] = in_keys or (in_values and dataclasses.replace(in_values, in_values=True))
    return arrange(joined(sets), pairings, shapes)
