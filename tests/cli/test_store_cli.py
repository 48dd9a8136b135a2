"""`kvdelta store`, and its benchmarks."""

import json

import pytest
import torch
from support import kvdelta_command
from zoo import PROSE, some_tokens

import kvdelta
from benchmarks.stores import replay
from kvdelta import Store
from kvdelta.store.maintenance.eviction import POLICIES


@pytest.fixture
def store(run, zoo, tmp_path):
    with Store(tmp_path / "store", zoo.codec("draft")) as opened:
        for own in (0, 1):
            opened.put(kvdelta.prefill(zoo.model(), torch.cat([some_tokens(300), torch.full((50 + own,), own)])))
    return lambda *arguments: run("store", *arguments, "--store", "store")


def test_ls_tree_and_rm(store):
    newest, oldest = store("ls", "--json").json()
    assert (newest["tokens"], oldest["tokens"]) == (351, 350) and oldest["id"][:12] in store("ls").out
    trunk, branch = store("tree").out.splitlines()
    assert "tokens 0 to 350" in trunk and branch.startswith(f"  {newest['id'][:12]}  tokens 300 to 351")
    assert store("rm", oldest["id"][:12], "--json").json() == {"removed_tokens": 50}
    assert [each["id"] for each in store("ls", "--json").json()] == [newest["id"]]
    assert "no conversation" in store("rm", "0123456789").error and store("verify").code == 0


def test_gc_changes_settings_only_when_asked(store):
    assert store("gc", "--json").json()["freed_bytes"] == 0
    assert store("gc", "--max-bytes", "45kB", "--ttl", "2d", "--json").json()["stored_bytes"] <= 45_000
    stats = store("stats", "--json").json()
    assert (stats["max_bytes"], stats["ttl"]) == (45_000, 172_800) and "deduplication saving" in store("stats").out
    assert "not a duration" in store("gc", "--ttl", "soon").error


def test_verify_reports_and_repairs(store, tmp_path):
    min((tmp_path / "store" / "chunks").glob("*/*"), key=lambda path: path.stat().st_size).write_bytes(b"rot")
    assert "--repair" in store("verify").error
    assert store("verify", "--repair", "--json").json()["sound"] and "sound" in store("verify").out


def test_a_mistyped_folder_is_not_created(run, tmp_path):
    assert "no store at" in run("store", "ls", "--store", "typo").error and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_benchmarks_run(run, zoo, tmp_path):
    zoo.codec("linear")
    (tmp_path / "text").write_text(PROSE, encoding="utf-8")
    common = "-m", zoo.folder("llama"), "--text", "text", "--json"
    assert run("benchmarks", "store", "resume", *common, "--tokens", 600).json()["reused_tokens"] == 599
    assert run("benchmarks", "store", "share", *common, "--tokens", 300).json()["conversations"] == 20
    assert [row["tokens"] for row in run("benchmarks", "store", "learn", *common, "--tokens", 2048).json()] == [
        1024,
        2048,
    ]
    assert run("benchmarks", "store", "lookup", "--chunks", 2000, "--json").json()["prompt_tokens"] == 17 * 256
    (tmp_path / "trace").write_text(
        "".join(json.dumps({"timestamp": i, "hash_ids": [0, i % 3 + 1]}) + "\n" for i in range(12))
    )
    rows = run("benchmarks", "store", "replay", "trace", "--capacity", "600kB", "-p", "linear", *common).json()
    assert [(row["rung"], row["hit_rates"]["lru"] == 1) for row in rows] == [("raw", False), ("linear", True)]
    assert "Line 1" in run("benchmarks", "store", "replay", "text", "--capacity", "1GB").error


def test_policies_on_a_trace_where_one_conversation_returns_among_strangers():
    requests = [
        replay.Request(i, [0, 1, 2] if i % 4 == 0 or i < 8 else [0, 2 * i + 10, 2 * i + 11]) for i in range(200)
    ]
    rates = {name: replay.hit_rate(requests, 7, name) for name in POLICIES}
    assert rates["lru"] == pytest.approx(1 / 3) and replay.optimal_hit_rate(requests, 7) == 0.5
    assert 0.48 < rates["predictive"] <= 0.5  # It misses a few while it learns who returns.


@pytest.mark.parametrize(("location", "churn"), [("folder", 0), ("redis", 1), ("s3", 1)], indirect=["location"])
@pytest.mark.slow
def test_killed_processes_leave_no_wrong_cache(location, churn):
    options = "--store", location, "--kills", 6, "--json", *["--churn"] * churn
    outcome = kvdelta_command("benchmarks", "store", "crash", *options)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert {"puts", "hits"} <= json.loads(outcome.stdout).keys()


def test_the_crash_benchmark_leaves_a_store_in_use_alone(store, run):
    assert (
        "damages its store" in run("benchmarks", "store", "crash", "--store", "store").error
        and store("verify").code == 0
    )
