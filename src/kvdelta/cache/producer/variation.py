"""How a loaded model differs from one that is built anew from its config, apart from the values of its parameters.

A checkpoint that is loaded in the usual way has no such differences, so its key is that of its parameters and config.
Any that there are join the key: trained or rounded buffers, packed weights, replaced modules, changed attributes.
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
# A dynamic or long RoPE rewrites these as it runs. The producer's regime stands for them.
_MOVING_ROPE = ("inv_freq", "max_seq_len_cached", "attention_scaling")
_SCALARS = (bool, int, float, str)

_blueprints = Recent[dict[str, nn.Module]](8)


class _RealConstants(TorchFunctionMode):
    """Keeps tensors of one given number off the meta device. Some buffers get their value only from a constructor."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_constant = func is torch.tensor and args and isinstance(args[0], int | float)
        return func(*args, **(kwargs or {}) | ({"device": "cpu"} if is_constant else {}))


def _build_blueprint(body: Any) -> dict[str, nn.Module]:
    """The modules of a new model of the same class and config, by path. They have buffers, but no weights."""
    try:
        with torch.device("meta"), _RealConstants():
            blank = type(body)(copy.deepcopy(body.config))
        for module in blank.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_meta:
                    setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            blank.initialize_weights()  # This is how `from_pretrained` fills the buffers that a checkpoint lacks.
    except Exception as error:  # A class from outside transformers may need anything. Then every module counts.
        _log.debug("Cannot build a blank %s: %r", type(body).__name__, error)
        return {}
    return dict(blank.named_modules())


def differences(body: Any, model: Any, settings: str, reader: Reader) -> dict[str, Any]:
    """The differences as JSON values, by path. `settings` is a digest of the config."""
    key = f"{type(body)}:{settings}"
    if (blueprint := _blueprints.get(key)) is None:
        _blueprints.set(key, blueprint := _build_blueprint(body))
    found: dict[str, Any] = {}
    adapted: tuple[str, ...] = ()
    # The classes and attributes of adapters and of a checkpoint's own quantisation follow from their settings.
    is_quantised = getattr(body.config, "quantization_config", None) is not None
    for path, module, inactive in adapters.walk(body, model):
        adapted += (f"{path}.",) if adapters.is_adapter_layer(module) else ()
        usual = blueprint.get(path.replace("._orig_mod", ""))  # torch.compile wraps a module under this name.
        own = _tensors(module, usual, reader)
        if usual is not None and type(module) is type(usual):
            own |= _changed_attributes(module, usual)
        elif not (is_quantised or f"{path}.".startswith(adapted) or hasattr(module, "_orig_mod")):
            own |= {"class": type(module).__qualname__, **_attributes(module)}
        found |= {f"{path}.{name}": _summary(value, reader) for name, value in own.items() if name not in inactive}
    return found


def _moves_as_it_runs(module: nn.Module, name: str) -> bool:
    if not name.endswith(_MOVING_ROPE) or name.endswith("original_inv_freq"):
        return False
    kinds = str(getattr(module, "rope_type", ""))  # One, or one for each kind of layer.
    return "dynamic" in kinds or "longrope" in kinds


def _tensors(module: nn.Module, usual: nn.Module | None, reader: Reader) -> dict[str, Any]:
    """Its buffers that are not the usual ones, and whatever else it would save besides parameters."""
    found: dict[str, Any] = {}
    kind = type(module)
    if kind._save_to_state_dict is not nn.Module._save_to_state_dict or (
        kind.get_extra_state is not nn.Module.get_extra_state
    ):
        module._save_to_state_dict(found, "", True)
        found = {name: value for name, value in found.items() if name not in module._parameters | module._buffers}
    for name, buffer in module._buffers.items():
        if buffer is not None and not _moves_as_it_runs(module, name):
            expected = None if usual is None else usual._buffers.get(name)
            if expected is None or not _is_usual(name, reader.values(buffer), expected):
                found[name] = buffer
    return found


def _is_usual(name: str, buffer: Tensor, expected: Tensor) -> bool:
    """Whether they agree up to the rounding of a load, which keeps RoPE's frequencies in fp32 in every dtype."""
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
    """Its numbers and flags, such as an attention's scaling, that are not as its constructor set them."""
    ours = vars(module)
    return {
        name: ours.get(name)
        for name, value in vars(usual).items()
        if isinstance(value, int | float)
        and not (type(ours.get(name)) in _SCALARS and ours[name] == value)
        and not (name.startswith("_") or name in _MODES or _moves_as_it_runs(module, name))
    }


def _summary(value: Any, reader: Reader) -> Any:
    """A JSON value that stands for tensors, numbers and collections of them. Any other object goes by its class."""
    if isinstance(value, Tensor):
        return reader.digest(value)
    if isinstance(value, Mapping):
        return {str(key): _summary(item, reader) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_summary(item, reader) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(_summary(item, reader)) for item in value)
    return str(value) if isinstance(value, (*_SCALARS, torch.dtype)) else type(value).__qualname__
