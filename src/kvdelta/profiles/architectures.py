"""The architectures that the integer forward pass runs, and where each keeps what the pass needs.

All are pre-norm decoders with RMS norms, grouped attention and a gated SiLU MLP. To add one, add a line to the table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvdelta.errors import ModelError


class Source(NamedTuple):
    """The modules behind one product, by their paths within a decoder layer."""

    linears: tuple[str, ...]  # Their outputs are joined.
    norm: str | None = None  # The norm that comes before them.


# The integer pass's products in a decoder layer, by name.
PRODUCT_SOURCES = {
    "kv": Source(("self_attn.k_proj", "self_attn.v_proj"), "input_layernorm"),
    "q": Source(("self_attn.q_proj",), "input_layernorm"),
    "o": Source(("self_attn.o_proj",)),
    "gate_up": Source(("mlp.gate_proj", "mlp.up_proj"), "post_attention_layernorm"),
    "down": Source(("mlp.down_proj",)),
}


@dataclass(frozen=True)
class Architecture:
    """How an architecture differs from Llama."""

    head_norms: Mapping[str, str] = field(default_factory=dict)  # The modules for "key_norm" and "query_norm".
    rotates: Callable[[Any, int], bool] = lambda config, layer: True  # Whether a layer has RoPE.


# By transformers' model type.
ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": Architecture(),
    "qwen2": Architecture(),
    "qwen3": Architecture(head_norms={"key_norm": "self_attn.k_norm", "query_norm": "self_attn.q_norm"}),
    "smollm3": Architecture(rotates=lambda config, layer: bool(config.no_rope_layers[layer])),
}


def check_architecture(name: str, architecture: str, predictor: str) -> None:
    """Raise `ModelError` unless the integer pass, which `predictor` needs, can run the model `name`."""
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"The {predictor} predictor runs only the Llama family ({', '.join(ARCHITECTURES)}), and {name} is "
            f"{architecture}. The predictors `linear` and `static` work for it."
        )
