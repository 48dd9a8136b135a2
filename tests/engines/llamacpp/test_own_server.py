"""`kvdelta eval` and `kvdelta store warm` with a llama-server's command."""

import signal
import subprocess
import sys
import warnings
from pathlib import Path

import ggufs
import huggingface_hub
import psutil
import pytest
import servers
import serving
import zoo
from gguf import GGMLQuantizationType
from serving import Chat, passage

from kvdelta.engines.llamacpp.own_server import OwnServer
from kvdelta.errors import EngineError
from kvdelta.io import files
from kvdelta.tools.evaluation import llamacpp, passages, scoring
from kvdelta.tools.evaluation.stores import ScratchStores

pytestmark = pytest.mark.engine

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def command(gguf, *flags, build="current"):
    return list(map(str, (servers.llama_server(build), "-m", gguf, "--offline", "--threads", 1, *flags)))


@pytest.fixture
def text(tmp_path):
    """The options for one passage of a short text, which the server is quick to tokenize."""
    (tmp_path / "text.txt").write_text(zoo.PROSE[-8000:], encoding="utf-8")
    return "--text", str(tmp_path / "text.txt"), "--windows", "1"


def left_behind():
    """The files of the data folder, but for the digests of GGUFs."""
    return [path for path in files.data_folder().rglob("*") if path.is_file() and "ggufs" not in path.parts]


@pytest.mark.parametrize(
    ("build_name", "kind", "flags"),
    [
        ("b9222", "plain", ("-ctk", "q8_0", "-ctv", "q8_0", "--port", 1, "--api-key", "secret")),
        ("b9222", "hybrid", ("-fa", "off")),
        ("current", "sliding", ()),
    ],
)
def test_eval_scores_each_rate_beside_the_servers_own_types(run, new_home, monkeypatch, text, build_name, kind, flags):
    new_home()
    monkeypatch.setattr(passages, "SCORED_TOKENS", 8)
    monkeypatch.setattr("kvdelta.tools.evaluation.run.TURNS", 3)
    # The shorter caches then lie within the first window, as they do with a real model's.
    monkeypatch.setitem(ggufs.KINDS["sliding"][1], "attention.sliding_window", 400)
    words = command(ggufs.tiny(kind, Path("m.gguf")), "-c", 768, *flags, build=build_name)
    outcome = run("eval", "--bits", 0.5, "--bits", 3, *text, "--facts", 1, "--json", "--", *words)
    report = outcome.json()
    rows = {row["method"]: row for row in report["rows"]}
    assert "takes about" in outcome.err and {row["context"] for row in rows.values()} == {640}
    assert rows["exact"]["kl"] == 0 < rows["q4_0"]["kl"] and rows["q4_0"]["bits_per_value"] < 6
    if kind == "plain":
        assert rows["exact"]["bits"] == 8.5 and "q8_0" not in rows and "exact cache is q8_0" in str(report["notes"])
    else:
        assert 0 < rows["q8_0"]["kl"] < rows["q4_0"]["kl"]
    for name in ("sequential@{}", "sequential@{}, 3 turns"):
        low, high = rows[name.format(0.5)], rows[name.format(3)]
        assert 0 < high["kl"] < low["kl"] and low["bits_per_value"] < high["bits_per_value"] < 8
    assert len(report["left_out"]) == 3 and not report["recommendation"]["flag"]
    assert not left_behind() and not [x for x in psutil.Process().children() if "llama" in x.name()]


def test_lossy_rows_that_the_server_computes_again_are_an_error(tmp_path):
    llamacpp.SlotCache(tmp_path / "exact", range(100), lossy=0).check_reused(0)
    with pytest.raises(EngineError, match="computed a restored context again"):
        llamacpp.SlotCache(tmp_path / "lossy", range(100), lossy=100).check_reused(90)


