"""`calibrate`: running a model on some text, and saving what a predictor's fit makes of its caches."""

from collections.abc import Sequence
from typing import Any

from kvdelta import kernels
from kvdelta.errors import ModelError, UsageError
from kvdelta.io import files, names
from kvdelta.io.progress import Progress
from kvdelta.models.model import Model
from kvdelta.predictors.registry import FITS
from kvdelta.profiles import profile
from kvdelta.profiles.calibration import corpus
from kvdelta.profiles.calibration.job import Calibration
from kvdelta.profiles.llama import check_architecture
from kvdelta.profiles.profile import Profile

_LARGE_MODEL = 1_000_000_000  # Parameters. Running the model is most of the time that calibration takes.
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
    progress: bool = True,
) -> str:
    """Fit and save a profile, and return its digest. It takes over `name`; earlier profiles stay, for their frames.

    Args:
        model: A hub id, a folder, or a loaded transformers model.
        predictor: A predictor's name, or "lossy" for "linear" with `bits`.
        texts: Text like that which will be cached, in place of the built-in mixture.
        tokens: How many tokens to fit on, at most.
        memory: For "linear": how many values a token carries from layer to layer. More is smaller and slower.
    """
    source, helper = Model.of(model, tokenizer), None if small_model is None else Model.of(small_model, tokenizer)
    return fit_profile(
        source, predictor, texts=texts, tokens=tokens, name=name, memory=memory, helper=helper, progress=progress
    ).digest


def fit_profile(
    model: Model,
    predictor: str,
    *,
    texts: Sequence[str] | None = None,
    tokens: int | None = None,
    name: str = profile.DEFAULT_NAME,
    memory: int | None = None,
    helper: Model | None,
    progress: bool,
) -> Profile:
    if (method := FITS.get(predictor)) is None:
        raise UsageError(f"{predictor!r} is not a predictor that is calibrated. Choose one of {', '.join(FITS)}.")
    if method.takes_helper != (helper is not None):
        raise UsageError(
            "The small-model predictor, and only that, needs a smaller model. See --small-model (small_model=)."
        )
    if memory is not None and (not method.takes_memory or memory < 0):
        takers = ", ".join(fit for fit, other in FITS.items() if other.takes_memory)
        raise UsageError(f"A memory of {memory} does not suit {predictor}. Only {takers} take one, of 0 or more.")
    name = names.checked(name, "profile")
    if method.runs_llama:
        check_architecture((helper or model).name, (helper or model).info.architecture, predictor)
    if helper and (
        helper.info.vocabulary < model.info.vocabulary or helper.tokenizer.get_vocab() != model.tokenizer.get_vocab()
    ):
        raise ModelError(
            f"{helper.name} does not have the tokenizer of {model.name}. Choose a smaller model of the same family."
        )

    def other_fit(fit: str) -> Profile:
        found = profile.named(name, fit, model.info.identity)
        return found or fit_profile(model, fit, texts=texts, tokens=tokens, name=name, helper=None, progress=progress)

    count = method.calibration_tokens if tokens is None else tokens
    if tokens is None and model.loaded.num_parameters() > _LARGE_MODEL:
        count = min(count, _LARGE_MODEL_TOKENS)
    windows, backend = corpus.windows(model, texts, count), kernels.host(kernels.select())
    with files.scratch_folder(files.cache_folder(), "calibration-") as folder:
        lossy = predictor == method.lossy_fit
        fit = method.fit(
            Calibration(backend, model, windows, folder, Progress(progress), other_fit, helper, memory, lossy)
        )
    shapes, count = fit.sample.shapes, len(fit.sample.tokens)
    info = profile.ProfileInfo(predictor, name, model.info, shapes, count, fit.tail, fit.embedding, fit.network)
    return profile.save(info, fit.tensors)
