"""`small-model`: `linear`, helped by the hidden states of a smaller model with the same tokenizer."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.frame import Prediction
from kvdelta.kernels import tables
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.base import ModelFinder, SpanCoder
from kvdelta.predictors.linear import Linear
from kvdelta.predictors.llama import Context, IntegerLlama, split_heads
from kvdelta.profile import Profile, malformed
from kvdelta.spans import Span

_CATCH_UP_TOKENS = 1024


def helper_depths(helper_layers: int, layers: int) -> list[int]:
    """For each of the target's layers but the first, the small model's layer at the same relative depth."""
    return [-(-layer * (helper_layers - 1) // (layers - 1)) for layer in range(1, layers)]


class Helper:
    """The small model's run over one sequence. It keeps its own keys and values."""

    def __init__(self, kernels: Kernels, llama: IntegerLlama, layers: int) -> None:
        self._kernels, self._llama, self.position = kernels, llama, 0
        self._contexts: dict[int, Context] = {}
        self._depths = helper_depths(len(llama.blocks), layers)

    def run(self, tokens: Tensor) -> Iterator[Tensor]:
        """Normalised hidden states for the next tokens. They must all be taken before the next call."""
        network, positions = self._llama.network, torch.arange(self.position, self.position + len(tokens))
        self.position += len(tokens)
        cos, sin = tables.cos_sin(positions, self._llama.frequencies, torch.float32)
        hidden, reached = self._llama.embed(tokens, positions), 0
        for depth in self._depths:
            for index, block in enumerate(self._llama.blocks[reached:depth], reached):
                keys, values = split_heads(network, block.keys_values(hidden), cos, sin)
                if earlier := self._contexts.get(index):
                    keys, values = torch.cat([earlier[0], keys], 1), torch.cat([earlier[1], values], 1)
                self._contexts[index] = keys, values
                block.advance(hidden, cos, sin, (keys, values), 0, block.window)
            reached = depth
            yield hidden / self._kernels.rms(hidden, network.epsilon)[:, None]


class SmallModel(Linear):
    needs_context = True

    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None:
        network = profile.info.network
        if not network or network.model.vocabulary < profile.info.model.vocabulary:
            raise malformed("it has no small model for its vocabulary")
        super().__init__(kernels, profile, find_model)
        self._llama = IntegerLlama(
            kernels, network, self._tensors.under("network"), lambda: find_model(network.model).loaded
        )

    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        helper = Helper(self._kernels, self._llama, len(self._layers))

        def hints(span: Span) -> Iterator[Tensor]:
            while helper.position < span.start:
                for _ in helper.run(
                    cache.tokens[helper.position : min(helper.position + _CATCH_UP_TOKENS, span.start)]
                ):
                    pass
            return helper.run(span.tokens)

        return functools.partial(self._code, self._rotary.stretched(prediction.stretch), hints)
