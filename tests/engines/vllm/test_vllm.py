"""The connector in real vLLM processes, on tiny random models. `make test-engines` runs these."""

import http.client
import importlib.util
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
import servers
import torch
import zoo as zoo_module
from stand_in_vllm import module, paged, transfer
from support import same_bits
from zoo import some_tokens

import kvdelta
from benchmarks.stores.distance import Relay
from benchmarks.vllm.engine import run_engine, transfer_config
from benchmarks.vllm.server import serving
from kvdelta.arrays.tensors import as_tensor
from kvdelta.engines.vllm.pages import Gathering, Scattering
from kvdelta.errors import EngineError
from kvdelta.format.frame import MAGIC
from kvdelta.models.model import load_model

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="only `make test-engines` has vLLM"),
]

needs_avx512 = pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM needs AVX-512 for FP8 caches")
# The kernel that writes AMX's layout uses no AMX instruction itself.
needs_amx_build = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="vLLM loads a build without AMX")

BLOCK = 128
PROMPT, OTHER = some_tokens(4 * BLOCK + 20).tolist(), some_tokens(4 * BLOCK + 20, seed=2).tolist()
MEMORY = 32 << 20
_DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# The sizes that vLLM's CPU kernels take.
SIZES = {
    "llama": {"head_dim": 32},
    "gemma3": {"head_dim": 32},
    "qwen3_next": {"head_dim": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, **_DELTA_NET},
    "nemotron_h": {"head_dim": 32, "mamba_num_heads": 8, "ssm_state_size": 64},
    "deepseek": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
}


@pytest.fixture(autouse=True)
def quick_starts(monkeypatch):
    """Even in eager mode, vLLM would spend longer compiling its sampler than on the rest."""
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def saved(folder, name="llama", **sizes):
    zoo_module.build(name, **SIZES[name] | sizes).bfloat16().save_pretrained(folder)
    zoo_module.tokenizer().save_pretrained(folder)
    return str(folder)


def calibrated(folder, predictor, head_dim):
    kvdelta.calibrate(saved(folder, head_dim=head_dim), predictor, tokens=6144, progress=False)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("vllm-model"), "linear", 32)


@pytest.fixture
def engine(model, tmp_path):
    """Each call is a new process, on the same store."""

    def engine(*batches, settings=None, **options):
        config = transfer_config({"store": str(tmp_path / "store"), "wait_for_save": True} | (settings or {}))
        usual = {"model": model, "max_model_len": 768, "kv_cache_memory_bytes": MEMORY, "kv_transfer_config": config}
        usual["gpu_memory_utilization"] = 0.1
        return run_engine(usual | options, batches)

    return engine


def ask(*prompts, new=8, **fields):
    return {"prompts": prompts, "new": new, **fields}


def reply(result):
    return result["reused"], result["tokens"], result["logprobs"]


def counted(result, name):
    return result["metrics"].get(f"vllm:kvdelta_{name}_total", 0)


def check_stored_rows(model, location, tokens):
    """They are transformers' own, but for rounding. A wrong layout would still come back bit for bit."""
    stored = kvdelta.Store(location, kvdelta.Codec.from_pretrained(model)).get(tokens)
    expected = kvdelta.prefill(load_model(model), stored.tokens)
    for ours, theirs in zip((*stored.keys, *stored.values), (*expected.keys, *expected.values), strict=True):
        assert (ours.float() - theirs.float()).norm() < 0.05 * theirs.float().norm()
    return len(stored)


@pytest.mark.parametrize(("rung", "block", "dim"), [("linear", BLOCK, 32), ("draft", 32, 80)])  # vec or amx, and vec16.
def test_a_restart_gives_what_the_warm_cache_gives(engine, tmp_path, rung, block, dim):
    model = calibrated(tmp_path / "model", rung, dim)
    options = {"model": model, "settings": {"rung": rung}, "block_size": block, "max_num_batched_tokens": 200}
    options["max_num_seqs"] = 4
    whole = len(PROMPT) // block * block
    cold, warm, _, other_warm, _ = engine(*map(ask, (PROMPT, PROMPT, OTHER, OTHER)), ask(OTHER, salt="a"), **options)
    assert (cold["reused"], warm["reused"], counted(warm, "saved_tokens")) == ([0], [whole], whole)
    assert check_stored_rows(model, tmp_path / "store", PROMPT) == whole
    resumed, _, partly, salted, strange = engine(
        ask(PROMPT), ask(OTHER[: BLOCK + 1]), ask(OTHER), ask(OTHER, salt="a"), ask(OTHER, salt="b"), **options
    )
    assert reply(resumed) == reply(warm) and reply(partly) == reply(other_warm)
    assert (counted(resumed, "loads"), counted(resumed, "loaded_tokens")) == (1, whole)
    assert counted(resumed, "loaded_bytes") == whole * 3 * 2 * 2 * dim * 2 and counted(resumed, "load_seconds")
    assert resumed["metrics"]["vllm:external_prefix_cache_hits_total"] == whole
    assert (counted(partly, "loads"), counted(partly, "loaded_tokens")) == (3, 2 * whole)
    assert (salted["reused"], strange["reused"]) == ([whole], [0])


