"""Fitting `draft`, layer by layer, each on the integer pass's hidden states as the earlier layers corrected them."""

from kvdelta.arrays import FP32, Array
from kvdelta.fitting import regression, rotary
from kvdelta.fitting.job import Fit
from kvdelta.fitting.model_job import Calibration
from kvdelta.fitting.network import NetworkBuilder
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import TAIL, SpreadFitter
from kvdelta.kernels.interface import Kernels, hadamard_size
from kvdelta.predictors.draft import correct
from kvdelta.profiles.parts import read_matrix
from kvdelta.profiles.profile import Tensors, prefixed


def fit_on_model(job: Calibration) -> Fit:
    kernels, sample = job.kernels, job.sample(with_hidden=True)
    builder, layers = NetworkBuilder(kernels, job.model, sample), len(sample.shapes)
    fitter = SpreadFitter(kernels, sample, *rotary.arrange(builder.frequencies, builder.pairings, sample.shapes))
    tensors = fitter.rotary.tensors()
    for layer in job.track(range(layers), "Calibrating: fitting the draft"):
        mean = builder.open(layer).take(fitter.orders[layer].channels.clip(min=0), 1)
        residual = fitter.residual(layer, mean)
        fitted = fitter.fit(layer, mean, residual)
        fitted["coarse_spread"] = fitter.spread(residual, sample.typical.astype(FP32))
        if layer + 1 < layers:
            fitted |= _fit_correction(kernels, sample, layer, builder.hidden, residual, builder.network.epsilon)
            keys, values = sample.elements(layer)
            builder.advance((keys.astype(FP32), values.astype(FP32)))
        tensors |= prefixed(layer, fitted)
    network, floats = builder.finish()
    return Fit(sample, tensors | floats, TAIL, network=network)


def _fit_correction(
    kernels: Kernels, sample: Sample, layer: int, hidden: Array, residual: Array, epsilon: float
) -> dict[str, Array]:
    """Fit the map from a layer's residual to the error in its hidden state, and apply that map to `hidden`."""
    error = (sample.hidden(layer) - hidden) / kernels.rms(hidden, epsilon)[:, None]
    weight = regression.robust_weights(residual, sample.training)
    inputs, hadamard = regression.standardise(residual, weight), hadamard_size(residual.shape[1])
    covariance = regression.moment(inputs.z, inputs.z, weight)
    weights = regression.ridge_fit(inputs.z, error, weight, sample.held_out, covariance)
    tensors = regression.quantize_map(kernels, inputs, weights, weight @ error, hadamard, covariance)
    matrix = read_matrix(Tensors(tensors), residual.shape[1], hidden.shape[1], hadamard)
    correct(kernels, hidden, kernels.product(matrix), residual, epsilon)
    return prefixed("correction", tensors)
