"""The `static` predictor, which needs no model and no calibration.

Each chunk stores a mean and a scale for every channel, and its elements are coded around those.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.format.frame import Prediction
from kvdelta.kernels.interface import BLOCK, Coder, Kernels, padded
from kvdelta.kernels.reference.rows import clean, divide, peak
from kvdelta.kernels.tasks import Task
from kvdelta.predictors.base import SpanCoder, Unfitted
from kvdelta.predictors.lossy.turboquant import TurboQuant, TurboQuantProd
from kvdelta.predictors.span import Expectation, Span, units
from kvdelta.profiles.parts import independent_model

_TAIL = 16  # Elements follow Student's t with 2 * _TAIL - 1 degrees of freedom.
# A scale is stored as the top bits of its float32 minus this bias, so its byte counts quarter octaves from 2 ** -36.
_SCALE_BIAS = (127 - 36) * 4


def _scales(codes: Tensor) -> Tensor:
    """Return the scales that these bytes stand for."""
    return ((codes.int() + _SCALE_BIAS) << 21).view(torch.float32)


def _describe(unit: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return a layer's side information: a byte for each channel's scale, and then a byte for each channel's mean.

    The scale is the mean absolute deviation, and the mean is in quarters of it. The sums are of integers, so that every
    machine gets the same bytes.
    """
    x = clean(torch.cat([part.float().transpose(1, 2).flatten(0, 1) for part in (keys, values)]) * unit[:, None])
    gain = divide(2.0**15, peak(x))
    whole = (x * gain).round()
    mean = divide(whole.sum(1, keepdim=True), x.shape[1]).round()
    deviation = divide((whole - mean).abs().sum(1, keepdim=True), x.shape[1])
    scale = torch.maximum(deviation, mean.abs() * 2.0**-5) / gain
    codes = (((scale.view(torch.int32) + (1 << 20)) >> 21) - _SCALE_BIAS).clamp(0, 255)
    quarters = (mean / gain / _scales(codes) * 4.0).round().clamp(-128, 127)
    return torch.cat([codes, quarters + 128])[:, 0].to(torch.uint8)


def _padded_with_last(x: Tensor, width: int) -> Tensor:
    return x if x.shape[1] == width else x[:, torch.arange(width).clamp(max=x.shape[1] - 1)]


@functools.lru_cache(maxsize=16)
def _coder(kernels: Kernels, channels: int) -> Coder:
    """Return a coder with no fitted parts, which scales each token's block by the levels of its previous two blocks."""
    order = torch.arange(padded(channels), dtype=torch.int32, device=kernels.device)
    block = torch.arange(len(order) // BLOCK, dtype=torch.int32, device=kernels.device)
    recent = (block < block[:, None]) & (block >= block[:, None] - 2)
    weights = recent.int() * 1200
    return kernels.coder(
        independent_model(order.where(order < channels, -1), torch.full_like(block, -1), _TAIL, weights)
    )


class Static(Unfitted):
    name = "static"
    on_gpu = True
    needs_earlier_layers = False
    quantisers = (TurboQuant, TurboQuantProd)

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return self.code

    def code(self, span: Span) -> Iterator[None]:
        return span.each_layer(self.code_layer)

    def code_layer(self, span: Span, layer: int) -> Task[None]:
        # A raw stream needs no prediction. The attention sinks of a lossy frame are often raw.
        if (yield from span.copy_if_raw(layer)):
            return
        count = span.cache.attention[layer].shape.channels
        coder = _coder(self._kernels, count)
        channels = coder.model.channels
        notes = span.note(layer, 2 * count, lambda *rows: _describe(units(span.cache, layer, channels[:count]), *rows))
        codes, quarters = (_padded_with_last(half, len(channels)) for half in notes.chunk(2, 1))
        scale, no_rope = _scales(codes), torch.empty(len(span.tokens), 0, dtype=torch.float32, device=span.device)
        mean = (quarters.float() - 128.0) * 0.25 * scale
        expectation = Expectation(coder, mean, scale * scale * 1.5, no_rope, no_rope, mean_by_chunk=True)
        yield from span.coding(layer, expectation, residual=False)
