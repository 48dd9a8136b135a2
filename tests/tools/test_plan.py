"""`kvdelta plan`."""

from pathlib import Path

import gguf
import ggufs
import pytest
from zoo import build

from kvdelta import UsageError
from kvdelta.io import units
from kvdelta.models.geometry import read_geometry
from kvdelta.profiles import profile
from kvdelta.tools.plan import Measured, compare, extrapolate

RUNGS = [Measured("raw", 1000, 0), Measured("linear", 500, 1), Measured("draft", 250, 10), Measured("prefill", 0, 30)]


@pytest.mark.parametrize(
    ("bandwidth", "budget", "best"),
    [
        (501, None, "raw"),
        (499, None, "linear"),
        (20, None, "draft"),
        (12, None, "prefill"),
        (1e9, 600, "linear"),
        (1e9, 1, "prefill"),
    ],
)
def test_the_quickest_rung_that_fits_is_recommended(bandwidth, budget, best):
    assert compare(RUNGS, bandwidth, budget)[1] == best


def test_break_even_bandwidths():
    draft = compare(RUNGS, 100, None)[0][2]
    assert (draft.total_seconds, draft.beats_raw_below, draft.beats_prefill_above) == (12.5, 75, 12.5)


def test_attention_is_extrapolated_as_a_square():
    times = [2 * n + n * n for n in (10, 20)]
    assert extrapolate([10, 20], times, 100, quadratic=True) == 10200
    assert extrapolate([10, 20], times, 100, quadratic=False) == 2200


def test_units():
    assert [units.parse_size(text) for text in ("12", "1.5 GB", "2KiB", "3m")] == [12, 1.5e9, 2048, 3e6]
    assert [units.parse_bandwidth(text) for text in ("200MB/s", "1Gbit/s", "100 Mbps", "80Mb/s")] == [
        2e8,
        1.25e8,
        1.25e7,
        1e7,
    ]
    assert units.parse_size("50e9") == 50 * 10**9
    days = [units.parse_duration(text) / 86400 for text in ("30D", "1w", "30 days", "12 Hours", " 90m ", "Never")]
    assert days == [30, 7, 30, 0.5, 1 / 16, float("inf")]
    for text in ("1,5GB", "-1GB", "0", "GB"):
        with pytest.raises(UsageError, match="not a size"):
            units.parse_size(text)


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma4", "deepseek", "qwen3_5_text", "nemotron_h", "gpt_oss"])
def test_a_config_alone_gives_the_size_of_the_rows(zoo, name):
    rows = (part for layer in zoo.cache(100, name).attention for part in layer.parts.values())
    assert read_geometry(zoo.folder(name)).raw_bytes(100) == sum(part.nbytes for part in rows)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "nemotron_h", "falcon_h1", "jamba", "lfm2"])
def test_a_config_gives_the_size_of_the_states(zoo, name):
    parts = (part for state in zoo.cache(9, name).states.values() for part in state.parts.values())
    assert read_geometry(zoo.folder(name)).state_bytes == 4 * sum(part.size for part in parts)


def test_a_hybrid_ggufs_states_take_memory_at_any_length(run):
    plan = run("plan", "-m", ggufs.tiny("hybrid", Path("m.gguf")), "--memory", "1GB", "--json").json()
    assert plan["state_bytes"] == plan["fits"][0]["fixed_bytes"] == 2 * (4 * 96 + 32 * 16) * 4


def test_only_the_experts_that_a_token_meets_count_in_its_prefill(tmp_path):
    def products(experts, used):
        build("qwen3_moe", num_experts=experts, num_local_experts=experts, num_experts_per_tok=used).save_pretrained(
            tmp_path
        )
        return read_geometry(str(tmp_path)).products

    assert products(8, 2) - products(8, 1) == 3 * 3 * 64 * 16


def test_a_gguf_gives_what_its_checkpoint_does(zoo, tmp_path):
    ours, theirs = (
        read_geometry(str(ggufs.write(zoo.folder("llama"), tmp_path / "m.gguf"))),
        read_geometry(zoo.folder("llama")),
    )
    assert ours.rows == theirs.rows and ours.products == pytest.approx(theirs.products, 0.01)


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"add_full_attention_interval": 2}, [None] * 2),
        ({"add_head_count_kv": [0, 2, 0, 0]}, [None]),
        ({"add_sliding_window": 9, "add_sliding_window_pattern": 2}, [9, None] * 2),
        (
            {"add_sliding_window": 9, "add_sliding_window_pattern": [True, False] * 2, "add_shared_kv_layers": 1},
            [9, None, 9],
        ),
    ],
)
def test_a_ggufs_metadata_says_which_layers_have_rows(tmp_path, settings, windows):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "any")
    for method, value in ({"add_block_count": 4, "add_embedding_length": 64, "add_head_count": 4} | settings).items():
        getattr(writer, method)(value)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    assert [layer.window for layer in read_geometry(str(tmp_path / "m.gguf")).rows] == windows


def test_it_plans_from_a_gguf_alone_and_leaves_no_profile(zoo, run, new_home):
    new_home()
    common = "plan", "-m", ggufs.write(zoo.folder("llama"), Path("m.gguf")), "--bandwidth", "1kB/s", "--threads", 1
    plan = run(*common, "--prefill-rate", 0.25, "--json").json()
    sizes = {option["rung"]: option["bytes"] for option in plan["options"]}
    assert sizes["raw"] == 8192 * 3 * 64 * 2 > sizes["fast"] > sizes["layerwise"] > sizes["linear"]
    assert plan["options"][-1]["compute_seconds"] == 4 * 8192 and plan["recommended"] == "linear"
    assert plan["threads"] == 1 and plan["auto"].startswith("linear: the smallest") and not profile.installed()
    said = run(*common, "-p", "fast").out
    assert "estimated from the speed of a matrix product on this machine's CPU" in said and "--prefill-rate" in said
    assert "without the model's weights" in run(*common, "-p", "draft").error
    assert "not both" in run(*common, "--prefill-rate", 5, "--device", "cpu").error
    assert "positive" in run(*common, "--prefill-rate", "nan").error


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_it_says_which_prefill_it_measured(zoo, run, name):
    plan = run("plan", "-m", zoo.folder(name), "--bandwidth", "1MB/s", "--context", 300, "-p", "fast", "--json").json()
    assert (
        "measured with transformers" in plan["prefill"] and plan["options"][0]["bytes"] == zoo.cache(300, name).nbytes
    )
