"""The `auto` rung: a store starts with `fast`, and then fits a profile on the chunks that it holds.

Outside a store it is just `fast`. With `bits`, the store keeps its first chunks exactly, fits `sequential` on them, and
then quantises them too.
"""

from kvdelta.predictors.fast import Fast
from kvdelta.predictors.layerwise import Layerwise
from kvdelta.predictors.linear import Linear
from kvdelta.predictors.sequential import Scanned


class Auto(Fast):
    name = "auto"
    written_as = Fast.name
    learns = (Layerwise, Linear)
    quantisers = (Scanned,)
