"""The commands that measure, on tiny models."""

import json
import re

import pytest
from zoo import PROSE

import kvdelta
from kvdelta.profiles import profile
from kvdelta.tools import demo

SEVENTY_B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "dtype": "bfloat16",
}


@pytest.fixture
def measure(run, zoo, tmp_path):
    for rung in ("linear", "linear@1", "draft", "sibling", "replay"):
        zoo.codec(rung)
    (tmp_path / "<b>.txt").write_text(PROSE, encoding="utf-8")
    return lambda *arguments: run(*arguments, "-m", zoo.folder("llama"), "--text", "<b>.txt")


def test_the_first_demo_calibrates_quickly_and_leaves_no_default(run, zoo, new_home, monkeypatch):
    new_home()
    monkeypatch.setattr(demo, "_QUICK_TOKENS", 1024)
    arguments = "demo", "-m", zoo.folder("llama"), "--tokens", 50, "-p", "linear"
    assert "quick calibration on 1,024 tokens" in run(*arguments).out
    assert [each.info.name for each in profile.installed()] == ["demo"]
    kvdelta.calibrate(zoo.folder("llama"), tokens=1500, progress=False)
    (outcome,) = run(*arguments, "--json").json()["outcomes"]
    assert (outcome["profile"], outcome["calibration_tokens"]) == ("default", 1500)


def test_floors_go_from_raw_to_the_texts_entropy(measure):
    bits = {row["name"]: row["bits_per_token"] for row in measure("floors", "--tokens", 200, "--json").json()}
    ladder = [bits[name] for name in ("raw", "static", "linear", "draft", "linear@1", "replay", "the text's entropy")]
    assert ladder == sorted(ladder, reverse=True) and ladder[0] == 3 * 64 * 16


def test_floors_from_a_config_give_the_papers_ratio(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SEVENTY_B))
    rows = run("floors", "-m", "config.json", "--config-only", "--json").json()
    bits = {row["name"]: row["bits_per_token"] for row in rows}
    assert bits["TurboQuant 3, norms aside"] / bits["the text's entropy"] == pytest.approx(914_000, rel=0.001)


def test_plan_says_what_fits_in_memory(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SEVENTY_B | {"num_key_value_heads": 8}))
    plan = run("plan", "-m", "config.json", "--memory", "160GB", "--json").json()
    fits = {fit["rung"]: fit for fit in plan["fits"]}
    assert fits["raw"]["tokens"] == (160 * 10**9 - plan["weight_bytes"]) // (80 * 2048 * 2)
    assert fits["raw"]["tokens"] < fits["linear"]["tokens"] < fits["linear@1"]["tokens"]
    assert fits["linear"]["extrapolated"] and "--weights" in run("plan", "-m", ".", "--memory", "1GB").out
    assert "Extrapolated" in run("plan", "-m", ".", "--memory", "48GB", "--weights", "40GB").out
    assert fits["q4_0"]["engines"] == "llama.cpp" and fits["q4_0"]["tokens"] < fits["layerwise@2.5"]["tokens"]
    assert "not both" in run("plan", "-m", ".").error


@pytest.mark.parametrize("name", ["llama", "qwen2", "lfm2"])
def test_saved_caches_are_measured_without_their_model(run, zoo, name):
    kvdelta.Codec.from_caches([zoo.cache(200, name, seed=x) for x in range(8)], predictor="layerwise", name=name)
    (kv := zoo.cache(300, name, seed=9)).producer = None
    kv.save("kv.safetensors")
    common = "bench", "--cache", "kv.safetensors", "--repeats", 1, "-p", "fast", "-p", "layerwise"
    report = run(*common, "--profile", name, "--threads", 2, "--json").json()
    rows = {row["method"]: row for row in report["rows"]}
    assert rows["plain copy"]["bits_per_value"] >= 16 > rows["fast"]["bits_per_value"] and "zipnn" in rows
    row = rows["layerwise"]
    assert 2 * row["restore_bytes_per_core_second"] == pytest.approx(row["restore_tokens_per_second"] * kv.nbytes / 300)
    assert row["reused_bytes_per_core_second"] > 0 and row["restore_speedup"] is None
    assert "needs a profile" in run(*common).error and "Leave out" in run(*common, "--tokens", 5).error


@pytest.mark.slow
def test_the_report_is_one_page_in_which_names_stay_text(measure, tmp_path):
    assert measure("bench", "--tokens", 256, "--windows", 1, "--repeats", 1, "--report", "page.html").code == 0
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * 3
    assert "&lt;b&gt;.txt" in page and "<b>" not in page and all(name in page for name in ("zstd", "sibling"))
    assert "already exists" in measure("bench", "--report", "page.html").error
