"""Which models count as the same: for a store's key, and for decoding."""

import copy
import shutil

import accelerate
import peft
import pytest
import torch
import zoo as zoo_module
from goldens import GOLDEN
from zoo import some_tokens

import kvdelta
from kvdelta import Codec, ModelError, Store
from kvdelta.io import files
from kvdelta.models import prefill
from kvdelta.models.model import Model, load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = some_tokens(40)
FP8 = torch.float8_e4m3fn


def info(model):
    return Model.wrap(model).info


def lora(targets=("k_proj", "v_proj"), **options):
    return peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False, **options)


ADAPTERS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "embedding": lambda: lora(["embed_tokens", "q_proj"]),
    "modules_to_save": lambda: lora(modules_to_save=["input_layernorm", "lm_head"]),
    "tokens": lambda: lora(trainable_token_indices=[3, 4]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
}


def golden():
    return load_model(str(GOLDEN / "model"))


def adapted(kind="lora"):
    """Its adapter's weights do not depend on torch's random numbers."""
    model = peft.get_peft_model(golden(), ADAPTERS[kind]()).eval()
    for name, weights in model.named_parameters():
        if "default" in name:
            weights.data.copy_((torch.arange(weights.numel()) % 7 - 2).view(weights.shape) / 16)
    return model


# What `prefill` records.


@pytest.mark.parametrize("fp8", [None, FP8])
@pytest.mark.parametrize("change", ["adapter", "rope", "weights"])
def test_another_models_prefill_is_not_filed_under_the_codecs(change, fp8):
    model = adapted() if change == "adapter" else golden()
    if change == "rope":
        rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
        model = type(model).from_pretrained(GOLDEN / "model", rope_parameters=rope)
    if change == "weights":
        model.model.layers[0].self_attn.k_proj.weight.data[0, 1] += 1
    store, kv = (
        Store("memory://", Codec.from_pretrained(GOLDEN / "model", "static")),
        kvdelta.prefill(model, TOKENS, fp8=fp8),
    )
    store.put(kv)
    store.put(Codec().decompress(Codec().compress(kv)))
    assert store.get(TOKENS) is None and store.get(TOKENS, producer=kv.producer).same_bits(kv)
    assert kv.producer == Codec.from_model(model, "static").producer(kv.dtype, len(kv))


@pytest.mark.parametrize(("name", "regime"), [("dynamic", "dynamic:200"), ("longrope", "long")])
@pytest.mark.parametrize("fp8", [None, FP8])
def test_a_prefill_is_in_the_rope_regime_that_it_records(zoo, name, regime, fp8):
    model = load_model(zoo.folder(name))
    short, first, _, again = (kvdelta.prefill(model, some_tokens(n), fp8=fp8) for n in (100, 200, 300, 200))
    assert (short.producer.rope, again.producer.rope) == ("", regime) and again.same_bits(first)


def test_the_prefill_that_is_timed_does_not_identify_the_model(zoo, monkeypatch):
    expected = zoo.cache(40)
    monkeypatch.delattr("kvdelta.models.model.describe")
    assert prefill.compute(zoo.model(), TOKENS).same_bits(expected)


def test_an_offloaded_model_can_be_prefilled():
    model = golden()
    kv = kvdelta.prefill(model, TOKENS)
    accelerate.cpu_offload(model.model.layers[1], "cpu")
    offloaded = kvdelta.prefill(model, TOKENS)
    assert offloaded.same_bits(kv) and offloaded.producer == kv.producer


# A checkpoint that is loaded in another dtype.


@pytest.fixture
def folder(tmp_path, new_home):
    """A bf16 checkpoint with weights that fp16 rounds, on a machine with no profiles."""
    new_home()
    model = zoo_module.build("llama").bfloat16()
    for weights in (model.get_input_embeddings().weight, model.model.layers[0].self_attn.k_proj.weight):
        weights.data[5, 0] = 1e-7
    model.save_pretrained(tmp_path / "model")
    zoo_module.tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize("rung", ["static", "linear", "draft", "replay"])
@pytest.mark.parametrize("writer", ["fp16", "stored"])
def test_a_checkpoint_in_another_dtype_shares_frames_and_profiles(folder, rung, writer):
    half = load_model(folder, torch.float16)
    assert info(half).checkpoint != Model(folder).info.checkpoint
    ours, theirs = (half, folder) if writer == "fp16" else (folder, half)
    digest = None if rung == "static" else kvdelta.calibrate(ours, rung, tokens=4096, progress=False)
    kv = kvdelta.prefill(Model.of(ours).loaded, TOKENS)
    blob = Codec.on_rung(ours, rung).compress(kv)
    for reader in (Codec, lambda: Codec.on_rung(theirs, "static"), lambda: Codec.on_rung(theirs, rung, digest)):
        shutil.rmtree(files.cache_folder(), ignore_errors=True)
        assert reader().decompress(blob).same_bits(kv)
    codec = Codec.on_rung(theirs, rung)
    assert codec.profile == digest and codec.decompress(codec.compress(kv)).same_bits(kv)


