"""The vLLM connector's logic, against a stand-in for vLLM."""

import itertools
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from stand_in_vllm import BLOCK, END, FULL, cache_group, gathered, module, paged, request, transfer, with_tokens
from support import random_elements, same_bits

from kvdelta import KVCache, Store
from kvdelta.arrays.tensors import as_tensor
from kvdelta.engines.vllm import keys as vllm_keys
from kvdelta.engines.vllm import planner, saving, startup, timing
from kvdelta.engines.vllm.groups import CacheGroup
from kvdelta.engines.vllm.messages import Report
from kvdelta.engines.vllm.pages import Gathering, Scattering
from kvdelta.engines.vllm.settings import Settings
from kvdelta.errors import EngineError, StoreError, StoreWarning, UsageError
from kvdelta.models.model import Model
from kvdelta.store import costs
from kvdelta.store.auto import status
from kvdelta.store.engine import EngineStore

SLIDING, STATE = CacheGroup(BLOCK, window=50), CacheGroup(BLOCK, is_state=True)
KINDS = {
    "sliding": (SLIDING, FULL, SLIDING),
    "all sliding": (SLIDING,) * 3,
    "recurrent": (STATE, FULL, STATE),
    "all recurrent": (STATE,) * 3,
    "mixed": (STATE, FULL, SLIDING),
}


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def cpu_layer(keys, values):
    """From [blocks, heads, slots, dim]: for each block and head, keys as [dim, slots] and values as [slots, dim]."""
    return torch.cat([keys.transpose(2, 3).flatten(2), values.flatten(2)], 2).view(*keys.shape[:3], -1)


def gpu_layer(order):
    """Keys and values side by side in the last dimension, with the others in any order in memory."""

    def build(keys, values):
        back = torch.tensor(order).argsort().tolist()
        return torch.cat([keys, values], 3).permute(order).contiguous().permute(back)

    return build


def cross_layer(keys, values):
    """A block holds every layer."""
    return torch.stack([torch.cat([keys, values], 3)] * 3, 1)[:, 1]


GPU = [gpu_layer((0, 1, 2, 3)), gpu_layer((0, 2, 1, 3)), gpu_layer((1, 0, 2, 3)), cross_layer]


