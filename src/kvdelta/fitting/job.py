"""What a predictor's fit is given, and what it returns."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from kvdelta.fitting.excerpts import Excerpt
from kvdelta.fitting.sample import Sample, run_model
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.models.configs import ModelConfig
from kvdelta.models.model import Model
from kvdelta.profiles.profile import Embedding, Network, Profile


class Fit(NamedTuple):
    """The result of a fit on a model, which becomes a profile."""

    sample: Sample  # The rows that it was fitted on.
    tensors: dict[str, Tensor]
    tail: int  # Residuals follow Student's t with 2 * tail - 1 degrees of freedom.
    embedding: Embedding | None = None
    network: Network | None = None


@dataclass(frozen=True)
class Calibration:
    """What a fit on a model is given."""

    kernels: Kernels
    model: Model
    windows: list[Tensor]  # The text, as runs of tokens that each start at position 0.
    folder: Path  # A scratch folder, for what does not fit in memory.
    track: Progress
    other_fit: Callable[
        [str], Profile
    ]  # Returns the model's profile of another kind and the same name, made if need be.
    helper: Model | None = None
    memory: int | None = None
    lossy: bool = False
    weighting: str | None = None  # For a lossy fit: how it weighs errors.

    def sample(self, windows: list[Tensor] | None = None, *, with_hidden: bool = False) -> Sample:
        """Run the model on the calibration text, or on other `windows`, and return its rows."""
        folder = Path(tempfile.mkdtemp(dir=self.folder)) if windows else self.folder
        tracked = self.track(windows or self.windows, "Calibrating: running the model")
        return Sample(run_model(self.model.loaded, tracked, with_hidden), folder)


class CacheFit(NamedTuple):
    """The result of a fit on caches."""

    tensors: dict[str, Tensor]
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
