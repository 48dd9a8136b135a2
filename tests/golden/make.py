"""Writes the golden files that are missing. Existing ones are promises, and are never rewritten.

Run it from the repository's root: PYTHONPATH=tests python tests/golden/make.py
"""

import os
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from zoo import build, some_tokens, tokenizer

import kvdelta
from kvdelta import profile
from kvdelta.kernels.words import FORMATS

HERE = Path(__file__).resolve().parent
RUNGS = {"static": {}, "linear": {}, "draft": {}, "draft-window": {"window": 8}, "small-model": {}}


def main():
    if not (HERE / "model").exists():
        small = build("qwen3", hidden_size=32, intermediate_size=40, head_dim=8, tie_word_embeddings=True)
        small.bfloat16().save_pretrained(HERE / "model")
    model = AutoModelForCausalLM.from_pretrained(HERE / "model")
    model.name_or_path = "model"
    for predictor in ("linear", "draft", "small-model"):
        if not (path := HERE / f"{predictor}.profile").exists():
            helper = model if predictor == "small-model" else None
            digest = kvdelta.calibrate(model, predictor, tokens=4096, tokenizer=tokenizer(), small_model=helper)
            profile.export(profile.by_digest(digest), path, overwrite=False)
    for name, word in FORMATS.items():
        if not (raw := HERE / f"{name}.safetensors").exists():
            source = model if word.size == 1 else AutoModelForCausalLM.from_pretrained(HERE / "model", dtype=word.dtype)
            kv = kvdelta.prefill(source, some_tokens(24), fp8=word.dtype if word.size == 1 else None)
            kv.values[1].view(torch.uint8)[0, 5] = 255  # NaNs, which escape.
            kv.save(raw)
        for rung, options in RUNGS.items():
            if not (path := HERE / f"{name}.{rung}.kvd").exists():
                predictor = rung.removesuffix("-window")
                chosen = None if rung == "static" else HERE / f"{predictor}.profile"
                codec = kvdelta.Codec.from_model(model, predictor, profile=chosen, **options)
                path.write_bytes(codec.compress(kvdelta.KVCache.load(raw)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KVDELTA_HOME"]:
        main()
