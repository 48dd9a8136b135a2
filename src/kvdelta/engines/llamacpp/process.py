"""The process of a llama-server on this machine. Its routes tell neither its options nor which files it loaded."""

import contextlib
import ipaddress
import os
import re
import socket
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from kvdelta.engines.llamacpp import options
from kvdelta.engines.llamacpp.options import Options
from kvdelta.errors import EngineError
from kvdelta.io import files

_CLOCK_TICK = 0.02  # The system rounds a process's start down to a tick of its clock.


@dataclass(frozen=True)
class Process:
    """A server's process, with its options and the time of its start.

    Args:
        ready: A time by which it had loaded its model, if that is known.
    """

    handle: psutil.Process
    options: Options
    started: float
    ready: float = 0.0

    @classmethod
    def of(cls, handle: psutil.Process) -> "Process | None":
        """Return None for a process that has ended or that belongs to another user."""
        try:
            words, environment, folder = handle.cmdline(), handle.environ(), Path(handle.cwd())
            started = _started(handle)
        except psutil.Error:
            return None
        if any(files.change_time(path.resolve()) > started for path in options.config_files(environment)):
            return None  # Its config file no longer says what it read.
        return cls(handle, Options.read(words, environment, folder), started)

    @classmethod
    def at(cls, url: str) -> "Process | None":
        """Find the llama-server that listens at a URL. One in a container or behind another proxy is not found."""
        try:
            address = urlsplit(url)
            found = socket.getaddrinfo(address.hostname, address.port or 80, type=socket.SOCK_STREAM)
        except (OSError, ValueError):
            return None
        ours = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
        hosts = {str(each[4][0]) for each in found}
        if not all(host in ours or ipaddress.ip_address(host).is_loopback for host in hosts):
            return None
        accepted = {(host, address.port or 80) for host in (*hosts, "0.0.0.0", "::")}
        return cls.listening(filter(_looks_like_a_server, psutil.process_iter()), accepted)

    @classmethod
    def listening(cls, among: Iterable[psutil.Process], addresses: set[tuple[str, int]] | set[str]) -> "Process | None":
        """Find the process that listens on one of these TCP addresses or Unix sockets."""
        for handle in among:
            with contextlib.suppress(psutil.Error):
                sockets = (each for each in handle.net_connections("all") if not each.raddr)
                if any(each.laddr in addresses for each in sockets):
                    return cls.of(handle)
        return None

    def child(self, words: list[str]) -> "Process | None":
        """Find the server that this router started with these arguments."""
        with contextlib.suppress(psutil.Error):
            port = int(Options.read(words, {}, self.options.folder).number("port", 0))
            return self.listening(self.handle.children(recursive=True), {("127.0.0.1", port)})
        return None

    def check_loaded(self, paths: Iterable[Path]) -> None:
        """Raise `EngineError` unless each path still leads to the file that the process loaded."""
        check_loaded(paths, self.handle.pid, self.started, self.ready)


def check_loaded_here(paths: Iterable[Path]) -> None:
    """Do as `Process.check_loaded` does, for a model that this process has loaded."""
    handle = psutil.Process()
    check_loaded(paths, handle.pid, _started(handle), time.time())


def check_loaded(paths: Iterable[Path], pid: int, started: float, ready: float) -> None:
    """A file is the loaded one if it is older than the process, or if the process downloaded it and has it mapped."""
    mapped = _mapped_files(pid)
    for path in paths:
        with files.reporting("read", path):
            real = path.resolve(strict=True)
            links = [each for each in (path, *path.parents) if each.is_symlink()]
            changed = max(map(files.change_time, (real, *links)))
        is_mapped = str(real) in mapped
        was_moved = not is_mapped and any(Path(each).name == real.name for each in mapped)
        if was_moved or changed > max(started, ready if is_mapped else 0):
            raise changed_error(path)


def changed_error(path: Path) -> EngineError:
    return EngineError(
        f"{path} has changed since llama.cpp started, so it may not be the file that was loaded. "
        "Start it again to keep its caches."
    )


def _mapped_files(pid: int) -> set[str]:
    """Return the present names of the files that a process has mapped. macOS does not tell them."""
    with contextlib.suppress(OSError, psutil.Error):
        if sys.platform == "win32":
            return {each.path for each in psutil.Process(pid).memory_maps()}
        if sys.platform == "linux":  # It puts " (deleted)" after a file that was replaced, which psutil hides.
            lines = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines()
            return {line.split(maxsplit=5)[-1] for line in lines}
    return set()


def _started(handle: psutil.Process) -> float:
    started: float = handle.create_time()
    if sys.platform == "linux":  # There psutil counts from a boot time in whole seconds.
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started + _CLOCK_TICK


def _looks_like_a_server(handle: psutil.Process) -> bool:
    """A port may belong to a container's forwarder or to a model swapper, whose options say nothing of the server."""
    try:
        return bool(re.fullmatch(r"(llama|.*llama[-_]server.*)(\.exe)?", Path(handle.exe()).name))
    except (psutil.Error, OSError):  # Windows has processes without a program.
        return False
