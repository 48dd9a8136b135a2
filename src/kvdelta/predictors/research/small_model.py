"""The `small-model` predictor: `linear`, with the hidden states of a smaller model as extra inputs.

The smaller model must have the same tokenizer, and is run by the integer forward pass.
"""

import functools
from collections.abc import Iterator

from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.fitting.job import Calibration, Fit
from kvdelta.fitting.network import NetworkBuilder
from kvdelta.format.frame import Prediction
from kvdelta.kernels.interface import Kernels
from kvdelta.models.model import ModelFinder
from kvdelta.predictors.base import SpanCoder
from kvdelta.predictors.linear import Linear, fit_chain
from kvdelta.predictors.span import Span
from kvdelta.profiles.language import ForwardPass, read_llama
from kvdelta.profiles.profile import Network, Profile


def _hints(kernels: Kernels, network: Network, states: Iterator[Tensor], layers: int) -> Iterator[Tensor]:
    """For each of the target's layers but the first, the small model's state at the same relative depth."""
    depths = [-(-layer * (len(network.windows) - 1) // (layers - 1)) for layer in range(1, layers)]
    for depth, hidden in enumerate(states):
        for _ in range(depths.count(depth)):
            yield hidden / kernels.rms(hidden, network.epsilon)[:, None]


class SmallModel(Linear):
    name, on_gpu, quantisers, lossy_fit = "small-model", False, (), None
    needs_tokens = takes_helper = runs_llama = True
    fits_on_caches = False

    @classmethod
    def fit(cls, job: Calibration) -> Fit:
        sample = job.sample()
        builder = NetworkBuilder(job.kernels, job.helper or job.model, sample)
        states = builder.open_loop()
        fit = fit_chain(job, sample, _hints(job.kernels, builder.network, states, len(sample.shapes)))
        network, floats = builder.finish()
        return fit._replace(tensors=fit.tensors | floats, network=network)

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        self._llama = read_llama(kernels, profile, find_model, with_head=False)
        super().__init__(kernels, profile, find_model)

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        helper = ForwardPass(self._llama)

        def hints(span: Span) -> Iterator[Tensor]:
            helper.catch_up(cache.tokens[: span.start])
            yield from _hints(self._kernels, self._llama.network, helper.states(span.tokens), len(self._links))

        return functools.partial(self._code, self._rotary.scaled(prediction.stretch), hints)
