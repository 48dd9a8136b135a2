"""What fits return, and what a fit on caches is given. `model_job` has what a fit on a model is given."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvdelta.arrays import Array
from kvdelta.fitting.excerpts import Excerpt
from kvdelta.fitting.sample import Sample
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.models.configs import ModelConfig
from kvdelta.profiles.profile import Embedding, Network


class Fit(NamedTuple):
    """The result of a fit on a model, which becomes a profile."""

    sample: Sample  # The rows that it was fitted on.
    tensors: dict[str, Array]
    tail: int  # Residuals follow Student's t with 2 * tail - 1 degrees of freedom.
    embedding: Embedding | None = None
    network: Network | None = None


class CacheFit(NamedTuple):
    """The result of a fit on caches."""

    tensors: dict[str, Array]
    tail: int


@dataclass(frozen=True)
class CacheCalibration:
    """What a fit on an engine's caches is given. It has no model."""

    kernels: Kernels
    excerpts: Iterable[Excerpt]  # They can be read only once.
    config: ModelConfig
    folder: Path
    track: Progress
    memory: int | None
    lossy: bool
    weighting: str | None
    keep_tokens: bool  # Whether the profile may hold token ids.