@pytest.mark.parametrize(
    ("name", "ranks", "whole", "first_load"),
    [
        ("llama", 2, 512, 512 * 3 * 256),
        ("gemma3", 1, 512, (512 + 2 * BLOCK) * 256),  # A sliding layer has one block, so the hybrid manager is on.
        ("qwen3_next", 1, 384, 384 * 2 * 256 + 2 * (3 * 768 * 2 + 2 * 128 * 128 * 2)),
    ],
)
def test_shards_windows_and_states_outlast_a_restart(engine, tmp_path, name, ranks, whole, first_load):
    options = {"model": saved(tmp_path / "model", name), "tensor_parallel_size": ranks, "enable_prefix_caching": True}
    options["mamba_ssm_cache_dtype"] = "bfloat16"  # The default depends on the CPU, and it decides the block's size.
    options["max_model_len"], opening = 1200, some_tokens(800, seed=3).tolist()
    cold, warm, *_ = engine(ask(PROMPT, new=140), ask(PROMPT), ask(opening + PROMPT[:300]), **options)
    turn = PROMPT + cold["tokens"][0] + OTHER[:30]
    branches = ask(opening + OTHER[:300]), ask(opening + OTHER[50:350], reset=True)
    resumed, continued, fresh, _, branched = engine(ask(PROMPT), ask(turn), ask(turn, salt="a"), *branches, **options)
    assert branched["reused"] == [768]
    assert reply(resumed) == reply(warm) and resumed["reused"] == [whole]
    assert counted(resumed, "loaded_bytes") == first_load
    assert continued["reused"] == [640 if name == "llama" else whole] and fresh["reused"] == [0]
    assert continued["tokens"] == fresh["tokens"]
    assert continued["logprobs"][0] == pytest.approx(fresh["logprobs"][0], abs=0.05)


def restarted(engine, **options):
    """A new process's result, once it is seen to be that of the first one's warm cache."""
    _, warm = engine(ask(PROMPT), ask(PROMPT), enable_prefix_caching=True, **options)
    (resumed,) = engine(ask(PROMPT), enable_prefix_caching=True, **options)
    assert reply(resumed) == reply(warm)
    return resumed


@needs_avx512
def test_an_fp8_cache_outlasts_a_restart(engine):
    assert counted(restarted(engine, kv_cache_dtype="fp8"), "loaded_bytes") == 4 * BLOCK * 3 * 128


def test_pipeline_stages_outlast_a_restart(engine, monkeypatch):
    """A later stage needs a buffer that vLLM's CPU build makes only if it is asked to compile."""
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    compiling = {"enforce_eager": False, "compilation_config": {"mode": 1, "backend": "eager"}}
    assert counted(restarted(engine, pipeline_parallel_size=2, **compiling), "loaded_bytes") == 4 * BLOCK * 3 * 256


def test_a_mamba2_state_outlasts_a_restart(engine, tmp_path):
    """vLLM's CPU kernel fails if a block ends within a step, so a step is one block."""
    options = {"block_size": 384, "max_num_batched_tokens": 384, "max_num_seqs": 4}
    assert restarted(engine, model=saved(tmp_path / "model", "nemotron_h"), **options)["reused"] == [384]


