"""The store's promises. A test that takes `location` runs on every back end."""

import random
import stat
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from stores import SHARED, blobs, entries, lengths
from support import next_logits, same_bits
from zoo import some_tokens

import kvdelta
from kvdelta import CacheError, Codec, KVCache, Producer, Store, StoreWarning, UsageError
from kvdelta.codec import decoder_of, encoder_of
from kvdelta.profiles import profile
from kvdelta.store.backends import connect
from kvdelta.store.entry import child_key, root_id, token_bytes
from kvdelta.store.index.records import seal
from kvdelta.store.index.trie import Trie
from kvdelta.store.maintenance import eviction

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
both_loops = pytest.mark.parametrize("rung", ["linear", "draft"])


def test_the_longest_prefix_comes_back_to_the_token(zoo, talk, location):
    kv, store = talk(300, 300, 0), Store(location, zoo.codec("linear"))
    assert store.get(kv.tokens) is None and store.get([]) is None
    assert store.put(kv).new_tokens == 600
    for length in (1, 255, 256, 257, 599, 600):
        assert Store(location, store.codec).get([*kv.tokens[:length].tolist(), 1, 1]).same_bits(kv.prefix(length))
    assert store.put(kv).new_bytes == store.put(kv.prefix(100)).new_bytes == store.put(kv.prefix(0)).new_bytes == 0


@pytest.mark.parametrize("rung", ["static", "linear", "draft", "draft:16", "small-model"])
def test_random_puts_agree_with_a_list_of_conversations(zoo, rung):
    chance, store, known = random.Random(1), Store("memory://", zoo.codec(rung)), [[]]

    def variation():
        base = chance.choice(known)
        return base[: chance.choice([len(base), chance.randint(0, len(base))])] + chance.choices(
            [2, 3, 4], k=chance.choice([1, 9, 200])
        )

    def longest(tokens):
        return max(
            next(
                (i for i, (a, b) in enumerate(zip(tokens, other, strict=False)) if a != b), min(len(tokens), len(other))
            )
            for other in known
        )

    for _ in range(25):
        tokens = variation()
        assert store.put(kvdelta.prefill(zoo.model(dtype=torch.float32), tokens)).new_tokens == len(tokens) - longest(
            tokens
        )
        known.append(tokens)
        restored = store.get(probe := variation())
        assert len(restored or ()) == longest(probe)
        if restored:
            fresh = kvdelta.prefill(zoo.model(dtype=torch.float32), probe[: len(restored)])
            torch.testing.assert_close(
                (restored.tokens, restored.keys, restored.values),
                (fresh.tokens, fresh.keys, fresh.values),
                atol=1e-4,
                rtol=0,
            )


@both_loops
def test_the_first_writers_bits_stand_and_later_tails_still_decode(zoo, talk, location, rung):
    store, first, second = Store(location, zoo.codec(rung)), talk(300, 100, 0), talk(300, 400, 1, nudge=1)
    store.put(first)
    assert store.put(second).new_tokens == 400
    restored = store.get(second.tokens)
    assert restored.prefix(300).same_bits(first.prefix(300)) and restored.slice(300, 700).same_bits(
        second.slice(300, 700)
    )


@both_loops
@pytest.mark.parametrize("nudge", [0, 1])
def test_a_parent_that_is_lost_and_written_again(zoo, talk, location, rung, nudge):
    """Its old children come back if it has the same bits, and never otherwise."""
    store, kv, again = Store(location, zoo.codec(rung)), talk(300, 300, 0), talk(300, 300, 0, nudge)
    store.put(kv)
    Trie(connect(location)).remove_unchanged(entries(location)[0])
    assert store.get(kv.tokens) is None
    store.put(again.prefix(256))
    assert store.get(kv.tokens).same_bits(again.prefix(256 if nudge else 600))
    store.gc()
    assert store.stats().chunks == (1 if nudge else 3)


