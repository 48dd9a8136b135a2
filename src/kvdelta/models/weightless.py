"""Identifying a model without holding its weights, for an engine that has its own copy of them."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from kvdelta.cache.identity import ModelInfo
from kvdelta.cache.producer.describe import describe_weights
from kvdelta.cache.producer.weights import weight_digest
from kvdelta.errors import ModelError
from kvdelta.format.digests import file_digest

_DIGEST = "kvdelta_digest"


def describe_load(load: Callable[[], Any], name: str) -> ModelInfo:
    """Return what `describe(load())` would. Each weight is hashed as it arrives, and replaced by a placeholder."""
    thread = threading.get_ident()

    def replace(module: nn.Module, key: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or hasattr(weight, _DIGEST) or threading.get_ident() != thread:
            return None
        placeholder = nn.Parameter(weight.new_zeros(()).expand(weight.shape), requires_grad=False)
        vars(placeholder).update(vars(weight), **{_DIGEST: weight_digest(weight)})
        return placeholder

    def noted(weight: Tensor) -> str:
        if not hasattr(weight, _DIGEST) or getattr(model, "hf_quantizer", None):
            raise ModelError(f"transformers may change the weights of {name} after it has read them.")
        return str(getattr(weight, _DIGEST))

    with nn.modules.module.register_module_parameter_registration_hook(replace):
        model = load()
    return describe_weights(model, name, noted)


def describe_files(path: Path, name: str) -> ModelInfo:
    """Identify a model that transformers cannot load, by the bytes of its file or of its folder's files."""
    digest = file_digest(path)
    return ModelInfo(name, "", 0, digest, digest)
