"""Which model a reader means, when neither the reader nor the store's codec names one."""

import logging

from kvdelta.cache import KVCache, Producer, identity
from kvdelta.errors import StoreError, VersionError
from kvdelta.store import catalogue
from kvdelta.store.backends.base import Backend

_log = logging.getLogger(__name__)


class Presumption:
    """Such a reader is served a model's caches only if there is just one model that it can mean."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._put: dict[str, dict[str, Producer]] = {}  # By namespace and identity.

    def note_put(self, namespace: str, producer: Producer | None) -> None:
        if isinstance(producer, identity.ObservedProducer):
            self._put[namespace] = self._put.get(namespace, {}) | {producer.identity: producer}

    def model(self, namespace: str) -> Producer | None:
        """The only model whose prefills this handle has put, or if it has put none, the namespace's only model."""
        models = self._put.get(namespace) or self._stored(namespace)
        return next(iter(models.values())) if len(models) == 1 else None

    def _stored(self, namespace: str) -> dict[str, Producer]:
        try:
            listed = catalogue.in_namespace(self._backend, namespace)
        except (StoreError, VersionError) as error:  # The look-up itself meets the same fault, and warns of it.
            _log.debug("Cannot list the namespace's models: %s", error)
            return {}
        return {each.producer.identity: each.producer for each in listed if identity.names_a_model(each.producer)}


def mark(cache: KVCache | None) -> None:
    """Record that a cache was served on a presumption, so that it refuses to run under any other model."""
    if cache and identity.names_a_model(cache.producer):
        cache.producer = identity.PresumedProducer(**vars(cache.producer))
