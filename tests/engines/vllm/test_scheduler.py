"""The connector under PyPI's own vLLM, with a stand-in for the model's step. `make test-engines` runs these."""

import dataclasses
import json
import logging
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import zoo as zoo_module
from stand_in_vllm import module, transfer
from support import random_elements, same_bits

import kvdelta
from benchmarks.vllm.engine import transfer_config
from kvdelta.engines.vllm import layouts
from kvdelta.engines.vllm.pages import Gathering, Scattering
from kvdelta.errors import EngineError, StoreWarning, UsageError

pytestmark = pytest.mark.engine
vllm = pytest.importorskip("vllm", "0.35", "only `make test-engines` has vLLM")

import vllm_core  # noqa: E402
from prometheus_client import REGISTRY, Counter, Gauge, Histogram  # noqa: E402
from vllm.model_executor.models.llama import LlamaForCausalLM  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1 import kv_cache_interface as specs  # noqa: E402
from vllm.v1.core import single_type_kv_cache_manager as managers  # noqa: E402
from vllm.v1.kv_cache_layout import KVCacheLayout  # noqa: E402
from vllm_core import ATTENTION, LAYERS, reply_to  # noqa: E402

from kvdelta.engines.vllm import connector, interface, lookups, planner  # noqa: E402

MODELS = {"plain": ("full", "full"), "sliding": ("sliding", "full", "sliding"), "hybrid": ("state", "full", "sliding")}
BYSTANDER = {"kv_connector": "Bystander", "kv_connector_module_path": "vllm_core", "kv_role": "kv_both"}
every_model = pytest.mark.parametrize("kind", MODELS)
both_schedulers = pytest.mark.parametrize("is_async", [False, True])


def words(count, seed=0):
    return random.Random(seed).choices(range(10, 250), k=count)


PROMPT = words(150)


