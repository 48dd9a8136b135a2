"""Merging short turns, skipping along remote paths, eviction that learns, and sweeps in the background."""

import itertools
import random
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from goldens import GOLDEN, open_codec
from stores import Killed, after_first, blobs, cache, entries, holds, in_turns, lengths

import kvdelta
from benchmarks.stores import distance
from benchmarks.stores.synthetic import PRODUCER
from kvdelta import Codec, Store
from kvdelta.io import files
from kvdelta.store import admin_of, engine_of
from kvdelta.store.admin import copying
from kvdelta.store.backends import connect
from kvdelta.store.backends.folder import FolderBackend
from kvdelta.store.entry import token_bytes
from kvdelta.store.maintenance import merging
from kvdelta.store.maintenance.upkeep import LEASE_SECONDS

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")


def test_short_turns_become_full_chunks(location):
    store, tokens = Store(location, Codec("fast")), list(range(560))
    saved = in_turns(store, tokens)
    assert [(entry.start, entry.stop) for entry in entries(location)][:3] == [(0, 256), (256, 512), (512, 528)]
    assert holds(store, tokens) and holds(Store(location), tokens[:300]) and len(blobs(location)) == 5
    assert store.gc() == 0 and not store.verify() and [each.id for each in store.conversations()] == [saved[-1].id]
    assert store.remove(saved[3].id) == 0 and store.remove(saved[-1].id) == 560 and not blobs(location)


@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_merging_keeps_every_branch_and_checkpoint(tmp_path, seed, state):
    chance, known = random.Random(seed), [[0]]
    store = Store(tmp_path, Codec("fast"), max_checkpoints=1000)
    for _ in range(120):
        base = known[-1] if chance.random() < 0.85 else chance.choice(known)
        kept = base[: max(len(base) - chance.choice([0, 0, 3, 11]), 1)]
        known.append(kept + [chance.randrange(1, 9) for _ in range(chance.choice([5, 20, 40]))])
        assert store.put(cache(known[-1], state)).tokens == len(known[-1])
    store.flush()
    assert any(len(entry.links or ()) > 3 for entry in entries(tmp_path)) and store.gc() == 0 and not store.verify()
    assert all(holds(store, tokens, state=state) for tokens in known[1:])
    probes = (tokens[: chance.randint(1, len(tokens))] for tokens in known for _ in range(5))
    assert all(kv.same_bits(cache(kv.tokens.tolist(), state)) for kv in map(store.get, probes) if kv)
    assert store.stats().stored_tokens == len({tuple(each[: at + 1]) for each in known for at in range(len(each))})
    assert sorted(blobs(tmp_path)) == sorted(f"chunks/{blob}" for entry in entries(tmp_path) for blob in entry.blobs)


@pytest.fixture
def unmerged(tmp_path, monkeypatch):
    """A store whose first 16 turns are still apart, and a function that merges them."""
    with monkeypatch.context() as patch:
        patch.setattr(merging, "can_code", lambda _: False)
        in_turns(store := Store(tmp_path), list(range(272)))
    return store, lambda: in_turns(Store(tmp_path), list(range(288)), start=272)


def test_a_restore_follows_a_merge(unmerged, monkeypatch):
    store, merge = unmerged
    after_first(monkeypatch, store._runtime.finder, "match", merge)
    assert torch.cat([piece.tokens for piece in store.stream(range(200))]).tolist() == list(range(200))


def test_a_copy_follows_a_merge(unmerged, monkeypatch):
    (store, merge), target = unmerged, Store("memory://")
    target.put(cache(range(5)))
    after_first(monkeypatch, copying, "fetch_frame", merge)
    assert not store.copy_to(target).skipped and holds(target, range(272))


@pytest.mark.parametrize("moment", ["find", "match", "change", "add"])
def test_a_branch_that_is_written_during_a_merge_is_kept(unmerged, monkeypatch, moment):
    (store, merge), branch = unmerged, [*range(100), 7, 7, 7]
    after_first(monkeypatch, store._runtime.trie, moment, merge)
    assert store.put(cache(branch)).new_tokens == 3
    assert store.gc() == 0 and holds(store, branch) and holds(store, range(288))
    assert store.remove(range(288)) == 188 and store.remove(branch) == 103 and not store.stats().chunks


