"""How each predictor's profile is fitted."""

import importlib
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from kvdelta.fitting.job import CacheCalibration, CacheFit, Fit

if TYPE_CHECKING:
    from kvdelta.fitting.model_job import Calibration

WINDOW = 512


class FitModule(Protocol):
    """What a recipe's module defines. It needs `fit_on_caches` only if its predictor has `fits_on_caches`."""

    def fit_on_model(self, job: "Calibration") -> Fit: ...

    def fit_on_caches(self, job: CacheCalibration) -> CacheFit: ...


class Recipe(NamedTuple):
    module: str  # Within `kvdelta.fitting`. It is imported only when it is used.
    tokens: int = 16384  # How many tokens the model is run on, by default.
    window: int = WINDOW  # The most tokens that the model is run on at once.
    cache_tokens: int | None = None  # How many tokens a fit on caches reads, by default. None reads them all.
    takes_memory: bool = False  # Whether the option `memory` applies.
    runs_llama: bool = False  # Whether the integer pass must be able to run the model, or its helper if it has one.

    def load(self) -> FitModule:
        return cast(FitModule, importlib.import_module(f"kvdelta.fitting.{self.module}"))


# By the predictor's name.
RECIPES = {
    "layerwise": Recipe("layerwise"),
    "linear": Recipe("linear", tokens=28672, cache_tokens=28672, takes_memory=True),
    "sequential": Recipe("sequential", window=2048, cache_tokens=28672),
    "draft": Recipe("draft", runs_llama=True),
    "small-model": Recipe("research.small_model", tokens=28672, takes_memory=True, runs_llama=True),
    "next-token": Recipe("research.next_token", runs_llama=True),
    "sibling": Recipe("research.sibling"),
    "replay": Recipe("research.replay", tokens=4096, runs_llama=True),
}
