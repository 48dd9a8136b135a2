"""Recording which model computes a cache's rows while it does so, since it may be another by the time of a save."""

import dataclasses
import weakref
from typing import Any

from kvdelta.cache.identity import ModelInfo
from kvdelta.cache.producer import adapters, interference
from kvdelta.cache.producer.describe import autocast_dtype, body_of, describe, name_of

_CHANGED = "the model changed while the cache was being filled"


def _outline(model: Any) -> list[Any]:
    """Return a cheap fingerprint of a model. It reads no weights, so it misses only writes through `.data`."""
    body = body_of(model)
    versions = [(id(weights), weights.is_inference() or weights._version) for weights in body.parameters()]
    return [versions, adapters.active_settings(model), interference.foreign_code(model, body), autocast_dtype(model)]


class Witness:
    """Tracks which model computed one cache's rows. Call `note` or `note_pass` whenever a model adds some."""

    def __init__(self) -> None:
        self._info: ModelInfo | None = None
        self._model: weakref.ref[Any] | None = None
        self._outline: list[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_info": self._info, "_model": None, "_outline": None}

    def note(self, model: Any, *, reread: bool = False) -> ModelInfo:
        """Record that `model` adds rows now, and return `info`.

        Its weights are read if it looks different from the last time, or if `reread` is set.
        """
        if self._info and not reread and _outline(model) == self._outline:
            return self._info
        info = self._add(describe(model, name_of(model)))
        self._model, self._outline = weakref.ref(model), _outline(model)
        return info

    def note_pass(self, model: Any, *, reread: bool = False) -> ModelInfo:
        """Call `note` for a forward pass, and doubt its rows if the model is in training mode."""
        self.note(model, reread=reread)
        return self.distrust(interference.training_mode(model, body_of(model)))

    def distrust(self, cause: str | None) -> ModelInfo:
        """Record `cause`, if any, as the reason not to store the rows, and return `info`. Call `note` first."""
        assert self._info
        return self._add(dataclasses.replace(self._info, doubt=cause)) if cause else self._info

    @property
    def info(self) -> ModelInfo | None:
        """The model that computed the rows so far, or None. Its `doubt` is set if the rows must not be stored."""
        return self._info

    def confirmed(self) -> ModelInfo | None:
        """Read the weights again and return `info`, since a write through `.data` may have come between passes.

        A model that has visibly changed since the last pass, as by a switch of adapter, has added no row since.
        """
        model = self._model() if self._model else None
        if model is not None and _outline(model) == self._outline:
            self._add(describe(model, name_of(model)))
        return self._info

    def _add(self, info: ModelInfo) -> ModelInfo:
        if self._info is None:
            self._info = info
        elif not self._info.doubt and info.key != self._info.key:
            self._info = dataclasses.replace(self._info, doubt=info.doubt or _CHANGED)
        return self._info
