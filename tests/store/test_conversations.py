"""A store records its conversations: nothing done to one takes from another, and what is removed is gone."""

import contextlib
import io
import itertools
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import redis
import torch
import zoo as zoo_module
from goldens import GOLDEN, LATER, LATER_CHECKPOINTS, STORED, open_codec, turns
from stores import Killed, Terminal, after_first, blobs, cache, entries, holds, in_turns, lengths

from kvdelta import Codec, KVCache, Producer, Store, StoreError, StoreWarning, UsageError, generate
from kvdelta.engines.transformers.transcript import Transcript, recorded_location
from kvdelta.profiles import profile
from kvdelta.store import admin_of, restoration
from kvdelta.store.backends import connect
from kvdelta.store.backends.folder import FolderBackend
from kvdelta.store.entry import token_bytes
from kvdelta.store.index.records import unseal
from kvdelta.store.index.trie import Trie
from kvdelta.store.maintenance.upkeep import LEASE_SECONDS

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
OPENING = list(range(40))


def chat_of(token, length=100):
    return OPENING + [token] * length


def contents(location):
    backend = connect(location)
    return dict(backend.scan("")), {name: backend.fetch(name) for name in blobs(location)}


def has_run_of(location, token):
    records, frames = contents(location)
    return any(token_bytes(np.array([token] * 4)) in data for data in [*records.values(), *frames.values()])


def listed(store):
    return sorted((each.id, each.tokens) for each in store.conversations())


@contextlib.contextmanager
def killed_after(monkeypatch, steps):
    """Kill the block at a folder's change number `steps`. The list that it yields is filled if the block finishes."""
    left, finished = itertools.count(steps, -1), []

    def change(real, *arguments):
        if threading.current_thread() is threading.main_thread() and next(left) <= 0:
            raise Killed
        return real(*arguments)

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for name in ("swap", "upload", "delete"):
            real = getattr(FolderBackend, name)
            patch.setattr(FolderBackend, name, lambda *a, real=real: change(real, *a))
        yield finished
        finished.append(True)


@pytest.mark.parametrize("gone", [0, 1])
@pytest.mark.parametrize("by_id", [False, True])
def test_removing_one_conversation_once_or_twice_leaves_the_others(location, gone, by_id):
    store, chats = Store(location), [chat_of(token) for token in (100, 101, 102)]
    ids = [store.put(cache(tokens)).id for tokens in chats]
    assert store.remove(OPENING) == store.remove(chat_of(100, 150)) == store.remove("0123456789") == 0
    assert [store.remove(ids[gone] if by_id else chats[gone]) for _ in range(2)] == [100, 0]
    assert not has_run_of(location, 100 + gone) and all(holds(store, x) for x in chats if x is not chats[gone])


def test_a_conversation_that_left_a_chunk_before_another_did_is_removed_whole():
    store = Store("memory://")
    first, early, late = (store.put(cache(x)) for x in (chat_of(100), chat_of(101), [*chat_of(100, 50), 7]))
    store.put(cache([*chat_of(100, 50), 7, 7]), replaces=first.id)
    assert store.remove(early.id) and len(store.conversations()) == 2
    assert store.remove([*chat_of(100, 50), 7, 7]) == 1 and store.remove(late.id) == 91 and not store.stats().chunks


def test_a_chat_takes_nothing_from_a_pin_or_a_named_document():
    store = Store("memory://")
    store.put(cache(OPENING[:20]))
    store.pin(OPENING[:20])
    document = store.in_conversation("manual").put(cache(OPENING)).id
    store.pin(store.put(cache(chat_of(100))).id)
    assert store.unpin(chat_of(100)) == 140 and store.remove(chat_of(100)) == 100 and store.remove([*OPENING, 7]) == 0
    assert store.remove(document) == 20 and [(x.tokens, x.pinned) for x in store.conversations()] == [(20, True)]


def test_a_long_chat_leaves_the_checkpoint_of_the_document_that_it_goes_on_from():
    store = Store("memory://", Codec("fast"), max_checkpoints=1)
    store.in_conversation("manual").put(cache(OPENING, state=True))
    in_turns(store, chat_of(100, 64), start=40, state=True)
    assert holds(store, OPENING, state=True) and store.stats().checkpoints == 2


