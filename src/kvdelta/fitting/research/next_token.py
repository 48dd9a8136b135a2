"""Fitting `next-token`: the integer pass with its head, and a map from the expected embedding to each layer."""

import numpy as np

from kvdelta.fitting import regression, rotary
from kvdelta.fitting.job import Fit
from kvdelta.fitting.model_job import Calibration
from kvdelta.fitting.network import NetworkBuilder
from kvdelta.fitting.spread import TAIL, SpreadFitter
from kvdelta.predictors.research.forward_pass import weights_of
from kvdelta.predictors.research.next_token import TOKENS_AT_ONCE, expected_features, guess
from kvdelta.predictors.span import surprisal_level
from kvdelta.profiles.embedding import EmbeddingTables
from kvdelta.profiles.parts import read_matrix
from kvdelta.profiles.profile import Tensors, prefixed


def fit_on_model(job: Calibration) -> Fit:
    kernels, sample = job.kernels, job.sample()
    builder = NetworkBuilder(kernels, job.model, sample)
    last_layer = builder.build_language_model(job.track)
    network, tensors = builder.finish()

    # Each token is guessed from the final hidden state of the token before it, or from zeros at position 0.
    before = np.roll(builder.hidden, 1, 0) * sample.typical[:, None]
    cuts = range(TOKENS_AT_ONCE, len(before), TOKENS_AT_ONCE)
    pieces = zip(np.split(sample.tokens, cuts), np.split(before, cuts), strict=True)
    guesses = guess((tokens, weights_of(last_layer.logits(hidden))) for tokens, hidden in pieces)
    embed = EmbeddingTables(network.embedding, network.model.vocabulary, lambda: job.model.loaded)
    features = expected_features(kernels, embed, network.epsilon, guesses)

    weight = sample.training_weights
    inputs = regression.standardise(features, weight)
    covariance = regression.moment(inputs.z, inputs.z, weight)
    fitter = SpreadFitter(kernels, sample, *rotary.arrange(builder.frequencies, builder.pairings, sample.shapes))
    for layer in job.track(range(len(sample.shapes)), "Calibrating: fitting the layers"):
        rows = fitter.residual(layer)
        weights = regression.ridge_fit(inputs.z, rows, weight, sample.held_out, covariance)
        fitted = regression.quantize_map(kernels, inputs, weights, weight @ rows, covariance=covariance)
        mean = kernels.product(read_matrix(Tensors(fitted), embed.width, rows.shape[1]))(features)
        spread = fitter.fit(layer, mean, fitter.residual(layer, mean), surprisal_level(guesses.surprisal))
        tensors |= prefixed(layer, prefixed("map", fitted) | spread)
    return Fit(sample, tensors | fitter.rotary.tensors(), TAIL, network=network)
