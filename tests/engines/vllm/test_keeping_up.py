"""The vLLM connector's saves under load: several threads, the fall-back to `fast`, and coding chunks again."""

import threading

import pytest
from stand_in_vllm import BLOCK, FULL, request

from kvdelta import KVCache
from kvdelta.engines.vllm import saving, writer
from kvdelta.engines.vllm.groups import CacheGroup
from kvdelta.engines.vllm.messages import Save
from kvdelta.errors import StoreWarning
from kvdelta.store.auto import status
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.engine import EngineStore
from kvdelta.store.index.trie import Trie

MIXED = (CacheGroup(BLOCK, is_state=True), FULL, CacheGroup(BLOCK, window=50))


def rungs(engine):
    """Of all the chunks and windows that have rows, but for a lossy store's exact first rows."""
    entries = engine.store._runtime.trie.survey().reachable
    return {x.rung for entry in entries for x in (entry, *entry.windows) if entry.stop > 32}


def error(found, kv):
    """The mean square error of the keys."""
    pairs = zip(found.keys, kv.slice(found.start, found.stop).keys, strict=True)
    return sum(float((x.float() - y.float()).square().mean()) for x, y in pairs)


def test_one_prompts_chunks_and_other_prompts_are_saved_at_once(start, zoo, monkeypatch):
    together, save = threading.Barrier(2, timeout=60), ChunkStorage.save
    monkeypatch.setattr(ChunkStorage, "save", lambda *given: [together.wait(), save(*given)][1])
    engine, caches = start("fast", wait_for_save=False), [zoo.cache(n, seed=n) for n in (520, 100, 101)]
    for batch in (caches[:1], caches[1:]):
        for kv in batch:
            engine.serve(kv)
        engine.wait_for_writes()
    assert [len(engine.store.get(kv.tokens)) for kv in caches] == [512, 96, 96]


@pytest.mark.parametrize(
    ("start_at", "tokens", "waits"),
    [
        (4, [1, 2, 3, 4, 5, 6], True),  # The next part of a prompt.
        (0, [1, 2, 3, 4, 5, 6], True),  # The next turn, which was looked up before the first was written.
        (3, [1, 2, 3, 9], True),  # A branch that leaves some rows to the earlier save.
        (2, [1, 2, 9, 9], False),  # Another conversation with the same stored opening.
        (4, [7, 7, 7, 7, 7], False),
    ],
)
def test_a_save_waits_only_for_those_that_it_builds_on(start_at, tokens, waits):
    def save(start, tokens):
        return Save("a", None, "exact", tokens, start, [], 0, None, False)

    assert writer.builds_on(save(start_at, tokens), save(2, [1, 2, 3, 4])) == waits


def test_a_prompts_parts_are_written_in_order(start, zoo, monkeypatch, gate):
    monkeypatch.setattr(saving, "_TOKENS_PER_SAVE", 256)
    engine, kv, resume = start("fast", wait_for_save=False), zoo.cache(1300), gate(KVCache, "is_finite")
    engine.admit(asked := request(kv))
    for _ in range(4):
        engine.compute(asked, kv, 325)
    resume.set()
    engine.finish(asked)
    engine.wait_for_writes()
    assert engine.store.get(kv.tokens).same_bits(kv.slice(0, 1280)) and not engine.take_counts().get("dropped_saves")


@pytest.mark.parametrize("kinds", [(FULL,) * 3, MIXED])
def test_a_filling_queue_falls_back_to_fast_and_is_coded_again_when_it_is_empty(start, zoo, monkeypatch, gate, kinds):
    caches = [zoo.cache(300, seed=seed) for seed in range(4)]
    engine = start("static", kinds=kinds, wait_for_save=False, max_pending_bytes=4 * caches[0].nbytes)
    with monkeypatch.context() as patch:
        patch.setattr(EngineStore, "recode_hurried", lambda _: False)
        resume = gate(EngineStore, "extend")
        for kv in caches:
            engine.serve(kv)
        resume.set()
        engine.wait_for_writes()
    assert "fast" in rungs(engine) and not engine.take_counts().get("dropped_saves")
    assert [start("static", kinds=kinds).serve(kv) for kv in caches] == [288] * 4
    engine.serve(zoo.cache(40, seed=9))
    engine.wait_for_writes()
    assert rungs(engine) == {"static"} and not engine.store.verify()
    assert [start("static", kinds=kinds).serve(kv) for kv in caches] == [288] * 4


def test_a_save_leaves_the_queue_and_asks_for_coding_again_in_one_step(start, kv, monkeypatch):
    """Otherwise a wait for the writes could end between the two."""
    queue, found = (engine := start("fast")).workers[0]._writer, []

    def try_lock():
        found.append(is_free := queue._lock.acquire(blocking=False))
        if is_free:
            queue._lock.release()

    def from_another_thread():
        (thread := threading.Thread(target=try_lock)).start()
        thread.join()

    monkeypatch.setattr(queue, "_tidy_later", from_another_thread)
    engine.serve(kv)
    assert found == [False]