@pytest.mark.parametrize(
    ("layout", "build"),
    [
        ("CPU_ATTN vec", cpu_layer),
        ("CPU_ATTN vec16", cpu_layer),
        *((name, build) for name in ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN") for build in GPU),
    ],
)
def test_rows_are_read_and_written_where_the_back_end_keeps_them(layout, build):
    keys, values = (random_elements((5, 3, 8, 6), torch.bfloat16) for _ in range(2))
    layers = [paged(layer := build(keys, values), module(layout, 6))]
    kv = gathered(layers, [4, 1], 16)
    assert same_bits(kv.keys[0], torch.cat([keys[4], keys[1]], 1))
    assert same_bits(kv.values[0], torch.cat([values[4], values[1]], 1))
    assert Scattering(layers, transfer([0, 3], 16)).write(kv)
    assert same_bits(layer, build(keys[[4, 1, 2, 1, 4]], values[[4, 1, 2, 1, 4]]))


def test_a_block_may_be_several_pages_and_its_unloaded_end_is_zeroed():
    layer = torch.randn(8, 2, 4, 6).bfloat16()
    layers, before = [paged(layer, module("FLASHINFER", 4), block=8)], layer.clone()
    kv = gathered(layers, [3, 1], 11)
    rows = torch.cat(list(map(as_tensor, kv.arrays())), 2)
    assert same_bits(rows, torch.cat([*before[6:], before[2, :, :3]], 1))
    Scattering(layers, transfer([0, 2], 11)).write(kv)
    assert same_bits(layer[:2], before[6:]) and same_bits(layer[4, :, :3], before[2, :, :3])
    assert not layer[4, :, 3:].any() and not layer[5].any()


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("build", GPU)
def test_what_is_gathered_is_a_copy(build, heads):
    keys = torch.ones(2, heads, 4, 2)
    kv = gathered([paged(layer := build(keys, keys), module("FLASH_ATTN", 2))], [1], 4)
    layer.zero_()
    assert kv.keys[0].all() and kv.values[0].all()


@pytest.mark.parametrize(
    ("layout", "shape", "kind"),
    [
        ("CPU_ATTN neon", (2, 2, 4, 8), "auto"),
        ("FLASH_ATTN", (2, 2, 4, 2, 8), "auto"),
        ("FLASHINFER", (2, 2, 4, 8), "nvfp4"),
        ("FLASHMLA", (2, 1, 4, 656), "fp8_ds_mla"),
    ],
)
def test_an_unknown_layout_is_refused(layout, shape, kind):
    tensor = torch.zeros(shape, dtype=torch.bfloat16 if kind == "auto" else torch.uint8)
    with pytest.raises(EngineError, match="does not know"):
        paged(tensor, module(layout, kv_cache_dtype=kind))


@pytest.mark.parametrize("rung", ["auto", "static", "linear", "draft", "draft:16", "sibling"])
def test_a_restart_loads_every_whole_block(start, kv, rung):
    assert [start(rung).serve(kv.slice(0, 100)), start(rung).serve(kv), start(rung).serve(kv)] == [0, 96, 320]


def test_replay_is_loaded_only_by_those_who_accept_it(start, kv):
    start("replay").serve(kv)
    assert [start("replay").admit(request(kv)), start().admit(request(kv))] == [320, 0]


def test_the_last_token_is_left_to_run(start, kv):
    start().serve(kv)
    assert [start().serve(kv.slice(0, length)) for length in (1, 32, 33, 320, 321)] == [0, 0, 32, 288, 320]


def test_a_prompt_that_branches_loads_what_it_shares(start, kv):
    start().serve(kv)
    branch = with_tokens(kv, [*kv.tokens[:100], *kv.tokens[:230]])
    assert [start().serve(branch), start().serve(branch)] == [96, 320]


def test_only_what_vllm_lacks_is_loaded_and_only_what_the_store_lacks_is_copied(start, kv):
    start().serve(kv.slice(0, 200))
    engine, asked = start(), request(kv)
    assert engine.admit(request(kv, "b"), held=224) == 0
    before = engine.layers[0][2].sample.clone()
    assert engine.admit(asked, held=64) == 128 and engine.holds(asked, kv, 64)
    changed = (before.view(torch.int16) != engine.layers[0][2].sample.view(torch.int16)).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == sorted(engine.manager.tables["a"][0][2:])
    engine.compute(asked, kv)  # Its first two blocks hold noise.
    assert engine.store.get(kv.tokens).same_bits(kv.slice(0, 320)) and engine.take_counts()["copied_tokens"] == 128


def test_prompts_long_spans_and_replies_are_each_saved_once(start, zoo, monkeypatch):
    monkeypatch.setattr(saving, "_TOKENS_PER_SAVE", 256)
    engine, kv, copied = start(), zoo.cache(1000), []
    engine.admit(asked := request(kv, num_prompt_tokens=400))
    for count in (200, 100, 83, 1, 300, 316):
        engine.compute(asked, kv, count)
        copied.append(engine.take_counts().get("copied_tokens", 0))
    engine.finish(asked)
    assert [*copied, engine.take_counts()["copied_tokens"]] == [0, 256, 0, 128, 128, 256, 224]
    assert engine.store.get(kv.tokens).same_bits(kv.slice(0, 992)) and not engine.manager.used


def test_a_preempted_request_is_saved_from_its_new_blocks_and_loads_its_own_prompt(start, kv):
    engine, asked = start(), request(kv, num_prompt_tokens=200)
    engine.admit(asked)
    engine.compute(asked, kv, 150)
    assert engine.admit(asked) == 0
    engine.compute(asked, kv)
    assert engine.admit(asked) == 192 and engine.holds(asked, kv)


def test_a_request_that_waits_for_room_is_looked_up_once(start, kv, monkeypatch):
    start().serve(kv)
    engine, asked = start(), request(kv)
    assert engine.match(asked) == 320
    monkeypatch.delattr("kvdelta.engines.vllm.lookups.Lookups.start")
    assert engine.admit(asked, held=64) == 256


@pytest.mark.parametrize("split", ["heads", "layers"])
def test_a_prefix_counts_as_far_as_every_rank_has_it(start, kv, split):
    def sharded():
        return start("auto", ranks=2, split=split)

    sharded().serve(kv.slice(0, 100))
    engine = sharded()
    engine.workers[1]._writer._store = SimpleNamespace(extend=failing(StoreError("It is full.")), recode_hurried=bool)
    with pytest.warns(StoreWarning, match=r"not saved.*It is full"):
        engine.serve(kv)
    assert [sharded().serve(kv), sharded().serve(kv), start("auto").serve(kv)] == [96, 320, 0]


@pytest.mark.slow
def test_each_rank_learns_a_profile_of_its_own(start, zoo):
    engine, caches = start("auto", ranks=2, prefill_rate=1), [zoo.cache(1600, seed=seed) for seed in range(3)]
    for kv in caches:
        engine.serve(kv)
    engine.store.learn()
    assert len({choice.chosen.profile for choice in engine.store.choices()} - {None}) == 2
    assert start("auto", ranks=2).serve(caches[0]) == 1568


@pytest.mark.parametrize("kinds", [(FULL,) * 3, KINDS["mixed"]])
def test_with_bits_a_store_learns_sequential_and_later_turns_continue_it(start, zoo, monkeypatch, kinds):
    monkeypatch.setattr(status, "_FIRST_TOKENS", 1024)
    engine, kv = start("auto@3", kinds=kinds), zoo.cache(1600)
    engine.serve(kv.slice(0, 1300))
    engine.store.learn()
    first, second = (start("auto@3", kinds=kinds).serve(kv.slice(0, stop)) for stop in (1450, 1600))
    assert 1280 <= first <= 1300 and 1440 <= second <= 1450 and not engine.store.verify()
    assert 2 < engine.store.stats().lossy_bits < 4 and engine.store.branches()[-1].rungs[-1] == "scan"


@pytest.mark.parametrize("ranks", [{}, {"ranks": 2}, {"ranks": 3, "split": "layers"}])
@pytest.mark.parametrize("kinds", KINDS)
def test_windows_and_states_resume_at_prompts_at_replies_and_where_prompts_branch(start, kv, kinds, ranks):
    def serve(kv, **fields):
        loaded = (engine := start("auto", kinds=KINDS[kinds], **ranks)).serve(kv, **fields)
        assert not engine.manager.used
        return loaded

    assert serve(kv.slice(0, 230), num_prompt_tokens=200) == 0
    assert serve(kv.slice(0, 280), num_prompt_tokens=240) == 192  # The first reply has come back, so this one is kept.
    assert [serve(kv), serve(kv.slice(0, 200))] == [280, 192]
    branches = [with_tokens(kv, [*kv.tokens[:140], *kv.tokens[shift : shift + 190]]) for shift in (1, 2)]
    assert [serve(each) for each in branches] == [0, 128]


@pytest.mark.parametrize("kinds", ["sliding", "recurrent", "mixed"])
def test_replies_that_never_come_back_leave_nothing_and_the_system_prompt_stays(start, kv, kinds):
    words = iter(random.Random(0).choices(range(2, 300), k=1000))
    system, loaded = [*itertools.islice(words, 69), END], []

    def turn(history):
        """The reply's opening takes three tokens, and the next prompt has another reply in their place."""
        said = [*history, *itertools.islice(words, 35), END]
        tokens = [*said, *itertools.islice(words, 3 + 20)]
        engine = start("fast", kinds=KINDS[kinds])
        loaded.append(engine.serve(with_tokens(kv.slice(0, len(tokens)), tokens), num_prompt_tokens=len(said) + 3))
        return [*said, *itertools.islice(words, 5)], engine.store.stats()

    history = system
    for _ in range(5):
        history, stats = turn(history)
    turn(system)
    assert loaded == [0, 96, 128, 160, 224, 64] and (stats.conversations, stats.checkpoints) == (1, 3)


def test_sliding_layers_that_were_stored_whole_are_loaded_and_extended(start, kv):
    start("static").serve(kv.slice(0, 200))
    assert [start("auto", kinds=KINDS["sliding"]).serve(kv) for _ in range(2)] == [192, 320]


def test_a_window_that_does_not_fill_its_first_block_is_a_miss(start, kv):
    engine, windows = start("auto", kinds=KINDS["sliding"]), [50, None, 50]
    keys, values = (
        [x[:, 151 if w else 0 : 200] for x, w in zip(part, windows, strict=True)] for part in (kv.keys, kv.values)
    )
    engine.store.put(KVCache(kv.tokens[:200], keys, values, windows=windows))
    assert [engine.serve(kv), engine.take_counts()["failed_loads"], engine.serve(kv)] == [0, 1, 320]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_turns_preemptions_and_aborts_loads_the_right_rows_and_leaks_no_block(start, kv, seed):
    chance, loaded = random.Random(seed), 0
    kinds = [(FULL,) * 3, KINDS["sliding"], KINDS["recurrent"], KINDS["mixed"]][seed]
    engine = start("auto", kinds=kinds, ranks=1 + seed % 2, wait_for_save=False, prefill_rate=1)
    for index in range(25):
        shared, length = chance.choice([0, 70, 150]), chance.randrange(2, 330)
        whole = with_tokens(kv, [*kv.tokens[:shared], *kv.tokens.roll(chance.randrange(2) + 1)[shared:]]).slice(
            0, length
        )
        asked = request(whole, str(index), num_prompt_tokens=chance.randrange(1, length))
        if chance.random() < 0.2:
            count = engine.begin(asked)
            engine.planner.finished(asked.request_id)
            assert not count or engine.wait_for_load(asked, {asked.request_id})
        else:
            for _ in range(chance.randrange(1, 3)):
                loaded += (count := engine.admit(asked))
                assert not count or engine.holds(asked, whole)
                engine.compute(asked, whole, chance.randint(1, length - count))
        engine.finish(asked)
        engine.wait_for_writes()
    assert loaded > 500 and not engine.manager.used and not engine.take_counts().get("failed_loads")


def test_salts_keep_caches_apart(start, kv):
    engine = start()
    assert [engine.serve(kv, cache_salt=salt) for salt in ("a", "b", None, "a", "b", None)] == [0] * 3 + [320] * 3


def test_adapters_are_told_apart_by_their_contents(start, kv, tmp_path):
    def lora(name, number, weights=None):
        if weights:
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "adapter_model.safetensors").write_text(weights)
        return {"lora_request": SimpleNamespace(lora_path=str(tmp_path / name), lora_int_id=number)}

    engine = start()
    assert [engine.serve(kv, **each) for each in (lora("a", 1, "A"), lora("b", 2, "B"), {})] == [0, 0, 0]
    assert engine.serve(kv, **lora("copy", 3, "A")) == 320
    stored = engine.store.stats().stored_tokens
    for weights in ("changed", "A"):  # vLLM may or may not have read the files again.
        assert engine.serve(kv, **lora("a", 1, weights)) == 0
    assert engine.serve(kv, **lora("on the hub", 4)) == 0
    assert engine.store.stats().stored_tokens == stored


