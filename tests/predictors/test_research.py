"""`sibling`, `next-token` and `replay`."""

import pytest
import torch
from support import bits_per_value, threads
from zoo import some_tokens

import kvdelta
from kvdelta import CacheError, Codec, ModelError, Store, UsageError, kernels
from kvdelta.format.frame import Frame
from kvdelta.models.prefill import surprisal

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")

DOCUMENT = some_tokens(600, 7)


def behind(zoo, header, seed):
    return kvdelta.prefill(zoo.model(), torch.cat([torch.tensor([seed]), some_tokens(header, seed), DOCUMENT]))


def test_a_document_behind_another_header_is_a_smaller_exact_delta(zoo):
    codec, kv, reference = zoo.codec("sibling"), behind(zoo, 9, 2), behind(zoo, 4, 3)
    blob = codec.compress(kv, reference=reference)
    assert codec.decompress(blob, reference=reference).same_bits(kv)
    assert bits_per_value(blob, kv) < bits_per_value(zoo.codec("linear").compress(kv), kv) - 0.5
    for wrong in (None, behind(zoo, 4, 4)):
        with pytest.raises(CacheError, match="`reference`"):
            codec.decompress(blob, reference=wrong)


def test_a_reference_is_used_only_where_it_is_smaller(zoo):
    codec, kv, useless = zoo.codec("sibling"), behind(zoo, 9, 2), behind(zoo, 4, 3)
    for part in (*useless.keys, *useless.values):
        part.normal_(0, 5)
    assert not any(chunk.reference_at is not None for chunk in Frame(codec.compress(kv, reference=useless)).chunks())
    with pytest.raises(UsageError, match="takes no reference"):
        zoo.codec("linear").compress(kv, reference=useless)


def test_a_store_groups_conversations_by_shared_runs_and_outlives_the_representative(zoo, location):
    store, caches = Store(location, zoo.codec("sibling")), [behind(zoo, 3 * seed, seed) for seed in (2, 3, 4)]
    first, *others = (store.put(kv) for kv in caches)
    assert all(saved.new_bytes < 0.97 * first.new_bytes for saved in others)
    assert [branch.group for branch in store.branches()] == [first.id] * 3
    assert all(Store(location, zoo.codec("static")).get(kv.tokens).same_bits(kv) for kv in caches)

    assert store.remove(first.id) == len(caches[0]) and store.get(caches[0].tokens) is None
    assert all(store.get(kv.tokens).same_bits(kv) for kv in caches[1:]) and not store.verify()


def test_eviction_never_takes_a_reference_from_its_deltas(zoo):
    codec, caches = zoo.codec("sibling"), [behind(zoo, seed, seed) for seed in range(2, 9)]
    store = Store("memory://", codec, 3.3 * len(codec.compress(caches[0])), policy="lru")
    for kv in caches:
        store.put(kv)
        assert store.get(kv.tokens).same_bits(kv) and not store.verify()
    assert store.stats().conversations < len(caches)


def test_the_tree_shows_d_and_the_groups(run, zoo):
    with Store("store", zoo.codec("sibling")) as store:
        for middle in (0, 1):
            store.put(kvdelta.prefill(zoo.model(), torch.cat([some_tokens(40), torch.tensor([middle]), DOCUMENT])))
    common = "store", "tree", "-s", "store", "-m", zoo.folder("llama")
    expected = surprisal(zoo.model(), some_tokens(40))
    assert [b["d"] for b in run(*common, "--json").json() if b["start"] == 40] == [pytest.approx(expected, rel=0.01)]
    assert "in the group of" in run(*common).out and "represents its group" in run(*common).out


def test_running_candidates_beats_the_linear_form_on_text_that_the_model_expects(zoo):
    tokens = zoo.model().generate(some_tokens(4)[None], max_new_tokens=120, min_new_tokens=120, do_sample=False)[0]
    kv = kvdelta.prefill(zoo.model(), tokens)
    linear, candidates = (zoo.codec(rung).compress(kv) for rung in ("next-token", "next-token:1"))
    assert Codec().decompress(candidates).same_bits(kv) and len(candidates) < 0.9 * len(linear)


@pytest.mark.slow
def test_replay_costs_the_texts_entropy_and_decodes_on_any_back_end(zoo, monkeypatch):
    kv = zoo.cache(150)
    with threads(2):
        blob = zoo.codec("replay").compress(kv)
    size = 8 * len(Frame(blob).chunk(0).streams[0])
    assert size - 48 == pytest.approx(surprisal(zoo.model(), kv.tokens), rel=0.02)
    monkeypatch.setenv("KVDELTA_KERNELS", kernels.available()[1])
    restored = Codec().decompress(blob)
    assert restored.same_bits(kv) and restored.provenance == "exact"


def test_replay_never_calls_a_cache_exact_that_it_did_not_verify(zoo):
    codec, kv = zoo.codec("replay"), zoo.cache(20)
    kv.keys[2].view(torch.int16)[0, 7, 0] ^= 1
    restored = codec.decompress(codec.compress(kv))
    assert restored.provenance == "recomputed" and not restored.same_bits(kv)
    assert torch.allclose(restored.keys[2], kv.keys[2], atol=0.1)


@pytest.mark.parametrize(("count", "start"), [(0, 0), (1, 0), (30, 12), (30, 30)])
def test_replay_of_any_length_and_of_a_tail(zoo, count, start):
    codec, kv = zoo.codec("replay"), zoo.cache(max(count, 1)).prefix(count)
    assert codec.decompress(codec.compress(kv, start=start), prefix=kv.prefix(start) if start else None).same_bits(kv)


def test_replay_refuses_what_its_model_would_not_recompute(zoo):
    with pytest.raises(CacheError, match="FP8"):
        zoo.codec("replay").compress(zoo.cache(9, dtype=torch.float8_e4m3fn))
    kv = zoo.cache(9, "other-llama")
    kv.producer = zoo.codec("static", "other-llama").producer(kv.dtype, 9)
    with pytest.raises(ModelError, match="Wrong model"):
        zoo.codec("replay").compress(kv)
