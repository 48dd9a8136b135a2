"""Loss happens only when it is asked for, once, and it is always marked."""

import pytest
import torch
from support import bits_per_value, next_logits, rewrite, threads
from zoo import some_tokens

import kvdelta
from kvdelta import Codec, FrameError, KVCache, Store, UsageError, kernels
from kvdelta.format.frame import Frame
from kvdelta.predictors.lossy import turboquant

RUNGS = ["linear@2", "static@2", "static@3/turboquant-prod", "linear@2/turboquant", "next-token@2"]
every_rung = pytest.mark.parametrize("rung", RUNGS)


def error(restored, kv):
    ours, true = (torch.cat([part.float().flatten() for part in (*c.keys, *c.values)]) for c in (restored, kv))
    return float((ours - true).square().sum() / true.square().sum())


def extended(model, kv, count):
    cache, more = kv.to_transformers(), some_tokens(count, 9)
    next_logits(model, cache, more)
    return KVCache.from_transformers(cache, torch.cat([kv.tokens, more]))


def turbo(x, bits, inner_product):
    each = torch.full((len(x),), bits)
    return turboquant.restore(*turboquant.quantize(x, each, inner_product), each)


@pytest.mark.parametrize(("bits", "distortion"), [(1, 0.363), (2, 0.117), (3, 0.034), (4, 0.0095)])
def test_turboquant_has_the_papers_distortion(bits, distortion):
    vectors = torch.nn.functional.normalize(torch.randn(2000, 256)), torch.eye(256)
    usual, spiked = (float((turbo(x, bits, False) - x).square().sum(1).mean()) for x in vectors)
    assert usual == pytest.approx(distortion, rel=0.03) and spiked < 1.04 * distortion


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_only_the_inner_product_variant_is_unbiased(bits):
    x = torch.nn.functional.normalize(torch.randn(4000, 128))
    shrunk, unbiased = (float((turbo(x, bits, variant) * x).sum(1).mean()) for variant in (False, True))
    assert shrunk < 0.975 and unbiased == pytest.approx(1, abs=0.005)


def test_the_rate_is_the_one_asked_for_and_more_bits_lose_less(zoo):
    kv, errors = zoo.cache(1500), []
    for bits in (0.75, 1.5, 2.5, 4):
        blob = zoo.codec(f"linear@{bits}").compress(kv)
        token_ids = 32 * len(kv) / kv.numel()  # They matter only in a model this narrow.
        assert bits_per_value(blob, kv) - token_ids == pytest.approx(bits, rel=0.05)
        errors.append(error(Codec().decompress(blob), kv))
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 20


def test_prediction_helps_turboquant_and_the_transform_beats_both(zoo):
    kv, codecs = zoo.cache(600), map(zoo.codec, ("static@3", "linear@3/turboquant", "linear@3"))
    alone, on_residual, transform = (error(codec.decompress(codec.compress(kv)), kv) for codec in codecs)
    assert alone == pytest.approx(0.034, rel=0.25) and transform < on_residual < 0.9 * alone


@every_rung
@pytest.mark.parametrize("count", [0, 1, 4, 5, 257])
def test_loss_is_marked_and_spares_the_sinks(zoo, rung, count):
    kv = zoo.cache(max(count, 1)).prefix(count)
    restored = Codec().decompress(zoo.codec(rung).compress(kv))
    assert restored.provenance == "lossy" and torch.equal(restored.tokens, kv.tokens)
    assert restored.prefix(min(count, 4)).same_bits(kv.prefix(min(count, 4))) and restored.same_bits(kv) == (count < 5)


@every_rung
def test_every_back_end_writes_the_same_bytes_for_any_values(zoo, monkeypatch, rung):
    kv = zoo.cache(30)
    kv.values[1][0, 9, :4] = torch.tensor([torch.nan, torch.inf, 3e38, 1e-40])
    with threads(2):
        blob = zoo.codec(rung).compress(kv)
    expected = Codec().decompress(blob)
    assert all(part.isfinite().all() for part in expected.values)
    for name in kernels.available():
        monkeypatch.setenv("KVDELTA_KERNELS", name)
        with threads(1):
            assert zoo.codec(rung).compress(kv) == blob and Codec().decompress(blob).same_bits(expected)


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "deepseek"])
def test_other_architectures(zoo, name):
    kv, codec = zoo.cache(300, name), zoo.codec("linear@4", name)
    restored = codec.decompress(codec.compress(kv))
    assert error(restored, kv) < 0.03 and restored.resumable()


def test_a_range_of_a_lossy_frame_is_that_of_the_whole(zoo):
    blob = zoo.codec("linear@2").compress(zoo.cache(600))
    assert Codec().decompress(blob, start=300, stop=400).same_bits(Codec().decompress(blob).slice(300, 400))


@every_rung
@pytest.mark.parametrize("through_a_file", [False, True])
def test_extending_never_quantises_old_tokens_again(zoo, tmp_path, rung, through_a_file):
    codec = zoo.codec(rung)
    old = codec.decompress(first := codec.compress(zoo.cache(300)))
    if through_a_file:
        old.save(tmp_path / "raw")
        old = KVCache.load(tmp_path / "raw")
    longer = extended(zoo.model(), old, 6)
    restored = codec.decompress(second := codec.compress(longer))
    assert restored.prefix(300).same_bits(old) and not restored.same_bits(longer)
    assert through_a_file or len(second) < len(first) + 2000


def test_tokens_computed_over_loss_stay_marked_even_in_a_lossless_frame(zoo):
    longer = extended(zoo.model(), Codec().decompress(zoo.codec("linear@2").compress(zoo.cache(50))), 3)
    restored = Codec().decompress(zoo.codec("linear").compress(longer))
    assert restored.same_bits(longer) and restored.provenance == "lossy"


def test_a_lossy_frame_cannot_pass_as_exact(zoo):
    blob = rewrite(zoo.codec("linear@2").compress(zoo.cache(20)), lambda h: h["contents"].update(provenance="exact"))
    with pytest.raises(FrameError, match="not marked as lossy"):
        Frame(blob)


def test_a_store_never_serves_loss_to_a_lossless_reader(zoo, location):
    lossy, exact = (Store(location, zoo.codec(rung)) for rung in ("linear@2", "linear"))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    tokens = kvdelta.generate(zoo.model(), lossy, some_tokens(100), **options).sequences[0]
    before = lossy.get(tokens)
    assert len(before) == 103 and before.provenance == "lossy" and exact.get(tokens) is None

    on_top = kvdelta.generate(zoo.model(), exact, tokens, provenance="lossy", **options)
    assert on_top.reused_tokens == 103 and exact.get(on_top.sequences[0]) is None
    assert lossy.get(on_top.sequences[0]).prefix(103).same_bits(before)
    assert kvdelta.generate(zoo.model(), exact, tokens, **options).reused_tokens == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0.1}, "from 0.25 to 4"),
        ({"bits": float("nan")}, "from 0.25 to 4"),
        ({"bits": "1"}, "from 0.25 to 4"),
        ({"quantiser": "transform"}, "bits is None"),
        ({"bits": 1, "predictor": "draft"}, "no lossy form"),
        ({"bits": 1.5, "quantiser": "turboquant"}, "1, 2, 3 or 4"),
        ({"bits": 1, "quantiser": "dice"}, "no quantiser"),
    ],
)
def test_impossible_rates_are_named(zoo, options, message):
    with pytest.raises(UsageError, match=message):
        Codec.from_pretrained(zoo.folder("llama"), **options)
