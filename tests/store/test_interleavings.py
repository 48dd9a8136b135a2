"""A write and a merge, taking their steps in seeded random orders. Only one thread runs at a time."""

import contextlib
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from stores import after_first, cache, holds

from kvdelta import Codec, Store
from kvdelta.store import checkpoints, engine_of
from kvdelta.store.entry import token_bytes
from kvdelta.store.maintenance import merging, scheduling

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
OTHER = list(range(300))


class Interleaved:
    """Runs a function in a second thread, which advances only between the main thread's changes to a store."""

    def __init__(self, chance, function):
        self.chance, self.is_done = chance, False
        self.go, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.thread = threading.Thread(target=self.run, args=[function], daemon=True)
        self.thread.start()

    def run(self, function):
        self.go.acquire()
        try:
            function()
        finally:
            self.is_done = True
            self.paused.release()

    def advance(self, steps):
        for _ in range(steps):
            if not self.is_done:
                self.go.release()
                self.paused.acquire()

    def around(self, swap):
        def interleaved(*arguments):
            if threading.current_thread() is not self.thread:
                self.advance(self.chance.choice([0, 0, 0, 1, 2, 3]))
                return swap(*arguments)
            swapped = swap(*arguments)
            self.paused.release()
            self.go.acquire()
            return swapped

        return interleaved


@contextlib.contextmanager
def merge_alongside(monkeypatch, chance, store):
    runtime = store._runtime
    (run,) = merging.runs(store.codec, path := engine_of(store).match(OTHER).path, 300, runtime.trie.clock())
    merge = Interleaved(chance, merging.Merge(store.codec, runtime.parts, path, run).run)
    with monkeypatch.context() as patch:
        patch.setattr(runtime.backend, "swap", merge.around(runtime.backend.swap))
        patch.setattr("kvdelta.store.maintenance.removal.time", SimpleNamespace(sleep=lambda _: merge.advance(3)))
        merge.advance(chance.randrange(8))
        yield
        merge.advance(1000)


@pytest.mark.parametrize("name", [None, "chat"])
@pytest.mark.parametrize(
    "first_turn",
    [OTHER[:180], OTHER[:150], [*OTHER[:50], 7, 7], [*OTHER[:110], 7, 7]],
    ids=["at a chunk's end", "inside a chunk", "in the first chunk's tail", "in a later chunk's tail"],
)
def test_a_turn_that_is_written_during_a_merge_leaves_nothing_when_it_is_removed(monkeypatch, first_turn, name):
    monkeypatch.setattr(scheduling, "after_write", lambda *_: None)
    for seed in (*range(12), 74):
        store, chance = Store("memory://", Codec("fast")), random.Random(seed)
        for stop in range(60, 301, 60):
            if stop - 60 < len(first_turn) <= stop and first_turn[-1] == 7:
                store.put(cache(first_turn))
            other = store.in_conversation("other").put(cache(OTHER[:stop]))
        first = store.put(cache(first_turn))
        with merge_alongside(monkeypatch, chance, store):
            handle = store.in_conversation(name) if name else store
            saved = handle.put(cache([*first_turn, 8, 8, 8]), replaces=first.id if name else None)
            assert store.remove(saved.id) >= 3, seed
        assert [each.id for each in store.conversations()] == [other.id], seed
        assert holds(store, OTHER) and store.stats().stored_tokens == len(OTHER), seed
        assert store.remove(other.id) == len(OTHER) and not store.stats().chunks, seed


def test_a_checkpoint_that_is_saved_during_a_merge_never_lands_on_another_branch(monkeypatch):
    monkeypatch.setattr(scheduling, "after_write", lambda *_: None)
    store, branch = Store("memory://", Codec("fast")), [*OTHER[:50], *[7] * 10]
    for tokens in (branch, *(OTHER[:stop] for stop in range(60, 301, 60))):
        store.put(cache(tokens, state=True))
    runtime = store._runtime

    def merge():
        path = runtime.trie.match(root, token_bytes(np.array(OTHER)))
        (run,) = merging.runs(store.codec, path, 300, runtime.trie.clock())
        merging.Merge(store.codec, runtime.parts, path, run).run()

    root = engine_of(store).match(OTHER).path[0].entry.parent_id
    after_first(monkeypatch, checkpoints, "resume_points", merge)
    store.put(cache([*branch, *[8] * 300], state=True), [cache(branch[:55], state=True)])
    assert any(entry.links for entry in runtime.trie.survey().reachable) and store.get(OTHER[:55]) is None
