"""Tiny models with random weights, in real architectures, saved as users' folders are."""

import functools
from importlib import resources

import tokenizers
import torch
import transformers

import kvdelta
from kvdelta.predictors.rung import Rung

VOCABULARY = 320
PROSE = (resources.files("kvdelta.fitting") / "text" / "prose.txt").read_text(encoding="utf-8")

_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
_BASE = {
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_MIXED = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **settings}}


LLAMA_FAMILY = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "linear-rope": ("llama", {**_rope("linear", factor=4.0), "attention_bias": True, "mlp_bias": True}),
    "yarn": ("llama", _rope("yarn", factor=16.0, original_max_position_embeddings=128)),
    "dynamic": ("llama", {**_rope("dynamic", factor=4.0), "max_position_embeddings": 128}),
    "longrope": (
        "llama",
        _rope(
            "longrope", factor=16.0, short_factor=[1.0] * 8, long_factor=[3.0] * 8, original_max_position_embeddings=128
        ),
    ),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **_MIXED}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1]}),
}
OTHERS = {
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {"ffn_dim": 100, "word_embed_proj_dim": 64}),
    "gpt_neox": ("gpt_neox", {}),  # Partial RoPE.
    "gptj": ("gptj", {"rotary_dim": 8}),  # Interleaved pairs.
    "cohere": ("cohere", {}),
    "gemma3": ("gemma3_text", {"head_dim": 16, **_MIXED}),  # A RoPE for each kind of layer.
    "deepseek": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "kv_lora_rank": 24,
            "q_lora_rank": 24,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 16,
            "v_head_dim": 12,
        },
    ),  # Keys and values of different widths.
    "gemma4": (
        "gemma4_text",
        {
            "head_dim": 16,
            "global_head_dim": 32,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "sliding_window": 40,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
        },
    ),  # Widths that differ by layer, and layers that share rows.
}
_EXPERTS = {
    "num_experts": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "intermediate_size": 32,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "num_hidden_layers": 4,
    "head_dim": 16,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
_LATENT = OTHERS["deepseek"][1]
_PARTIAL_MROPE = _rope("default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
# What else people run, by transformers' model type. docs/models.md has a row for each.
MODERN = {
    "qwen3_5_text": {**_DELTA_NET, **_PARTIAL_MROPE},
    "qwen3_next": {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "olmo_hybrid": {"num_hidden_layers": 4},
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "mlp", "attention", "mamba"],
        **{"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 1},
        "chunk_size": 16,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"], **_MAMBA2, **_EXPERTS},
    "bamba": {"attn_layer_indices": [1], **_MAMBA2},
    "falcon_h1": {"mamba_d_ssm": 128, "head_dim": 16, **_MAMBA2},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 16},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "use_mamba_kernels": False, **_EXPERTS},
    "falcon_mamba": {},
    "gpt_oss": {"head_dim": 16, "max_position_embeddings": 131072, **_MIXED, **_EXPERTS},
    "olmo3": _MIXED,
    "llama4_text": {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "intermediate_size_mlp": 32,
        "attention_chunk_size": 40,
        **_EXPERTS,
    },
    "qwen3_moe": {"head_dim": 16, **_EXPERTS},
    "phi3": {"original_max_position_embeddings": 2048},
    "glm_moe_dsa": {**_LATENT, "index_topk": 1024, "index_head_dim": 16, "index_n_heads": 2},
    "deepseek_v4": {
        "head_dim": 16,
        "sliding_window": 40,
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 16,
        "intermediate_size": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "index_head_dim": 16,
        "index_n_heads": 2,
    },
}
UNRESUMABLE = {"recurrent_gemma": {"lru_width": 64}, "rwkv": {}, "minimax": {"head_dim": 16, **_EXPERTS}}
_ALL = {
    **{kind: (kind, settings) for kind, settings in (MODERN | UNRESUMABLE).items()},
    **LLAMA_FAMILY,
    **OTHERS,
    "other-llama": ("llama", {}),
    "small-llama": ("llama", {"hidden_size": 32, "num_hidden_layers": 2}),
    "recurrent": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
}


@functools.cache
def tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([PROSE], VOCABULARY, special_tokens=["<s>", "</s>"], show_progress=False)
    wrapped = tokenizers.Tokenizer.from_str(bpe.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=wrapped, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def build(name, **changes):
    kind, settings = _ALL[name]
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        kind, **{**_BASE, **ids, "initializer_range": 0.1, **settings, **changes}
    )
    with torch.random.fork_rng():
        torch.manual_seed(sum(name.encode()))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Biases of zero and gains of one would hide their being ignored.
                parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def model_type(name):
    return _ALL[name][0]


def some_tokens(count, seed=1):
    return torch.randint(2, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))


class Zoo:
    def __init__(self, root):
        self._root, self._models, self._profiles = root, {}, {}

    def folder(self, name):
        folder = self._root / name
        if not folder.exists():
            build(name).bfloat16().save_pretrained(folder)
            tokenizer().save_pretrained(folder)
        return str(folder)

    def model(self, name="llama", dtype=torch.bfloat16):
        if (name, dtype) not in self._models:
            self._models[name, dtype] = transformers.AutoModelForCausalLM.from_pretrained(
                self.folder(name), dtype=dtype
            )
        return self._models[name, dtype]

    def cache(self, count, name="llama", dtype=torch.bfloat16, seed=1):
        fp8 = dtype if dtype.itemsize == 1 else None
        return kvdelta.prefill(self.model(name, torch.bfloat16 if fp8 else dtype), some_tokens(count, seed), fp8=fp8)

    def codec(self, rung, name="llama"):
        """A new codec each time, so that it reads the environment again."""
        fit = Rung.parse(rung).fit
        helper = self.folder("small-llama") if fit == "small-model" else None
        if fit and (name, fit) not in self._profiles:
            self._profiles[name, fit] = kvdelta.calibrate(
                self.folder(name), fit, tokens=6144, small_model=helper, progress=False
            )
        return kvdelta.Codec.on_rung(self.folder(name), rung, small_model=helper)
