"""Estimating what errors cost in each channel of a model, from its rows alone. This is `sequential`'s "variance".

Heads differ a hundredfold in how much they matter. One that rests on the attention sinks has keys that are mostly a
constant. One that searches the context has keys that vary much, in many directions, and more in some channels than in
others. Values matter more in early layers. The weights of those signs are from regressions on the Fisher information of
SmolLM2-135M and SmolLM3-3B, averaged over every point at which a text could be resumed. Other models may differ, so
every term is bounded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache import Shape
from kvdelta.fitting.rotary import Order
from kvdelta.kernels.interface import BLOCK
from kvdelta.profiles.parts import key_value_places

# For keys and for values: the octaves of importance for each octave of the share of the keys' energy that varies, of
# their variance, of its mean over its geometric mean, and of their effective rank; for the whole depth of the model;
# and at the median of all those.
_KEYS, _VALUES = (0.5, 1.0, 2.8, 1.0, -0.9, 0.0), (0.4, 0.9, 1.2, 1.3, -2.5, -1.7)
_REACH, _LEAST, _MOST = 1.4, -3.0, 5.0  # In octaves from the median head: for each of the first four, and in all.
# Very large keys give large errors in the logits, whatever else is true of their head. So a head's keys count for no
# less than the size of those errors, less this many octaves.
_LOGIT_MARGIN = 3.0
# The octaves of a token's importance for each standard deviation of its keys towards their mean. It is less in
# proportion where the mean has under so many times the energy of the rest, and is ignored below the last figure.
_TOWARDS_MEAN, _CLEAR_MEAN, _FAINT_MEAN = -0.85, 2.5, 1.0


class Moments(NamedTuple):
    """What is known of one group of a layer's channels. The arrays are in coding order, with RoPE undone."""

    shape: Shape
    order: Order
    depth: float  # From 0 for the first layer to 1 for the last.
    mean: Array
    variance: Array
    ranks: Array  # From `effective_ranks`.


def effective_ranks(shape: Shape, order: Order, rows: Array) -> Array:
    """Return the share of each key head's directions in which these centred rows vary: their participation ratio."""
    by_head = rows.T[key_value_places(order.channels, shape)[0].reshape(shape.key_heads, -1)]
    products = (by_head @ by_head.swapaxes(1, 2)).astype(float) + 1e-18 * np.eye(shape.key_dim)
    ranks: Array = np.square(products.trace(0, 1, 2)) / np.square(products).sum((1, 2)) / shape.key_dim
    return ranks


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
    """Return in octaves, for each key head: the first four signs of `_KEYS`, and its logits' error."""
    energy, variance, _ = _by_head(group)
    share, logits = variance.sum(1) / energy.sum(1), (energy * variance).mean(1)
    unevenness = variance.mean(1) / np.exp(np.log(variance).mean(1))
    signs: Array = np.log2([share, variance.mean(1), unevenness, group.ranks, logits])
    return signs


def channel_weights(groups: Sequence[Moments]) -> list[Array]:
    """Return for each group what a squared error costs in each of its channels."""
    middle, weights = np.median(np.concatenate([_signs(group) for group in groups], 1), 1, keepdims=True), []
    for group in groups:
        (energy, variance, value_variance), (*terms, logits) = _by_head(group), _signs(group) - middle
        signs = np.array(
            [*np.clip(terms, -_REACH, _REACH), np.full_like(logits, group.depth - 0.5), np.ones_like(logits)]
        )
        of_keys = np.maximum(_KEYS @ signs, logits - _LOGIT_MARGIN).clip(_LEAST, _MOST)
        of_values = (_VALUES @ signs).clip(_LEAST + _VALUES[-1], _MOST + _VALUES[-1])
        of_values = of_values[np.arange(len(value_variance)) * len(logits) // len(value_variance)]
        # An error in a key moves a logit in proportion to the query, and queries are large where keys are.
        typical = np.median(energy, 1, keepdims=True)
        queries = energy.clip(typical / 8, typical * 64)
        own, (keys, values) = np.empty(len(group.mean)), key_value_places(group.order.channels, group.shape)
        own[:] = 1 / float(value_variance.mean())  # Padding has no errors, and any weight will do.
        own[keys] = (queries * (2**of_keys / (queries * variance).mean(1))[:, None]).ravel()
        own[values] = (2**of_values / value_variance.mean(1)).repeat(value_variance.shape[1])
        weights.append(own.astype(FP32))
    return weights


def token_weights(group: Moments, weights: Array, rows: Array) -> Array:
    """Return the linear map from a token's centred rows to its importance in octaves, given `channel_weights`.

    Most keys lie opposite the queries, which leaves attention to the sinks. So a key that lies less far along the mean
    key is read more. `rows` are some centred rows. The map is zero where the mean is too small to tell.
    """
    keys, total = key_value_places(group.order.channels, group.shape)[0], np.zeros_like(group.mean)
    energy = np.square(group.mean[keys]).sum() / (group.variance[keys].sum() + 1e-12)
    if energy < _FAINT_MEAN:
        return total
    for head in keys.reshape(group.shape.key_heads, -1):
        mean = group.mean[head]
        total[head] = mean * np.sqrt(weights[head] @ group.variance[head]) / ((rows[:, head] @ mean).std() + 1e-12)
    scaled: Array = total * float(_TOWARDS_MEAN * min(energy / _CLEAR_MEAN, 1) / ((rows @ total).std() + 1e-12))
    return scaled
