"""Weightings that treat all the channels of a head alike. A head's keys and its values count as two heads."""

import torch
from torch import Tensor

from kvdelta.cache import Shape


def _head_of(channels: Tensor, shape: Shape) -> Tensor:
    """The keys' heads come first. Padding gets head 0."""
    index = channels.long().clamp(min=0)
    in_values = shape.key_heads + (index - shape.key_channels) // shape.value_dim
    return torch.where(index < shape.key_channels, index // shape.key_dim, in_values)


def head_variances(variances: Tensor, channels: Tensor, shape: Shape) -> Tensor:
    """For each head, the mean of the `variances` of those of its channels that are given. It is never quite zero."""
    real, count = channels >= 0, shape.key_heads + shape.value_heads
    heads = _head_of(channels[real], shape)
    means = (torch.bincount(heads, variances[real], count) / torch.bincount(heads, None, count).clamp(min=1)).float()
    return means.clamp(min=1e-8 * float(means.max()) + 1e-18)


def head_root(weights: Tensor, channels: Tensor, shape: Shape) -> Tensor:
    """The root of the weighting that multiplies each channel's squared error by its head's weight."""
    return weights[_head_of(channels, shape)].sqrt().diag()