@pytest.mark.parametrize("declared", ["float32", "float16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_an_fp32_checkpoint_is_recognised_in_every_dtype(tmp_path, declared, dtype):
    zoo_module.build("llama").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("float32", declared))
    model = load_model(str(tmp_path), dtype)
    kv = kvdelta.prefill(model, TOKENS)
    assert Codec.on_rung(tmp_path, "static").decompress(Codec.on_rung(model, "static").compress(kv)).same_bits(kv)


def test_other_weights_are_refused_in_any_dtype_and_the_search_is_remembered(folder, monkeypatch):
    half, changed = load_model(folder, torch.float16), load_model(folder, torch.float16)
    changed.model.norm.weight.data[0] += 1
    kv = kvdelta.prefill(half, TOKENS)
    blobs = [Codec.on_rung(model, "static").compress(kv) for model in (half, folder, changed)]
    for _ in range(2):
        for reader, blob in ((changed, blobs[0]), (changed, blobs[1]), (half, blobs[2]), (folder, blobs[2])):
            with pytest.raises(ModelError, match="Wrong model"):
                Codec.on_rung(reader, "static").decompress(blob)
        assert Codec.on_rung(folder, "static").decompress(blobs[0]).same_bits(kv)
        monkeypatch.setattr("kvdelta.models.model.load_model", lambda *_: pytest.fail("the model was loaded again"))


def test_a_prefill_in_another_dtype_is_found_only_in_that_dtype(folder):
    half, codec = load_model(folder, torch.float16), Codec.from_pretrained(folder, "static")
    store, kv = Store("memory://", codec), kvdelta.prefill(half, TOKENS)
    store.put(kv)
    store.put(kvdelta.prefill(copy.deepcopy(half).float(), TOKENS))  # fp32 rows, but of rounded weights.
    assert store.get(TOKENS).same_bits(kv)
    assert not any(store.get(TOKENS, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    for writer in (codec, Codec.from_model(half, "static")):
        assert codec.decompress(writer.compress(kv, start=10), prefix=kv.prefix(10)).same_bits(kv)


# Adapters.

KEYS = {
    None: ("a2b3f3c07595", "17a35e29428f"),
    "lora": ("e8719cb3fde3", "13e1143dab38"),
    "dora": ("cbb24a5de9a1", "2f9494b86115"),
    "embedding": ("1b07cdf0e657", "f1f318accc31"),
    "modules_to_save": ("81e7df0c609d", "5cf721ef6d2c"),
    "tokens": ("efc1d7f163d8", "6fda46b520a7"),
    "ia3": ("dad00f0bf110", "0007586212a0"),
}


@pytest.mark.parametrize("kind", [None, *ADAPTERS])
def test_the_keys_in_existing_stores_never_change(kind):
    found = info(adapted(kind) if kind else golden())
    assert (found.checkpoint[:12], found.identity[:12]) == KEYS[kind]


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_disabled_adapter_leaves_the_base_model(kind):
    model, base = adapted(kind), kvdelta.prefill(golden(), TOKENS)
    enabled = info(model)
    with model.disable_adapter():
        assert info(model) == info(golden()) and kvdelta.prefill(model, TOKENS).same_bits(base)
    assert info(model) == enabled and enabled.identity != base.producer.identity


@pytest.mark.parametrize("first", ["lora", "dora", "modules_to_save"])
@pytest.mark.parametrize("second", ["lora", "dora", "embedding", "modules_to_save"])
def test_a_second_adapter_counts_only_when_it_is_active(first, second):
    model = adapted(first)
    alone, kv = info(model), kvdelta.prefill(model, TOKENS)
    model.add_adapter("second", ADAPTERS[second]())
    assert info(model) == alone and kvdelta.prefill(model, TOKENS).same_bits(kv)
    model.set_adapter("second")
    assert info(model).identity not in (alone.identity, info(golden()).identity)
    model.set_adapter("default")
    assert info(model) == alone


def test_a_merged_adapter_that_is_disabled_is_not_taken_for_the_merged_weights():
    """PEFT unmerges it in the next forward pass."""
    model, plain = adapted(), adapted().merge_and_unload()
    model.merge_adapter()
    merged = info(model).identity
    with model.disable_adapter():
        assert len({merged, info(model).identity, info(plain).identity, info(golden()).identity}) == 4


@pytest.mark.parametrize("kind", ["lora", "modules_to_save"])
def test_transformers_own_adapters(kind, tmp_path):
    adapted(kind).save_pretrained(tmp_path)
    model = golden()
    model.load_adapter(str(tmp_path), "first")
    alone = info(model)
    model.load_adapter(str(tmp_path), "second")
    model.set_adapter("first")
    assert info(model) == alone != info(golden())
    model.disable_adapters()
    assert info(model) == info(golden())
    assert kvdelta.prefill(model, TOKENS).same_bits(kvdelta.prefill(golden(), TOKENS))


def test_a_codec_of_an_adapted_model_reads_the_base_models_chunks_while_it_is_disabled(tmp_path):
    model, kv = adapted(), kvdelta.prefill(golden(), TOKENS)
    Store(tmp_path, Codec.from_model(golden(), "static")).put(kv)
    store = Store(tmp_path, Codec.from_model(model, "static"))
    assert store.get(TOKENS) is None
    with model.disable_adapter():
        assert store.get(TOKENS).same_bits(kv)


def test_frames_that_name_inactive_adapters_weights_still_decode():
    model = adapted()
    kv = kvdelta.prefill(model, TOKENS)
    blob = Codec.from_model(model, "static").compress(kv)  # Its checkpoint is the digest of every weight.
    with model.disable_adapter():
        assert Codec.from_model(model, "static").decompress(blob).same_bits(kv)
