"""`small-model`: `linear`, helped by the hidden states of a smaller model with the same tokenizer."""

import functools
from collections.abc import Iterator

from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.frame import Prediction
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.base import ModelFinder, SpanCoder
from kvdelta.predictors.language import Reading, read_llama
from kvdelta.predictors.linear import Linear
from kvdelta.profile import Profile
from kvdelta.spans import Span


def helper_depths(helper_layers: int, layers: int) -> list[int]:
    """For each of the target's layers but the first, the small model's layer at the same relative depth."""
    return [-(-layer * (helper_layers - 1) // (layers - 1)) for layer in range(1, layers)]


class SmallModel(Linear):
    needs_tokens = True

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        self._llama = read_llama(kernels, profile, find_model, with_head=False)
        super().__init__(kernels, profile, find_model)

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        reading, depths = Reading(self._llama), helper_depths(len(self._llama.blocks), len(self._links))

        def hints(span: Span) -> Iterator[Tensor]:
            reading.catch_up(cache.tokens[: span.start])
            for depth, hidden in enumerate(reading.states(span.tokens)):
                for _ in range(depths.count(depth)):
                    yield hidden / self._kernels.rms(hidden, self._llama.network.epsilon)[:, None]

        return functools.partial(self._code, self._rotary.stretched(prediction.stretch), hints)
