"""Only proof of damage deletes: a bad host, a lost profile or a later release costs a miss at worst."""

import contextlib
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from stores import Terminal, blobs, entries, lengths
from support import rewrite

import kvdelta
from kvdelta import Codec, KVDeltaError, Store, StoreError, StoreWarning, VersionError
from kvdelta.codec import loop
from kvdelta.engines.transformers.transcript import Transcript
from kvdelta.io import scratch
from kvdelta.profiles import profile
from kvdelta.store.backends import connect
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.index.records import seal, unseal

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")


def everything(location):
    """The entries' names, and the chunks."""
    return sorted(name for name, _ in connect(location).scan("entries/")), sorted(blobs(location))


def reseal(location, name, change):
    backend = connect(location)
    fields, tail = unseal(backend.read(name))
    backend.update(name, lambda _: seal(change(fields), tail))


def spoil(path, harm):
    data = bytearray(path.read_bytes())
    path.unlink()
    if harm != "deleted":
        data[{"tensors": -5, "header": 20}[harm]] ^= 1
        path.write_bytes(data)


@pytest.mark.parametrize("harm", ["tensors", "header", "deleted"])
@pytest.mark.parametrize("rung", ["static", "linear"])
def test_a_host_mends_its_own_profile_from_the_store(zoo, talk, tmp_path, new_home, harm, rung):
    kv, writer = talk(300, 0, 0), Store(tmp_path / "store", zoo.codec("linear"))
    writer.put(kv)
    new_home()
    Store.for_model(tmp_path / "store", zoo.folder("llama"), "linear")
    spoil(profile.by_digest(writer.codec.profile).path, harm)
    assert Store.for_model(tmp_path / "store", zoo.folder("llama"), rung).get(kv.tokens).same_bits(kv)
    assert profile.is_sound(writer.codec.profile) and len(profile.installed()) == 1


@pytest.mark.parametrize("harm", ["deleted", "altered"])
def test_chunks_outlast_a_lost_profile_and_any_writer_that_has_it_puts_it_back(
    zoo, talk, location, new_home, home, monkeypatch, harm
):
    kv, codec, backend = talk(300, 0, 0), zoo.codec("linear"), connect(location)
    Store(location, codec).put(kv)
    before, name = everything(location), f"profiles/{codec.profile}"
    backend.delete(name) if harm == "deleted" else backend.upload(name, b"rot")
    new_home()
    reader = Store(location, zoo.codec("static"))
    with pytest.warns(StoreWarning, match="neither in the store nor on this machine"):
        assert reader.get(kv.tokens) is None
    assert "neither in the store" in reader.verify(repair=True)[0] and everything(location) == before
    monkeypatch.setenv("KVDELTA_HOME", home)
    assert Store(location, zoo.codec("static")).put(kv).new_tokens == 0
    new_home()
    assert reader.get(kv.tokens).same_bits(kv)


def test_a_writer_without_the_lost_profile_codes_the_same_bits_again_and_leaves_others(zoo, talk, tmp_path, new_home):
    kv, codec, location = talk(300, 0, 0), zoo.codec("linear"), tmp_path / "store"
    Store(location, codec).put(kv)
    connect(location).delete(f"profiles/{codec.profile}")
    new_home()
    store, before = Store(location, zoo.codec("static")), everything(location)
    with pytest.warns(StoreWarning, match="stored, but cannot be restored"):
        assert store.put(talk(300, 9, 0, nudge=1)).tokens == 0
    assert everything(location) == before
    assert store.put(kv).tokens == 300 and store.get(kv.tokens).same_bits(kv)


def test_a_host_that_decodes_wrongly_deletes_nothing(zoo, talk, tmp_path, monkeypatch):
    kv, store = talk(300, 0, 0), Store(tmp_path, zoo.codec("draft"))
    store.put(kv)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "digest_of", lambda _: b"wrong")
        with pytest.warns(StoreWarning, match="do not decode"):
            assert store.get(kv.tokens) is None
        with pytest.raises(KVDeltaError, match="do not decode"):
            store.put(talk(300, 9, 0, nudge=1))
    assert store.get(kv.tokens).same_bits(kv)


def test_a_profile_beyond_the_servers_limit_goes_in_pieces(zoo, talk, redis_url, new_home, home, monkeypatch):
    monkeypatch.setattr("kvdelta.store.backends.redis.RedisBackend.largest_blob", 9000)
    kv, codec, location = talk(30, 0, 0), zoo.codec("linear"), redis_url.format("pieces")
    Store(location, codec).put(kv)
    pieces = sorted(connect(location).blobs("profiles/"))
    assert len(pieces) > 2
    redis.Redis.from_url(location.partition("?")[0]).delete(f"pieces:blob:{pieces[1]}")
    new_home()
    with pytest.warns(StoreWarning, match="neither in the store"):
        assert Store(location, zoo.codec("static")).get(kv.tokens) is None
    monkeypatch.setenv("KVDELTA_HOME", home)
    Store(location, codec).put(kv)
    new_home()
    assert Store(location, zoo.codec("static")).get(kv.tokens).same_bits(kv)