def test_what_is_erased_during_a_merge_stays_erased(unmerged, monkeypatch, tmp_path):
    (store, merge), branch = unmerged, [*range(96), 7, 7, 7]
    store.put(cache(branch))
    monkeypatch.setattr("kvdelta.store.maintenance.removal._PAUSE_SECONDS", 0)
    after_first(monkeypatch, merging, "save_chunk", lambda: store.remove(range(288)))
    merge()
    held = [record for _, record in connect(tmp_path).scan("")] + [connect(tmp_path).fetch(x) for x in blobs(tmp_path)]
    assert holds(store, branch) and not any(token_bytes(np.arange(100, 104)) in data for data in held)


def test_a_chunk_that_a_delta_refers_to_is_not_merged(zoo, talk, tmp_path):
    first, plain = talk(0, 300, 0), Store(tmp_path, zoo.codec("static"))
    for stop in (80, 160, 240):
        plain.put(first.prefix(stop))
    tokens = first.tokens[:160].clone()
    tokens[90] = 0
    Store(tmp_path, zoo.codec("sibling")).put(edited := kvdelta.prefill(zoo.model(), tokens))
    assert any(entry.reference for entry in entries(tmp_path))
    for stop in (270, 300):
        plain.put(first.prefix(stop))
    assert not plain.verify() and lengths(plain, first, edited) == [300, 160]


def test_a_store_of_release_0_1_survives_a_kill_at_every_step_of_its_first_merge(tmp_path, monkeypatch):
    def everything(store):
        paths = (store._runtime.trie.survey().path_to(leaf) for leaf in store._runtime.trie.survey().leaves)
        return {tuple(entry.digest for entry, _ in path) for path in paths}

    tokens, side, base = list(range(300)), [*range(70), 9, 9], shutil.copytree(GOLDEN / "store", tmp_path / "base")
    with monkeypatch.context() as patch, Store(base) as store:
        old = everything(store)
        patch.setattr(merging, "can_code", lambda _: False)
        store.put(cache(side))
        in_turns(store, tokens, 60)
    for steps in itertools.count():
        store, left = Store(shutil.copytree(base, tmp_path / str(steps))), itertools.count(steps, -1)
        path = engine_of(store).match(tokens, kvdelta.Producer("", "", "bf16")).path
        (run,) = merging.runs(Codec(), path, 300, time.time())
        with monkeypatch.context() as patch:
            for name in ("swap", "upload", "delete"):
                real = getattr(FolderBackend, name)
                patch.setattr(
                    FolderBackend, name, lambda *a, real=real, left=left: real(*a) if next(left) > 0 else kill()
                )
            try:
                merging.Merge(Codec(), store._runtime.parts, path, run).run()
                break
            except Killed:
                pass
        assert holds(store, tokens) and holds(store, side)
        store._runtime.trie.clock = lambda: time.time() + 2 * LEASE_SECONDS
        store.gc()
        assert holds(store, tokens) and holds(store, side) and old <= everything(store)
    assert steps > 15 and old <= everything(store)
    assert not store.with_codec(open_codec("static")).verify()


def kill():
    raise Killed


@pytest.fixture(params=["redis", "s3"])
def remote(request):
    return request.getfixturevalue(f"{request.param}_url").format(f"far-{time.time_ns()}")


def count_reads(store, monkeypatch):
    backend, names = store._runtime.storage.backend, []
    saw = backend.saw
    monkeypatch.setattr(backend, "saw", lambda name, record: names.append(name) or saw(name, record))
    return names


def test_a_new_process_skips_along_a_long_path_and_follows_its_changes(remote, monkeypatch):
    tokens, writer = [at % 50 for at in range(11_000)], Store(remote, Codec("fast"))
    writer.put(cache(tokens))
    writer.flush()
    reads = count_reads(reader := Store(remote), monkeypatch)
    assert engine_of(reader).match(tokens, kvdelta.Producer("", "", "bf16")).length == 11_000
    assert sum(name.startswith("entries/") for name in reads) < 10 and holds(reader, tokens)
    branch = [*tokens[:5000], 99, *tokens[:2000]]
    writer.put(cache(branch))
    assert writer.remove(tokens) == 6000
    for store in (reader, Store(remote)):
        assert len(store.get(tokens)) == 5000 and holds(store, branch)


