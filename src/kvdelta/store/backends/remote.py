"""What spares round trips to a back end that is across a network."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kvdelta.io.recent import Recent
from kvdelta.store.backends.base import Backend
from kvdelta.store.backends.server import PerProcess

T = TypeVar("T")

THREADS = 32
REMEMBERED_RECORDS = 1024
_ABSENT = b""  # No record is empty.


class RemoteBackend(Backend):
    """A subclass calls `saw` with every record that it reads."""

    is_remote = True

    def __init__(self) -> None:
        self._threads = PerProcess(lambda: ThreadPoolExecutor(THREADS, "kvdelta-request"))
        self._seen = Recent[bytes](REMEMBERED_RECORDS)

    def saw(self, name: str, record: bytes | None) -> bytes | None:
        self._seen.set(name, record or _ABSENT)
        return record

    def together(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """The caller runs whatever no thread has begun, so a call may itself use `together`."""
        futures: list[Future[T]] = []
        with contextlib.suppress(RuntimeError):  # No pool takes work once the interpreter is exiting.
            futures.extend(self._threads.get().submit(call) for call in calls[1:])
        try:
            waiting = [None, *futures, *[None] * len(calls)]
            return [x.result() if x and not x.cancel() else call() for call, x in zip(calls, waiting, strict=False)]
        finally:
            for future in futures:
                if not future.cancel():
                    future.exception()  # Nothing goes on behind the caller's back.

    def presume_absent(self, name: str) -> None:
        if self._seen.get(name) is None:
            self._seen.set(name, _ABSENT)

    def update(self, name: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """It first tries the value that this process saw last, which spares the read unless another has written."""
        if (seen := self._seen.get(name)) is not None:
            new = change(old := seen or None)
            if new != old and self.swap(name, old, new):
                return self.saw(name, new)
        return self.saw(name, super().update(name, change))
