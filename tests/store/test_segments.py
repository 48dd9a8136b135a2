"""`sequential` in a store, where each chunk continues those before it on its path."""

import random

import numpy as np
import pytest
from learning_helpers import quick  # noqa: F401
from stores import blobs, entries

from kvdelta import Codec, KVCache, Store, StoreWarning
from kvdelta.cache import Rows, Window
from kvdelta.cache.kvcache import contents_of
from kvdelta.cache.memory import allocate
from kvdelta.predictors.sequential import Sequential
from kvdelta.store import admin_of, engine_of
from kvdelta.store.auto import status
from kvdelta.store.backends import connect
from kvdelta.store.chunks import CHUNKS
from kvdelta.store.snapshots import joined

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
_CHANCE = np.random.default_rng(0)
MIXINGS = _CHANCE.standard_normal((2, 24, 256))
OF_TOKEN, OF_CONTEXT = _CHANCE.standard_normal((64, 24)), _CHANCE.standard_normal((4099, 24))


def text(count, seed):
    return np.random.default_rng(seed).integers(2, 64, count).tolist()


def cache(tokens, kind=0, window=None, indexer=False):
    """A row depends mostly on its token, so earlier tokens predict it. Another `kind` of traffic has other rows."""
    ids = np.array(tokens)
    hidden = OF_TOKEN[ids] + 0.3 * OF_CONTEXT[(ids * np.arange(1, len(ids) + 1)).cumsum() % len(OF_CONTEXT)]
    rows = (hidden[:, :, None] * MIXINGS[kind]).sum(1).astype(np.float16).reshape(-1, 2, 2, 2, 32)
    full, last = ({"keys": k.copy(), "values": v.copy()} for k, v in rows.transpose(1, 2, 3, 0, 4))
    full |= {"indexer_keys": full["keys"][:1, :, :16].copy()} if indexer else {}
    kept = {name: part[:, max(len(ids) - window + 1, 0) :] for name, part in last.items()} if window else None
    return KVCache.from_layers(ids, [Rows(full), Window(kept, window=window) if window else Rows(last)])


def fitted(bits=2, **form):
    caches = [cache(text(1024, seed), indexer=form.get("indexer", False)) for seed in (100, 101)]
    return Codec.from_caches(caches, None, "sequential", bits, progress=False)


def error(ours, theirs):
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(ours.arrays(), theirs.arrays(), strict=True)]
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def same_keys(ours, theirs):
    """Only the full layer's are compared, since the rows of a window depend on the turns that wrote them."""
    return np.array_equal(ours.attention[0].parts["keys"], theirs.attention[0].parts["keys"])


def talk(store, tokens, turn, dead=0, **form):
    """Each turn ends with `dead` tokens that the next one replaces."""
    saved = None
    for stop in range(turn, len(tokens) + turn, turn):
        reply = [1] * dead * (stop < len(tokens))
        saved = store.put(cache(tokens[:stop] + reply, **form), replaces=saved and saved.id)
        store.flush()


def test_short_turns_give_the_same_rows_as_one_write_for_about_the_same_bytes(location):
    codec, tokens = fitted(), text(4400, 0)
    (whole := Store("memory://", codec)).put(kv := cache(tokens))
    talk(store := Store(location, codec), tokens[:1100], 40)
    talk(store, tokens, 1100)
    assert store.get(tokens).same_bits(back := whole.get(tokens)) and 0 < error(back, kv) < 0.1
    assert store.stats().row_bytes < 1.05 * whole.stats().row_bytes
    assert {entry.origin for entry in entries(location)} == {0, 4, 4096}


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_whatever_is_done_to_a_store_its_conversations_keep_their_bits_and_the_rest_is_gone(tmp_path, seed):
    form, chance, kept = [{}, {"window": 100}, {"indexer": True}][seed % 3], random.Random(seed), {}
    codec, place = fitted(**form), tmp_path / "0"
    store = Store(["memory://", place], codec)

    def put(name, tokens):
        store.in_conversation(name).put(cache(tokens, **form))
        store.flush()
        kept[name] = tokens

    for step in range(1, 25):
        name, base = chance.choice("abcd"), chance.choice([*kept.values(), text(30, 0)])
        match chance.choice(["branch", "branch", "talk", "talk", "remove", "copy", "copy again"]):
            case "branch":
                put(name, base[: chance.randint(20, len(base))] + text(chance.choice([1, 30, 300]), step))
            case "talk":
                for turn in range(7):
                    put(name, base := base[: len(base) - chance.choice([0, 5])] + text(45, 100 * step + turn))
            case "remove" if name in kept:
                store.remove(admin_of(store).id_of(name))
                del kept[name]
            case "copy":
                store.copy_to(store := Store(place := tmp_path / str(step), codec))
            case "copy again":
                store.copy_to(backup := Store(tmp_path / "backup", codec))
                assert not backup.verify()
                if "window" not in form:  # Otherwise the backup may have the same tokens without their windows.
                    assert all(backup.get(tokens).same_bits(store.get(tokens)) for tokens in kept.values())
                    assert all(entry.rung == "scan" for entry in entries(tmp_path / "backup"))
        for tokens in kept.values():
            kv, start = cache(tokens, **form), chance.randrange(len(tokens))
            once, back = codec.decompress(codec.compress(kv)), store.get(tokens)
            assert error(back, kv) < 0.2 and back.quantised == len(tokens)
            assert same_keys(back, once)
            part = back.slice(start, len(tokens))
            assert store.get(tokens, start=start).same_bits(part)
            if "window" not in form:
                pieces = [piece.map_arrays(np.copy) for piece in store.stream(tokens, start=start)]
                into = allocate(contents_of(part), part.ids)
                assert joined(pieces).same_bits(part) and store.get(tokens, start=start, into=into).same_bits(part)
    assert not store.verify()
    for name in list(kept)[1:]:
        store.remove(admin_of(store).id_of(name))
    last = next(iter(kept.values()))
    assert all(entry.rung == "scan" for entry in entries(place)) and error(store.get(last), cache(last, **form)) < 0.2


