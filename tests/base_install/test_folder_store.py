"""A store in a folder."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvdelta import KVCache, Store


def cache(seed, tokens=600):
    chance = np.random.default_rng(seed)
    keys, values = chance.standard_normal((2, 2, 2, tokens, 32)).astype(np.float16)
    return KVCache(chance.integers(1000, size=tokens), list(keys), list(values))


def test_the_golden_store_opens_whole(golden, run):
    learnt = KVCache.load(golden / "version-2/learnt.safetensors")
    with Store(shutil.copytree(golden / "version-2/store", "store"), namespace="learnt") as store:
        assert store.get(learnt.tokens).same_bits(learnt)
    run("store", "verify", "-s", "store")


def test_writers_and_readers_share_a_store_that_is_over_its_cap():
    def work(worker):
        with Store("store", max_bytes="2MB") as store:
            for kv in map(cache, range(6 * worker, 6 * worker + 6)):
                store.put(kv)
                found = store.get(kv.tokens)
                yield found is not None and len(found) == len(kv) and found.same_bits(kv)

    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(lambda worker: sum(work(worker)), range(3))) >= 15
    with Store("store") as store:
        store.gc()
        assert 0 < store.stats().stored_bytes <= 2_000_000 and not store.verify()


def test_the_commands_list_copy_mend_and_clear_a_store(home, run):
    with Store("store") as store:
        for seed in range(2):
            store.put(cache(seed))
    assert len(run("store", "ls", "-s", "store", "--json")) == 2
    run("store", "copy", "store", "other")
    with (home / "store/index.sqlite").open("r+b") as index:
        index.write(bytes(4096))
    assert "damaged" in run("store", "ls", "-s", "store", fails=True)
    with Store("store") as store:  # A write mends the index.
        store.put(cache(2))
        assert store.get(cache(2).tokens).same_bits(cache(2))
    assert run("store", "stats", "-s", "other", "--json")["conversations"] == 2
    run("store", "clear", "-s", "other", "--yes")
    assert not list((home / "other").glob("chunks/*/*"))


@pytest.mark.parametrize("spelling", ["{}", "file://{}", "file:///{}"])
def test_a_folder_opens_under_each_of_its_spellings(home, spelling):
    with Store(home / "store") as store:
        store.put(cache(0))
    for separator in (os.sep, "/", "//") if sys.platform == "win32" else "/":
        with Store(spelling.format(str(home / "store").replace(os.sep, separator))) as store:
            assert store.stats().conversations == 1
