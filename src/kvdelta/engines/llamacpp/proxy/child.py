"""The llama-server that kvdelta starts: its command line, and starting and stopping it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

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
                    f"kvdelta cannot pass on {option.spelling}. Set that up in a reverse proxy in front of it."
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
        guard: What kills it if the proxy is killed. Windows needs none.
        socket_path: A Unix socket for it to listen on, in place of a port on loopback, which every user can reach.
        log: A file for its output, in place of this process's own streams.

    Attributes:
        has_own_cache: Whether it starts with the cache of prompts that the user's command gives it.
    """

    def __init__(
        self,
        command: Command,
        slot_folder: Path,
        guard: Guardian | None,
        socket_path: Path | None,
        log: Path | None = None,
    ) -> None:
        self.command, self._slot_folder, self._guard, self.socket = command, slot_folder, guard, socket_path
        self._log = log
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        key = hashlib.sha256(json.dumps([str(Path.cwd()), command.words]).encode()).hexdigest()[:32]
        self._note = files.cache_folder() / "own-caches" / key
        self.has_own_cache = files.is_file(self._note)
        self._process: subprocess.Popen[bytes] | None = None
        self._handles: list[psutil.Process] = []
        self._descendants: list[psutil.Process] = []
        self._ready = 0.0

    def switch_own_cache(self) -> None:
        """Turn its own cache on or off from its next start. A note tells later runs of the same command."""
        self.has_own_cache = not self.has_own_cache
        with files.reporting("write", self._note):
            files.make_folder(self._note.parent)
            self._note.touch() if self.has_own_cache else self._note.unlink(missing_ok=True)

    def start(self) -> subprocess.Popen[bytes]:
        """Start the server, unless that has been done since the last `kill`, and return its process."""
        if self._process:
            return self._process
        words = [*self.command.words, "--host", str(self.socket or "127.0.0.1"), "--port", str(self._port), "--slots"]
        words += ["--slot-save-path", str(files.make_folder(self._slot_folder))]
        if size := self.command.options.value("cache-ram") if self.has_own_cache else "0":
            words += ["--cache-ram", size]
        if self.socket:
            self.socket.unlink(missing_ok=True)
        try:
            with self._log.open("wb") if self._log else contextlib.nullcontext() as log:
                self._process = process = _start_apart(words, log)
        except OSError as error:
            raise UsageError(
                f"Cannot start {words[0]}: {error.strerror}. Name a program that is built for this machine, "
                "or a script whose first line names its interpreter."
            ) from error
        self._handles, self._descendants, self._ready = [], [], 0.0
        self._watch(process.pid)
        return process

    def _watch(self, pid: int) -> None:
        if self._guard:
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

    def ask_to_end(self) -> None:
        """Tell the server to end, and wait a while for that. Follow this with `kill`."""
        handles, deadline = set(self._handles), time.monotonic() + _STOP_SECONDS
        self._descendants = guardian.family(handles)  # They cannot be found once their parents have ended.
        for handle in handles:
            with contextlib.suppress(psutil.Error):
                handle.terminate()
        while any(map(_is_alive, handles)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        """Kill whatever is left of the server and of all that it started."""
        if self._process:
            guardian.kill([*self._handles, *self._descendants], self._process.pid)
            if self._guard:
                self._guard.watch(None)
            self._process.wait()
        self._process, self._handles = None, []


def _start_apart(words: list[str], log: BinaryIO | None) -> subprocess.Popen[bytes]:
    """Start a program that Ctrl-C does not reach, since it must run until its slots are saved."""
    if sys.platform != "win32":
        return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    # Ctrl-Break reaches every process on a console, so it gets a hidden one of its own, and its output is relayed.
    process = subprocess.Popen(
        [shutil.which(words[0]) or words[0], *words[1:]],  # Windows itself would not find a script by its bare name.
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=log or subprocess.PIPE,
        stderr=log or subprocess.PIPE,
        creationflags=subprocess.CREATE_NO_WINDOW,
    )
    for pipe, stream in () if log else ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
        threading.Thread(target=_relay, args=(pipe, stream.fileno()), daemon=True).start()
    return process


def _relay(pipe: BinaryIO, descriptor: int) -> None:
    """The server would stall on a full pipe, so what cannot be written is dropped."""
    with pipe, open(descriptor, "wb", buffering=0, closefd=False) as stream:
        while data := pipe.read(1 << 14):
            with contextlib.suppress(OSError):
                stream.write(data)


def _is_alive(handle: psutil.Process) -> bool:
    try:
        return bool(handle.is_running() and handle.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
