"""The rows of sliding windows, which checkpoints share, and what `bits` does to windows and states."""

import copy
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from learning_helpers import quick  # noqa: F401
from stores import blobs, entries
from zoo import build, some_tokens

import kvdelta
from kvdelta import Codec, KVCache, Store, StoreWarning
from kvdelta.cache import Rows, State, Window
from kvdelta.models import prefill
from kvdelta.store import engine_of, states
from kvdelta.store.backends import connect
from kvdelta.store.snapshots import Snapshot, rows_only

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
WINDOW = 100
_CHANCE = np.random.default_rng(0)
# Eight hidden values explain the rows of all three layers, so a fitted rung has something to predict.
TABLE = _CHANCE.standard_normal((4099, 8)) @ _CHANCE.standard_normal((8, 192)) + _CHANCE.normal(0, 0.1, (4099, 192))


def sliding(tokens, windows=(WINDOW, None, WINDOW), state=False):
    """Each row depends on all the tokens up to it."""
    ids = np.array(tokens)
    rows = TABLE[(ids * np.arange(1, len(ids) + 1)).cumsum() % len(TABLE)].astype(np.float16)
    layers = []
    for window, (keys, values) in zip(windows, rows.reshape(-1, 3, 2, 2, 16).transpose(1, 2, 3, 0, 4), strict=True):
        first = max(len(ids) - window + 1, 0) if window else 0
        parts = {"keys": keys[:, first:].copy(), "values": values[:, first:].copy()}
        layers.append(Window(parts, window=window) if window else Rows(parts))
    return KVCache.from_layers(ids, layers + [State({"state": rows[-1].astype(np.float32).reshape(6, 32)})] * state)


def window_rows(location):
    return sum(piece.position - piece.start for entry in entries(location) for piece in entry.windows)


def test_each_row_is_written_once_and_those_that_no_checkpoint_covers_go(location):
    store, tokens, written = Store(location, Codec("fast")), some_tokens(600).tolist(), {}
    for stop in range(30, 601, 30):
        assert store.put(kv := sliding(tokens[:stop])).tokens == stop and store.get(kv.ids).same_bits(kv)
        store.flush()
        written |= {x.blob: x.position - x.start for entry in entries(location) for x in entry.windows}
    assert sum(written.values()) == 600 - 90  # Three turns had not wrapped, and went in the chunks whole.
    assert window_rows(location) == 30 + 150  # Of the first checkpoint, and of the last two.
    assert [len(store.get(tokens[:stop])) for stop in (599, 569, 100)] == [570, 120, 90] and not store.verify()
    assert len(blobs(location)) == sum(len(entry.blobs) for entry in entries(location))


def test_another_process_finds_a_window_that_spans_many_chunks(location):
    """On a server, a look-up takes most of a long path from copies, which do not list the rows of windows."""
    kv = sliding(some_tokens(9000).tolist(), (6000, None, 6000))
    with Store(location, Codec("fast")) as store:
        store.put(kv)
    assert Store(location).get(kv.ids).same_bits(kv)


def test_a_sliding_conversation_goes_down_the_ladder_with_its_windows(zoo, tmp_path):
    kv, codec = zoo.cache(300, "qwen2"), zoo.codec("static", "qwen2")
    Store(tmp_path / "kv", codec).put(kv)
    before = Store(tmp_path / "kv").stats()
    store = Store(tmp_path / "kv", codec, max_bytes=0.8 * before.stored_bytes, ladder=["static@2"])
    store.gc()
    assert store.get(kv.ids, provenance="lossy").firsts == kv.firsts
    assert store.stats().checkpoint_bytes < 0.7 * before.checkpoint_bytes


