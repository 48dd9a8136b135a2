"""The `small-model` predictor: `linear`, with the hidden states of a smaller model as extra inputs.

The smaller model must have the same tokenizer, and is run by the integer forward pass.
"""

import functools
import math
from collections.abc import Iterator

from kvdelta.arrays import Array
from kvdelta.cache import KVCache
from kvdelta.format.frame import Prediction
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.base import ModelFinder, SpanCoder
from kvdelta.predictors.integer_llama import IntegerLlama
from kvdelta.predictors.linear import Linear
from kvdelta.predictors.research.forward_pass import ForwardPass
from kvdelta.predictors.span import Span
from kvdelta.profiles.profile import Network, Profile


def hints_from(kernels: Kernels, network: Network, states: Iterator[Array], layers: int) -> Iterator[Array]:
    """Yield, for each of the target's `layers` but the first, the small model's state at the same relative depth."""
    depths = [math.ceil(layer * (len(network.windows) - 1) / (layers - 1)) for layer in range(1, layers)]
    for depth, hidden in enumerate(states):
        for _ in range(depths.count(depth)):
            yield hidden / kernels.rms(hidden, network.epsilon)[:, None]


class SmallModel(Linear):
    name = "small-model"
    needs_tokens = takes_helper = True
    on_gpu = fits_on_caches = False
    quantisers = ()
    lossy_fit = None

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        self._llama = IntegerLlama(kernels, profile, find_model, with_head=False)
        super().__init__(kernels, profile, find_model)

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        helper = ForwardPass(self._llama)

        def hints(span: Span) -> Iterator[Array]:
            helper.catch_up(cache.ids[: span.start])
            yield from hints_from(self._kernels, self._llama.network, helper.states(span.tokens), len(self._links))

        return functools.partial(self._code, self._rotary.scaled(prediction.stretch), hints)
