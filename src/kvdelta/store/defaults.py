"""Which model and which dtypes a look-up means when its caller names none."""

import json
import logging
from typing import TYPE_CHECKING

from kvdelta.arrays import DType
from kvdelta.cache import Producer, identity
from kvdelta.errors import StoreError, UsageError, VersionError
from kvdelta.io import files
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.store.backends.base import Backend
from kvdelta.store.index import catalogue

if TYPE_CHECKING:
    from kvdelta.models.model import Model

_log = logging.getLogger(__name__)


class DefaultModel:
    """A reader whose codec has no model is served a model's caches only if there is just one model that it can mean."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._put: dict[str, dict[str, Producer]] = {}  # The producers put so far, by namespace and identity.

    def note_put(self, namespace: str, producer: Producer | None) -> None:
        if isinstance(producer, identity.ObservedProducer):
            self._put[namespace] = self._put.get(namespace, {}) | {producer.identity: producer}

    def in_namespace(self, namespace: str) -> Producer | None:
        """Return the only model whose caches this process has put, or if it has put none, the only one stored."""
        models = self._put.get(namespace) or self._stored(namespace)
        return next(iter(models.values())) if len(models) == 1 else None

    def _stored(self, namespace: str) -> dict[str, Producer]:
        try:
            listed = catalogue.in_namespace(self._backend, namespace)
        except (StoreError, VersionError) as error:  # The look-up itself meets the same fault, and warns of it.
            _log.debug("Cannot list the namespace's models: %s", error)
            return {}
        return {each.producer.identity: each.producer for each in listed if identity.names_a_model(each.producer)}


def default_dtypes(model: "Model | None") -> list[DType]:
    """Return the dtypes that are at least as wide as the one that a model loads in. No model computes in FP8."""
    smallest = 4 if model and _declared_dtype(model).endswith("float32") else 2
    return [dtype for dtype in FORMAT_OF if dtype.itemsize >= smallest]


def _declared_dtype(model: "Model") -> str:
    from kvdelta.models import model_files

    if not isinstance(model.config, str):
        return str(model.loaded.dtype)
    if not (folder := model_files.local_folder(model.name, None)):
        return ""
    try:
        config = json.loads(files.read_bytes(folder / "config.json"))
    except (UsageError, ValueError) as error:
        _log.warning("The dtype of %s is unknown, so caches of 16 bits or more are served. %s", model.name, error)
        return ""
    return str(config.get("dtype") or config.get("torch_dtype"))