@pytest.mark.parametrize(
    "fields", [{"mm_features": ["an image"]}, {"prompt_embeds": torch.zeros(3, 3)}, {"resumable": True}]
)
def test_a_request_that_is_more_than_its_tokens_is_neither_saved_nor_loaded(start, kv, fields):
    engine = start()
    assert [engine.serve(kv, **fields), engine.serve(kv), engine.serve(kv, **fields)] == [0, 0, 0]


def test_roles(start, kv):
    loading, saving = {"roles": (True, False)}, {"roles": (False, True)}
    assert [start(**each).serve(kv) for each in (loading, saving, saving, loading)] == [0, 0, 0, 320]


@pytest.mark.parametrize("kinds", [(FULL,) * 3, KINDS["mixed"]])
@pytest.mark.parametrize("error", [StoreError("It is down."), torch.OutOfMemoryError("CUDA out of memory.")])
def test_a_failed_load_is_recomputed_once_and_saved_again(start, kv, monkeypatch, error, kinds):
    start("auto", kinds=kinds).serve(kv)
    engine, asked = start("auto", kinds=kinds), request(kv)
    with monkeypatch.context() as patch, pytest.warns(StoreWarning, match="not loaded"):
        patch.setattr(Store, "stream", failing(error))
        assert [engine.admit(asked), engine.admit(asked)] == [0, 0]
    assert engine.take_counts()["failed_loads"] == 1
    engine.compute(asked, kv)
    assert engine.take_counts()["copied_tokens"] == 320
    assert engine.serve(kv, name="b") == 320


