"""From a model and what a user asked for to a profile."""

from collections.abc import Collection
from pathlib import Path

from kvdelta.errors import ModelError, ProfileError
from kvdelta.fitting.calibration import fit_profile
from kvdelta.io import files, names
from kvdelta.io.files import StrPath
from kvdelta.models.model import Model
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


def _given(wanted: str) -> Profile | None:
    """By its file or its digest."""
    if files.is_file(wanted):
        return profile.install(Path(wanted))
    return profile.by_digest(wanted) if profile.is_digest(wanted) else None


def learned_profile(wanted: str, fits: Collection[str], identity: str) -> Profile | None:
    """One that was fitted on caches, by its name, file or digest.

    A name stands for the newest of these `fits` that is not known to be for another producer than `identity`.
    """
    for found in profile.installed():
        info = found.info
        ours = not identity or info.model.identity in ("", identity)
        if names.normal(info.name) == names.normal(wanted) and info.predictor in fits and ours:
            return found if info.from_caches else None
    given = _given(wanted)
    return given if given and given.info.from_caches else None


def choose_profile(
    model: Model, predictor: str, wanted: StrPath | None, helper: Model | None, progress: bool
) -> Profile:
    name = profile.DEFAULT_NAME if wanted is None else str(wanted)
    found = profile.named(name, predictor, model.info.identity, helper.info.checkpoint if helper else None)
    if found := found or _named_in_another_dtype(name, predictor, model, helper):
        return found
    if name == profile.DEFAULT_NAME:
        return fit_profile(model, predictor, helper=helper, progress=progress)
    if not (found := learned_profile(name, [predictor], model.info.identity) or _given(name)):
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
