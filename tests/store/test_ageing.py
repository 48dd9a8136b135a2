"""Cold conversations go down a store's ladder before any is evicted."""

import pytest
import torch
from zoo import some_tokens

import kvdelta
from kvdelta import Store, UsageError
from kvdelta.store.backends import connect
from kvdelta.store.entry import seal, unseal

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")


@pytest.fixture
def caches(zoo):
    for rung in ("draft", "linear@1", "replay"):
        zoo.codec(rung)
    shared = some_tokens(40)
    return [
        kvdelta.prefill(zoo.model(), torch.cat([shared, torch.tensor([seed]), some_tokens(400, seed)]))
        for seed in range(2, 6)
    ]


def squeezed(location, codec, caches, share, ladder):
    store = Store(location, codec, policy="lru")
    for kv in caches:
        store.put(kv)
    cap = share * store.stats().stored_bytes
    store = Store(location, codec, cap, ladder=ladder)
    store.gc()
    assert store.stats().stored_bytes <= cap and not store.verify()
    return store


@pytest.mark.parametrize(
    ("saved", "read"),
    [
        ("linear@1/transform", "linear@1"),
        ("layerwise@2", "sequential@2"),
        ("layerwise@2/transform", "sequential@2"),
        ("layerwise@2/fixed", "layerwise@2/fixed"),
    ],
)
def test_a_saved_ladder_is_read_with_the_rungs_that_are_offered_now(tmp_path, saved, read):
    Store(tmp_path, ladder="linear@1").gc()
    backend = connect(tmp_path)
    fields = unseal(backend.read("settings"))[0]
    fields[fields.index(["linear@1"])] = [saved]
    backend.update("settings", lambda _: seal(fields))
    (store := Store(tmp_path)).gc()
    assert store.stats().ladder == (read,)


def test_without_a_ladder_nothing_is_aged(zoo, caches):
    store = squeezed("memory://no-ladder", zoo.codec("linear"), caches, 0.8, None)
    assert len(store.get(caches[0].tokens, provenance="lossy")) < len(caches[0])


def test_an_exact_rung_keeps_every_bit(zoo, caches, location):
    store = squeezed(location, zoo.codec("static"), caches, 0.8, ["linear", "draft"])
    assert all(store.get(kv.tokens).same_bits(kv) for kv in caches)
    assert {"static"} < {rung for branch in store.branches() for rung in branch.rungs}


@pytest.mark.parametrize(
    ("ladder", "provenance"), [("linear@1", "lossy"), ("sequential@1", "lossy"), ("replay", "recomputed")]
)
def test_a_demoted_conversation_is_served_only_to_those_who_accept_it(zoo, caches, location, ladder, provenance):
    store = squeezed(location, zoo.codec("linear"), caches, 0.7, ladder)
    assert store.get(caches[-1].tokens).same_bits(caches[-1])
    cold = store.get(caches[0].tokens, provenance=provenance)
    assert (len(cold), cold.provenance) == (len(caches[0]), provenance)
    assert store.get(caches[0].tokens).same_bits(caches[0].prefix(40))


def test_the_whole_ladder_keeps_every_conversation_in_a_quarter_of_the_room(zoo, caches):
    store = squeezed("memory://ladder", zoo.codec("draft"), caches, 0.25, ["draft", "linear@1", "replay"])
    assert [len(store.get(kv.tokens, provenance="lossy")) for kv in caches] == [len(kv) for kv in caches]


def test_deltas_are_coded_again_before_their_reference_loses_its_bits(zoo, caches):
    cold, warm = (kvdelta.prefill(zoo.model(), torch.cat([torch.tensor([i]), caches[0].tokens])) for i in (0, 1))
    store = squeezed("memory://deltas", zoo.codec("sibling"), [cold, warm], 0.9, ["linear@1"])
    assert store.get(warm.tokens).same_bits(warm) and store.get(cold.tokens, provenance="lossy").provenance == "lossy"


def test_writes_age_the_store_as_it_fills(zoo, caches):
    codec = zoo.codec("linear")
    store = Store("memory://", codec, 2.5 * len(codec.compress(caches[0])), ladder=["linear@1"])
    assert [store.put(kv).tokens for kv in caches] == [len(kv) for kv in caches]
    assert [len(store.get(kv.tokens, provenance="lossy")) for kv in caches] == [len(kv) for kv in caches]


@pytest.mark.parametrize("ladder", [["replay", "draft"], ["linear@2", "linear@1"], ["sibling"], ["psychic"]])
def test_impossible_ladders_are_named(ladder):
    with pytest.raises(UsageError):
        Store("memory://", ladder=ladder)
