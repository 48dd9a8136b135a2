"""`auto`: a store starts with `fast`, and learns a profile from what it holds. Outside a store it is just `fast`."""

from kvdelta.predictors.fast import Fast
from kvdelta.predictors.layerwise import Layerwise
from kvdelta.predictors.linear import Linear


class Auto(Fast):
    name, written_as, learns = "auto", Fast.name, (Layerwise, Linear)