def test_removing_a_conversation_cuts_its_tokens_from_a_chunk_that_another_continues(location):
    store, first = Store(location, fitted()), text(200, 0)
    second = [*first[:90], 1, *text(300, 1)]
    id_ = store.put(cache(first)).id
    store.put(cache(second))
    before, size = store.get(second), store.stats().row_bytes
    assert store.remove(id_) == 110 and len(store.get(first)) == 90
    assert store.get(second).same_bits(before) and not store.verify()
    assert store.stats().row_bytes < 0.9 * size and len(blobs(location)) == len(entries(location))


def test_a_restore_scans_each_segment_once_though_every_turn_leaves_a_chunk_midway(monkeypatch):
    store, tokens, scanned, code = Store("memory://", fitted()), text(4500, 0), [], Sequential.code
    talk(store, tokens, 300, dead=7)

    def counting(self, kv, stretch, ids, *rest):
        scanned.append(len(ids))
        return code(self, kv, stretch, ids, *rest)

    monkeypatch.setattr(Sequential, "code", counting)
    assert len(store.get(tokens)) == sum(map(len, store.stream(tokens))) == 4500
    store.put(cache([*tokens, 5]))
    assert scanned == [4092, 404, 4092, 404, 405]


def test_damage_in_the_past_of_a_range_is_blamed_on_its_own_chunk_and_the_next_write_mends_it(location):
    store, kv = Store(location, fitted()), cache(text(900, 0))
    store.put(kv)
    before, lost = store.get(kv.ids), next(entry for entry in entries(location) if entry.start == 256)
    connect(location).delete(CHUNKS + lost.blob)
    with pytest.warns(StoreWarning, match="chunk at token 256"):
        assert store.get(kv.ids, start=800) is None
    assert engine_of(store).match(kv.ids).length == 256
    assert store.put(kv).tokens == 900 and store.get(kv.ids).same_bits(before)


def test_rows_that_were_restored_are_not_quantised_again_in_a_store_that_lacks_them():
    (first := Store("memory://", fitted())).put(kv := cache(text(600, 0)))
    restored = joined([first.get(kv.ids[:300]), kv.slice(300, 600)])
    for codec in (fitted(1), Codec("auto", bits=1)):
        store = Store("memory://", codec)
        for each in (restored, cache(text(2000, 1))):
            store.put(each)
        store.learn()
        back = store.get(kv.ids)
        assert back.slice(0, 300).same_bits(restored.slice(0, 300)) and error(back.slice(300, 600), kv.slice(300, 600))


def test_a_short_turn_of_a_rung_that_searches_for_its_step_is_kept_as_well_as_a_long_one():
    codec, kv = Codec.from_caches([cache(text(2048, 100))], None, "linear", 1, progress=False), cache(text(1024, 0))
    errors = []
    for turns in ([40, 80, 1024], [1024]):
        store = Store("memory://", codec)
        for stop in turns:
            store.put(kv.prefix(stop))
        errors.append(error(store.get(kv.ids).slice(4, 80), kv.slice(4, 80)))
    assert errors[0] < 1.2 * errors[1]


def feed(store, seeds, kind=0):
    for seed in seeds:
        saved = store.put(kv := cache([seed % 60 + 2, *text(1023, seed)], kind))
        store.learn()
    return 8 * saved.new_bytes / kv.numel(), error(store.get(kv.ids), kv)


def learnt(path):
    return {root.partition("-")[2]: each for root, each in status.every(connect(path)).items()}


