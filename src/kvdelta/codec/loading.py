"""Loading the predictor, profile, kernels and model that a frame's header names."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from kvdelta import arrays, extras, kernels
from kvdelta.arrays import CPU, Device
from kvdelta.cache import KVCache, check_token_ids
from kvdelta.codec import replay
from kvdelta.codec.loop import Coding, Context
from kvdelta.codec.segments import SegmentCoding
from kvdelta.errors import CacheError, ModelError
from kvdelta.format import frame, records
from kvdelta.format.frame import Prediction
from kvdelta.io.forking import Lock
from kvdelta.kernels.interface import Kernels
from kvdelta.predictors.base import Method, Predictor, Unfitted
from kvdelta.predictors.lossy.base import Quantiser, ResidualQuantiser
from kvdelta.predictors.registry import FITS, PREDICTORS, QUANTISERS
from kvdelta.predictors.sequential import Sequential
from kvdelta.predictors.static import Static
from kvdelta.profiles import profile
from kvdelta.profiles.profile import ProfileInfo

if TYPE_CHECKING:
    from kvdelta.models.model import Model


class Loaded(NamedTuple):
    """A predictor that is ready to code, with its profile's description and its quantiser, if it has them."""

    method: Method
    info: ProfileInfo | None = None
    quantiser: Quantiser | None = None


def traits(prediction: Prediction) -> tuple[type[Method], type[Quantiser] | None]:
    """Return the classes of a frame's predictor and quantiser. Raises `VersionError` if either is unknown."""
    if prediction.predictor not in PREDICTORS:
        raise records.unknown("predictor", prediction.predictor)
    if prediction.quantiser is not None and prediction.quantiser not in QUANTISERS:
        raise records.unknown("quantiser", prediction.quantiser)
    method, quantiser = PREDICTORS[prediction.predictor], QUANTISERS.get(prediction.quantiser or "")
    if quantiser and quantiser not in method.quantisers:
        raise frame.damaged("its quantiser is not one of its predictor's")
    return method, quantiser


def _check_fit(cache: KVCache, info: ProfileInfo) -> None:
    if cache.shapes != info.shapes:
        raise ModelError(
            f"Wrong model: the cache has {len(cache.shapes)} layers like {cache.shapes[0]}, and "
            f"{info.model.name!r} has {len(info.shapes)} like {info.shapes[0]}. "
            "Use the cache's own model, or the static predictor."
        )
    check_token_ids(cache.ids, info.model.vocabulary)


