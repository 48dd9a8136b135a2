"""A store never serves a model rows that it did not compute, whatever has been done to the model."""

import contextlib
import copy
import functools
import shutil

import accelerate
import peft
import pytest
import torch
import torch.nn.utils.prune
import transformers
from goldens import GOLDEN, STORED
from transformers.models.llama import modeling_llama
from zoo import LLAMA_FAMILY, MODERN, OTHERS, build, some_tokens

import kvdelta
from kvdelta import CacheError, Codec, CompressedCache, KVCache, ModelError, Store, StoreWarning
from kvdelta.cache.producer import weights
from kvdelta.format import records
from kvdelta.models import prefill
from kvdelta.models.model import Model, load_model
from kvdelta.profiles import profile

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::DeprecationWarning")

IDS = some_tokens(60)
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
DETAILED = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
both_caches = pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])


def info(model):
    return Model.wrap(model).info


def reused_rightly(model, store, ids=IDS, tolerance=1e-4, **options):
    """How many tokens `generate` reuses. Its logits must be plain transformers'."""
    torch.manual_seed(1)
    expected = model.generate(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None], **DETAILED)
    torch.manual_seed(1)
    result = kvdelta.generate(model, store, ids, **DETAILED, **options)
    torch.testing.assert_close(result.output.logits[0], expected.logits[0], atol=tolerance, rtol=0)
    return result.reused_tokens


