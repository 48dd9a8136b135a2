"""Weightings that treat all the channels of a head alike. A head's keys and its values count as two heads."""

import torch
from torch import Tensor

from kvdelta.cache import Shape


def head_of(channels: Tensor, shape: Shape) -> Tensor:
    """The head of each of these channels: the keys' heads, then the values', and then one more for padding."""
    index = channels.long()
    in_values = shape.key_heads + (index - shape.key_channels) // shape.value_dim
    heads = torch.where(index < shape.key_channels, index // shape.key_dim, in_values)
    return heads.where(index >= 0, shape.key_heads + shape.value_heads)


def head_variances(variances: Tensor, channels: Tensor, shape: Shape) -> Tensor:
    """For each channel, the mean of `variances` over its head. It is above zero even for a head that is constant."""
    heads = head_of(channels, shape)
    means = (torch.bincount(heads, variances) / torch.bincount(heads).clamp(min=1))[heads].float()
    return means.where(channels >= 0, means.max()).clamp(min=1e-8 * float(means.max()) + 1e-18)
