"""The benchmarks that need only the library, on tiny models."""

from unittest import mock

import numpy as np
import pytest

from kvdelta import Codec, KVCache, arrays


@pytest.fixture
def benchmark(run, zoo):
    zoo.codec("linear"), zoo.codec("draft")
    return lambda *arguments: run("benchmarks", *arguments, "-m", zoo.folder("llama"), "--json")


@pytest.mark.slow
def test_the_resident_benchmark(benchmark, zoo):
    zoo.codec("linear@1")
    options = "--tokens", 400, "--steps", 3, "--facts", 1, "--drafted", 9, "-p", "linear", "-p", "linear@1"
    rows = benchmark("resident", *options).json()
    kl = {row["cache"]: row["kl"] for row in rows}
    assert kl["DynamicCache"] == kl["linear"] == 0 < min(kl["linear@1"], kl["QuantizedCache 2"])
    assert rows[0]["held_bytes"] == 400 * 3 * 64 * 2 and rows[0]["recalled"] == [False]
    assert [row["acceptance"] > 0 for row in rows if "drafting" in row["cache"]] == [True, True]


def test_the_lossy_and_speed_benchmarks(benchmark, run, zoo, tmp_path):
    digest = Codec.from_caches([zoo.cache(1100)], None, "sequential", 1, progress=False).profile
    rungs = "-p", "sequential@0.5", "-p", "sequential@4", "--profile", digest
    coarse, fine, turboquant = benchmark("lossy", "--tokens", 200, "--scored", 20, "--rotations", 2, *rungs).json()
    assert coarse["bits_per_value"] < fine["bits_per_value"] and coarse["kl"] > max(fine["kl"], turboquant["kl"]) > 0
    zoo.cache(300).save(path := tmp_path / "raw.safetensors")
    encode, restore, *_ = run("benchmarks", "speeds", path, *rungs, "--repeats", 1, "--json").json()
    of_step_map = encode["products_per_value"] - 2 * restore["products_per_value"]
    assert of_step_map == pytest.approx(16, rel=0.02) and "scan" in restore["shares"]


def test_the_roofline_counts_the_work_that_the_shapes_imply(benchmark):
    rows = benchmark("roofline", "--tokens", 300, "-p", "draft").json()
    # All three layers give keys and values, by three products. Only two go on to queries, attention, its output, the
    # MLP and the correction. The MLP's 100 channels are padded to 104 as outputs, and to 128 as inputs.
    products = 3 * (3 * 64 * 64) + 2 * (64 * 64 + 64 * 64 + 64 * 2 * 104 + 128 * 64 + 64 * 64)
    assert {row["step"]: row["work"] for row in rows} == {
        "products": 300 * products,
        "quantising": 300 * (3 * 64 + 2 * (64 + 64 + 64 + 100 + 64)),
        "attention": 2 * (2 * 64 * sum(range(1, 301))),
        "coder": 300 * 3 * 64,
        "the rest": None,
    }


@pytest.mark.parametrize("dtype", ["bf16", "fp8_e4m3"])
def test_the_published_method_lies_between_static_and_draft(benchmark, dtype):
    bits = benchmark("published", "--tokens", 256, "--dtype", dtype).json()
    assert bits["draft"] < bits["published (ideal length)"] < bits["static"]


def test_the_published_method_refuses_fp32(benchmark):
    assert "8 or 16 bits" in benchmark("published", "--tokens", 8, "--dtype", "fp32").error


def test_the_guards_are_measured_in_decoding_steps(benchmark):
    step, *guards = benchmark("guards", "--tokens", 40, "--rounds", 1).json()
    assert step["steps"] == 1 and len(guards) == 6
    assert [row["steps"] for row in guards] == [row["seconds"] / step["seconds"] for row in guards]


def test_restores_are_measured_beside_zipnn_in_both_kinds_of_memory(run, tmp_path, monkeypatch):
    from benchmarks import reuse

    monkeypatch.setattr(reuse, "ctypes", mock.Mock())  # This process keeps its allocator's settings.
    rows = np.random.default_rng(0).standard_normal((2, 300, 64)).astype(arrays.BF16)
    kv = KVCache(range(300), [rows], [rows])
    kv.save(tmp_path / "cache.safetensors")
    zipnn, fast = run("benchmarks", "reuse", tmp_path / "cache.safetensors", "--tokens", 200, "--json").json()
    assert zipnn["method"] == "zipnn" and 10 < zipnn["bits_per_value"] < 16
    assert fast["bits_per_value"] == 8 * len(Codec("fast").compress(kv.slice(0, 200))) / (2 * 2 * 200 * 64)


def test_the_coder_is_measured_beside_constriction(run):
    assert run("benchmarks", "coder", "--json").json().keys() == {"kvdelta", "constriction"}
