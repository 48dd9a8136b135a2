"""`KVCache`: its checks, its files, and the way to and from transformers."""

import copy
import stat

import pytest
import safetensors.torch
import torch
import transformers
from support import next_logits, same_bits
from zoo import some_tokens

from kvdelta import CacheError, Codec, KVCache, LimitError, Rows, State, UsageError
from kvdelta.models import prefill

ROWS = torch.zeros(2, 3, 4)
FP8 = ROWS.to(torch.float8_e5m2)


@pytest.mark.parametrize(
    ("tokens", "keys", "values", "extra", "message"),
    [
        ([1, 2], [ROWS], [ROWS], {}, "hold 3 tokens, but 2"),
        ([1, 2, 3, 4], [ROWS], [ROWS], {}, "hold 3 tokens, but 4"),
        ([1, 2, 3], [ROWS], [ROWS[:, :2]], {"windows": [3]}, "values hold 2"),
        ([1, -2, 3], [ROWS], [ROWS], {}, "-2 is out of range"),
        ([1, 2**40, 3], [ROWS], [ROWS], {}, "out of range"),
        ([1, 2**70, 3], [ROWS], [ROWS], {}, "token ids"),
        ([1.0, 2.0, 3.0], [ROWS], [ROWS], {}, "integer"),
        ("abc", [ROWS], [ROWS], {}, "input_ids"),
        ([[1, 2, 3], [4, 5, 6]], [ROWS], [ROWS], {}, "not a batch"),
        ([1, 2, 3], [ROWS.expand(2, -1, -1, -1)], [ROWS[None]], {}, "not a batch"),
        ([1, 2, 3], [ROWS], [], {}, "1 layers of keys, 0 of values"),
        ([1, 2, 3], [], [], {}, "0 layers"),
        ([1, 2, 3], [ROWS.double()], [ROWS.double()], {}, "float64"),
        ([1, 2, 3], [ROWS.tolist()], [ROWS.tolist()], {}, "torch tensor"),
        ([1, 2, 3], [ROWS.to_sparse()], [ROWS.to("meta")], {}, "dense torch tensor"),
        ([1, 2, 3], [ROWS], [ROWS], {"windows": [0]}, "window of 0"),
        ([1, 2, 3], [ROWS], [ROWS], {"provenance": "mine"}, "provenance"),
        ([1, 2, 3], [ROWS], [ROWS], {"placeholders": [5]}, "Placeholders"),
        ([1, 2, 3], [ROWS], [ROWS], {"key_scales": [1], "value_scales": [1]}, "FP8"),
        ([1, 2, 3], [FP8], [FP8], {"key_scales": [1]}, "both"),
        ([1, 2, 3], [FP8], [FP8], {"key_scales": [0], "value_scales": [1]}, "positive"),
        ([1, 2, 3], [FP8], [FP8], {"key_scales": [[1, 2, 3]], "value_scales": [1]}, "each head"),
    ],
)
def test_parts_that_do_not_fit_are_named(tokens, keys, values, extra, message):
    with pytest.raises(CacheError, match=message):
        KVCache(tokens, keys, values, **extra)


def test_limits_hold_for_caches_too():
    with pytest.raises(LimitError, match="layers"):
        KVCache([1, 2, 3], [ROWS] * 1025, [ROWS] * 1025)


def test_a_cache_changed_after_it_was_made_is_checked_again():
    kv = KVCache([1, 2, 3], [ROWS], [ROWS])
    kv = kv.with_rows([ROWS[:, :1]], kv.values)
    with pytest.raises(CacheError, match="hold 1 tokens"):
        Codec().compress(kv)


def test_same_bits_tells_zeros_apart_and_matches_nans():
    def make(value):
        return KVCache([1, 2, 3], [ROWS * value], [ROWS])

    assert make(torch.nan).same_bits(make(torch.nan)) and not make(1).same_bits(make(-1))


def test_a_batch_is_refused(zoo):
    cache = prefill.new_cache(zoo.model())
    zoo.model()(some_tokens(10).view(2, 5), **{prefill.cache_argument(): cache})
    with pytest.raises(CacheError, match="batch of 2"):
        KVCache.from_transformers(cache, some_tokens(5))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_token_too_many_is_refused_even_by_a_wrapped_window(zoo, name):
    with pytest.raises(CacheError, match="seen 60 tokens, but 61"):
        KVCache.from_transformers(zoo.cache(60, name).to_transformers(), some_tokens(61))


