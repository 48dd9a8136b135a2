"""`fast`: no model, no profile and no products. Each part is packed as it is, by the kernels' static tables."""

import itertools
from collections.abc import Iterator

from kvdelta.cache import KVCache
from kvdelta.format.frame import Prediction
from kvdelta.kernels.elements import packable
from kvdelta.predictors.base import SpanCoder, Unfitted
from kvdelta.predictors.span import Span


class Fast(Unfitted):
    name, on_gpu, in_turn = "fast", True, False

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return self._code

    def _code(self, span: Span) -> Iterator[None]:
        """One call takes all the layers, so that threads share even a single chunk, unless they are wanted in turn."""
        layers = range(len(span.cache.attention))
        for group in [[layer] for layer in layers] if span.stepwise else [list(layers)]:
            parts = [packable(part) for layer in group for part in span.cache.attention[layer].pair]
            rows = parts, span.cache.stop, span.bounds
            places = list(itertools.product(span.streams, group))
            if span.chunks[0].streams:
                intact, sums = self._kernels.unpack_layers([streams[layer] for streams, layer in places], *rows)
                span.require(intact, "a packed stream does not decode")
            else:
                packed, sums = self._kernels.pack_layers(*rows)
                for (streams, layer), stream in zip(places, packed, strict=True):
                    streams[layer] = stream
            span.sums = None if span.stepwise else sums
            yield
