"""`Quantiser`: the part of a lossy rung that rounds a residual to bytes, and restores it from them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kvdelta.arrays import Array
from kvdelta.cache import Shape
from kvdelta.kernels.interface import Intact, Kernels
from kvdelta.kernels.tasks import Task
from kvdelta.profiles.profile import Profile


@dataclass(frozen=True)
class Target:
    """The layer of a span that is being quantised. A quantiser adds the restored residual to `mean`, in place."""

    layer: int
    shape: Shape
    channels: Array  # The coding order.
    mean: Array  # [tokens, width]
    bounds: Sequence[int]  # Where each chunk starts, and the last one ends.
    qp: int
    surprisal: Array | None  # [tokens], in bits, if the predictor knows it.


class Quantiser(ABC):
    """Each chunk has a quantisation parameter, `qp`, which is a step or a number of bits. 0 marks an exact chunk."""

    name: ClassVar[str]
    fitted: ClassVar[bool] = False  # Whether it reads the profile. If not, it takes only whole numbers of bits.
    fixed_rate: ClassVar[bool] = False  # Whether a qp gives any rows the same rate, so that none need be measured.
    on_gpu: ClassVar[bool] = False
    may_need_tokens: ClassVar[bool] = False  # Whether some predictor that takes it has `needs_tokens`.
    replaced_by: ClassVar[str | None] = None  # If set, users cannot ask for it, and are pointed to this quantiser.

    @abstractmethod
    def __init__(self, kernels: Kernels, profile: Profile | None) -> None: ...

    @classmethod
    def for_profile(cls, profile: Profile) -> type["Quantiser"]:
        """Return the quantiser that writes with this profile: this class, unless the profile is too old for it."""
        return cls

    @abstractmethod
    def qp_for(self, bits: float) -> int:
        """Return a first guess at the qp that gives this many bits per value."""


class ResidualQuantiser(Quantiser):
    """A quantiser for what a `Predictor` leaves of a layer. Its chunks need nothing of each other."""

    def correct(self, qp: int, reached: float, wanted: float) -> int:
        """Return a better qp for the `wanted` rate, given the rate that `qp` has `reached`."""
        return qp

    @abstractmethod
    def encode(self, target: Target, residual: Array) -> Task[list[bytes]]:
        """Return a stream for each chunk, and add the residual as it will be restored to `target.mean`."""

    @abstractmethod
    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]:
        """Add the residual in these streams to `target.mean`, and return whether they were intact."""
