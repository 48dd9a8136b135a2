"""The llama-server that `kvdelta serve` starts: its command line, and keeping it running."""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import os
import re
import shutil
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvdelta.errors import EngineError, UsageError
from kvdelta.format.digests import file_digest
from kvdelta.io import files

_CHANGES_CACHE = re.compile(r"--(rope-|yarn-|control-vector|override-kv|grp-attn).*|-ga[nw]")
_VARIABLE_CHANGES_CACHE = re.compile(r"LLAMA_ARG_(ROPE|YARN|GRP_ATTN)_.*|LLAMA_ATTN_ROT_DISABLE")
_TAKEN_OVER = ("--host", "--port", "--slot-save-path", "--cache-ram", "-cram")  # Each has one value.
_UNSUPPORTED = ("--ssl-key-file", "--ssl-cert-file", "--api-prefix")
_STOP_SECONDS, _MOST_QUICK_EXITS = 10, 3
_PR_SET_PDEATHSIG = 1

_log = logging.getLogger(__name__)


def _flag(word: str) -> str:
    """llama.cpp reads `_` in a long flag as `-`."""
    return word.replace("_", "-") if word.startswith("--") else word


def _values(words: Sequence[str]) -> Iterator[str]:
    return itertools.takewhile(lambda word: not re.match(r"--?[a-z]", word), words)


def cache_settings(words: Sequence[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    """The flags and variables under which the same GGUF gives other rows. A file counts by its contents."""
    found = [f"{name}={value}" for name, value in environment.items() if _VARIABLE_CHANGES_CACHE.fullmatch(name)]
    for at, flag in enumerate(map(_flag, words)):
        if _CHANGES_CACHE.fullmatch(flag):
            items = (item for value in _values(words[at + 1 :]) for item in re.split("[,:]", value))
            found.append(" ".join([flag, *(file_digest(Path(x)) if files.is_file(x) else x for x in items)]))
    return tuple(sorted(found, key=lambda setting: setting.split()[0]))


@dataclass(frozen=True)
class Command:
    """A user's command line, without the flags that the proxy takes over."""

    words: list[str]
    taken: dict[str, str]

    @classmethod
    def parse(cls, given: Sequence[str]) -> "Command":
        if not shutil.which(given[0]):
            raise UsageError(
                f"{given[0]} is not a program on the PATH. Install llama.cpp, or give llama-server's path."
            )
        variables = {flag: f"LLAMA_ARG_{flag[2:].upper()}" for flag in ("--host", "--port")}
        words, rest = [], iter(given)
        taken = {flag: os.environ[name] for flag, name in variables.items() if os.environ.get(name)}
        for word in rest:
            if _flag(word) in _UNSUPPORTED:
                raise UsageError(f"kvdelta serve cannot pass on {word}. Set that up in a reverse proxy in front of it.")
            if _flag(word) in _TAKEN_OVER:
                taken[_flag(word)] = next(rest, "")
            elif _flag(word) != "--no-slots":
                words.append(word)
        return cls(words, taken)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Child:
    """It listens on loopback only. Its own cache of prompts is off, since that empties slots and ignores API keys."""

    def __init__(self, command: Command, slot_folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._words = [*command.words, "--host", "127.0.0.1", "--port", str(self._port), "--slots"]
        self._words += ["--slot-save-path", str(slot_folder), "--cache-ram", "0"]
        self._has_served = False

    def note_served(self) -> None:
        self._has_served = True

    async def run(self) -> None:
        """Until it is cancelled. A server that has served is started again if it dies."""
        attempts = 0
        while True:
            # In a session of its own, so that Ctrl-C reaches it only once its slots are saved.
            process = await asyncio.create_subprocess_exec(
                *self._words, stdin=asyncio.subprocess.DEVNULL, start_new_session=True, preexec_fn=_die_with_parent
            )
            try:
                status = await process.wait()
            finally:
                await _stop(process)
            attempts, self._has_served = _MOST_QUICK_EXITS if self._has_served else attempts - 1, False
            if attempts <= 0:
                raise EngineError(f"llama-server ended with status {status}. Its own output above says why.")
            _log.warning("llama-server ended with status %s, and is started again.", status)


async def _stop(process: asyncio.subprocess.Process) -> None:
    """With any servers that it started as a router."""
    with contextlib.suppress(ProcessLookupError, asyncio.TimeoutError):
        process.terminate()
        await asyncio.wait_for(process.wait(), _STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
