"""A small process that ends the server and deletes the folders in memory if the proxy is killed.

The proxy writes one JSON value on each line of its input: a process id to kill, a folder to delete, or null to forget
the processes. The system closes that input when the proxy ends, however it ends. On Windows a job object does this
work instead.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil


class Guardian:
    def __init__(self) -> None:
        # It gets the proxy's import path, since `python -m` would run modules that lie in the working folder.
        program = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as guardian; guardian.main()"
        command = [sys.executable, "-c", program, *sys.path]
        # In a session of its own, so that a signal to the proxy's whole group spares it.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)

    def watch(self, target: int | Path | None) -> None:
        if self._process.stdin and self._process.poll() is None:
            print(json.dumps(target, default=str), file=self._process.stdin, flush=True)

    def close(self) -> None:
        self._process.communicate()


def family(handles: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return those of these processes that still run, with all their descendants."""
    found = []
    for handle in handles:
        with contextlib.suppress(psutil.Error):
            found += [handle, *handle.children(recursive=True)]
    return list(dict.fromkeys(found))


def kill(handles: Iterable[psutil.Process], group: int) -> None:
    """Kill processes, their descendants, and what is left of their group after its leader has ended."""
    for handle in family(handles):
        with contextlib.suppress(psutil.Error):
            handle.kill()
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


def main() -> None:
    handles, pids, folders = list[psutil.Process](), list[int](), list[str]()
    for target in map(json.loads, sys.stdin):
        if isinstance(target, str):
            folders.append(target)
        elif target is None:
            handles, pids = [], []
        else:
            pids.append(target)
            with contextlib.suppress(psutil.Error):
                handles.append(psutil.Process(target))
    if pids:
        kill(handles, pids[0])
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
