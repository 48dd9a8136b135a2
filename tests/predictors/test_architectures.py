"""Each architecture is predicted well, not just round-tripped, and continues exactly after a restore."""

import pytest
import torch
from support import bits_per_value, next_logits, same_bits
from zoo import LLAMA_FAMILY, OTHERS, build, some_tokens, tokenizer

import kvdelta
from kvdelta import CacheError, Codec, KVCache, ModelError
from kvdelta.format.frame import Frame
from kvdelta.models import prefill
from kvdelta.profiles import profile


def check_continuation(zoo, name, rung, count):
    model, tokens, codec = zoo.model(name), some_tokens(count + 12), zoo.codec(rung, name)
    cache = prefill.new_cache(model)
    prefill.run(model, tokens[:count], cache)
    restored = codec.decompress(codec.compress(KVCache.from_transformers(cache, tokens[:count])))
    assert same_bits(
        next_logits(model, restored.to_transformers(), tokens[count:]), next_logits(model, cache, tokens[count:])
    )


def whole_cache(zoo, name, count):
    zoo.cache(1, name)  # A dynamic RoPE remembers the longest prompt until it sees a short one.
    cache = prefill.new_cache(zoo.model(name), whole=True)
    prefill.run(zoo.model(name), some_tokens(count), cache)
    return KVCache.from_transformers(cache, some_tokens(count))


@pytest.mark.parametrize("name", LLAMA_FAMILY)
def test_draft_follows_the_model(zoo, name):
    """Ignoring a bias, a norm, a window or a RoPE scaling would cost several bits."""
    kv = whole_cache(zoo, name, 500)
    assert bits_per_value(zoo.codec("draft", name).compress(kv), kv) < 5.4


@pytest.mark.parametrize("name", [*LLAMA_FAMILY, *OTHERS])
def test_linear_finds_the_rope_and_the_first_layer(zoo, name):
    kv = whole_cache(zoo, name, 256)
    linear, static = (Frame(zoo.codec(rung, name).compress(kv)).chunks()[0].streams for rung in ("linear", "static"))
    normalised = name in ("qwen3", "gemma3", "gemma4", "deepseek")  # Their rows are not linear in the embedding.
    assert len(linear[0]) < (0.9 if normalised else 0.4) * len(static[0])


@pytest.mark.parametrize(("name", "kinds"), [("smollm3", [0, None, 0]), ("gemma3", [0, 1, 0]), ("gpt2", [None] * 3)])
def test_each_layer_gets_its_own_rope_or_none(zoo, name, kinds):
    tensors = profile.by_digest(zoo.codec("linear", name).profile).tensors()
    columns = [int(tensors.under(layer).get("rotation", None, dtype="int32")[0]) for layer in range(3)]
    assert [None if column < 0 else column // 16 for column in columns] == kinds


@pytest.mark.parametrize("count", [35, 300])
@pytest.mark.parametrize(
    ("name", "rung"),
    [(name, "draft") for name in LLAMA_FAMILY if name != "dynamic"]
    + [(name, "linear") for name in ["mistral", *OTHERS]],
)
def test_continuing_gives_the_same_logits(zoo, name, rung, count):
    """From 35 tokens, the continuation runs past the end of a window of 40. At 300, the window has long wrapped."""
    check_continuation(zoo, name, rung, count)


@pytest.mark.parametrize("name", ["mistral", "qwen2"])
@pytest.mark.parametrize(("rung", "ceiling"), [("linear", 10.5), ("draft", 6)])
def test_layers_are_predicted_when_their_neighbours_have_dropped_rows(zoo, name, rung, ceiling):
    codec, kv = zoo.codec(rung, name), zoo.cache(1100, name)
    blob = codec.compress(kv)
    assert kv.first(0) == 1100 - 39 and codec.decompress(blob).same_bits(kv)
    assert codec.decompress(blob, start=1000, stop=1080).same_bits(kv.slice(1000, 1080))
    streams = sum(len(stream) for chunk in Frame(blob).chunks() for stream in chunk.streams)
    assert 8 * streams / kv.numel() < ceiling


def test_a_wrapped_window_is_never_sliced_as_if_it_were_whole(zoo):
    wrapped, short = zoo.cache(100, "qwen2"), zoo.cache(30, "qwen2")
    assert [layer.kind for layer in Frame(Codec().compress(wrapped)).header.contents.layers] == [
        "sliding",
        "full",
        "sliding",
    ]
    assert [length for length in range(101) if wrapped.resumable(length)] == [0, 100]
    assert all(short.resumable(length) for length in range(31))
    for attempt in (lambda: wrapped.prefix(99), wrapped.slice(0, 99).to_transformers):
        with pytest.raises(CacheError, match="sliding window"):
            attempt()


@pytest.mark.parametrize(("name", "regime"), [("dynamic", "dynamic:200"), ("longrope", "long")])
def test_the_rope_regime_is_part_of_the_producer(zoo, name, regime):
    codec = zoo.codec("draft", name)
    short, long = (codec.decompress(codec.compress(zoo.cache(count, name))) for count in (100, 200))
    assert (short.producer.rope, long.producer.rope, long.prefix(100).producer.rope) == ("", regime, regime)


def test_draft_names_the_predictors_that_work_instead(zoo):
    with pytest.raises(ModelError, match=r"gpt2\. The predictors `linear` and `static` work"):
        Codec.from_pretrained(zoo.folder("gpt2"), "draft")


def layer_bits(codec, kv):
    streams = Frame(codec.compress(kv)).chunks()[0].streams
    return [8 * len(stream) / len(kv) / shape.channels for stream, shape in zip(streams, kv.shapes, strict=False)]


def test_linear_finds_the_rotated_part_of_a_latent_cache(zoo):
    tensors = profile.by_digest(zoo.codec("linear", "deepseek").profile).tensors().under(0)
    channels, rotation = (tensors.get(name, None, dtype="int32") for name in ("channels", "rotation"))
    assert rotation[0] >= 0 and sorted(channels[:32][channels[:32] >= 0].tolist()) == list(range(24, 32))


def test_keys_follow_from_values_where_one_projection_gives_both(monkeypatch):
    settings = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    model = build("gemma4", **settings, hidden_size=128, global_head_dim=64, sliding_window=512).bfloat16()
    kv, sizes = kvdelta.prefill(model, some_tokens(256)), []
    for name in ("tied", "untied"):
        kvdelta.calibrate(model, tokens=4096, tokenizer=tokenizer(), name=name, progress=False)
        sizes.append(layer_bits(codec := Codec.from_model(model, profile=name), kv)[3])
        assert codec.decompress(codec.compress(kv)).same_bits(kv)
        monkeypatch.setattr("kvdelta.fitting.ties.find", lambda *_: None)
    assert sizes[0] < min(sizes[1] - 0.2, 7)


def test_values_follow_from_keys_in_a_wide_model(zoo):
    """GPT-2's keys alone are as wide as its hidden state."""
    kv = zoo.cache(256, "gpt2")
    unrelated = KVCache(kv.tokens, kv.keys, [values[:, torch.randperm(256)] for values in kv.values])
    codec = zoo.codec("linear", "gpt2")
    assert bits_per_value(codec.compress(kv), kv) < 8 < 9 < bits_per_value(codec.compress(unrelated), kv)


def test_a_small_model_needs_the_same_tokenizer(zoo, tmp_path):
    zoo.model("small-llama").save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="tokenizer"):
        kvdelta.calibrate(zoo.folder("llama"), "small-model", small_model=tmp_path)