LATER_HEADERS = {
    "note": lambda header: header.update(note="new"),
    "order": lambda header: header["contents"]["layers"][0]["shape"].update(order=2),
    "ring": lambda header: header["contents"]["layers"][0].update(kind="ring"),
    "fp4": lambda header: header["contents"].update(dtype="fp4"),
    "oracle": lambda header: header["prediction"].update(predictor="oracle"),
    "cannot parse": lambda header: header["contents"].update(start="zero"),
}


@pytest.mark.parametrize("name", LATER_HEADERS)
def test_a_later_releases_chunk_is_a_miss_by_name_and_stays(talk, tmp_path, name):
    kv, store, storage = talk(300, 0, 0), Store(tmp_path), ChunkStorage([tmp_path])
    kv.producer = None
    store.put(kv)
    last = entries(tmp_path)[1]
    blob = storage.save(rewrite(storage.fetch(last.blob), LATER_HEADERS[name]))
    storage.backend.update("entries/" + last.key, lambda _: last._replace(blob=blob, coding="later").to_record())
    before = everything(tmp_path)
    with pytest.warns(StoreWarning, match=f"{name}.*Upgrade kvdelta"):
        assert store.get(kv.tokens).same_bits(kv.prefix(256))
    assert name in store.verify(repair=True)[0] and everything(tmp_path) == before


@pytest.mark.parametrize("change", [lambda fields: [*fields, "new"], lambda fields: {"key": fields[0]}])
def test_a_later_releases_entry_stays_with_all_that_it_needs(zoo, talk, tmp_path, change):
    kv, store = talk(300, 300, 0), Store(tmp_path, zoo.codec("static"))
    store.put(kv)
    reseal(tmp_path, "entries/" + entries(tmp_path)[1].key, change)
    before = everything(tmp_path)
    with pytest.warns(StoreWarning, match="from 256 on.*later release"):
        assert lengths(store, kv) == [256]
    small = Store(tmp_path, store.codec, max_bytes=10_000)
    for attempt in (small.gc, store.stats, lambda: store.put(kv), lambda: store.verify(repair=True)):
        with pytest.raises(VersionError, match="Upgrade"):
            attempt()
    assert everything(tmp_path) == before


@pytest.mark.parametrize(("index", "value"), [(3, "clairvoyant"), (4, ["oracle"])])
def test_a_later_policy_or_rung_is_read_and_refuses_writes_by_name(zoo, talk, tmp_path, index, value):
    kv, store = talk(30, 0, 0), Store(tmp_path, zoo.codec("static"))
    store.put(kv)
    reseal(tmp_path, "settings", lambda fields: [*fields[:index], value, *fields[index + 1 :]])
    assert lengths(store, kv) == [30] and store.stats().chunks == 1
    for attempt in (store.gc, lambda: store.put(talk(0, 9, 0))):
        with pytest.raises(VersionError, match=r"clairvoyant|oracle"):
            attempt()
    assert Store(tmp_path, policy="lru", ladder=()).gc() == 0


def test_fields_that_a_later_release_adds_to_the_other_records_are_passed_on(zoo, talk, tmp_path):
    Store(tmp_path, codec := zoo.codec("linear")).put(talk(30, 0, 0))
    names = ["settings", "usage"]
    for name in names:
        reseal(tmp_path, name, lambda fields: [*fields, "new"])
    store = Store(tmp_path, codec, max_bytes="1GB")
    store.put(talk(0, 9, 0)), store.gc()
    assert [unseal(connect(tmp_path).read(name))[0][-1] for name in names] == ["new"] * 2
    assert store.stats().max_bytes == 10**9


def test_a_later_store_is_a_miss_and_generation_goes_on(zoo, talk):
    connect("memory://much-later").swap("settings", None, seal([99]))
    with pytest.warns(StoreWarning, match="version 99"):
        result = kvdelta.generate(zoo.model(), Store("memory://much-later"), [5, 6, 7], max_new_tokens=2)
    assert result.sequences.shape[1] > 3 and result.saved is None


def test_a_later_releases_turn_is_read(new_home):
    new_home()
    (path := Transcript("later").path).parent.mkdir(parents=True)
    path.write_text('{"user":"Hello","assistant":"Hi","mood":"calm"}\n')
    assert [(turn.user, turn.assistant) for turn in Transcript("later").turns] == [("Hello", "Hi")]


def test_a_lost_cap_does_not_fall_back_to_one_that_evicts(talk, tmp_path, monkeypatch):
    Store(tmp_path, max_bytes="1GB").put(talk(300, 0, 0))
    connect(tmp_path).update("settings", lambda _: b"rot")
    monkeypatch.setattr("kvdelta.store.index.settings.DEFAULT_MAX_BYTES", 1000)
    assert Store(tmp_path).gc() == 0 and len(entries(tmp_path)) == 2


def overwrite(path):
    path.write_bytes(b"x" * 9000)


