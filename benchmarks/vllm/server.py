"""vLLM's API server on loopback, and a client that times each token."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

from benchmarks.vllm.engine import OFFLINE, failure
from kvdelta.errors import EngineError

_TIMEOUT = 1200.0


class Reply(NamedTuple):
    sent: float
    times: list[float]  # When each token arrived.
    tokens: list[int]
    logprobs: list[float]
    reused: int


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Server(NamedTuple):
    url: str
    process: "subprocess.Popen[bytes]"

    def post(self, path: str, body: Any = None) -> str:
        return httpx2.post(self.url + path, json=body, timeout=_TIMEOUT, trust_env=False).raise_for_status().text

    def metric(self, name: str) -> float:
        text = httpx2.get(f"{self.url}/metrics", timeout=_TIMEOUT, trust_env=False).text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))

    def events(self, prompt: Sequence[int], new: int) -> Iterator[dict[str, Any]]:
        """Yield the events of a streamed completion. Closing the generator aborts the request."""
        body = {"prompt": list(prompt), "max_tokens": new, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        with httpx2.stream("POST", f"{self.url}/v1/completions", json=body, timeout=_TIMEOUT, trust_env=False) as reply:
            for line in reply.iter_lines():
                if (data := line.removeprefix("data: ")).startswith("{"):
                    if "error" in (event := json.loads(data)):
                        raise EngineError(f"vLLM failed a request: {event['error']}")
                    yield event

    def complete(self, prompt: Sequence[int], new: int) -> Reply:
        reply = Reply(time.perf_counter(), [], [], [], 0)
        for event in self.events(prompt, new):
            for choice in event["choices"]:
                reply.times.extend([time.perf_counter()] * len(choice["token_ids"]))
                reply.tokens.extend(choice["token_ids"])
                reply.logprobs.extend(choice["logprobs"]["token_logprobs"])
            if details := (event.get("usage") or {}).get("prompt_tokens_details"):
                reply = reply._replace(reused=details["cached_tokens"])
        return reply


@contextlib.contextmanager
def serving(log: Path, options: Mapping[str, Any], environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Start vLLM's server with its development routes. `options` are named as the offline engine's arguments."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--enforce-eager", "--enable-prompt-tokens-details", "--gpu-memory-utilization", "0.1"]
    for name, value in options.items():
        command += [f"--{name.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value)]
    variables = {**os.environ, **OFFLINE, "VLLM_SERVER_DEV_MODE": "1", **(environment or {})}
    with log.open("w") as file, subprocess.Popen(command, env=variables, stdout=file, stderr=file) as process:
        try:
            while "startup complete" not in (said := log.read_text(errors="replace")):
                if process.poll() is not None:
                    raise failure(said)
                time.sleep(0.2)
            yield Server(f"http://127.0.0.1:{port}", process)
        finally:
            process.terminate()
