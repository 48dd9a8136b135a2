"""Noticing a change to the model that lasts for only part of a reply, as another thread's `disable_adapter()` does."""

from typing import Any

from kvdelta.cache.producer.adapters import is_adapter_layer
from kvdelta.cache.producer.witness import Witness
from kvdelta.engines.transformers.resuming import Inputs


class PassWatcher:
    """Shows the model to a witness before each pass in which it may have changed.

    The witness's own look would slow every step noticeably. So this class lists the model's parts once, and before
    each pass compares only their counts of hooks, their modes, their versions and their adapters' switches.
    """

    def __init__(self, model: Any, witness: Witness) -> None:
        self._model, self._witness = model, witness
        self._modules = list(model.modules())
        self._hooks = [hooks for each in self._modules for hooks in (each._forward_pre_hooks, each._forward_hooks)]
        self._weights = [weights for weights in model.parameters() if not weights.is_inference()]
        self._adapter_layers = list(filter(is_adapter_layer, self._modules))
        self._last_seen: list[Any] | None = None

    def before_pass(self, cache: Any, inputs: Inputs) -> Inputs:
        seen = [
            list(map(len, self._hooks)),
            [module.training for module in self._modules],
            [weights._version for weights in self._weights],
            [(layer.disable_adapters, *layer.active_adapters) for layer in self._adapter_layers],
        ]
        if seen != self._last_seen:
            self._witness.note_pass(self._model)
            self._last_seen = seen
        return inputs
