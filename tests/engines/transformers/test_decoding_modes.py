"""Every way of decoding, from a restored cache, against plain transformers."""

import contextlib
import copy
import functools
import itertools

import peft
import pytest
import tokenizers
import torch
import transformers
from support import Observer
from transformers import GenerationConfig
from zoo import PROSE, VOCABULARY, build, some_tokens, tokenizer

import kvdelta
from kvdelta import CacheError, Codec, CompressedCache, KVCache, Store, StoreWarning, UsageError, arrays
from kvdelta.arrays.tensors import as_tensor
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import prefill
from kvdelta.models.model import Model

pytestmark = pytest.mark.usefixtures("keeping_replies")
PROMPT = some_tokens(34).repeat(5)  # It repeats for prompt lookup's sake, and is long enough to be partly compressed.
SHORT = {"max_new_tokens": 6, "min_new_tokens": 6}
REPLY_WITH_DRAFTS = 36  # The most tokens that run for a SHORT reply: six passes of about six.
LOOKUP = {"prompt_lookup_num_tokens": 3}
SAMPLE = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}

both_caches = pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])


@functools.cache
def other_tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([PROSE.title()], 300, special_tokens=["<s>", "</s>"], show_progress=False)
    wrapped = tokenizers.Tokenizer.from_str(bpe.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=wrapped, bos_token="<s>", eos_token="</s>")


def foreign_assistant():
    # transformers prunes one assistant for each pair of tokenizer objects, so a new assistant needs a new tokenizer.
    assistant, its_tokenizer = build("small-llama", vocab_size=300), copy.deepcopy(other_tokenizer())
    vocabulary = dict(sorted(its_tokenizer.get_vocab().items(), key=lambda item: item[1]))
    its_tokenizer.get_vocab = lambda: vocabulary  # Its order is random otherwise, and decides what is sampled.
    return {"assistant_model": assistant, "tokenizer": tokenizer(), "assistant_tokenizer": its_tokenizer}


def stop_string(model):
    later = plain(model, **SHORT)[0, len(PROMPT) :].tolist()[2:]
    text = next(text for text in map(tokenizer().decode, later) if text.isascii() and text.isprintable())
    return {"stop_strings": [text], "tokenizer": tokenizer()}


# Each takes the model, and makes its options anew, since transformers changes an assistant as it goes.
MODES = {
    "greedy": lambda _: {},
    "sampling": lambda _: {**SAMPLE, "penalty_alpha": 0.5},  # Only greedy search turns contrastive with it.
    "lookup": lambda _: LOOKUP,
    "lookup, sampling": lambda _: LOOKUP | SAMPLE,
    "lookup, chunks": lambda _: {**LOOKUP, "prefill_chunk_size": 64},
    "assistant": lambda _: {"assistant_model": build("small-llama")},
    "assistant, sampling": lambda _: {"assistant_model": build("small-llama"), **SAMPLE},
    "assistant, ensemble": lambda _: {"assistant_model": build("small-llama"), "assistant_ensemble_weight": 0.5},
    "other tokenizer": lambda _: foreign_assistant(),
    "other tokenizer, sampling": lambda _: foreign_assistant() | SAMPLE,
    "early exit": lambda _: {"assistant_early_exit": 2},
    "guidance": lambda _: {"guidance_scale": 2.0},
    "negative prompt": lambda _: {"guidance_scale": 2.0, "negative_prompt_ids": some_tokens(5, 3)[None]},
    "chunks": lambda _: {"prefill_chunk_size": 64},
    "penalties": lambda _: {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.2},
    "own processor, no cache": lambda _: {
        "use_cache": False,
        "prefix_allowed_tokens_fn": lambda _, ids: ids[:9].tolist(),
    },
    "watermark": lambda _: {"watermarking_config": transformers.WatermarkingConfig(bias=4.0), **SAMPLE},
    "stop strings": stop_string,
}


@contextlib.contextmanager
def recording(model):
    """Gives a list that gets, for each forward pass, its cache and how many tokens it ran."""
    passes = []

    def record(_, arguments, inputs):
        passes.append((inputs[prefill.cache_argument()], (arguments or [inputs["hidden_states"]])[0].shape[1]))

    attention = next(module for module in model.modules() if type(module).__name__.endswith("Attention"))
    with attention.register_forward_pre_hook(Observer(record), with_kwargs=True):
        yield passes


