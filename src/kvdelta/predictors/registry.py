"""The one list of predictors, and the tables that follow from it."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar

from kvdelta.predictors.auto import Auto
from kvdelta.predictors.base import Fitted, Method
from kvdelta.predictors.draft import Draft
from kvdelta.predictors.fast import Fast
from kvdelta.predictors.layerwise import Layerwise
from kvdelta.predictors.linear import Linear
from kvdelta.predictors.sequential import Sequential
from kvdelta.predictors.static import Static

_EVERYDAY: tuple[type[Method], ...] = (Auto, Fast, Static, Layerwise, Linear, Draft, Sequential)
# Each of these is imported when it is first looked up, and reads a profile whose kind is its own name.
_RESEARCH = {
    "small-model": "kvdelta.predictors.research.small_model:SmallModel",
    "next-token": "kvdelta.predictors.research.next_token:NextToken",
    "sibling": "kvdelta.predictors.research.sibling:Sibling",
    "replay": "kvdelta.predictors.research.replay:Replay",
}

M = TypeVar("M", bound=Method)


class _WithResearch(Mapping[str, type[M]]):
    """A table of classes by name, which also has the research rungs. Listing or testing its keys imports nothing."""

    def __init__(self, everyday: dict[str, type[M]]) -> None:
        self._entries: dict[str, type[M] | str] = {**everyday, **_RESEARCH}

    def __getitem__(self, name: str) -> type[M]:
        entry = self._entries[name]
        method: type[M] = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
        self._entries[name] = method
        return method

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


PREDICTORS: Mapping[str, type[Method]] = _WithResearch({method.name: method for method in _EVERYDAY})
QUANTISERS = {quantiser.name: quantiser for method in _EVERYDAY for quantiser in method.quantisers}

_EVERYDAY_FITS = {
    fit: method for method in _EVERYDAY if issubclass(method, Fitted) for fit in (method.name, method.lossy_fit) if fit
}
# A *fit* is a kind of profile, such as "linear" or "lossy". These tables give the predictor that reads each kind.
FITS: Mapping[str, type[Fitted]] = _WithResearch(_EVERYDAY_FITS)
CACHE_FITS = {fit: method for fit, method in _EVERYDAY_FITS.items() if method.fits_on_caches}
