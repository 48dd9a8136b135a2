"""What a predictor is, and what the rest of kvdelta may ask about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, Literal

from torch import Tensor

from kvdelta.cache import KVCache, Shape
from kvdelta.fitting.job import CacheCalibration, CacheFit, Calibration, Fit
from kvdelta.format.frame import Chunk, Prediction
from kvdelta.kernels.interface import Kernels
from kvdelta.models.model import ModelFinder
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.span import Span
from kvdelta.profiles.profile import Profile

SpanCoder = Callable[[Span], Iterator[None]]


class Method:
    """A way to keep a cache. Other code asks for these traits, and never compares names."""

    name: ClassVar[str]
    needs_tokens: ClassVar[bool] = False  # Whether a chunk depends on the tokens before it. If not, it stands alone.
    needs_rows: ClassVar[bool] = False  # Whether it depends on their rows too.
    takes_reference: ClassVar[bool] = False  # Whether a chunk may be a delta against another cache's rows.
    takes_helper: ClassVar[bool] = False  # Whether it runs a second, smaller model.
    recomputes: ClassVar[bool] = False  # Whether it keeps no rows, and has the model compute them again.
    on_gpu: ClassVar[bool] = False
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = ()  # For its lossy forms. The first is the default.
    learns: ClassVar[tuple[type["Fitted"], ...]] = ()  # What a store may fit on its own chunks, the quickest first.
    written_as: ClassVar[str | None] = None  # The predictor that its frames name, if that is another.
    count: ClassVar[Literal["window", "top_k"] | None] = None  # What N means in the rung NAME:N.

    @classmethod
    def fit_name(cls, quantiser: type[Quantiser] | None) -> str | None:
        """The kind of profile that it needs with this quantiser."""
        return None


class Fitted(Method, ABC):
    """A method that reads a profile."""

    lossy_fit: ClassVar[str | None] = None  # The kind of profile for a fitted quantiser. The usual kind is `name`.
    calibration_tokens: ClassVar[int] = 16384
    takes_memory: ClassVar[bool] = False
    fits_on_caches: ClassVar[bool] = False  # Whether it has `fit_caches`.
    cache_tokens: ClassVar[int | None] = None  # The most that `fit_caches` reads, unless it is told otherwise.
    runs_llama: ClassVar[bool] = False  # Whether it runs its model, or else its helper, by the integer forward pass.

    @abstractmethod
    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None: ...

    @classmethod
    @abstractmethod
    def fit(cls, job: Calibration) -> Fit: ...

    @classmethod
    def fit_caches(cls, job: CacheCalibration) -> CacheFit:
        raise NotImplementedError

    @classmethod
    def coded_shapes(cls, shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
        """What it codes as layers, which is how its profile's tensors are numbered."""
        return shapes

    @classmethod
    def fit_name(cls, quantiser: type[Quantiser] | None) -> str | None:
        return cls.lossy_fit if quantiser and quantiser.fitted else cls.name


class Predictor(Method, ABC):
    """A method that codes the rows."""

    in_turn: ClassVar[bool] = True  # Whether a layer needs those before it. If not, a GPU codes all at once.
    bytes_between_layers = 0  # What a span holds for each token while it waits to code its next layer.

    @abstractmethod
    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        """A generator that calls `span.code` and yields, layer by layer. It is given the spans of `cache` in order.

        State that lasts from span to span belongs to it, so that threads can share a predictor.
        """


class TokenCoder(Fitted):
    """A method that codes only the tokens, and leaves the rows for the model to compute again."""

    needs_tokens = recomputes = True

    @abstractmethod
    def encode(self, tokens: Tensor, start: int) -> bytes:
        """Return the stream for `tokens[start:]`, coded given the tokens before `start`."""

    @abstractmethod
    def decode(self, chunk: Chunk, earlier: Tensor) -> Tensor:
        """Return a chunk's tokens, given the `earlier` tokens."""


class Unfitted(Predictor):
    """A predictor that needs no model and no profile."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
