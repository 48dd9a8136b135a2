"""What a predictor's fit is given, and what it returns."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.models.model import Model
from kvdelta.profiles.calibration.sample import Sample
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

    def sample(self, windows: list[Tensor] | None = None, *, with_hidden: bool = False) -> Sample:
        """Run the model on the text, or on other windows."""
        folder = Path(tempfile.mkdtemp(dir=self.folder)) if windows else self.folder
        return Sample(self.model.loaded, windows or self.windows, folder, self.track, with_hidden=with_hidden)
