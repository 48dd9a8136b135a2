"""Chat models with random weights, as GGUF files, for architectures of which no small trained model is at hand."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

WIDTH = 64
_FEED = {"attn_norm": (WIDTH,), "ffn_gate": (WIDTH, 32), "ffn_up": (WIDTH, 32), "ffn_down": (32, WIDTH)}
# It shows tools, their calls and their results, so that each dialect's conversion matters.
_TEMPLATE = (
    "{% if tools %}<s>{{ tools | tojson }}</s>{% endif %}{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


class Design(NamedTuple):
    architecture: str  # llama.cpp's name for it.
    settings: Mapping[str, int | list[int]]
    layers: Sequence[Mapping[str, tuple[int, ...]]]  # The shapes of each layer's tensors, inputs first.


def write(design: Design, path: Path, bpe: Any, context: int, seed: int = 0) -> Path:
    """Write a model. `bpe` is the "model" of a `tokenizer.json`, whose first two tokens are <s> and </s>."""
    writer, chance = gguf.GGUFWriter(path, design.architecture), np.random.default_rng(seed)
    usual: dict[str, int | list[int]] = {
        "context_length": context,
        "embedding_length": WIDTH,
        "feed_forward_length": 32,
        "block_count": len(design.layers),
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "rope.dimension_count": 64,
        "attention.key_length": 64,
        "attention.value_length": 64,
    }
    for name, value in {**usual, **design.settings}.items():
        if isinstance(value, list):
            writer.add_array(f"{design.architecture}.{name}", value)
        else:
            writer.add_uint32(f"{design.architecture}.{name}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(_TEMPLATE)
    add_tokenizer(writer, bpe)
    words = (WIDTH, len(bpe["vocab"]))
    shapes: dict[str, tuple[int, ...]] = {"token_embd": words, "output": words, "output_norm": (WIDTH,)}
    for index, layer in enumerate(design.layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in {**_FEED, **layer}.items()}
    for name, shape in shapes.items():
        weights = chance.standard_normal(shape[::-1]) * (0.15 if len(shape) > 1 else 0.1) + (len(shape) == 1)
        full_name = name.rstrip(".") if name.endswith((".", ".bias")) else f"{name}.weight"
        writer.add_tensor(full_name, (-0.02 * weights if "ssm_a." in name else weights).astype(np.float32))
    return finish(writer, path)


def add_tokenizer(writer: gguf.GGUFWriter, bpe: Any) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    writer.add_token_list(tokens)
    # A random model's bytes are seldom UTF-8, which the server insists on. Control tokens print nothing.
    silent = [index < 2 or not token.replace("Ġ", "").replace("Ċ", "").isascii() for index, token in enumerate(tokens)]
    writer.add_token_types([gguf.TokenType.CONTROL if each else gguf.TokenType.NORMAL for each in silent])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)


def finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# Each attention layer of these two takes 1 KiB a token in f16.
_HEADS = {"attention.head_count": 4, "attention.head_count_kv": 4}
_ATTENTION = {"attn_output": (256, WIDTH)} | {f"attn_{name}": (WIDTH, 256) for name in "qkv"}
_NORMS = {f"{name}_norm": (64,) for name in ("attn_q", "attn_k", "post_attention")}


def _hybrid() -> Design:
    """Qwen3.6-27B's cache at a 16th of its size: 4 KiB a token, and 9.7 MB of state."""
    heads, dim, groups = 12, 128, 2
    inner, mixed = heads * dim, (heads + 2 * groups) * dim
    sizes = {"inner_size": inner, "state_size": dim, "time_step_rank": heads, "group_count": groups, "conv_kernel": 4}
    settings: dict[str, int | list[int]] = {f"ssm.{name}": size for name, size in sizes.items()}
    settings |= {"full_attention_interval": 4, "rope.dimension_count": 32, "rope.dimension_sections": [6, 5, 5, 0]}
    inputs = {"attn_qkv": mixed, "attn_gate": inner, "ssm_alpha": heads, "ssm_beta": heads}
    delta_net: dict[str, tuple[int, ...]] = {name: (WIDTH, size) for name, size in inputs.items()}
    delta_net |= {"ssm_a.": (heads,), "ssm_dt.bias": (heads,), "ssm_norm": (dim,), "post_attention_norm": (WIDTH,)}
    delta_net |= {"ssm_conv1d": (4, mixed), "ssm_out": (inner, WIDTH)}
    gated = {**_ATTENTION, **_NORMS, "attn_q": (WIDTH, 512)}
    return Design("qwen35", {**settings, **_HEADS}, [delta_net, delta_net, delta_net, gated] * 4)


def _sliding() -> Design:
    """Gemma's pattern: five layers with windows of 1,024 tokens, and then a full one."""
    settings = {"attention.sliding_window": 1024, "attention.sliding_window_pattern": 6, **_HEADS}
    return Design("gemma3", settings, [{**_ATTENTION, **_NORMS, "ffn_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}] * 6)


IN_PROPORTION = {"hybrid": _hybrid(), "sliding": _sliding()}
