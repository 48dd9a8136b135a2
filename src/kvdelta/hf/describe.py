"""Working out a loaded model's `ModelInfo`."""

import hashlib
import json
import re
from typing import Any

import torch
from torch import Tensor

from kvdelta.digests import tensor_digest
from kvdelta.errors import ModelError
from kvdelta.identity import ModelInfo, RopeScaling

_NO_EFFECT = re.compile(
    r".*(dtype|_token_id|dropout|pdrop)|_name_or_path|transformers_version|transformers\.js_config|architectures"
    r"|use_cache|initializer_range|id2label|label2id|task_specific_params|output_\w+|return_dict"
)


def narrowest(weights: Tensor) -> Tensor:
    """The same values in the first dtype that holds them, so that the dtype that a model was loaded in is no matter."""
    weights = weights.detach().cpu()
    if weights.dtype in (torch.float16, torch.float32, torch.float64):
        sample = weights.flatten()[:256]
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (sample, weights)):
                return weights.to(dtype)
    return weights


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _settings(model: Any) -> dict[str, Any]:
    """The config's departures from its class's defaults, which new releases of transformers add to."""
    config = model.config
    try:
        defaults = type(config)().to_dict()
    except (TypeError, ValueError):  # Some composite configs have no defaults.
        defaults = {}
    settings = {k: v for k, v in config.to_dict().items() if v != defaults.get(k) and not _NO_EFFECT.fullmatch(k)}
    adapters = {
        name: [getattr(module, field, None) for field in ("scaling", "active_adapters", "disable_adapters")]
        for name, module in model.named_modules()
        if hasattr(module, "adapter_layer_names")
    }
    return {**settings, "model_type": config.model_type, "adapters": adapters}


def _rope_scaling(model: Any) -> RopeScaling | None:
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        pairs = next(len(buffer) for name, buffer in model.named_buffers() if name.endswith("inv_freq"))
        return RopeScaling(config.max_position_embeddings, pairs, factor=float(rope["factor"]))
    if rope.get("rope_type") == "longrope":
        stretch = tuple(short / long for short, long in zip(rope["short_factor"], rope["long_factor"], strict=True))
        return RopeScaling(rope["original_max_position_embeddings"], len(stretch), long_stretch=stretch)
    return None


def describe(model: Any, name: str) -> ModelInfo:
    if not hasattr(model, "get_input_embeddings") or model.config.is_encoder_decoder:
        raise ModelError(
            f"{name} is not a decoder-only transformers model. Pass one, such as AutoModelForCausalLM loads."
        )
    body = model.base_model
    if any(parameter.is_meta for parameter in body.parameters()):
        raise ModelError(f"Some of {name}'s weights are offloaded. Load it whole, or use Codec.from_pretrained.")
    weights = {key: tensor_digest(narrowest(parameter)) for key, parameter in body.named_parameters()}
    vocabulary = model.get_input_embeddings().weight.shape[0]
    checkpoint, identity = _sha256(sorted(weights.values())), _sha256([weights, _settings(model)])
    return ModelInfo(name, model.config.model_type, vocabulary, checkpoint, identity, _rope_scaling(model))
