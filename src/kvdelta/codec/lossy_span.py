"""The lossy span, which quantises each residual and gives the predictor the rows that a decoder will restore."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from kvdelta.arrays import Array
from kvdelta.cache import KVCache
from kvdelta.format.frame import Chunk
from kvdelta.kernels.interface import Kernels, LayerSlice, Observation
from kvdelta.kernels.tasks import Task, call
from kvdelta.predictors.lossy.base import ResidualQuantiser, Target
from kvdelta.predictors.span import Expectation, Span, constant


class LossySpan(Span):
    """A span that writes restored rows into `cache`. It encodes `source` if given one, and otherwise decodes."""

    def __init__(
        self,
        kernels: Kernels,
        cache: KVCache,
        chunks: Sequence[Chunk],
        quantiser: ResidualQuantiser,
        source: KVCache | None = None,
    ) -> None:
        super().__init__(kernels, cache, chunks)
        self._quantiser, self._source = quantiser, source

    def note(self, layer: int, size: int, describe: Callable[[Array, Array], Array]) -> Array:
        """Return bytes that `static` reads as a mean of zero, since a lossy stream has no side information."""
        return np.full((len(self.chunks), size), 128, np.uint8)

    def _transfer(
        self, layer: int, chunks: range, layer_slice: LayerSlice, expectation: Expectation
    ) -> Task[Observation]:
        coder, tokens, layer_slice = expectation.coder, layer_slice.bounds[-1], layer_slice.with_token_means()
        target = Target(
            layer,
            self.cache.attention[layer].shape,
            coder.model.channels,
            layer_slice.mean,
            layer_slice.bounds,
            self.chunks[0].qp,
            None if expectation.surprisal is None else expectation.surprisal[-tokens:],
        )
        if self._source is None:
            intact = yield from self._quantiser.decode(target, [self.streams[chunk][layer] for chunk in chunks])
            self.require(intact, f"layer {layer} does not decode")
        else:
            keys, values = self._source.rows(layer, self.start, self.stop)
            true = dataclasses.replace(layer_slice, keys=keys, values=values, absorb=False, keeps_residual=True)
            _, seen = yield from call(coder.decode, true, [None] * len(chunks))
            for chunk, stream in zip(chunks, (yield from self._quantiser.encode(target, seen.residual)), strict=True):
                self.streams[chunk][layer] = stream
        yield from call(coder.emit, layer_slice)
        levels = np.broadcast_to(constant(0.0, (tokens,), self.device).view(np.int32), (coder.model.blocks, tokens))
        return Observation(layer_slice.mean, levels)
