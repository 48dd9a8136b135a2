"""Tiny random models as GGUF files. llama.cpp's own converter knows only published tokenizers."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import servers
import transformers
import zoo

from benchmarks import random_ggufs
from benchmarks.random_ggufs import WIDTH, add_tokenizer, finish


def write(folder, path, kind=gguf.GGMLQuantizationType.F16):
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}[config.model_type]
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_tokenizer(writer, json.loads((Path(folder) / "tokenizer.json").read_text())["model"])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    dim = config.hidden_size // config.num_attention_heads
    for name, weights in safetensors.torch.load_file(Path(folder) / "model.safetensors").items():
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):  # Pairs become neighbours.
            weights = weights.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
        fits = weights.ndim == 2 and weights.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        stored = kind if fits else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weights.float().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=stored)
    return finish(writer, path)


# By kind: llama.cpp's architecture, its settings, and the shapes of each layer's tensors, inputs first.
_ATTEND = {"attn_q": (64, 128), "attn_k": (64, 64), "attn_v": (64, 64), "attn_output": (128, 64)}
_NORMED = {"attn_q_norm": (64,), "attn_k_norm": (64,), "post_attention_norm": (64,)}
_DELTA_NET = {"attn_qkv": (64, 96), "attn_gate": (64, 32), "ssm_conv1d": (4, 96), "ssm_dt.bias": (2,), "ssm_a.": (2,)}
_DELTA_NET |= {"ssm_beta": (64, 2), "ssm_alpha": (64, 2), "ssm_norm": (16,), "ssm_out": (32, 64)}
_LATENT = {"attn_q_a": (64, 32), "attn_q_a_norm": (32,), "attn_q_b": (32, 192), "attn_kv_a_mqa": (64, 128)}
_LATENT |= {"attn_kv_a_norm": (64,), "attn_k_b": (32, 64, 2), "attn_v_b": (64, 64, 2), "attn_output": (128, 64)}
_SSM = {"conv_kernel": 4, "inner_size": 32, "state_size": 16, "time_step_rank": 2, "group_count": 2}
KINDS = {
    "plain": ("llama", {}, [_ATTEND | {"ffn_norm": (64,)}] * 3),
    "sliding": (
        "gemma3",
        {"attention.sliding_window": 48, "attention.sliding_window_pattern": 2},
        [_ATTEND | _NORMED | {"ffn_norm": (64,), "post_ffw_norm": (64,)}] * 4,
    ),
    "hybrid": (  # With M-RoPE, on half of each head.
        "qwen35",
        {f"ssm.{name}": size for name, size in _SSM.items()}
        | {"rope.dimension_count": 32, "rope.dimension_sections": [6, 5, 5, 0], "full_attention_interval": 2},
        [_DELTA_NET | {"post_attention_norm": (64,)}, _ATTEND | _NORMED | {"attn_q": (64, 256)}] * 2,
    ),
    "latent": (
        "deepseek2",
        {"attention.key_length": 128, "attention.key_length_mla": 96, "attention.value_length_mla": 64}
        | {"attention.q_lora_rank": 32, "attention.kv_lora_rank": 64, "leading_dense_block_count": 3}
        | {"expert_feed_forward_length": 32, "expert_shared_count": 1},
        [_LATENT | {"ffn_norm": (64,)}] * 3,
    ),
}


def tiny(kind, path, seed=0, context=8192):
    """A chat model of one of `KINDS`, whose heads are wide enough for a quantised cache."""
    bpe = json.loads(zoo.tokenizer().backend_tokenizer.to_str())["model"]
    return random_ggufs.write(random_ggufs.Design(*KINDS[kind]), path, bpe, context, seed)


def projector(path):
    """A vision encoder in Gemma 3's form, for any of `KINDS`."""
    writer, chance = gguf.GGUFWriter(path, "clip"), np.random.default_rng(2)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.GEMMA3)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(64)
    writer.add_vision_patch_size(4)
    writer.add_vision_embedding_length(16)
    writer.add_vision_feed_forward_length(32)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    block = {f"attn_{name}": (16, 16) for name in ("q", "k", "v", "out")}
    block |= {"ln1": (16,), "ln2": (16,), "ffn_up": (32, 16), "ffn_down": (16, 32)}
    shapes = {f"v.blk.0.{name}": shape for name, shape in block.items()}
    shapes |= {"v.patch_embd": (16, 3, 4, 4), "v.position_embd": (256, 16)}
    for name, shape in (shapes | {"mm.soft_emb_norm": (16,), "mm.input_projection": (16, WIDTH)}).items():
        writer.add_tensor(f"{name}.weight", 0.2 * chance.standard_normal(shape, np.float32))
    return finish(writer, path)


def adapter(path, kind="plain"):
    """A LoRA for one of `KINDS` but the latent one."""
    writer, chance = gguf.GGUFWriter(path, KINDS[kind][0]), np.random.default_rng(1)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4.0)
    for name, shape in (("lora_a", (4, 64)), ("lora_b", (64, 4))):
        writer.add_tensor(
            f"blk.{int(kind == 'hybrid')}.attn_v.weight.{name}", 0.3 * chance.standard_normal(shape, np.float32)
        )
    return finish(writer, path)


def split(path, folder):
    """The shards, in order. The first has no tensors, so models of one shape have the same first shard."""
    folder.mkdir()
    options = ["--split-max-tensors", "16", "--no-tensor-first-split"]
    subprocess.run([servers.program("llama-gguf-split"), *options, path, folder / "m"], check=True, capture_output=True)
    return sorted(folder.iterdir())
