"""The connector in real vLLM processes, on a tiny model. `make test-engines` runs these."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest
import servers
import torch
import zoo as zoo_module
from zoo import some_tokens

import kvdelta
from kvdelta.bench.vllm import OFFLINE, run_engine, transfer_config
from kvdelta.errors import EngineError
from kvdelta.format.frame import MAGIC
from kvdelta.models.model import load_model

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="only `make test-engines` has vLLM")

BLOCK = 128
PROMPT, OTHER = some_tokens(4 * BLOCK + 20).tolist(), some_tokens(4 * BLOCK + 20, seed=2).tolist()
MEMORY = 16 << 20


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    """Even in eager mode, vLLM would spend longer compiling its sampler than on the rest."""
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")


def calibrated(folder, predictor, head_dim):
    zoo_module.build("llama", head_dim=head_dim).bfloat16().save_pretrained(folder)
    zoo_module.tokenizer().save_pretrained(folder)
    kvdelta.calibrate(folder, predictor, tokens=6144, progress=False)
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


@pytest.mark.parametrize(("rung", "block", "dim"), [("linear", BLOCK, 32), ("draft", 32, 80)])  # vec, and vec16.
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


def test_a_damaged_store_falls_back_once_and_is_mended(engine, tmp_path):
    options = {"enable_prefix_caching": False}
    engine_store = tmp_path / "store"
    other_cold, _, cold = engine(ask(OTHER), ask(PROMPT[:300]), ask(PROMPT), **options)
    chunks = sorted(
        (path for path in engine_store.rglob("*") if path.is_file() and path.read_bytes().startswith(MAGIC)),
        key=lambda path: path.stat().st_mtime_ns,
    )
    for path in (chunks[0], chunks[-1]):  # The start of one prompt, and the end of the other.
        path.write_bytes(path.read_bytes()[:-1])
    wholly, partly, *mended = engine(*map(ask, (OTHER, PROMPT, OTHER, PROMPT)), **options)
    assert reply(wholly)[1:] == reply(other_cold)[1:] and reply(partly)[1:] == reply(cold)[1:]
    assert [counted(each, "failed_loads") for each in (wholly, partly, *mended)] == [1, 2, 2, 2]
    assert [counted(each, "loaded_tokens") for each in (wholly, partly, *mended)] == [0, 256, 768, 1280]


def test_preempted_requests_are_saved_and_loaded(model, engine, tmp_path):
    prompts = [some_tokens(2 * BLOCK - 6, seed).tolist() for seed in range(3)]
    (result,) = engine(ask(*prompts, new=40), num_gpu_blocks_override=7, max_model_len=384, enable_prefix_caching=False)
    assert result["metrics"]["vllm:num_preemptions_total"] and counted(result, "loads")
    assert [check_stored_rows(model, tmp_path / "store", ids) for ids in prompts] == [BLOCK] * 3
    for ids, tokens, logprobs in zip(prompts, result["tokens"], result["logprobs"], strict=True):
        logits = load_model(model, torch.float32)(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
        assert logprobs == pytest.approx(logits.log_softmax(1)[range(40), tokens].tolist(), abs=0.15)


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


def test_tensor_parallelism_is_refused_with_the_reason(engine, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    with pytest.raises(EngineError, match="cannot serve tensor parallelism"):
        engine(ask(PROMPT), tensor_parallel_size=2)


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


@contextmanager
def api_server(model, folder, config):
    (port,) = servers.free_ports(1)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--enforce-eager"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--kv-cache-memory-bytes", str(MEMORY)]
    command += ["--gpu-memory-utilization", "0.1", "--enable-prompt-tokens-details"]
    command += ["--kv-transfer-config", json.dumps(config)]
    environment = os.environ | OFFLINE | {"KVDELTA_HOME": str(folder), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    url, log = f"http://127.0.0.1:{port}", folder.with_suffix(".log")
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process:
        try:
            while "startup complete" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


def test_one_server_prefills_and_another_decodes(model, home, redis_url, tmp_path):
    def complete(url, prompt, new):
        body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        result = json.loads(fetch(f"{url}/v1/completions", body))
        return result["usage"]["prompt_tokens_details"]["cached_tokens"], result["choices"][0]["logprobs"]

    config = transfer_config({"store": redis_url.format("shared"), "wait_for_save": True})
    (tmp_path / "calibrated").symlink_to(home)
    with ExitStack() as stack:
        first = stack.enter_context(api_server(model, tmp_path / "calibrated", config))
        assert complete(first, PROMPT, 1)[0] == 0
        second = stack.enter_context(api_server(model, tmp_path / "new-host", config))
        decoded = complete(second, PROMPT, 8)
        assert decoded == complete(first, PROMPT, 8) and decoded[0] == 4 * BLOCK
        assert [complete(second, OTHER, 1)[0], complete(first, OTHER, 8)[0]] == [0, 4 * BLOCK]
        assert re.search(r"^vllm:kvdelta_loaded_tokens_total\S* 512", fetch(f"{second}/metrics"), re.MULTILINE)


def test_a_weight_update_parts_a_server_from_the_shared_caches(model, home, tmp_path, monkeypatch):
    def reused(prompt):
        fetch(f"{url}/reset_prefix_cache", b"")  # Only vLLM's own cache, so that a hit is the store's.
        body = {"prompt": prompt, "max_tokens": 1}
        return json.loads(fetch(f"{url}/v1/completions", body))["usage"]["prompt_tokens_details"]["cached_tokens"]

    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    zoo_module.build("other-llama", head_dim=32).bfloat16().save_pretrained(tmp_path / "updated")
    (tmp_path / "calibrated").symlink_to(home)
    config = transfer_config({"store": str(tmp_path / "store"), "wait_for_save": True})
    with api_server(model, tmp_path / "calibrated", config) as url:
        assert [reused(PROMPT), reused(PROMPT)] == [0, 4 * BLOCK]
        fetch(f"{url}/pause", b"")
        update = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path / "updated")}}
        fetch(f"{url}/collective_rpc", update)
        fetch(f"{url}/resume", b"")
        assert [reused(PROMPT), reused(OTHER), reused(PROMPT)] == [0, 0, 4 * BLOCK]
    assert check_stored_rows(model, tmp_path / "store", PROMPT) == 4 * BLOCK
    assert not kvdelta.Store(tmp_path / "store", kvdelta.Codec.from_pretrained(model)).get(OTHER)


def test_the_benchmark(model, run):
    figures = run("bench", "vllm", "-m", model, "--tokens", 3 * BLOCK, "--json").json()
    assert figures["reused_tokens"] == 2 * BLOCK and figures["same_as_warm_cache"]
    assert figures["bits_per_value"] == pytest.approx(figures["transformers_bits_per_value"], abs=0.3)
