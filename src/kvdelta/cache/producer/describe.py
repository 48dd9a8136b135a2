"""Working out a loaded model's `ModelInfo`: the digests of weights and config that caches and profiles are tied to."""

import dataclasses
import hashlib
import json
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache.identity import ModelInfo, RopeScaling
from kvdelta.cache.producer import adapters, interference, variation
from kvdelta.cache.producer.weights import Reader
from kvdelta.errors import ModelError


def body_of(model: Any) -> Any:
    """Return the model without its output head and PEFT's outer wrappers. The adapters' layers stay in it."""
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model


# Config fields that do not affect a cache's rows.
_NO_EFFECT = re.compile(
    r".*(dtype|_token_id|dropout|pdrop)|_name_or_path|transformers_version|transformers\.js_config|architectures"
    r"|use_cache|initializer_range|id2label|label2id|task_specific_params|output_\w+|return_dict"
)


def name_of(model: Any) -> str:
    return getattr(model, "name_or_path", "") or type(model).__name__


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _settings(model: Any) -> dict[str, Any]:
    """Return the config fields that can affect a cache and are not at their defaults, and the adapters' settings.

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
    """Return how a dynamic or long RoPE's frequencies depend on the sequence's length, or None for any other RoPE.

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


def autocast_dtype(model: Any) -> str | None:
    """Return the dtype in which this thread's autocast would run the model, or None if autocast is off."""
    device = model.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return str(torch.get_autocast_dtype(device)) if is_on else None


def describe(model: Any, name: str) -> ModelInfo:
    """Return the model's `ModelInfo` as it is now.

    Every call takes a quick checksum of every weight, since a write through `.data` or NumPy leaves no other trace. The
    slower digests that go into the identity are computed again only if that checksum has changed.
    """
    if not hasattr(model, "get_input_embeddings") or model.config.is_encoder_decoder:
        raise ModelError(f"{name} is not a decoder-only transformers model. Pass one, as AutoModelForCausalLM loads.")
    reader, settings = Reader(model), _settings(model)
    active = adapters.active_weights(body_of(model), model)
    dtypes = [weights.dtype for weights in active.values()]
    checksum = _sha256([list(active), dtypes, reader.checksums(list(active.values())), settings])
    known = _described.get(model)
    if known is None or known[0] != checksum:
        known = _described[model] = checksum, _describe_parameters(model, name, reader.digest)
    return _with_variation(known[1], model, settings, reader)


def checkpoint_with_inactive_adapters(model: Any) -> str | None:
    """Return the digest of the weights with inactive adapters' included, or None if there are no such weights.

    Frames and profiles from earlier releases may name a model by this digest.
    """
    body = body_of(model)
    everything = list(body.parameters())
    if len(everything) == len(adapters.active_weights(body, model)):
        return None
    return _sha256(sorted(map(Reader(model).digest, everything)))


def describe_weights(model: Any, name: str, digest: Callable[[Tensor], str]) -> ModelInfo:
    """Return what `describe` would, for a model whose parameters are known only by their digests."""
    return _with_variation(_describe_parameters(model, name, digest), model, _settings(model), Reader(model))


def _describe_parameters(model: Any, name: str, digest: Callable[[Tensor], str]) -> ModelInfo:
    active = adapters.active_weights(body_of(model), model)
    weights = {key: digest(parameter) for key, parameter in active.items()}
    vocabulary = model.get_input_embeddings().weight.shape[0]
    checkpoint, identity = _sha256(sorted(weights.values())), _sha256([weights, _settings(model)])
    rope = rope_scaling(model, model.config.get_text_config())
    return ModelInfo(name, model.config.model_type, vocabulary, checkpoint, identity, rope)


def _with_variation(info: ModelInfo, model: Any, settings: dict[str, Any], reader: Reader) -> ModelInfo:
    """Add to `info` how the model differs from a freshly built one, and any reason to doubt its rows."""
    body = body_of(model)
    changes = variation.differences(body, model, _sha256(settings | {"adapters": None}), reader)
    if autocast := autocast_dtype(model):
        changes["autocast"] = autocast
    doubt = interference.foreign_code(model, body) or ""
    info = dataclasses.replace(info, variation=_sha256(changes) if changes else "", doubt=doubt)
    adapters.note_names(info.key, model)
    return info