def test_a_damaged_chunk_costs_only_the_blocks_from_there_on(start, kv, tmp_path):
    start().serve(kv.slice(0, 100))
    before = set((tmp_path / "store").rglob("*"))
    start().serve(kv)
    newest = max(set((tmp_path / "store").rglob("*")) - before, key=lambda path: path.stat().st_size)
    newest.write_bytes(newest.read_bytes()[:-1])
    engine = start()
    with pytest.warns(StoreWarning):
        assert engine.serve(kv) == 96
    assert engine.serve(kv) == 320


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (EngineStore, "extend", StoreError("It is full.")),
        (Gathering, "rows", torch.OutOfMemoryError("CUDA out of memory.")),
    ],
)
def test_a_save_that_fails_is_made_up_for_by_the_next(start, kv, monkeypatch, owner, name, error):
    engine, asked = start(), request(kv, num_prompt_tokens=200)
    engine.admit(asked)
    with monkeypatch.context() as patch, pytest.warns(StoreWarning, match="not saved"):
        patch.setattr(owner, name, failing(error))
        engine.compute(asked, kv)
    engine.finish(asked)
    assert engine.take_counts()["dropped_saves"] == 1 and not engine.manager.used and start().serve(kv) == 320


@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_rows_that_are_not_finite_are_not_saved(start, kv, bad):
    spoilt = kv.map(torch.clone)
    spoilt.values[1][0, 100, 3] = float(bad)
    with pytest.warns(StoreWarning, match="NaN or an infinity"):
        (engine := start()).serve(spoilt)
    assert engine.take_counts()["dropped_saves"] and [start().serve(kv) for _ in range(2)] == [0, 320]