def test_auto_quantises_its_opening_as_if_it_had_had_the_profile_from_the_start(tmp_path):
    store, tokens = Store(tmp_path / "kv", Codec("auto", bits=2)), text(1900, 0)
    talk(store, tokens, 190, dead=3)
    store.put(cache(other := tokens[:333] + text(400, 1)))
    store.learn()
    (direct := Store("memory://", store._runtime.learner.current(*status.every(connect(tmp_path / "kv"))))).put(
        cache(other)
    )
    assert store.get(other).same_bits(direct.get(other)) and not store.verify()
    assert {entry.origin for entry in entries(tmp_path / "kv")} == {0, 4}


def test_a_lossy_store_fits_again_when_its_traffic_changes_and_only_then(tmp_path):
    store = Store(tmp_path / "kv", Codec("auto", bits=2))
    feed(store, range(3))
    first = learnt(tmp_path / "kv")["lossy"].profile
    bits, loss = feed(store, range(3, 12))
    assert learnt(tmp_path / "kv")["lossy"].profile == first
    later_bits, later_loss = feed(store, range(12, 22), kind=1)
    assert learnt(tmp_path / "kv")["lossy"].profile != first and later_bits < 1.2 * bits and later_loss < 1.5 * loss
    assert all(entry.bits or entry.stop == 4 for entry in entries(tmp_path / "kv")) and not store.verify()


@pytest.mark.filterwarnings("ignore:Some rows are too unlike")
def test_a_lossy_store_keeps_rows_that_its_fit_cannot_represent_and_fits_again(tmp_path):
    store = Store(tmp_path / "kv", Codec("auto", bits=2))
    feed(store, range(3))
    errors = []
    for seed in range(3, 14):
        store.put(kv := cache([seed + 10, *text(1023, seed)]).map_arrays(lambda x: x / 4096))
        store.learn()
        errors.append(error(store.get(kv.ids), kv))
    assert errors[0] == 0 < errors[-1] and max(errors) < 0.2 and not store.verify()


def test_a_store_that_learnt_an_earlier_lossy_rung_still_reads_and_moves_on(tmp_path):
    old = Codec.from_caches([cache(text(2048, 100))], None, "linear", 2, name="auto", progress=False)
    (store := Store(tmp_path / "kv", old)).put(kv := cache([1, *text(600, 50)]))
    before, root = store.get(kv.ids), engine_of(store).match(kv.ids).path[0].entry.parent_id
    status.change(connect(tmp_path / "kv"), root, lambda x: x._replace(profile=old.profile, tokens=9000, tried_at=9000))
    feed(store := Store(tmp_path / "kv", Codec("auto", bits=2)), range(6))
    store.put(longer := cache([*kv.ids, *text(300, 51)]))
    assert store.get(kv.ids).same_bits(before) and engine_of(store).match(longer.ids).path[-1].entry.rung == "scan"


def test_the_commands_call_a_lossy_store_lossy_and_give_its_rate(tmp_path, run):
    Store(tmp_path / "kv", fitted()).put(cache(text(2000, 0)))
    Store(tmp_path / "kv", Codec("fast")).put(cache(text(50, 1)))
    stats = run("store", "stats", "-s", tmp_path / "kv", "--json").json()
    assert (stats["conversations"], stats["lossy_conversations"]) == (2, 1) and 1.6 < stats["lossy_bits"] < 2.2
    for command in ("ls", "tree"):
        assert run("store", command, "-s", tmp_path / "kv").out.count(f"{stats['lossy_bits']:.2f}") == 1
    rows = run("store", "ls", "-s", tmp_path / "kv", "--json").json()
    assert [(row["provenance"], row["bits"]) for row in rows] == [("exact", None), ("lossy", stats["lossy_bits"])]


def test_turning_bits_on_or_off_leaves_the_other_kind_of_cache_alone(tmp_path):
    exact, lossy = (Store(tmp_path / "kv", Codec("auto", bits=bits)) for bits in (None, 2))
    for store, seed in ((exact, 0), (lossy, 1)):
        with pytest.MonkeyPatch.context() as patch:  # The fit is due, and is left to the other store.
            patch.setattr(status.Status, "work_due", lambda *_: False)
            store.put(cache([seed, *text(2500, seed)]))
    lossy.learn()
    assert exact.get([0, *text(2500, 0)]).same_bits(kv := cache([0, *text(2500, 0)]))
    chosen = learnt(tmp_path / "kv")["lossy"]
    exact.learn()
    assert learnt(tmp_path / "kv")["lossy"] == chosen and chosen.quantises and lossy.get(kv.ids).same_bits(kv)
    assert "lossy, which was not accepted" in exact.lookup([1, *text(2500, 1)]).reason
