"""Fitting profiles. Any arithmetic is allowed here, because the results are stored."""

import sys
from collections.abc import Sequence
from typing import Any

from kvdelta import files, kernels, names, profile
from kvdelta.calibration import corpus
from kvdelta.calibration.draft import fit_draft
from kvdelta.calibration.language import fit_language
from kvdelta.calibration.linear import fit_linear
from kvdelta.calibration.sample import Sample
from kvdelta.calibration.sibling import fit_sibling, pair_up
from kvdelta.errors import ModelError, UsageError
from kvdelta.hf.model import Model
from kvdelta.predictors.llama import check_architecture
from kvdelta.profile import Profile
from kvdelta.progress import Progress

_TOKENS = {
    "linear": 28672,
    "lossy": 28672,
    "draft": 16384,
    "small-model": 28672,
    "sibling": 16384,
    "next-token": 16384,
    "replay": 4096,
}
_LARGE_MODEL = 1_000_000_000  # Parameters. Running the model is most of the time that calibration takes.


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
    if predictor not in _TOKENS:
        raise UsageError(f"{predictor!r} is not a predictor that is calibrated. Choose one of {', '.join(_TOKENS)}.")
    if (predictor == "small-model") != (helper is not None):
        raise UsageError(
            "The small-model predictor, and only that, needs a smaller model. See --small-model (small_model=)."
        )
    if memory is not None and (predictor not in ("linear", "lossy", "small-model") or memory < 0):
        raise UsageError(
            f"A memory of {memory} does not suit {predictor}. "
            "Only linear, lossy and small-model take one, of 0 or more."
        )
    name = names.checked(name, "profile")
    if predictor not in ("linear", "lossy", "sibling"):
        check_architecture((helper or model).name, (helper or model).info.architecture, predictor)
    if helper and (
        helper.info.vocabulary < model.info.vocabulary or helper.tokenizer.get_vocab() != model.tokenizer.get_vocab()
    ):
        raise ModelError(
            f"{helper.name} does not have the tokenizer of {model.name}. Choose a smaller model of the same family."
        )
    asked = tokens
    if tokens is None:
        tokens = min(_TOKENS[predictor], 16384 if model.loaded.num_parameters() > _LARGE_MODEL else sys.maxsize)
    windows = corpus.windows(model, texts, tokens)
    backend, track = kernels.host(kernels.select()), Progress(progress)
    with files.scratch_folder(files.cache_folder(), "calibration-") as folder:
        pairs = pair_up(windows) if predictor == "sibling" else None
        sample = Sample(model.loaded, pairs.ours if pairs else windows, folder, track, with_hidden=predictor == "draft")
        if pairs:
            theirs = Sample(model.loaded, pairs.theirs, files.make_folder(folder / "theirs"), track, with_hidden=False)
            linear = profile.named(name, "linear", model.info.identity) or fit_profile(
                model, "linear", texts=texts, tokens=asked, name=name, helper=None, progress=progress
            )
            fit = fit_sibling(backend, linear, sample, theirs, pairs.partner, track)
        elif predictor == "draft":
            fit = fit_draft(backend, model, sample, track)
        elif predictor in ("next-token", "replay"):
            fit = fit_language(backend, model, sample, track, with_maps=predictor == "next-token")
        else:
            fit = fit_linear(backend, model, sample, track, helper, memory, predictor == "lossy")
    info = profile.ProfileInfo(
        predictor, name, model.info, sample.shapes, len(sample.tokens), fit.tail, fit.embedding, fit.network
    )
    return profile.save(info, fit.tensors)
