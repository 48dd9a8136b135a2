"""Running the coder (`coder.py`), for as long as it has work.

It is a process, with a low priority, so that its work takes neither the interpreter from the proxy nor cores from the
server, and so that all its memory is given back when it ends.
"""

import asyncio
import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import psutil

from kvdelta.engines.llamacpp.proxy import coder
from kvdelta.engines.llamacpp.proxy.coder import Job
from kvdelta.errors import StoreError
from kvdelta.store import Store

T = TypeVar("T")

_IDLE_SECONDS = 30.0
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")

# Ctrl-C must not reach the coder, which has work to do until the proxy ends.
if sys.platform == "win32":
    _APART: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    _LOW_PRIORITY = psutil.BELOW_NORMAL_PRIORITY_CLASS
else:
    _APART: dict[str, Any] = {"start_new_session": True}
    _LOW_PRIORITY = 10


class _Died(StoreError):
    """The coder ended before it answered."""


class Saver:
    """Starts the coder on demand. Its caller makes one call at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._process: asyncio.subprocess.Process | None = None
        self._used = 0.0

    async def save(self, job: Job) -> tuple[int, float]:
        """Code a file into the store, and return how many tokens that can restore, and its cap."""
        with contextlib.suppress(_Died):  # It may have been killed while it was idle.
            return await self._call(coder.store_file, job)
        return await self._call(coder.store_file, job)

    @property
    def is_idle(self) -> bool:
        return self._process is not None and time.monotonic() - self._used > _IDLE_SECONDS

    async def end_unless_busy(self) -> None:
        with contextlib.suppress(StoreError):  # Then it has no work to lose.
            if await self._call(coder.is_busy):
                return
        await self.close()

    async def _start(self) -> asyncio.subprocess.Process:
        command = (
            sys.executable,
            "-c",
            f"import sys; sys.path[:] = sys.argv[1:]; import {coder.__name__} as c; c.main()",
        )
        process = await asyncio.create_subprocess_exec(
            *command, *sys.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | _ONE_THREAD, **_APART
        )
        with contextlib.suppress(psutil.Error):  # It has just died, or the proxy's own priority is lower.
            psutil.Process(process.pid).nice(_LOW_PRIORITY)
        assert process.stdin
        process.stdin.write(pickle.dumps(self._store))
        return process

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        process = self._process = self._process or await self._start()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((function, arguments)))
            size = int.from_bytes(await process.stdout.readexactly(4), "little")
            result, failure = pickle.loads(await process.stdout.readexactly(size))
        except (EOFError, OSError) as error:
            await self.close()
            raise _Died("The process that codes caches died, and is started again.") from error
        self._used = time.monotonic()
        if failure is not None:
            raise StoreError(failure)
        return cast(T, result)

    async def close(self) -> None:
        """End the process. A fit that is under way is given up after its current step."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            await self._process.wait()
        self._process = None

    def kill(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