def test_a_save_whose_prefix_has_gone_is_made_again_from_the_start(start, kv):
    (engine := start()).serve(kv.slice(0, 100))
    engine.admit(asked := request(kv, num_prompt_tokens=200))
    engine.store.remove(kv.tokens[:96])
    with pytest.warns(StoreWarning, match="only the first 0"):
        engine.compute(asked, kv)
    engine.finish(asked)
    assert start().serve(kv) == 320


def test_a_slow_store_neither_holds_blocks_nor_fills_memory(zoo, start, gate):
    caches = [zoo.cache(64, seed=seed) for seed in range(5)]
    engine, resume = start(wait_for_save=False, max_pending_bytes=2 * caches[0].nbytes), gate(EngineStore, "extend")
    for kv in caches:
        engine.serve(kv)
    assert not engine.manager.used and engine.take_counts()["copied_tokens"] == 128
    resume.set()
    engine.close()
    store = start().store
    assert all(store.get(kv.tokens).same_bits(kv) for kv in caches[:2]) and not store.get(caches[2].tokens)


def test_blocks_are_kept_until_they_are_copied_and_do_not_fail_a_reset(start, kv, gate):
    engine, asked, resume = start(wait_for_save=False), request(kv), gate(Gathering, "rows")
    engine.admit(asked)
    engine.compute(asked, kv)
    engine.planner.finished("a")
    engine.free(asked)
    assert engine.manager.used == 10 and engine.planner.reservations.free_blocks_soon
    assert engine.planner.empty_vllm_cache(lambda: not engine.manager.used) and engine.manager.used == 10
    resume.set()
    engine.finish(asked)
    engine.close()
    assert not engine.manager.used and start().serve(kv) == 320


def test_other_requests_run_while_a_look_up_and_a_load_wait(start, zoo, kv, gate):
    start().serve(kv)
    engine, other, waiting, loading = start(), zoo.cache(100, seed=2), request(kv, "b"), request(kv, "c")
    engine.admit(running := request(other))
    assert engine.match(loading) == 320
    resume = gate(Store, "stream")
    gate(EngineStore, "match")
    assert engine.begin(loading) == 320 and engine.planner.match(waiting, 0) is None
    engine.compute(running, other)
    assert engine.take_counts()["saved_tokens"] == 96 and not engine.step()[0].requests
    resume.set()
    assert (
        engine.wait_for_load(loading) == (False, set()) and engine.holds(loading, kv) and engine.match(waiting) == 320
    )