@pytest.mark.parametrize("seed", range(6))
def test_chats_that_branch_resume_whole_whatever_becomes_of_the_others(seed):
    """The plain model is each chat's tokens. A chat goes on, is edited, forks, is removed, or the store is swept."""
    chance, location = random.Random(seed), f"memory://windows-{seed}"
    form = [{}, {"state": True}, {"windows": (WINDOW, None, 40)}][seed % 3]
    store, chats = Store(location, Codec("fast")), {}
    for step in range(60):
        name, action = chance.choice([*chats, f"chat {step}"]), chance.random()
        if action < 0.1 and name in chats:
            store.remove(chats.pop(name)[0])
        elif action < 0.2:
            store.gc()
        else:
            before = chats[name if name in chats else chance.choice(list(chats))][1] if chats else []
            before = before[: chance.randint(0, len(before))] if action < 0.45 else before
            tokens = before + chance.choices(range(2, 300), k=chance.choice([1, 20, 70, 300]))
            earlier = [sliding(tokens[: chance.randint(1, len(tokens))], **form)] * chance.randint(0, 1)
            chats[name] = store.in_conversation(name).put(sliding(tokens, **form), earlier).id, tokens
        store.flush()
        assert all(store.get(tokens).same_bits(sliding(tokens, **form)) for _, tokens in chats.values())
    store.copy_to(other := Store("memory://"))
    assert all(other.get(tokens).same_bits(sliding(tokens, **form)) for _, tokens in chats.values())
    assert not store.verify()
    for id_, _ in chats.values():
        store.remove(id_)
    assert not blobs(location)


def test_an_engine_may_give_only_the_rows_that_the_store_lacks():
    store, tokens = Store("memory://", Codec("fast")), some_tokens(400).tolist()
    engine, producer = engine_of(store), kvdelta.cache.Producer("", "", "fp16")

    def extend(stop, late=0):
        kv, stored = sliding(tokens[:stop]), engine.stored(tokens[:stop], producer, "exact")
        whole, first = Snapshot.of(kv), stored.window_from(stop, WINDOW)
        snapshot = whole._replace(cache=whole.cache.slice(first + late, stop))
        return first, engine.extend(kv.ids, rows_only(kv).slice(stored.rows, stop), [snapshot]).tokens

    assert [extend(300), extend(320), extend(340, late=1), extend(360)] == [
        (201, 300),
        (300, 320),
        (320, 320),
        (320, 360),
    ]
    assert store.get(tokens).same_bits(kv := sliding(tokens[:360])) and store.stats().raw_bytes == kv.nbytes


def test_lost_rows_cost_only_the_checkpoints_that_cover_them_and_are_written_again(tmp_path):
    store, tokens = Store(tmp_path / "kv", Codec("fast")), some_tokens(240).tolist()
    store.put(kv := sliding(tokens), [sliding(tokens[:200])])
    connect(tmp_path / "kv").upload("chunks/" + entries(tmp_path / "kv")[0].windows[-1].blob, b"rot")
    assert "windows' rows from token 200" in store.verify()[0]
    with pytest.warns(StoreWarning, match="from 200 on"):
        assert store.get(tokens).same_bits(sliding(tokens[:200]))
    assert store.put(kv).tokens == 240 and store.get(tokens).same_bits(kv) and not store.verify()


def test_rows_that_are_coded_again_during_a_restore_are_still_found(tmp_path):
    store, kv = Store(tmp_path / "kv", Codec("fast")), sliding(some_tokens(240).tolist())
    store.put(kv)
    match, (entry,) = engine_of(store).match(kv.ids), entries(tmp_path / "kv")
    store._runtime.upkeep.replace_rows(entry, entry.windows[0], store._runtime.storage.fetch(entry.windows[0].blob))
    assert engine_of(store).restore(match).cache.same_bits(kv)


