"""Writes the golden files that are missing. Existing ones are promises, and are never rewritten.

Run it from the repository's root: PYTHONPATH=tests python tests/golden/make.py
"""

import os
import struct
import tempfile
from pathlib import Path

import torch
from goldens import (
    GOLDEN,
    LATER,
    LATER_RUNGS,
    LEARNED,
    LEARNED_RUNGS,
    REFERENCE,
    RUNGS,
    SEQUENTIAL,
    SEQUENTIAL_FRAMES,
    STORED,
    correlated,
    frame_path,
    frames,
    later_codec,
    later_paths,
    learned_codec,
    learned_paths,
    open_codec,
    profile_path,
    raw_path,
    sequential_codec,
    sequential_paths,
    turns,
)
from support import DTYPES, written_slot
from transformers import AutoModelForCausalLM
from zoo import build, some_tokens, tokenizer

import kvdelta
from kvdelta import Codec, Hybrid, KVCache, Rows, State, Store
from kvdelta.cache.layers import rows_of
from kvdelta.engines.llamacpp import archive
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.reference import ggml_blocks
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
    for name, dtype in DTYPES.items():
        model, fp8 = (load(), dtype) if dtype.itemsize == 1 else (load(dtype), None)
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
        kv.values[2].mul_(1024)
        for rows in kv.attention[0].pair:
            rows[:, 14:] = rows[:, [14, 15, 14, 17, 15, 14]]
        if rung == "layerwise":
            for each in (seen, kv):
                each.layers = [each.layers[0], each.layers[1].map(lambda x: x.repeat(1, 1, 17)), each.layers[2]]
        codec = kvdelta.Codec.from_caches([seen], None, parsed.predictor, parsed.bits, keep_tokens=True)
        made = profile.by_digest(codec.profile)
        tensors = made.tensors().all()
        if rung == "layerwise":  # The wide groups' regressions would be most of this folder.
            tensors = {k: v for k, v in tensors.items() if not k.startswith(("1.reg", "2.reg", "1.lev", "2.lev"))}
        profile.export(profile.save(made.info, tensors), saved, overwrite=False)
        kv.save(raw)
        frame.write_bytes(learned_codec(rung).compress(kv))


def quantised(kv):
    kinds = Ggml("q8_0", 32, True), Ggml("q4_0")
    parts = ({"keys": x.pair[0], "values": x.pair[1]} for x in kv.attention)
    blocks = (
        {n: ggml_blocks.from_floats(k, x.astype("float32")) for k, (n, x) in zip(kinds, p.items(), strict=True)}
        for p in parts
    )
    return KVCache.from_layers(kv.tokens, [rows_of(each, {}, None, kinds) for each in blocks])


def later_case(name):
    """The cache, and the digest of its profile if it needs one."""
    if name.startswith("hybrid"):
        kv = KVCache.load(raw_path("bf16"))
        first, second, third = kv.layers
        state = State({"conv_0": first.pair[0][0], "recurrent_0": second.pair[1].float(), "count": torch.arange(3)})
        window = rows_of({part: x[:, 9:] for part, x in first.parts.items()}, {}, 16)
        indexed = Rows({**third.parts, "indexer": third.pair[0][:1].half()})
        return KVCache.from_layers(kv.tokens, [state, window, None, Hybrid(second, state), indexed]), None
    if name.startswith("ggml"):
        seen, kv = (quantised(correlated(count, dim=32, seed=count)) for count in (1100, 40))
        return kv, name == "ggml-layerwise" and Codec.from_caches([seen], None, "layerwise").profile
    if name == "cut":  # Its regression would be most of this folder.
        seen, kv = (correlated(count, heads=8, dim=128, layers=1, seed=count) for count in (1100, 11))
        made = profile.by_digest(Codec.from_caches([seen], None, "linear").profile)
        tensors = {k: v for k, v in made.tensors().all().items() if not k.startswith(("0.reg", "0.lev"))}
        return kv, profile.save(made.info, tensors).digest
    small = build("smollm3", hidden_size=32, intermediate_size=40, head_dim=8, tie_word_embeddings=True)
    small.bfloat16().save_pretrained(LATER / "model")
    model = AutoModelForCausalLM.from_pretrained(LATER / "model", dtype=torch.bfloat16)
    model.name_or_path = "model"
    return kvdelta.prefill(model, some_tokens(24)), kvdelta.calibrate(
        model, "draft", tokens=4096, tokenizer=tokenizer()
    )