def test_only_a_step_without_tokens_waits_for_loads(start, kv, monkeypatch):
    engine, waits = start(), []
    engine.admit(running := request(kv))
    monkeypatch.setattr("kvdelta.engines.vllm.worker.wait", lambda *given: waits.append(given))
    engine.step({running.request_id: 1})
    assert not waits
    engine.step()
    assert len(waits) == 1


def test_a_look_up_that_outlasts_the_prefill_is_given_up(start, kv, gate):
    engine, resume = start("auto", wait_for_save=False, prefill_rate=10**6), gate(EngineStore, "match")
    assert engine.serve(kv) == 0
    resume.set()
    engine.close()
    assert start("auto").serve(kv) == 320


@pytest.mark.parametrize(("rung", "rate", "last"), [("auto", 10**6, 0), ("auto", 1, 320), ("fast", 10**6, 320)])
def test_auto_skips_loads_that_would_lose_to_the_prefill(start, kv, monkeypatch, rung, rate, last):
    monkeypatch.setattr(costs, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(costs, "_MARGIN_SECONDS", 0)
    monkeypatch.setattr(planner, "_LEAST_PATIENCE", 10)
    start(rung).serve(kv)
    engine = start(rung, wait_for_save=False, prefill_rate=rate)
    assert [engine.serve(kv) for _ in range(3)] == [320, 320, last]
    assert engine.take_counts().get("skipped_loads", 0) == (not last)


def test_a_prefill_is_timed_by_its_share_of_the_slowest_ranks_step():
    timer = timing.StepTimer(costs.CostModel(), ranks=2)
    assert timer.step_begins([(0, 1), (5, 6)]) is None
    first, second = timer.step_begins([(0, 100)]), timer.step_begins([(0, 300), (0, 100)])
    timer.steps_ended([(second, 2)])
    assert timer.take_prefill_rate() is None
    timer.steps_ended([(first, 9), (first, 9), (second, 1)])
    assert [timer.take_prefill_rate(), timer.take_prefill_rate()] == [200, None]


def test_misses_are_counted_in_the_stores_statistics(start, kv):
    engine = start()
    engine.serve(kv)
    engine.serve(kv)
    assert (engine.store.stats().misses, engine.store.stats().hits) == (1, 1)


def test_what_is_computed_after_a_lossy_load_is_never_served_as_exact(start, kv):
    start("static@4").serve(kv.slice(0, 100))
    assert start(roles=(True, False)).serve(kv) == 0
    assert start(accept="lossy").serve(kv) == 96
    assert [start(roles=(True, False)).serve(kv), start(accept="lossy").serve(kv)] == [0, 320]


def updated(kv):
    """What other weights compute from the same tokens."""
    return KVCache(kv.tokens, [-keys for keys in kv.keys], kv.values)


def test_after_a_reset_a_process_shares_nothing_and_deletes_nothing(start, zoo, kv):
    engine, peer, fresh = start(), start(), zoo.cache(100, seed=2)
    engine.serve(kv)
    engine.planner.reset(emptied=True)
    assert [engine.serve(each) for each in (updated(kv), updated(fresh), updated(kv))] == [0, 0, 320]
    assert [peer.admit(request(fresh, "b")), peer.serve(kv)] == [0, 320]
    for each in (peer, engine):
        each.planner.reset(emptied=True)
        assert each.admit(request(kv)) == 0


def test_requests_that_outlast_a_reset_start_again_under_the_new_key(start, kv):
    start().serve(kv.slice(0, 100))
    engine, preempted, waiting = start(), request(kv), request(kv, "b")
    assert engine.admit(preempted) == engine.match(waiting) == 96
    engine.planner.reset(emptied=True)
    assert engine.admit(waiting) == engine.admit(preempted) == 0
    engine.compute(preempted, updated(kv))
    assert [start().admit(request(kv)), engine.admit(request(kv, "c"))] == [96, 320]


def test_the_store_is_left_alone_while_vllm_may_hold_old_rows(start, zoo, kv):
    engine, running, other = start(), request(kv), zoo.cache(100, seed=2)
    engine.serve(other)
    engine.admit(running)
    engine.compute(running, kv, 100)
    engine.planner.reset(emptied=False)
    engine.compute(running, updated(kv))
    assert [engine.serve(other, name="b"), engine.serve(other, name="b")] == [0, 0]
    assert engine.store.stats().stored_tokens == 96
    engine.planner.reset(emptied=True)
    assert [engine.serve(other), engine.serve(other)] == [0, 96]


def test_a_reply_that_ends_as_a_weight_update_is_noticed_is_not_saved(start, zoo, kv):
    """vLLM ends a step's requests, which queues their last saves, before it passes on the ranks' reports."""
    start().serve(kv.slice(0, 100))
    engine, ending = start(), request(kv, num_prompt_tokens=100)
    engine.admit(ending)
    engine.model.weight.data.mul_(2)
    engine.compute(ending, updated(kv))
    engine.planner.finished("a")
    engine.planner.receive(Report(updated=[0]))
    engine.step({"another request": 1})
    engine.free(ending)
    assert engine.store.stats().stored_tokens == 96 and not engine.manager.used


def test_a_save_under_way_at_a_reset_keeps_its_rows_and_its_key(start, kv, gate):
    engine, resume = start(wait_for_save=False), gate(EngineStore, "extend")
    engine.serve(kv)
    engine.planner.reset(emptied=True)
    resume.set()
    engine.workers[0].close()
    assert [engine.match(request(kv)), start().serve(kv)] == [0, 320]


def test_the_served_revision_gives_the_key_and_the_profile(zoo, tmp_path, monkeypatch):
    class Resolved(str):
        resolved = "b" * 40

    def identity(revision, **settings):
        return Settings(**settings).source_model(SimpleNamespace(model="team/model", revision=revision)).info.identity

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repository := tmp_path / "models--team--model" / "refs").mkdir(parents=True)
    for branch, commit, name in (("main", "a" * 40, "llama"), ("tuned", "b" * 40, "other-llama")):
        (repository / branch).write_text(commit)
        shutil.copytree(zoo.folder(name), repository.parent / "snapshots" / commit)
    main, tuned = (zoo.codec("static", name).producer(torch.bfloat16, 0).identity for name in ("llama", "other-llama"))
    assert [identity(None), identity("tuned"), identity(Resolved("main"))] == [main, tuned, tuned]
    assert identity("tuned", model=zoo.folder("llama")) == main


