"""Estimating what errors cost in each channel of a model, from its rows alone. This is `sequential`'s "variance".

Heads differ a hundredfold in how much they matter. One that rests on the attention sinks has keys that are mostly a
constant, while one that searches the context has keys that vary much. Values matter more in early layers. The weights
of those signs are from regressions on the Fisher information of SmolLM2-135M and SmolLM3-3B, on which they agree.
Other models may differ, so every term is bounded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache import Shape
from kvdelta.fitting.rotary import Order
from kvdelta.kernels.interface import BLOCK
from kvdelta.profiles.parts import key_value_places

# For keys and for values: the octaves of importance for each octave of the share of the keys' energy that varies, and
# for each octave of their variance; for the whole depth of the model; and at the median of all three.
_KEYS, _VALUES = (1.25, 1.75, 0.0, 0.0), (1.0, 1.25, -3.0, -1.0)
_SHARE_REACH, _VARIANCE_REACH, _LEAST, _MOST = 1.5, 1.25, -3.0, 4.0  # In octaves from the median head.
# Very large keys give large errors in the logits, whatever else is true of their head. So a head's keys count for no
# less than the size of those errors, less this many octaves.
_LOGIT_MARGIN = 3.0


class Moments(NamedTuple):
    """What is known of one group of a layer's channels. The arrays are in coding order, with RoPE undone."""

    shape: Shape
    order: Order
    depth: float  # From 0 for the first layer to 1 for the last.
    mean: Array
    variance: Array


def _by_head(group: Moments) -> tuple[Array, Array, Array]:
    """Return the keys' mean squares, their variances, and the values' variances, each as [heads, head_dim]."""
    shape, (keys, values) = group.shape, key_value_places(group.order.channels, group.shape)
    floor = 1e-8 * float(group.variance.max()) + 1e-18  # A head may be constant.
    both = np.stack([np.square(group.mean, dtype=float) + group.variance, group.variance]) + floor
    blocks, rotated = both.reshape(2, -1, 2, BLOCK // 2), group.order.rotation >= 0
    blocks[:, rotated] = blocks[:, rotated].mean(2, keepdims=True)  # RoPE mixes the two channels of a pair.
    energy, variance = both[:, keys].reshape(2, shape.key_heads, -1)
    return energy, variance, both[1, values].reshape(shape.value_heads, -1)


def _signs(group: Moments) -> Array:
    """Return in octaves, for each key head: the share of its energy that varies, its variance, its logits' error."""
    energy, variance, _ = _by_head(group)
    signs: Array = np.log2([variance.sum(1) / energy.sum(1), variance.mean(1), (energy * variance).mean(1)])
    return signs


def channel_weights(groups: Sequence[Moments]) -> list[Array]:
    """Return for each group what a squared error costs in each of its channels."""
    middle, weights = np.median(np.concatenate([_signs(group) for group in groups], 1), 1, keepdims=True), []
    for group in groups:
        (energy, variance, value_variance), (share, size, logits) = _by_head(group), _signs(group) - middle
        terms = share.clip(-_SHARE_REACH, _SHARE_REACH), size.clip(-_VARIANCE_REACH, _VARIANCE_REACH)
        signs = np.array([*terms, np.full_like(share, group.depth - 0.5), np.ones_like(share)])
        of_keys = np.maximum(_KEYS @ signs, logits - _LOGIT_MARGIN).clip(_LEAST, _MOST)
        of_values = (_VALUES @ signs).clip(_LEAST + _VALUES[-1], _MOST)
        of_values = of_values[np.arange(len(value_variance)) * len(share) // len(value_variance)]
        # An error in a key moves a logit in proportion to the query, and queries are large where keys are.
        typical = np.median(energy, 1, keepdims=True)
        queries = energy.clip(typical / 8, typical * 64)
        own, (keys, values) = np.empty(len(group.mean)), key_value_places(group.order.channels, group.shape)
        own[:] = 1 / float(value_variance.mean())  # Padding has no errors, and any weight will do.
        own[keys] = (queries * (2**of_keys / (queries * variance).mean(1))[:, None]).ravel()
        own[values] = (2**of_values / value_variance.mean(1)).repeat(value_variance.shape[1])
        weights.append(own.astype(FP32))
    return weights
