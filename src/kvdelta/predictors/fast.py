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
        runs, decoding = list(itertools.pairwise(span.bounds)), bool(span.chunks[0].streams)
        for layer in range(len(span.cache.attention)):
            parts = [part for start, stop in runs for part in span.cache.rows(layer, start, stop)]
            if decoding:
                unpack(self._kernels, [half for each in span.streams for half in _halves(each[layer])], parts)
            else:
                packed = pack(self._kernels, parts)
                for streams, keys, values in zip(span.streams, packed[0::2], packed[1::2], strict=True):
                    streams[layer] = b"".join([_KEYS_SIZE.pack(len(keys)), keys, values]) if keys else b""
            yield


def _halves(stream: bytes | memoryview) -> tuple[bytes | memoryview, bytes | memoryview]:
    if not stream:
        return b"", b""
    if len(stream) < _KEYS_SIZE.size:
        raise damaged("a packed stream is too short")
    middle = _KEYS_SIZE.size + _KEYS_SIZE.unpack_from(stream)[0]
    return stream[_KEYS_SIZE.size : middle], stream[middle:]
