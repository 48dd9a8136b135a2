"""What `kvdelta serve` does when clients leave, when it is killed, and when files change under it."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import ggufs
import httpx2
import psutil
import pytest
import servers
import serving
from serving import Chat, assume_slow_prefills, bare, first_token, passage, proxied

import kvdelta
from benchmarks import proxy
from kvdelta.engines.llamacpp.client import call

pytestmark = pytest.mark.engine


@pytest.fixture
def gguf(tmp_path):
    return ggufs.tiny("plain", tmp_path / "m.gguf")


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_client_that_leaves_stops_its_prefill_and_its_reply(build, tmp_path, kind):
    """Neither request could end within the test's patience, so the slot is free only if each was stopped."""
    gguf, long = ggufs.tiny(kind, tmp_path / "m.gguf", context=1 << 19), 500_000
    with proxied(tmp_path / "store", gguf, "-c", 1 << 19, "-b", 128, "-ub", 128) as running:
        for asked in ({"prompt": [5] * long, "n_predict": 1}, {"prompt": "Hi", "n_predict": long, "ignore_eos": True}):
            with pytest.raises(httpx2.ReadTimeout):
                httpx2.post(f"{running.url}/completion", json=asked, timeout=httpx2.Timeout(60, read=2))
            assert httpx2.post(f"{running.url}/completion", json={"prompt": "?", "n_predict": 1}, timeout=60).is_success


def test_a_reply_that_outlives_its_client_holds_up_nothing(tmp_path):
    gguf = ggufs.tiny("plain", tmp_path / "m.gguf", context=1 << 19)
    asked = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "stream": True}
    with proxied(tmp_path / "store", gguf, "-c", 1 << 19, "-np", 2, program=servers.llama_server("current")) as running:
        headers = {"X-Conversation-Id": "mine"}
        with httpx2.stream("POST", f"{running.url}/v1/chat/completions", json=asked, headers=headers) as reply:
            next(reply.iter_lines())
        assert call(running.url, "/v1/streams/lookup", {"conversation_ids": ["mine"]})
        for index in range(2):
            Chat(index).say(running.url)
        assert any(slot["is_processing"] for slot in call(running.url, "/slots"))
        httpx2.delete(f"{running.url}/v1/stream", params={"conv_id": "mine"})


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_proxy_even_behind_a_wrapper(gguf, tmp_path, how):
    wrapper = "sh", "-c", 'setsid "$@"; echo ended', "sh", servers.llama_server("current"), "-m", gguf, "--offline"
    (folder := tmp_path / "slots").mkdir()
    with proxy.serving("--store", tmp_path / "store", "--", *wrapper, "--slot-save-path", folder, "-np", 1) as running:
        for index in range(2):
            Chat(index).say(running.url)
        in_memory = [path.resolve() for path in folder.iterdir() if path.is_symlink()]
        family = psutil.Process(running.process.pid).children(recursive=True)
        running.process.send_signal(how)
        running.process.wait()
    survivors = psutil.wait_procs(family, 30)[1]
    assert not [each for each in survivors if each.status() != psutil.STATUS_ZOMBIE]
    assert bool(in_memory) == Path("/dev/shm").is_dir() and not any(path.exists() for path in in_memory)


def test_a_wiped_cache_folder_mends_itself(build, gguf, tmp_path, new_home):
    new_home("home")
    command = "--", "llama-server", "-m", gguf, "--offline", "-np", 1
    with proxy.serving(*command) as running:
        for index in range(2):
            first_token(running.url, passage(index))
        running.wait_until(lambda: running.status()["store"]["tokens"] and not running.status()["waiting"])
        shutil.rmtree(tmp_path / "home" / "cache")
        for index in (2, 3, 0):
            first_token(running.url, passage(index))
        assert first_token(running.url, passage(2))[0] > 900
    assume_slow_prefills()
    with proxy.serving(*command) as running:
        assert first_token(running.url, passage(3))[0] > 900


@pytest.mark.parametrize("how", ["replaced", "overwritten"])
def test_a_gguf_that_changes_under_the_server_never_gives_its_key_to_other_rows(build, gguf, tmp_path, how):
    update = ggufs.tiny("plain", tmp_path / "update.gguf", 1)
    shutil.copy(gguf, original := tmp_path / "original.gguf")
    with proxied(tmp_path / "store", gguf) as running:
        first_token(running.url, "Hello")
        if how == "replaced":
            shutil.copy(update, tmp_path / "download").replace(gguf)
        else:
            with gguf.open("r+b") as file:
                file.write(update.read_bytes())
        first_token(running.url, passage(1))
    with proxied(tmp_path / "store", update if how == "replaced" else original) as running:
        assert first_token(running.url, passage(1))[0] == 0


