"""The `static` predictor, which needs no model and no calibration.

Each chunk stores a mean and a scale for every channel, and its elements are coded around those.
"""

import functools
from collections.abc import Iterator

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.cache import KVCache
from kvdelta.format.frame import Prediction
from kvdelta.kernels.interface import BLOCK, Coder, Kernels, padded
from kvdelta.kernels.reference.rows import clean, peak
from kvdelta.kernels.tasks import Task
from kvdelta.predictors.base import SpanCoder, Unfitted
from kvdelta.predictors.lossy.turboquant import TurboQuant, TurboQuantProd
from kvdelta.predictors.span import Expectation, Span, units
from kvdelta.profiles.parts import independent_model

_TAIL = 16  # Elements follow Student's t with 2 * _TAIL - 1 degrees of freedom.
# A scale is stored as the top bits of its float32 minus this bias, so its byte counts quarter octaves from 2 ** -36.
_SCALE_BIAS = (127 - 36) * 4


def _scales(codes: Array) -> Array:
    """Return the scales that these bytes stand for."""
    return ((codes.astype(np.int32) + _SCALE_BIAS) << 21).view(FP32)


def _describe(unit: Array, keys: Array, values: Array) -> Array:
    """Return a layer's side information: a byte for each channel's scale, and then a byte for each channel's mean.

    The scale is the mean absolute deviation, and the mean is in quarters of it. The sums are of integers, so that every
    machine gets the same bytes.
    """
    by_token = [part.transpose(1, 0, 2).astype(FP32, order="C").reshape(part.shape[1], -1) for part in (keys, values)]
    x = clean(np.concatenate(by_token, 1) * unit)
    gain = 2.0**15 / peak(x.T)[:, 0]
    whole = np.rint(x * gain)
    mean = np.rint(whole.sum(0) / len(x))
    deviation = abs(whole - mean).sum(0) / len(x)
    scale = np.maximum(deviation, abs(mean) * 2.0**-5) / gain
    codes = (((scale.view(np.int32) + (1 << 20)) >> 21) - _SCALE_BIAS).clip(0, 255)
    quarters = np.rint(mean / gain / _scales(codes) * 4.0).clip(-128, 127)
    return np.concatenate([codes, quarters.astype(np.int32) + 128]).astype(np.uint8)


def _padded_with_last(x: Array, width: int) -> Array:
    return x if x.shape[1] == width else np.take(x, np.arange(width), 1, mode="clip")


@functools.lru_cache(maxsize=16)
def _coder(kernels: Kernels, channels: int) -> Coder:
    """Return a coder with no fitted parts, which scales each token's block by the levels of its previous two blocks."""
    order = np.arange(padded(channels), dtype=np.int32)
    block = np.arange(len(order) // BLOCK, dtype=np.int32)
    recent = (block < block[:, None]) & (block >= block[:, None] - 2)
    tables = np.where(order < channels, order, -1), np.full_like(block, -1), recent.astype(np.int32) * 1200
    order, rotation, weights = (arrays.to_device(table, kernels.device) for table in tables)
    return arrays.shareable(kernels.coder(independent_model(order, rotation, _TAIL, weights)), kernels.device)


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
        notes = span.note(
            layer, 2 * count, lambda *rows: _describe(units(span.cache.attention[layer], channels)[:count], *rows)
        )
        codes, quarters = (_padded_with_last(half, len(channels)) for half in (notes[:, :count], notes[:, count:]))
        scale, no_rope = _scales(codes), arrays.empty((len(span.tokens), 0), FP32, span.device)
        mean = (quarters.astype(FP32) - 128.0) * 0.25 * scale
        expectation = Expectation(coder, mean, scale * scale * 1.5, no_rope, no_rope, mean_by_chunk=True)
        yield from span.coding(layer, expectation, residual=False)
