"""Running `kvdelta serve` as a user does, for benchmarks and tests."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvdelta.engines.llamacpp.client import call
from kvdelta.errors import EngineError

_PATIENCE_SECONDS, _KEPT_LINES = 120, 100_000


@dataclass(frozen=True)
class Running:
    url: str
    process: subprocess.Popen[str]
    lines: deque[str]  # The latest lines that it has printed.

    @property
    def log(self) -> str:
        return "".join(self.lines.copy())

    def status(self, api_key: str | None = None) -> Any:
        return call(self.url, "/kvdelta/status", api_key=api_key)

    def wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            with contextlib.suppress(EngineError):
                if ready():
                    return
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise EngineError(f"kvdelta serve did not get ready. Check that llama-server runs.\n{self.log[-900:]}")
            time.sleep(0.05)


@contextlib.contextmanager
def serving(*arguments: object, env: Mapping[str, str] | None = None) -> Iterator[Running]:
    """Start `kvdelta serve` with these arguments, and yield once it is healthy. End it with SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "kvdelta", "serve", "--port", str(port), *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=env)
    running = Running(f"http://127.0.0.1:{port}", process, deque(maxlen=_KEPT_LINES))
    threading.Thread(target=running.lines.extend, args=[process.stdout], daemon=True).start()
    try:
        running.wait_until(lambda: call(running.url, "/health"))
        yield running
        process.terminate()
        process.wait(_PATIENCE_SECONDS)
    finally:
        process.kill()
        process.wait()
