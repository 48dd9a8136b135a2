"""Every family in docs/models.md resumes, with plain transformers' tokens. The weights are random."""

import copy
import io
import re

import goldens
import pytest
import torch
from support import next_logits, same_bits
from zoo import LLAMA_FAMILY, MODERN, OTHERS, UNRESUMABLE, build, model_type, some_tokens

import kvdelta
from kvdelta import Codec, KVCache, ModelError, Store
from kvdelta.models import continuation, prefill

GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
FAMILIES = {model_type(name): name for name in reversed([*LLAMA_FAMILY, *OTHERS, *MODERN])}
PAGE = (goldens.ROOT / "docs" / "models.md").read_text()
TABLE = {
    kind: (layers, notes)
    for kinds, layers, notes in re.findall(r"^\| (`[a-z].*?) \| (.*?) \| .*? \|(.*)\|$", PAGE, re.MULTILINE)
    for kind in re.findall(r"`(\w+)`", kinds)
}


def plain(model, ids):
    return model.generate(ids[None], attention_mask=torch.ones_like(ids)[None], **GREEDY)[0]


def test_the_table_lists_what_is_tested():
    assert TABLE.keys() == FAMILIES.keys() | UNRESUMABLE.keys()


@pytest.mark.usefixtures("keeping_replies")
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_conversation_resumes_after_the_store_is_reopened(kind, tmp_path):
    model = build(FAMILIES[kind])

    def turn(ids):
        with Store(tmp_path, Codec("fast")) as store:
            result = kvdelta.generate(model, store, ids, **GREEDY)
        assert torch.equal(result.sequences[0], plain(model, ids))
        return result.reused_tokens, result.sequences[0]

    (cold, said), second = turn(first := some_tokens(60)), some_tokens(12, 2)
    assert (cold, turn(torch.cat([said, second]))[0], turn(first)[0]) == (0, 63, 59)
    kv = kvdelta.prefill(model, first)
    edited = turn(torch.cat([said, second[:6], second[:6]]))[0]
    assert edited == (70 if kv.resumable(50) else 63)

    layers, notes = TABLE[kind]
    assert ("state" in layers) == bool(kv.states) and ("window" in layers) == any(kv.windows)
    assert ("one token" in notes) != continuation.takes_several_tokens(model)


@pytest.mark.parametrize("kind", MODERN)
def test_a_restored_frame_gives_the_same_logits(kind):
    model, ids = build(kind).bfloat16(), some_tokens(53)
    cache = prefill.new_cache(model)
    prefill.run(model, ids[:50], cache)
    kv = KVCache.from_transformers(cache, ids[:50])
    restored = Codec().decompress(Codec().compress(kv))
    assert restored.same_bits(kv)
    assert same_bits(*(next_logits(model, each, ids[50:]) for each in (restored.to_transformers(), cache)))


@pytest.mark.parametrize("kind", UNRESUMABLE)
def test_a_model_that_keeps_state_elsewhere_is_refused_by_name(kind):
    model = build(kind)
    assert "refused" in TABLE[kind][1].lower()
    for attempt in (kvdelta.prefill, lambda model, ids: kvdelta.generate(model, Store("memory://"), ids, **GREEDY)):
        with pytest.raises(kvdelta.KVDeltaError, match=f"{type(model).__name__}|state elsewhere"):
            attempt(model, some_tokens(9))


def test_a_refusal_for_an_old_transformers_says_to_upgrade(monkeypatch):
    run = prefill.run

    def run_without_counting(model, ids, cache):
        run(model, ids, cache)
        for layer in cache.layers:
            vars(layer).pop("cumulative_length_linear", None)

    monkeypatch.setattr(prefill, "run", run_without_counting)
    with pytest.raises(ModelError, match=r"JambaForCausalLM cannot be resumed.*Upgrade transformers"):
        continuation.takes_several_tokens(copy.deepcopy(build("jamba")))


def test_a_model_that_takes_single_tokens_reports_no_hit_when_it_prefills_again():
    model, store, ids = build("jamba"), Store("memory://"), some_tokens(200)
    kvdelta.generate(model, store, ids[:20], **GREEDY)
    result = kvdelta.generate(model, store, ids, **GREEDY)
    assert result.reused_tokens == 0 and "one token at a time" in result.reason
    assert torch.equal(result.sequences[0], plain(model, ids))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "falcon_h1", "glm_moe_dsa"])
@pytest.mark.slow
def test_linear_predicts_a_hybrids_attention_layers(zoo, kind):
    kv = zoo.cache(256, kind)
    linear, static = (zoo.codec(rung, kind).compress(kv.without_states()) for rung in ("linear", "static"))
    assert len(linear) < 0.99 * len(static)
    store = Store("memory://", zoo.codec("linear", kind))
    store.put(kv)
    assert store.get(kv.tokens).same_bits(kv)


def test_what_draft_names_instead_takes_a_hybrid(zoo):
    with pytest.raises(ModelError, match="`linear` and `static` work"):
        Codec.from_pretrained(zoo.folder("lfm2"), "draft")
    kv = zoo.cache(30, "lfm2")
    for codec in (zoo.codec(rung, "lfm2") for rung in ("linear", "static")):
        assert codec.decompress(codec.compress(kv)).same_bits(kv)


def test_the_commands_take_a_hybrid(run, zoo, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("The lighthouse keeper wrote down every ship.")
    model = "-m", zoo.folder("qwen3_5_text")
    zoo.codec("linear", "qwen3_5_text")
    assert run("prefill", "text", *model).code == run("compress", "text.safetensors").code == 0
    assert run("verify", "text.kvd", "--against", "text.safetensors").code == 0
    assert run("inspect", "text.kvd", "--json").json()["state_layers"] == 2
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello there.\nAnd again.\n"))
    said = run("chat", *model, "--max-new-tokens", 3, "--name", "hybrid", "-s", "store").err
    assert said.count("tokens restored") == 2 and said.count("[0 of") == 1


def test_a_model_with_no_rows_takes_the_default_rung(zoo):
    store, kv = Store.for_model("memory://", zoo.folder("mamba2"), "linear"), zoo.cache(30, "mamba2")
    store.put(kv)
    assert store.get(kv.tokens).same_bits(kv)
