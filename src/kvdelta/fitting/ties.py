"""Layers whose keys and values come from one projection, such as Gemma 4's full ones.

Before RoPE, each key channel is then a multiple of the same value channel. A general regression finds that only
roughly, because it rounds each weight on its own. So the values are coded first, and the keys' weights are set.
"""

from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.cache import Shape
from kvdelta.fitting.rotary import Order
from kvdelta.kernels.interface import BLOCK
from kvdelta.profiles.parts import key_value_places

_ROUNDING = 0.006  # The deviation that int8 adds to an input of deviation 1.
_MOST_MISFIT = 0.02  # Relative to the keys' size. Rounding to bf16 leaves about 0.004.


class Tie(NamedTuple):
    """Says that the channel at `keys[i]` in the coding order is `factors[i]` times the channel at `values[i]`."""

    keys: Array
    values: Array
    factors: Array

    def apply_to_map(self, tensors: dict[str, Array]) -> None:
        """Give each key its value's rounded weights, so that the two predictions err alike."""
        signs = np.sign(self.factors).astype(np.int8)
        tensors["weights"][self.keys] = tensors["weights"][self.values] * signs[:, None]
        tensors["scale"][self.keys] = tensors["scale"][self.values] * np.abs(self.factors)
        tensors["bias"][self.keys] = tensors["bias"][self.values] * self.factors

    def apply_to_regression(self, weights: Array, gain: Array) -> None:
        """Predict each key from its value alone. `weights` is [outputs, inputs], for inputs multiplied by `gain`."""
        weights[self.keys] = 0
        weights[self.keys, self.values] = self.factors / gain[self.values]

    def apply_to_spread(self, spread: Array, gain: Array) -> None:
        """Widen the keys' spread by the error that the kernels add when they round a regression's inputs to int8."""
        spread[self.keys] += np.square(_ROUNDING * self.factors / gain[self.values])


def find(x: Array, order: Order, shape: Shape) -> tuple[Order, Tie] | None:
    """If a layer's rows `x`, with RoPE undone, are tied, return an order that has the values first, and the tie."""
    if (shape.key_heads, shape.key_dim) != (shape.value_heads, shape.value_dim):
        return None
    keys, values = (x.take(places, 1) for places in key_value_places(order.channels, shape))
    factors = (keys * values).sum(0) / np.square(values).sum(0).clip(min=1e-30)
    if not np.linalg.norm(keys - values * factors) < _MOST_MISFIT * np.linalg.norm(keys):
        return None
    blocks = order.channels.reshape(-1, BLOCK)
    key_blocks = np.where(blocks < shape.key_channels, blocks, -1)
    kept = (key_blocks >= 0).any(1)
    value_channels = np.arange(shape.key_channels, shape.channels, dtype=np.int32)
    first = np.pad(value_channels, (0, -len(value_channels) % BLOCK), constant_values=-1)
    unrotated = np.full_like(first[::BLOCK], -1)
    reordered = Order(np.append(first, key_blocks[kept]), np.append(unrotated, order.rotation[kept]))
    key_places, value_places = key_value_places(reordered.channels, shape)
    return reordered, Tie(key_places, value_places, factors)
