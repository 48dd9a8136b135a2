"""The rung `auto`: a store that fits a profile on what it holds."""

import subprocess
import sys
import threading

import pytest
import torch
from learning_helpers import feed, learnt, quick, traffic  # noqa: F401
from stores import entries
from zoo import some_tokens

import kvdelta
from kvdelta import Codec, Store, StoreWarning
from kvdelta.fitting import calibration
from kvdelta.models.model import load_model
from kvdelta.profiles import profile
from kvdelta.store import admin_of
from kvdelta.store.auto import choice, status
from kvdelta.store.backends import connect

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")


def test_it_saves_at_once_learns_in_the_background_and_recodes_what_it_held(location, new_home):
    store = Store(location, Codec("auto"))
    before = [store.put(traffic(seed)).new_bytes for seed in range(4)]
    store._runtime.learner.wait()
    assert {entry.rung for entry in entries(location)} == {"linear"} and store.put(traffic(9)).new_bytes < 0.8 * min(
        before
    )
    assert store.stats().stored_bytes < sum(before) and not store.verify()
    new_home("a host that never fitted")
    assert all(Store(location).get(kv.tokens).same_bits(kv) for kv in map(traffic, (0, 3, 9)))


def test_requests_go_on_while_a_fit_is_stuck_and_close_gives_it_up(tmp_path, monkeypatch):
    store, started, gate, fit = (
        Store(tmp_path / "kv", Codec("auto")),
        threading.Event(),
        threading.Event(),
        calibration.fit_from_caches,
    )
    monkeypatch.setattr(calibration, "fit_from_caches", lambda *a, **k: (started.set(), gate.wait(60), fit(*a, **k))[2])
    for seed in range(6):
        store.put(kv := traffic(seed))
        assert store.get(kv.tokens).same_bits(kv)
    assert started.wait(60)
    store._runtime.learner._closing.set(), gate.set(), store.close()
    assert learnt(tmp_path / "kv") == [None] and not profile.installed()
    Store(tmp_path / "kv").learn()
    assert learnt(tmp_path / "kv") == [profile.installed()[0].digest]


def test_a_killed_fit_is_taken_over_when_its_lease_runs_out(tmp_path):
    store = Store(tmp_path / "kv", Codec("auto"))
    feed(store, range(3))
    (root,) = status.every(backend := connect(tmp_path / "kv"))
    status.change(backend, root, lambda each: each._replace(tokens=5000))
    program = (
        "import os, sys, kvdelta; from kvdelta.fitting import calibration\n"
        "calibration.fit_from_caches = lambda *a, **k: os.kill(os.getpid(), 9); kvdelta.Store(sys.argv[1]).learn()"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "kv"], check=False).returncode == -9
    feed(store, [3])
    assert learnt(tmp_path / "kv") == [None]
    now = status.read(backend, root).lease + 1
    store._runtime.trie.clock = lambda: now
    store.learn()
    assert learnt(tmp_path / "kv") != [None]


def test_it_does_not_switch_to_a_profile_that_is_no_smaller(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "_WORTH_SWITCHING", 0.9)  # On noise, `static`'s fallback beats `fast` by a little.
    feed(Store(tmp_path / "kv", Codec("auto")), range(5), noise=1000.0)
    assert (
        learnt(tmp_path / "kv") == [None]
        and not profile.installed()
        and not Store(tmp_path / "kv").stats().profile_bytes
    )


def test_repeated_text_is_no_reason_to_warn_or_to_try_at_every_write(tmp_path):
    store = Store(tmp_path / "kv", Codec("auto"))
    for seed in range(5):
        kv = traffic(seed)
        kv.tokens[1:] = 7
        store.put(kv), store.learn()
    (each,) = status.every(connect(tmp_path / "kv")).values()
    assert (each.profile, each.tried_at) == (None, 2048)


def test_it_fits_again_when_traffic_drifts_and_the_old_profile_can_be_collected(tmp_path, run):
    store = Store("kv", Codec("auto"))
    feed(store, range(19))
    old, (each,) = learnt("kv"), status.every(connect("kv")).values()
    drifted = feed(store, [100], kind=1)
    assert each.tried_at == 8192 and feed(store, range(101, 107), kind=1) < drifted - 1 and learnt("kv") != old
    for branch in store.branches():
        if branch.id not in {store.put(traffic(106, kind=1)).id}:
            store.remove(branch.id)
    assert run("store", "gc", "--profiles", "-s", "kv").code == 0
    assert [name[9:] for name in connect("kv").blobs("profiles/")] == learnt("kv") and not store.verify()
    assert [each.digest for each in profile.installed()] == learnt("kv")


