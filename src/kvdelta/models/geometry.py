"""A model's sizes, from its config alone."""

from dataclasses import dataclass

import torch

from kvdelta.errors import ModelError
from kvdelta.format import limits
from kvdelta.models.model import loading


@dataclass(frozen=True)
class Geometry:
    layers: int
    channels: int  # Keys and values of one token in one layer.
    head_dim: int
    hidden: int
    element_bytes: int
    context_limit: int | None
    parameters: int

    @property
    def values_per_token(self) -> int:
        return self.layers * self.channels


def read_geometry(name: str) -> Geometry:
    """`name` is a hub id, a folder or a config.json. Every layer is taken to hold every token."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with loading(f"the config of {name}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        text = config.get_text_config()
        layers, heads, hidden = text.num_hidden_layers, text.num_attention_heads, text.hidden_size
        limits.check_limit("layers", layers, limits.MAX_LAYERS)
        head_dim = getattr(text, "head_dim", None) or hidden // heads
        channels = 2 * head_dim * (getattr(text, "num_key_value_heads", None) or heads)
        if latent := getattr(text, "kv_lora_rank", None):
            channels = latent + text.qk_rope_head_dim
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
    if min(layers, channels, hidden) < 1:
        raise ModelError(f"The config of {name} has an impossible size. Check its layers and heads.")
    element_bytes = (getattr(text, "dtype", None) or torch.float32).itemsize
    return Geometry(
        layers, channels, head_dim, hidden, element_bytes, getattr(text, "max_position_embeddings", None), parameters
    )
