"""Fitting `replay`, which needs only the integer pass, and `next-token`."""

from collections import deque

from kvdelta.calibration import regression, rotary
from kvdelta.calibration.network import NetworkBuilder
from kvdelta.calibration.sample import Sample
from kvdelta.calibration.spread import Fit, SpreadFitter
from kvdelta.hf.model import Model
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors import next_token
from kvdelta.predictors.embedding import EmbeddingTables
from kvdelta.predictors.language import weights_of
from kvdelta.predictors.parts import read_matrix
from kvdelta.profile import Tensors, prefixed
from kvdelta.progress import Progress
from kvdelta.spans import surprisal_level

_TAIL = 16


def fit_language(kernels: Kernels, model: Model, sample: Sample, track: Progress, *, with_maps: bool) -> Fit:
    builder, layers = NetworkBuilder(kernels, model, sample), len(sample.shapes)
    states = builder.open_loop()
    deque(zip(track(range(layers + 1), "Calibrating: building the integer pass"), states, strict=False), 0)
    head = builder.add_head()
    network, tensors = builder.finish()
    if not with_maps:
        return Fit(tensors, _TAIL, network=network)

    before = builder.hidden.roll(1, 0) * sample.typical[:, None]
    pieces = zip(*(x.split(next_token.TOKENS_AT_ONCE) for x in (sample.tokens, before)), strict=True)
    guesses = next_token.guess((tokens, weights_of(head.logits(hidden))) for tokens, hidden in pieces)
    embed = EmbeddingTables(network.embedding, network.model.vocabulary, lambda: model.loaded)
    features = next_token.expected_features(kernels, embed, network.epsilon, guesses)
    weight = sample.training / sample.training.sum()
    inputs = regression.standardise(features, weight)
    covariance = regression.moment(inputs.z, inputs.z, weight)
    pairings = [rotary.halves(len(builder.frequencies))] * layers
    fitter = SpreadFitter(kernels, sample, *rotary.arrange(builder.frequencies, [*pairings], sample.shapes), _TAIL)
    for layer in track(range(layers), "Calibrating: fitting the layers"):
        x = fitter.residual(layer)
        weights = regression.ridge_fit(inputs.z, x, weight, sample.held_out, covariance)
        fitted = regression.quantize_map(kernels, inputs, weights, weight @ x, covariance=covariance)
        mean = kernels.product(read_matrix(Tensors(fitted), Tensors(fitted), embed.width, x.shape[1], 1))(features)
        spread = fitter.fit(layer, mean, fitter.residual(layer, mean), surprisal_level(guesses.surprisal))
        tensors |= prefixed(layer, prefixed("map", fitted) | spread)
    return Fit(tensors | fitter.rope_tensors(), _TAIL, network=network)
