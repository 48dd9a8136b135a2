"""The `fast` rung, which predicts nothing. Each part is packed as it is, with the kernels' fixed tables."""

import itertools
from collections.abc import Iterator

from kvdelta.cache import KVCache
from kvdelta.format.frame import Prediction
from kvdelta.kernels.elements import packable
from kvdelta.predictors.base import SpanCoder, Unfitted
from kvdelta.predictors.span import Span


class Fast(Unfitted):
    name = "fast"
    on_gpu = True
    needs_earlier_layers = False

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return self._code

    def _code(self, span: Span) -> Iterator[None]:
        """Pack or unpack a span's layers.

        Unless the span is `stepwise`, one kernel call takes all the layers, so that threads can share even one chunk.
        """
        layers = range(len(span.cache.attention))
        for batch in [[layer] for layer in layers] if span.stepwise else [list(layers)]:
            parts = [packable(part) for layer in batch for part in span.cache.attention[layer].pair]
            rows = parts, span.cache.stop, span.bounds
            places = list(itertools.product(span.streams, batch))
            if span.chunks[0].streams:
                intact, sums = self._kernels.unpack_layers([streams[layer] for streams, layer in places], *rows)
                span.require(intact, "a packed stream does not decode")
            else:
                packed, sums = self._kernels.pack_layers(*rows)
                for (streams, layer), stream in zip(places, packed, strict=True):
                    streams[layer] = stream
            span.sums = None if span.stepwise else sums
            yield
