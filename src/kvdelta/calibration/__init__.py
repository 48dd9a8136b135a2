"""Fitting profiles. Any arithmetic is allowed here, because the results are stored."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvdelta import files, kernels, profile
from kvdelta.calibration import corpus
from kvdelta.calibration.draft import fit_draft
from kvdelta.calibration.linear import fit_linear
from kvdelta.calibration.sample import Sample
from kvdelta.errors import ModelError, UsageError
from kvdelta.hf.model import Model
from kvdelta.predictors import FITTED
from kvdelta.predictors.llama import check_architecture
from kvdelta.profile import Profile
from kvdelta.progress import Progress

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
    if predictor not in FITTED:
        raise UsageError(f"{predictor!r} is not a predictor that is calibrated. Choose one of {', '.join(FITTED)}.")
    if (predictor == "small-model") != (helper is not None):
        raise UsageError(
            "The small-model predictor, and only that, needs a smaller model. See --small-model (small_model=)."
        )
    if memory is not None and (predictor == "draft" or memory < 0):
        raise UsageError(
            f"A memory of {memory} does not suit {predictor}. Only linear and small-model take one, of 0 or more."
        )
    profile.check_name(name)
    if predictor != "linear":
        check_architecture((helper or model).name, (helper or model).info.architecture, predictor)
    if helper and (
        helper.info.vocabulary < model.info.vocabulary or helper.tokenizer.get_vocab() != model.tokenizer.get_vocab()
    ):
        raise ModelError(
            f"{helper.name} does not have the tokenizer of {model.name}. Choose a smaller model of the same family."
        )
    if tokens is None:
        tokens = 16384 if predictor == "draft" or model.loaded.num_parameters() > _LARGE_MODEL else 28672
    windows = corpus.windows(model, texts, tokens)
    backend, track = kernels.select(), Progress(progress)
    scratch = files.make_folder(files.cache_folder())
    with (
        files.reporting("write in", scratch),
        tempfile.TemporaryDirectory(dir=scratch, prefix="calibration-") as folder,
    ):
        sample = Sample(model.loaded, windows, Path(folder), track, with_hidden=predictor == "draft")
        fit = (
            fit_draft(backend, model, sample, track)
            if predictor == "draft"
            else fit_linear(backend, model, sample, track, helper, memory)
        )
    info = profile.ProfileInfo(
        predictor, name, model.info, sample.shapes, len(sample.tokens), fit.tail, fit.embedding, fit.network
    )
    return profile.save(info, fit.tensors)