@pytest.mark.parametrize(
    ("isa", "kind", "dtype"),
    [
        ("vec", "auto", torch.bfloat16),
        ("vec16", "auto", torch.bfloat16),
        pytest.param("vec", "fp8", torch.float8_e4m3fn, marks=needs_avx512),
        pytest.param("vec", "fp8_e5m2", torch.float8_e5m2, marks=needs_avx512),
        pytest.param("amx", "auto", torch.bfloat16, marks=needs_amx_build),
        pytest.param("amx", "fp8", torch.float8_e4m3fn, marks=needs_amx_build),
    ],
)
def test_rows_lie_where_vllms_cpu_kernel_writes_them(isa, kind, dtype):
    kernels = importlib.import_module(
        "vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops"
    )

    def written(blocks):
        layer = torch.zeros(5, 3, 64, 2 * 96, dtype=torch.bfloat16 if kind == "auto" else torch.uint8)
        slots = (64 * torch.tensor(blocks)[:, None] + torch.arange(64)).flatten()[:99]
        halves = layer.view(5, 3, 2 * 64, 96).chunk(2, 2)
        kernels.cpu_attn_reshape_and_cache(*rows.bfloat16(), *halves, slots, isa, kv_cache_dtype=kind)
        return layer

    magnitudes = torch.rand(2, 99, 3, 96, generator=torch.Generator().manual_seed(0)) * 30 + 1
    rows = (magnitudes * torch.tensor([1, -1]).repeat(48)).to(dtype)  # [keys and values, tokens, heads, dim]
    attention = module(f"CPU_ATTN {isa}", 96, kv_cache_dtype=kind, _k_scale=torch.ones(()), _v_scale=torch.ones(()))
    kv = Gathering([paged(written([4, 1]), attention)], transfer([4, 1], 99)).rows()
    assert same_bits(torch.stack([*map(as_tensor, kv.arrays())]).transpose(1, 2), rows)
    loaded = torch.zeros_like(expected := written([0, 3]))
    assert Scattering([paged(loaded, attention)], transfer([0, 3], 99)).write(kv) and same_bits(loaded, expected)


def test_a_latent_cache_outlasts_a_restart(engine, tmp_path):
    """On a CPU, vLLM has no cache of its own for these. So the same rows come from a request's own decoding."""
    options, prompt = {"model": saved(tmp_path / "model", "deepseek")}, PROMPT[: 4 * BLOCK - 4]
    (cold,) = engine(ask(prompt, new=13), **options)
    (resumed,) = engine(ask(prompt + cold["tokens"][0][:5]), **options)
    assert reply(resumed) == ([4 * BLOCK], [cold["tokens"][0][5:]], [cold["logprobs"][0][5:]])