@pytest.mark.parametrize("named", [False, True])
def test_a_turn_replaces_the_one_whose_reply_was_rendered_differently(location, named):
    store, said, last = Store(location, Codec("fast")), list(OPENING), None
    other = store.put(cache(chat_of(50))).id
    for turn in range(8):
        said += [100 + turn] * 40
        kv = cache(said + [200 + turn] * 20)
        last = store.in_conversation("a").put(kv).id if named else store.put_later(kv, replaces=last).result().id
    store.flush()
    assert listed(store) == sorted([(other, 140), (last, 380)]) and holds(store, kv.tokens.tolist())
    assert not has_run_of(location, 200)  # It went when its chunk was merged.
    store.remove(last)
    assert store.stats().stored_tokens == 140 and holds(store, chat_of(50))


def test_a_replaced_opening_does_not_outlast_its_conversation_in_a_shared_chunk():
    store = Store(location := "memory://replaced-opening")
    for tokens in (chat_of(100), chat_of(101)):
        saved = store.in_conversation("a").put(cache(tokens))
    store.put(cache(other := [*chat_of(101, 2), 7]))
    store.remove(saved.id)
    assert not has_run_of(location, 100) and not has_run_of(location, 101) and holds(store, other)


def test_tokens_are_removed_under_every_adapter_and_dtype_of_their_namespace_alone(zoo):
    store, tokens = Store("memory://adapters", zoo.codec("fast")), zoo_module.some_tokens(30)
    for number in range(40):  # More than a namespace lists.
        kv = zoo.cache(30, dtype=(torch.bfloat16, torch.float32)[number % 2])
        kv = KVCache(tokens, kv.keys, kv.values, producer=Producer("tuned", str(number), kv.producer.dtype))
        for namespace in ("", "theirs"):
            Store("memory://adapters", Codec("fast"), namespace=namespace).put(kv)
    assert store.remove(tokens) == 40 * 30 == store.stats().stored_tokens


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("loss", ["evicted", "damaged"])
def test_a_conversation_is_removed_after_a_part_of_it_was_lost(location, loss, by_id):
    store, tokens = Store(location, Codec("fast")), chat_of(100, 900)
    saved = store.put(cache(tokens))
    if loss == "evicted":
        Store(location, max_bytes=admin_of(store).usage() * 0.7).gc()
    else:
        connect(location).delete("chunks/" + entries(location)[1].blob)
        with pytest.warns(StoreWarning):
            store.get(tokens)
    assert store.remove(saved.id if by_id else tokens) >= 256 and not entries(location) and not blobs(location)


def test_removal_reaches_a_tier_that_another_host_filled_or_says_that_it_could_not(tmp_path):
    hosts = [Store([tmp_path / name, tmp_path / "store"]) for name in "ab"]
    hosts[0].put(cache(chat_of(100)))
    hosts[1].get(chat_of(100))
    assert [host.remove(chat_of(100)) for host in hosts] == [140, 0]
    assert not list(tmp_path.glob("*/copies/*/*"))
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Tier 1 may still hold"):
        Store([tmp_path / "file", tmp_path / "store"]).remove(chat_of(100))


def test_a_chunk_that_cannot_be_cut_is_an_error_and_can_be_removed_later(
    zoo, talk, tmp_path, new_home, home, monkeypatch
):
    store, caches = Store(tmp_path / "kv", codec := zoo.codec("linear")), [talk(100, 300, seed) for seed in (0, 1)]
    saved = [store.put(kv) for kv in caches]
    connect(tmp_path / "kv").delete(f"profiles/{codec.profile}")
    new_home()
    with pytest.raises(StoreError, match="first 256 tokens are left"):
        Store(tmp_path / "kv").remove(saved[0].id)
    monkeypatch.setenv("KVDELTA_HOME", home)
    assert store.remove(saved[0].id) == 156 and lengths(store, *caches) == [100, 400]


