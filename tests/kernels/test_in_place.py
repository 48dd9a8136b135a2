"""Fixed-width codes, attention that reads them in place, and compressed caches of models with windows and states."""

import copy
import warnings

import numpy as np
import pytest
import torch
from kernel_cases import attended, rand, random_codes
from support import NATIVE, bits_per_value, next_logits, same_bits
from zoo import build, some_tokens

import kvdelta
from kvdelta import CacheError, Codec, CompressedCache, FrameError, Store, StoreWarning, UsageError, kernels
from kvdelta.engines.transformers import self_drafting
from kvdelta.engines.transformers.compressed import chunks
from kvdelta.engines.transformers.self_drafting import SelfDrafter
from kvdelta.format.frame import Frame
from kvdelta.kernels.codes import Planes
from kvdelta.models import prefill
from kvdelta.predictors.lossy.fixed import Fixed
from kvdelta.predictors.rung import Rung

GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


@pytest.mark.parametrize("backend", NATIVE)
def test_every_back_end_attends_over_codes_as_specified(backend):
    for seed in range(12):
        ours, theirs = (attended(kernels.select(name), *random_codes(seed)) for name in (backend, "reference"))
        np.testing.assert_allclose(ours, theirs, atol=0.02, rtol=1e-3)


def test_planes_hold_every_code():
    planes = Planes((40, 24, 24, 16, 8, 8))
    cells = (rand(300, 40) * (1 << planes.widths())).astype(np.int32)
    assert same_bits(
        planes.unpack(planes.pack(cells))[:, :40], (2 * cells + 1 - (1 << planes.widths())).astype(np.int8)
    )


def test_the_rate_is_kept_and_a_higher_one_is_closer(zoo):
    kv, errors = zoo.cache(1028), []
    for bits in (1, 2.5, 4):
        blob = (codec := zoo.codec(f"layerwise@{bits}/fixed")).compress(kv)
        assert bits - 0.2 < bits_per_value(blob, kv) < bits + 0.35
        errors.append(float((codec.decompress(blob).values[1] - kv.values[1]).float().norm() / kv.values[1].norm()))
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.25


def test_a_stream_of_the_wrong_size_is_refused_before_attention_reads_it(zoo):
    cache = CompressedCache(zoo.codec("layerwise@2"), zoo.model())
    cache.prefill(some_tokens(200))
    *sinks, last = cache.rows._chunks
    cache.rows._chunks = (
        *sinks,
        last._replace(chunk=last.chunk._replace(streams=[x[:-1] for x in last.chunk.streams])),
    )
    with pytest.raises(FrameError, match="malformed"):
        cache.prefill(some_tokens(201))


@pytest.fixture
def expansions(monkeypatch):
    """Lists the layers that are expanded."""
    seen, layer = [], chunks.Expansion.layer
    monkeypatch.setattr(chunks.Expansion, "layer", lambda self, *given: seen.append(given[0]) or layer(self, *given))
    return seen


def learnt(zoo, name, predictor="layerwise", bits=None):
    caches = [
        kvdelta.prefill(zoo.model(name, torch.float32), some_tokens(39 * 32, 9)[39 * x :][:39]) for x in range(32)
    ]
    return Codec.from_caches(caches, zoo.model(name).config, predictor, bits, progress=False)


@pytest.mark.parametrize(
    ("name", "in_place"),
    [
        *((name, True) for name in ("llama", "gpt2", "gpt_neox", "cohere", "smollm3", "gemma4", "qwen3_5_text")),
        *((name, False) for name in ("gpt_oss", "deepseek")),  # Attention with sinks, and over a latent.
    ],
)
def test_steps_read_codes_in_place_and_give_what_the_expanded_rows_give(zoo, expansions, name, in_place):
    model, tokens, store = (
        zoo.model(name, torch.float32),
        some_tokens(440),
        Store("memory://", learnt(zoo, name, bits=3)),
    )
    first, ours = (CompressedCache(store.codec, model) for _ in range(2))
    first.prefill(tokens[:420])
    first.save(store)
    assert ours.load(store, tokens) == 420
    theirs = store.get(tokens, producer=first._producer(420)).to_transformers()
    expansions.clear()
    for piece in tokens[420:].split([1, 1, 5, 13]):
        torch.testing.assert_close(
            *(prefill.log_probabilities(model, piece, x) for x in (ours, theirs)), atol=5e-3, rtol=0
        )
    assert bool(expansions) != in_place


