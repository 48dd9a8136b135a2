"""The totals that a store reports, against what the disk shows."""

from pathlib import Path

from learning_helpers import feed, quick, traffic  # noqa: F401
from stores import cache, in_turns

from kvdelta import Codec, Store
from kvdelta.errors import StoreError
from kvdelta.io import files
from kvdelta.profiles import profile
from kvdelta.store import engine_of
from kvdelta.store.snapshots import rows_only


def test_every_byte_of_the_folder_is_counted_once_and_so_is_every_writers_work(run):
    for seeds in (range(2), range(2, 5)):
        with Store("kv") as store:
            feed(store, seeds)
    Path("kv/chunks/.unfinished").write_bytes(bytes(50_000))
    stats = Store("kv").stats()
    assert all(stats.by_kind[kind] for kind in ("rows", "index", "profiles")) and stats.scratch_bytes > 50_000
    assert sum(stats.by_kind.values()) == stats.total_bytes == stats.disk_bytes
    assert stats.raw_bytes == 5 * traffic(0).nbytes and stats.saving == stats.raw_bytes / stats.total_bytes
    assert stats.written_bytes > 1.7 * stats.row_bytes + stats.profile_bytes  # Four of the five were coded again.
    assert run("store", "stats", "-s", "kv", "--json").json()["written_bytes"] == stats.written_bytes


def test_short_turns_are_merged_only_where_their_chunks_are_small(monkeypatch):
    written = {}
    for largest in (1 << 20, 100):
        monkeypatch.setattr("kvdelta.store.entry._LARGEST_MERGED", largest)
        in_turns(store := Store("memory://", Codec("fast")), list(range(320)))
        written[store.stats().chunks] = store.stats().written_bytes
    assert list(written) == [5, 20] and written[20] < written[5]


def test_the_saving_is_only_against_what_can_be_resumed():
    store, tokens = Store("memory://", Codec("fast")), list(range(300))
    store.put(cache(tokens[:100], state=True))
    engine_of(store).extend(tokens, rows_only(cache(tokens, state=True)), [])
    stats = store.stats()
    assert stats.stored_tokens == 300 and stats.raw_bytes == cache(tokens[:100], state=True).nbytes
    assert stats.raw_bytes - stats.deduplication_saving - stats.coding_saving == stats.stored_bytes


def test_a_profile_is_on_the_disk_once_and_outlives_either_of_its_names(tmp_path, new_home):
    feed(Store(tmp_path / "kv"), range(4))
    for home in (None, "another user"):
        if home:
            profile.uninstall(profile.installed()[0].digest)
            new_home(home)
        assert Store(tmp_path / "kv").get(traffic(0).tokens).same_bits(traffic(0))
        (own,), (held,) = profile.installed(), (tmp_path / "kv/profiles").glob("*/*")
        assert held.samefile(own.path) and own.path.is_relative_to(files.data_folder())


def test_written_bytes_outlast_a_failure_to_share_them(zoo, tmp_path, monkeypatch):
    def busy(*_):
        raise StoreError("It is busy.")

    with Store(tmp_path / "store", zoo.codec("fast")) as store:
        store.put(zoo.cache(40))
        store.flush()
        runtime = store._runtime
        runtime.backend.note_written(1000)
        before = store.stats().written_bytes
        with monkeypatch.context() as patch:
            patch.setattr(runtime.backend, "update", busy)
            runtime.upkeep.traffic.share(runtime.trie.clock())
        assert store.stats().written_bytes == before
