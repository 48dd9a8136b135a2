"""The base classes of predictors, and the traits by which the rest of kvdelta tells them apart."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar, Literal

from kvdelta.arrays import Array
from kvdelta.cache import KVCache, Shape
from kvdelta.cache.identity import ModelInfo
from kvdelta.format.frame import Chunk, Prediction
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.lossy.base import Quantiser
from kvdelta.predictors.span import Span
from kvdelta.profiles.profile import Profile

if TYPE_CHECKING:
    from kvdelta.models.model import Model

ModelFinder = Callable[[ModelInfo], "Model"]  # It is called only when some derived weights are not cached.
SpanCoder = Callable[[Span], Iterator[None]]  # A generator that codes a span, and yields after each layer.


class Method:
    """A way to store a cache, described by its traits. Other code reads these traits, and never compares names."""

    name: ClassVar[str]
    needs_tokens: ClassVar[bool] = False  # Whether decoding a chunk needs the tokens before it.
    needs_rows: ClassVar[bool] = False  # Whether decoding a chunk needs the rows before it too.
    in_segments: ClassVar[bool] = False  # Whether a chunk may continue the chunks before it. Such a method is lossy.
    takes_reference: ClassVar[bool] = False  # Whether a chunk may be a delta against another cache's rows.
    takes_helper: ClassVar[bool] = False  # Whether it runs a second, smaller model.
    recomputes: ClassVar[bool] = False  # Whether it keeps no rows, and has the model compute them again.
    on_gpu: ClassVar[bool] = False  # Whether it can code a cache on a GPU.
    quantisers: ClassVar[tuple[type[Quantiser], ...]] = ()  # Its lossy forms. The first is the default.
    # If set, its first quantiser serves a compressed cache, its others only decode, and this rung stores caches better.
    lossy_successor: ClassVar[str | None] = None
    learns: ClassVar[tuple[type["Fitted"], ...]] = ()  # What a store may fit on its own chunks, the quickest first.
    written_as: ClassVar[str | None] = None  # The predictor that its frames name, if that is not itself.
    suffix_means: ClassVar[Literal["window", "top_k"] | None] = None  # What N means in the rung NAME:N.

    @classmethod
    def fit_name(cls, quantiser: type[Quantiser] | None) -> str | None:
        """Return the kind of profile that the method needs with this quantiser, or None if it needs no profile."""
        return None


class Fitted(Method, ABC):
    """A method that reads a profile. `kvdelta.fitting.recipes` says how that profile is made."""

    lossy_fit: ClassVar[str | None] = None  # The kind of profile for a fitted quantiser. The usual kind is `name`.
    fits_on_caches: ClassVar[bool] = False  # Whether its profile can be fitted on caches alone, with no model.

    @abstractmethod
    def __init__(self, kernels: Kernels, profile: Profile, find_model: ModelFinder) -> None: ...

    @classmethod
    def coded_shapes(cls, shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
        """Return the shapes of the units in which it codes these layers. Its profile has tensors for each unit."""
        return shapes

    @classmethod
    def fit_name(cls, quantiser: type[Quantiser] | None) -> str | None:
        return cls.lossy_fit if quantiser and quantiser.fitted else cls.name


class Predictor(Method, ABC):
    """A method that codes a cache's rows."""

    needs_earlier_layers: ClassVar[bool] = True  # If not, a GPU codes all layers at once.
    bytes_between_layers = 0  # The memory that a span holds for each token while it waits to code its next layer.

    @abstractmethod
    def begin(self, cache: KVCache, prediction: Prediction) -> SpanCoder:
        """Return the function that codes the spans of `cache`, which are given to it in order.

        For each layer, that function passes an `Expectation` to `span.code`, and then yields. Keep any state that lasts
        from span to span in the function and not in the predictor, so that threads can share the predictor.
        """


class Unfitted(Predictor):
    """A predictor that needs no model and no profile."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels


class TokenCoder(Fitted):
    """A method that codes only the tokens, and leaves the rows for the model to compute again."""

    needs_tokens = recomputes = True

    @abstractmethod
    def encode(self, tokens: Array, start: int) -> bytes:
        """Return the stream for `tokens[start:]`, coded given the tokens before `start`."""

    @abstractmethod
    def decode(self, chunk: Chunk, earlier: Array) -> Array:
        """Return a chunk's tokens, given the `earlier` tokens."""