def test_a_wide_layer_is_read_a_group_at_a_time(expansions):
    model = build("llama", num_hidden_layers=1, head_dim=160, num_key_value_heads=4)
    codec = Codec.from_caches([kvdelta.prefill(model, some_tokens(1100))], model.config, "layerwise", 3, progress=False)
    (ours := CompressedCache(codec, model)).prefill(tokens := some_tokens(200, 2))
    theirs, mask = copy.deepcopy(ours), torch.arange(201)[None] != 50
    expansions.clear()
    logits = next_logits(model, ours, tokens[:1])
    assert not expansions and len(ours.rows.in_place.layers[0][0]._groups) == 2
    with torch.no_grad():  # A mask that hides a coded token is honoured, by expanding the layer.
        masked = model(tokens[None, :1], attention_mask=mask, **{prefill.cache_argument(): theirs}).logits[0]
    assert expansions and 0 < (logits - masked).abs().max() < 0.2


def test_codes_are_cut_saved_and_loaded_and_never_quantised_twice(zoo, monkeypatch):
    def codes(cache, stop):
        streams = [(held.chunk, held.chunk.streams[1][64:]) for held in cache.rows._chunks if held.is_fixed]
        return b"".join(data for _, data in streams)[: (stop - 4) * len(streams[0][1]) // (streams[0][0].stop - 4)]

    model, tokens, store = zoo.model(), some_tokens(700), Store("memory://", zoo.codec("layerwise@2"))
    first, second = (CompressedCache(store.codec, model) for _ in range(2))
    first.prefill(tokens[:600])
    (branch := copy.deepcopy(first)).crop(300)
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", StoreWarning)
        patch.delattr(Fixed, "encode")
        assert branch.save(store).new_tokens == 300
        first.crop(500)
        assert first.save(store).new_tokens == 200 and second.load(store, tokens[:450]) == 450
    assert second.rows.in_place and codes(second, 450) == codes(first, 450) and store.verify() == []


def test_lossy_layerwise_stores_nothing_unless_its_quantiser_is_named(zoo, run):
    kv, codec = zoo.cache(100), zoo.codec("layerwise@2")
    for refused in (
        lambda: codec.compress(kv),
        lambda: Store("memory://", codec).put(kv),
        lambda: Store("memory://", ladder="layerwise@2"),
        lambda: zoo.codec("layerwise@2/adaptive"),
    ):
        with pytest.raises(UsageError, match="Use sequential"):
            refused()
    kv.save("kv.safetensors")
    assert "Use sequential" in run("compress", "kv.safetensors", "-p", "layerwise", "--bits", 2).err
    assert all(str(Rung.parse(text)) == text for text in ("layerwise@2", "layerwise@2/fixed"))


def test_exact_chunks_are_quantised_as_they_load_and_entropy_coded_ones_stay_as_they_are(zoo):
    model, kv, cache = zoo.model(), zoo.cache(300), CompressedCache(zoo.codec("layerwise@2"), zoo.model())
    (exact := Store("memory://", zoo.codec("linear"))).put(kv)
    assert cache.load(exact, kv.tokens) == 300 and cache.rows.in_place and cache.nbytes < kv.nbytes / 4
    (lossy := Store("memory://", zoo.codec("linear@2"))).put(kv)
    with pytest.warns(StoreWarning, match="/fixed"):
        assert cache.load(lossy, kv.tokens) == 300
    assert same_bits(*(next_logits(model, x, kv.tokens[:2]) for x in (cache, lossy.get(kv.tokens).to_transformers())))


def test_fixed_codes_are_an_ordinary_frame_of_version_2(zoo):
    kv, codec = zoo.cache(100, "qwen2"), zoo.codec("layerwise@2/fixed", "qwen2")
    assert Frame(blob := codec.compress(kv)).version == 2 and Codec().decompress(blob).firsts == kv.firsts


@pytest.mark.usefixtures("keeping_replies")
@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1", "nemotron_h", "jamba", "gemma4", "mistral"])
def test_hybrids_and_shared_rows_generate_and_resume_as_a_dynamic_cache_does(zoo, name):
    model, prompt = zoo.model(name, torch.float32), some_tokens(200)
    whole = model.generate(prompt[None], **GREEDY)[0]
    for kept, reused in ((180, 170), (212, 211)):
        store, turn = Store("memory://", Codec("fast")), torch.cat([whole[:kept], prompt[:9]])
        kvdelta.generate(model, store, prompt[:20], **GREEDY | {"max_new_tokens": 1, "min_new_tokens": 1})
        first = kvdelta.generate(model, store, prompt, compressed=True, checkpoints=[170], **GREEDY)
        later = kvdelta.generate(model, store, turn, compressed=True, **GREEDY)
        assert later.reused_tokens == reused and store.verify() == [] and torch.equal(first.sequences[0], whole)
        assert torch.equal(later.sequences, model.generate(turn[None], **GREEDY))
    assert kvdelta.generate(model, store, turn, **GREEDY).reused_tokens == len(turn) - 1


def test_a_state_cannot_be_cropped_and_a_copy_has_its_own(zoo):
    model, tokens = zoo.model("qwen3_5_text"), some_tokens(200)
    (cache := CompressedCache(Codec("fast"), model)).prefill(tokens)
    other = copy.deepcopy(cache)
    with pytest.raises(CacheError, match="cannot go back"):
        cache.crop(-1)
    assert same_bits(next_logits(model, cache, tokens[:3]), next_logits(model, other, tokens[:3]))


def drafted(zoo, name, prompt, **options):
    model = zoo.model(name, torch.float32)
    (cache := CompressedCache(Codec("fast"), model, whole_windows=False)).prefill(prompt[:-1])
    drafter, inputs = SelfDrafter(model, cache), {"attention_mask": torch.ones_like(prompt)[None]}
    return drafter, drafter.generate(input_ids=prompt[None], **inputs, **{prefill.cache_argument(): cache}, **options)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "gemma4", "deepseek"])
