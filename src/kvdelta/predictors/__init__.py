"""Predictors: one class in one file each, all behind `base.Predictor`."""

from kvdelta.predictors.base import FittedPredictor
from kvdelta.predictors.draft import Draft
from kvdelta.predictors.linear import Linear
from kvdelta.predictors.next_token import NextToken
from kvdelta.predictors.sibling import Sibling
from kvdelta.predictors.small_model import SmallModel

# By the kind of profile that each reads.
FITTED: dict[str, type[FittedPredictor]] = {
    "linear": Linear,
    "lossy": Linear,
    "draft": Draft,
    "small-model": SmallModel,
    "next-token": NextToken,
    "sibling": Sibling,
}
