"""Speculative KV coding as published (Finn, 2026), by its ideal code length: no coder and no framing.

An FP8 copy of the model gives each value's mean, each channel has one calibrated sigma, and an element's probability is
`0.95 N(mean, sigma^2) + 0.03 N(mean, (3 sigma)^2) + 0.02 * (how often the element occurs)`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.kernels.elements import as_integers
from kvdelta.models.prefill import prefill

_GAINS = (0.35, 0.5, 0.7, 0.85, 1.0)  # Sigma is fitted by likelihood: an FP8 residual overstates it.


def round_weights(model: Any) -> None:
    """Make a float model its own FP8 copy, with a scale for each output."""
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
            weights = module.weight.data
            scale = weights.abs().amax(int(isinstance(module, torch.nn.Linear)), keepdim=True).clamp(min=1e-12) / 448
            module.weight.data = (weights / scale).to(torch.float8_e4m3fn).float() * scale


def _parts(copy: Any, kv: KVCache) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The elements, their scale and the copy's means, for each layer's keys and then each layer's values."""
    predicted = prefill(copy, kv.tokens)
    scales = kv.scales() or ((1.0,),) * (2 * len(kv.keys))
    for elements, scale, mean in zip((*kv.keys, *kv.values), scales, (*predicted.keys, *predicted.values), strict=True):
        yield elements, torch.tensor(scale)[:, None, None], mean[:, mean.shape[1] - elements.shape[1] :]


class Published:
    """For caches of 8-bit and 16-bit elements."""

    def __init__(self, copy: Any, calibration: Sequence[KVCache]) -> None:
        self._copy, dtype = copy, calibration[0].dtype
        self._elements = 256**dtype.itemsize
        values = torch.arange(self._elements).to(as_integers(calibration[0].keys[0]).dtype).view(dtype).float()
        ordered = values[values.isfinite()].unique()
        edges = torch.cat([ordered[:1] * torch.inf, ordered[:-1] / 2 + ordered[1:] / 2, ordered[-1:] * torch.inf])
        rank = torch.searchsorted(ordered, values.nan_to_num()).clamp(max=len(ordered) - 1)
        self._low, self._high = edges[rank], edges[rank + 1]
        self._fits = [self._fit(part) for part in zip(*(list(_parts(copy, kv)) for kv in calibration), strict=True)]

    def bits(self, kv: KVCache) -> float:
        return sum(self._bits(*part, *fit) for part, fit in zip(_parts(self._copy, kv), self._fits, strict=True))

    def _index(self, elements: Tensor) -> Tensor:
        return as_integers(elements).long().remainder(self._elements)

    def _fit(self, windows: Sequence[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        residual = torch.cat([(elements.float() * scale - mean)[:, 1:] for elements, scale, mean in windows], 1)
        sigma = residual.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9)
        counts = (
            torch.cat([self._index(elements).flatten() for elements, _, _ in windows]).bincount(
                minlength=self._elements
            )
            + 0.01
        )
        fits = [(sigma * gain, counts / counts.sum()) for gain in _GAINS]
        return min(fits, key=lambda fit: self._bits(*windows[0], *fit))

    def _bits(self, elements: Tensor, scale: Tensor, mean: Tensor, sigma: Tensor, frequency: Tensor) -> float:
        index = self._index(elements)
        low, high = ((edges[index] * scale - mean).double() / sigma for edges in (self._low, self._high))
        narrow, wide = (torch.special.ndtr(high / k) - torch.special.ndtr(low / k) for k in (1, 3))
        return float(-(0.95 * narrow + 0.03 * wide + 0.02 * frequency[index]).log2().sum())
