"""Fitting a profile and saving it: by running a model on some text, or from caches that an engine has made."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from kvdelta import arrays, extras, kernels
from kvdelta.cache import KVCache
from kvdelta.errors import ModelError, UsageError
from kvdelta.fitting import linalg
from kvdelta.fitting.excerpts import CacheReader, check_token_count
from kvdelta.fitting.job import CacheCalibration
from kvdelta.fitting.lossy import choose_weighting
from kvdelta.fitting.recipes import RECIPES, Recipe
from kvdelta.io import files, names
from kvdelta.io.progress import Progress
from kvdelta.models.configs import ModelConfig
from kvdelta.models.gguf_config import from_gguf, is_gguf
from kvdelta.predictors.base import Fitted
from kvdelta.predictors.registry import CACHE_FITS, FITS
from kvdelta.profiles import profile
from kvdelta.profiles.architectures import check_architecture
from kvdelta.profiles.profile import Profile

if TYPE_CHECKING:
    from kvdelta.models.model import Model

_LARGE_MODEL = 1_000_000_000  # A model with more parameters is run on fewer tokens, since that takes most of the time.
_LARGE_MODEL_TOKENS = 16384


def calibrate(
    model: Any,
    predictor: str = "linear",
    *,
    texts: Sequence[str] | None = None,
    tokens: int | None = None,
    name: str = profile.DEFAULT_NAME,
    memory: int | None = None,
    tokenizer: Any = None,
    small_model: Any = None,
    weighting: str | None = None,
    progress: bool = True,
) -> str:
    """Fit and save a profile, and return its digest. Earlier profiles of that `name` stay, for their frames.

    Args:
        model: A hub id, a folder, or a loaded transformers model.
        predictor: A predictor's name, or "lossy" or "layerwise-lossy" for "linear" or "layerwise" with `bits`.
        texts: Text like that which will be cached, in place of the built-in mixture.
        tokens: How many tokens to fit on, at most.
        memory: For "linear": how many values a token carries from layer to layer. More is smaller and slower.
        weighting: For a lossy fit: how it weighs errors. The default, "fisher", takes the model's gradients.
    """
    with extras.needed("Calibrating on a model"):
        from kvdelta.fitting import corpus
        from kvdelta.fitting.model_job import Calibration
        from kvdelta.models.model import Model

    source, helper = Model.of(model, tokenizer), None if small_model is None else Model.of(small_model, tokenizer)
    method, recipe = _checked_fit(predictor, memory, weighting, has_model=True)
    if method.takes_helper != (helper is not None):
        raise UsageError(
            "The small-model predictor, and only that, needs a smaller model. See --small-model (small_model=)."
        )
    name = names.checked(name, "profile")
    source.check_whole()
    if recipe.runs_llama:
        check_architecture((helper or source).name, (helper or source).info.architecture, predictor)
    if helper and (
        helper.info.vocabulary < source.info.vocabulary or helper.tokenizer.get_vocab() != source.tokenizer.get_vocab()
    ):
        raise ModelError(
            f"{helper.name} does not have the tokenizer of {source.name}. Choose a smaller model of the same family."
        )

    def other_fit(fit: str) -> Profile:
        found = profile.named(name, fit, source.info.identity)
        if found and not found.info.from_caches:
            return found
        return profile.by_digest(calibrate(source, fit, texts=texts, tokens=tokens, name=name, progress=progress))

    count = recipe.tokens if tokens is None else tokens
    if tokens is None and source.loaded.num_parameters() > _LARGE_MODEL:
        count = min(count, _LARGE_MODEL_TOKENS)
    windows = [arrays.of(window) for window in corpus.windows(source, texts, count, recipe.window)]
    backend, lossy, track = kernels.host(kernels.select()), predictor == method.lossy_fit, Progress(progress)
    with linalg.fitting(), files.scratch_folder(files.cache_folder(), "calibration-") as folder:
        job = Calibration(backend, source, windows, folder, track, other_fit, helper, memory, lossy, weighting)
        fit = recipe.load().fit_on_model(job)
    shapes, count = fit.sample.shapes, len(fit.sample.tokens)
    info = profile.ProfileInfo(predictor, name, source.info, shapes, count, fit.tail, fit.embedding, fit.network)
    return profile.save(info, fit.tensors).digest


def fit_profile(model: "Model", predictor: str, *, helper: "Model | None", **options: Any) -> Profile:
    """Call `calibrate` with these options, and return the profile itself."""
    return profile.by_digest(calibrate(model, predictor, small_model=helper, **options))


def fit_from_caches(
    caches: Iterable[KVCache],
    config: Any,
    fit: str,
    *,
    name: str = profile.LEARNED_NAME,
    keep_tokens: bool = False,
    weighting: str | None = None,
    tokens: int | None = None,
    memory: int | None = None,
    progress: bool | Progress = False,
) -> Profile:
    """Fit and save a profile, which becomes no model's default. It may run in a background thread.

    Args:
        caches, config, name, keep_tokens, weighting: As for `Codec.from_caches`.
        fit: The kind of profile, as `Rung.fit` gives it.
        tokens: How many tokens to fit on, at most. No more caches are read after that.
    """
    if fit not in CACHE_FITS:
        raise UsageError(f"{fit!r} cannot be fitted on caches. Choose one of {', '.join(CACHE_FITS)}.")
    method, recipe = _checked_fit(fit, memory, weighting, has_model=False)
    if names.normal(name := names.checked(name, "profile")) == profile.DEFAULT_NAME:
        raise UsageError(f"The name {name!r} is for profiles that are fitted on a model. Choose another.")
    if tokens is not None:
        check_token_count(tokens)
    if isinstance(caches, str) or not isinstance(caches, Iterable):
        raise UsageError(f"The caches are a {type(caches).__name__}. Give a list or an iterator of KVCache.")
    settings, lossy = read_config(config), fit == method.lossy_fit
    reader = CacheReader(caches, settings, tokens or recipe.cache_tokens, lossy, with_repeats=method.in_segments)
    backend = kernels.host(kernels.select())
    track = progress if isinstance(progress, Progress) else Progress(progress)
    with linalg.fitting(), files.scratch_folder(files.cache_folder(), "calibration-") as folder:
        job = CacheCalibration(backend, reader, settings, folder, track, memory, lossy, weighting, keep_tokens)
        tensors, tail = recipe.load().fit_on_caches(job)
    return profile.save(profile.ProfileInfo(fit, name, reader.model, reader.shapes, reader.tokens, tail), tensors)


def read_config(config: Any) -> ModelConfig:
    """Return the `ModelConfig` of a transformers config, its path or hub id, or a GGUF. None gives an empty one."""
    if config is None or isinstance(config, ModelConfig):
        return config or ModelConfig()
    if is_gguf(config):
        return from_gguf(config)
    with extras.needed("Reading a config that is not a GGUF"):
        from kvdelta.models.transformers_config import from_transformers

    return from_transformers(config)


def _checked_fit(
    fit: str, memory: int | None, weighting: str | None, *, has_model: bool
) -> tuple[type[Fitted], Recipe]:
    """Return the predictor and the recipe for a kind of profile, having checked that these options suit it."""
    if (method := FITS.get(fit)) is None:
        raise UsageError(f"{fit!r} is not a predictor that is calibrated. Choose one of {', '.join(FITS)}.")
    recipe = RECIPES[method.name]
    if memory is not None and (not recipe.takes_memory or memory < 0):
        takers = ", ".join(each for each, other in FITS.items() if RECIPES[other.name].takes_memory)
        raise UsageError(f"A memory of {memory} does not suit {fit}. Only {takers} take one, of 0 or more.")
    if weighting is not None and fit != method.lossy_fit:
        raise UsageError(f"{fit} loses nothing, so it has no errors to weigh. Leave out the weighting.")
    choose_weighting(weighting, has_model)
    return method, recipe