def test_a_removal_leaves_what_a_write_in_flight_builds_on(monkeypatch):
    store, outcome = Store("memory://in-flight"), []
    saved = store.put(cache(chat_of(100)))

    def remove():
        with pytest.raises(StoreError, match="write in flight") as error:
            Store("memory://in-flight").remove(saved.id)
        outcome.append(error)

    monkeypatch.setattr("kvdelta.store.maintenance.removal._PAUSE_SECONDS", 0)
    after_first(monkeypatch, store._runtime.parts.mender, "mend", remove)
    store.put(cache(chat_of(101)))
    assert outcome and store.remove(saved.id) == 100 and holds(store, chat_of(101))


@pytest.mark.parametrize("killed", ["write", "removal"])
def test_a_conversation_can_be_removed_whole_after_a_kill_at_any_step(tmp_path, monkeypatch, killed):
    with Store(tmp_path / "base", Codec("fast")) as store:
        name = store.in_conversation("a").put(cache(chat_of(100, 300))).id
        store.put(cache(chat_of(101)))
    for steps in itertools.count():
        store = Store(folder := shutil.copytree(tmp_path / "base", tmp_path / str(steps)), Codec("fast"))
        with killed_after(monkeypatch, steps) as finished:
            if killed == "write":
                store.in_conversation("a").put(cache(chat_of(100, 290) + [102] * 400))
            else:
                store.remove(name)
        store._runtime.trie.clock = lambda: time.time() + 2 * LEASE_SECONDS
        store.remove(name)
        assert sum(x.stop - x.start for x in entries(folder)) == 140 and holds(store, chat_of(101))
        if finished:
            break
    assert steps > 8


def test_pins_and_removals_read_no_more_than_their_paths(run, location, monkeypatch):
    store = Store(location, Codec("fast"))
    ids = [store.put(cache(chat_of(token))).id for token in range(100, 112)]
    side = store.put(cache(branch := [*range(50, 150), 7]))
    long = in_turns(store, list(range(50, 400)), 50)[-1]
    assert any(entry.links for entry in entries(location))
    monkeypatch.setattr(Trie, "survey", lambda _: pytest.fail("the whole index was read"))
    assert store.pin(ids[0][:8]) == store.pin(chat_of(101)) == store.unpin(ids[0]) == 140
    assert store.remove(chat_of(102)) == 100 and store.remove(side.id) == 1 and store.pin(long.id) == 350
    assert run("store", "rm", ids[3], "-s", location, "--json").json() == {"removed_tokens": 100}
    assert len(store.get(branch)) == 100


def test_a_sweep_lists_again_the_children_of_a_record_that_was_lost():
    store = Store(location := "memory://relisted")
    for token in (100, 101):
        store.put(cache(chat_of(token)))
    Trie(connect(location)).remove_unchanged(entries(location)[0])
    store.put(cache(chat_of(100)))
    store.gc()
    assert store.remove(chat_of(100)) == 100 and holds(store, chat_of(101))


@pytest.mark.parametrize("golden", [GOLDEN / "store", LATER / "store"], ids=["version 1", "version 2"])
def test_a_released_store_is_read_as_it_is_and_upgraded_whole_whenever_that_is_killed(
    tmp_path, monkeypatch, new_home, golden
):
    def summary(store):
        return sorted((x.id, x.tokens, x.pinned) for x in store.conversations())

    new_home()
    with Store(untouched := shutil.copytree(golden, tmp_path / "read"), open_codec("static")) as store:
        before, version, frames = summary(store), store._runtime.settings.read().version, contents(untouched)[1]
        assert store.get(STORED[0][1]) or store.get(turns(288).tokens, producer=Producer("", "", "bf16"))
    assert version == unseal(connect(untouched).read("settings"))[0][0] < 3
    assert all(entry.children is None for entry in entries(untouched)) and len(before) > 1
    for steps in itertools.count():
        store = Store(folder := shutil.copytree(golden, tmp_path / str(steps)), open_codec("static"))
        with killed_after(monkeypatch, steps) as finished:
            store.unpin([1])
        has_changed = any(entry.children is not None for entry in entries(folder))
        assert summary(store) == before and (not has_changed or store._runtime.settings.read().version == 3)
        store.unpin([1])
        assert summary(store) == before and contents(folder)[1] == frames
        assert all(entry.children is not None for entry in entries(folder))
        if finished:
            break
    assert steps > 5 and not store.verify()
    while before:
        id_ = before[0][0]
        store.remove(id_[:12])
        before = [row for row in before if row[0] != id_]
        assert summary(store) == before and not store.verify()
    assert not blobs(folder)


