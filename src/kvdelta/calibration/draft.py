"""Fitting `draft`. Each layer is fitted on the corrected integer run that reaches it."""

from torch import Tensor

from kvdelta.calibration import regression, rotary
from kvdelta.calibration.network import NetworkBuilder
from kvdelta.calibration.sample import Sample
from kvdelta.calibration.spread import Fit, SpreadFitter
from kvdelta.hf.model import Model
from kvdelta.kernels.interface import Kernels, hadamard_size
from kvdelta.predictors.draft import correct
from kvdelta.predictors.parts import read_matrix
from kvdelta.profile import Tensors, prefixed
from kvdelta.progress import Progress

_TAIL = 16


def _correct(
    kernels: Kernels, sample: Sample, layer: int, hidden: Tensor, residual: Tensor, epsilon: float
) -> dict[str, Tensor]:
    """Fit the map from a layer's residual to the error in its hidden state, and apply it."""
    error = (sample.hidden(layer) - hidden) / kernels.rms(hidden, epsilon)[:, None]
    weight = regression.robust_weights(residual, sample.training)
    inputs, hadamard = regression.standardise(residual, weight), hadamard_size(residual.shape[1])
    covariance = regression.moment(inputs.z, inputs.z, weight)
    weights = regression.ridge_fit(inputs.z, error, weight, sample.held_out, covariance)
    tensors = regression.quantize_map(kernels, inputs, weights, weight @ error, hadamard, covariance)
    matrix = read_matrix(Tensors(tensors), Tensors(tensors), residual.shape[1], hidden.shape[1], hadamard)
    correct(kernels, hidden, kernels.product(matrix), residual, epsilon)
    return prefixed("correction", tensors)


def fit_draft(kernels: Kernels, model: Model, sample: Sample, track: Progress) -> Fit:
    builder, layers = NetworkBuilder(kernels, model, sample), len(sample.shapes)
    pairing = rotary.halves(len(builder.frequencies))
    fitter = SpreadFitter(
        kernels, sample, *rotary.arrange(builder.frequencies, [pairing] * layers, sample.shapes), _TAIL
    )
    tensors = fitter.rope_tensors()
    for layer in track(range(layers), "Calibrating: fitting the draft"):
        mean = builder.open(layer).index_select(1, fitter.orders[layer].channels.clamp(min=0))
        residual = fitter.residual(layer, mean)
        fitted = fitter.fit(layer, mean, residual)
        fitted["coarse_spread"] = fitter.spread(residual, sample.typical.float())
        if layer + 1 < layers:
            fitted |= _correct(kernels, sample, layer, builder.hidden, residual, builder.network.epsilon)
            keys, values = sample.words(layer)
            builder.advance((keys.float(), values.float()))
        tensors |= prefixed(layer, fitted)
    network, floats = builder.finish()
    return Fit(tensors | floats, _TAIL, network=network)
