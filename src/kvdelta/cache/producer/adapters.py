"""A model's modules and weights as they take part in a forward pass: without the PEFT adapters that are inactive."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from kvdelta.cache.identity import ACTIVE_ADAPTERS

_WRAPPED = ("base_layer", "original_module")  # Where PEFT's layers and its `modules_to_save` keep what they replace.


def note_names(identity: str, model: Any) -> None:
    """Remember a model's active adapters, so that a store can name them when it explains a miss."""
    loaded = set(getattr(model, "peft_config", ()))
    layers = (module for _, module, _ in walk(model, model) if is_adapter_layer(module))
    ACTIVE_ADAPTERS.set(identity, sorted({name for layer in layers for name in loaded - _inactive(layer, loaded)}))


def is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(module, "adapter_layer_names")


def _inactive(layer: Any, loaded: set[str]) -> set[str]:
    """Return the `loaded` adapters that this layer does not apply. A merged one applies even if disabled."""
    applied = [] if layer.disable_adapters else layer.active_adapters
    return loaded - {*applied, *layer.merged_adapters}


def _unwrapped(module: Any, loaded: set[str]) -> Any:
    """Return the module that an idle adapter layer wraps. Any other module is returned as it is."""
    if not is_adapter_layer(module):
        return module
    layer = module._modules.get("token_adapter", module)  # PEFT's trainable-token wrapper delegates to this.
    held = {key for name in layer.adapter_layer_names for key in operator.attrgetter(name)(layer)}
    # Some methods file weights under keys that are not adapters' names. Those count as active unless all are off.
    idle = (layer.disable_adapters and not layer.merged_adapters) or (held and held <= _inactive(layer, loaded))
    inner = next((layer._modules[name] for name in _WRAPPED if name in layer._modules), None)
    return _unwrapped(inner, loaded) if idle and inner is not None else module


def walk(root: nn.Module, model: Any) -> Iterator[tuple[str, nn.Module, set[str]]]:
    """Yield each module's path, the module, and the names of inactive adapters that it may have entries for.

    This is `named_modules` as if the model's inactive adapters had never been loaded.
    """
    loaded, seen = set(getattr(model, "peft_config", ())), set[nn.Module]()

    def visit(path: str, module: Any, inactive: set[str]) -> Iterator[tuple[str, nn.Module, set[str]]]:
        if (module := _unwrapped(module, loaded)) in seen:
            return
        seen.add(module)
        if is_adapter := is_adapter_layer(module):
            inactive = _inactive(module, loaded)
        yield path, module, inactive
        for name, child in module._modules.items():
            if child is not None and (is_adapter or name not in inactive):
                is_mapping = isinstance(child, nn.ModuleDict | nn.ParameterDict)
                by_adapter = is_adapter and is_mapping and name not in _WRAPPED
                yield from visit(_join(path, name), child, inactive if by_adapter else set())

    return visit("", root, set())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def active_weights(body: nn.Module, model: Any) -> dict[str, Tensor]:
    """Return the weights of `body`, named as if the model's inactive adapters had never been loaded."""
    found: dict[Tensor, str] = {}
    for path, module, inactive in walk(body, model):
        for name, weights in module.named_parameters(recurse=False):
            if is_adapter_layer(module) or name not in inactive:
                found.setdefault(weights, _join(path, name))  # A tied weight goes by its first name.
    return {name: weights for weights, name in found.items()}


def active_settings(model: Any) -> dict[str, list[Any]]:
    """Return, for each layer that applies an adapter, the settings that affect its output."""
    settings = {}
    for path, module, inactive in walk(model, model):
        if is_adapter_layer(module):
            scaling = getattr(module, "scaling", None)
            if isinstance(scaling, dict):
                scaling = {name: factor for name, factor in scaling.items() if name not in inactive}
            settings[path] = [scaling, module.active_adapters, module.disable_adapters]
    return settings
