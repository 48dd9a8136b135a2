"""A restored or compressed cache in the hands of plain transformers gives the right answer, or an error."""

import copy
import pickle

import pytest
import torch
import transformers
from zoo import VOCABULARY, build, some_tokens

import kvdelta
from kvdelta import CacheError, Codec, CompressedCache, KVCache
from kvdelta.models.prefill import cache_argument

IDS = some_tokens(60)
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
FAMILIES = ["llama", "mistral", "gpt2", "alibi", "qwen3_5_text", "falcon_h1", "mamba2", "jamba"]


def model_of(name):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "initializer_range": 0.1}
    if name == "alibi":
        return transformers.BloomForCausalLM(transformers.BloomConfig(n_layer=2, n_head=4, **sizes)).eval()
    if name == "mamba":
        return transformers.MambaForCausalLM(transformers.MambaConfig(num_hidden_layers=2, **sizes)).eval()
    return build(name)


def restored(model, ids):
    return kvdelta.prefill(model, ids).to_transformers()


def compressed(model, ids):
    cache = CompressedCache(Codec("fast"), model)
    cache.prefill(ids)
    return cache


def reply(model, ids, cache=None, **options):
    given = {} if cache is None else {cache_argument(): cache}
    return model.generate(ids[None], **GREEDY, **given, **options)[0]


def logits(model, ids, cache=None, **options):
    with torch.no_grad():
        return model(ids[None], **{cache_argument(): cache}, **options).logits[0]


def changed(ids, position):
    other = ids.clone()
    other[position] = 2 if other[position] != 2 else 3
    return other


@pytest.mark.parametrize(
    ("name", "make"),
    [(name, make) for name in FAMILIES for make in (restored, compressed) if (name, make) != ("mamba2", compressed)],
)
def test_another_prompt_is_refused_and_leaves_the_cache_usable(name, make):
    model = model_of(name)
    cache = make(model, IDS[:40])
    for position in (0, 20, 39):
        with pytest.raises(CacheError, match="do not start with"):
            reply(model, changed(IDS, position), cache)
    first = reply(model, IDS, cache)
    assert torch.equal(first, reply(model, IDS))

    second = torch.cat([first, IDS[:5]])  # The cache has followed the tokens that it was given since.
    for position in (50, 61):
        with pytest.raises(CacheError, match="do not start with"):
            reply(model, changed(second, position), cache)
    assert torch.equal(reply(model, second, cache), reply(model, second))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("length", [1, 3, 40])
def test_its_own_prompt_never_runs_twice(name, length):
    model, ids = model_of(name), IDS[:length]
    cache = restored(model, ids)
    for prompt in (ids, ids[:2]):
        with pytest.raises(CacheError, match="cached tokens again"):
            reply(model, prompt, cache)
    if name != "mamba2":  # It has no speculative decoding.
        with pytest.raises(CacheError, match="cached tokens again"):
            reply(model, IDS, cache, prompt_lookup_num_tokens=3)
    assert torch.equal(reply(model, IDS, cache), reply(model, IDS))
    with pytest.raises(CacheError, match="cached tokens again"):
        reply(model, IDS, cache)


def test_lossy_rows_and_copies_are_guarded_too():
    model, codec = build("llama"), Codec("static", bits=2)
    cache = codec.decompress(codec.compress(kvdelta.prefill(model, IDS[:40]))).to_transformers()
    logits(model, IDS[40:], cache)
    for each in (cache, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        with pytest.raises(CacheError, match="cached tokens again"):
            reply(model, IDS, each)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_forward_pass_may_repeat_the_cached_tokens_only_if_it_says_that_they_follow(name):
    model, twice = build(name), IDS.repeat(2)
    cache = restored(model, IDS)
    for options in ({}, {"position_ids": torch.arange(60)[None]}):
        with pytest.raises(CacheError, match="cached tokens again"):
            logits(model, IDS, cache, **options)
    following = logits(model, IDS, cache, attention_mask=torch.ones_like(twice)[None])
    torch.testing.assert_close(following, logits(model, twice)[60:], atol=1e-4, rtol=0)
    assert torch.equal(reply(model, twice, restored(model, IDS)), reply(model, twice))


@pytest.mark.parametrize("make", [restored, compressed])
def test_generate_may_be_given_only_the_new_tokens_with_a_whole_mask(make):
    model = build("llama")
    new = reply(model, IDS[40:], make(model, IDS[:40]), attention_mask=torch.ones_like(IDS)[None])
    assert torch.equal(new[-3:], reply(model, IDS)[-3:])


def test_a_cropped_cache_takes_another_ending_and_knows_its_tokens():
    model, other = build("llama"), changed(IDS, 45)
    cache = restored(model, IDS)
    cache.crop(-20)
    said = reply(model, other, cache)
    assert torch.equal(said, reply(model, other)) and len(KVCache.from_transformers(cache, said[:-1])) == 62
    with pytest.raises(CacheError, match="not the tokens"):
        KVCache.from_transformers(cache, changed(said[:-1], 45))


def test_beams_share_a_restored_prefix():
    model = build("llama")
    cache = restored(model, IDS[:40])
    cache.batch_repeat_interleave(2)
    assert torch.equal(reply(model, IDS, cache, num_beams=2), reply(model, IDS, num_beams=2))


@pytest.mark.parametrize(
    ("name", "make"), [("jamba", restored), ("jamba", compressed), ("falcon_mamba", restored), ("mamba", restored)]
)
def test_the_mamba1_goes_on_from_its_state_with_several_tokens(name, make):
    model = model_of(name)
    cache = make(model, IDS[:40])
    resumed = torch.cat([logits(model, piece, cache) for piece in IDS[40:].split([7, 1, 12])])
    torch.testing.assert_close(resumed, logits(model, IDS)[40:], atol=1e-4, rtol=0)


def test_a_mamba1_that_cannot_go_on_from_its_state_is_refused(monkeypatch):
    """So it is in Zamba, and in releases of transformers that do not ask the cache how many tokens to step through."""
    model = build("jamba")
    cache = restored(model, IDS[:40])
    monkeypatch.setattr(cache, "get_recurrent_states_to_keep", lambda *_: 0)
    logits(model, IDS[40:41], cache)
    with pytest.raises(CacheError, match="one token at a time"):
        logits(model, IDS[41:], cache)
