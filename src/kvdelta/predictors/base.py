"""What a predictor is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

from kvdelta.cache import KVCache
from kvdelta.frame import Prediction
from kvdelta.hf.model import Model
from kvdelta.identity import ModelInfo
from kvdelta.kernels.interface import Kernels
from kvdelta.profile import Profile
from kvdelta.spans import Span

SpanCoder = Callable[[Span], Iterator[None]]
ModelFinder = Callable[[ModelInfo], Model]  # Asked only when something derived from a checkpoint is not cached.


class Predictor(ABC):
    needs_tokens: ClassVar[bool] = False  # Whether a chunk depends on the tokens before it,
    needs_rows: ClassVar[bool] = False  # and on their rows too.
    bytes_between_layers = 0  # What a span holds for each token while it waits to code its next layer.

    @abstractmethod
    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        """A generator that calls `span.code` and yields, layer by layer. It is given the spans of `cache` in order.

        State that lasts from span to span belongs to it, so that threads can share a predictor.
        """


class FittedPredictor(Predictor):
    """One that reads a profile."""

    @abstractmethod
    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None: ...