def test_adapters_keep_their_own_caches(model, engine, tmp_path):
    import peft

    for name in "ab":
        config = peft.LoraConfig(r=8, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(load_model(model), config).save_pretrained(tmp_path / name)
    a, b = (ask(PROMPT, lora=str(tmp_path / name)) for name in "ab")
    results = engine(a, b, ask(PROMPT), a, b, enable_lora=True, enable_prefix_caching=False)
    assert [result["reused"][0] for result in results] == [0, 0, 0, 4 * BLOCK, 4 * BLOCK]
    assert results[0]["tokens"] == results[3]["tokens"] != results[1]["tokens"] == results[4]["tokens"]


def test_a_lossy_rung_calibrates_at_start_up(engine):
    cold, resumed = engine(ask(PROMPT), ask(PROMPT), settings={"rung": "linear@3"}, enable_prefix_caching=False)
    assert resumed["reused"] == [4 * BLOCK] and resumed["logprobs"] != cold["logprobs"]
    assert resumed["logprobs"][0][0] == pytest.approx(cold["logprobs"][0][0], abs=0.3)
    assert counted(resumed, "saved_bytes") < counted(resumed, "loaded_bytes") / 4


@contextmanager
def api_server(model, folder, config, **options):
    options |= {"model": model, "kv_cache_memory_bytes": MEMORY, "kv_transfer_config": config}
    with serving(folder.with_suffix(".log"), options, {"KVDELTA_HOME": str(folder)}) as server:
        yield server


def answer(reply):
    return reply.reused, reply.tokens, reply.logprobs


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_one_server_prefills_and_another_decodes(model, home, redis_url, tmp_path):
    config = transfer_config({"store": redis_url.format("shared"), "wait_for_save": True, "rung": "linear"})
    (tmp_path / "calibrated").symlink_to(home)
    with ExitStack() as stack:
        first = stack.enter_context(api_server(model, tmp_path / "calibrated", config))
        assert first.complete(PROMPT, 1).reused == 0
        second = stack.enter_context(api_server(model, tmp_path / "new-host", config))
        decoded = second.complete(PROMPT, 8)
        assert answer(decoded) == answer(first.complete(PROMPT, 8)) and decoded.reused == 4 * BLOCK
        assert [second.complete(OTHER, 1).reused, first.complete(OTHER, 8).reused] == [0, 4 * BLOCK]
        assert second.metric("kvdelta_loaded_tokens_total") == 4 * BLOCK


def test_a_weight_update_parts_a_server_from_the_shared_caches(model, tmp_path):
    def reused(prompt):
        server.post("/reset_prefix_cache")  # Only vLLM's own cache, so that a hit is the store's.
        return server.complete(prompt, 1).reused

    def update(folder):
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    zoo_module.build("other-llama", head_dim=32).bfloat16().save_pretrained(tmp_path / "updated")
    config = transfer_config({"store": str(tmp_path / "store"), "wait_for_save": True})
    with api_server(model, tmp_path / "new-host", config) as server:
        assert [reused(PROMPT), reused(PROMPT)] == [0, 4 * BLOCK]
        update(tmp_path / "updated")  # With no reset, so the store is left alone.
        assert [reused(OTHER), reused(PROMPT), reused(OTHER)] == [0, 0, 0]
        server.post("/pause")
        update(tmp_path / "updated")
        server.post("/resume")
        assert [reused(PROMPT), reused(OTHER), reused(PROMPT)] == [0, 0, 4 * BLOCK]
        assert server.metric("kvdelta_store_stored_bytes") > server.metric("kvdelta_saved_bytes_total") / 4
    assert not list((tmp_path / "new-host").rglob("*.safetensors"))  # Nothing was calibrated.
    assert check_stored_rows(model, tmp_path / "store", PROMPT) == 4 * BLOCK
    assert not kvdelta.Store(tmp_path / "store", kvdelta.Codec.from_pretrained(model)).get(OTHER)


class StallingRelay(Relay):
    """While `stalls` is set, it holds back what the store sends of any chunk."""

    def __init__(self):
        super().__init__(0)
        self.stalls, self.has_stalled, self.cuts = False, threading.Event(), False

    def _carry(self, source, sink, is_request):
        def send(data):
            while self.stalls and MAGIC in data and not is_request:
                self.has_stalled.set()
                time.sleep(0.01)
            if self.cuts:
                raise OSError
            sink.sendall(data)

        super()._carry(
            source, SimpleNamespace(sendall=send, setsockopt=sink.setsockopt, shutdown=sink.shutdown), is_request
        )
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def in_mid_load(self, begin):
        self.has_stalled.clear()
        self.stalls = True
        try:
            result = begin()
            assert self.has_stalled.wait(60)
            yield result
        finally:
            self.stalls = False


def test_an_abort_an_outage_and_a_killed_rank_in_mid_load(tmp_path):
    def is_idle():
        """vLLM empties its cache only if no block is in use."""
        server.complete([5], 1)
        return not server.metric("kv_cache_usage_perc") and "false" not in server.post("/reset_prefix_cache")

    def send_prompt():
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        body = json.dumps({"prompt": PROMPT})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        return connection

    relay, model = StallingRelay(), saved(tmp_path / "model", "gemma3")
    with ExitStack() as stack:
        far = stack.enter_context(relay.before(stack.enter_context(servers.valkey(tmp_path)).format("faults")))
        config, clients = transfer_config({"store": far, "rung": "fast"}), stack.enter_context(ThreadPoolExecutor())
        server = stack.enter_context(api_server(model, tmp_path / "home", config, tensor_parallel_size=2))
        cold, warm = server.complete(PROMPT, 8), server.complete(PROMPT, 8)
        wait_until(lambda: is_idle() and answer(server.complete(PROMPT, 8)) == answer(warm) and is_idle())

        with relay.in_mid_load(send_prompt) as aborted:
            aborted.close()
            assert len(server.complete(OTHER[:100], 8).tokens) == 8  # The load holds nobody else up.
        wait_until(is_idle)

        with relay.in_mid_load(lambda: clients.submit(server.complete, PROMPT, 8)) as cut_off:
            relay.cuts = True
        assert answer(cut_off.result())[1:] == answer(cold)[1:] and server.metric("kvdelta_failed_loads_total") == 1
        relay.cuts = False
        wait_until(lambda: is_idle() and answer(server.complete(PROMPT, 8)) == answer(warm) and is_idle())

        with relay.in_mid_load(lambda: clients.submit(server.complete, PROMPT, 8)) as orphaned:
            ranks = [x for x in psutil.Process(server.process.pid).children(recursive=True) if "Worker" in x.name()]
            os.kill(ranks[-1].pid, signal.SIGKILL)
            with pytest.raises(EngineError):  # vLLM itself stops when a rank dies.
                orphaned.result(60)
        assert kvdelta.Store(far).verify() == []


def test_the_benchmark(model, run):
    figures = run("benchmarks", "vllm", "-m", model, "--tokens", 3 * BLOCK, "--json").json()
    assert figures["reused_tokens"] == 2 * BLOCK and figures["same_as_warm_cache"]
    assert figures["bits_per_value"] == pytest.approx(figures["transformers_bits_per_value"], abs=0.3)
