"""The command line, as users run it."""

import json
import subprocess
import sys

import pytest
from support import kvdelta_command
from zoo import PROSE

from kvdelta import KVCache, Producer
from kvdelta.io import files
from kvdelta.tools.gpu.report import Report


@pytest.fixture
def raw(run, zoo, tmp_path):
    zoo.codec("linear"), zoo.codec("draft")
    (tmp_path / "story.txt").write_text(PROSE[:900], encoding="utf-8")
    assert (
        run("prefill", "story.txt", "--model", zoo.folder("llama"), "--tokens", 300, "--json").json()["tokens"] == 300
    )
    return tmp_path / "story.safetensors"


@pytest.mark.parametrize("options", [[], ["-p", "static"], ["-p", "draft", "--window", "64"]])
def test_there_and_back(run, raw, tmp_path, options):
    figures = run("compress", raw, "--json", *options).json()
    assert figures["bytes"] == (tmp_path / "story.kvd").stat().st_size < 0.72 * raw.stat().st_size
    described = run("inspect", "story.kvd", "--json").json()
    assert (described["predictor"], described["tokens"], described["dtype"]) == (
        options[1] if options else "linear",
        300,
        "bf16",
    )
    assert run("verify", "story.kvd", "--against", raw).code == 0
    assert run("decompress", "story.kvd", "-o", "back.safetensors").code == 0
    assert KVCache.load("back.safetensors").same_bits(KVCache.load(raw))
    assert run("decompress", "story.kvd", "-o", "part", "--start", 290, "--json").json()["tokens"] == 10


@pytest.mark.slow
def test_another_process_on_another_machine_restores_it(run, raw, tmp_path):
    run("compress", raw, "-p", "draft")
    elsewhere = {"KVDELTA_HOME": str(tmp_path / "elsewhere"), "KVDELTA_KERNELS": "portable", "OMP_NUM_THREADS": "1"}
    failed = kvdelta_command("decompress", "story.kvd", "-o", "back", **elsewhere)
    assert failed.returncode == 1 and "profile import" in failed.stderr and "Traceback" not in failed.stderr
    assert run("profile", "export", "story.kvd", "-o", "draft.profile").code == 0
    assert kvdelta_command("profile", "import", "draft.profile", **elsewhere).returncode == 0
    assert kvdelta_command("decompress", "story.kvd", "-o", "back", **elsewhere).returncode == 0
    assert KVCache.load("back").same_bits(KVCache.load(raw))


def test_nothing_is_overwritten_unasked(run, raw, tmp_path):
    before = raw.read_bytes()
    run("compress", raw)
    assert "already exists" in run("compress", raw).error and "already exists" in run("decompress", "story.kvd").error
    assert "is the input" in run("compress", raw, "-o", raw, "--force").error
    assert raw.read_bytes() == before and run("compress", raw, "--force").code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["story.kvd", "story.safetensors", "story.txt"]


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "mine"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), files.atomic_path(path, overwrite=True) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compress", "absent"], "No such file"),
        (["compress", "story.txt"], "A raw cache is"),
        (["compress", "story.safetensors", "-o", "no/folder"], "does not exist"),
        (["compress", "story.safetensors", "-o", "."], "is a folder"),
        (["compress", "story.safetensors", "-p", "psychic"], "no predictor"),
        (["decompress", "story.txt", "-o", "x"], "not a kvdelta frame"),
        (["inspect", "."], "Is a directory"),
        (["verify", "story.safetensors"], "not a kvdelta frame"),
        (["profile", "export", "0123456789"], "is missing"),
        (["profile", "import", "story.safetensors"], "not a kvdelta profile"),
        (["prefill", "story.txt", "-m", ".", "-o", "x"], "Cannot load"),
        (["plan", "-m", ".", "--bandwidth", "fast"], "not a bandwidth"),
    ],
)
def test_bad_input_is_named(run, raw, arguments, message):
    assert message in run(*arguments).error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nthé\r".encode(encoding))
    assert files.read_text(tmp_path / "text") == "café\nthé\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café!".encode("cp1252"), "not UTF-8"),
        (b"not text\0", "NUL"),
        ("no mark".encode("utf-16-le"), "Save it as UTF-8"),
        (b"", "no tokens"),
        (b"word " * 3000, "context of 2,048"),
    ],
)
def test_text_that_cannot_be_prefilled_is_named(run, zoo, tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    assert message in run("prefill", "text", "-m", zoo.folder("llama")).error


def test_names_in_files_stay_text(run, zoo):
    kv = zoo.cache(3)
    kv.producer = Producer("[red]\x1b[2J\nkind: forged", "0", "bf16")
    kv.save("odd")
    assert "[red]\\x1b[2J\\nkind: forged" in run("inspect", "odd").out


def test_calibrate_on_ones_own_text_and_list_it(run, zoo, tmp_path, new_home):
    new_home()
    (tmp_path / "mine.txt").write_text(PROSE, encoding="utf-8")
    made = run(
        "calibrate",
        "-m",
        zoo.folder("llama"),
        "--text",
        "mine.txt",
        "--tokens",
        2000,
        "--name",
        "mine",
        "--memory",
        0,
        "--json",
    ).json()
    (listed,) = run("profile", "list", "--json").json()
    assert (listed["digest"], listed["name"], listed["tokens"]) == (made["profile"], "mine", 2000)
    assert made["profile"][:12] in run("profile", "list").out


def test_demo(run, zoo, raw):
    assert run("demo", "-m", zoo.folder("llama"), "--tokens", 300).out.count("identical") == 4


@pytest.mark.parametrize("dtype", ["bf16", "fp8_e4m3"])
def test_bench_measures_every_method(run, zoo, raw, dtype):
    report = run("bench", "-m", zoo.folder("llama"), "--tokens", 256, "--repeats", 1, "--dtype", dtype, "--json").json()
    bits = {row["method"]: row["bits_per_value"] for row in report["rows"]}
    assert bits.keys() == {
        "prefill fp32",
        "prefill bf16",
        "plain copy",
        "fast",
        "layerwise",
        "static",
        "linear",
        "draft",
        "draft:128",
        "zstd",
        "zipnn",
        "pcodec",
    }
    assert bits["draft"] < bits["static"] < bits["plain copy"]


@pytest.mark.parametrize("arguments", [["gpu"], ["--device", "cuda"], ["gpu", "--device", "cuda"]])
def test_the_gpu_benchmark_has_two_spellings(run, monkeypatch, arguments):
    asked, report = [], Report("a device", "a model", rehearsal=False)
    monkeypatch.setattr("kvdelta.tools.gpu.run", lambda *given: asked.append(given[:4]) or report)
    assert run("bench", *arguments, "-p", "fast", "--tokens", 9, "--json").json()["device"] == "a device"
    assert asked == [(None, "cuda", ["fast"], [9])]
    assert "go after `gpu`" in run("bench", "--tokens", 9, "gpu").error


def test_plan_recommends_and_draws(run, zoo, raw, tmp_path):
    common = "plan", "-m", zoo.folder("llama"), "--context", 600, "-p", "linear"
    assert "store it raw" in run(*common, "--bandwidth", "1000TB/s", "--chart", "plan.png").out
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert (
        json.loads(run(*common, "--bandwidth", "1000TB/s", "--budget", "1kB", "--json").out)["recommended"] == "prefill"
    )


def test_help_does_not_import_torch():
    code = "import sys, kvdelta.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    assert "decompress" in kvdelta_command("--help").stdout
