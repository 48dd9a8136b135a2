"""The `ModelConfig` in a transformers config. No weights are read, and no model is built."""

import contextlib
import importlib
import logging
import os
from typing import Any

import torch

from kvdelta import arrays, extras
from kvdelta.arrays import Array
from kvdelta.cache.producer.describe import rope_scaling
from kvdelta.errors import UsageError
from kvdelta.models.config_file import loading
from kvdelta.models.configs import ModelConfig

_log = logging.getLogger(__name__)


def frequency_sets(module: torch.nn.Module, config: Any) -> list[Array]:
    """Return the distinct sets of RoPE frequencies in a model, or in its rotary embeddings."""
    buffers = module.named_buffers()
    sets = [b.detach().cpu().float() for name, b in buffers if name.endswith("inv_freq") and b.ndim == 1]
    if dim := getattr(config, "rotary_dim", None):  # GPT-J and its kin keep a table of sines instead.
        sets.append(10000.0 ** -(torch.arange(0, dim, 2) / dim))
    return [arrays.of(s) for i, s in enumerate(sets) if not any(torch.equal(s, other) for other in sets[:i])]


def from_transformers(config: Any) -> ModelConfig:
    """Read a transformers config, or the hub id, folder or file of one."""
    with extras.needed("Reading a config that is not a GGUF"):
        from transformers import AutoConfig, PreTrainedConfig

    if isinstance(config, str | os.PathLike):
        name = os.path.expanduser(config)  # noqa: PTH111
        with loading(f"the config of {config}", name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not isinstance(config, PreTrainedConfig):
        raise UsageError(
            f"The config is a {type(config).__name__}. Give a transformers config, its path or hub id, or a GGUF."
        )
    text = config.get_text_config()
    rotaries = _rotary_embeddings(text)
    hidden, heads = _size(text, "hidden_size"), _size(text, "num_attention_heads")
    dim = _size(text, "head_dim") or (hidden // heads if hidden and heads else None)
    return ModelConfig(
        config.name_or_path or "",
        config.model_type,
        hidden,
        (dim, _size(text, "v_head_dim") or dim) if dim else None,
        tuple(frequency_sets(torch.nn.ModuleList(rotaries), text)),
        rope_scaling(rotaries[0], text) if rotaries else None,
    )


def _size(config: Any, name: str) -> int | None:
    """Return one of a config's sizes, or None if it is absent or differs from layer to layer."""
    with contextlib.suppress(Exception):  # transformers has an error of its own for the second case.
        if isinstance(size := getattr(config, name), int) and size > 0:
            return size
    return None


def _rotary_embeddings(config: Any) -> list[torch.nn.Module]:
    """Build the architecture's own RoPE modules, which know its scaling and its kinds of layer."""
    try:
        modeling = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        return []
    found = []
    for name, kind in vars(modeling).items():
        if name.endswith("RotaryEmbedding") and "Vision" not in name:
            try:
                found.append(kind(config))
            except Exception as error:  # It is another modality's, which needs another config.
                _log.debug("%s does not take the text model's config, and is passed over. %r", name, error)
    return found
