"""Stores, codecs and caches across forks, copies and spawned workers, and what killed processes leave."""

import copy
import errno
import fcntl
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from stores import lengths
from support import threads

from kvdelta import Codec, Store, UsageError
from kvdelta.engines.llamacpp.proxy.child import Command
from kvdelta.engines.llamacpp.proxy.guardian import Guardian
from kvdelta.engines.llamacpp.proxy.launch import Settings, launched
from kvdelta.io import files, scratch
from kvdelta.io.mapped import Maps

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def finish(process):
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("inherited", [False, True])
def test_a_childs_puts_stay_when_its_parent_closes_the_store(zoo, talk, tmp_path, inherited):
    caches, parent, turn = [talk(0, 20 + i, i) for i in range(3)], Store(tmp_path, zoo.codec("static")), FORK.Barrier(2)
    parent.put(caches[0])

    def child():
        store = parent if inherited else Store(tmp_path, parent.codec)
        for kv in caches[1:]:
            store.put(kv)
            turn.wait(60), turn.wait(60)

    (process := FORK.Process(target=child)).start()
    for _ in caches[1:]:
        turn.wait(60)
        parent.stats(), parent.close()
        turn.wait(60)
    finish(process)
    assert lengths(parent, *caches) == [20, 21, 22]


@pytest.mark.parametrize("location", ["folder", "redis", "s3"], indirect=True)
def test_a_child_saves_in_the_background_while_its_parents_saves_are_stuck(zoo, talk, location, monkeypatch):
    store, gate, ours, theirs = (
        Store(location, zoo.codec("linear")),
        threading.Event(),
        talk(0, 20, 0),
        talk(300, 300, 1),
    )
    upload, parent = store._runtime.storage.backend.upload, os.getpid()
    monkeypatch.setattr(
        store._runtime.storage.backend, "upload", lambda *a: (os.getpid() != parent or gate.wait(60), upload(*a))
    )

    def child():
        store.put_later(theirs)
        store.flush()
        assert store.get(theirs.tokens).same_bits(theirs)

    with threads(2):
        store.codec.compress(theirs)  # This starts OpenMP's workers, which the child does not have.
        store.put_later(ours)
        (process := FORK.Process(target=child)).start()
        finish(process)
    gate.set(), store.flush()
    assert lengths(store, ours, theirs) == [20, 600]


def restore_and_put(store, codec, kv):
    return store.put(kv).tokens, codec.decompress(codec.compress(kv)).same_bits(kv)


@pytest.mark.slow
def test_a_spawned_worker_takes_a_store_a_codec_and_a_restored_cache(zoo, talk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, loaded = Store("store", zoo.codec("linear"), "1GB", "team"), Codec.from_model(zoo.model(), "static")
    kv = loaded.decompress(loaded.compress(talk(300, 0, 0)))
    monkeypatch.chdir("/")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(restore_and_put, (store, loaded, kv)) == (300, True)
    assert store.get(kv.tokens).same_bits(kv) and Store(tmp_path / "store").stats().max_bytes == 10**9


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
@pytest.mark.parametrize(("rung", "dtype"), [("linear@2", torch.bfloat16), ("draft", torch.float8_e4m3fn)])
def test_copies_work_as_their_originals_do(zoo, duplicate, rung, dtype):
    codec = zoo.codec(rung)
    kv = codec.decompress(blob := codec.compress(zoo.cache(300, dtype=dtype)))
    assert duplicate(codec).compress(duplicate(kv)) == blob
    assert duplicate(kv.to_transformers()).get_seq_length() == 300 and len(pickle.dumps(kv)) < 1.5 * kv.nbytes


def test_a_memory_store_is_shared_by_its_copies_and_cannot_leave_its_process(zoo, talk):
    store, kv = Store("memory://", zoo.codec("static")), talk(9, 0, 0)
    copy.deepcopy(store).put(kv)
    assert lengths(store, kv) == [9]
    with pytest.raises(UsageError, match="Use a folder"):
        pickle.dumps(store)


def test_a_killed_processes_scratch_folder_is_cleared_and_a_live_ones_is_not(tmp_path):
    program = (
        "import sys, pathlib; from kvdelta.io import files\n"
        "with files.atomic_path(pathlib.Path(sys.argv[1]), False): print(flush=True); sys.stdin.read()"
    )
    theirs = [tmp_path / name for name in (".kvdelta-settings", ".kvdelta-000000000000.lock", "notes.scratch")]
    for path in [*theirs, old := tmp_path / ".kvdelta-111111111111.lock"]:
        path.touch()
    for path in (old, theirs[0]):
        os.utime(path, (0, 0))
    command = [sys.executable, "-c", program, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        scratch.clear(tmp_path)
        assert len(list(tmp_path.glob(".kvdelta-*.scratch"))) == 1
        process.kill()
    files.write_bytes(tmp_path / "out", b"", overwrite=False)
    assert sorted(tmp_path.iterdir()) == sorted([*theirs, tmp_path / "out"])


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_live_scratch_folder_survives_on_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with scratch.folder(tmp_path) as folder:
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 3600))
        scratch.clear(tmp_path)
        assert folder.is_dir() and folder.stat().st_mode & 0o777 == 0o700
        if code == errno.ENOLCK:  # With ENOSYS, filelock records the holder's process id, and age does not matter.
            os.utime(folder, (0, 0))
            scratch.clear(tmp_path)
            assert not folder.exists()
    assert not list(tmp_path.iterdir())


def test_a_hangup_leaves_nothing(tmp_path):
    program = "from kvdelta import cli; from kvdelta.io import files; cli.main = lambda: wait(); cli.run()"
    wait = "def wait():\n with files.atomic_path(files.expanded('out'), False): print(flush=True); input()\n"
    with subprocess.Popen(
        [sys.executable, "-c", wait + program],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 128 + signal.SIGHUP and not list(tmp_path.iterdir())


def test_the_guardian_imports_nothing_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [each for each in sys.path if each not in ("", ".")])
    (tmp_path / "psutil.py").write_text("raise SystemExit")
    (left := tmp_path / "left").mkdir()
    guardian = Guardian()
    guardian.watch(left)
    guardian.close()
    assert not left.exists()


def test_a_server_that_cannot_be_started_is_named(tmp_path):
    (script := tmp_path / "server.sh").write_bytes(b"#!/bin/sh\r\nllama-server\r\n")
    script.chmod(0o700)
    settings = Settings(Command.parse([str(script)]), ["127.0.0.1"], 0, "store")
    with pytest.raises(UsageError, match=r"Cannot start .*server\.sh"), launched(settings):
        pass


def test_a_file_larger_than_memory_is_mapped_and_never_written_to(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    with (path := tmp_path / "sparse").open("wb") as file:
        file.truncate(size)
    Maps().read(path)[-1] = 1
    assert Maps().read(path)[size - 1] == 0
    path.unlink()
