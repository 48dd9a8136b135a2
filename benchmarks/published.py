"""`python -m benchmarks published`: the ideal code length of speculative KV coding as published (Finn, 2026).

An FP8 copy of the model gives each value's mean, each channel has one calibrated sigma, and an element's probability is
`0.95 N(mean, sigma^2) + 0.03 N(mean, (3 sigma)^2) + 0.02 * (how often the element occurs)`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import UsageError
from kvdelta.fitting import corpus
from kvdelta.models.model import Model, load_model
from kvdelta.models.prefill import load_for, prefill
from kvdelta.tools import rungs, texts

_CALIBRATION_TOKENS = 2048
_GAINS = (0.35, 0.5, 0.7, 0.85, 1.0)  # The residual of FP8 elements overstates sigma, so the best of these scales it.


def _as_integers(elements: Tensor) -> Tensor:
    return elements.view(torch.uint8 if elements.itemsize == 1 else torch.int16)


def _round_weights(model: Any) -> None:
    """Round a float model's weights to FP8 in place, with a scale for each output."""
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
            weights = module.weight.data
            scale = weights.abs().amax(int(isinstance(module, torch.nn.Linear)), keepdim=True).clamp(min=1e-12) / 448
            module.weight.data = (weights / scale).to(torch.float8_e4m3fn).float() * scale


def _parts(fp8_model: Any, kv: KVCache) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the elements, their scales and the predicted means: for each layer's keys, then for each layer's values."""
    predicted = prefill(fp8_model, kv.tokens)
    scales = kv.scales() or ((1.0,),) * (2 * len(kv.keys))
    for elements, scale, mean in zip((*kv.keys, *kv.values), scales, (*predicted.keys, *predicted.values), strict=True):
        yield elements, torch.tensor(scale)[:, None, None], mean[:, mean.shape[1] - elements.shape[1] :]


class Published:
    """The published model of a cache's elements, which must have 8 or 16 bits."""

    def __init__(self, fp8_model: Any, calibration: Sequence[KVCache]) -> None:
        self._fp8_model, dtype = fp8_model, calibration[0].dtype
        self._patterns = 256**dtype.itemsize
        # Find the interval of real numbers that rounds to each bit pattern.
        values = torch.arange(self._patterns).to(_as_integers(calibration[0].keys[0]).dtype).view(dtype).float()
        ordered = values[values.isfinite()].unique()
        edges = torch.cat([ordered[:1] * torch.inf, ordered[:-1] / 2 + ordered[1:] / 2, ordered[-1:] * torch.inf])
        rank = torch.searchsorted(ordered, values.nan_to_num()).clamp(max=len(ordered) - 1)
        self._low, self._high = edges[rank], edges[rank + 1]
        self._fits = [
            self._fit(part) for part in zip(*(list(_parts(fp8_model, kv)) for kv in calibration), strict=True)
        ]

    def bits(self, kv: KVCache) -> float:
        return sum(self._bits(*part, *fit) for part, fit in zip(_parts(self._fp8_model, kv), self._fits, strict=True))

    def _index(self, elements: Tensor) -> Tensor:
        return _as_integers(elements).long().remainder(self._patterns)

    def _fit(self, passages: Sequence[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return the sigma of each channel and the frequency of each bit pattern, for one layer's keys or values."""
        residual = torch.cat([(elements.float() * scale - mean)[:, 1:] for elements, scale, mean in passages], 1)
        sigma = residual.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9)
        seen = torch.cat([self._index(elements).flatten() for elements, _, _ in passages])
        counts = seen.bincount(minlength=self._patterns) + 0.01
        fits = [(sigma * gain, counts / counts.sum()) for gain in _GAINS]
        return min(fits, key=lambda fit: self._bits(*passages[0], *fit))

    def _bits(self, elements: Tensor, scale: Tensor, mean: Tensor, sigma: Tensor, frequency: Tensor) -> float:
        index = self._index(elements)
        low, high = ((edges[index] * scale - mean).double() / sigma for edges in (self._low, self._high))
        narrow, wide = (torch.special.ndtr(high / k) - torch.special.ndtr(low / k) for k in (1, 3))
        return float(-(0.95 * narrow + 0.03 * wide + 0.02 * frequency[index]).log2().sum())


def run(
    name: str, rung_names: Sequence[str], text: Path | None, tokens: int, passages: int, dtype: str | None
) -> dict[str, float]:
    """Return the bits per value of the published method and of each rung, on the same caches."""
    source = Model(name)
    model, fp8 = load_for(source, dtype)
    caches = [prefill(model, ids, fp8=fp8) for ids in texts.windows(source, text, tokens, passages)]
    if caches[0].dtype.itemsize > 2:
        raise UsageError("The published method codes elements of 8 or 16 bits. Give --dtype bf16.")
    fp8_model = load_model(source.name, torch.float32)
    _round_weights(fp8_model)
    calibration = [prefill(model, ids, fp8=fp8) for ids in corpus.windows(source, None, _CALIBRATION_TOKENS)]
    bits = {"published (ideal length)": sum(map(Published(fp8_model, calibration).bits, caches))}
    for rung in rung_names:
        codec = rungs.open_codec(name, rung)
        bits[rung] = sum(8 * len(codec.compress(kv)) for kv in caches)
    return {method: total / sum(kv.numel() for kv in caches) for method, total in bits.items()}