def test_hosts_converge_on_one_profile(tmp_path, new_home):
    hosts = {name: Store(tmp_path / "kv", Codec("auto")) for name in "ab"}
    for seed in range(7):
        new_home(name := "ab"[seed % 2])
        hosts[name].put(traffic(seed)), hosts[name]._runtime.learner.wait()
    assert len(list(connect(tmp_path / "kv").blobs("profiles/"))) == 1
    assert {
        host._runtime.learner._codecs[root].profile for host in hosts.values() for root in host._runtime.learner._codecs
    } == {*learnt(tmp_path / "kv")}


def test_learning_stays_within_a_namespace_and_keeps_no_token_ids(tmp_path):
    ours, theirs = (Store(tmp_path / "kv", Codec("auto"), namespace=name) for name in ("ours", "theirs"))
    assert feed(ours, range(5)) < feed(theirs, [50]) - 1 and sum(map(len, admin_of(theirs).caches())) == 512
    (found,) = profile.installed()
    assert not any("token" in name for name in found.tensors().all())


def test_a_failing_fit_warns_once(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "fit_from_caches", lambda *a, **k: 1 / 0)
    store = Store(tmp_path / "kv", Codec("auto"))
    with pytest.warns(StoreWarning, match="could not learn.*ZeroDivisionError") as caught:
        for seed in range(6):
            store.put(traffic(seed)), store._runtime.learner.wait()
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["llama", "qwen2", "lfm2"])
def test_generate_learns_on_a_models_own_caches(zoo, name, tmp_path):
    model = zoo.model(name)
    with Store.for_model(tmp_path / "kv", model, "auto", prefill_rate=1) as store:
        said = [
            kvdelta.generate(model, store, some_tokens(250, seed), max_new_tokens=1).sequences[0] for seed in range(10)
        ]
        store.learn()
        assert learnt(tmp_path / "kv") != [None]
        assert [kvdelta.generate(model, store, ids, max_new_tokens=1).reused_tokens for ids in said] == [250] * 10


def test_a_profile_is_calibrated_from_a_stores_contents(run):
    feed(Store("kv", namespace="team"), range(4))
    assert run("calibrate", "--store", "kv", "--namespace", "team", "--json").json()["tokens"] > 2000
    assert "too few" in run("calibrate", "--store", "kv").error


def test_a_store_without_a_model_removes_what_generate_saved_in_its_namespace(zoo, tmp_path):
    ours, theirs = (Store(tmp_path / "kv", Codec("auto"), namespace=name) for name in ("ours", "theirs"))
    said = [kvdelta.generate(zoo.model("llama"), store, some_tokens(50), max_new_tokens=1) for store in (ours, theirs)]
    assert [ours.remove(said[0].sequences[0]) for _ in range(2)] == [50, 0] and theirs.stats().stored_tokens == 50


def test_a_stores_codec_can_be_changed(tmp_path):
    store = Store(tmp_path / "kv")
    store.put_later(traffic(20))
    store.codec = Codec("auto")
    feed(store, range(4))
    assert learnt(tmp_path / "kv") != [None] and store.get(traffic(20).tokens).same_bits(traffic(20))


def test_with_bits_it_keeps_its_first_chunks_exactly_and_then_quantises_them_too(zoo, tmp_path):
    store = kvdelta.Store(tmp_path / "store", kvdelta.Codec("auto", bits=2))
    model = load_model(zoo.folder("llama"), torch.float16)
    first, *others = (kvdelta.prefill(model, torch.randint(2, 320, (1200,))) for _ in range(5))
    store.put(first)
    assert store.get(first.tokens).same_bits(first) and store.get(first.tokens, provenance="exact") is None
    for kv in others[:-1]:
        store.put(kv)
    store.learn()
    assert 8 * store.put(others[-1]).new_bytes / first.numel() < 2.8
    assert 8 * store.stats().stored_bytes / (5 * first.numel()) < 2.8
    back = store.get(first.tokens)
    assert back.provenance == "lossy" and not store.verify()
    assert 0 < (back.values[1].float() - first.values[1].float()).norm() < 0.4 * first.values[1].float().norm()