def write_later_frames():
    for name in LATER_RUNGS:
        saved, raw, frame = later_paths(name)
        if not frame.exists():
            kv, digest = later_case(name)
            if digest:
                profile.export(profile.by_digest(digest), saved, overwrite=False)
            kv.save(raw)
            codec = (
                Codec.on_rung(LATER.relative_to(Path.cwd()) / "model", "draft", saved) if name == "unrotated" else None
            )
            frame.write_bytes((codec or later_codec(name)).compress(kv))


def write_later_slot():
    """Of llama.cpp's version 4, with q8_0 keys and q4_0 values."""
    if (LATER / "slot.kvs").exists():
        return
    kv = KVCache.load(later_paths("ggml-static")[1])
    data = struct.pack(f"<III{len(kv)}iII", 0x67677371, 4, len(kv), *kv.tokens.tolist(), 1, len(kv))
    data += b"".join(struct.pack("<iIi", at, 1, 0) for at in range(len(kv))) + struct.pack(
        "<IIII", 0, len(kv.keys), 32, 0
    )
    for number, parts in ((8, kv.keys), (2, kv.values)):
        data += b"".join(
            struct.pack("<iQ", number, x[:, 0].nbytes) + x.transpose(0, 1).numpy().tobytes() for x in parts
        )
    (LATER / "slot.bin").write_bytes(data)
    with (LATER / "slot.kvs").open("wb") as file, tempfile.TemporaryDirectory() as scratch:
        maps = Maps()
        assert archive.compress(Codec(), maps.read(LATER / "slot.bin"), file, Path(scratch), maps, Progress(False))


def write_later_store():
    """It has checkpoints, a merged chunk, a pin, and in another namespace, a profile that it has learnt."""
    if (LATER / "store").exists():
        return
    with Store(LATER / "store", Codec("auto")) as store:
        for stop in range(16, 289, 16):
            store.put(turns(stop))
            store.flush()
        store.pin(turns(288).tokens)
    with Store(LATER / "store", Codec("auto"), namespace="learnt") as store:
        store.put(kv := correlated(4700, heads=1, dim=8))
        store.learn()
        store.remove(kv.tokens)
        store.put(kept := kv.slice(0, 40))
        kept.save(LATER / "learnt.safetensors")


def write_sequential(model):
    """The sliding cache has a repeated passage, an outlier, a long and a short chunk, and a layer that starts late."""
    SEQUENTIAL.mkdir(exist_ok=True)
    for name in SEQUENTIAL_FRAMES:
        saved, raw, frame = sequential_paths(name)
        if not saved.exists():
            if name == "steps":
                digest = kvdelta.calibrate(model, "sequential", tokens=4096, tokenizer=tokenizer())
            else:
                digest = Codec.from_caches([correlated(1100, heads=1, dim=32)], None, "sequential", 1).profile
            profile.export(profile.by_digest(digest), saved, overwrite=False)
        if frame.exists():
            continue
        kv = KVCache.load(raw_path("bf16")) if name == "steps" else correlated(265, heads=1, dim=32, seed=1)
        if name == "ggml":
            kv = quantised(kv.slice(0, 30))
        if name == "sliding":
            kv.tokens[230:260] = kv.tokens[100:130]
            kv.values[0][0, 50, 3] = 3000
            kv.layers = [kv.layers[0], rows_of({part: x[:, 220:] for part, x in kv.layers[1].parts.items()}, {}, 46)]
        kv.save(raw)
        frame.write_bytes(sequential_codec(name).compress(kv))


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
    LATER.mkdir(exist_ok=True)
    write_later_frames()
    write_later_slot()
    write_later_store()
    write_sequential(model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KVDELTA_HOME"]:
        main()