@both_loops
def test_hosts_that_calibrated_separately_share_a_store_and_a_new_host_needs_no_profile(
    zoo, talk, location, new_home, rung
):
    kv, digests = talk(300, 300, 0), []
    for host, length in (("a", 280), ("b", 600)):
        new_home(host)
        digests.append(kvdelta.calibrate(zoo.folder("llama"), rung, tokens=1024 + length, progress=False))
        Store(location, Codec.from_pretrained(zoo.folder("llama"), rung)).put(kv.prefix(length))
    assert Codec.from_pretrained(zoo.folder("llama"), rung).profile == digests[1] != digests[0]
    new_home("c")
    store = Store.for_model(location, zoo.folder("llama"), rung)
    assert store.codec.profile in digests and store.get(kv.tokens).same_bits(kv)
    assert {found.digest for found in profile.installed()} == set(digests)


def test_a_profile_that_the_server_dropped_is_a_miss_until_a_writer_puts_it_back(
    zoo, talk, location, new_home, home, monkeypatch
):
    writer, kv = Store(location, zoo.codec("linear")), talk(30, 0, 0)
    writer.put(kv)
    connect(location).delete(f"profiles/{writer.codec.profile}")
    new_home()
    with pytest.warns(StoreWarning, match="neither in the store nor on this machine"):
        assert Store(location, zoo.codec("static")).get(kv.tokens) is None
    monkeypatch.setenv("KVDELTA_HOME", home)
    writer.put(kv)
    new_home()
    assert Store(location, zoo.codec("static")).get(kv.tokens).same_bits(kv)