def test_a_released_pin_outlasts_its_conversation_and_can_be_undone(tmp_path, new_home):
    new_home()
    store = Store(shutil.copytree(LATER / "store", tmp_path / "store"), Codec("fast"))
    store.put(turns(300))
    assert store.remove(turns(300).tokens) == 12 and store.get(turns(288).tokens).same_bits(turns(288))
    assert 288 in LATER_CHECKPOINTS and store.unpin(turns(288).tokens) == 288 and not store.stats().pinned_bytes


def test_tokens_are_found_under_a_model_that_version_1_did_not_list(tmp_path, new_home):
    new_home()
    store = Store(shutil.copytree(GOLDEN / "store", tmp_path / "store"), open_codec("static"))
    count = len(store.conversations())
    assert Store(tmp_path / "store", namespace="other").remove(STORED[-1][1]) == 0
    assert Store(tmp_path / "store").remove(STORED[-1][1]) > 0 and len(store.conversations()) == count - 1


def test_a_reader_changes_no_setting(location):
    Store(location, max_bytes="50GB").put(cache(OPENING))
    with Store(location, max_bytes="20kB", ttl="1h", policy="lru", ladder=["replay"]) as reader:
        reader.get(OPENING), reader.stats(), reader.conversations(), reader.verify()
    stats = Store(location).stats()
    assert (stats.max_bytes, stats.policy, stats.ladder) == (50 * 10**9, "predictive", ())


@pytest.fixture
def learnt(run, tmp_path, new_home):
    """A released store whose learnt profile is on this machine too."""
    new_home()
    with Store(shutil.copytree(LATER / "store", tmp_path / "kv"), Codec("auto")) as store:
        assert not store.verify() and len(profile.installed()) == 1
        return store.conversations()


def test_a_dry_run_changes_nothing(run, learnt):
    before = contents("kv")
    for command in (
        ["gc", "--profiles", "--max-bytes", "10kB", "--ttl", "1s"],
        ["rm", learnt[0].id],
        ["verify", "--repair"],
    ):
        assert run("store", *command, "--dry-run", "-s", "kv").code == 0
        assert contents("kv") == before and len(profile.installed()) == 1


def test_clear_asks_first_and_leaves_only_the_settings(run, learnt, monkeypatch):
    writer = Store(["tier", "kv"], Codec("auto"), "1GB", "learnt")
    writer.put(kv := KVCache.load(LATER / "learnt.safetensors").slice(0, 30))
    writer.get(kv.tokens), writer.flush()
    before = contents("kv")
    assert "--yes" in run("store", "clear", "-s", "kv").error
    monkeypatch.setattr("sys.stdin", Terminal("n\n"))
    assert run("store", "clear", "-s", "kv").code == 1 and contents("kv") == before
    assert run("store", "clear", "-s", "tier", "-s", "kv", "--yes", "--json").json() == {"stored_bytes": 0}
    assert not profile.installed() and not [*Path("kv").glob("*/*/*"), *Path("tier").glob("*/*/*")]
    assert list(contents("kv")[0]) == ["settings"] and Store("kv").stats().max_bytes == 10**9
    assert writer.put(kv).new_tokens == 30 and writer.get(kv.tokens).same_bits(kv)


def test_every_process_sees_that_a_store_was_cleared(location):
    store, tokens = Store(location, Codec("fast")), [at % 50 for at in range(2100)]
    store.put(cache(tokens)), store.flush()
    Store(location).clear()
    assert not blobs(location) and store.get(tokens) is None and store.put(cache(tokens)).new_tokens == 2100


