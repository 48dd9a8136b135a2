"""`python -m benchmarks footprint`: what `kvdelta serve` costs in disk, in memory and in time, beside a bare server."""

import contextlib
import http.client
import os
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from kvdelta.engines.llamacpp.client import call
from kvdelta.errors import EngineError, UsageError
from kvdelta.io import files, scratch

_PROMPT_TOKENS, _PROMPTS = 1024, 6  # Enough for the store to fit a profile.
_POLL_SECONDS, _PATIENCE_SECONDS = 0.01, 900
_IDLE_SECONDS, _IDLE_CPU_SECONDS = 45, 0.5  # kvdelta is idle once it has used no more CPU than that in so long.


def run(gguf: Path, environment: Path, text: str, rounds: int) -> dict[str, float]:
    """Measure the kvdelta that is installed in `environment`. The starts are timed with a store that is in use."""
    if not (program := shutil.which("kvdelta", path=environment / "bin")):
        raise UsageError(f"{environment} has no bin/kvdelta. Make a virtual environment, and install kvdelta in it.")
    bare = ["llama-server", "-m", str(gguf), "--offline", "--host", "127.0.0.1", "-ctk", "q8_0", "-ctv", "q8_0"]
    commands = {"bare": bare, "kvdelta": [program, "serve", "--", *bare]}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with scratch.folder() as home:
        with _started(commands["kvdelta"], home) as (url, process):
            fresh = _megabytes(process)
            _converse(url, text)
            _wait_until_idle(process)
            used = _megabytes(process)
        for _ in range(rounds):
            for name, command in commands.items():
                began = time.perf_counter()
                with _started(command, home):
                    seconds[name].append(time.perf_counter() - began)
    return {
        "environment_mb": sum(512 * status.st_blocks for _, status in files.below(environment)) / 1e6,
        "idle_mb_after_start": fresh,
        "idle_mb_after_use": used,
        "bare_ready_seconds": statistics.median(seconds["bare"]),
        "ready_seconds": statistics.median(seconds["kvdelta"]),
        "times_later": statistics.median(a / b for a, b in zip(seconds["kvdelta"], seconds["bare"], strict=True)),
    }


@contextlib.contextmanager
def _started(command: list[str], home: Path) -> Iterator[tuple[str, psutil.Process]]:
    """Yield a server's URL and process as soon as `/health` says that it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["KVDELTA_HOME"] = str(home)
    with (
        (home / "log").open("wb") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=variables) as process,
    ):
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    said = (home / "log").read_bytes()[-600:].decode(errors="replace")
                    raise EngineError(f"{command[0]} did not get ready. Check that it runs the model.\n{said}")
                time.sleep(_POLL_SECONDS)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def _is_ready(port: int) -> bool:
    """`call` would cost enough CPU, at this rate, to delay what is being timed."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection, contextlib.suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.HTTPStatus.OK
    return False


def _converse(url: str, text: str) -> None:
    """Send several long prompts, and then each again."""
    needed = _PROMPTS * _PROMPT_TOKENS
    if len(tokens := call(url, "/tokenize", {"content": text[: 20 * needed]}, "tokens")) < needed:
        raise UsageError(f"The text has under {needed:,} tokens. Give a longer one.")
    for start in 2 * list(range(0, needed, _PROMPT_TOKENS)):
        call(url, "/completion", {"prompt": tokens[start : start + _PROMPT_TOKENS], "n_predict": 1})


def _ours(proxy: psutil.Process) -> list[psutil.Process]:
    """Return the proxy and all its descendants but the server."""
    return [proxy, *(each for each in proxy.children(recursive=True) if "llama-server" not in each.name())]


def _megabytes(proxy: psutil.Process) -> float:
    """Return the sum of resident sizes, which counts a library once for each process that has it."""
    return float(sum(each.memory_info().rss for each in _ours(proxy)) / 1e6)


def _wait_until_idle(proxy: psutil.Process) -> None:
    def work() -> float:
        return float(sum(sum(each.cpu_times()[:4]) for each in _ours(proxy)))  # With that of children that have ended.

    before, now = -float("inf"), work()
    while now - before > _IDLE_CPU_SECONDS:
        time.sleep(_IDLE_SECONDS)
        before, now = now, work()
