"""How a loaded model differs from one that is built anew from its config, apart from the values of its parameters.

A model that is loaded in the usual way has no such differences, so its parameters and config identify it. Otherwise the
differences become part of its key: trained or rounded buffers, packed weights, replaced modules and changed attributes.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvdelta.cache.producer import adapters
from kvdelta.cache.producer.weights import Reader
from kvdelta.io.recent import Recent

_log = logging.getLogger(__name__)

_MODES = ("training", "gradient_checkpointing")
# A dynamic or long RoPE rewrites these as it runs. `Producer.rope` records their effect instead.
_ROPE_STATE = ("inv_freq", "max_seq_len_cached", "attention_scaling")
_SCALARS = (bool, int, float, str)

_blueprints = Recent[dict[str, nn.Module]](8)


class _RealConstants(TorchFunctionMode):
    """Keeps scalar tensors off the meta device, because some buffers get their value only from a constructor."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_constant = func is torch.tensor and args and isinstance(args[0], int | float)
        return func(*args, **(kwargs or {}) | ({"device": "cpu"} if is_constant else {}))


def _build_blueprint(body: Any) -> dict[str, nn.Module]:
    """Build a new model of the same class and config, with buffers but no weights. Return its modules by path."""
    try:
        with torch.device("meta"), _RealConstants():
            blank = type(body)(copy.deepcopy(body.config))
        for module in blank.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_meta:
                    setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            blank.initialize_weights()  # This is how `from_pretrained` fills the buffers that a weights file lacks.
    except Exception as error:  # A class from outside transformers may need anything. Then every module counts.
        _log.debug("Cannot build a blank %s: %r", type(body).__name__, error)
        return {}
    return dict(blank.named_modules())


def differences(body: Any, model: Any, settings: str, reader: Reader) -> dict[str, Any]:
    """Return how `body` differs from a new model, as JSON values by path. `settings` is the config's digest."""
    key = f"{type(body)}:{settings}"
    if (blueprint := _blueprints.get(key)) is None:
        _blueprints.set(key, blueprint := _build_blueprint(body))
    found: dict[str, Any] = {}
    adapted: tuple[str, ...] = ()
    # The classes and attributes of adapters and of a model's own quantisation follow from their settings.
    is_quantised = getattr(body.config, "quantization_config", None) is not None
    for path, module, inactive in adapters.walk(body, model):
        if adapters.is_adapter_layer(module):
            adapted += (f"{path}.",)
        usual = blueprint.get(path.replace("._orig_mod", ""))  # torch.compile wraps a module under this name.
        own = _unusual_tensors(module, usual, reader)
        if usual is not None and type(module) is type(usual):
            own |= _changed_attributes(module, usual)
        elif not (is_quantised or f"{path}.".startswith(adapted) or hasattr(module, "_orig_mod")):
            own |= {"class": type(module).__qualname__, **_attributes(module)}
        found |= {f"{path}.{name}": _summary(value, reader) for name, value in own.items() if name not in inactive}
    return found


def _changes_with_length(module: nn.Module, name: str) -> bool:
    if not name.endswith(_ROPE_STATE) or name.endswith("original_inv_freq"):
        return False
    kinds = str(getattr(module, "rope_type", ""))  # One, or one for each kind of layer.
    return "dynamic" in kinds or "longrope" in kinds


def _unusual_tensors(module: nn.Module, usual: nn.Module | None, reader: Reader) -> dict[str, Any]:
    """Return the module's buffers that differ from `usual`'s, and any extra state that it would save."""
    found: dict[str, Any] = {}
    kind = type(module)
    if kind._save_to_state_dict is not nn.Module._save_to_state_dict or (
        kind.get_extra_state is not nn.Module.get_extra_state
    ):
        module._save_to_state_dict(found, "", True)
        found = {name: value for name, value in found.items() if name not in module._parameters | module._buffers}
    for name, buffer in module._buffers.items():
        if buffer is not None and not _changes_with_length(module, name):
            expected = None if usual is None else usual._buffers.get(name)
            if expected is None or not _is_usual(name, reader.values(buffer), expected):
                found[name] = buffer
    return found


def _is_usual(name: str, buffer: Tensor, expected: Tensor) -> bool:
    """Whether a buffer has its expected values, allowing for its dtype. RoPE's frequencies must stay in fp32."""
    if buffer.shape != expected.shape:
        return False
    buffer = buffer.detach().cpu()
    if not buffer.is_floating_point():
        return torch.equal(buffer, expected.to(buffer.dtype))
    if name.endswith("inv_freq"):
        buffer = buffer.float()
    # Devices differ in the last bits of powers and sines.
    return torch.allclose(buffer.float(), expected.to(buffer.dtype).float(), rtol=1e-5, atol=0)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_") and name not in _MODES}


def _changed_attributes(module: nn.Module, usual: nn.Module) -> dict[str, Any]:
    """Return the numbers and flags, such as an attention's scaling, that differ from `usual`'s."""
    ours = vars(module)
    return {
        name: ours.get(name)
        for name, value in vars(usual).items()
        if isinstance(value, int | float)
        and not (type(ours.get(name)) in _SCALARS and ours[name] == value)
        and not (name.startswith("_") or name in _MODES or _changes_with_length(module, name))
    }


def _summary(value: Any, reader: Reader) -> Any:
    """Summarise a tensor, a number or a collection as a JSON value. Any other object gives its class's name."""
    if isinstance(value, Tensor):
        return reader.digest(value)
    if isinstance(value, Mapping):
        return {str(key): _summary(item, reader) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_summary(item, reader) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(_summary(item, reader)) for item in value)
    return str(value) if isinstance(value, (*_SCALARS, torch.dtype)) else type(value).__qualname__
