"""Running steps in another process, within a budget of time.

A fault on a CUDA device spoils every later call in its process, and a kernel that hangs can only be killed. So after
any failure, the next step gets a new process.
"""

import contextlib
import multiprocessing
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvdelta.errors import KVDeltaError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess

OUT_OF_TIME = "There was no time left for it."
_PACKAGE = Path(__file__).parents[2]


class StepFailed(Exception):
    """A step raised an error, crashed or took too long. The message says which."""


class Worker:
    """Calls the methods of an object that `make` builds in another process. `make` must be picklable."""

    def __init__(self, make: Callable[[], object], clock: Callable[[], float] = time.monotonic) -> None:
        self._make, self._clock, self._began = make, clock, clock()
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, method: str, *arguments: Any, until: float, longest: float) -> Any:
        """Return a method's result, or raise `StepFailed`.

        It may take `longest` seconds, and must end `until` seconds after the worker was made.
        """
        if (left := until - (self._clock() - self._began)) <= 0:
            raise StepFailed(OUT_OF_TIME)
        process, pipe = self._running or self._start()
        try:
            pipe.send((method, arguments))
            if pipe.poll(min(left, longest)):
                failure, result, notices = pipe.recv()
            else:
                failure, notices = OUT_OF_TIME if left < longest else f"It did not end in {longest:.0f} seconds.", []
        except (EOFError, OSError):
            process.join(5)
            failure, notices = f"Its process crashed, with status {process.exitcode}.", []
        for notice in notices:
            warnings.warn(notice, stacklevel=1)
        if failure:
            self.close()
            raise StepFailed(failure)
        return result

    def _start(self) -> tuple["BaseProcess", "Connection"]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        ours, theirs = context.Pipe()
        # The process inherits this, and so ignores Ctrl-C even while it starts. `close` ends it.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            (process := context.Process(target=_serve, args=(self._make, theirs), daemon=True)).start()
            self._running = process, ours
        finally:
            signal.signal(signal.SIGINT, handler)
            theirs.close()
        return self._running

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join(5)  # A process that is stuck in the driver may take long to go.
            pipe.close()


def _serve(make: Callable[[], object], pipe: "Connection") -> None:
    target = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            (method, arguments), failure, result = pipe.recv(), None, None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    target = target or make()
                    result = getattr(target, method)(*arguments)
                except Exception as error:  # Triton's compiler, its launcher and the driver share no base class.
                    failure = _described(error)
            pipe.send((failure, result, [str(each.message) for each in caught if each.category is UserWarning]))


def _described(error: Exception) -> str:
    if isinstance(error, KVDeltaError | StepFailed):
        return str(error)
    cause: BaseException = error
    while cause.__cause__:  # Triton wraps a compiler's error in a listing of each function that led to it.
        cause = cause.__cause__
    lines = str(cause).strip().splitlines() or [""]
    line = lines[-1] if type(cause).__name__ == "CompilationError" else lines[0]
    return f"{type(cause).__name__}: {line[:300]}{_whereabouts(error)}"


def _whereabouts(error: Exception) -> str:
    """Name the last three of kvdelta's files that an error passed through. No traceback reaches the report."""
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)[1:]]
    lines = {path.relative_to(_PACKAGE).as_posix(): line for path, line in frames if path.is_relative_to(_PACKAGE)}
    places = [f"{name}:{line}" for name, line in reversed(lines.items())][:3]
    return f" (in {', from '.join(places)})" if places else ""
