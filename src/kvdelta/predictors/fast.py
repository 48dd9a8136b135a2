"""`fast`: no model, no profile and no products. Each part is packed as it is, by the kernels' static tables."""

import itertools
import struct
from collections.abc import Iterator

from kvdelta.cache import KVCache
from kvdelta.format.frame import Prediction, damaged
from kvdelta.predictors.base import SpanCoder, Unfitted
from kvdelta.predictors.span import Span, pack, unpack

_KEYS_SIZE = struct.Struct("<I")  # A layer's stream is this, the keys' stream, and the values'.


class Fast(Unfitted):
    name, on_gpu = "fast", True

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return self._code

    def _code(self, span: Span) -> Iterator[None]:
        """One call takes all the layers, so that threads share even a single chunk, unless they are wanted in turn."""
        layers = range(len(span.cache.attention))
        for group in [[layer] for layer in layers] if span.stepwise else [list(layers)]:
            places = list(itertools.product(group, range(len(span.chunks))))
            parts = [x for layer, chunk in places for x in span.cache.rows(layer, *span.bounds[chunk : chunk + 2])]
            if span.chunks[0].streams:
                unpack(
                    self._kernels, [x for layer, chunk in places for x in _halves(span.streams[chunk][layer])], parts
                )
            else:
                packed = pack(self._kernels, parts)
                for (layer, chunk), keys, values in zip(places, packed[0::2], packed[1::2], strict=True):
                    span.streams[chunk][layer] = b"".join([_KEYS_SIZE.pack(len(keys)), keys, values]) if keys else b""
            yield


def _halves(stream: bytes | memoryview) -> tuple[bytes | memoryview, bytes | memoryview]:
    if not stream:
        return b"", b""
    if len(stream) < _KEYS_SIZE.size:
        raise damaged("a packed stream is too short")
    middle = _KEYS_SIZE.size + _KEYS_SIZE.unpack_from(stream)[0]
    return stream[_KEYS_SIZE.size : middle], stream[middle:]