@pytest.mark.parametrize("harm", ["deleted", "altered"])
def test_lost_frames_come_back_with_the_save_after_one_miss(location, harm):
    store, tokens, backend = Store(location, Codec("fast")), list(range(1300)), connect(location)
    store.put(cache(tokens, state=True))
    for name in blobs(location):
        backend.delete(name) if harm == "deleted" else backend.upload(name, b"rot")
    if backend.is_remote or harm == "altered":  # Otherwise the write notices by itself.
        with pytest.warns(StoreWarning):
            assert store.get(tokens) is None
    store.put(cache(tokens, state=True))
    assert holds(store, tokens, state=True) and len(store.conversations()) == 1


@pytest.mark.parametrize("rung", ["fast", "draft"])
def test_verify_decodes_each_chunk_once(zoo, talk, monkeypatch, rung):
    store, fetched = Store(location := f"memory://verify-{rung}", zoo.codec(rung)), []
    for seed in range(6):
        store.put(talk(300 - seed // 2 * 10, 20, seed))
    fetch = restoration.Restoration._fetch
    monkeypatch.setattr(restoration.Restoration, "_fetch", lambda self, x: fetched.append(x.start) or fetch(self, x))
    assert not store.verify() and fetched.count(0) == 1
    assert rung == "draft" or len(fetched) == len(entries(location))
    for entry in entries(location)[-2:]:
        connect(location).delete("chunks/" + entry.blob)
    assert len(store.verify()) == 2


def test_a_plain_get_is_never_narrower_than_the_model(zoo, tmp_path):
    store, tokens = Store("memory://", zoo.codec("fast")), zoo_module.some_tokens(50)
    store.put(narrow := zoo.cache(50, dtype=torch.float8_e5m2))
    assert "its dtype is fp8" in store.lookup(tokens).reason and store.get(tokens, dtype=narrow.dtype).same_bits(narrow)
    store.put(kv := zoo.cache(50).prefix(40))
    assert store.get(tokens).same_bits(kv)
    zoo_module.build("llama").float().save_pretrained(tmp_path / "wide")
    store = Store("memory://", Codec.from_pretrained(tmp_path / "wide", "fast"))
    store.put(KVCache(kv.tokens, kv.keys, kv.values))
    assert store.get(tokens) is None and len(store.get(tokens, dtype=torch.bfloat16)) == 40


def test_a_handle_on_another_namespace_writes_there_in_the_background():
    store = Store("memory://", namespace="public")
    (tenant := store.in_namespace("tenant")).put_later(cache(OPENING)).result()
    assert holds(tenant, OPENING) and store.get(OPENING) is None


def test_threads_wait_for_a_redis_connection(redis_url):
    store, together = Store(redis_url.format("crowded"), Codec("fast")), threading.Barrier(151)
    store.put(cache(OPENING))

    def look(_):
        together.wait()
        return store.get(OPENING, dtype=torch.bfloat16) is not None

    with ThreadPoolExecutor(150) as pool:
        hits = pool.map(look, range(150))
        redis.Redis.from_url(redis_url.partition("?")[0]).client_pause(500)
        together.wait()
        assert all(hits)


@pytest.fixture
def chat(run, zoo, monkeypatch, new_home):
    new_home()

    def chat(name, said, *options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(said.encode() if isinstance(said, str) else said)))
        return run("chat", "-m", zoo.folder("llama"), "-p", "fast", "--max-new-tokens", 3, "-n", name, *options)

    return chat


def test_deleting_a_chat_finds_its_store_and_spares_one_that_said_the_same(chat, run):
    chat("short", "Hello\n", "-s", "kv")
    before = Store("kv").stats().stored_tokens
    chat("long", "Hello\nMy secret\nBye\n", "-s", "kv")
    chat("long", "Elsewhere\n", "-s", "other")
    assert len(Store("kv").conversations()) == 2 and run("chat", "--delete", "long").code == 0
    assert (Store("kv").stats().stored_tokens, Store("other").stats().stored_tokens) == (before, 0)


def test_a_chat_whose_cache_cannot_be_reached_keeps_its_transcript(chat, run):
    chat("a", "Hello\n", "-s", "kv")
    Path("kv").rename("moved")
    Path("kv").touch()
    assert "is left" in run("chat", "--delete", "a").error and Transcript("a").turns


def test_a_transcript_holds_no_password(chat, run, redis_url):
    url = redis_url.format("chatted").replace("//", "//default:hunter2@")
    assert chat("a", "Hello\n", "-s", url).code == 0 and "hunter2" not in Transcript("a").path.read_text()
    assert "--store" in run("chat", "--delete", "a").error
    assert run("chat", "--delete", "a", "-s", url).code == 0 and not entries(url)
    assert "hunter2" not in recorded_location("redis://host?password=hunter2&prefix=a")


def test_a_released_chat_is_deleted_by_the_ids_in_its_transcript(run, tmp_path, new_home):
    new_home()
    ids = [each.id for each in Store(shutil.copytree(GOLDEN / "store", tmp_path / "kv")).conversations()]
    for name, own in (("a", ids[:2]), ("b", ids[1:2])):
        (path := Transcript(name).path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"user": "", "assistant": "", "chunk": id_}) + "\n" for id_ in own))
    Store("kv", open_codec("static")).verify()
    assert run("chat", "--delete", "a", "-s", "kv").code == 0
    assert sorted(each.id for each in Store("kv").conversations()) == sorted(ids[1:])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_piped_text_is_read_as_a_file_would_be(chat, encoding):
    assert chat("a", "café\r\nthé\r\n".encode(encoding)).code == 0
    assert [turn.user for turn in Transcript("a").turns] == ["café", "thé"]
    assert "not UTF-8" in chat("b", "café\n".encode("cp1252")).error and not Transcript("b").turns


