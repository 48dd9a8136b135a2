"""The commands of a base install. They run in a process of their own, since this one has imported torch."""

import json
import subprocess
import sys

import ggufs
import pytest
from goldens import GOLDEN, LATER, raw_path
from stores import cache

from kvdelta import Store

PROGRAM = """
import json, sys

heavy, absent, commands = ("torch", "transformers", "huggingface_hub"), *json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(heavy if absent else ()))  # Importing a module that is None fails.
from kvdelta import cli
from kvdelta.engines.llamacpp import python_cache, server, warming
from kvdelta.tools import charts
from kvdelta.tools.evaluation import llamacpp, run
from kvdelta.engines.llamacpp.proxy import app

for command in commands:
    sys.argv[1:] = command
    try:
        cli.main()
    except SystemExit as stopped:
        print("Ended with", stopped.code, "having imported", [name for name in heavy if sys.modules.get(name)])
"""


def run_apart(folder, commands, *, absent):
    given = json.dumps([absent, [list(map(str, command)) for command in commands]])
    done = subprocess.run([sys.executable, "-c", PROGRAM, given], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("Ended with")], done.stderr


@pytest.mark.parametrize("absent", [True, False], ids=["absent", "installed"])
def test_the_light_commands_do_without_torch(zoo, tmp_path, absent):
    Store(tmp_path / "kv").put(cache(range(300), state=True))
    gguf = ggufs.write(zoo.folder("llama"), tmp_path / "m.gguf")
    commands = [
        ("compress", GOLDEN / "slot.bin", "-o", "old.kvd"),
        ("verify", "old.kvd", "--against", GOLDEN / "slot.bin"),
        ("compress", LATER / "slot.bin", "-o", "slot.kvd"),
        ("decompress", "slot.kvd"),
        ("compress", raw_path("bf16"), "-o", "raw.kvd", *(() if absent else ("-p", "fast"))),
        ("verify", "raw.kvd", "--against", raw_path("bf16")),
        ("inspect", "raw.kvd"),
        ("inspect", raw_path("bf16")),
        ("profile", "list"),
        ("doctor", "-s", "kv"),
        ("store", "copy", "kv", "other"),
        ("store", "ls", "--text", "-s", "other"),
        *(("store", verb, "-s", "other") for verb in ("tree", "stats", "verify", "gc")),
        ("plan", "-m", gguf, "--memory", "1GB"),
        ("plan", "-m", gguf, "--bandwidth", "1GB/s", "-p", "fast", "-p", "layerwise"),
    ]
    ends, errors = run_apart(tmp_path, commands, absent=absent)
    assert ends == ["Ended with 0 having imported []"] * len(commands), errors
    assert (tmp_path / "slot.bin").read_bytes() == (LATER / "slot.bin").read_bytes()


def test_other_commands_name_the_extra(tmp_path):
    commands = [
        ("demo",),
        ("bench",),
        ("eval",),
        ("chat", "-m", "model"),
        ("calibrate", "-m", "model"),
        ("prefill", "text", "-m", "model"),
        ("plan", "-m", "model", "--memory", "1GB"),
        ("compress", raw_path("bf16"), "-o", "raw.kvd", "-m", "model"),
    ]
    ends, errors = run_apart(tmp_path, commands, absent=True)
    assert ends == ["Ended with 1 having imported []"] * len(commands)
    assert [line.count("[transformers]") for line in errors.splitlines()] == [1] * len(commands), errors
