"""From a model and what a user asked for to a profile."""

from pathlib import Path

from kvdelta.errors import ModelError, ProfileError
from kvdelta.io import files
from kvdelta.io.files import StrPath
from kvdelta.models.model import Model
from kvdelta.predictors.calibration import fit_profile
from kvdelta.profiles import profile
from kvdelta.profiles.profile import Profile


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
    if not found.info.from_caches and not model.with_checkpoint(found.info.model.checkpoint):
        raise ModelError(
            f"Wrong model: that profile is for {found.info.model.name!r}, not {model.name!r}. Use that checkpoint."
        )
    return found