@pytest.mark.parametrize(("bits", "most"), [(None, 13), (2, 3.3)])
def test_auto_predicts_the_rows_of_windows_and_bits_reach_them(tmp_path, bits, most):
    store, tokens = Store(tmp_path / "kv", Codec("auto", bits=bits), max_checkpoints=9), some_tokens(2600).tolist()
    for stop in range(260, 2601, 260):
        store.put(kv := sliding(tokens[:stop], (400, None, 400)))
        store.learn()
    held = entries(tmp_path / "kv")
    in_windows = [piece for entry in held for piece in entry.windows]
    in_chunks = [entry for entry in held if entry.lacks_windows]
    for frames in (in_windows, in_chunks):
        assert 16 * sum(each.size for each in frames) / sum(each.raw_size for each in frames) < most
    back = store.get(tokens)
    for ours, theirs in zip(back.arrays(), kv.arrays(), strict=True):
        error = np.linalg.norm(ours.astype(float) - theirs) / np.linalg.norm(theirs.astype(float))
        assert 0 < error < 0.2 if bits else error == 0


@pytest.mark.parametrize("lengths", [[2600], [380] * 7])
def test_a_profile_that_was_fitted_on_long_chats_serves_short_ones_and_the_reverse(lengths):
    store, form = Store("memory://", Codec("auto", bits=2)), (400, None, 400)
    for seed, length in enumerate(lengths):
        store.put(sliding(some_tokens(length, seed + 2).tolist(), form))
    store.learn()
    for length in (300, 700):
        saved = store.put(kv := sliding([0, *some_tokens(length, length).tolist()][length // 700 :], form))
        assert 8 * saved.new_bytes / kv.numel() < 4
        for ours, theirs in zip(store.get(kv.ids).arrays(), kv.arrays(), strict=True):
            assert np.linalg.norm(ours.astype(float) - theirs) < 0.2 * np.linalg.norm(theirs.astype(float))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_state_takes_8_bits_only_when_loss_is_asked_for_and_fifty_saves_lose_no_more_than_one(dtype):
    large = (_CHANCE.standard_normal((8, 64, 128)) * np.exp(_CHANCE.normal(0, 2, (8, 64, 1)))).astype(dtype)
    large[0, 0] = 0
    kv = KVCache.from_layers([5], [State({"recurrent": large, "conv": large[1, :2].copy()})])
    (exact := Store("memory://")).put(kv)
    assert exact.get([5]).same_bits(kv)
    copies = [kv]
    for _ in range(50):
        saved = (store := Store("memory://", Codec("auto", bits=1))).put(copies[-1])
        copies.append(store.get([5]))
    assert copies[50].same_bits(copies[1]) and copies[1].provenance == "lossy" and 8 * saved.new_bytes / large.size < 9
    parts, true = copies[1].states[0].parts, large.astype(float)
    step = np.abs(true).max(-1, keepdims=True) / 127
    assert (np.abs(parts["recurrent"].astype(float) - true) <= step).all()
    assert parts["conv"].tobytes() == large[1, :2].tobytes()


def test_a_state_that_is_not_finite_stays_exact():
    kv = KVCache.from_layers([5], [State({"recurrent": np.array([[np.inf, np.nan, *range(30)]], np.float32)})])
    assert states.restored(states.quantised(kv)).same_bits(kv)


def test_a_hybrids_error_does_not_build_up_over_fifty_saves_and_restores():
    """Each turn goes on from the last one's restored state. No profile is fitted, so only the states lose anything."""
    model, ids, errors = build("qwen3_5_text"), some_tokens(204), []
    store, exact = Store("memory://", Codec("auto", bits=1)), prefill.new_cache(model)
    prefill.run(model, ids[:4], exact)
    cache = copy.deepcopy(exact)
    for stop in range(4, 204, 4):
        store.put(KVCache.from_transformers(cache, ids[:stop]))
        ours, theirs = store.get(ids), KVCache.from_transformers(exact, ids[:stop])
        pairs = [(a, b) for a, b in zip(ours.tensors(), theirs.tensors(), strict=True) if a.dtype == torch.float32]
        errors.append(max(float((a - b).norm() / b.norm()) for a, b in pairs))
        cache = prefill.resumed_cache(ours)
        for each in (cache, exact):
            prefill.run(model, ids[stop : stop + 4], each)
    assert min(errors) > 0 and max(errors) < 0.02 and np.mean(errors[-10:]) < 1.5 * np.mean(errors[:10])
