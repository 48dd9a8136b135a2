"""`kvdelta serve` and `kvdelta llamacpp`.

`KVDELTA_TEST_LLAMA` is a server's command with a tiny model, as a JSON list. `KVDELTA_TEST_SLOTS` is its slot folder.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import psutil
import pytest

import kvdelta
from kvdelta.engines.llamacpp.client import call
from kvdelta.errors import EngineError
from kvdelta.io import files

pytestmark = pytest.mark.skipif("KVDELTA_TEST_LLAMA" not in os.environ, reason="No llama-server was given.")

PROSE = (resources.files("kvdelta.fitting") / "text/prose.txt").read_text(encoding="utf-8")
# This joins a process's console, and sends a key to every other process on that, as a keyboard does: by running
# CtrlRoutine in a new thread of each. Wine 8's GenerateConsoleCtrlEvent cannot send Ctrl-Break.
PRESS = """
import ctypes, os, sys
kernel, (pid, key), members = ctypes.windll.kernel32, map(int, sys.argv[1:]), (ctypes.c_ulong * 64)()
kernel.FreeConsole()
assert kernel.AttachConsole(pid)
for each in set(members[: kernel.GetConsoleProcessList(members, 64)]) - {os.getpid()}:
    handle = kernel.OpenProcess(0x43A, False, each)
    assert kernel.CreateRemoteThread(handle, None, None, ctypes.windll.kernelbase.CtrlRoutine, key, 0, None)
"""


def llama():
    return [*json.loads(os.environ["KVDELTA_TEST_LLAMA"]), "--slot-save-path", os.environ["KVDELTA_TEST_SLOTS"]]


def passage(index):
    return f"{index}. {PROSE[index * 1500 :][:1500]}"


def ask(url, prompt):
    """Return how many tokens were reused, and the log-probabilities of the likeliest next ones."""
    reply = call(url, "/completion", {"prompt": prompt, "n_predict": 1, "n_probs": 5, "temperature": 0})
    listed = reply["completion_probabilities"][0]["top_logprobs"]
    return reply["timings"]["cache_n"], [each["logprob"] for each in listed]


def wait_until(ready):
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        with contextlib.suppress(EngineError):
            if ready():
                return
        time.sleep(0.2)
    pytest.fail("It did not happen in time.")


@contextlib.contextmanager
def running(before, after=()):
    """Start a server in a terminal of its own, with `--port` between these words. Yields its URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    apart = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {"start_new_session": True}
    with Path("log").open("wb") as log:
        words = [*before, "--port", str(port), *after]
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **apart)
    try:
        wait_until(lambda: process.poll() is not None or call(f"http://127.0.0.1:{port}", "/health"))
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.kill()
        process.wait()
        print(said := Path("log").read_text(errors="replace"))
    assert "Traceback" not in said and "not deleted" not in said


def serving(*options):
    for path in (files.cache_folder() / "prefill-rates").glob("*"):
        path.write_text("1")  # Otherwise a tiny model prefills sooner than it is restored.
    return running([sys.executable, "-m", "kvdelta", "serve", *options], ["--", *llama()])


def stop(process, key="Ctrl-C"):
    if sys.platform == "win32":
        subprocess.run([sys.executable, "-c", PRESS, str(process.pid), str(int(key == "Ctrl-Break"))], check=True)
    else:
        os.killpg(process.pid, signal.SIGINT)
    assert process.wait(180) == 0


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("key", ["Ctrl-C", "Ctrl-Break"] if sys.platform == "win32" else ["Ctrl-C"])
def test_a_conversation_resumes_after_a_clean_stop(key):
    with serving() as (url, process):
        assert ask(url, passage(0))[0] == 0
        ask(url, passage(1))
        wait_until(lambda: call(url, "/kvdelta/status")["store"]["tokens"])  # So the key meets the coder too.
        warm = ask(url, passage(2)) and ask(url, passage(2))
        stop(process, key)
    with serving() as (url, process):
        assert ask(url, passage(2)) == warm and warm[0] > 900
        stop(process, key)
    assert not list(Path(os.environ["KVDELTA_TEST_SLOTS"]).iterdir())


def test_a_killed_proxy_takes_its_processes_with_it():
    with serving("--store", "store") as (url, process):
        for index in range(2):
            ask(url, passage(index))
        family = psutil.Process(process.pid).children(recursive=True)
        assert any("--slot-save-path" in each.cmdline() for each in family)
    wait_until(lambda: all(map(has_ended, family)))
    for path in Path(os.environ["KVDELTA_TEST_SLOTS"]).iterdir():
        path.unlink()


def test_a_lossy_store_learns_and_resumes():
    with serving("--store", "store", "--bits", "2") as (url, process):
        for index in range(8):
            ask(url, passage(index))
        with kvdelta.Store("store") as store:
            wait_until(store.choices)
        for index in (8, 9):
            ask(url, passage(index))
        stop(process)
    with kvdelta.Store("store") as store:
        assert store.choices()[0].chosen.profile and {each.provenance for each in store.branches()} == {"lossy"}
    with serving("--store", "store", "--bits", "2") as (url, process):
        assert ask(url, passage(9))[0] > 900
        stop(process)


def test_the_commands_move_a_slot_to_another_server(run):
    where = "--slot-save-path", os.environ["KVDELTA_TEST_SLOTS"], "--namespace", "mine", "--json", "--url"
    with running(llama()) as (url, _):
        warm = ask(url, passage(1)) and ask(url, passage(1))
        assert run("llamacpp", "save", *where, url)["tokens"] > 900
    with running(llama()) as (url, _):
        assert run("llamacpp", "restore", "--prompt", passage(1), *where, url)["restored_tokens"] > 900
        assert ask(url, passage(1)) == warm


with_own_folder = pytest.mark.skipif(sys.platform == "win32", reason="The stand-in's server keeps one slot folder.")


@with_own_folder
def test_eval_scores_a_rate(run):
    options = "--bits", 2, "--context", 128, "--windows", 1, "--facts", 0, "--json"
    report = run("eval", *options, "--", *llama(), "--ctx-size", 768)
    rows = {row["method"]: row for row in report["rows"]}
    assert rows["exact"]["kl"] == 0 < rows["sequential@2"]["kl"] and "q4_0" in rows


@with_own_folder
def test_a_warmed_text_is_reused(run):
    Path("prompt.txt").write_text(passage(3), encoding="utf-8")
    assert run("store", "warm", "prompt.txt", "--pin", "--json", "--", *llama())["new_tokens"] > 900
    with serving() as (url, process):
        assert ask(url, passage(3) + " Go on.")[0] > 900
        stop(process)
