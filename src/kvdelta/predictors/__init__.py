"""Predictors: one class in one file each, all behind `base.Predictor`."""

from kvdelta.predictors.base import FittedPredictor
from kvdelta.predictors.draft import Draft
from kvdelta.predictors.linear import Linear
from kvdelta.predictors.small_model import SmallModel

FITTED: dict[str, type[FittedPredictor]] = {"linear": Linear, "draft": Draft, "small-model": SmallModel}
NAMES = ("static", *FITTED)
