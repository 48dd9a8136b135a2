"""The vLLM connector's logic, against a small stand-in for vLLM's scheduler and blocks."""

import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from support import random_elements, same_bits

from kvdelta import Codec, KVCache, Store
from kvdelta.engines.vllm import layouts
from kvdelta.engines.vllm.planner import Planner
from kvdelta.engines.vllm.settings import Settings, check_engine
from kvdelta.engines.vllm.worker import COUNTERS, Worker
from kvdelta.errors import EngineError, StoreError, StoreWarning, UsageError

BLOCK, BLOCKS, HEADS, DIM = 32, 24, 2, 16


def request(kv, name="a", **fields):
    plain = {"mm_features": [], "prompt_embeds": None, "lora_request": None, "cache_salt": None}
    counts = {"num_prompt_tokens": len(kv), "num_computed_tokens": 0}
    return SimpleNamespace(request_id=name, all_token_ids=kv.tokens.tolist(), **plain | counts | fields)


class Engine:
    """Takes one request at a time through the connector's calls, in vLLM's order. It "computes" by copying."""

    def __init__(self, location, codec, loads=True, saves=True, **settings):
        settings = Settings.read({"rung": str(codec.rung), "wait_for_save": True} | settings)
        self.store = Store(location, codec, **settings.store_options())
        self.producer = codec.producer(torch.bfloat16, 0)
        self.planner = Planner(Store(location), self.producer, BLOCK, settings.provenance, loads=loads, saves=saves)
        with torch.inference_mode():
            tensors = [random_elements((BLOCKS, HEADS, BLOCK, 2 * DIM), torch.bfloat16) for _ in range(3)]
        self.layers = [layouts.pages("CPU_ATTN vec", tensor) for tensor in tensors]
        self.worker = Worker(self.store, self.layers, BLOCK, settings)

    def admit(self, asked, held=0):
        """How many tokens were loaded after the `held` ones."""
        self.blocks = torch.randperm(BLOCKS).tolist()
        count = self.planner.match(asked, held)
        self.planner.allocated(asked, self.blocks, count)
        failed = self.step({})
        assert self.worker.take_finished_loads() == ({asked.request_id} if count else set())
        count = min((self.blocks.index(block) * BLOCK - held for block in failed), default=count)
        self.planner.allocated(asked, self.blocks, 0)
        asked.num_computed_tokens = held + count
        return count

    @torch.inference_mode()
    def step(self, scheduled):
        step = self.planner.plan(scheduled, lambda _: self.blocks)
        self.worker.load(step.loads)
        self.worker.save(step.saves)
        self.planner.failed(failed := self.worker.take_failed_blocks())
        return failed

    def compute(self, asked, kv, count=None):
        start = asked.num_computed_tokens
        stop = len(kv) if count is None else start + count
        self.write(kv, start, stop)
        self.step({asked.request_id: stop - start})
        asked.num_computed_tokens = stop

    @torch.inference_mode()
    def write(self, kv, start, stop):
        blocks, slots = torch.tensor(self.blocks)[torch.arange(start, stop) // BLOCK], torch.arange(start, stop) % BLOCK
        for layer, parts in enumerate(self.layers):
            for part, rows in zip(parts, kv.rows(layer, start, stop), strict=True):
                part[blocks, :, slots] = rows.transpose(0, 1)

    def serve(self, kv, **fields):
        asked = request(kv, **fields)
        loaded = self.admit(asked)
        self.compute(asked, kv)
        self.planner.finished(asked.request_id)
        return loaded

    def rows(self, kv):
        whole = len(kv) // BLOCK
        return layouts.gather(self.layers, self.blocks[:whole], kv.tokens[: whole * BLOCK])


@pytest.fixture(scope="module")
def kv(zoo):
    return zoo.cache(330)


@pytest.fixture
def start(zoo, tmp_path):
    """Each call is a restart."""
    for rung in ("linear", "draft", "sibling", "replay"):
        zoo.codec(rung)
    return lambda rung="linear", **settings: Engine(
        tmp_path / "store", Codec.on_rung(zoo.folder("llama"), rung), **settings
    )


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
    layer = build(keys, values)
    pages = [layouts.pages(layout, layer)]
    kv = layouts.gather(pages, [4, 1], range(16))
    assert same_bits(kv.keys[0], torch.cat([keys[4], keys[1]], 1))
    assert same_bits(kv.values[0], torch.cat([values[4], values[1]], 1))
    layouts.scatter(pages, [0, 3], kv)
    assert same_bits(layer, build(keys[[4, 1, 2, 1, 4]], values[[4, 1, 2, 1, 4]]))


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("build", GPU)
def test_what_is_gathered_is_a_copy(build, heads):
    keys = torch.ones(2, heads, 4, 2)
    kv = layouts.gather([layouts.pages("FLASH_ATTN", layer := build(keys, keys))], [1], range(4))
    layer.zero_()
    assert kv.keys[0].all() and kv.values[0].all()


@pytest.mark.parametrize(
    ("layout", "shape", "dtype"),
    [
        ("CPU_ATTN amx", (2, 2, 4, 8), torch.bfloat16),
        ("FLASH_ATTN", (2, 2, 4, 2, 8), torch.bfloat16),
        ("FLASH_ATTN", (2, 2, 4, 8), torch.uint8),
    ],
)
def test_an_unknown_layout_is_refused(layout, shape, dtype):
    with pytest.raises(EngineError, match="does not know"):
        layouts.pages(layout, torch.zeros(shape, dtype=dtype))


@pytest.mark.parametrize("rung", ["static", "linear", "draft", "draft:16", "sibling"])
def test_a_restart_loads_every_whole_block(start, kv, rung):
    assert start(rung).serve(kv) == 0
    engine = start(rung)
    assert engine.admit(request(kv)) == 320 and engine.rows(kv).same_bits(kv.slice(0, 320))


def test_replay_is_loaded_only_by_those_who_accept_it(start, kv):
    start("replay").serve(kv)
    assert [start("replay").admit(request(kv)), start().admit(request(kv))] == [320, 0]


def test_the_last_token_is_left_to_run(start, kv):
    start().serve(kv)
    assert [start().serve(kv.slice(0, length)) for length in (1, 32, 33, 320, 321)] == [0, 0, 32, 288, 320]


def test_a_prompt_that_branches_loads_what_it_shares(start, kv):
    start().serve(kv)
    branch = KVCache([*kv.tokens[:100], *kv.tokens[:230]], kv.keys, kv.values)
    assert [start().serve(branch), start().serve(branch)] == [96, 320]


def test_only_what_vllm_lacks_is_loaded(start, kv):
    start().serve(kv.slice(0, 200))
    engine, asked = start(), request(kv)
    assert engine.admit(request(kv, "b"), held=224) == 0
    before = [keys.clone() for keys, _ in engine.layers]
    assert engine.admit(asked, held=64) == 128
    assert engine.rows(kv).slice(64, 192).same_bits(kv.slice(64, 192))
    others = engine.blocks[:2] + engine.blocks[6:]
    assert all(same_bits(keys[others], old[others]) for (keys, _), old in zip(engine.layers, before, strict=True))
    engine.write(kv, 0, 64)
    engine.compute(asked, kv)
    assert engine.store.get(kv.tokens).same_bits(kv.slice(0, 320))


def test_a_chunked_prefill_is_saved_once_its_last_whole_block_is_computed(start, kv):
    engine, asked = start(), request(kv)
    engine.admit(asked)
    saved = []
    for count in (100, 219, 1, 10):
        engine.compute(asked, kv, count)
        saved.append(engine.worker.take_counts().get("saved_tokens"))
    assert saved == [None, None, 320, None] and engine.store.get(kv.tokens).same_bits(kv.slice(0, 320))


def test_a_preempted_request_is_saved_from_its_new_blocks_and_loads_its_own_prompt(start, kv):
    engine, asked = start(), request(kv, num_prompt_tokens=200)
    engine.admit(asked)
    engine.compute(asked, kv, 150)
    assert engine.admit(asked) == 0
    engine.compute(asked, kv)
    assert engine.admit(asked) == 192 and engine.rows(kv).slice(0, 192).same_bits(kv.slice(0, 192))


def test_a_request_that_waits_for_room_is_looked_up_once(start, kv, monkeypatch):
    start().serve(kv)
    engine, asked = start(), request(kv)
    assert engine.planner.match(asked, 0) == 320
    monkeypatch.delattr(Store, "matched")
    assert engine.admit(asked, held=64) == 256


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


@pytest.mark.parametrize("fields", [{"mm_features": ["an image"]}, {"prompt_embeds": torch.zeros(3, 3)}])
def test_a_request_that_is_more_than_its_tokens_is_neither_saved_nor_loaded(start, kv, fields):
    engine = start()
    assert [engine.serve(kv, **fields), engine.serve(kv), engine.serve(kv, **fields)] == [0, 0, 0]


def test_roles(start, kv):
    assert [start(saves=False).serve(kv), start(loads=False).serve(kv), start(loads=False).serve(kv)] == [0, 0, 0]
    assert start(saves=False).serve(kv) == 320


def test_a_failed_load_is_recomputed_once_and_saved_again(start, kv, monkeypatch):
    start().serve(kv)
    engine, asked = start(), request(kv)

    def fail(*_, **__):
        raise StoreError("It is down.")

    with monkeypatch.context() as patch, pytest.warns(StoreWarning, match="not loaded"):
        patch.setattr(Store, "stream", fail)
        assert [engine.admit(asked), engine.admit(asked)] == [0, 0]
    assert engine.worker.take_counts()["failed_loads"] == 1
    engine.compute(asked, kv)
    assert "save_seconds" in engine.worker.take_counts()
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
    assert engine.rows(kv).same_bits(kv.slice(0, 320)) and engine.serve(kv) == 320


def test_a_store_that_fails_costs_only_the_save(start, kv, monkeypatch):
    def fail(*_):
        raise StoreError("It is full.")

    monkeypatch.setattr(Store, "put", fail)
    with pytest.warns(StoreWarning, match="not saved"):
        (engine := start()).serve(kv)
    assert engine.worker.take_counts() == {"dropped_saves": 1}


def test_a_slow_store_neither_delays_requests_nor_fills_memory(zoo, start, monkeypatch):
    caches, resume, put = [zoo.cache(64, seed=seed) for seed in range(5)], threading.Event(), Store.put
    monkeypatch.setattr(Store, "put", lambda *arguments: resume.wait(60) and put(*arguments))
    engine = start(wait_for_save=False, max_pending_bytes=2 * caches[0].nbytes)
    for kv in caches:
        engine.serve(kv)
    counts = engine.worker.take_counts()
    resume.set()
    engine.worker.close()
    assert counts == {"dropped_saves": 3}
    store = start().store
    assert all(store.get(kv.tokens).same_bits(kv) for kv in caches[:2]) and not store.get(caches[2].tokens)


def test_what_is_computed_after_a_lossy_load_is_never_served_as_exact(start, kv):
    start("static@4").serve(kv.slice(0, 100))
    assert start(saves=False).serve(kv) == 0
    assert start(accept="lossy").serve(kv) == 96
    assert [start(saves=False).serve(kv), start(accept="lossy").serve(kv)] == [0, 320]


def updated(kv):
    """What other weights compute from the same tokens."""
    return KVCache(kv.tokens, [-keys for keys in kv.keys], kv.values)


def test_after_a_reset_a_process_shares_nothing_and_deletes_nothing(start, zoo, kv):
    engine, peer, fresh = start(), start(), zoo.cache(100, seed=2)
    engine.serve(kv)
    engine.planner.reset(emptied=True)
    assert [engine.serve(updated(kv)), engine.serve(updated(fresh)), engine.admit(request(kv))] == [0, 0, 320]
    assert engine.rows(kv).same_bits(updated(kv).slice(0, 320))
    assert [peer.admit(request(fresh, "b")), peer.admit(request(kv))] == [0, 320]
    assert peer.rows(kv).same_bits(kv.slice(0, 320))
    for each in (peer, engine):
        each.planner.reset(emptied=True)
        assert each.admit(request(kv)) == 0


def test_requests_that_outlast_a_reset_start_again_under_the_new_key(start, kv):
    start().serve(kv.slice(0, 100))
    engine, preempted, waiting = start(), request(kv), request(kv, "b")
    assert engine.admit(preempted) == engine.planner.match(waiting, 0) == 96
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


def test_a_save_under_way_at_a_reset_keeps_its_rows_and_its_key(start, kv, monkeypatch):
    resume, put = threading.Event(), Store.put
    monkeypatch.setattr(Store, "put", lambda *arguments: resume.wait(60) and put(*arguments))
    engine, peer = start(wait_for_save=False), start()
    engine.serve(kv)
    engine.planner.reset(emptied=True)
    engine.write(updated(kv), 0, len(kv))
    resume.set()
    engine.worker.close()
    assert [engine.admit(request(kv)), peer.admit(request(kv))] == [0, 320]
    assert peer.rows(kv).same_bits(kv.slice(0, 320))


def test_the_served_revision_gives_the_key_and_the_profile(zoo, tmp_path, monkeypatch):
    class Resolved(str):
        resolved = "b" * 40

    def identity(revision, **settings):
        return Settings(**settings).checkpoint(SimpleNamespace(model="team/model", revision=revision)).info.identity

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
    engine = start()
    engine.serve(kv)
    engine.serve(kv)
    counts = engine.worker.take_counts()
    assert counts.keys() == COUNTERS.keys() - {"failed_loads", "dropped_saves"} and not engine.worker.take_counts()
    assert (counts["loads"], counts["loaded_tokens"], counts["saved_tokens"]) == (1, 320, 320)
    assert 0 < counts["saved_bytes"] < counts["loaded_bytes"] == kv.slice(0, 320).nbytes


def test_blocks_and_layers_that_do_not_fit_are_refused(start):
    engine = start()
    with pytest.raises(EngineError, match="--block-size 32"):
        Worker(engine.store, engine.layers, 2 * BLOCK, Settings())
    with pytest.raises(EngineError, match="not those of the checkpoint"):
        Worker(engine.store, engine.layers[:2], BLOCK, Settings())


def test_settings_take_sizes_and_accept_what_their_rung_writes():
    settings = Settings.read({"rung": "linear@1", "max_bytes": "2GB", "max_pending_bytes": 5, "store": ["a", "b"]})
    assert settings.store_options() == {"namespace": "", "max_bytes": 2 * 10**9, "max_pending_bytes": 5}
    assert (settings.provenance, Settings.read({}).provenance) == ("lossy", "exact")


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"stor": "a"}, "Choose from store"),
        ({"store": 3}, "as str"),
        ({"wait_for_save": "yes"}, "as bool"),
        ({"rung": "best", "accept": "exact"}, "Choose one of auto"),
        ({"accept": "all"}, "Choose exact"),
        ({"max_bytes": "plenty"}, "size"),
    ],
)
def test_wrong_settings_are_refused(given, remedy):
    with pytest.raises(UsageError, match=remedy):
        Settings.read(given).store_options()


@pytest.mark.parametrize(
    ("parallel", "specs", "dtype", "cause"),
    [
        ({"tensor_parallel_size": 2}, ["FullAttentionSpec"], "auto", "tensor parallelism"),
        ({"pipeline_parallel_size": 2}, ["FullAttentionSpec"], "auto", "pipeline parallelism"),
        ({}, ["FullAttentionSpec", "MambaSpec"], "auto", "MambaSpec"),
        ({}, ["MLAAttentionSpec"], "auto", "MLAAttentionSpec"),
        ({}, ["FullAttentionSpec"], "fp8", "fp8 cache"),
    ],
)
def test_what_would_be_stored_wrongly_is_refused_at_start_up(parallel, specs, dtype, cause):
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(**parallel), cache_config=SimpleNamespace(cache_dtype=dtype)
    )
    groups = [SimpleNamespace(kv_cache_spec=type(name, (), {})()) for name in specs]
    with pytest.raises(EngineError, match=cause):
        check_engine(config, SimpleNamespace(kv_cache_groups=groups))
