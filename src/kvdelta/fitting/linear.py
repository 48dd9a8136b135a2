"""Fitting `linear`, layer by layer, each on the state that a decoder would have by then."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.fitting import linalg, regression
from kvdelta.fitting.chain import Chain
from kvdelta.fitting.excerpts import FEWEST_ROWS
from kvdelta.fitting.first_layer import fit_first_layer
from kvdelta.fitting.job import CacheCalibration, CacheFit, Fit
from kvdelta.fitting.lossy import LOSSY_TAIL, TransformFitter, weigh_by_variance
from kvdelta.fitting.rope_finder import RopeFinder, fitter_for
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import TAIL, SpreadFitter
from kvdelta.io.progress import Progress
from kvdelta.predictors.linear import FirstLayerMap, token_features
from kvdelta.profiles import derived
from kvdelta.profiles.embedding import EmbeddingTables, embedding_tables
from kvdelta.profiles.parts import list_layers
from kvdelta.profiles.profile import Embedding, Tensors, prefixed

if TYPE_CHECKING:
    from kvdelta.fitting.model_job import Calibration

_ENOUGH_ROWS = 512  # A layer with this many is fitted, however many more the others have, as with a sliding window.


def fit_on_model(job: "Calibration") -> Fit:
    return fit_chain(job, job.sample())


def fit_chain(job: "Calibration", sample: Sample, hints: Iterator[Array] | None = None) -> Fit:
    """Fit a chain that starts from the embedding. `hints` yields extra inputs for each layer after the first."""
    kernels, model = job.kernels, job.model
    config = model.loaded.config.get_text_config()
    epsilons = (getattr(config, name, None) for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"))
    embedding = Embedding(derived.save(embedding_tables(model.loaded)), float(next(filter(None, epsilons), 1e-5)))
    embed = EmbeddingTables(embedding.digest, model.info.vocabulary, lambda: model.loaded)
    fitter = SpreadFitter(kernels, sample, *job.probe_rope(sample))
    fitter.find_ties()
    transform = TransformFitter(fitter, job.weigh(fitter)) if job.lossy else None
    model.release()

    features = token_features(kernels, embed, embedding.epsilon, sample.tokens, sample.positions)
    first = _fit_first_map(features, fitter.residual(0), sample.training_weights)
    state = np.concatenate([FirstLayerMap(Tensors(first), embed.width, len(first["bias"]))(features), features], 1)
    # The first layer is itself a function of the embedding, so only the embedding is carried to the second.
    chain = Chain(kernels, sample, fitter.residual, state, embed.width, embed.width, job.memory)
    del features, state
    tensors = prefixed(0, prefixed("map", first) | _fit_coding(0, chain, fitter, transform))
    later, tail = _fit_later_layers(chain, fitter, transform, job.track, hints)
    return Fit(sample, tensors | later, tail, embedding)


def fit_on_caches(job: CacheCalibration) -> CacheFit:
    sample = Sample(job.excerpts, job.folder)
    # A layer that seldom has rows is left out: fitted on so few, it would spoil the layers after it.
    rows = sample.held.sum(1)
    fewest = 0 if job.lossy else max(min(int(rows.max()) // 8, _ENOUGH_ROWS), FEWEST_ROWS)
    layers = np.flatnonzero(rows >= fewest).tolist()
    sample.keep_layers(layers)
    fitter = fitter_for(job.kernels, RopeFinder(job.config.frequency_sets), sample)
    transform = TransformFitter(fitter, weigh_by_variance(fitter)) if job.lossy else None

    # The chain sees what is added to the state below.
    state = np.zeros((len(sample.tokens), len(fitter.orders[0].channels)), FP32)
    hidden = job.config.hidden or max(shape.channels for shape in sample.shapes)
    chain = Chain(job.kernels, sample, fitter.residual, state, state.shape[1], hidden, job.memory)
    if transform:
        mean = linalg.mean(fitter.residual(0)[sample.held[0]])
        state += mean
        first = {"mean": mean} | _fit_coding(0, chain, fitter, transform)
    else:
        first = fit_first_layer(fitter, job.keep_tokens)
        state += first["mean"]
        state += fitter.residual(0, state)
        fitter.forget_levels()
    del state
    later, tail = _fit_later_layers(chain, fitter, transform, job.track)
    return CacheFit(prefixed(0, first) | later | list_layers(layers, len(rows)), tail)


def _fit_first_map(features: Array, rows: Array, weight: Array) -> dict[str, Array]:
    """Return the tensors of the `FirstLayerMap` from these features to the first layer's rows."""
    inputs = regression.standardise(features, weight)
    z, rows, weight = (x.astype(np.float64) for x in (inputs.z, rows, weight))
    covariance, cross = regression.moment(z, z, weight), regression.moment(z, rows, weight)
    weights = (regression.solve(covariance, cross, 1e-6) * inputs.gain[:, None]).T
    scale = np.abs(weights).max(1).clip(min=1e-20) / 32767
    whole = (weights / scale[:, None]).round()
    bias = weight @ rows - whole @ inputs.mean * scale
    return {"weights": whole.astype(np.int16, order="C"), "scale": scale.astype(FP32), "bias": bias.astype(FP32)}


def _fit_later_layers(
    chain: Chain,
    fitter: SpreadFitter,
    transform: TransformFitter | None,
    track: Progress,
    hints: Iterator[Array] | None = None,
) -> CacheFit:
    """Return the tensors of every layer but the first, and the tensors that all layers share."""
    tensors = fitter.rotary.tensors()
    for layer in track(range(1, len(fitter.orders)), "Calibrating: fitting the layers"):
        fitter.sample.use(fitter.sample.held[layer])
        fitted = chain.predict(layer, next(hints) if hints else None, fitter.ties.get(layer))
        tensors |= prefixed(layer, fitted | _fit_coding(layer, chain, fitter, transform))
    return CacheFit(tensors | transform.tables(), LOSSY_TAIL) if transform else CacheFit(tensors, TAIL)


def _fit_coding(layer: int, chain: Chain, fitter: SpreadFitter, transform: TransformFitter | None) -> dict[str, Array]:
    """Fit how a layer's residual is coded, and add that residual to the chain's state as a decoder would restore it."""
    fitter.sample.use(fitter.sample.held[layer])
    mean = chain.mean(len(fitter.orders[layer].channels))
    residual = fitter.residual(layer, mean)
    coding, restored = transform.fit(layer, residual) if transform else (fitter.fit(layer, mean, residual), residual)
    chain.absorb(residual, restored)
    return coding
