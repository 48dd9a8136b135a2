"""Fitting `replay`, whose profile is just the integer pass with its output head."""

from kvdelta.fitting.job import Fit
from kvdelta.fitting.model_job import Calibration
from kvdelta.fitting.network import NetworkBuilder
from kvdelta.fitting.spread import TAIL


def fit_on_model(job: Calibration) -> Fit:
    sample = job.sample()
    builder = NetworkBuilder(job.kernels, job.model, sample)
    builder.build_language_model(job.track)
    network, tensors = builder.finish()
    return Fit(sample, tensors, TAIL, network=network)
