"""Layers whose keys and values come from one projection, such as Gemma 4's full ones.

Before RoPE, each key channel is then a multiple of the same value channel. A general regression finds that only
roughly, because it rounds each weight on its own. So the values are coded first, and the keys' weights are set.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import Shape
from kvdelta.fitting.rotary import Order
from kvdelta.kernels.interface import BLOCK
from kvdelta.profiles.parts import key_value_places

_ROUNDING = 0.006  # The deviation that int8 adds to an input of deviation 1.
_MOST_MISFIT = 0.02  # Relative to the keys' size. Rounding to bf16 leaves about 0.004.


class Tie(NamedTuple):
    """Says that the channel at `keys[i]` in the coding order is `factors[i]` times the channel at `values[i]`."""

    keys: Tensor
    values: Tensor
    factors: Tensor

    def apply_to_map(self, tensors: dict[str, Tensor]) -> None:
        """Give each key its value's rounded weights, so that the two predictions err alike."""
        signs = self.factors.sign().to(torch.int8)
        tensors["weights"][self.keys] = tensors["weights"][self.values] * signs[:, None]
        tensors["scale"][self.keys] = tensors["scale"][self.values] * self.factors.abs()
        tensors["bias"][self.keys] = tensors["bias"][self.values] * self.factors

    def apply_to_regression(self, weights: Tensor, gain: Tensor) -> None:
        """Predict each key from its value alone. `weights` is [outputs, inputs], for inputs multiplied by `gain`."""
        weights[self.keys] = 0
        weights[self.keys, self.values] = self.factors / gain[self.values]

    def apply_to_spread(self, spread: Tensor, gain: Tensor) -> None:
        """Widen the keys' spread by the error that the kernels add when they round a regression's inputs to int8."""
        spread[self.keys] += (_ROUNDING * self.factors / gain[self.values]).square()


def find(x: Tensor, order: Order, shape: Shape) -> tuple[Order, Tie] | None:
    """If a layer's rows `x`, with RoPE undone, are tied, return an order that has the values first, and the tie."""
    if (shape.key_heads, shape.key_dim) != (shape.value_heads, shape.value_dim):
        return None
    keys, values = x[:, torch.cat(key_value_places(order.channels, shape))].chunk(2, 1)
    factors = (keys * values).sum(0) / values.square().sum(0).clamp(min=1e-30)
    if not (keys - values * factors).norm() < _MOST_MISFIT * keys.norm():
        return None
    blocks = order.channels.view(-1, BLOCK)
    key_blocks = blocks.where(blocks < shape.key_channels, -1)
    kept = (key_blocks >= 0).any(1)
    value_channels = torch.arange(shape.key_channels, shape.channels, dtype=torch.int32)
    first = torch.nn.functional.pad(value_channels, (0, -len(value_channels) % BLOCK), value=-1)
    unrotated = torch.full_like(first[::BLOCK], -1)
    reordered = Order(torch.cat([first, key_blocks[kept].flatten()]), torch.cat([unrotated, order.rotation[kept]]))
    key_places, value_places = key_value_places(reordered.channels, shape)
    return reordered, Tie(key_places, value_places, factors)