def test_nothing_is_coded_again_while_a_save_is_queued(start, zoo, kv, monkeypatch):
    engine, extend, opened = start(wait_for_save=False, max_pending_bytes=2 * kv.nbytes), EngineStore.extend, {}

    def held(store, tokens, *given, **named):
        return opened[len(tokens)].wait(60) and extend(store, tokens, *given, **named)

    opened |= {320: threading.Event(), 288: threading.Event()}
    monkeypatch.setattr(EngineStore, "extend", held)
    engine.serve(kv)
    engine.serve(zoo.cache(300, seed=2))
    first, _ = (queue := engine.workers[0]._writer)._queue.values()
    opened[320].set()
    first.written.result()
    queue._tidying.result()
    assert rungs(engine) == {"fast"}
    opened[288].set()
    engine.wait_for_writes()
    assert rungs(engine) == {"linear"}


@pytest.mark.parametrize("rung", ["auto@3", "linear@3"])
def test_hurried_rows_are_quantised_once_and_quantised_ones_never_again(start, zoo, monkeypatch, rung):
    monkeypatch.setattr(status, "_FIRST_TOKENS", 1024)
    engine, kv = start(rung), zoo.cache(900, seed=5)
    engine.serve(zoo.cache(1300))
    engine.store.learn()
    engine.serve(kv.slice(0, 300))
    first, usual, bits = engine.store.get(kv.tokens), rungs(engine), engine.store.stats().lossy_bits
    with monkeypatch.context() as patch:
        patch.setattr(writer.Writer, "_is_behind", lambda _: True)
        patch.setattr(EngineStore, "recode_hurried", lambda _: False)
        (engine := start(rung)).serve(kv.slice(0, 600))
        engine.wait_for_writes()
    assert engine.store.get(kv.tokens).slice(288, 576).same_bits(kv.slice(288, 576))
    engine.serve(kv)  # It is still behind, so these rows are hurried too.
    engine.wait_for_writes()
    whole = engine.store.get(kv.tokens)
    assert rungs(engine) == usual and whole.slice(0, 288).same_bits(first) and not engine.store.verify()
    assert engine.store.stats().lossy_bits == pytest.approx(bits, rel=0.2)
    assert 0 < error(whole.slice(288, 576), kv) < 1.5 * error(first, kv)


@pytest.mark.parametrize("is_behind", [False, True])
def test_rows_from_a_lossy_load_are_kept_exactly_if_they_must_be_saved_again(start, kv, monkeypatch, is_behind):
    start("linear@3").serve(kv.slice(0, 200))
    monkeypatch.setattr(writer.Writer, "_is_behind", lambda _: is_behind)
    engine, asked = start("linear@3"), request(kv, num_prompt_tokens=260)
    loaded = engine.store.get(kv.tokens)
    assert engine.admit(asked) == 192
    engine.store.remove(kv.tokens[:192])
    with pytest.warns(StoreWarning, match="only the first 0"):
        engine.compute(asked, kv)
    engine.finish(asked)
    engine.wait_for_writes()
    found = engine.store.get(kv.tokens)
    assert found.slice(0, 192).same_bits(loaded) and not found.slice(192, 320).same_bits(kv.slice(192, 320))


def test_frames_that_were_saved_ahead_are_deleted_if_the_write_stops(start, zoo, monkeypatch, tmp_path):
    add, refused = Trie.add, []
    monkeypatch.setattr(Trie, "add", lambda *given: add(*given) if refused else refused.append(True))
    engine, kv = start("fast"), zoo.cache(1100)
    engine.serve(kv)
    frames = [path for path in (tmp_path / "store" / "chunks").rglob("*") if path.is_file()]
    assert refused and len(frames) == 5 and engine.store.get(kv.tokens).same_bits(kv.slice(0, 1088))


def test_a_write_goes_on_without_its_threads_once_those_take_no_work(start, kv):
    """That is so while the interpreter exits, and waits for the saves that are queued."""
    engine = start()
    engine.workers[0]._writer._pace.threads.shutdown()
    engine.workers[0]._writer._idler.shutdown()
    engine.serve(kv)
    assert start().serve(kv) == 320


def test_the_benchmark(zoo, run):
    arguments = "--rungs", "fast", "--rate", 0.1, "--gigabytes", 0.004, "--json"
    (row,) = run("benchmarks", "vllm-saves", "-m", zoo.folder("llama"), *arguments).json()
    assert row["saved"] == 1 and 0 < row["gigabytes_per_second"] <= 0.1
