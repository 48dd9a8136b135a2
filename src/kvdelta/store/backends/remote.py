"""The base of the kinds of storage that are across a network, which spares them round trips."""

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
    """Storage that makes requests in parallel and remembers records.

    A subclass passes each one that it reads to `saw`.
    """

    is_remote = True

    def __init__(self) -> None:
        self._threads = PerProcess(lambda: ThreadPoolExecutor(THREADS, "kvdelta-request"))
        self._seen = Recent[bytes](REMEMBERED_RECORDS)

    def saw(self, name: str, record: bytes | None) -> bytes | None:
        self._seen.set(name, record or _ABSENT)
        return record

    def together(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Make the calls in parallel.

        The caller runs any that no thread has begun, so a call may use `together` too.
        """
        futures: list[Future[T]] = []
        with contextlib.suppress(RuntimeError):  # No pool takes work once the interpreter is exiting.
            futures.extend(self._threads.get().submit(call) for call in calls[1:])
        try:
            submitted = dict(enumerate(futures, 1))
            return [
                future.result() if (future := submitted.get(index)) and not future.cancel() else call()
                for index, call in enumerate(calls)
            ]
        finally:
            for future in futures:
                if not future.cancel():
                    future.exception()  # Nothing goes on behind the caller's back.

    def presume_absent(self, name: str) -> None:
        if self._seen.get(name) is None:
            self._seen.set(name, _ABSENT)

    def update(self, name: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Update a record, first trying the value that this process saw last, which usually spares a read."""
        if (seen := self._seen.get(name)) is not None:
            new = change(old := seen or None)
            if new != old and self._swap_counted(name, old, new):
                return self.saw(name, new)
        return self.saw(name, super().update(name, change))