def test_an_unused_cache_round_trips(zoo):
    codec = zoo.codec("draft")
    empty = codec.decompress(codec.compress(KVCache.from_transformers(prefill.new_cache(zoo.model()), [])))
    fresh = prefill.new_cache(zoo.model())
    assert same_bits(*(next_logits(zoo.model(), cache, some_tokens(3)) for cache in (empty.to_transformers(), fresh)))


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize("count", [20, 60])
def test_a_static_cache_gives_only_its_filled_rows(zoo, name, count):
    model = zoo.model(name, torch.float32)
    cache = transformers.StaticCache(model.config, max_cache_len=100)
    prefill.run(model, some_tokens(count), cache)
    kv, dynamic = KVCache.from_transformers(cache, some_tokens(count)), zoo.cache(count, name, torch.float32)
    assert kv.windows == dynamic.windows
    torch.testing.assert_close(*(next_logits(model, x.to_transformers(), some_tokens(3)) for x in (kv, dynamic)))


def test_transformers_fp8_cache_keeps_its_elements_and_scales(zoo):
    model = zoo.model()
    cache = transformers.QuantizedCache("fp8", model.config)
    prefill.run(model, some_tokens(20), cache)
    kv = Codec().decompress(Codec().compress(KVCache.from_transformers(cache, some_tokens(20))))
    nothing = torch.zeros(1, 2, 0, 16, dtype=torch.bfloat16)
    assert kv.dtype == torch.float8_e4m3fn
    assert same_bits(kv.to_transformers().layers[1].keys, cache.layers[1].update(nothing, nothing)[0])


def test_provenance_passes_to_tokens_computed_on_top(zoo):
    kv = zoo.cache(10)
    kv.provenance = "lossy"
    cache = copy.deepcopy(Codec().decompress(zoo.codec("static").compress(kv)).to_transformers())
    next_logits(zoo.model(), cache, some_tokens(12)[10:])
    longer = KVCache.from_transformers(cache, some_tokens(12))
    assert (longer.provenance, longer.producer.name) == ("lossy", zoo.folder("llama"))


def test_continuing_leaves_the_restored_cache_alone(zoo):
    kv = zoo.cache(50, "qwen2")
    before = Codec().compress(kv)
    next_logits(zoo.model("qwen2"), kv.to_transformers(), some_tokens(3))
    assert Codec().compress(kv) == before


@pytest.mark.parametrize(
    ("name", "dtype"), [("qwen2", torch.bfloat16), ("llama", torch.float8_e4m3fn), ("gemma4", torch.float32)]
)
def test_raw_files_round_trip_and_are_private(zoo, tmp_path, name, dtype):
    kv, path = (
        Codec().decompress(zoo.codec("static", name).compress(zoo.cache(60, name, dtype))),
        tmp_path / "raw.safetensors",
    )
    kv.save(path)
    loaded = KVCache.load(path)
    assert loaded.same_bits(kv) and (loaded.windows, loaded.producer, loaded.placeholders) == (
        kv.windows,
        kv.producer,
        kv.placeholders,
    )
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_saving_overwrites_only_when_asked(tmp_path):
    kv, path = KVCache([1, 2, 3], [ROWS], [ROWS]), tmp_path / "raw.safetensors"
    path.write_text("mine")
    with pytest.raises(UsageError, match="already exists"):
        kv.save(path)
    assert path.read_text() == "mine"
    kv.save(path, overwrite=True)
    assert KVCache.load(path).same_bits(kv) and list(tmp_path.iterdir()) == [path]


def test_other_programs_files_need_no_metadata(tmp_path):
    path, tensors = (
        tmp_path / "raw.safetensors",
        {"tokens": torch.tensor([4, 5, 6]), "keys.0": ROWS, "values.0": ROWS + 1},
    )
    safetensors.torch.save_file(tensors, path)
    assert KVCache.load(path).same_bits(KVCache([4, 5, 6], [ROWS], [ROWS + 1]))
    safetensors.torch.save_file(tensors | {"state.0": torch.ones(1)}, path)
    with pytest.raises(CacheError, match="damaged or of another kind"):
        KVCache.load(path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2])
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("place", ["keys", "values", "state"])
def test_one_value_that_is_not_finite_is_found(dtype, bad, place):
    def cache(value):
        parts = {name: torch.full((2, 70, 8), 50_000.0) for name in ("keys", "values", "state")}
        parts[place][1, 33, 5] = value
        state = State({"recurrent_0": parts.pop("state"), "ids": torch.arange(3)})
        return KVCache.from_layers(range(70), [state, Rows({name: x.to(dtype) for name, x in parts.items()})])

    assert cache(1.0).is_finite() and cache(1.0).slice(0, 0).is_finite()
    assert not cache(float(bad)).is_finite()