HARMS = {
    "index deleted": lambda folder: (folder / "index.sqlite").unlink(),
    "index overwritten": lambda folder: overwrite(folder / "index.sqlite"),
    "index emptied": lambda folder: (folder / "index.sqlite").write_bytes(b""),
    "folder wiped": shutil.rmtree,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("still_open", [False, True])
def test_a_process_recovers_from_a_lost_index_by_itself(zoo, talk, tmp_path, harm, still_open):
    folder, kv = tmp_path / "store", talk(300, 0, 0)
    store = Store(folder, zoo.codec("linear"), max_bytes="3GB")
    store.put(talk(0, 9, 0)), store.close()
    assert not still_open or store.get(talk(0, 9, 0).tokens)
    HARMS[harm](folder)
    assert store.put(kv).tokens == 300
    other = Store(folder, store.codec)
    assert other.get(kv.tokens).same_bits(kv) and other.stats().max_bytes == 3 * 10**9
    other.close(), store.close()
    assert other.get(kv.tokens).same_bits(kv)


@pytest.mark.parametrize("harm", ["index deleted", "index overwritten"])
def test_repair_makes_a_store_without_its_index_work_again(run, talk, tmp_path, harm):
    with Store("store") as store:
        store.put(talk(30, 0, 0))
    HARMS[harm](tmp_path / "store")
    checked = run("store", "verify", "-s", "store")
    assert "The index is" in checked.out and "--repair" in checked.error
    assert run("store", "verify", "--repair", "-s", "store", "--json").json()["sound"]
    assert run("store", "verify", "-s", "store").code == 0


def test_a_damaged_page_costs_only_its_own_records(zoo, talk, tmp_path):
    caches, codec = [talk(0, 200, 0) for _ in range(40)], zoo.codec("static")
    with Store(tmp_path, codec) as store:
        for first, kv in enumerate(caches):
            kv.tokens[0] = first
            store.put(kv)
    data = bytearray((tmp_path / "index.sqlite").read_bytes())
    page = data.find(caches[20].tokens[:8].int().numpy().tobytes()) // 4096 * 4096
    data[page : page + 4096] = b"x" * 4096
    (tmp_path / "index.sqlite").write_bytes(data)
    with pytest.raises(StoreError, match="--repair"):
        store.stats()
    assert store.verify(repair=True)[0] == "The index is damaged."
    assert 36 <= lengths(store, *caches).count(200) < 40 and not store.verify()


def test_a_hit_does_not_wait_for_a_write_lock(zoo, talk, tmp_path, monkeypatch):
    """A write that waited would outlast the test."""
    monkeypatch.setattr("kvdelta.store.backends.sqlite._PATIENT_SECONDS", 3000.0)
    kv, tiers = talk(300, 0, 0), [tmp_path / "tier", tmp_path / "store"]
    Store(tiers, codec := zoo.codec("static")).put(kv)
    connect(tiers[0]).delete("copies/" + entries(tiers[1])[0].blob)
    with contextlib.ExitStack() as stack:
        for folder in tiers:
            stack.enter_context(contextlib.closing(sqlite3.connect(folder / "index.sqlite"))).execute("BEGIN IMMEDIATE")
        assert Store(tiers, codec, max_bytes="1GB").get(kv.tokens).same_bits(kv)


def test_a_store_is_made_in_a_folder_that_its_owner_has_locked(talk, tmp_path):
    """A scratch folder is locked for as long as it lives."""
    kv = talk(30, 0, 0)
    with ThreadPoolExecutor() as pool, scratch.folder(tmp_path) as folder:
        store = Store(folder)
        assert pool.submit(store.put, kv).result(timeout=60).tokens == 30
        assert store.get(kv.tokens).same_bits(kv)


@pytest.mark.parametrize("command", ["gc", "rm", "verify"])
def test_a_command_that_removes_most_of_a_store_says_so_and_asks(run, talk, tmp_path, monkeypatch, command):
    with Store("store") as store:
        saved = store.put(talk(300, 300, 0))
    if command == "verify":
        connect("store").upload("chunks/" + entries("store")[0].blob, b"rot")
    arguments = {"gc": ["--max-bytes", "10kB"], "rm": [saved.id], "verify": ["--repair"]}[command]
    before = everything("store")

    def answer(typed, *flags):
        monkeypatch.setattr("sys.stdin", Terminal(typed))
        return run("store", command, *arguments, *flags, "-s", "store")

    assert answer("", "--dry-run", "--json").json()["would_remove_chunks"] == 3
    assert "removes up to 3 of the store's 3 chunks" in answer("n\n").error
    assert everything("store") == before and Store("store").stats().max_bytes == 10**10
    assert answer("y\n").code == 0 and everything("store") == ([], [])


def test_without_a_terminal_it_says_so_and_goes_on(run, talk):
    Store("store", Codec()).put(talk(300, 0, 0))
    assert "under a cap of 10 kB" in run("store", "gc", "--max-bytes", "10kB", "-s", "store").err and not entries(
        "store"
    )
