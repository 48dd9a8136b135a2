"""What a quantiser is: the part of a lossy rung that turns a residual into bytes and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from kvdelta.cache import Shape
from kvdelta.kernels.interface import Intact, Kernels
from kvdelta.kernels.tasks import Task
from kvdelta.profiles.profile import Profile


@dataclass(frozen=True)
class Target:
    """One layer over a run of chunks. A quantiser adds the residual that it restores to `mean`."""

    layer: int
    shape: Shape
    channels: Tensor
    mean: Tensor
    bounds: Sequence[int]
    qp: int
    surprisal: Tensor | None


class Quantiser(ABC):
    """Each chunk has a quantisation parameter, `qp`, which is a step or a number of bits. 0 is an exact chunk."""

    name: ClassVar[str]
    fitted: ClassVar[bool] = False  # Whether it reads the profile. Then it reaches any rate; otherwise whole bits.
    fixed_rate: ClassVar[bool] = False  # Whether a qp's rate is the same for any rows, so that none is measured.
    on_gpu: ClassVar[bool] = False
    may_need_tokens: ClassVar[bool] = False  # Whether some predictor that takes it has `needs_tokens`.
    replaced_by: ClassVar[str | None] = None  # If set, users cannot ask for it, and are pointed to this quantiser.

    @abstractmethod
    def __init__(self, kernels: Kernels, profile: Profile | None) -> None: ...

    @classmethod
    def for_profile(cls, profile: Profile) -> type["Quantiser"]:
        """Itself, or an earlier form of itself if the profile was fitted for that one."""
        return cls

    @abstractmethod
    def qp_for(self, bits: float) -> int:
        """Its first guess at the parameter that gives this many bits per value."""

    def correct(self, qp: int, reached: float, wanted: float) -> int:
        """A better guess, given the rate that one reached."""
        return qp

    @abstractmethod
    def encode(self, target: Target, residual: Tensor) -> Task[list[bytes]]:
        """One stream per chunk."""

    @abstractmethod
    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]: ...