def test_a_servers_faults_are_named(run, new_home):
    new_home()
    gguf = ggufs.tiny("plain", Path("m.gguf"))
    error = run("eval", "--", *command("missing.gguf", build="b9222")).error
    assert "ended with status 1" in error and "missing.gguf" in error
    assert "a larger -c" in run("eval", "--context", 1024, "--", *command(gguf, "-c", 1024, build="b9222")).error
    assert not left_behind()


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("victim", ["eval", "server"])
def test_nothing_is_left_after_ctrl_c_or_the_servers_death(new_home, tmp_path, text, victim):
    new_home()
    words = command(ggufs.tiny("plain", tmp_path / "m.gguf"), build="b9222")
    with subprocess.Popen(
        [sys.executable, "-m", "kvdelta", "eval", *text, "--", *words], stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if b"takes about" in line)
        family = psutil.Process(process.pid).children(recursive=True)
        (server,) = (each for each in family if "llama-server" in each.name())
        process.send_signal(signal.SIGINT) if victim == "eval" else server.kill()
        said = process.stderr.read().decode()
    assert process.returncode and "Traceback" not in said and (victim == "eval" or "ended with status -9" in said)
    assert not any(each.is_running() for each in family) and not left_behind()


@pytest.mark.parametrize(
    ("build_name", "kind", "key"),
    [("b9222", "plain", "secret"), ("current", "hybrid", None), ("b9222", "sliding", None)],
)
def test_serve_reuses_a_warmed_and_pinned_system_prompt(run, new_home, build_name, kind, key):
    new_home()
    warnings.filterwarnings("always", "A file is passed over")
    gguf, flags = ggufs.tiny(kind, Path("m.gguf")), ("--api-key", f"other,{key}") if key else ()
    Path("prompt.txt").write_text(passage(0).strip() + "\n", encoding="utf-16", newline="\r\n")
    Path("long.txt").write_text(zoo.PROSE * 20, encoding="utf-8")
    warm = "store", "warm", "prompt.txt", "long.txt", "--role", "system", "--pin", "-s", "kv", "--json"
    words = command(gguf, *serving.FLAGS, *flags, build=build_name)
    first = run(*warm, "--", *words)
    assert "long.txt does not fit" in first.err and first.json()["new_tokens"] == first.json()["tokens"] * (
        1 + bool(key)
    )
    assert run(*warm, "--", *words).json()["new_tokens"] == 0
    assert [row["pinned"] for row in run("store", "ls", "-s", "kv", "--json").json()] == [True] * (1 + bool(key))
    with serving.proxied("kv", gguf, *flags, program=words[0]) as running:
        share, reply = Chat(0).say(running.url, key=key or "unused")
        _, fresh = Chat(0).say(running.url, key=key or "unused", cache_prompt=False)
    assert share > 0.95 and reply[1] == pytest.approx(fresh[1], abs=0.05)


def test_warm_needs_one_kind_of_model(run):
    for rest in ((), ("-m", "model.gguf"), ("--",)):
        assert "-- llama-server -m model.gguf" in run("store", "warm", "prompt.txt", *rest).error
    Path("prompt.txt").write_text("Be brief.")
    assert "leave out -p" in run("store", "warm", "prompt.txt", "-p", "linear", "--", "llama-server").error


@pytest.mark.real_model
def test_a_trained_model_fails_at_a_far_too_low_rate_and_on_another_texts_cache(new_home, monkeypatch, tmp_path):
    """Only the questions that the exact cache answers are asked again. The fit is cut short, to spare time."""
    new_home()
    monkeypatch.setattr("kvdelta.store.auto.status._FIRST_TOKENS", 256)
    monkeypatch.setattr("kvdelta.fitting.excerpts.FEWEST_TOKENS", 256)
    folder = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    gguf = ggufs.write(folder, tmp_path / "m.gguf", GGMLQuantizationType.Q4_0)
    with OwnServer.started(command(gguf, "-c", 1024, "-np", 1, "-fa", "off")) as server:
        engine = llamacpp.LlamaCppEngine(server)
        (ours,) = passages.of_text(engine, "prose", zoo.PROSE[-8000:], 896, 1, 16)
        exact, other = engine.prefill(ours.context), engine.prefill(next(passages.other_chats(engine, 512)))
        answered = [question for question in ours.questions if scoring.is_answered(engine, exact, question)]
        stores = ScratchStores(engine, server.folder)
        stores.fit(llamacpp.rate(4).codec, [other])
        low, high = (stores.at_once(llamacpp.rate(bits).codec, ours.context, exact)[0] for bits in (0.25, 4))
        right = [sum(scoring.is_answered(engine, cache, each) for each in answered) for cache in (other, low, high)]
    assert len(answered) >= 3 and right[0] == 0 and right[1] <= len(answered) / 3 < right[2]
