"""The one list of predictors."""

from kvdelta.predictors.auto import Auto
from kvdelta.predictors.base import Fitted, Method
from kvdelta.predictors.draft import Draft
from kvdelta.predictors.fast import Fast
from kvdelta.predictors.layerwise import Layerwise
from kvdelta.predictors.linear import Linear
from kvdelta.predictors.research.next_token import NextToken
from kvdelta.predictors.research.replay import Replay
from kvdelta.predictors.research.sibling import Sibling
from kvdelta.predictors.research.small_model import SmallModel
from kvdelta.predictors.static import Static

_ALL: tuple[type[Method], ...] = (Auto, Fast, Static, Layerwise, Linear, Draft, SmallModel, NextToken, Sibling, Replay)

PREDICTORS = {method.name: method for method in _ALL}
QUANTISERS = {quantiser.name: quantiser for method in _ALL for quantiser in method.quantisers}
# By the kind of profile that each reads.
FITS = {fit: m for m in _ALL if issubclass(m, Fitted) for fit in (m.name, m.lossy_fit) if fit}
