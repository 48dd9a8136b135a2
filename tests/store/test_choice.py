"""How `auto` chooses a rung by speed, and when a restore is skipped."""

import time

import pytest
from learning_helpers import feed, learnt, quick, traffic  # noqa: F401
from stores import entries
from zoo import some_tokens

import kvdelta
from kvdelta import Codec, Store, UsageError
from kvdelta.format.frame import Frame
from kvdelta.kernels import threads
from kvdelta.store import costs, engine_of
from kvdelta.store.auto import status, trial
from kvdelta.store.auto.choice import Choice, Option


def options(link):
    """They decode 100,000, 20,000 and 5,000 tokens a second."""
    rungs = ("fast", 1040, 1e-5), ("layerwise", 910, 5e-5), ("linear", 830, 2e-4)
    return [Option(name, None, size, seconds, size / link) for name, size, seconds in rungs]


@pytest.mark.parametrize(
    ("prefill", "link", "rung", "cold", "why"),
    [
        (None, 1e10, "linear", "linear", "no prefill has been timed"),
        (1_000, 1e10, "linear", "linear", "the smallest that restores 4x sooner"),
        (1_300, 1e10, "layerwise", "linear", "the smallest that restores 4x sooner"),
        (1_000, 1e7, "linear", "linear", "the smallest that restores 4x sooner"),  # Reading overlaps with decoding.
        (6_000, 1e10, "fast", "layerwise", "cold conversations move to layerwise"),
        (50_000, 1e10, "fast", "fast", "the quickest"),
        (50_000, 1e5, "linear", "linear", "the quickest"),
    ],
)
def test_it_takes_the_smallest_rung_with_a_lead_or_else_the_quickest(prefill, link, rung, cold, why):
    choice = Choice(prefill, options(link))
    assert (choice.chosen.rung, choice.cold.rung) == (rung, cold)
    assert str(choice).startswith(rung) and why in str(choice)


@pytest.fixture
def timed(monkeypatch):
    """Measured on rows this small, any order can come up. Returns the thread counts that rungs were timed on."""
    seconds, counts = {"fast": 1e-6, "layerwise": 5e-6, "linear": 2e-5}, set()

    def decode_seconds(codec, blob):
        counts.add(threads.count())
        return seconds[codec.prediction.predictor] * len(Frame(blob).tokens)

    monkeypatch.setattr(trial, "_decode_seconds", decode_seconds)
    monkeypatch.setattr(trial, "seconds_per_byte", lambda storage, entries: 1e-10)
    return counts


def test_beside_a_quick_engine_only_cold_conversations_move_to_a_smaller_rung(timed, tmp_path):
    store, now = Store(tmp_path / "kv", prefill_rate=100_000), time.time()
    store._runtime.trie.clock = lambda: now
    engine_of(store)._runtime.costs.restore_threads = 2

    def put(seed):
        store.put(traffic(seed))
        store._runtime.learner.wait()
        return [{step.entry.rung for step in engine_of(store).match(traffic(x).tokens).path} for x in (0, 1, seed)]

    assert [put(seed) for seed in range(4)][-1] == [{"fast"}] * 3 and timed == {2}
    now += 1.1 * status.COLD_SECONDS
    store.get(traffic(1).tokens), store.gc(profiles=True)
    assert put(4) == [{"layerwise"}, {"fast"}, {"fast"}]
    assert store.get(traffic(0).tokens).same_bits(traffic(0)) and not store.verify()


def test_a_new_fit_does_not_write_the_whole_store_again(timed, tmp_path):
    store, frames = Store(tmp_path / "kv", prefill_rate=1), set()
    for seed in range(9):
        store.put(traffic(seed, kind=int(seed >= 4)))
        store._runtime.learner.wait()
        frames |= {entry.blob for entry in entries(tmp_path / "kv")}
    assert len({entry.coding for entry in entries(tmp_path / "kv")}) > 1 and len(frames) <= 2 * (9 + 4)


def test_a_quicker_engine_moves_the_store_back_to_a_quicker_rung(run, timed):
    feed(Store("kv", Codec("auto"), prefill_rate=1), range(5))
    assert {entry.rung for entry in entries("kv")} == {"linear"}
    feed(store := Store("kv", Codec("auto"), prefill_rate=1e9), [5])
    assert {entry.rung for entry in entries("kv")} == {store.choices()[0].chosen.rung} == {"fast"}
    assert learnt("kv") == [None] and store.get(traffic(0).tokens).same_bits(traffic(0))
    assert "fast: the quickest" in " ".join(run("store", "stats", "-s", "kv").out.split())


@pytest.fixture
def hasty(monkeypatch):
    """Even a tiny restore is timed, and is given no benefit of the doubt."""
    monkeypatch.setattr(costs, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(costs, "_MARGIN_SECONDS", 0)


@pytest.mark.parametrize(("rate", "skips"), [(1e9, True), (1e-3, False)])
def test_a_restore_that_would_lose_to_the_prefill_is_skipped(hasty, zoo, rate, skips):
    store, ids = Store.for_model("memory://", zoo.model(), "auto", prefill_rate=rate), some_tokens(300)
    results = [kvdelta.generate(zoo.model(), store, ids, max_new_tokens=2, do_sample=False) for _ in range(4)]
    assert [result.reused_tokens for result in results] == [0, 299, 299, 0 if skips else 299]
    assert ("a prefill" in (results[-1].reason or "")) == skips and results[-1].sequences.equal(results[0].sequences)
    assert len(store.get(ids)) == 300


def test_generate_times_its_prefills(zoo):
    store = Store.for_model("memory://", zoo.model(), "auto")
    kvdelta.generate(zoo.model(), store, some_tokens(300), max_new_tokens=1)
    (seen,) = store._runtime.costs._by_root.values()
    assert seen._prefills[0] in (299, 300) and seen.prefill_rate > 0


@pytest.mark.parametrize("rate", [0, -5, float("nan"), "fast"])
def test_an_impossible_prefill_rate_is_named(rate):
    with pytest.raises(UsageError, match="tokens per second"):
        Store("memory://", prefill_rate=rate)