def run(model, ids, cache=None):
    """As a user fills a cache, in the model's present mode."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    with torch.no_grad():
        model(input_ids=ids[None], **{prefill.cache_argument(): cache})
    return cache


def with_lora(**options):
    config = peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(build("llama"), config)


def tuned(name="llama"):
    """It differs in its second layer alone."""
    model = build(name)
    for each in list(model.base_model.layers[1].parameters()):
        each.data.mul_(1.2)
    return model


# An ordinary model keeps its key.


@pytest.mark.parametrize("name", [*LLAMA_FAMILY, *OTHERS, *MODERN])
def test_an_ordinary_models_key_is_its_identity_before_and_after_use(zoo, name):
    """Its identity is all that released stores know it by."""
    model = load_model(zoo.folder(name))
    before = info(model)
    assert all(info(load_model(zoo.folder(name), x)).variation == "" for x in (torch.float16, torch.float32))
    model.generate(some_tokens(140)[None], output_hidden_states=True, return_dict_in_generate=True, **GREEDY)
    assert before.key == before.identity and info(model) == before


def test_buffers_that_only_a_constructor_sets_are_ordinary_too():
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "pad_token_id": 1}
    model = transformers.ApertusForCausalLM(transformers.ApertusConfig(**sizes))
    assert not info(model).variation
    model.model.layers[0].mlp.act_fn.beta += 1
    assert info(model).variation


@pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
@pytest.mark.parametrize("load", ["plain", "offloaded", "disabled adapter"])
def test_the_released_store_still_hits(tmp_path, new_home, load):
    new_home()
    model, tokens = load_model(str(GOLDEN / "model")), STORED[1][1]
    if load == "offloaded":
        accelerate.cpu_offload(model.model.layers[1], "cpu")
    if load == "disabled adapter":
        model.add_adapter(peft.LoraConfig(init_lora_weights=False))
        model.disable_adapters()
    codec = Codec.on_rung(GOLDEN / "model" if load == "offloaded" else model, "static")
    with Store(shutil.copytree(GOLDEN / "store", tmp_path / "store"), codec) as store:
        assert len(store.get(tokens)) == len(tokens)
        assert kvdelta.generate(model, store, [*tokens, 5], **GREEDY).reused_tokens == len(tokens)


# Changes that a key can stand for.


class Steered(torch.nn.Module):
    def __init__(self, inner, strength):
        super().__init__()
        self.inner, self.directions = inner, [torch.full((64,), strength)]

    def forward(self, x):
        return self.inner(x) + self.directions[0]


def edit_one_weight(model, amount):
    model.model.embed_tokens.weight.data[IDS[30], 7] += amount


def edit_through_numpy(model, amount):
    model.model.layers[1].mlp.up_proj.weight.detach().numpy()[17, 3] += amount


def edit_frequencies(model, amount):
    model.model.rotary_emb.inv_freq[-1] *= 1 + amount


def edit_attribute(model, amount):
    model.model.layers[1].self_attn.scaling *= 1 + amount


def replace_activation(model, amount):
    model.model.layers[0].mlp.act_fn = torch.nn.LeakyReLU(amount / 4)


def wrap_module(model, amount):
    model.model.layers[0].mlp = Steered(model.model.layers[0].mlp, amount)


def prune(model, amount):
    torch.nn.utils.prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", amount / 4)


@both_caches
@pytest.mark.parametrize(
    "change",
    [edit_one_weight, edit_through_numpy, edit_frequencies, edit_attribute, replace_activation, wrap_module, prune],
)
def test_a_changed_model_has_caches_of_its_own(change, compressed):
    store, models = Store("memory://", Codec("fast")), [build("llama") for _ in range(3)]
    attempt = functools.partial(reused_rightly, store=store, compressed=compressed)
    for model, amount in zip(models[1:], (1.0, 2.0), strict=True):
        info(model)  # What is remembered of it must not hide the change.
        change(model, amount)
    assert [attempt(model) for model in models * 2] == [0, 0, 0, 59, 59, 59]


def test_a_trained_buffer_counts_in_memory_and_in_files(tmp_path):
    keys = []
    for bias in (0.0, 0.5, 1.0):
        model = build(
            "deepseek",
            first_k_dense_replace=0,
            n_routed_experts=4,
            num_experts_per_tok=1,
            n_group=1,
            topk_group=1,
            moe_intermediate_size=8,
        )
        model.model.layers[1].mlp.gate.e_score_correction_bias[2] = bias
        model.save_pretrained(folder := tmp_path / str(bias))
        keys.append(info(load_model(str(folder))).key)
        assert Model(folder).info_without_weights().key == keys[-1]
    assert len(set(keys)) == 3 and keys[0] == Model(folder).info.identity


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_packed_weights_count():
    def packed(sign):
        model = build("llama")
        model.model.layers[1].self_attn.v_proj.weight.data.mul_(sign)
        return info(torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}))

    assert packed(1).key == packed(1).key != packed(-1).key


def test_a_cast_has_its_own_caches_and_the_usual_profile(zoo):
    loaded, cast = zoo.model(), load_model(zoo.folder("llama"), torch.float32).to(torch.bfloat16)
    assert info(cast).key != info(loaded).key
    assert zoo.codec("linear").profile == Codec.from_model(cast).profile
    fitted = kvdelta.calibrate(cast, "layerwise", tokens=1024, name="cast", progress=False)
    assert "variation" not in records.to_json(profile.by_digest(fitted).info)  # Released readers know no such field.


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_autocast_has_its_own_caches(name):
    model, store = build(name), Store("memory://", Codec("fast"))
    for expected in (0, 59):
        with torch.autocast("cpu", torch.bfloat16):
            assert reused_rightly(model, store, tolerance=0.1) == expected
        assert reused_rightly(model, store) == expected


def test_offloaded_weights_are_read():
    model, store = tuned(), Store("memory://", Codec.from_model(build("llama"), "fast"))
    key = info(model).key
    accelerate.cpu_offload(model.model.layers[1], "cpu")
    store.put(kv := kvdelta.prefill(model, IDS))
    assert kv.producer.identity == key and store.get(IDS) is None and reused_rightly(model, store) == 59
    with pytest.raises(ModelError, match="offloaded"):
        Codec.from_model(model, "fast")
    with pytest.raises(ModelError, match="meta device"):
        kvdelta.prefill(build("llama").to("meta"), IDS)


@pytest.mark.parametrize("shape", [(3,), (64, 64), (300, 257)])
def test_a_gpus_reading_of_a_weight_shows_any_change_or_swap(shape):
    original = torch.randn(shape).bfloat16()
    for seed in range(50):
        changed, swapped = original.clone().view(-1), original.clone().view(-1)
        a, b = torch.randperm(len(changed), generator=torch.Generator().manual_seed(seed))[:2].tolist()
        changed[a], swapped[[a, b]] = -changed[a], swapped[[b, a]]
        for other in (changed, swapped):
            assert torch.equal(weights.folded(other), weights.folded(original)) == torch.equal(other, original.view(-1))


# Changes that no key can stand for.


def late_only(module, inputs, output):
    """No short trial would show this one."""
    output[:, 40:50] += 1


@contextlib.contextmanager
def replaced(owner, factor=2):
    with pytest.MonkeyPatch.context() as patch:
        usual = owner.forward
        patch.setattr(owner, "forward", functools.wraps(usual)(lambda *inputs: usual(*inputs) * factor))
        yield


@contextlib.contextmanager
def training(model):
    model.model.layers[0].self_attn.train()
    yield
    model.eval()


INTERFERENCE = {
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(late_only),
    "pre-hook": lambda model: model.model.layers[1].mlp.register_forward_pre_hook(lambda _, x: (x[0] * 2,)),
    "outer pre-hook": lambda model: model.register_forward_pre_hook(
        lambda _, x, named: (x, named | {"input_ids": named["input_ids"].flip(1)}), with_kwargs=True
    ),
    "global hook": lambda model: torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output * 2 if module is model.model.layers[0].mlp else None
    ),
    "instance's forward": lambda model: replaced(model.model.layers[0].mlp),
    "class's forward": lambda model: replaced(modeling_llama.LlamaMLP),
    "training": training,
}


@both_caches
@pytest.mark.parametrize("kind", INTERFERENCE)
def test_nothing_is_restored_or_saved_under_interference(kind, compressed):
    model, store = build("llama", attention_dropout=0.5), Store("memory://", Codec("fast"))
    for expected in (0, 59):
        with INTERFERENCE[kind](model), pytest.warns(StoreWarning, match="Nothing is restored or saved while"):
            assert reused_rightly(model, store, compressed=compressed) == 0
        assert reused_rightly(model, store, compressed=compressed) == expected


def test_a_hooked_models_prefill_is_coded_but_not_stored():
    model, store = build("llama"), Store("memory://")
    with INTERFERENCE["hook"](model):
        kv, codec = kvdelta.prefill(model, IDS), Codec.from_model(model, "fast")
    restored = codec.decompress(codec.compress(kv))
    assert restored.same_bits(kv)
    for each in (kv, restored):
        with pytest.raises(CacheError, match=r"hook on layers\.0\.mlp"):
            store.put(each)


def test_a_hook_on_the_logits_costs_no_hit():
    model, store = build("llama"), Store("memory://")
    model.lm_head.register_forward_hook(lambda *call: call[2] * 2)
    assert [reused_rightly(model, store) for _ in range(2)] == [0, 59]


@pytest.mark.filterwarnings("ignore::kvdelta.StoreWarning")
@both_caches
def test_a_patched_library_is_caught_by_the_first_rows(monkeypatch, compressed):
    model, store, usual = build("llama"), Store("memory://"), modeling_llama.rotate_half
    attempt, longer = functools.partial(reused_rightly, model, store, compressed=compressed), some_tokens(80)
    assert attempt() == 0
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, "rotate_half", lambda x: -usual(x))
        assert attempt(longer) == 0
        assert "not those that the model computes" in kvdelta.generate(model, store, IDS, **GREEDY).reason
    assert attempt(longer) == 60


@both_caches
@pytest.mark.parametrize("how", ["adapter", "data"])
def test_a_model_that_changes_during_its_reply_saves_nothing(how, compressed):
    model, store = with_lora().eval(), Store("memory://", Codec("fast"))

    def change(_, scores):
        if how == "adapter":
            model.base_model.disable_adapter_layers()
        else:
            model.get_base_model().model.layers[0].mlp.up_proj.weight.data.mul_(2)
        return scores

    with pytest.warns(StoreWarning, match="the model changed"):
        result = kvdelta.generate(model, store, IDS, logits_processor=[change], compressed=compressed, **GREEDY)
    assert result.saved is None and not store.stats().stored_tokens


@both_caches
@pytest.mark.parametrize("how", ["adapter", "hook", "dropout", "weights"])
def test_a_change_that_is_undone_before_the_reply_ends_saves_nothing(how, compressed):
    model, store = with_lora(lora_dropout=0.5).eval(), Store("memory://", Codec("fast"))
    mlp, changes = model.get_base_model().model.layers[0].mlp, contextlib.ExitStack()

    def change_for_one_pass(ids, scores):
        changes.close()
        if ids.shape[1] == len(IDS):
            if how == "adapter":
                changes.enter_context(model.disable_adapter())
            elif how == "hook":
                changes.enter_context(mlp.register_forward_hook(lambda *call: call[2] * 2))
            elif how == "dropout":
                changes.callback(model.train().eval)
            else:
                changes.callback(mlp.up_proj.weight.mul_(2).div_, 2)
        return scores

    with pytest.warns(StoreWarning, match="not saved"):
        kvdelta.generate(model, store, IDS, logits_processor=[change_for_one_pass], compressed=compressed, **GREEDY)
    assert not store.stats().stored_tokens


def test_weights_that_were_swapped_for_one_prefill_are_noticed():
    model, store = build("llama"), Store("memory://", Codec("fast"))
    cache, weights = CompressedCache(store.codec, model), model.model.layers[0].mlp.up_proj.weight
    cache.prefill(IDS[:30])
    weights.data.mul_(2)
    cache.prefill(IDS)
    weights.data.div_(2)
    with pytest.raises(CacheError, match="the model changed"):
        cache.save(store)


def test_every_module_keeps_its_mode():
    model, store = with_lora(), Store("memory://", Codec("fast"))
    modes = [module.training for module in model.modules()]
    assert len(set(modes)) == 2
    store.put(kvdelta.prefill(model, IDS))
    CompressedCache(store.codec, model).prefill(IDS)
    assert reused_rightly(model, store) == 59 and [module.training for module in model.modules()] == modes


# Rows that are not finite.


@both_caches
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_rows_that_are_not_finite_are_not_saved(name, compressed):
    model, store = build(name), Store("memory://", Codec("fast"))
    model.get_input_embeddings().weight.data[IDS[40]] = float("inf")
    with pytest.warns(StoreWarning, match="NaN or an infinity"):
        result = kvdelta.generate(model, store, IDS, compressed=compressed, **GREEDY)
    assert result.saved is None and not store.conversations()


def test_rows_that_are_not_finite_are_not_restored():
    model, store = build("llama"), Store("memory://")
    kv = kvdelta.prefill(model, IDS)
    kv.keys[2][:, 30:] = float("nan")
    store.put(kv)
    assert reused_rightly(model, store) == 0


# Caches that the user fills.


def fill_compressed(model, store):
    cache = CompressedCache(store.codec, model)
    cache.prefill(IDS[:30])
    return cache, lambda: cache.save(store)


def fill_restored(model, store):
    cache = kvdelta.prefill(model, IDS[:30]).to_transformers()
    return cache, lambda: store.put(KVCache.from_transformers(cache, IDS[: cache.get_seq_length()]))


@pytest.mark.parametrize("fill", [fill_compressed, fill_restored])
def test_a_cache_is_saved_under_the_adapter_that_filled_it(fill):
    model = with_lora().eval()
    store = Store("memory://", Codec.from_model(model, "fast"))
    cache, save = fill(model, store)
    run(model, IDS[30:], cache)
    with model.disable_adapter():
        save()
        assert store.get(IDS) is None
    assert reused_rightly(model, store) == 59


@pytest.mark.parametrize("fill", [fill_compressed, fill_restored])
@pytest.mark.parametrize("how", ["adapter", "data", "hook", "dropout"])
def test_a_cache_that_two_models_filled_is_not_saved(fill, how):
    model = with_lora(lora_dropout=0.5).eval()
    store = Store("memory://", Codec.from_model(model, "fast"))
    (cache, save), mlp = fill(model, store), model.get_base_model().model.layers[0].mlp
    run(model, IDS[30:35], cache)
    with contextlib.ExitStack() as changes:
        if how == "adapter":
            changes.enter_context(model.disable_adapter())
        elif how == "data":
            mlp.up_proj.weight.data[0, 0] += 1
        elif how == "hook":
            changes.enter_context(mlp.register_forward_hook(lambda *call: call[2] * 2))
        else:
            changes.callback(model.train().eval)
        run(model, IDS[35:40], cache)
    run(model, IDS[40:], cache)
    with pytest.raises(CacheError, match="cannot be stored"):
        save()


@pytest.mark.parametrize("fill", [fill_compressed, fill_restored])
@pytest.mark.parametrize(
    "given",
    [{"attention_mask": (torch.arange(60) != 9)[None].long()}, {"position_ids": torch.arange(100, 130)[None]}],
    ids=["mask", "positions"],
)
def test_rows_that_depend_on_more_than_their_tokens_are_not_saved(fill, given):
    model = build("llama")
    cache, save = fill(model, Store("memory://", Codec("fast")))
    with torch.no_grad():
        model(input_ids=IDS[None, 30:], **{prefill.cache_argument(): cache}, **given)
    with pytest.raises(CacheError, match="of its own"):
        save()


@pytest.mark.parametrize(
    ("fill", "name"),
    [(fill_restored, name) for name in (*OTHERS, *MODERN) if name != "bamba"]  # Its `forward` counts from 0.
    + [(fill_compressed, name) for name in ("gpt2", "opt", "gemma3", "qwen3_5_text", "falcon_h1", "jamba")],
)
def test_a_cache_that_goes_on_in_the_usual_ways_is_saved_for_its_model(fill, name):
    model, store = build(name), Store("memory://", Codec("fast"))
    cache, save = fill(model, store)
    run(model, IDS[30:31], cache)
    run(model, IDS[31:40], cache)
    model.generate(IDS[None, :59], max_new_tokens=1, **{prefill.cache_argument(): cache})
    save()
    assert reused_rightly(model, store) == 59


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "mistral", "lfm2", "mamba2", "deepseek", "gemma4", "longrope"])
def test_a_transformers_cache_is_stored_only_for_the_model_that_filled_it(name, dtype):
    ours, theirs, ids = build(name).to(dtype), tuned(name).to(dtype), some_tokens(140)
    store = Store("memory://", Codec.from_model(ours, "fast"))
    foreign = KVCache.from_transformers(run(theirs, ids), ids)
    for kv in (foreign, copy.deepcopy(foreign), store.codec.decompress(store.codec.compress(foreign))):
        with pytest.raises(CacheError, match="gives other rows"):
            store.put(kv)
    store.put(own := KVCache.from_transformers(run(ours, ids), ids))
    assert store.get(ids).same_bits(own)


@pytest.mark.parametrize("foreign", [slice(0, 10), slice(25, 40), slice(50, 60)])
def test_a_transformers_cache_that_is_partly_anothers_is_refused(foreign):
    ours, cache = build("llama"), None
    for model, part in ((ours, IDS[: foreign.start]), (tuned(), IDS[foreign]), (ours, IDS[foreign.stop :])):
        cache = run(model, part, cache) if len(part) else cache
    with pytest.raises(CacheError, match="gives other rows"):
        Store("memory://", Codec.from_model(ours, "fast")).put(KVCache.from_transformers(cache, IDS))


def test_a_lossy_frame_does_not_launder_anothers_rows():
    store = Store("memory://", Codec.on_rung(build("llama"), "static@3"))
    ours, theirs = (KVCache.from_transformers(run(model, IDS), IDS) for model in (build("llama"), tuned()))
    with pytest.raises(CacheError, match="gives other rows"):
        store.put(store.codec.decompress(store.codec.compress(theirs)))
    assert store.put(store.codec.decompress(store.codec.compress(ours))).new_tokens == 60


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("fp8", [None, torch.float8_e4m3fn])
def test_converted_rows_are_not_stored(zoo, fp8, goes_on):
    wide, tokens = zoo.model(dtype=torch.float32), IDS if goes_on else IDS[:50]
    cache = kvdelta.prefill(zoo.model(), IDS[:50], fp8=fp8).to_transformers(dtype=torch.float32)
    kv = KVCache.from_transformers(run(wide, IDS[50:], cache) if goes_on else cache, tokens)
    with pytest.raises(CacheError, match="converted from"):
        Store("memory://", zoo.codec("static")).put(kv)


# A codec with no model.


def test_a_codec_with_no_model_serves_the_only_model_that_it_can_mean(tmp_path):
    first, second = (kvdelta.prefill(model, IDS) for model in (build("llama"), tuned()))
    ours, theirs, fresh = (Store(tmp_path, Codec("fast")) for _ in range(3))
    ours.put(first.prefix(40))
    assert fresh.get(IDS).same_bits(first.prefix(40))
    assert theirs.put(second).new_tokens == 60
    assert ours.get(IDS).same_bits(first.prefix(40)) and theirs.get(IDS).same_bits(second)
    assert fresh.get(IDS) is None and fresh.get(IDS, producer=second.producer).same_bits(second)
    ours.put(second)
    assert ours.get(IDS) is None


def test_what_a_codec_with_no_model_served_runs_only_under_its_own_model():
    model, store = build("llama"), Store("memory://")
    store.put(kvdelta.prefill(model, IDS[:40]))
    cache = store.get(IDS).to_transformers()
    with pytest.raises(ModelError, match="not known to be the same"):
        run(tuned(), IDS[40:], cache)
    assert store.put(KVCache.from_transformers(run(model, IDS[40:], cache), IDS)).new_tokens == 20


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_codec_with_no_model_does_not_splice_two_transformers_caches(name):
    store = Store("memory://")
    store.put(KVCache.from_transformers(run(build(name), IDS[:40]), IDS[:40]))
    with pytest.raises(CacheError, match="another model's rows"):
        store.put(KVCache.from_transformers(run(tuned(name), IDS), IDS))
    assert store.put(KVCache.from_transformers(run(build(name), IDS), IDS)).new_tokens == 20