def test_hits_bytes_and_times_are_counted(start, kv):
    engine = start("auto", ranks=2)
    engine.serve(kv)
    engine.serve(kv)
    engine.wait_for_writes()
    counts = engine.take_counts()
    assert all(counts[f"{name}_seconds"] for name in ("load", "decode", "save")) and not engine.take_counts()
    assert (counts["loads"], counts["loaded_tokens"], counts["saved_tokens"]) == (1, 320, 320)
    assert 0 < counts["saved_bytes"] < counts["loaded_bytes"] == kv.slice(0, 320).nbytes


def config(tensor=1, pipeline=1, context=1, load_format="auto"):
    sizes = {"tensor": tensor, "pipeline": pipeline, "decode_context": context, "prefill_context": 1}
    parallel = SimpleNamespace(**{f"{name}_parallel_size": size for name, size in sizes.items()})
    weights = {
        "model_config": SimpleNamespace(model_weights=""),
        "load_config": SimpleNamespace(load_format=load_format),
    }
    return SimpleNamespace(parallel_config=parallel, speculative_config=None, **weights)


def test_ranks_and_scales_have_keys_of_their_own_and_replicas_share_one():
    def shard(tensor=0, names=("a",), scale=None, replicas=1, **sizes):
        scales = (
            {}
            if scale is None
            else {"kv_cache_dtype": "fp8", "_k_scale": torch.tensor(scale), "_v_scale": torch.ones(2)}
        )
        cache = torch.zeros(2, 2, 4, 8, dtype=torch.uint8 if scales else torch.bfloat16)
        layers, rank = [paged(cache, module("FLASH_ATTN", 4, **scales))], vllm_keys.Rank(tensor, 0, names)
        return vllm_keys.shard(config(**sizes), replicas, rank, layers, Settings())

    quarters = [vllm_keys.shard(config(4), 2, vllm_keys.Rank(rank, 0, []), [], Settings()) for rank in range(4)]
    assert [each.is_replica for each in quarters] == [False, True] * 2
    assert quarters[0].variation == quarters[1].variation != quarters[2].variation == quarters[3].variation
    others = [shard(pipeline=2), shard(names=["b"], pipeline=2), shard(scale=1.0), shard(scale=0.5), *quarters[::2]]
    assert not any(shard().variation.values()) and len({repr(each.variation) for each in [shard(), *others]}) == 7


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "dynamic"])
def test_a_model_is_identified_without_keeping_its_weights(zoo, new_home, name):
    usual = Model(zoo.folder(name)).info
    new_home()
    assert (model := Model(zoo.folder(name))).info_without_weights() == usual and model._loaded is None


