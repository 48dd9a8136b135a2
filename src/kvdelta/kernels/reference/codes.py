"""The reference for attention over fixed-width codes. It expands a chunk at a time."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from kvdelta.kernels.codes import Attended, CodeModel
from kvdelta.kernels.reference import rows


class ReferenceRows:
    def __init__(self, model: CodeModel, streams: Sequence[bytes | memoryview], bounds: Sequence[int]) -> None:
        self._model, self._chunks = model, list(zip(streams, itertools.pairwise(bounds), strict=True))

    def attend(self, queries: Tensor) -> Attended:
        parts = [self._attend(queries, stream, *span) for stream, span in self._chunks]
        return Attended(*map(torch.stack, zip(*parts, strict=True)))

    def _attend(self, queries: Tensor, stream: bytes | memoryview, start: int, stop: int) -> tuple[Tensor, ...]:
        model, layout = self._model, self._model.layout
        (mean,), packed = layout.read([stream])
        key_bits, value_bits, indices = packed.split([layout.keys.nbytes, layout.values.nbytes, 2], 1)
        key_scale, value_scale = ((indices.int() - 128 << 19) + (127 << 23)).view(torch.float32).split(1, 1)
        keys = layout.keys.unpack(key_bits).float() @ model.weights.float().T * key_scale * model.scale
        keys = (keys + model.centre + mean[model.places] * model.unit).unflatten(1, (model.heads, -1)).transpose(0, 1)
        angles = torch.arange(start, stop)[:, None] * model.frequencies.double()
        scores = queries @ rows.rotate(keys, angles.cos().float(), angles.sin().float()).mT
        weights = (scores - (top := scores.amax(2))[..., None]).exp2()
        total, value_means = weights.sum(2), mean[-model.heads * model.value_dim :].view(model.heads, 1, -1)
        sums = weights @ (layout.values.unpack(value_bits) * value_scale), total[..., None] * value_means
        return top, total, torch.cat(sums, 2)