def test_drafts_share_passes_and_greedy_search_gives_the_whole_caches_tokens(zoo, monkeypatch, name):
    monkeypatch.setattr(self_drafting, "WINDOW", 8)
    prompt, options = some_tokens(400), {"max_new_tokens": 30, "min_new_tokens": 30, "repetition_penalty": 1.3}
    drafter, ours = drafted(zoo, name, prompt, **options)
    assert torch.equal(ours, zoo.model(name, torch.float32).generate(prompt[None], **options))
    assert drafter.accepted > 3 and (drafter.rejected or name == "gemma3")  # Its few full layers change no token.


def test_drafts_see_the_rows_that_each_head_reads_most(monkeypatch):
    monkeypatch.setattr(self_drafting, "WINDOW", 2)
    (keys, values), queries, kept = torch.randn(2, 2, 1500, 8), torch.randn(2, 3, 8), []
    keys[0, [5, 1400]], keys[1, [77, 78]] = 9 * queries[0, :2], 9 * queries[1, 1:]
    _, total, sums = self_drafting._Choosing(keys, values, kept.append).attend(queries)
    torch.testing.assert_close(sums / total, (queries @ keys.mT * 0.6931472).softmax(2) @ values, atol=1e-4, rtol=0)
    assert kept[0].sort().values.tolist() == [[5, 1400], [77, 78]]


def test_a_draft_that_sees_everything_is_always_accepted(zoo, monkeypatch):
    monkeypatch.setattr(self_drafting, "WINDOW", 1000)
    drafter, _ = drafted(zoo, "gemma3", some_tokens(400), max_new_tokens=40, min_new_tokens=40, do_sample=True)
    assert drafter.accepted == drafter.drafted > 25


@pytest.mark.slow
def test_sampling_keeps_the_whole_caches_distribution(zoo, monkeypatch):
    """The second token is the first that is drafted, here from a view that is too short to be right."""
    monkeypatch.setattr(self_drafting, "WINDOW", 0)
    model, prompt, counts = zoo.model(dtype=torch.float32), some_tokens(161), torch.zeros(3)
    (cache := CompressedCache(Codec("fast"), model)).prefill(prompt[:-1])
    with torch.no_grad():
        context = torch.cat([prompt, torch.tensor([7])])[None]
        exact, near = model(context).logits[0, -1], model(context[:, -34:]).logits[0, -1]
    allowed = [*(exact - near).argsort()[[0, -1]].tolist(), int((exact - near).abs().argmin())]
    options = {
        "prefix_allowed_tokens_fn": lambda _, ids: allowed if len(ids) > len(prompt) else [7],
        "max_new_tokens": 3,
    }
    for _ in range(150):
        options[prefill.cache_argument()] = own = copy.deepcopy(cache)
        ids = (drafter := SelfDrafter(model, own)).generate(input_ids=prompt[None], do_sample=True, **options)
        counts[allowed.index(ids[0, -2])] += drafter.drafted
    assert counts / 150 == pytest.approx(exact[allowed].softmax(0), abs=0.1)


@pytest.mark.parametrize(
    ("rung", "length", "options", "drafts"),
    [
        ("fast", 400, {}, True),
        ("fast", 400, {"self_draft": False}, False),
        ("fast", 400, {"stopping_criteria": [lambda *_: False]}, False),
        ("fast", 100, {}, False),
        ("layerwise@2", 400, {}, False),
    ],
)
def test_generate_drafts_where_that_wins(zoo, monkeypatch, rung, length, options, drafts):
    calls, draft = [], SelfDrafter._draft
    monkeypatch.setattr(SelfDrafter, "_draft", lambda *given: calls.append(1) or draft(*given))
    store = Store("memory://", zoo.codec(rung))
    result = kvdelta.generate(zoo.model(), store, some_tokens(length), compressed=True, **GREEDY, **options)
    assert bool(calls) == drafts and result.saved.tokens == length + 11
