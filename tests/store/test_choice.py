"""How `auto` chooses a rung by speed, and when a restore is skipped."""

import pytest
from learning_helpers import feed, learnt, quick, traffic  # noqa: F401
from stores import entries
from zoo import some_tokens

import kvdelta
from kvdelta import Codec, Store, UsageError
from kvdelta.store import costs
from kvdelta.store.auto import trial
from kvdelta.store.auto.choice import Choice, Option


def options(link):
    """They decode 100,000, 20,000 and 5,000 tokens a second."""
    rungs = ("fast", 1040, 1e-5), ("layerwise", 910, 5e-5), ("linear", 830, 2e-4)
    return [Option(name, None, size, seconds, size / link) for name, size, seconds in rungs]


@pytest.mark.parametrize(
    ("prefill", "link", "rung", "why"),
    [
        (None, 1e10, "linear", "no prefill has been timed"),
        (1_000, 1e10, "linear", "the smallest that restores 4x sooner"),
        (1_300, 1e10, "layerwise", "the smallest that restores 4x sooner"),
        (1_000, 1e7, "layerwise", "the smallest that restores 4x sooner"),
        (6_000, 1e10, "fast", "the smallest that restores 4x sooner"),
        (50_000, 1e10, "fast", "the quickest"),
        (50_000, 1e5, "linear", "the quickest"),
    ],
)
def test_it_takes_the_smallest_rung_with_a_lead_or_else_the_quickest(prefill, link, rung, why):
    choice = Choice(prefill, options(link))
    assert choice.chosen.rung == rung and str(choice).startswith(rung) and why in str(choice)


def test_a_quicker_engine_moves_the_store_back_to_a_quicker_rung(run, monkeypatch):
    seconds = {"fast": 1e-3, "layerwise": 5e-3, "linear": 2e-2}  # Measured on rows this small, any order can come up.
    monkeypatch.setattr(trial, "_decode_seconds", lambda codec, blob: seconds[codec.prediction.predictor])
    monkeypatch.setattr(trial, "seconds_per_byte", lambda storage, entries: 1e-10)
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
