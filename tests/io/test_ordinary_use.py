"""Locations, names, sizes and folders as people really have them."""

import os
import subprocess
import sys
import unicodedata

import pytest
from safetensors.torch import save_file
from stores import lengths

import kvdelta
from kvdelta import Codec, KVCache, KVDeltaError, Store, UsageError
from kvdelta.engines.transformers.transcript import Transcript, Turn, names
from kvdelta.profiles import profile

NEAR_MISSES = [
    *("redis:/127.0.0.1", "redis//127.0.0.1", "redis:127.0.0.1", "s3:/bucket", "s3:\\\\bucket", "memory:", "://x"),
    *("127.0.0.1:6379", "'redis://127.0.0.1'", "valkey://127.0.0.1", "  ", "a\0b", "~no-such-user/kv"),
    *("kv?ttl=30d", "memory://?size=1GB", "kv?max_bytes=1GB"),
    ["fast?max_byte=1GB", "kv"],
    ["fast?max_bytes=1GB&ttl=1d", "kv"],
    ["fast?max_bytes=lots", "kv"],
]


@pytest.mark.parametrize("location", NEAR_MISSES, ids=repr)
def test_a_near_miss_is_an_error_and_not_a_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError):
        Store(location)
    assert not list(tmp_path.iterdir())


def test_spaces_capitals_units_and_the_order_of_options_are_no_matter(zoo, talk, redis_url):
    url, kv, codec = redis_url.format("typed"), talk(30, 0, 0), zoo.codec("static")
    tier = redis_url.replace("?", "?max_bytes=1 gb&").format("typed-tier")
    with Store(
        [tier, f" {url.replace('redis', 'REDIS', 1)}\n"], codec, "2 GB", ttl="2d", max_pending_bytes="1kB"
    ) as store:
        store.put_later(kv), store.put_later(kv)
    stats = Store(url).stats()
    assert (stats.max_bytes, stats.ttl, stats.stored_tokens) == (2 * 10**9, 172_800, 30)


def test_a_store_that_exists_opens_under_an_odd_name(zoo, talk, tmp_path):
    with Store(tmp_path / "plain", zoo.codec("static")) as store:
        store.put(kv := talk(9, 0, 0))
    assert lengths(Store((tmp_path / "plain").rename(tmp_path / "kv?ttl=30d#%41"), store.codec), kv) == [9]


def test_reading_creates_nothing(run, tmp_path, new_home, redis_url):
    new_home("home")
    for location in ("absent", redis_url.format("absent")):
        store = Store(location, max_bytes="1GB")
        assert store.get([1, 2]) is None and not store.branches() and not store.verify() and not store.stats().chunks
        assert Store(location).gc() == Store(location).remove([1]) == 0 and not list(
            store._runtime.storage.backend.scan("")
        )
    assert all(run("store", command).code == 0 for command in ("ls", "tree", "stats", "verify", "gc"))
    assert not list(tmp_path.iterdir())


def test_a_folder_with_harmless_entries_is_accepted(zoo, talk, tmp_path):
    for name in (".DS_Store", ".gitkeep", "Thumbs.db", "README.md"):
        (tmp_path / name).touch()
    (tmp_path / "lost+found").mkdir()
    store = Store(tmp_path, zoo.codec("static"))
    store.put(kv := talk(9, 0, 0))
    (next(tmp_path.glob("chunks/*")) / "Thumbs.db").touch()
    assert store.gc() == 0 and lengths(store, kv) == [9] and len(list(tmp_path.rglob("Thumbs.db"))) == 2


@pytest.mark.parametrize("writer_open", [False, True])
def test_a_read_only_store_is_read(zoo, talk, tmp_path, writer_open):
    store, kv = Store(tmp_path / "store"), talk(300, 0, 0)
    kv.producer = None
    store.put(kv)
    writer_open or store.close()
    subprocess.run(["chmod", "-R", "a-w", tmp_path / "store"], check=True)
    program = (
        "import sys, kvdelta; store = kvdelta.Store(sys.argv[1], max_bytes='1GB')\n"
        f"kv = store.get({kv.tokens.tolist()}); print(len(kv), store.verify()); kv.tokens[0] += 1; store.put(kv)"
    )
    powerless = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    done = subprocess.run(
        [*powerless, sys.executable, "-c", program, tmp_path / "store"], capture_output=True, text=True
    )
    subprocess.run(["chmod", "-R", "u+w", tmp_path / "store"], check=True)
    assert done.stdout == "300 []\n" and "Check its permissions" in done.stderr.splitlines()[-1]


def test_a_name_beyond_the_file_systems_limit_is_a_clear_error(run, zoo, talk, tmp_path):
    kv, long = talk(9, 0, 0), "x" * 300
    (tmp_path / (frame := "o" * 246 + ".kvd")).write_bytes(Codec().compress(kv))
    for arguments in (
        ["decompress", frame],
        ["store", "ls", "-s", long],
        ["inspect", long],
        ["profile", "import", long],
    ):
        assert "too long" in run(*arguments).error
    for attempt in (
        lambda: kv.save(long),
        lambda: Store(long).put(kv),
        lambda: Codec.from_pretrained(zoo.folder("llama"), profile=long),
        lambda: Transcript("\U00020bb7" * 64),
    ):
        with pytest.raises(KVDeltaError):
            attempt()


@pytest.mark.parametrize("name", ["यात्रा", "การเดินทาง", "می\u200cخورم", "旅行", "café"])
def test_names_in_any_script_and_either_composition(name, new_home):
    new_home()
    Transcript(unicodedata.normalize("NFD", name)).append(Turn("Hello", "Hi"))
    (Transcript(name).path.parent / "._hidden.jsonl").touch()
    assert names() == [name] and len(Transcript(name).turns) == 1


def test_a_profile_named_in_another_script(zoo, new_home):
    new_home()
    digest = kvdelta.calibrate(zoo.folder("llama"), tokens=1024, name="हिन्दी-é", progress=False)
    (profile.folder() / "copy of one.safetensors").write_bytes(profile.by_digest(digest).path.read_bytes())
    assert Codec.from_pretrained(zoo.folder("llama"), profile=unicodedata.normalize("NFD", "हिन्दी-é")).profile == digest


def test_a_batch_of_one_is_one_sequence(talk, tmp_path):
    kv = talk(9, 0, 0)
    parts = {
        f"{name}.{i}": x[None].contiguous() for name in ("keys", "values") for i, x in enumerate(getattr(kv, name))
    }
    save_file({"tokens": kv.tokens[None], **parts}, tmp_path / "raw")
    assert KVCache.load(tmp_path / "raw").same_bits(kv)
