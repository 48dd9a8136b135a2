"""One suite for every predictor."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, bits_per_value, random_elements, same_bits, threads
from zoo import some_tokens

import kvdelta
from kvdelta import CacheError, Codec, KVCache, ModelError, kernels
from kvdelta.format.frame import Frame

INDEPENDENT, CONTEXTUAL = (
    ["fast", "static", "layerwise", "linear", "sibling"],
    ["draft", "draft:16", "small-model", "next-token"],
)
every_rung = pytest.mark.parametrize("rung", INDEPENDENT + CONTEXTUAL)
every_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


def replace_rows(kv, change):
    return KVCache(
        kv.tokens,
        [change(k) for k in kv.keys],
        [change(v) for v in kv.values],
        key_scales=kv.key_scales,
        value_scales=kv.value_scales,
    )


@every_rung
@pytest.mark.parametrize("count", [0, 1, 255, 256, 257, 1300])
def test_any_length_round_trips(zoo, rung, count):
    codec, kv = zoo.codec(rung), zoo.cache(max(count, 1)).prefix(count)
    restored = codec.decompress(codec.compress(kv))
    assert restored.same_bits(kv) and len(restored) == count
    assert restored.provenance == "exact" and restored.producer == codec.producer(kv.dtype, count)


@every_rung
@every_dtype
def test_every_dtype_shrinks(zoo, rung, dtype):
    codec, kv = zoo.codec(rung), zoo.cache(256, dtype=dtype)
    blob = codec.compress(kv)
    assert codec.decompress(blob).same_bits(kv)
    assert bits_per_value(blob, kv) < 8 * dtype.itemsize - (4 if rung == "draft" else 0.5)


def test_each_rung_is_smaller_than_the_last(zoo):
    kv = zoo.cache(512)
    sizes = [
        bits_per_value(zoo.codec(rung).compress(kv), kv)
        for rung in ("static", "layerwise", "linear", "draft:400", "draft")
    ]
    assert all(larger > smaller + 0.3 for larger, smaller in itertools.pairwise(sizes))


@every_rung
@every_dtype
def test_any_bits_round_trip_and_cost_at_most_their_size(zoo, rung, dtype):
    codec, kv = (
        zoo.codec(rung),
        replace_rows(zoo.cache(300, dtype=dtype), lambda part: random_elements(part.shape, dtype)),
    )
    blob = codec.compress(kv)
    assert codec.decompress(blob).same_bits(kv)
    assert len(blob) < kv.nbytes + 4 * len(kv) + 1500


@every_rung
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(each, id=name, marks=() if name == "bf16" else pytest.mark.slow) for name, each in DTYPES.items()],
)
def test_all_back_ends_write_and_read_the_same_bytes(zoo, monkeypatch, rung, dtype):
    def spoil(part):
        elements, noise = (
            x.view(torch.uint8).unflatten(2, (-1, dtype.itemsize))
            for x in (part.contiguous(), random_elements(part.shape, dtype))
        )
        return torch.where(torch.rand(*part.shape, 1) < 0.01, noise, elements).flatten(2).view(dtype)

    kv = replace_rows(zoo.cache(36, dtype=dtype), spoil)
    with threads(2):
        blob = zoo.codec(rung).compress(kv)
    assert any(stream[0] for stream in Frame(blob).chunks()[0].streams), "some layer must be coded, not raw"
    for name in kernels.available():
        monkeypatch.setenv("KVDELTA_KERNELS", name)
        with threads(1):
            codec = zoo.codec(rung)
            assert codec.compress(kv) == blob and codec.decompress(blob).same_bits(kv)


@every_rung
def test_threads_and_process_settings_do_not_change_the_bytes(zoo, rung):
    kv = zoo.cache(1600)
    kv.values[0][:, ::7] *= 1e-39
    blob = zoo.codec(rung).compress(kv)
    for count in (1, 3):
        with threads(count):
            assert zoo.codec(rung).compress(kv) == blob
    torch.set_flush_denormal(True)
    torch.set_default_dtype(torch.float64)
    try:
        with threads(1):
            assert zoo.codec(rung).compress(kv) == blob
    finally:
        torch.set_flush_denormal(False)
        torch.set_default_dtype(torch.float32)


@every_rung
@pytest.mark.parametrize("layout", ["channels first", "tokens first", "gaps", "gradient"])
def test_memory_layout_is_no_matter(zoo, rung, layout):
    change = {
        "channels first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        "tokens first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        "gaps": lambda x: x.repeat_interleave(2, 2)[:, :, ::2],
        "gradient": lambda x: x.clone().requires_grad_(),
    }[layout]
    codec, kv = zoo.codec(rung), zoo.cache(70)
    assert codec.compress(replace_rows(kv, change)) == codec.compress(kv)


@every_rung
@pytest.mark.parametrize(("start", "stop"), [(0, 10), (250, 520), (512, 600), (300, 300), (600, 600)])
def test_any_range_is_restored_alone(zoo, rung, start, stop):
    codec, kv = zoo.codec(rung), zoo.cache(600)
    assert codec.decompress(codec.compress(kv), start=start, stop=stop).same_bits(kv.slice(start, stop))


@pytest.mark.parametrize("rung", INDEPENDENT)
def test_a_range_needs_only_its_own_chunks(zoo, rung):
    codec, kv = zoo.codec(rung), zoo.cache(600)
    blob = bytearray(codec.compress(kv))
    blob[len(blob) // 4] ^= 1
    assert codec.decompress(blob, start=256).same_bits(kv.slice(256, 600))
    assert codec.decompress(codec.compress(kv, start=300)).same_bits(kv.slice(300, 600))


@every_rung
@pytest.mark.parametrize("start", [1, 256, 300, 600])
def test_a_tail_is_coded_against_its_prefix(zoo, rung, start):
    codec, kv = zoo.codec(rung), zoo.cache(600)
    tail = codec.compress(kv, start=start)
    assert codec.decompress(tail, prefix=kv.prefix(start)).same_bits(kv)
    assert len(tail) < len(codec.compress(kv)) * (600 - start) / 600 + 2500


@pytest.mark.parametrize("rung", CONTEXTUAL)
def test_a_tail_refuses_any_other_prefix(zoo, rung):
    codec, kv = zoo.codec(rung), zoo.cache(80)
    tail, other = codec.compress(kv, start=50), replace_rows(kv, torch.clone)
    if rung.startswith("draft"):
        other.keys[1][0, 3, 0] += 1
    else:  # They read only the tokens.
        other.tokens = kv.tokens.roll(1)
    for prefix in (None, other, kv.prefix(49)):
        with pytest.raises(CacheError, match="prefix"):
            codec.decompress(tail, prefix=prefix)


@every_rung
def test_any_codec_of_the_model_reads_any_frame_and_no_other_model_does(zoo, rung):
    kv = zoo.cache(40)
    blob = zoo.codec(rung).compress(kv)
    assert zoo.codec("linear").decompress(blob).same_bits(kv) and Codec().decompress(blob).same_bits(kv)
    with pytest.raises(ModelError, match="Wrong model"):
        zoo.codec("static", "other-llama").decompress(blob)


@every_rung
def test_token_ids_are_checked_against_the_vocabulary(zoo, rung):
    kv = zoo.cache(5)
    kv.tokens = torch.tensor([1, 2, 320, 4, 5])
    with pytest.raises(CacheError, match="320 is out of range"):
        zoo.codec(rung).compress(kv)


@pytest.mark.parametrize("rung", ["layerwise", "linear", *CONTEXTUAL])
def test_another_models_cache_is_refused(zoo, rung):
    with pytest.raises(ModelError, match="Wrong model"):
        zoo.codec(rung).compress(zoo.cache(5, "small-llama"))


@every_rung
def test_threads_share_a_codec(zoo, rung):
    codec, caches = zoo.codec(rung), [zoo.cache(300, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(codec.compress, caches)) == list(map(codec.compress, caches))


@pytest.mark.parametrize("rung", ["static", "linear", "draft"])
def test_fp8_scales_may_differ_by_head(zoo, rung):
    plain, scale = zoo.cache(256), torch.tensor([0.01, 0.2])
    elements = replace_rows(plain, lambda x: (x / scale[:, None, None]).to(torch.float8_e4m3fn))
    kv = KVCache(plain.tokens, elements.keys, elements.values, key_scales=[scale] * 3, value_scales=[scale] * 3)
    blob = zoo.codec(rung).compress(kv)
    restored = Codec().decompress(blob)
    assert restored.same_bits(kv) and same_bits(restored.key_scales[2], scale)
    assert bits_per_value(blob, kv) < {"static": 7.3, "linear": 6, "draft": 3}[rung]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.integers(1, 3), st.integers(1, 40)] * 2, st.integers(0, 300)), min_size=1, max_size=3),
    st.integers(0, 300),
    st.sampled_from(sorted(DTYPES)),
    st.floats(-40, 38),
)
def test_static_takes_any_shape_and_size(layers, count, name, exponent):
    def part(heads, rows, dim):
        return ((torch.randn(heads, min(rows, count), dim) + 2) * 10**exponent).to(DTYPES[name])

    keys, values = [part(a, rows, b) for a, b, _, _, rows in layers], [part(a, rows, b) for _, _, a, b, rows in layers]
    kv = KVCache(some_tokens(count), keys, values, windows=[rows + 1 for *_, rows in layers])
    restored = Codec().decompress(Codec().compress(kv))
    assert restored.same_bits(kv) and restored.windows == kv.windows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predictor": "psychic"}, "no predictor 'psychic'"),
        ({"predictor": "linear", "window": 8}, "Only draft"),
        ({"predictor": "draft", "window": 0}, "positive"),
        ({"predictor": "static", "profile": "mine"}, "takes no profile"),
        ({"predictor": "small-model"}, "needs a smaller model"),
    ],
)
def test_settings_that_make_no_sense_are_named(zoo, arguments, message):
    with pytest.raises(kvdelta.UsageError, match=message):
        Codec.from_pretrained(zoo.folder("other-llama"), **arguments)


def test_only_static_works_without_a_model():
    with pytest.raises(kvdelta.UsageError, match="from_pretrained"):
        Codec(predictor="draft")
