"""Finding hooks, patches and modes that make a model's rows depend on more than its weights and settings.

Such a model's caches cannot be identified, so stores refuse them.
"""

import functools
import inspect
from typing import Any

from torch import nn

from kvdelta.cache.producer import adapters

# These libraries' hooks move tensors, collect outputs, or apply what the model's own tensors say.
_LIBRARIES = {"kvdelta", "transformers", "kernels", "accelerate", "torch"}


def _package_of(function: Any) -> str:
    """Return the package that defines a callable's code, even if `functools.wraps` has renamed it."""
    while isinstance(function, functools.partial):
        function = function.func
    namespace = getattr(function, "__globals__", None)
    return str(namespace.get("__name__") if namespace else type(function).__module__).partition(".")[0]


@functools.cache
def _trusted_packages(kind: type) -> set[str]:
    """Return the packages that may supply a module's `forward`: the known libraries, and its own classes'."""
    return _LIBRARIES | {base.__module__.partition(".")[0] for base in kind.__mro__}


def _has_foreign_hook(hooks: dict[int, Any]) -> bool:
    return bool(hooks) and any(_package_of(hook) not in _LIBRARIES for hook in list(hooks.values()))


def foreign_code(model: Any, body: nn.Module) -> str | None:
    """Describe a hook or a replaced `forward` that runs before the cache is complete, or return None if there is none.

    Such code may change any row, at any position, and may do so only sometimes. No trial run could rule that out.
    """
    if _has_foreign_hook(nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks):
        return "every module has a global forward hook"
    for path, module in body.named_modules():
        if _has_foreign_hook(module._forward_pre_hooks) or (path and _has_foreign_hook(module._forward_hooks)):
            return f"the model has a forward hook on {path or 'its decoder'}"
        forward = vars(module).get("_old_forward", module.forward)  # accelerate's wrapper calls `_old_forward`.
        packages = {_package_of(forward), _package_of(module.forward)}
        if not packages <= _trusted_packages(type(module)):  # type: ignore[arg-type]
            return f"the `forward` of the model's {path or 'decoder'} has been replaced"
    outer = (model, model.get_base_model()) if hasattr(model, "get_base_model") else (model,)
    return (
        "the model has a forward pre-hook"
        if any(_has_foreign_hook(each._forward_pre_hooks) for each in outer)
        else None
    )


@functools.cache
def _reads_its_mode(kind: type) -> bool:
    """Whether a class's `forward`, or a method that it calls, mentions `training`, as one with dropout does."""
    names, waiting = set[str](), ["forward", "__call__"]
    while waiting:
        method = inspect.getattr_static(kind, name := waiting.pop(), None)
        if name not in names and inspect.isfunction(method) and method is not vars(nn.Module).get(name):
            waiting += getattr(inspect.unwrap(method), "__code__", method.__code__).co_names
        names.add(name)
    return "training" in names


def training_mode(model: Any, body: nn.Module) -> str | None:
    """Describe a module that is in training mode and acts on that, or return None if there is none."""
    for path, module, _ in adapters.walk(body, model):
        if module.training and _reads_its_mode(type(module)):  # type: ignore[arg-type]
            return f"the model's {path or 'decoder'} is in training mode (call `model.eval()`)"
    return None