def test_a_write_replaces_nothing_in_another_namespace():
    store = Store("memory://")
    saved = store.put(cache(chat_of(5)))
    store.in_namespace("tenant").put(cache(chat_of(6)), replaces=saved.id)
    assert holds(store, chat_of(5)) and len(store.conversations()) == 2


def test_an_id_may_be_pasted_with_spaces_or_in_capitals():
    store = Store("memory://")
    typed = f" {store.put(cache(chat_of(5))).id[:12].upper()}\n"
    assert store.pin(typed) == store.unpin(typed) == store.remove(typed) == 140


def test_a_listing_does_not_call_a_shared_opening_a_conversations_own():
    store, opening = Store("memory://"), list(range(300))
    first = store.put(cache(opening + [7] * 50))
    store.put(cache(opening + [8] * 50))
    (row,), before = [each for each in store.conversations() if each.id == first.id], store.stats().stored_bytes
    store.remove(first.id)
    assert row.own_bytes == pytest.approx(before - store.stats().stored_bytes, rel=0.5)


def test_asking_which_profiles_a_store_needs_changes_nothing(tmp_path):
    store = Store(tmp_path)
    store.remove(store.put(cache(OPENING)).id)
    before = contents(tmp_path)
    assert any(name.startswith("learning/") for name in before[0])
    assert not admin_of(store).needed_profiles() and contents(tmp_path) == before


def test_a_handle_refuses_what_is_no_namespace_or_codec():
    with pytest.raises(UsageError, match="Give a string"):
        Store("memory://").in_namespace(5)
    with pytest.raises(UsageError, match="Give a Codec"):
        Store("memory://").with_codec("fast")


def test_a_sequence_names_only_the_conversation_whose_reply_ended_with_its_last_token(zoo):
    with Store("memory://", zoo.codec("static")) as store:
        said = generate(zoo.model(), store, zoo_module.some_tokens(40), max_new_tokens=4).sequences[0]
        assert store.remove(torch.cat([said[:-1], said[-1:] + 1])) == 0
        assert [store.remove(said) for _ in range(2)] == [43, 0]
    with Store("memory://") as store:
        longer = cache(list(range(2, 32)))
        for kv in (longer, longer.slice(0, 29)):
            store.put(kv)
        assert [store.remove(longer.tokens) for _ in range(2)] == [1, 0] and lengths(store, longer) == [29]
