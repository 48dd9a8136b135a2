"""The llama-server that `kvdelta serve` starts: its command line, and starting and stopping it."""

import asyncio
import contextlib
import dataclasses
import os
import shutil
import socket
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvdelta.engines.llamacpp import options
from kvdelta.engines.llamacpp.options import Options
from kvdelta.engines.llamacpp.process import Process
from kvdelta.engines.llamacpp.proxy import guardian
from kvdelta.engines.llamacpp.proxy.guardian import Guardian
from kvdelta.errors import UsageError
from kvdelta.io import files

_TAKEN_OVER = ("host", "port", "slot-save-path", "cache-ram")  # Each has one value.
_UNSUPPORTED = ("ssl-key-file", "ssl-cert-file", "api-prefix")
_STOP_SECONDS, _POLL_SECONDS = 10, 0.02


@dataclass(frozen=True)
class Command:
    """The server's command, as the user typed it.

    Args:
        words: The command line, without the flags that the proxy takes over.
        options: All that the user gave, in flags, variables and config files.
    """

    words: list[str]
    options: Options

    @classmethod
    def parse(cls, given: Sequence[str]) -> "Command":
        if not shutil.which(given[0]):
            raise UsageError(
                f"{given[0]} is not a program on the PATH. Install llama.cpp, or give llama-server's path."
            )
        typed, words, rest = Options.read(given, os.environ, Path.cwd()), [], iter(given)
        for option in typed.given:
            if option.name in _UNSUPPORTED and any(option.values):
                raise UsageError(
                    f"kvdelta serve cannot pass on {option.spelling}. Set that up in a reverse proxy in front of it."
                )
        if (name := next((x for x in typed.values("api-key-file") if not files.is_file(x)), None)) is not None:
            raise UsageError(f"--api-key-file {name} is not a regular file. Name one, or set LLAMA_API_KEY.")
        for word in rest:
            name = options.name_of(word) if options.is_flag(word) else None
            if name in _TAKEN_OVER:
                next(rest, None)
            elif name != "no-slots":
                words.append(word)
        return cls(words, typed)


class Child:
    """The server's process, which listens on a private address.

    Args:
        socket_path: A Unix socket for it to listen on, in place of a port on loopback, which every user can reach.
    """

    def __init__(self, command: Command, slot_folder: Path, guard: Guardian, socket_path: Path | None) -> None:
        self.command, self._slot_folder, self._guard, self.socket = command, slot_folder, guard, socket_path
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._handles: list[psutil.Process] = []
        self._ready = 0.0

    @contextlib.asynccontextmanager
    async def running(self, has_own_cache: bool) -> AsyncIterator[asyncio.subprocess.Process]:
        """Start the server, and stop it afterwards with all that it started.

        Args:
            has_own_cache: Whether it keeps the cache of prompts that the user's command gives it.
        """
        words = [*self.command.words, "--host", str(self.socket or "127.0.0.1"), "--port", str(self._port), "--slots"]
        words += ["--slot-save-path", str(files.make_folder(self._slot_folder))]
        if size := self.command.options.value("cache-ram") if has_own_cache else "0":
            words += ["--cache-ram", size]
        if self.socket:
            self.socket.unlink(missing_ok=True)
        # In a session of its own, so that Ctrl-C reaches it only once its slots are saved.
        process = await asyncio.create_subprocess_exec(*words, stdin=asyncio.subprocess.DEVNULL, start_new_session=True)
        self._handles, self._ready = [], 0.0
        try:
            self._watch(process.pid)
            yield process
        finally:
            await self._stop(process)

    def _watch(self, pid: int) -> None:
        self._guard.watch(pid)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._handles.append(psutil.Process(pid))

    def note_ready(self) -> None:
        """Record that the model is loaded. A wrapper script may die before the server, so that is watched too."""
        self._ready = time.time()
        if process := self.find():
            self._watch(process.handle.pid)

    def find(self) -> Process | None:
        """Find the server itself, whose command a wrapper script may have changed."""
        among = guardian.family(self._handles)
        found = Process.listening(among, {str(self.socket)} if self.socket else {("127.0.0.1", self._port)})
        return found and dataclasses.replace(found, ready=self._ready)

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        family, deadline = guardian.family(self._handles), time.monotonic() + _STOP_SECONDS
        try:
            for handle in self._handles:
                with contextlib.suppress(psutil.Error):
                    handle.terminate()
            while any(map(_is_alive, self._handles)) and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            guardian.kill(family, process.pid)
            self._guard.watch(None)
        await process.wait()


def _is_alive(handle: psutil.Process) -> bool:
    try:
        return bool(handle.is_running() and handle.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
