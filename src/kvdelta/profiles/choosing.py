"""Finding the installed profile that a user means by a name, a digest or a file."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from kvdelta.errors import ModelError, ProfileError
from kvdelta.io import files, names
from kvdelta.io.files import StrPath
from kvdelta.profiles import profile
from kvdelta.profiles.profile import Profile

if TYPE_CHECKING:
    from kvdelta.models.model import Model


class NoRows(ModelError):
    """The model has only recurrent state, so it can have no profile."""


def choose_profile(model: Model, fit: str, wanted: StrPath | None, helper: Model | None) -> Profile | None:
    """Return the model's profile of the kind `fit`, or None if its default is wanted and has yet to be calibrated."""
    name = profile.DEFAULT_NAME if wanted is None else str(wanted)
    found = profile.named(name, fit, model.info.identity, helper.info.checkpoint if helper else None)
    found = found or _named_in_another_dtype(name, fit, model, helper)
    if found or name == profile.DEFAULT_NAME:
        return found
    found = learned_profile(name, [fit], model.info.identity) or _by_file_or_digest(name)
    if not found:
        raise ProfileError(
            f"{model.name} has no {fit} profile named {name!r}. See `kvdelta profile list`, or run `kvdelta calibrate`."
        )
    if found.info.predictor != fit:
        raise ProfileError(f"That profile is for {found.info.predictor}, not {fit}. Ask for that predictor.")
    if not found.info.from_caches and not model.with_weights(found.info.model.checkpoint):
        raise ModelError(
            f"Wrong model: that profile is for {found.info.model.name!r}, not {model.name!r}. Use that model."
        )
    return found


def learned_profile(wanted: str, fits: Collection[str], identity: str) -> Profile | None:
    """Return the profile with this name, file or digest, if it was fitted on caches.

    A name stands for the newest profile among these `fits` that may be for the producer `identity`.
    """
    for found in profile.installed():
        info = found.info
        same_producer = not identity or info.model.identity in ("", identity)
        if names.normal(info.name) == names.normal(wanted) and info.predictor in fits and same_producer:
            return found if info.from_caches else None
    given = _by_file_or_digest(wanted)
    return given if given and given.info.from_caches else None


def _named_in_another_dtype(name: str, fit: str, model: Model, helper: Model | None) -> Profile | None:
    """Return the newest profile of this name and kind that was fitted on the model and its helper in any dtype."""
    wanted = name, fit, model.info.architecture, model.info.vocabulary
    for found in profile.installed():
        info = found.info
        if (
            (info.name, info.predictor, info.model.architecture, info.model.vocabulary) == wanted
            and model.with_identity(info.model.identity)
            and (not helper or (info.network and helper.with_weights(info.network.model.checkpoint)))
        ):
            return found
    return None


def _by_file_or_digest(wanted: str) -> Profile | None:
    if files.is_file(wanted):
        return profile.install(Path(wanted))
    return profile.by_digest(wanted) if profile.is_digest(wanted) else None
