"""Noticing that a rank's weights are no longer those that its caches are keyed by. vLLM tells no connector of that."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# The methods by which vLLM's worker, its model runner and the model itself take new weights.
_UPDATES = (
    *("load_model", "load_weights", "reload_weights", "reset_weights"),
    *("start_weight_update", "start_draft_weight_update", "update_weights", "finish_weight_update"),
)
_SAMPLED_BYTES = 512  # Of each parameter.


class Weights:
    """Watches vLLM's own ways of updating weights, and samples the parameters for whatever writes to them directly.

    `owners` are vLLM's worker and model runner. Only the model's thread may call the methods.
    """

    def __init__(self, owners: Iterable[Any], model: torch.nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        for owner in (*owners, model):
            for name in _UPDATES:
                if method := getattr(owner, name, None):
                    setattr(owner, name, self._noticing(method))
        self.accept()

    def accept(self) -> None:
        """Take the present weights for those of the key."""
        self._is_updated = False
        # Two kinds of parameter change while the model does not: experts, which vLLM's load balancer moves between
        # ranks, and those of offloaded layers that are prefetched in turn into one buffer.
        named = self._model.named_parameters()
        plain = [each for name, each in named if ".experts." not in name and _has_bytes(each, self._device)]
        users = Counter(each.data_ptr() for each in plain)
        self._parameters = [each for each in plain if users[each.data_ptr()] == 1]
        self._addresses = [each.data_ptr() for each in self._parameters]
        self._views = [torch.empty(0, dtype=torch.uint8, device=self._device), *map(_spread, self._parameters)]
        self._sample = torch.cat(self._views)

    def check(self) -> Callable[[], bool]:
        """Launch a new sample, and return a call that tells whether the weights were unchanged. That call may wait."""
        if self._is_updated or self._addresses != [each.data_ptr() for each in self._parameters]:
            self.let_go()
            return lambda: False
        return functools.partial(torch.equal, self._sample, torch.cat(self._views))

    def let_go(self) -> None:
        """Count the weights as changed, and stop keeping their memory alive."""
        self._is_updated, self._parameters, self._views = True, [], []

    def _noticing(self, update: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(update)
        def noticed(*arguments: Any, **named: Any) -> Any:
            self.let_go()
            return update(*arguments, **named)

        return noticed


def _has_bytes(parameter: Tensor, device: torch.device) -> bool:
    """Whether a parameter is plain memory on the device, unlike an offloaded one or a quantised tensor's subclass."""
    return parameter.device == device and parameter.layout == torch.strided and type(parameter.data) is Tensor


def _spread(parameter: Tensor) -> Tensor:
    """Return a view of bytes from all over a parameter. The stride is odd, so they come from all parts of elements."""
    memory = torch.empty(0, dtype=torch.uint8, device=parameter.device).set_(parameter.untyped_storage())
    own = memory[parameter.storage_offset() * parameter.itemsize :][: parameter.numel() * parameter.itemsize]
    return own[:: len(own) // _SAMPLED_BYTES | 1]
