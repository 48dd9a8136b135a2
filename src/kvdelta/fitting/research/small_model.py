"""Fitting `small-model`: `linear`'s chain, with the smaller model's hidden states as extra inputs."""

from kvdelta.fitting.job import Fit
from kvdelta.fitting.linear import fit_chain
from kvdelta.fitting.model_job import Calibration
from kvdelta.fitting.network import NetworkBuilder
from kvdelta.predictors.research.small_model import hints_from


def fit_on_model(job: Calibration) -> Fit:
    sample = job.sample()
    builder = NetworkBuilder(job.kernels, job.helper or job.model, sample)
    fit = fit_chain(job, sample, hints_from(job.kernels, builder.network, builder.open_loop(), len(sample.shapes)))
    network, floats = builder.finish()
    return fit._replace(tensors=fit.tensors | floats, network=network)
