"""From what a frame names to the predictor that decodes it, and from a model to its profile."""

from pathlib import Path
from typing import NamedTuple

from kvdelta import files, frame, profile
from kvdelta.errors import ModelError, ProfileError, VersionError
from kvdelta.files import StrPath
from kvdelta.forking import Lock
from kvdelta.frame import Prediction
from kvdelta.hf.model import Model
from kvdelta.identity import ModelInfo
from kvdelta.kernels.interface import Kernels
from kvdelta.lossy.span import Quantiser
from kvdelta.lossy.transform import Transform
from kvdelta.lossy.turboquant import TurboQuant
from kvdelta.predictors import FITTED
from kvdelta.predictors.base import Predictor
from kvdelta.predictors.static import Static
from kvdelta.profile import Profile, ProfileInfo
from kvdelta.replay import TokenCoder
from kvdelta.rung import PREDICTORS, QUANTISERS, fit_for


class Loaded(NamedTuple):
    predictor: Predictor
    info: ProfileInfo | None = None
    quantiser: Quantiser | None = None
    token_coder: TokenCoder | None = None


class Loader:
    """Keeps what it has loaded. Threads may share one."""

    def __init__(self, *models: Model | None) -> None:
        self._models = [model for model in models if model]
        self._loaded: dict[tuple[Kernels, str], Loaded] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[type["Loader"], tuple[Model, ...]]:
        """What it has loaded is native, and is loaded again where it is next needed."""
        return Loader, tuple(self._models)

    def load(self, kernels: Kernels, prediction: Prediction) -> Loaded:
        for name, known in ((prediction.predictor, PREDICTORS), (prediction.quantiser, (None, *QUANTISERS))):
            if name not in known:
                raise VersionError(f"The frame needs {name!r}, which is unknown here. Upgrade kvdelta.")
        fit, loaded = fit_for(prediction.predictor, prediction.quantiser), Loaded(Static(kernels))
        if fit and prediction.replays == prediction.codes_tokens:
            key = kernels, prediction.profile or ""
            with self._lock:
                if key not in self._loaded:
                    self._loaded[key] = self._read(kernels, profile.by_digest(key[1]))
                loaded = self._loaded[key]
            if not loaded.info or loaded.info.predictor != fit:
                raise frame.damaged("its profile is for another predictor")
        if prediction.quantiser in QUANTISERS[1:]:
            return loaded._replace(quantiser=TurboQuant(prediction.quantiser == "turboquant-prod"))
        return loaded

    def find_model(self, info: ModelInfo) -> Model:
        return self.model_named(info.name, info.checkpoint)

    def model_named(self, name: str, checkpoint: str | None) -> Model:
        """The first that has these weights, in any dtype, among its own models and the one of that name.

        Failing that, the named one as it is. It may still have what is needed, such as an adapted model's embedding.
        """
        named = Model(name)
        if checkpoint is None:
            return named
        own = sorted(self._models, key=lambda model: model.info.checkpoint != checkpoint)  # Spares a search.
        return next(filter(None, (model.with_checkpoint(checkpoint) for model in (*own, named))), named)

    def _read(self, kernels: Kernels, found: Profile) -> Loaded:
        fit = found.info.predictor
        if fit == "replay":
            loaded = Loaded(Static(kernels), found.info, token_coder=TokenCoder(kernels, found, self.find_model))
        elif fit in FITTED:
            quantiser = Transform(kernels, found) if fit == "lossy" else None
            loaded = Loaded(FITTED[fit](kernels, found, self.find_model), found.info, quantiser)
        else:
            raise VersionError(f"The profile is for {fit!r}, which is unknown here. Upgrade kvdelta.")
        for model in self._models:
            model.release()
        return loaded


def _named_in_another_dtype(name: str, predictor: str, model: Model, helper: Model | None) -> Profile | None:
    """The newest such profile that was fitted on the model and its helper as loaded in any dtype."""
    kind = name, predictor, model.info.architecture, model.info.vocabulary
    for found in profile.installed():
        info = found.info
        if (
            (info.name, info.predictor, info.model.architecture, info.model.vocabulary) == kind
            and model.with_identity(info.model.identity)
            and (not helper or (info.network and helper.with_checkpoint(info.network.model.checkpoint)))
        ):
            return found
    return None


def choose_profile(
    model: Model, predictor: str, wanted: StrPath | None, helper: Model | None, progress: bool
) -> Profile:
    name = profile.DEFAULT_NAME if wanted is None else str(wanted)
    found = profile.named(name, predictor, model.info.identity, helper.info.checkpoint if helper else None)
    if found := found or _named_in_another_dtype(name, predictor, model, helper):
        return found
    if name == profile.DEFAULT_NAME:
        from kvdelta.calibration import fit_profile

        return fit_profile(model, predictor, helper=helper, progress=progress)
    if files.is_file(name):
        found = profile.install(Path(name))
    elif profile.is_digest(name):
        found = profile.by_digest(name)
    else:
        raise ProfileError(
            f"{model.name} has no {predictor} profile named {name!r}. "
            "See `kvdelta profile list`, or run `kvdelta calibrate`."
        )
    if found.info.predictor != predictor:
        raise ProfileError(f"That profile is for {found.info.predictor}, not {predictor}. Ask for that predictor.")
    if not model.with_checkpoint(found.info.model.checkpoint):
        raise ModelError(
            f"Wrong model: that profile is for {found.info.model.name!r}, not {model.name!r}. Use that checkpoint."
        )
    return found
