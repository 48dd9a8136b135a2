"""What a fit on a model is given. Whatever runs the model is reached through it, so the fits import no torch."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache
from kvdelta.errors import ModelError
from kvdelta.fitting import fisher, lossy, rope_probe
from kvdelta.fitting.excerpts import Excerpt, finite_rows
from kvdelta.fitting.lossy import Weighting
from kvdelta.fitting.rotary import Order
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import Kernels
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.models.transformers_config import frequency_sets
from kvdelta.profiles.choosing import NoRows
from kvdelta.profiles.parts import Rotary
from kvdelta.profiles.profile import Profile


@dataclass(frozen=True)
class Calibration:
    """A model, the text to run it on, and the options of the fit."""

    kernels: Kernels
    model: Model
    windows: list[Array]  # The text, as runs of tokens that each start at position 0.
    folder: Path  # A scratch folder, for what does not fit in memory.
    track: Progress
    # Returns the model's profile of another kind and the same name, which is made if need be.
    other_fit: Callable[[str], Profile]
    helper: Model | None = None
    memory: int | None = None
    lossy: bool = False
    weighting: str | None = None  # For a lossy fit: how it weighs errors.

    def sample(self, windows: list[Array] | None = None, *, with_hidden: bool = False) -> Sample:
        """Run the model on the calibration text, or on other `windows`, and return its rows."""
        folder = Path(tempfile.mkdtemp(dir=self.folder)) if windows else self.folder
        tracked = self.track(windows or self.windows, "Calibrating: running the model")
        return Sample(_run_model(self.model.loaded, tracked, with_hidden), folder)

    def frequency_sets(self) -> list[Array]:
        """Return the model's distinct sets of RoPE frequencies."""
        return frequency_sets(self.model.loaded, self.model.loaded.config)

    def probe_rope(self, sample: Sample) -> tuple[Rotary, list[Order]]:
        """Return the model's RoPE and each layer's coding order, as found by running one of the sample's tokens."""
        return rope_probe.detect(self.model.loaded, sample.tokens[1:2], sample.shapes)

    def weigh(self, fitter: SpreadFitter) -> Weighting:
        """Measure this fit's weighting on the fitter's sample."""
        if lossy.choose_weighting(self.weighting, has_model=True) == "fisher":
            return fisher.weigh(self.model.loaded, fitter, self.track)
        return lossy.weigh_by_variance(fitter)


def _run_model(model: Any, windows: Iterable[Array], with_hidden: bool) -> Iterator[Excerpt]:
    """Prefill each window of tokens, and yield its rows."""
    for ids in windows:
        cache = prefill.new_cache(model, whole=True)
        with prefill.quick_products(model):
            output = prefill.run(model, as_tensor(ids), cache, output_hidden_states=with_hidden)
        pairs = (rows.pair for rows in KVCache.from_transformers(cache, ids).attention)
        layers = [(arrays.to_host(keys), arrays.to_host(values)) for keys, values in pairs]
        if not layers:
            raise NoRows("This model has only recurrent state, which no predictor models. It needs no profile.")
        for layer, pair in enumerate(layers):
            if not finite_rows(*pair).all():
                raise ModelError(f"The model's cache overflows in layer {layer}. Load it in bf16 or fp32 to calibrate.")
        hidden = [arrays.of(states[0].cpu()) for states in output.hidden_states[: len(layers)]] if with_hidden else []
        yield Excerpt(ids, np.arange(len(ids)), layers, np.ones((len(layers), len(ids)), bool), hidden=hidden)