@both_loops
def test_racing_writers_all_end_up_stored(zoo, talk, location, rung):
    codec, caches = zoo.codec(rung), [talk(300, 40, seed, nudge=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert [saved.tokens for saved in pool.map(lambda kv: Store(location, codec).put(kv), caches)] == [340] * 4
    assert lengths(Store(location, codec), *caches) == [340] * 4 and len(blobs(location)) == len(entries(location))


def test_another_model_dtype_namespace_or_provenance_is_a_miss(zoo, talk, location):
    kv, store = talk(50, 0, 0), Store(location, zoo.codec("linear"))
    store.put(kv)
    assert Store(location, zoo.codec("static", "other-llama")).get(kv.tokens) is None
    assert Store(location, store.codec, namespace="../other").get(kv.tokens) is None
    assert Store(location, Codec.from_model(zoo.model(dtype=torch.float32), "static")).get(kv.tokens) is None
    assert store.get(kv.tokens, dtype=torch.float16) is None
    lossy = talk(90, 0, 0)
    lossy.provenance = "lossy"
    store.put(lossy)
    assert len(store.get(lossy.tokens)) == 50 and store.get(lossy.tokens, provenance="lossy").provenance == "lossy"


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_a_prompt_past_a_rope_threshold_does_not_get_the_short_keys(zoo, name):
    store = Store("memory://", zoo.codec("static", name))
    store.put(zoo.cache(100, name))
    assert len(store.get(some_tokens(128))) == 100 and store.get(some_tokens(129)) is None


def test_keys_are_the_same_in_every_process_and_release():
    root = root_id("tenant", Producer("any name", "identity", "bf16"), "exact")
    assert (
        child_key(root, 0, token_bytes(np.array([7])))
        == "87f687905baa1b8d3724ac8261387cdedf625a1c16d55db61622cd5028eb4f61"
    )


def test_other_fp8_scales_are_refused_rather_than_mixed(zoo):
    store, kv = Store("memory://", zoo.codec("static")), zoo.cache(20, dtype=torch.float8_e4m3fn)
    store.put(kv)
    assert store.get(kv.tokens, dtype=kv.dtype).same_bits(kv)
    with pytest.raises(CacheError, match="namespace"):
        store.put(zoo.cache(200, dtype=torch.float8_e4m3fn))


@both_loops
@pytest.mark.parametrize("name", ["mistral", "qwen2"])
def test_a_wrapped_window_resumes_only_where_it_is_full(zoo, talk, rung, name):
    store, model = Store("memory://", zoo.codec(rung, name)), zoo.model(name)
    caches = [talk(length, 0, 0, name=name) for length in (20, 270, 280)] + [talk(100, 60, 0, name=name)]
    assert [store.put(kv).tokens for kv in caches] == [20, 270, 280, 160]
    assert [len(store.get(SHARED[:length]) or ()) for length in (10, 269, 270, 275, 300)] == [10, 20, 270, 270, 280]
    for kv in caches:
        ours, theirs = (next_logits(model, cache.to_transformers(), SHARED[:2]) for cache in (store.get(kv.tokens), kv))
        torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0)


@both_loops
@pytest.mark.parametrize("harm", ["deleted", "altered"])
def test_a_bad_chunk_gives_the_prefix_before_it_and_one_warning(zoo, talk, location, rung, harm):
    store, kv, backend = Store(location, zoo.codec(rung)), talk(300, 600, 0), connect(location)
    store.put(kv)
    name = "chunks/" + entries(location)[2].blob
    blob = backend.fetch(name)
    backend.delete(name) if harm == "deleted" else backend.upload(
        name, blob[:900] + bytes([blob[900] ^ 1]) + blob[901:]
    )
    with pytest.warns(StoreWarning, match="from 512 on"):
        assert store.get(kv.tokens).same_bits(kv.prefix(512))
    assert store.get(kv.tokens).same_bits(kv.prefix(512))
    store.put(kv)
    assert store.get(kv.tokens).same_bits(kv) and not store.verify()


def test_a_damaged_record_is_a_miss_and_is_written_again(zoo, talk, location):
    store, kv = Store(location, zoo.codec("static")), talk(300, 0, 0)
    store.put(kv)
    connect(location).update("entries/" + entries(location)[1].key, lambda old: old[:-1] + b"\xff")
    assert len(store.get(kv.tokens)) == 256 and "is damaged" in store.verify()[0]
    assert store.put(kv).new_tokens == 44 and not store.verify()


@both_loops
@pytest.mark.parametrize("policy", ["lru", "predictive"])
def test_the_cap_holds_and_eviction_takes_leaves_of_cold_conversations(zoo, talk, location, rung, policy):
    codec, caches = zoo.codec(rung), [talk(100 + 20 * seed, 300, seed) for seed in range(8)]
    cap = 4.5 * len(codec.compress(caches[0]))
    store = Store(location, codec, cap, policy=policy)
    for kv in caches:
        store.put(kv)
        assert lengths(store, caches[0], kv) == [len(caches[0]), len(kv)] and store.stats().stored_bytes <= cap
    survey = Trie(connect(location)).survey()
    assert lengths(store, caches[1])[0] < len(caches[1]) and not store.verify()
    assert len(survey.reachable) == len(survey.entries) == len(blobs(location))


def test_a_cache_larger_than_the_cap_keeps_its_start(zoo, talk):
    store, kv = Store("memory://", zoo.codec("static"), 150_000), talk(300, 700, 0)
    assert store.put(kv).tokens == len(store.get(kv.tokens)) == 512


def test_the_parent_of_a_write_in_flight_is_not_evicted(zoo, talk, location, monkeypatch):
    store, kv = Store(location, zoo.codec("draft")), talk(300, 300, 0)
    store.put(kv.prefix(280))
    stale, trie, compress = (
        Trie(connect(location)).survey(),
        Trie(connect(location)),
        encoder_of(store.codec).chunk_frames,
    )

    def interrupted(*arguments, **named):
        for blob in compress(*arguments, **named):
            for survey in (stale, trie.survey()):
                eviction.evict(trie, survey, eviction.least_recent, 1e12, 1e12, lambda _: pytest.fail("evicted"))
            yield blob

    monkeypatch.setattr(encoder_of(store.codec), "chunk_frames", interrupted)
    store.put(kv)
    assert store.get(kv.tokens).same_bits(kv)


def test_settings_and_usage_survive_a_restart(zoo, talk, location):
    codec, (old, new) = zoo.codec("static"), (talk(0, 200, seed) for seed in range(2))
    with Store(location, codec, 10**8, policy="lru") as store:
        size = max(store.put(kv).new_bytes for kv in (old, new))
        store.get(old.tokens)
    assert (Store(location).stats().max_bytes, Store(location).stats().policy) == (10**8, "lru")
    assert Store(location, codec, 1.5 * size).gc() > 0 and lengths(Store(location, codec), old, new) == [200, 0]
    assert Store("memory://").stats().max_bytes == 10**10


def test_expiry_spares_what_is_in_use(zoo, talk, location):
    store, caches, now = (
        Store(location, zoo.codec("static"), ttl=1000),
        [talk(280, 40, seed) for seed in range(2)],
        time.time(),
    )
    store._runtime.trie.clock = lambda: now
    for kv in caches:
        store.put(kv)
    for _ in range(3):
        now += 600
        assert lengths(store, caches[1]) == [320]
    store.put(talk(0, 9, 0))
    store.flush()
    now += 1001
    assert store.lookup(caches[1].tokens) == (None, "the rest has expired")
    assert store.gc() > 0 and store.stats().chunks == 0 == len(blobs(location))


def test_gc_removes_a_killed_writers_blob_but_not_a_live_ones(location):
    backend, names = connect(location), [f"chunks/{'0' * 16}-{int(time.time()) - age}-{'0' * 16}" for age in (5, 5000)]
    for name in [*names, "chunks/not-ours"]:
        backend.upload(name, b"x")
    Store(location).gc()
    assert sorted(blobs(location)) == [names[0], "chunks/not-ours"]


@both_loops
@pytest.mark.parametrize("by", ["tokens", "id"])
def test_removal_takes_a_conversations_own_tokens_out_of_a_shared_chunk(zoo, talk, location, rung, by):
    store, secret, other = Store(location, zoo.codec(rung)), talk(300, 400, 0), talk(300, 50, 1)
    saved, _ = store.put(secret), store.put(other)
    before, words = store.get(other.tokens), token_bytes(secret.ids[300:310])
    assert store.remove(secret.tokens if by == "tokens" else saved.id[:8]) == 400
    assert (
        lengths(store, secret) == [300]
        and store.get(other.tokens).same_bits(before)
        and store.remove(secret.tokens) == 0
    )
    backend = connect(location)
    held = [record for _, record in backend.scan("")] + [backend.fetch(name) for name in blobs(location)]
    assert not any(words in data for data in held)
    assert store.remove(other.tokens) == 350 and not blobs(location)


def test_removal_leaves_nothing_in_a_folders_files(zoo, talk, tmp_path):
    secret = talk(300, 400, 0)
    with Store(tmp_path, zoo.codec("linear")) as store:
        store.put(secret), store.put(talk(300, 50, 1))
        store.remove(secret.tokens)
        held = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert token_bytes(SHARED[270:280].numpy()) in held
    assert not any(token_bytes(secret.ids[at : at + 8]) in held for at in range(300, 690, 10))


def test_stats_split_the_saving(zoo, talk, location):
    store = Store(location, zoo.codec("linear"))
    written = sum(store.put(talk(300, 100, seed)).new_bytes for seed in range(2))
    stats, per_token = store.stats(), 3 * 64 * 2
    assert (stats.conversations, stats.tokens, stats.stored_tokens) == (2, 800, 500)
    assert (stats.raw_bytes, stats.deduplication_saving) == (800 * per_token, 300 * per_token)
    assert stats.raw_bytes - stats.deduplication_saving - stats.coding_saving == stats.stored_bytes
    assert written < stats.stored_bytes < written + 5000 and stats.profile_bytes > 0


@both_loops
def test_a_turn_writes_and_reads_by_its_own_length(zoo, talk, monkeypatch, rung):
    store, kv, traffic = Store("memory://", zoo.codec(rung)), talk(300, 1700, 0), []
    backend = store._runtime.storage.backend
    monkeypatch.setattr(backend, "fetch", lambda _: pytest.fail("an agreeing prefix was decoded"))
    for method in ("swap", "upload"):
        real = getattr(backend, method)
        monkeypatch.setattr(backend, method, lambda *a, real=real: traffic.append(len(a[-1] or b"")) or real(*a))

    def turn(length):
        store.put(kv.prefix(length - 40))
        traffic.clear()
        store.put(kv.prefix(length))
        return sum(traffic)

    assert turn(356) == pytest.approx(turn(1892), rel=0.1)


def test_a_folder_is_private_and_spreads_its_files(zoo, talk, tmp_path):
    store = Store(tmp_path / "store", zoo.codec("linear"))
    store.put(talk(300, 1500, 0))
    paths = [tmp_path / "store", *(tmp_path / "store").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    assert len(list((tmp_path / "store" / "chunks").iterdir())) > 4


def test_tiers_serve_copies_and_stay_within_their_own_caps(zoo, talk, location, tmp_path):
    tiers, kv = [f"memory://{tmp_path}?max_bytes=120kB", tmp_path / "disk"], talk(300, 700, 0)
    store = Store([*tiers, location], zoo.codec("linear"))
    store.put(kv)
    memory, disk = connect(f"memory://{tmp_path}"), connect(tmp_path / "disk")
    assert 0 < sum(len(memory.fetch(name)) for name in memory.blobs("copies/")) <= 120_000
    disk.upload("copies/" + entries(location)[0].blob, b"rot")
    assert store.get(kv.tokens).same_bits(kv)
    for name in blobs(location):
        connect(location).delete(name)
    assert store.get(kv.tokens).same_bits(kv)
    assert "missing" in store.verify()[0]
    store.remove(kv.tokens)
    assert not [*memory.blobs("copies/"), *disk.blobs("copies/")]


def test_fetching_overlaps_decoding(zoo, talk, monkeypatch):
    store, kv, decoding = Store("memory://overlap", zoo.codec("linear")), talk(300, 1700, 0), threading.Event()
    store.put(kv)
    backend, last, decode = (
        connect("memory://overlap"),
        entries("memory://overlap")[-1].blob,
        decoder_of(store.codec).chunks,
    )
    fetch = backend.fetch
    monkeypatch.setattr(backend, "fetch", lambda name: fetch(name) if last not in name or decoding.wait(20) else None)
    monkeypatch.setattr(decoder_of(store.codec), "chunks", lambda *a: decoding.set() or decode(*a))
    assert store.get(kv.tokens).same_bits(kv)


def test_background_puts_copy_their_cache_and_wait_for_room(zoo, talk, monkeypatch):
    first, second, gate = talk(0, 100, 0), talk(0, 100, 1), threading.Event()
    store = Store("memory://", zoo.codec("static"), max_pending_bytes=first.nbytes + 1)
    upload = store._runtime.storage.backend.upload
    monkeypatch.setattr(store._runtime.storage.backend, "upload", lambda *a: gate.wait(20) and upload(*a))
    expected = KVCache(first.tokens, [k.clone() for k in first.keys], first.values)
    future = store.put_later(first)
    first.keys[2].zero_()
    with ThreadPoolExecutor(1) as caller:
        waiting = caller.submit(store.put_later, second)
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        gate.set()
    store.flush()
    assert future.result().new_tokens == 100 and store.get(first.tokens).same_bits(expected)
    assert same_bits(store.get(second.tokens).keys[0], second.keys[0])


def test_a_failed_background_put_is_a_warning(talk, tmp_path):
    (tmp_path / "file").touch()
    with warnings.catch_warnings(record=True) as caught, Store(tmp_path / "file") as store:
        warnings.simplefilter("always")
        future = store.put_later(talk(5, 0, 0))
    assert isinstance(future.exception(), kvdelta.StoreError) and "not saved" in str(caught[0].message)


def test_a_later_store_asks_for_an_upgrade(talk):
    connect("memory://later").swap("settings", None, seal([4]))
    with pytest.raises(kvdelta.VersionError, match="Upgrade"):
        Store("memory://later").put(talk(5, 0, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"max_bytes": 0},
        {"max_bytes": 50},
        {"max_bytes": "50"},
        {"max_bytes": True},
        {"ttl": True},
        {"ttl": "6M"},
        {"max_bytes": "1 gallon"},
        {"max_pending_bytes": [1]},
        {"ttl": -1},
        {"policy": "mru"},
        {"codec": "linear"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(UsageError):
        Store("memory://", **options)
