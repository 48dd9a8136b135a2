"""Working out a loaded model's `ModelInfo`: the digests of weights and config that caches and profiles are tied to."""

import hashlib
import json
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache.identity import ModelInfo, RopeScaling
from kvdelta.errors import ModelError
from kvdelta.format.digests import tensor_digest
from kvdelta.models import adapters


def body_of(model: Any) -> Any:
    """The model without its output head and PEFT's outer wrappers. It still contains the adapters' layers."""
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model


_NO_EFFECT = re.compile(
    r".*(dtype|_token_id|dropout|pdrop)|_name_or_path|transformers_version|transformers\.js_config|architectures"
    r"|use_cache|initializer_range|id2label|label2id|task_specific_params|output_\w+|return_dict"
)


def narrowest(weights: Tensor) -> Tensor:
    """The weights in the narrowest dtype that holds them exactly, so that a wider load has the same digest."""
    weights = weights.detach().cpu()
    if weights.dtype in (torch.float16, torch.float32, torch.float64):
        sample = weights.flatten()[:256]
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (sample, weights)):
                return weights.to(dtype)
    return weights


def weight_digest(weights: Tensor) -> str:
    return tensor_digest(narrowest(weights))


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _settings(model: Any) -> dict[str, Any]:
    """The config fields that can affect a cache and differ from their defaults, with the active adapters' settings.

    Defaults are left out because new releases of transformers add fields, which must not change a model's identity.
    """
    config = model.config
    try:
        defaults = type(config)().to_dict()
    except (TypeError, ValueError):  # Some composite configs have no defaults.
        defaults = {}
    settings = {k: v for k, v in config.to_dict().items() if v != defaults.get(k) and not _NO_EFFECT.fullmatch(k)}
    return {**settings, "model_type": config.model_type, "adapters": adapters.active_settings(model)}


def rope_scaling(model: Any, config: Any) -> RopeScaling | None:
    """How a dynamic or long RoPE's frequencies depend on the sequence's length, or None for any other RoPE.

    `model` may be just the rotary embedding module.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        pairs = next(len(buffer) for name, buffer in model.named_buffers() if name.endswith("inv_freq"))
        return RopeScaling(config.max_position_embeddings, pairs, factor=float(rope["factor"]))
    if rope.get("rope_type") == "longrope":
        rope_factors = tuple(
            short / long for short, long in zip(rope["short_factor"], rope["long_factor"], strict=True)
        )
        return RopeScaling(rope["original_max_position_embeddings"], len(rope_factors), long_stretch=rope_factors)
    return None


_described: weakref.WeakKeyDictionary[Any, tuple[str, ModelInfo]] = weakref.WeakKeyDictionary()


def _fingerprint(model: Any) -> str:
    """Changes when a weight is replaced or written to. A write through `.data` shows only in the sampled values."""
    marks = []
    for parameter in model.parameters():
        flat = parameter.detach().reshape(-1)
        sample = [] if flat.is_meta else flat[:: len(flat) // 61 | 1].tolist()
        marks.append((parameter.data_ptr(), parameter.is_inference() or parameter._version, hash(tuple(sample))))
    return _sha256([marks, _settings(model)])


def describe(model: Any, name: str) -> ModelInfo:
    """The model's `ModelInfo`. Hashing every weight is slow, so it is redone only if `_fingerprint` has changed."""
    if not hasattr(model, "get_input_embeddings") or model.config.is_encoder_decoder:
        raise ModelError(f"{name} is not a decoder-only transformers model. Pass one, as AutoModelForCausalLM loads.")
    fingerprint = _fingerprint(model)
    if model not in _described or _described[model][0] != fingerprint:
        if is_offloaded(model):
            raise ModelError(f"Some of {name}'s weights are offloaded. Load it whole, or use Codec.from_pretrained.")
        _described[model] = fingerprint, describe_weights(model, name, weight_digest)
    return _described[model][1]


def is_offloaded(model: Any) -> bool:
    return any(parameter.is_meta for parameter in body_of(model).parameters())


def checkpoint_with_inactive_adapters(model: Any) -> str | None:
    """The checkpoint digest with inactive adapters' weights included, or None if the model has no such weights.

    Frames and profiles from earlier releases may name a model by this digest.
    """
    body = body_of(model)
    everything = list(body.parameters())
    if len(everything) == len(adapters.active_weights(body, model)):
        return None
    return _sha256(sorted(map(weight_digest, everything)))


def describe_weights(model: Any, name: str, digest: Callable[[Tensor], str]) -> ModelInfo:
    active = adapters.active_weights(body_of(model), model)
    weights = {key: digest(parameter) for key, parameter in active.items()}
    vocabulary = model.get_input_embeddings().weight.shape[0]
    checkpoint, identity = _sha256(sorted(weights.values())), _sha256([weights, _settings(model)])
    rope = rope_scaling(model, model.config.get_text_config())
    adapters.note_names(identity, model)
    return ModelInfo(name, model.config.model_type, vocabulary, checkpoint, identity, rope)
