"""Loss happens only when it is asked for, once, and it is always marked."""

import pytest
import torch
from support import bits_per_value, next_logits, rewrite, threads
from zoo import build, some_tokens, tokenizer

import kvdelta
from kvdelta import Codec, FrameError, KVCache, ModelError, Store, UsageError, kernels
from kvdelta.fitting import fisher
from kvdelta.format.frame import Frame
from kvdelta.predictors.lossy import turboquant
from kvdelta.predictors.registry import PREDICTORS, QUANTISERS

RUNGS = [
    "linear@2",
    "static@2",
    "static@3/turboquant-prod",
    "linear@2/turboquant",
    "next-token@2",
]
every_rung = pytest.mark.parametrize("rung", RUNGS)


def error(restored, kv):
    ours, true = (torch.cat([part.float().flatten() for part in (*c.keys, *c.values)]) for c in (restored, kv))
    return float((ours - true).square().sum() / true.square().sum())


def extended(model, kv, count):
    cache, more = kv.to_transformers(), some_tokens(count, 9)
    next_logits(model, cache, more)
    return KVCache.from_transformers(cache, torch.cat([kv.tokens, more]))


def fitted(model, weighting=None, rung="linear@2"):
    options = {"tokens": 1024, "name": "weighed", "weighting": weighting, "tokenizer": tokenizer(), "progress": False}
    return Codec.on_rung(model, rung, kvdelta.calibrate(model, "lossy", **options))


def row_errors(restored, kv, layer):
    """The values' squared error, as [heads, tokens], past the sinks."""
    return (restored.values[layer].float() - kv.values[layer].float())[:, 4:].square().sum(2)


def deaf_to_a_head():
    """A model that ignores the second head of its last layer's values."""
    model = build("llama")
    model.model.layers[-1].self_attn.o_proj.weight.data[:, 32:] = 0
    return model


def turbo(x, bits, inner_product):
    each = torch.full((len(x),), bits).numpy()
    return torch.from_numpy(turboquant.restore(*turboquant.quantize(x.numpy(), each, inner_product), each))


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


@pytest.mark.parametrize(("weighting", "knows"), [("fisher", True), ("variance", False)])
def test_a_weighting_that_runs_the_model_spends_nothing_on_a_head_that_it_ignores(weighting, knows):
    model = deaf_to_a_head()
    kv, codec = kvdelta.prefill(model, some_tokens(300)), fitted(model, weighting, "linear@3")
    read, ignored = row_errors(codec.decompress(codec.compress(kv)), kv, -1).mean(1)
    assert ignored > 4 * read if knows else ignored < 2 * read


def test_gradients_pass_through_a_state_that_is_changed_in_place():
    model = build("qwen3_5_text")
    kv, codec = kvdelta.prefill(model, some_tokens(100)), fitted(model, rung="linear@4")
    restored = codec.decompress(codec.compress(kv.without_states()))
    assert error(restored, kv) < 0.1


def test_a_model_without_gradients_is_told_of_the_weighting_that_needs_none():
    model = build("llama")
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
    with pytest.raises(ModelError, match='the weighting "variance"'):
        fitted(model)


def test_impossible_weightings_are_named(zoo):
    with pytest.raises(UsageError, match="no weighting 'dice'"):
        fitted(zoo.model(), "dice")
    with pytest.raises(UsageError, match=r'"heads" is no longer offered.*"variance"'):
        fitted(zoo.model(), "heads")
    with pytest.raises(UsageError, match='"fisher" runs the model'):
        Codec.from_caches([zoo.cache(1100)], bits=1, weighting="fisher", progress=False)
    with pytest.raises(UsageError, match="too short to weigh"):
        kvdelta.calibrate(zoo.folder("llama"), "lossy", texts=["It is so. " * 4] * 60, tokens=1024, progress=False)


def test_tokens_that_matter_more_get_finer_steps(monkeypatch):
    """The gradients here say that a token matters if its first value in the last layer is positive."""

    def gradients(model, ids, generator):
        kv = kvdelta.prefill(model, ids)
        size = 1 + 7 * (kv.values[-1][:1, :, :1] > 0)
        return [[size * torch.randn(part.shape, generator=generator) for part in rows.pair] for rows in kv.attention]

    monkeypatch.setattr(fisher, "_gradients", gradients)
    model = build("llama")
    kv, codec = kvdelta.prefill(model, some_tokens(500)), fitted(model, rung="linear@4")
    errors, matters = row_errors(codec.decompress(codec.compress(kv)), kv, -1), kv.values[-1][0, 4:, 0] > 0
    assert errors[:, ~matters].mean() > 1.6 * errors[:, matters].mean()


def test_an_error_that_a_chunks_tokens_share_is_removed(zoo):
    """Independent errors leave a mean of 256 tokens with 1/256 of their variance. A shared error leaves far more."""
    kv = zoo.cache(512)
    kv = kv.with_rows(kv.keys, [part + 0.2 if layer == 2 else part for layer, part in enumerate(kv.values)])
    restored = Codec().decompress(zoo.codec("linear@1").compress(kv))
    errors = (restored.values[2].float() - kv.values[2].float())[:, 256:]
    assert errors.mean(1).square().mean() < 4 * errors.square().mean() / 256


def test_a_quantiser_knows_whether_its_chunks_may_need_earlier_tokens():
    needing = {each for method in PREDICTORS.values() if method.needs_tokens for each in method.quantisers}
    assert needing == {each for each in QUANTISERS.values() if each.may_need_tokens}


@pytest.mark.parametrize("change", [lambda s: s[:10], lambda s: s[:-2], lambda s: s[:8] + bytes([s[8] ^ 0xF0]) + s[9:]])
def test_a_damaged_adaptive_stream_is_refused(zoo, change):
    def damage(chunks):
        return [*chunks[:-1], chunks[-1]._replace(streams=[change(bytes(s)) for s in chunks[-1].streams])]

    with pytest.raises(FrameError, match="damaged"):
        Codec().decompress(rewrite(zoo.codec("linear@2").compress(zoo.cache(40)), change_chunks=damage))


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
        ({"quantiser": "adaptive"}, "bits is None"),
        ({"bits": 1, "quantiser": "transform"}, "no longer offered.*Use 'adaptive'"),
        ({"bits": 1, "predictor": "draft"}, "no lossy form"),
        ({"bits": 1.5, "quantiser": "turboquant"}, "1, 2, 3 or 4"),
        ({"bits": 1, "quantiser": "dice"}, "no quantiser"),
    ],
)
def test_impossible_rates_are_named(zoo, options, message):
    with pytest.raises(UsageError, match=message):
        Codec.from_pretrained(zoo.folder("llama"), **options)
