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
    sample: Sample
    tensors: dict[str, Tensor]
    tail: int
    embedding: Embedding | None = None
    network: Network | None = None


@dataclass(frozen=True)
class Calibration:
    kernels: Kernels
    model: Model
    windows: list[Tensor]  # The text, as runs of tokens that each start at position 0.
    folder: Path  # For what does not fit in memory.
    track: Progress
    other_fit: Callable[[str], Profile]  # The model's profile of another kind under the same name, made if need be.
    helper: Model | None = None
    memory: int | None = None
    lossy: bool = False
    weighting: str | None = None  # For a lossy fit: how it weighs errors.

    def sample(self, windows: list[Tensor] | None = None, *, with_hidden: bool = False) -> Sample:
        """Run the model on the text, or on other windows."""
        folder = Path(tempfile.mkdtemp(dir=self.folder)) if windows else self.folder
        tracked = self.track(windows or self.windows, "Calibrating: running the model")
        return Sample(run_model(self.model.loaded, tracked, with_hidden), folder)


class CacheFit(NamedTuple):
    tensors: dict[str, Tensor]
    tail: int


@dataclass(frozen=True)
class CacheCalibration:
    """A fit that has an engine's caches, and no model."""

    kernels: Kernels
    excerpts: Iterable[Excerpt]  # They can be read once.
    config: ModelConfig
    folder: Path
    track: Progress
    memory: int | None
    lossy: bool
    weighting: str | None
    keep_tokens: bool  # Whether the profile may hold token ids.