def test_a_model_that_transformers_cannot_load_is_known_by_its_bytes(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "not yet released"}')
    identities = []
    for weights in ("a", "bb", "a"):
        (tmp_path / "weights.bin").write_text(weights)
        identities.append(Model(tmp_path).info_without_weights().identity)
    assert identities[0] == identities[2] != identities[1]


def test_settings_take_sizes_and_accept_what_their_rung_writes():
    assert Settings.read({"max_bytes": 50e9}).store_options()["max_bytes"] == 50 * 10**9
    settings = Settings.read({"rung": "linear@1", "max_bytes": "2GB", "max_pending_bytes": 5, "store": ["a", "b"]})
    assert settings.store_options() == {
        "namespace": "",
        "prefill_rate": None,
        "max_bytes": 2 * 10**9,
        "max_pending_bytes": 5,
    }
    assert (settings.provenance, Settings.read({}).provenance) == ("lossy", "exact")


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"stor": "a"}, "Choose from store"),
        ({"store": 3}, r"Expected `str .* at `\$.store`"),
        ({"wait_for_save": "yes"}, "Expected `bool`"),
        ({"rung": "best", "accept": "exact"}, "Choose one of auto"),
        ({"rung": "layerwise@2"}, "Use sequential"),
        ({"accept": "all"}, "Choose exact"),
        ({"max_bytes": "plenty"}, "size"),
        ({"max_bytes": True}, "max_bytes"),
        ({"max_bytes": 50}, "one chunk"),
    ],
)
def test_wrong_settings_are_refused(given, remedy):
    with pytest.raises(UsageError, match=remedy):
        Settings.read(given).store_options()


def test_what_would_be_stored_wrongly_is_refused_at_start_up():
    with pytest.raises(EngineError, match="decode context parallelism"):
        startup.check_engine(config(2, context=2))
    with pytest.raises(EngineError, match="CrossAttentionSpec"):
        CacheGroup.of(cache_group(16, "CrossAttentionSpec"))
    with pytest.raises(EngineError, match="ROCM_SHUFFLE"):
        CacheGroup.of(cache_group(16, num_head_slots=2))
    with pytest.raises(EngineError, match="streams from tensorizer"):
        startup.check_engine(config(load_format="tensorizer"))
    with pytest.raises(EngineError, match="Use auto"):
        startup.open_store(config(2), [], Settings(rung="linear"))


@pytest.mark.parametrize(("kind", "dtype"), [("auto", torch.bfloat16), ("fp8", torch.uint8)])
def test_rows_are_gathered_from_tiles_and_scattered_to_them(kind, dtype):
    """Only a CPU with AVX-512 lets vLLM's own kernel write this layout, so here torch's indexing is the yardstick."""
    attention = module("CPU_ATTN amx", 96, kv_cache_dtype=kind, _k_scale=torch.ones(()), _v_scale=torch.ones(()))
    source = random_elements((5, 3, 64, 2 * 96), dtype)
    layer, target = paged(source, attention), torch.zeros_like(source)
    kv = Gathering([layer], transfer([4, 1], 128)).rows()
    for tiles, rows in zip(layer.parts.values(), kv.arrays(), strict=True):
        assert tiles.ndim == 6
        assert same_bits(rows, torch.cat([tiles[block].reshape(3, 64, 96) for block in (4, 1)], 1))
    assert Scattering([paged(target, attention)], transfer([0, 3], 128)).write(kv)
    assert same_bits(target[[0, 3]], source[[4, 1]]) and not target[[1, 2, 4]].any()