def test_copies_are_not_trusted_once_a_chunk_is_lost_from_the_middle(remote):
    tokens, first, second = list(range(3000)), Store(remote), Store(remote)
    first.put(cache(tokens))
    first.flush()
    connect(remote).delete("chunks/" + entries(remote)[1].blob)
    with pytest.warns(kvdelta.StoreWarning, match="from 256 on"):
        second.get(tokens)
    assert first.put(cache(tokens)).new_tokens >= 256 and holds(Store(remote), tokens)


def test_a_process_that_remembers_short_turns_follows_another_s_merge(remote):
    tokens, reader = list(range(320)), Store(remote)
    in_turns(writer := Store(remote), tokens[:256], 32)
    assert holds(reader, tokens[:256])
    writer.put(cache(tokens[:288]))
    assert holds(reader, tokens[:288])
    writer.flush()
    assert holds(reader, tokens[:288]) and len(entries(remote)) == 2


def test_the_benchmark_counts_round_trips(redis_url):
    figures = distance.run(redis_url.format("distance"), 20_000, 0.001)
    assert 0 < figures["lookup_round_trips"] < 30 and Store(redis_url.format("distance")).get([0], producer=PRODUCER)


@pytest.mark.slow
def test_a_full_store_admits_new_chats_in_place_of_abandoned_ones():
    def reused(policy):
        store, now = Store("memory://", policy=policy), [time.time()]
        store._runtime.trie.clock = lambda: now[0]
        for first in range(12):
            store.put(cache([first] * 64))
        for first in list(range(12)) * 30:
            store.get([first] * 64)
        store._runtime.settings.unsaved, count = {"max_bytes": admin_of(store).usage() * 1.02}, 0
        for minute in range(100, 165):
            now[0] += 60
            store.put(cache([minute] * 64))
            count += store.get([minute - 5] * 64) is not None
        return count

    assert reused("predictive") > 0.9 * reused("lru") > 50


@pytest.mark.slow
def test_where_chats_return_later_than_lru_keeps_them_some_are_kept_long_enough():
    def reused(policy):
        store, now, count = Store("memory://", policy=policy, max_bytes=20 * 2700), [time.time()], 0
        store._runtime.trie.clock = lambda: now[0]
        for step in range(40, 300):
            now[0] += 10
            store.put(cache([step] * 64))
            count += store.get([step - 30] * 64 + [0]) is not None
            store.put(cache([step - 30] * 64 + [0])) if step >= 70 else None
        return count

    assert reused("lru") == 0 and reused("predictive") > 40


def test_the_write_that_crosses_the_cap_does_not_wait_for_the_sweep(tmp_path, monkeypatch):
    store, gate = Store(tmp_path), threading.Event()
    for first in range(60):
        store.put(cache([first] * 64))
    store = Store(tmp_path, max_bytes=(cap := admin_of(store).usage() + 100))
    sweep = store._runtime.upkeep.sweep
    monkeypatch.setattr(store._runtime.upkeep, "sweep", lambda *a, **k: gate.wait(20) and sweep(*a, **k))
    store.put(cache([99] * 64))
    assert admin_of(store).usage() > cap and not gate.is_set()
    gate.set()
    assert store.stats().stored_bytes < 0.96 * cap and holds(store, [99] * 64)


def test_listing_a_folder_goes_on_while_its_subfolders_are_removed(tmp_path):
    for first in range(20):
        Store(tmp_path).put(cache([first]))
    backend, names = connect(tmp_path), blobs(tmp_path)
    listing, walking = backend.blobs("chunks/"), files.below(tmp_path / "chunks")
    next(listing), next(walking)
    for name in names:
        backend.delete(name)
    assert len(list(listing)) < 3 and not list(walking) and not list((tmp_path / "chunks").iterdir())


def test_a_lowered_cap_gives_the_disk_back(tmp_path):
    with Store(tmp_path, Codec("fast")) as store:
        for first in range(300):
            store.put(cache([first] * 256))
        before = store.stats().disk_bytes
    with Store(tmp_path, max_bytes=100_000) as store:
        store.gc()
        assert store.stats().disk_bytes < 350_000 < before / 10