def saved(folder, name="llama"):
    zoo_module.build(name).bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Only its config and its identity are used."""
    vllm.ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # Or vLLM inspects it in a new process.
    return saved(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    """Each call is a restart."""
    # The CPU's own adjustments would need its kernels, and would turn off what a GPU has on.
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    for group in ("get_tp_group", "get_pp_group"):
        monkeypatch.setattr(connector, group, lambda: SimpleNamespace(rank_in_group=0))
    engines = []

    def start(kind="plain", settings=None, wrap=lambda ours: ours, layers=None, model=model, **options):
        usual = {"store": str(tmp_path / "store"), "rung": "fast", "wait_for_save": True}
        layers = layers or {f"layers.{index}.attn": LAYERS[each] for index, each in enumerate(MODELS[kind])}
        engines.append(vllm_core.Engine(model, wrap(transfer_config(usual | (settings or {}))), layers, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def multi(*children, **more):
    extra = {"connectors": list(children), **more}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def damage_newest_chunk(folder):
    (path := max(folder.glob("chunks/*/*"), key=lambda path: path.stat().st_mtime_ns)).write_bytes(
        path.read_bytes()[:-1]
    )


@every_model
@both_schedulers
def test_a_conversation_goes_on_across_restarts(start, kind, is_async):
    prompt, resumed = PROMPT, []
    for turn in range(3):
        engine = start(kind, {"wait_for_save": False}, async_scheduling=is_async)
        resumed += engine.serve(prompt, new=20)
        engine.close()
        prompt = [*prompt, *reply_to(prompt, 20), *words(30, turn + 1)]
    # The first reply earns no checkpoint. Once it has come back, the second does, to its last computed token.
    assert resumed == ([0, 160, 208] if kind == "plain" else [0, 144, 219])
    assert engine.counted("loaded_tokens") == resumed[-1] and not engine.counted("failed_loads")


@every_model
def test_only_what_vllms_own_cache_lacks_is_loaded(start, kind):
    start(kind).serve(PROMPT)
    engine = start(kind)
    assert engine.serve(PROMPT[:70]) == [64 if kind == "plain" else 0]
    assert engine.serve(PROMPT) == [144] and engine.counted("loaded_tokens") == (144 if kind == "plain" else 80)


@every_model
@both_schedulers
def test_preempted_requests_load_what_they_had_computed(start, monkeypatch, kind, is_async):
    monkeypatch.setattr(lookups.Lookup, "done", True)  # The scheduler then waits for them, so all four start together.
    small = {"max_model_len": 176, "max_num_batched_tokens": 32}
    blocks = {"plain": 20, "sliding": 40, "hybrid": 36}[kind]
    engine = start(kind, async_scheduling=is_async, num_gpu_blocks_override=blocks, **small)
    prompts = [words(70, seed) for seed in range(4)]
    engine.serve(*prompts, new=90)
    assert engine.preemptions and engine.counted("loads") and not engine.counted("failed_loads")
    assert start(kind).serve(*prompts) == [64] * 4


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda ours: ours,
        lambda ours: multi(BYSTANDER, ours),
        lambda ours: multi(ours, BYSTANDER, load_policy="range_aware"),
    ],
    ids=["alone", "second child", "first child"],
)
def test_a_failed_load_is_computed_and_saved_again(start, tmp_path, kind, wrap):
    for prompt in (PROMPT[:70], PROMPT):
        (engine := start(kind, wrap=wrap)).serve(prompt)
        engine.close()  # Its background work on the store's files ends here.
    damage_newest_chunk(tmp_path / "store")
    engine = start(kind, wrap=wrap, async_scheduling=True)
    with pytest.warns(StoreWarning, match="not restored"):
        assert engine.serve(PROMPT) == [64 if kind == "plain" else 0]
    assert engine.counted("failed_loads") == 1 and start(kind, wrap=wrap).serve(PROMPT) == [144]


def test_a_load_into_blocks_that_vllm_did_not_allocate_fails_only_the_load(start, monkeypatch):
    start().serve(PROMPT)
    monkeypatch.setattr(planner, "pick", lambda *_: None)
    with pytest.warns(StoreWarning, match="other blocks"):
        assert start().serve(PROMPT) == [0]


def test_the_stand_in_notices_a_wrong_row(start, monkeypatch):
    start().serve(PROMPT)
    pick = planner.pick
    monkeypatch.setattr(planner, "pick", lambda tables, wanted: pick([tables[0][::-1]], wanted))
    with pytest.raises(AssertionError, match="attn at 144"):
        start().serve(PROMPT)


def test_the_connector_may_be_named_only_once(start):
    with pytest.raises(UsageError, match="named twice"):
        start(wrap=lambda ours: multi(ours, ours))


UPDATES = {
    "vLLM's own": lambda rank: rank.reload_weights(2),
    "a trainer's extension": lambda rank: rank.model.load_weights(2),
    "a write in place": lambda rank: rank.model.weight.data.mul_(2),
    "a new tensor": lambda rank: setattr(rank.model.weight, "data", rank.model.weight * 2),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("first", ["load", "save"])
def test_a_weight_update_without_a_reset_leaves_the_store_alone(start, caplog, update, first):
    start().serve(PROMPT)
    engine, other = start(async_scheduling=True), words(100, 1)
    UPDATES[update](engine.rank)
    with pytest.warns(StoreWarning, match="weights have changed"):
        for prompt in (PROMPT, other) if first == "load" else (other, PROMPT):
            assert engine.serve(prompt, weight=2) == [0]
    assert "reset_external=true" in caplog.text and start().serve(PROMPT, other) == [144, 0]
    assert engine.core.reset_prefix_cache(reset_connector=True) and engine.serve(other, weight=2) == [0]
    assert engine.core.reset_prefix_cache() and engine.serve(other, weight=2) == [96]


def test_weights_may_be_updated_between_a_reset_and_the_next_prompt(start):
    engine = start()
    engine.serve(PROMPT)
    assert engine.core.reset_prefix_cache(reset_connector=True)
    engine.rank.reload_weights(2)
    assert engine.serve(PROMPT, weight=2) == [0]
    assert engine.core.reset_prefix_cache() and engine.serve(PROMPT, weight=2) == [144]


def test_a_config_from_elsewhere_is_part_of_the_key(start, model, tmp_path):
    def config(name, theta):
        (folder := tmp_path / name).mkdir()
        fields = json.loads((tmp_path / model / "config.json").read_text())
        fields["rope_parameters"]["rope_theta"] = theta
        (folder / "config.json").write_text(json.dumps(fields))
        return {"hf_config_path": str(folder)}

    given = ({}, config("a", 1e5), config("b", 1e6), config("copy", 1e5), {"hf_config_path": model})
    assert [start(**each).serve(PROMPT)[0] for each in given] == [0, 0, 0, 144, 144]


def test_served_weights_are_keyed_by_their_contents_under_the_model_setting(start, model, tmp_path):
    def resumed(source):
        shutil.copytree(source, tmp_path / "served", dirs_exist_ok=True)
        return start(settings={"model": model}, model=str(tmp_path / "served")).serve(PROMPT)[0]

    tuned = saved(tmp_path / "tuned", "other-llama")
    assert [resumed(each) for each in (model, tuned, model, tuned)] == [0, 0, 144, 144]


def test_weights_apart_from_their_config_are_part_of_the_key(start, tmp_path):
    def resumed(contents):
        (tmp_path / "weights.gguf").write_text(contents)
        return start(model_weights=str(tmp_path / "weights.gguf")).serve(PROMPT)[0]

    assert [resumed(each) for each in ("a", "bb", "a")] == [0, 0, 144]


def test_weights_in_object_storage_are_refused(start):
    """This is how vLLM leaves its config once it has fetched the small files."""
    with pytest.raises(EngineError, match=r"streams from s3://bucket/tuned\. Serve a local copy"):
        start(model_weights="s3://bucket/tuned")


@pytest.mark.parametrize("backend", ["TRITON_FLASH_ATTN", "TRITON_FLASHINFER"])
def test_joined_back_ends_and_two_layers_in_a_block_share_the_plain_models_caches(start, backend):
    start(layers={f"layers.{index}.attn": LAYERS["full"] for index in range(4)}).serve(PROMPT)
    layers = {f"layers.{block}.self_attn.{index}.attn": LAYERS["full"] for block in (9, 10) for index in range(2)}
    assert start(layers=layers, backend=backend).serve(PROMPT) == [144]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (managers.RSWAManager.layer_config(ATTENTION, rswa_window=32), "calls RSWAManager"),
        (managers.ChunkedLocalAttentionManager.layer_config(ATTENTION, attention_chunk_size=32), "calls ChunkedLocal"),
        (managers.SlidingWindowManager.layer_config(ATTENTION, sliding_window=32, bounded_replay=True), "leaves out"),
        (managers.FullAttentionManager.layer_config(dataclasses.replace(ATTENTION, tokens_per_state=2)), "each token"),
        # ROCm's shuffled layout, which with two heads has the very shape of a plain cache.
        (managers.FullAttentionManager.layer_config(dataclasses.replace(ATTENTION, num_head_slots=2)), "ROCM_SHUFFLE"),
    ],
)
def test_layers_that_keep_other_rows_are_refused(start, layer, reason):
    with pytest.raises(EngineError, match=reason):
        start(layers={"layers.0.attn": LAYERS["full"], "layers.1.attn": layer})


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("order", ["LBHNC", "LBNHC", "BLHNC", "BLNHC"])
def test_fp8_rows_and_scales_in_vllms_own_cache_classes(order, latent):
    """As they lie on a GPU."""
    common = {"block_size": 16, "dtype": torch.uint8, "kv_quant_mode": specs.KVQuantMode.FP8_PER_TENSOR}
    kind, heads, size = (specs.MLAAttentionSpec, 1, 40) if latent else (specs.AttentionSpec, 2, 32)
    spec, names, layout = kind(num_kv_heads=heads, head_size=size, **common), ["a", "b"], KVCacheLayout[order]
    page = spec.page_size_bytes
    placed = specs.KVCacheTensor(12 * page, names, *((6 * page, page) if order[0] == "L" else (page, 2 * page)))
    views = specs.create_kv_cache_views(random_elements((12 * page,), torch.int8), spec, 6, layout, placed)
    scales = {"_k_scale": torch.tensor(0.5), "_v_scale": torch.tensor(2.0), "kv_cache_dtype": "fp8"}
    modules = dict.fromkeys(names, module("FLASHMLA" if latent else "FLASH_ATTN", size, kv_lora_rank=32, **scales))
    group = specs.KVCacheGroup.from_layers(dict.fromkeys(names, managers.FullAttentionManager.layer_config(spec)))
    config = specs.KVCacheConfig(6, [placed], [group])
    layers = layouts.paged_layers(names, dict(zip(names, views, strict=True)), modules, config)
    store, before = kvdelta.Store("memory://", kvdelta.Codec("auto")), [view.clone() for view in views]
    store.put(kv := Gathering(layers, transfer([4, 1], 32)).rows())
    assert (
        kv.array_dtype.name == "float8_e4m3fn" and sorted(kv.scales()) == [(0.5,)] * 2 + [(0.5 if latent else 2.0,)] * 2
    )
    loading = Scattering(layers, transfer([2, 5], 32))
    assert all(loading.write(piece) for piece in store.stream(range(32))) and loading.reached == 32
    assert all(same_bits(view, old[[0, 1, 4, 3, 4, 1]]) for view, old in zip(views, before, strict=True))


def test_metrics_hold_the_stores_totals(start, tmp_path):
    engine = start()
    engine.serve(PROMPT)
    engine.rank.connector._worker.wait_for_writes()
    engine.serve([1, 2])
    kinds = {kind: kind for kind in (Gauge, Counter, Histogram)}
    metrics = connector.KVDeltaConnector.build_prom_metrics(engine.config, kinds, ["engine"], {0: ["0"]})
    total = connector.KVDeltaConnector.build_kv_connector_stats()
    for stats in 2 * engine.stats:
        metrics.observe(stats)
        total.aggregate(connector.KVDeltaConnector.build_kv_connector_stats(stats))
    engine.close()
    stats = kvdelta.Store(tmp_path / "store").stats()
    assert REGISTRY.get_sample_value("vllm:kvdelta_saved_tokens_total", {"engine": "0"}) == 2 * 144
    for name in ("stored_bytes", "written_bytes"):
        gauge = REGISTRY.get_sample_value(f"vllm:kvdelta_store_{name}", {"engine": "0"})
        assert gauge == total.data[f"store_{name}"] == pytest.approx(getattr(stats, name), rel=0.2)


BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.delattr("vllm.v1.core.block_pool.BlockPool.touch"), "its BlockPool has no touch"),
        (lambda patch: patch.delattr("vllm.v1.outputs.KVConnectorOutput"), "no vllm.v1.outputs:KVConnectorOutput"),
        (lambda patch: patch.delattr(f"{BASE}.reset_cache"), "no hook reset_cache"),
        (lambda patch: patch.setattr(f"{BASE}.wait_for_save", lambda self, layers: None), "takes other arguments"),
    ],
)
def test_a_release_with_another_interface_is_refused_when_the_connector_is_imported(monkeypatch, change, reason):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    change(monkeypatch)
    with pytest.raises(EngineError, match=rf"cannot run on vLLM 0\.99: .*{reason}\. Install one of vLLM 0\.32"):
        interface.check(connector.KVDeltaConnector)


def test_a_release_that_was_not_tested_starts_if_it_can(start, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    with caplog.at_level(logging.WARNING):
        interface.check(connector.KVDeltaConnector)
    assert "not been tested with vLLM 0.99" in caplog.text and start().serve(PROMPT) == [0]
    monkeypatch.delattr(vllm_core.base.KVConnectorBase_V1, "__init__")
    with pytest.raises(EngineError, match=r"cannot run on vLLM 0\.99: TypeError"):
        start()