def test_options_from_a_wrapper_or_a_config_file_are_in_the_key(gguf, tmp_path, monkeypatch):
    def reused(script):
        command = "sh", "-c", script, "sh", servers.llama_server("current"), "-m", gguf, "--offline"
        with proxy.serving("--store", tmp_path / "store", "--", *command) as running:
            count = first_token(running.url, passage(1))[0]
        assume_slow_prefills()
        return count

    (config := tmp_path / "llama.cpp" / "config.ini").parent.mkdir()
    config.write_text("[*]\nrope-freq-base = 700\n")
    scripts = ['"$@"', '"$@" --rope-freq-base 500', f'XDG_CONFIG_HOME={tmp_path} "$@"', '"$@" --rope-freq-base 500']
    assert [reused(script) > 900 for script in scripts] == [False, False, False, True]


def test_what_a_running_server_s_slots_held_is_kept(build, gguf, tmp_path):
    front = "--store", tmp_path / "store", "--slot-save-path", tmp_path / "slots", "--url"
    with bare(gguf, tmp_path / "slots") as url:
        first_token(url, passage(1))
        with proxy.serving(*front, url) as running:
            first_token(running.url, passage(2))
    assert kvdelta.Store(tmp_path / "store").stats().conversations == 2
    with bare(gguf, tmp_path / "slots", "--context-shift") as url:
        first_token(url, passage(3))
        with proxy.serving(*front, url) as running:
            first_token(running.url, passage(4))
        (kept,) = (tmp_path / "slots").iterdir()
        call(url, "/slots/0?action=restore", {"filename": kept.name})
        assert first_token(url, passage(3))[0] > 900 and str(kept) in running.log


def test_the_last_line_at_start_up_says_where_and_what(build, gguf, tmp_path):
    with proxied(tmp_path / "store", gguf, options=("--max-bytes", "2GB")) as running:
        running.wait_until(lambda: "kvdelta: Listening" in running.log)
        last = running.lines[-1]
    assert all(part in last for part in (running.url, str(tmp_path / "store"), "cap 2", "rung auto"))


def test_a_store_that_keeps_nothing_says_so(gguf, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("a")
    current = servers.llama_server("current")
    with proxied(tmp_path / "notes", gguf, program=current) as running:
        running.wait_until(lambda: running.status()["problems"])
        assert running.status()["problems"][0] in running.log and Chat(1).say(running.url)
    assert os.listdir(tmp_path / "notes") == ["a.txt"]  # noqa: PTH208
    wide = "-ctk", "f32", "-ctv", "f32"
    with proxied(tmp_path / "store", gguf, *wide, options=("--max-bytes", "150kB"), program=current) as running:
        for index in range(2):
            Chat(index).say(running.url)
        running.wait_until(lambda: running.status()["problems"])
        assert "--max-bytes" in running.status()["problems"][0] and "--max-bytes" in running.log


def test_clients_that_leave_while_their_slots_are_prepared_hold_up_nobody(gguf, tmp_path):
    flags = "-np", 4, "-kvu"
    with proxied(tmp_path / "store", gguf, *flags, program=servers.llama_server("current")) as running:
        for index in range(40):
            with contextlib.suppress(httpx2.ReadTimeout):
                patience = httpx2.Timeout(60, read=0.001 * (1 + index % 20))
                httpx2.post(f"{running.url}/completion", json={"prompt": passage(index % 7)}, timeout=patience)
            asked = {"prompt": passage(index % 5), "n_predict": 1, "max_tokens": 4000}
            assert httpx2.post(f"{running.url}/completion", json=asked, timeout=60).is_success


@pytest.mark.parametrize("placed_by_server", [False, True])
def test_a_file_that_a_client_restores_is_never_stored(gguf, tmp_path, placed_by_server):
    other, current = ggufs.tiny("plain", tmp_path / "other.gguf", 1), servers.llama_server("current")
    with serving.running(current, "-m", other, *serving.FLAGS, "--slot-save-path", tmp_path) as server:
        first_token(server.url, passage(1))
        call(server.url, "/slots/0?action=save", {"filename": "other.bin"})
    with proxied(tmp_path / "store", gguf, "--slot-save-path", tmp_path, program=current) as running:
        first_token(running.url, "Hi")
        call(running.url, "/slots/0?action=restore", {"filename": "other.bin"})
        assert first_token(running.url, passage(1) + " More.")[0] > 900
        if placed_by_server:
            call(running.url, "/completion", {"prompt": [passage(1) + f" {x}." for x in "AB"], "n_predict": 1})
            assert first_token(running.url, passage(1) + " Again.")[0] > 900
    assert kvdelta.Store(tmp_path / "store").stats().stored_tokens < 10


def test_a_server_that_has_slept_resumes(gguf, tmp_path):
    with proxied(
        tmp_path / "store", gguf, "--sleep-idle-seconds", 4, program=servers.llama_server("current")
    ) as running:
        first_token(running.url, passage(1))
        running.wait_until(lambda: call(running.url, "/props", None, "is_sleeping"))
        assert first_token(running.url, passage(1) + " More.")[0] > 900