def lengths(passes, cache):
    return [count for its_cache, count in passes if its_cache is cache]


def plain(model, cache=None, tokens=PROMPT, **options):
    torch.manual_seed(1)
    given = {} if cache is None else {prefill.cache_argument(): cache}
    return model.generate(input_ids=tokens[None], attention_mask=torch.ones_like(tokens)[None], **given, **options)


def resumed(model, store, tokens=PROMPT, **options):
    torch.manual_seed(1)
    return kvdelta.generate(model, store, tokens, **options)


def assert_right_rows(model, store, tokens, count):
    stored = store.get(
        tokens, producer=Model.wrap(model).info.producer(FORMAT_OF[arrays.dtype_of(model.dtype)].name, len(tokens))
    )
    assert len(stored) == count
    fresh = prefill.run_fresh(model, tokens[:count], whole=True)
    held = [tuple(map(as_tensor, fresh.rows(layer, first, count))) for layer, first in enumerate(stored.firsts)]
    torch.testing.assert_close([tuple(map(as_tensor, x.pair)) for x in stored.attention], held, atol=1e-4, rtol=1e-4)


def check_cold_and_warm(model, make_options):
    stores = {False: Store("memory://"), True: Store("memory://")}
    detail = {"return_dict_in_generate": True, "output_logits": True}
    expected = plain(model, **make_options(), **detail)
    for (compressed, store), reused in itertools.product(stores.items(), (0, len(PROMPT) - 1)):
        options = make_options()
        drafts = not options.get("do_sample")  # Drafts keep the distribution, and not a seed's text.
        with recording(model) as passes:
            result = resumed(model, store, compressed=compressed, self_draft=drafts, **options, **detail)
        assert torch.equal(result.sequences, expected.sequences) and result.reused_tokens == reused
        torch.testing.assert_close(result.output.logits, expected.logits, atol=1e-4, rtol=1e-4)
        ran = lengths(passes, result.output[prefill.cache_argument()])
        assert 0 < sum(ran) - (len(PROMPT) - 1 - reused) <= REPLY_WITH_DRAFTS
    for store in stores.values():
        assert_right_rows(model, store, expected.sequences[0], expected.sequences.shape[1] - 1)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_answers_as_transformers_does_without_running_the_stored_tokens(zoo, mode, name):
    model = zoo.model(name, torch.float32)
    check_cold_and_warm(model, lambda: SHORT | MODES[mode](model))


@pytest.mark.parametrize("setting", [LOOKUP, {"prefill_chunk_size": 64, "cache_implementation": "dynamic"}], ids=str)
@pytest.mark.parametrize("place", ["given", "model", "model, beneath a given one"])
def test_a_setting_counts_wherever_it_is_made(place, setting):
    model = build("llama")
    if place != "given":
        model.generation_config.update(**setting)
    config = GenerationConfig(**SHORT, **(setting if place == "given" else {}))
    check_cold_and_warm(model, lambda: SHORT if place == "model" else {"generation_config": config})


def alibi():
    """It takes no position ids, and its first layer's rows are the same at every position."""
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=64, n_layer=2, n_head=4, initializer_range=0.1)
    return transformers.BloomForCausalLM(config).eval()


