"""The `sibling` predictor, which codes tokens that another cache also holds as an exact delta against its rows.

That cache is the *reference*. Its keys are de-rotated from their own positions, and a chain of maps like `linear`'s
predicts each layer's difference from those of the earlier layers. A chunk with no reference is coded by `linear`.
"""

import functools
from collections.abc import Iterator

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache import KVCache
from kvdelta.format.frame import Chunk, Prediction, damaged
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.base import ModelFinder, SpanCoder
from kvdelta.predictors.linear import Linear, Link, read_chain, run_chain
from kvdelta.predictors.span import Expectation, Span, units
from kvdelta.profiles.parts import Rotary, derotated, independent_model
from kvdelta.profiles.profile import Profile


def _reference_of(chunk: Chunk, cache: KVCache) -> KVCache:
    """Return the part of a chunk's reference that holds the same tokens as the chunk."""
    other: KVCache | None = chunk.reference
    start = chunk.reference_at or 0
    stop = start + chunk.stop - chunk.start
    if not other or other.shapes != cache.shapes or stop > other.stop or max(other.firsts) > start:
        raise damaged(f"tokens {chunk.start} to {chunk.stop} lie outside their reference")
    return other.slice(start, stop)


class Sibling(Linear):
    name = "sibling"
    takes_reference = True
    on_gpu = fits_on_caches = False
    quantisers = ()
    lossy_fit = None

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        super().__init__(kernels, profile, find_model)
        self._deltas = read_chain(kernels, self._tensors.under("delta"), profile.info, len(self._rotary.columns), 0, 0)
        models = [link.coder.model for link in self._deltas]
        self._readers = [kernels.coder(independent_model(m.channels, m.rotation, m.tail)) for m in models]

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return functools.partial(self._code_span, self._rotary.scaled(prediction.stretch))

    def _code_span(self, rotary: Rotary, span: Span) -> Iterator[None]:
        return self._code(rotary, None, span) if span.chunks[0].reference_at is None else self._code_delta(rotary, span)

    def _code_delta(self, rotary: Rotary, span: Span) -> Iterator[None]:
        others = [_reference_of(chunk, span.cache) for chunk in span.chunks]
        their_ropes = [rotary.for_coder(np.arange(other.start, other.stop), other.array_dtype) for other in others]
        rope = rotary.for_coder(span.positions, span.cache.array_dtype)

        def reference_rows(index: int) -> Iterator[Array]:
            reader = self._readers[index]
            for other, its_rope in zip(others, their_ropes, strict=True):
                rows = other.rows(index, other.start, other.stop)
                yield derotated(reader, rows, units(other.attention[index], reader.model.channels), its_rope)

        def code(index: int, link: Link, delta: Array) -> None:
            mean = np.concatenate(list(reference_rows(index))) + delta
            delta += span.code(index, Expectation(link.coder, mean, link.spread, *rope))

        no_delta = np.zeros((len(span.tokens), len(self._deltas[0].spread)), FP32)
        yield from run_chain(self._deltas, no_delta, code)
