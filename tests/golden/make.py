"""Writes the golden files that are missing. Existing ones are promises, and are never rewritten.

Run it from the repository's root: PYTHONPATH=tests python tests/golden/make.py
"""

import os
import tempfile
from pathlib import Path

import torch
from goldens import (
    GOLDEN,
    LEARNED,
    LEARNED_RUNGS,
    REFERENCE,
    RUNGS,
    STORED,
    correlated,
    frame_path,
    frames,
    learned_codec,
    learned_paths,
    open_codec,
    profile_path,
    raw_path,
)
from support import written_slot
from transformers import AutoModelForCausalLM
from zoo import build, some_tokens, tokenizer

import kvdelta
from kvdelta import KVCache, Store
from kvdelta.engines.llamacpp import archive
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress
from kvdelta.kernels.elements import FORMATS
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile


def load(dtype=torch.bfloat16):
    model = AutoModelForCausalLM.from_pretrained(GOLDEN / "model", dtype=dtype)
    model.name_or_path = "model"
    return model


def write_profiles(model):
    for path, fit in {profile_path(rung): Rung.parse(rung).fit for rung in RUNGS if profile_path(rung)}.items():
        if path.exists():
            profile.install(path)
        else:
            helper = model if fit == "small-model" else None
            digest = kvdelta.calibrate(model, fit, tokens=4096, tokenizer=tokenizer(), small_model=helper)
            profile.export(profile.by_digest(digest), path, overwrite=False)


def write_caches():
    for name, element in FORMATS.items():
        model, fp8 = (load(), element.dtype) if element.size == 1 else (load(element.dtype), None)
        if not raw_path(name).exists():
            kv = kvdelta.prefill(model, some_tokens(24), fp8=fp8)
            kv.values[1].view(torch.uint8)[0, 5] = 255  # NaNs, which escape.
            kv.save(raw_path(name))
        if not raw_path(name, REFERENCE).exists():
            kvdelta.prefill(model, some_tokens(24)[2:], fp8=fp8).save(raw_path(name, REFERENCE))


def write_frames(model):
    for dtype, rung in frames():
        if not (path := frame_path(dtype, rung)).exists():
            reference = KVCache.load(raw_path(dtype, REFERENCE)) if rung == "sibling" else None
            path.write_bytes(open_codec(rung, model).compress(KVCache.load(raw_path(dtype)), reference=reference))


def write_slot(model):
    if not (slot := GOLDEN / "slot.bin").exists():
        slot.write_bytes(written_slot(KVCache.load(raw_path("fp16")), True, True))
    if not (path := GOLDEN / "slot.kvs").exists():
        with path.open("wb") as file, tempfile.TemporaryDirectory() as scratch:
            maps = Maps()
            archive.compress(open_codec("linear", model), maps.read(slot), file, Path(scratch), maps, Progress(False))


def write_store(model):
    if (GOLDEN / "store").exists():
        return
    for index, (rung, tokens) in enumerate(STORED):
        with Store(GOLDEN / "store", open_codec(rung, model), ladder=["draft", "linear@1"]) as store:
            store.put(kvdelta.prefill(model, tokens))
            store.get(tokens).save(raw_path("bf16", f"stored-{index}"))


def write_learned():
    """Each frame has listed, new and repeated tokens, and a last layer that falls back. `layerwise` has groups."""
    LEARNED.mkdir(exist_ok=True)
    for rung in LEARNED_RUNGS:
        (saved, raw, frame), parsed = learned_paths(rung), Rung.parse(rung)
        if frame.exists():
            continue
        seen, kv = (correlated(count, layers=3, seed=count) for count in (1100, 20))
        kv.tokens[14:] = torch.tensor([400, 401, 400, 402, 401, 400])
        kv.values[2] *= 1024
        for rows in kv.attention[0].pair:
            rows[:, 14:] = rows[:, [14, 15, 14, 17, 15, 14]]
        if rung == "layerwise":
            for each in (seen, kv):
                each.layers = [each.layers[0], each.attention[1].map(lambda x: x.repeat(1, 1, 17)), each.layers[2]]
        codec = kvdelta.Codec.from_caches([seen], None, parsed.predictor, parsed.bits, keep_tokens=True)
        made = profile.by_digest(codec.profile)
        tensors = made.tensors().all()
        if rung == "layerwise":  # The wide groups' regressions would be most of this folder.
            tensors = {k: v for k, v in tensors.items() if not k.startswith(("1.reg", "2.reg", "1.lev", "2.lev"))}
        profile.export(profile.save(made.info, tensors), saved, overwrite=False)
        kv.save(raw)
        frame.write_bytes(learned_codec(rung).compress(kv))


def main():
    if not (GOLDEN / "model").exists():
        small = build("qwen3", hidden_size=32, intermediate_size=40, head_dim=8, tie_word_embeddings=True)
        small.bfloat16().save_pretrained(GOLDEN / "model")
    model = load()
    write_profiles(model)
    write_caches()
    write_frames(model)
    write_slot(model)
    write_store(model)
    write_learned()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KVDELTA_HOME"]:
        main()