def lora():
    return peft.get_peft_model(build("llama"), peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()


OTHER_MODELS = {name: functools.partial(build, name) for name in ("gpt2", "opt", "gemma3", "deepseek")}


@both_caches
@pytest.mark.parametrize("name", [*OTHER_MODELS, "alibi", "lora"])
def test_lookup_resumes_other_kinds_of_model(name, compressed):
    model, store = (OTHER_MODELS | {"alibi": alibi, "lora": lora})[name](), Store("memory://")
    for _ in range(2):
        result = resumed(model, store, compressed=compressed, **SHORT, **LOOKUP)
        assert torch.equal(result.sequences, plain(model, **SHORT))
        assert_right_rows(model, store, result.sequences[0], len(PROMPT) + 5)
    assert result.reused_tokens == len(PROMPT) - 1


@both_caches
@pytest.mark.parametrize("prompt", [PROMPT[:1], PROMPT[:1].repeat(2), PROMPT], ids=len)
def test_a_draft_that_the_reply_ends_in_is_not_saved(zoo, prompt, compressed):
    model, store = zoo.model(dtype=torch.float32), Store("memory://")
    assistant = copy.deepcopy(model)
    assistant.generation_config.assistant_confidence_threshold = 0
    options = {"max_new_tokens": 8, "eos_token_id": int(plain(model, tokens=prompt, **SHORT)[0, -4])}
    sequence = resumed(model, store, prompt, compressed=compressed, assistant_model=assistant, **options).sequences[0]
    assert torch.equal(sequence, plain(model, tokens=prompt, **options)[0]) and len(sequence) <= len(prompt) + 3
    assert_right_rows(model, store, sequence, len(sequence) - 1)


@both_caches
def test_the_prefill_keeps_to_its_chunk_size(zoo, compressed):
    model = zoo.model(dtype=torch.float32)
    with recording(model) as passes:
        resumed(model, Store("memory://"), compressed=compressed, prefill_chunk_size=50, **SHORT)
    assert max(count for _, count in passes) == 50


@both_caches
def test_a_draft_past_a_rope_threshold_leaves_no_rows_of_the_other_regime(zoo, compressed):
    model, store = zoo.model("longrope", torch.float32), Store("memory://")
    result = resumed(model, store, PROMPT[:125], compressed=compressed, prompt_lookup_num_tokens=10, **SHORT)
    assert_right_rows(model, store, result.sequences[0, :128], 124)


def test_chunks_do_not_split_a_prompt_between_rope_regimes(zoo):
    model, store = zoo.model("longrope", torch.float32), Store("memory://")
    assert_right_rows(model, store, resumed(model, store, prefill_chunk_size=50, **SHORT).sequences[0], 175)


def test_a_last_token_that_changes_the_rope_regime_loads_nothing_compressed(zoo):
    model, store = zoo.model("longrope", torch.float32), Store("memory://")
    resumed(model, store, PROMPT[:128], **SHORT)
    with pytest.warns(StoreWarning, match="several regimes"):
        result = resumed(model, store, PROMPT[:129], compressed=True, **SHORT)
    assert result.reused_tokens == 0 and torch.equal(result.sequences, plain(model, tokens=PROMPT[:129], **SHORT))


REFUSED = [
    ({"penalty_alpha": 0.6}, "contrastive_search"),
    ({"dola_layers": "high"}, "dola_generation"),
    ({"force_words_ids": [[5]]}, "constrained_beam_search"),
    ({"num_beams": 2}, "Beam search"),
    ({"token_healing": True}, "token healing"),
    ({"use_mtp": True}, "MTP"),
    ({**LOOKUP, "speculation_type": "dflash"}, "DFlash"),
    ({**LOOKUP, "return_dict_in_generate": True, "output_hidden_states": True}, "hidden states"),
    ({"prefill_chunk_size": 0}, "positive number"),
]


@pytest.mark.parametrize("place", ["option", "given", "model"])
@pytest.mark.parametrize(("setting", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_other_modes_are_refused_wherever_they_are_set(setting, cause, place):
    model, config = build("llama"), GenerationConfig()
    if not setting.keys() <= vars(config).keys():
        pytest.skip("this release of transformers lacks the setting")
    vars({"given": config, "model": model.generation_config, "option": GenerationConfig()}[place]).update(setting)
    with pytest.raises(UsageError, match=cause):
        resumed(model, Store("memory://"), generation_config=config, **(setting if place == "option" else {}))


def test_an_option_overrides_a_refused_mode_of_the_models_own():
    model = build("llama")
    vars(model.generation_config).update(num_beams=4, penalty_alpha=0.6)
    options = {**SHORT, "num_beams": 1, "penalty_alpha": None}
    assert torch.equal(resumed(model, Store("memory://"), **options).sequences, plain(model, **options))


def test_unknown_ways_of_decoding_are_refused(zoo, monkeypatch):
    attempt = functools.partial(resumed, zoo.model(), Store("memory://"))
    with pytest.raises(UsageError, match="custom_generate"):
        attempt(custom_generate=lambda *_, **__: None)
    with pytest.raises(UsageError, match="own states"):
        attempt(assistant_model=type("Gemma4AssistantForCausalLM", (), {})())
    with pytest.raises(UsageError, match="GenerationConfig"):
        attempt(generation_config=SHORT)
    for mode, cause in [("a_later_mode", "a_later_mode"), ("assisted_generation", "kind of speculative")]:
        monkeypatch.setattr(GenerationConfig, "get_generation_mode", lambda *_, mode=mode: mode)
        with pytest.raises(UsageError, match=cause):
            attempt()


@both_caches
def test_no_hook_stays_on_the_model(compressed):
    model = build("llama")
    resumed(model, Store("memory://"), compressed=compressed, **SHORT, **LOOKUP)
    assert not any(module._forward_pre_hooks for module in model.modules())


def compressed_cache(model, tokens):
    cache = CompressedCache(Codec(), model)
    cache.prefill(tokens)
    return cache


@pytest.mark.parametrize("held", [100, 169, 170, 180])
@pytest.mark.parametrize(("name", "mode"), [("llama", "greedy"), ("llama", "assistant"), ("mistral", "lookup")])
def test_a_compressed_cache_may_hold_any_part_of_the_prompt_or_more(zoo, name, mode, held):
    model, store = zoo.model(name, torch.float32), Store("memory://")
    tokens = torch.cat([PROMPT, some_tokens(10, 2)])[:held]
    cache = compressed_cache(model, tokens)
    if held >= len(PROMPT) - 1:  # The longer ones come from the store.
        cache.save(store)
        assert cache.load(store, tokens) == held
    with recording(model) as passes:
        sequence = plain(model, cache, **SHORT, **MODES[mode](model))
    assert torch.equal(sequence, plain(model, **SHORT))
    assert sum(lengths(passes, cache)) <= max(len(PROMPT) - held, 0) + REPLY_WITH_DRAFTS
    cache.save(store)
    assert_right_rows(model, store, sequence[0, :-1], len(PROMPT) + 5)


def test_a_compressed_cache_runs_the_prompt_again_for_its_hidden_states(zoo):
    model = zoo.model(dtype=torch.float32)
    options = {**SHORT, **LOOKUP, "return_dict_in_generate": True, "output_hidden_states": True}
    ours, theirs = (plain(model, cache, **options) for cache in (compressed_cache(model, PROMPT[:-1]), None))
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, atol=1e-4, rtol=1e-4)


def test_a_compressed_cache_leaves_padding_and_chosen_positions_alone(zoo):
    model, results = zoo.model(dtype=torch.float32), []
    for cache in (CompressedCache(Codec(), model), prefill.new_cache(model)):
        given = {prefill.cache_argument(): cache}
        sequence = model.generate(PROMPT[None], attention_mask=(torch.arange(170) > 3)[None].long(), **given, **SHORT)
        results.append((sequence, model(input_ids=PROMPT[None, 5:8], position_ids=torch.arange(3)[None], **given)[0]))
    torch.testing.assert_close(*results)


def test_a_compressed_cache_names_the_prompts_that_it_cannot_resume(zoo):
    model = zoo.model(dtype=torch.float32)
    with pytest.raises(CacheError, match="do not start with"):
        plain(model, compressed_cache(model, some_tokens(50, 2)), **SHORT, **LOOKUP)
    with pytest.raises(CacheError, match="Crop it"):
        plain(model, compressed_cache(model, PROMPT), tokens=PROMPT[:20], **SHORT)


def test_a_compressed_cache_does_not_guess_for_a_model_without_positions():
    model = alibi()
    try:
        sequence = plain(model, compressed_cache(model, PROMPT[:-1]), **SHORT, **LOOKUP)
    except UsageError as error:
        assert "takes no positions" in str(error)
    else:  # Releases of transformers that keep a mask of all ones tell the position by it.
        assert torch.equal(sequence, plain(model, **SHORT))


@pytest.mark.parametrize(("held", "options"), [(100, LOOKUP), (169, LOOKUP), (170, {})], ids=str)
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "deepseek"])
def test_a_restored_cache_raises_when_its_tokens_run_again(zoo, name, held, options):
    model = zoo.model(name)
    cache = kvdelta.prefill(model, PROMPT[:held]).to_transformers()
    with pytest.raises(CacheError, match=r"Use kvdelta\.generate"):
        plain(model, cache, **SHORT, **options)
    assert len(KVCache.from_transformers(cache, PROMPT[:held])) == held


@pytest.mark.parametrize("make", [functools.partial(build, "llama"), alibi], ids=["rope", "alibi"])
def test_a_restored_cache_takes_a_text_that_repeats_it(make):
    model = make()
    cache = kvdelta.prefill(model, PROMPT[:68]).to_transformers()
    assert torch.equal(plain(model, copy.deepcopy(cache), **SHORT), plain(model, **SHORT))
