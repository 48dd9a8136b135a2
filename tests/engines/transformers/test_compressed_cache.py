"""Generating from a cache that stays compressed."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import next_logits, same_bits
from zoo import some_tokens

import kvdelta
from kvdelta import CacheError, CompressedCache, KVCache, ModelError, Store, StoreWarning, UsageError
from kvdelta.engines.transformers.compressed import chunks
from kvdelta.models import prefill

GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


def filled(model, cache, tokens, chunk=200):
    for piece in tokens.split(chunk):
        prefill.run(model, piece, cache)
    return cache


def generated(model, cache, tokens, **options):
    inputs = {"attention_mask": torch.ones_like(tokens)[None], prefill.cache_argument(): cache}
    return model.generate(tokens[None], **inputs, **GREEDY, **options)


@pytest.mark.parametrize(
    ("name", "rung"),
    [("llama", "linear"), ("llama", "static"), ("gpt2", "linear"), ("qwen2", "linear"), ("deepseek", "linear")],
)
def test_logits_are_those_of_a_dynamic_cache_at_every_step(zoo, name, rung):
    model, tokens = zoo.model(name), some_tokens(560)  # A chunk is sealed at 544.
    caches = CompressedCache(zoo.codec(rung, name), model), prefill.new_cache(model, whole=True)
    assert same_bits(*(next_logits(model, filled(model, cache, tokens[:530]), tokens[530:]) for cache in caches))


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 4}, {"assistant_model": "small-llama"}], ids=str)
def test_generate_takes_it_with_or_without_speculation(zoo, options):
    model, tokens = zoo.model(dtype=torch.float32), some_tokens(31).repeat(5)
    options = {name: zoo.model(x, torch.float32) if isinstance(x, str) else x for name, x in options.items()}
    ours = generated(model, CompressedCache(zoo.codec("linear"), model), tokens, **options)
    assert torch.equal(ours, generated(model, prefill.new_cache(model), tokens))


@pytest.mark.parametrize("length", [0, 100, 256, 390, 600])
def test_crop_goes_back_to_any_token_and_spares_a_copy(zoo, length):
    model, tokens, more = zoo.model(), some_tokens(600), some_tokens(3, 5)
    ours, theirs = (
        filled(model, c, tokens) for c in (CompressedCache(zoo.codec("linear"), model), prefill.new_cache(model))
    )
    kept, whole = copy.deepcopy(ours), KVCache.from_transformers(theirs, tokens)
    ours.crop(length - 600)
    assert same_bits(next_logits(model, ours, more), next_logits(model, whole.prefix(length).to_transformers(), more))
    assert same_bits(next_logits(model, kept, more), next_logits(model, theirs, more))


@pytest.mark.slow
def test_it_is_smaller_and_a_higher_rate_is_closer(zoo):
    model, tokens, sizes, errors = zoo.model(), some_tokens(1500), [], []
    exact = next_logits(model, filled(model, prefill.new_cache(model), tokens), tokens[:4])
    for rung in ("linear", "linear@4", "linear@1"):
        cache = filled(model, CompressedCache(zoo.codec(rung), model), tokens)
        sizes.append(cache.nbytes)
        errors.append(float((next_logits(model, cache, tokens[:4]) - exact).float().norm()))
        assert cache.provenance == ("lossy" if "@" in rung else "exact")
    assert sizes[0] > sizes[1] > sizes[2] and 0 == errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("rung", ["linear", "linear@2"])
def test_it_saves_and_loads_without_expanding_the_whole(zoo, monkeypatch, rung):
    model, tokens, store = zoo.model(), some_tokens(900), Store("memory://", zoo.codec(rung))
    allocate, largest = chunks.allocate, []
    monkeypatch.setattr(chunks, "allocate", lambda c, *a: largest.append(c.stop - c.start) or allocate(c, *a))
    first, second = (CompressedCache(store.codec, model) for _ in range(2))
    assert filled(model, first, tokens[:500]).save(store).new_tokens == 500
    assert filled(model, first, tokens[500:]).save(store).new_tokens == 400
    assert second.load(store, tokens[:700]) == 700 and max(largest) <= 256
    expanded = store.get(tokens[:700]).to_transformers()
    assert same_bits(next_logits(model, second, tokens[700:703]), next_logits(model, expanded, tokens[700:703]))


def test_it_loads_a_branch_and_stops_at_chunks_that_need_a_forward_pass(zoo):
    model, tokens, cache = zoo.model(), some_tokens(600), CompressedCache(zoo.codec("linear"), zoo.model())
    store = Store("memory://branch", zoo.codec("linear"))
    store.put(kvdelta.prefill(model, torch.cat([tokens[:100], torch.zeros(50, dtype=torch.int64)])))
    store.put(kvdelta.prefill(model, tokens[:400]))
    Store("memory://branch", zoo.codec("draft")).put(kvdelta.prefill(model, tokens))
    with pytest.warns(StoreWarning, match="from 400 on"):
        assert cache.load(store, tokens) == 400
    assert same_bits(*(next_logits(model, c, tokens[:2]) for c in (cache, store.get(tokens[:400]).to_transformers())))


def test_it_refuses_to_hold_sequential_and_leaves_such_a_store_sound(zoo):
    model, tokens, store = zoo.model(), some_tokens(600), Store("memory://", zoo.codec("sequential@2"))
    with pytest.raises(UsageError, match="Use layerwise"):
        CompressedCache(store.codec, model)
    store.put(kvdelta.prefill(model, tokens[:300]))
    cache, before = CompressedCache(zoo.codec("linear@2"), model), store.get(tokens)
    with pytest.warns(StoreWarning, match="from 0 on were not loaded.*its own codec"):
        assert cache.load(store, tokens) == 0
    assert filled(model, cache, tokens[:500]).save(store).new_tokens == 200
    assert store.put(kvdelta.prefill(model, tokens)).new_tokens == 100 and not store.verify()
    assert store.get(tokens).prefix(300).same_bits(before)


def test_kvdeltas_generate_resumes_compressed(zoo):
    model, store = zoo.model(dtype=torch.float32), Store("memory://", zoo.codec("linear"))
    first = kvdelta.generate(model, store, some_tokens(300), compressed=True, **GREEDY).sequences[0]
    second = kvdelta.generate(model, store, first, compressed=True, **GREEDY)
    assert second.reused_tokens == 311 and torch.equal(second.sequences, generated(model, None, first))


def test_chat_takes_it(run, zoo, monkeypatch):
    zoo.codec("linear@2")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello there. " * 30 + "\nAnd again.\n"))
    options = "--compressed", "--bits", 2, "--max-new-tokens", 3, "--name", "compressed", "-s", "store"
    outcome = run("chat", "-m", zoo.folder("llama"), *options)
    assert outcome.code == 0 and outcome.err.count("tokens restored") == 2 and outcome.err.count("[0 of") == 1


def test_a_chat_with_bits_takes_the_rung_that_the_models_gradients_calibrate(run, zoo, monkeypatch):
    zoo.codec("linear@2")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello there. " * 30 + "\n"))
    options = "--bits", 2, "--max-new-tokens", 3, "--name", "lossy", "-s", "store"
    assert run("chat", "-m", zoo.folder("llama"), *options).code == 0
    assert run("store", "stats", "-s", "store", "--json").json()["lossy_bits"]  # `auto` would not have quantised yet.


def test_an_interrupted_step_leaves_it_as_it_was(zoo):
    model, tokens = zoo.model(), some_tokens(300)
    ours, theirs = (
        filled(model, c, tokens) for c in (CompressedCache(zoo.codec("linear"), model), prefill.new_cache(model))
    )
    interrupt(model, ours, tokens)
    assert same_bits(next_logits(model, ours, tokens[:2]), next_logits(model, theirs, tokens[:2]))


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def interrupt(model, cache, tokens):
    with model.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        prefill.run(model, tokens, cache)


def test_generate_does_not_count_the_tokens_of_an_interrupted_step(zoo):
    model, tokens = zoo.model(dtype=torch.float32), some_tokens(60)
    cache = filled(model, CompressedCache(zoo.codec("linear"), model), tokens[:20])
    interrupt(model, cache, tokens[20:40])
    with pytest.raises(CacheError, match="Call it again"):
        generated(model, cache, tokens)
    assert torch.equal(generated(model, cache, tokens), generated(model, None, tokens))


@pytest.mark.parametrize("moment", ["layers.0", "layers.1"], ids=["before its first layer", "between its layers"])
def test_another_thread_may_run_the_model_in_the_middle_of_a_step(zoo, moment):
    model, tokens, codec, own_thread = zoo.model(), some_tokens(300), zoo.codec("linear"), threading.current_thread()
    ours, others = CompressedCache(codec, model), CompressedCache(codec, model)

    def let_another_run(*_):
        if threading.current_thread() is own_thread:
            in_another_thread(lambda: [filled(model, cache, some_tokens(100, 7)) for cache in (None, others)])

    with model.model.get_submodule(moment).register_forward_pre_hook(let_another_run):
        filled(model, ours, tokens, 100)
    for cache, its_tokens in ((ours, tokens), (others, some_tokens(100, 7).repeat(3))):
        theirs = filled(model, prefill.new_cache(model), its_tokens, 100)
        assert torch.equal(cache.tokens, its_tokens)
        assert same_bits(next_logits(model, cache, tokens[:2]), next_logits(model, theirs, tokens[:2]))


def test_threads_may_take_turns_with_one_cache(zoo):
    model, tokens = zoo.model(dtype=torch.float32), some_tokens(300)
    cache = in_another_thread(lambda: filled(model, CompressedCache(zoo.codec("linear"), model), tokens[:200]))
    interrupt(model, cache, tokens[200:250])
    first = in_another_thread(lambda: generated(model, cache, tokens))[0]
    assert torch.equal(first, generated(model, None, tokens)[0])
    assert torch.equal(generated(model, cache, first), generated(model, None, first))


def test_two_threads_in_one_cache_at_once_are_told_so(zoo):
    model, own_thread = zoo.model(), threading.current_thread()
    cache = CompressedCache(zoo.codec("linear"), model)

    def let_another_run(*_):
        if threading.current_thread() is own_thread:
            in_another_thread(lambda: filled(model, cache, some_tokens(5)))

    with model.model.layers[1].register_forward_pre_hook(let_another_run), pytest.raises(CacheError, match="threads"):
        filled(model, cache, some_tokens(9))


def test_threads_generate_at_once_from_one_model_and_store(zoo):
    model, store = zoo.model(dtype=torch.float32), Store("memory://", zoo.codec("linear"))
    prompts = [some_tokens(40, seed).repeat(5) for seed in range(4)]

    def answer(index):
        options = {"compressed": index % 3 > 0, "prompt_lookup_num_tokens": 3 if index % 2 else None}
        return kvdelta.generate(model, store, prompts[index % 4], **options, **GREEDY).sequences.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == [generated(model, None, prompt).tolist() for prompt in prompts] * 2


def test_rows_from_past_a_rope_threshold_are_not_saved_even_after_a_crop(zoo):
    model = zoo.model("longrope")
    cache = filled(model, CompressedCache(kvdelta.Codec(), model), some_tokens(200), 100)
    cache.crop(120)
    with pytest.raises(CacheError, match="several regimes"):
        copy.deepcopy(cache).save(Store("memory://"))
    cache.crop(100)
    assert cache.save(Store("memory://")).new_tokens == 100


def test_what_it_cannot_do_is_named(zoo):
    model, codec = zoo.model(), zoo.codec("linear")
    with pytest.raises(UsageError, match="prefill for every token"):
        CompressedCache(zoo.codec("draft"), model)
    with pytest.raises(UsageError, match="beam search"):
        generated(model, CompressedCache(codec, model), some_tokens(9), num_beams=2)
    with pytest.raises(UsageError, match="not embeddings"):
        model(
            inputs_embeds=torch.zeros(1, 2, 64).bfloat16(), **{prefill.cache_argument(): CompressedCache(codec, model)}
        )
    with pytest.raises(ModelError, match="Wrong model"):
        CompressedCache(codec, zoo.model("small-llama"))
    with pytest.raises(ModelError, match="an indexer"):
        CompressedCache(kvdelta.Codec(), zoo.model("glm_moe_dsa"))
    with pytest.raises(CacheError, match="do not start with"):
        filled(model, CompressedCache(codec, model), some_tokens(9)).prefill(some_tokens(9, 2))
