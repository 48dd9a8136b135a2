"""The sizes of a model and of its cache, from its config or a GGUF's metadata. No weights are read."""

import math
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvdelta import arrays, extras
from kvdelta.arrays import FP16, FP32, DType
from kvdelta.cache import Shape
from kvdelta.errors import ModelError
from kvdelta.format import limits
from kvdelta.models import gguf_config
from kvdelta.models.config_file import loading


class RowLayer(NamedTuple):
    shape: Shape
    window: int | None


@dataclass(frozen=True)
class Geometry:
    rows: tuple[RowLayer, ...]  # The layers that have rows of their own.
    hidden: int
    dtype: DType
    context_limit: int | None
    weight_bytes: int
    products: int  # The multiply-adds that a token's prefill takes, attention aside.
    state_bytes: int  # The size of a sequence's recurrent and convolutional states, in fp32.

    @property
    def widest(self) -> Shape:
        return max((layer.shape for layer in self.rows), key=lambda shape: shape.channels)

    @property
    def values_per_token(self) -> int:
        return sum(layer.shape.channels for layer in self.rows)

    def raw_bytes(self, tokens: int) -> int:
        """Return the size of the rows that a cache holds after this many tokens."""
        held = (shape.channels * (min(tokens, window - 1) if window else tokens) for shape, window in self.rows)
        return sum(held) * self.dtype.itemsize


def has_no_weights(name: str) -> bool:
    """Whether `name` is a GGUF or a config file, neither of which transformers can run."""
    return gguf_config.is_gguf(name) or name.endswith(".json")


def read_geometry(name: str) -> Geometry:
    """Read the geometry of a hub id, a folder, a config.json or a GGUF."""
    geometry = _from_gguf(Path(name)) if gguf_config.is_gguf(name) else _from_config(name)
    if not geometry.rows:
        raise ModelError(f"{name} has no attention layers, so its cache does not grow. There is nothing to size.")
    if min(geometry.hidden, *(size for layer in geometry.rows for size in astuple(layer.shape))) < 1:
        raise ModelError(f"The config of {name} has an impossible size. Check its layers and heads.")
    limits.check_limit("channels in a layer", geometry.widest.channels, limits.MAX_CHANNELS)
    return geometry


def _from_config(name: str) -> Geometry:
    with extras.needed("Reading a config that is not a GGUF"):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, DynamicLayer

    with loading(f"the config of {name}", name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        text = config.get_text_config()
        limits.check_limit("layers", text.num_hidden_layers, limits.MAX_LAYERS)
        configs = getattr(text, "per_layer_config", None) or [text] * text.num_hidden_layers
        rows = tuple(
            RowLayer(_shape(configs[index]), getattr(layer, "sliding_window", None))
            for index, layer in enumerate(DynamicCache(config=config).layers)
            if isinstance(layer, DynamicLayer)
        )
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        # Experts are stacked in one tensor, and a token passes through only some of them.
        products = sum(
            each[0].numel() * text.num_experts_per_tok if each.ndim == 3 and "experts" in key else each.numel()
            for key, each in model.get_decoder().named_parameters()
            if "embed" not in key
        )
    dtype = arrays.dtype_of(getattr(text, "dtype", None) or FP32)
    context = getattr(text, "max_position_embeddings", None)
    weight_bytes, state = model.num_parameters() * dtype.itemsize, sum(map(_state_size, model.modules()))
    return Geometry(rows, text.hidden_size, dtype, context, weight_bytes, products, 4 * state)


def _state_size(module: Any) -> int:
    """Return how many values of state a module keeps for a sequence.

    A convolution keeps as many inputs as it has weights. A recurrence has a decay, `A_log`, for each head or channel.
    """
    import torch

    if isinstance(module, torch.nn.Conv1d):
        return module.weight.numel() if module.groups == module.in_channels else 0
    if (decays := getattr(module, "A_log", None)) is None:
        return 0
    sizes = ("head_k_dim", "head_v_dim") if hasattr(module, "head_k_dim") else ("head_dim", "ssm_state_size")
    return int(decays.numel() * (1 if decays.ndim > 1 else math.prod(getattr(module, size, 0) for size in sizes)))


def _shape(config: Any) -> Shape:
    if latent := getattr(config, "kv_lora_rank", None):
        return Shape(1, latent, 1, config.qk_rope_head_dim)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Shape(heads, dim, heads, getattr(config, "v_head_dim", None) or dim)


def _from_gguf(path: Path) -> Geometry:
    """Read a GGUF's geometry, for a cache in llama.cpp's default dtype, fp16."""
    with gguf_config.reading(path) as metadata:
        limits.check_limit("layers", count := metadata.get("block_count"), limits.MAX_LAYERS)
        own = range(count - (metadata.get("attention.shared_kv_layers") or 0))
        rows = tuple(filter(None, (_gguf_layer(metadata, index) for index in own)))
        shards = [metadata if shard == path else gguf_config.Metadata(shard) for shard in gguf_config.shards_of(path)]
        tensors = [tensor for shard in shards for tensor in shard.tensors]
        used = (metadata.get("expert_used_count") or 1) / (metadata.get("expert_count") or 1)
        products = sum(
            int(tensor.n_elements) * (used if "_exps" in tensor.name else 1)
            for tensor in tensors
            if tensor.name.startswith("blk.")
        )
        weight_bytes = sum(int(tensor.n_bytes) for tensor in tensors)
        hidden, context = metadata.largest("embedding_length"), metadata.get("context_length")
        inner, each = (metadata.get(f"ssm.{key}") or 0 for key in ("inner_size", "state_size"))
        convolutions = [
            tensor for tensor in tensors if tensor.name.endswith(("conv1d.weight", "shortconv.conv.weight"))
        ]
        recurrences = len({tensor.name.split(".")[1] for tensor in convolutions})
        state = sum(int(tensor.n_elements) for tensor in convolutions) + recurrences * inner * each
        return Geometry(rows, hidden, FP16, context, weight_bytes, round(products), 4 * state)


def _gguf_layer(metadata: gguf_config.Metadata, index: int) -> RowLayer | None:
    """Return a layer's rows, or None if it is recurrent. It holds every token unless the file says that it slides."""

    def own(key: str) -> Any:
        return value[index] if isinstance(value := metadata.get(key), list) else value

    if (heads := own("attention.head_count_kv")) is None:
        heads = own("attention.head_count")
    if not heads or (index + 1) % (metadata.get("full_attention_interval") or 1):
        return None
    if latent := metadata.get("attention.kv_lora_rank"):
        return RowLayer(Shape(1, latent, 1, metadata.get("rope.dimension_count")), None)
    # The pattern is a flag for each layer, or a period in which only the last layer is full.
    pattern, (key_dim, value_dim) = own("attention.sliding_window_pattern"), metadata.head_dims
    if not (pattern if isinstance(pattern, bool | None) else (index + 1) % pattern):
        return RowLayer(Shape(heads, key_dim, heads, value_dim), None)
    dims = own("attention.key_length_swa") or key_dim, own("attention.value_length_swa") or value_dim
    return RowLayer(Shape(heads, dims[0], heads, dims[1]), own("attention.sliding_window"))
