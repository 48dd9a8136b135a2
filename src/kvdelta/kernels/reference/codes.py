"""The reference for attention over fixed-width codes. It expands a chunk at a time."""

import itertools
from collections.abc import Sequence

import numpy as np

from kvdelta.arrays import Array, ignoring_float_errors
from kvdelta.kernels.codes import Attended, CodeModel
from kvdelta.kernels.reference import rows


class ReferenceRows:
    def __init__(self, model: CodeModel, streams: Sequence[bytes | memoryview], bounds: Sequence[int]) -> None:
        self._model, self._chunks = model, list(zip(streams, itertools.pairwise(bounds), strict=True))

    @ignoring_float_errors()
    def attend(self, queries: Array) -> Attended:
        parts = [self._attend(queries, stream, *span) for stream, span in self._chunks]
        return Attended(*map(np.stack, zip(*parts, strict=True)))

    def _attend(self, queries: Array, stream: bytes | memoryview, start: int, stop: int) -> tuple[Array, ...]:
        model, layout = self._model, self._model.layout
        (mean,), packed = layout.read([stream])
        key_bits, value_bits, indices = np.split(packed, [layout.keys.nbytes, layout.row_bytes - 2], 1)
        key_scale, value_scale = np.split(((indices.astype(np.int32) - 128 << 19) + (127 << 23)).view(np.float32), 2, 1)
        keys = rows.exact_product(layout.keys.unpack(key_bits), model.weights.T) * key_scale * model.scale
        keys = (keys + model.centre + mean[model.places] * model.unit).reshape(len(keys), model.heads, -1)
        angles = np.arange(start, stop)[:, None] * model.frequencies.astype(np.float64)
        rope = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        scores = queries @ rows.rotate(keys.swapaxes(0, 1), *rope).mT
        weights = np.exp2(scores - (top := scores.max(2))[..., None])
        total, value_means = weights.sum(2), mean[-model.heads * model.value_dim :].reshape(model.heads, 1, -1)
        sums = weights @ (layout.values.unpack(value_bits) * value_scale), total[..., None] * value_means
        return top, total, np.concatenate(sums, 2)
