"""`sibling`: a run of tokens that another cache also holds, as an exact delta against that cache's rows.

The reference's keys are rotated back from its positions, and a chain of maps like `linear`'s predicts each layer's
difference from the differences before it. A chunk with no reference is coded by `linear`.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.frame import Chunk, Prediction, damaged
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.base import ModelFinder, SpanCoder
from kvdelta.predictors.linear import Linear, Link, follow, read_chain
from kvdelta.predictors.parts import Rotary, independent_model, unturned
from kvdelta.profile import Profile
from kvdelta.spans import Expectation, Span, units


def _aligned(chunk: Chunk, cache: KVCache) -> KVCache:
    other, start = chunk.reference, chunk.setting - 1
    stop = start + chunk.stop - chunk.start
    if (
        not other
        or other.shapes != cache.shapes
        or stop > other.stop
        or max(map(other.first, range(len(other.keys)))) > start
    ):
        raise damaged(f"tokens {chunk.start} to {chunk.stop} lie outside their reference")
    return other.slice(start, stop)


class Sibling(Linear):
    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        super().__init__(kernels, profile, find_model)
        self._deltas = read_chain(kernels, self._tensors.under("delta"), profile.info, len(self._rotary.columns), 0, 0)
        models = [link.coder.model for link in self._deltas]
        self._readers = [kernels.coder(independent_model(m.channels, m.rotation, m.tail)) for m in models]

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        return functools.partial(self._choose, self._rotary.stretched(prediction.stretch))

    def _choose(self, rotary: Rotary, span: Span) -> Iterator[None]:
        return self._code_delta(rotary, span) if span.chunks[0].setting else self._code(rotary, None, span)

    def _code_delta(self, rotary: Rotary, span: Span) -> Iterator[None]:
        others = [_aligned(chunk, span.cache) for chunk in span.chunks]
        their_turns = [rotary.for_coder(torch.arange(other.start, other.stop), other.dtype) for other in others]
        turn = rotary.for_coder(span.positions, span.cache.dtype)

        def code(index: int, link: Link, delta: Tensor) -> None:
            reader = self._readers[index]
            base = [
                unturned(
                    reader, (other.keys[index], other.values[index]), units(other, index, reader.model.channels), theirs
                )
                for other, theirs in zip(others, their_turns, strict=True)
            ]
            delta += span.code(index, Expectation(link.coder, torch.cat(base).add_(delta), link.spread, *turn))

        yield from follow(
            self._deltas, torch.zeros(len(span.tokens), len(self._deltas[0].spread), dtype=torch.float32), code
        )
