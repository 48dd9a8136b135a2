"""The zoo's Llama and Qwen2 models as GGUF files. llama.cpp's own converter knows only published tokenizers."""

import json
import subprocess
from pathlib import Path

import gguf
import safetensors.torch
import servers
import transformers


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
    _add_tokenizer(writer, json.loads((Path(folder) / "tokenizer.json").read_text())["model"])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    dim = config.hidden_size // config.num_attention_heads
    for name, weights in safetensors.torch.load_file(Path(folder) / "model.safetensors").items():
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):  # Pairs become neighbours.
            weights = weights.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
        fits = weights.ndim == 2 and weights.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        stored = kind if fits else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weights.float().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split(path, folder):
    """The shards, in order. The first has no tensors, so models of one shape have the same first shard."""
    folder.mkdir()
    options = ["--split-max-tensors", "16", "--no-tensor-first-split"]
    subprocess.run([servers.program("llama-gguf-split"), *options, path, folder / "m"], check=True, capture_output=True)
    return sorted(folder.iterdir())


def _add_tokenizer(writer, bpe):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    writer.add_token_list(tokens)
    # A random model's bytes are seldom UTF-8, which the server insists on. Control tokens print nothing.
    silent = [index < 2 or not token.replace("Ġ", "").replace("Ċ", "").isascii() for index, token in enumerate(tokens)]
    writer.add_token_types([gguf.TokenType.CONTROL if each else gguf.TokenType.NORMAL for each in silent])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)
