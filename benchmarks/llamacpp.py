"""`python -m benchmarks llamacpp-restart`: a prompt's slot across a restart of a real llama-server."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvdelta.engines.llamacpp.client import call
from kvdelta.engines.llamacpp.server import LlamaServer
from kvdelta.errors import EngineError
from kvdelta.io import files, scratch
from kvdelta.kernels import threads
from kvdelta.store import Store

_NEW_TOKENS, _START_SECONDS = 16, 600


def complete(url: str, prompt: str | Sequence[int], new: int = _NEW_TOKENS, slot: int = 0) -> Any:
    """Ask llama-server for `new` greedy tokens, and return its reply."""
    greedy = {"temperature": 0, "ignore_eos": True, "return_tokens": True}
    return call(url, "/completion", {"prompt": prompt, "n_predict": new, "id_slot": slot, **greedy})


@contextlib.contextmanager
def serving(gguf: Path, slot_folder: Path, *flags: str) -> Iterator[str]:
    """Start a llama-server on loopback that has no cache but its slots, and yield its URL."""
    if not (program := shutil.which("llama-server")):
        raise EngineError("llama-server is not on the PATH. Install llama.cpp.")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [program, "-m", str(gguf), "--host", "127.0.0.1", "--port", str(port), "--offline", "--cache-ram", "0"]
    command += ["--slot-save-path", str(slot_folder), "--threads", str(threads.count()), *flags]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read()[-600:].decode(errors="replace")
                    raise EngineError(f"llama-server did not start. Check that it runs {gguf}.\n{said}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _healthy(url: str) -> bool:
    with contextlib.suppress(EngineError):
        return bool(call(url, "/health"))
    return False


def run(gguf: Path, name: str, rung: str, text: Path | None, tokens: int, kept: Path | None) -> dict[str, float | bool]:
    """Save a prompt's slot, restart the server and restore it. If `kept` is given, copy the slot file there."""
    from kvdelta.models.model import (
        Model,  # These bring torch, which the benchmarks that only start servers do without.
    )
    from kvdelta.tools import rungs, texts

    prompt, codec = texts.windows(Model(name), text, tokens, 1)[0].tolist(), rungs.open_codec(name, rung)
    flags = ["--ctx-size", str(tokens + 2 * _NEW_TOKENS), "--parallel", "1", "--flash-attn", "on"]
    with scratch.folder() as folder, Store(folder / "store", codec) as store:
        with serving(gguf, folder, *flags) as url:
            _, cold_seconds = _timed_first_token(url, prompt)
            saved = LlamaServer(url, folder).save(store)
            if kept:
                call(url, "/slots/0?action=save", {"filename": "slot.bin"})
                with files.atomic_path(kept, overwrite=True) as temporary:
                    shutil.copyfile(folder / "slot.bin", temporary)
            own = complete(url, prompt)
        with serving(gguf, folder, *flags) as url:
            began = time.perf_counter()
            LlamaServer(url, folder).restore(store, prompt)
            restore_seconds = time.perf_counter() - began
            first, first_seconds = _timed_first_token(url, prompt)
            resumed = complete(url, prompt)
    return {
        "prompt_tokens": tokens,
        "reused_tokens": first["timings"]["cache_n"],
        "same_text_as_warm_cache": resumed["tokens"] == own["tokens"],
        "stored_bytes": saved.new_bytes,
        "cold_first_token_seconds": cold_seconds,
        "resumed_first_token_seconds": restore_seconds + first_seconds,
        "speedup": cold_seconds / (restore_seconds + first_seconds),
    }


def _timed_first_token(url: str, prompt: Sequence[int]) -> tuple[Any, float]:
    began = time.perf_counter()
    return complete(url, prompt, 1), time.perf_counter() - began
