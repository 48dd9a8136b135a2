"""Upkeep that happens in the middle of another operation. Hooks put it at the worst moment."""

import pytest
from stores import after_first, conversation, entries, lengths

from kvdelta import Codec, Store
from kvdelta.codec import encoder_of
from kvdelta.format.frame import Chunk
from kvdelta.store.frames import decode_alone, fetch_frame
from kvdelta.store.index.trie import Trie

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")


@pytest.fixture
def two(zoo, tmp_path):
    """A store of two conversations that part within a chunk, and a function that codes all its chunks again."""
    store, caches = Store(tmp_path), [conversation(zoo, 300, 300, seed) for seed in (1, 2)]
    for kv in caches:
        store.put(kv)

    def recode():
        for entry in entries(tmp_path):
            rows = decode_alone(store.codec, store._runtime.storage, fetch_frame(store._runtime.storage, entry))
            blob = next(encoder_of(Codec("fast")).chunk_frames(rows, [Chunk(entry.start, entry.stop)]))
            assert store._runtime.upkeep.replace(entry, blob)

    return store, caches, recode


def test_get_follows_chunks_that_are_coded_again(two, monkeypatch):
    store, (kv, _), recode = two
    after_first(monkeypatch, store._runtime.finder, "match", recode)
    assert store.get(kv.tokens).same_bits(kv)


def test_removal_erases_one_conversation_and_no_other_while_chunks_are_coded_again(two, monkeypatch):
    store, caches, recode = two
    after_first(monkeypatch, Trie, "survey", recode)
    assert store.remove(caches[0].tokens) == 300
    assert lengths(store, *caches) == [300, 600] and not store.verify()


def test_gc_leaves_the_profile_of_a_write_in_flight(zoo, talk, tmp_path, monkeypatch, new_home):
    store, kv = Store(tmp_path / "kv", zoo.codec("linear")), talk(300, 0, 0)
    after_first(monkeypatch, store._runtime.parts.mender, "mend", lambda: Store(tmp_path / "kv").gc(profiles=True))
    store.put(kv)
    new_home("another host")
    assert len(Store(tmp_path / "kv").get(kv.tokens, producer=store.codec.producer(kv.dtype, 300))) == 300