class Loader:
    """Loads and caches predictors for a codec's encoder and decoder. It is safe to share between threads."""

    def __init__(self, model: Model | None = None, helper: Model | None = None) -> None:
        self.model, self._helper, self._kernels = model, helper, kernels.select(device=CPU)
        self._models = [each for each in (model, helper) if each]
        self._loaded: dict[tuple[Kernels, str, str | None, str | None], Loaded] = {}
        self._checked: set[str] = set()  # Digests of weights that matched the model. A check may read every weight.
        self._lock = Lock()

    def __reduce__(self) -> tuple[type[Loader], tuple[Model | None, ...]]:
        """Pickle only the models. The loaded predictors hold native objects, and are loaded again on demand."""
        return Loader, (self.model, self._helper)

    def load(self, prediction: Prediction, backend: Kernels | None = None) -> Loaded:
        backend = backend or self.kernels_for(prediction, CPU)
        key = backend, prediction.predictor, prediction.quantiser, prediction.profile
        with self._lock:
            if key not in self._loaded:
                self._loaded[key] = arrays.shareable(self._read(backend, prediction), backend.device)
            return self._loaded[key]

    def forget(self, digest: str) -> None:
        """Unload a profile. It is loaded again if a frame needs it."""
        with self._lock:
            self._loaded = {key: loaded for key, loaded in self._loaded.items() if key[3] != digest}

    def device_for(self, prediction: Prediction, device: Device) -> Device:
        """Return the device on which a cache that is on `device` will be coded."""
        return self.kernels_for(prediction, device).device

    def coding(self, prediction: Prediction, cache: KVCache) -> Coding:
        """Begin a pass over a cache. Raises `ModelError` if the cache does not fit the predictor's model."""
        backend = self.kernels_for(prediction, cache.array_device)
        is_ggml = any(layer.ggml for layer in cache.attention)
        if is_ggml and (cache.array_device != CPU or traits(prediction)[0].takes_reference):
            raise CacheError("Rows in ggml's types are coded on the CPU, and not as deltas. Use linear on the CPU.")
        # KVDELTA_KERNELS may force the GPU's kernels, but they cannot reach a cache that must stay on the host.
        if is_ggml or backend.device != cache.array_device:
            backend = kernels.host(backend)
        method, info, quantiser = self.load(prediction, backend)
        if not cache.attention or not isinstance(method, Predictor):
            method = Static(backend)
        elif info:
            _check_fit(cache, info)
        elif self.model:
            check_token_ids(cache.ids, self.model.info.vocabulary)
        return Coding(
            backend,
            cache,
            method.begin(cache, prediction),
            quantiser if isinstance(quantiser, ResidualQuantiser) else None,
            method.needs_earlier_layers,
            prediction.cuts_streams,
        )

    def segment_coding(self, prediction: Prediction, cache: KVCache) -> SegmentCoding | None:
        """Begin a pass of `sequential`, or return None if the frame is another rung's or the cache has no rows."""
        if not prediction.in_segments or not cache.shapes:
            return None
        exact = self.coding(prediction, cache)
        method, info, quantiser = self.load(prediction, exact.kernels)
        assert isinstance(method, Sequential) and info and quantiser
        _check_fit(cache, info)
        return SegmentCoding(exact, method, quantiser, prediction)

    def context(self, prediction: Prediction, cache: KVCache) -> Context | None:
        """Return what the cache's chunks are coded against, or None if each chunk stands alone."""
        method = traits(prediction)[0]
        return Context(cache, method.needs_rows) if method.needs_tokens else None

    def check_model(self, prediction: Prediction) -> None:
        """Raise `ModelError` if the frame was written for other weights than those of the codec's model."""
        if not self.model or prediction.checkpoint is None or prediction.checkpoint in self._checked:
            return
        if not self.model.with_weights(prediction.checkpoint):
            raise ModelError(
                f"Wrong model: the frame was written for {prediction.model!r}, whose weights are not those of this "
                f"codec's {self.model.name!r}. Use that model."
            )
        self._checked.add(prediction.checkpoint)

    def model_for(self, prediction: Prediction) -> Model:
        """Return the model that a frame names, which is the codec's own if their weights match."""
        if self.model and prediction.checkpoint is None:
            return self.model
        return self._model_named(prediction.model or "", prediction.checkpoint)

    def replayer(self, prediction: Prediction, cache: KVCache) -> Model:
        """Return the model that would compute this cache again, after checking that it can."""
        model = self.model_for(prediction)
        from kvdelta.arrays.tensors import torch_dtype

        if cache.producer:
            model = model.with_identity(cache.producer.identity, torch_dtype(cache.array_dtype)) or model
        replay.check(model, cache)
        return model

    def _model_named(self, name: str, checkpoint: str | None) -> Model:
        """Find the weights with this digest, in any dtype, among the codec's models and then the model `name`.

        If none matches, the named model is returned anyway. It may still have what is needed, such as the embedding of
        a model that was adapted since.
        """
        with extras.needed(f"This frame's rung reads the model {name!r}, so it"):
            from kvdelta.models.model import Model

        named = Model(name)
        if checkpoint is None:
            return named
        own = sorted(self._models, key=lambda model: model.info.checkpoint != checkpoint)  # Exact match first.
        return next(filter(None, (model.with_weights(checkpoint) for model in (*own, named))), named)

    def kernels_for(self, prediction: Prediction, device: Device) -> Kernels:
        method, quantiser = traits(prediction)
        if not method.on_gpu or (quantiser and not quantiser.on_gpu):
            return kernels.host(self._kernels)
        return self._kernels if device == CPU else kernels.select(device=device)

    def _read(self, backend: Kernels, prediction: Prediction) -> Loaded:
        method, quantiser = traits(prediction)
        if issubclass(method, Unfitted):
            return Loaded(method(backend), None, quantiser(backend, None) if quantiser else None)
        if method.recomputes and prediction.profile is None:
            return Loaded(Static(backend))
        found = profile.by_digest(prediction.profile or "")
        if (fit := found.info.predictor) not in FITS:
            raise records.unknown("kind of profile", fit)
        if fit != method.fit_name(quantiser):
            raise frame.damaged("its profile is for another predictor")
        fitted = FITS[fit](backend, found, lambda info: self._model_named(info.name, info.checkpoint))
        for model in self._models:
            model.release()
        if not quantiser:
            return Loaded(fitted, found.info)
        as_coded = dataclasses.replace(found.info, shapes=fitted.coded_shapes(found.info.shapes))
        return Loaded(fitted, found.info, quantiser(backend, dataclasses.replace(found, info=as_coded)))
