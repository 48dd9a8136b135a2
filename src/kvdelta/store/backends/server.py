"""What the kinds of storage on a server share: URL options, timeouts, error reports, and clients that survive a
fork.
"""

import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import parse_qsl

from kvdelta.errors import StoreError, UsageError

CONNECT_SECONDS, REPLY_SECONDS = 2.0, 5.0
_REST_SECONDS = 10.0

T = TypeVar("T")


class Diagnosis(NamedTuple):
    remedy: str
    outage: bool = False  # Whether any other request would now fail too, and perhaps only after a wait.


UNREACHABLE = Diagnosis("Check the server and its address.", outage=True)


class Server:
    """Turns a client's errors into `StoreError`. After an outage, calls fail at once for a while.

    Args:
        label: The server's name in messages.
        errors: What the client raises.
        passwords: Text to keep out of messages, since a server or a client may quote it in an error.
    """

    def __init__(
        self,
        label: str,
        errors: tuple[type[Exception], ...],
        diagnose: Callable[[Exception], Diagnosis],
        passwords: Iterable[str | None] = (),
    ) -> None:
        self.label, self._errors, self._diagnose = label, errors, diagnose
        self._passwords = [password for password in passwords if password]
        self._outage: tuple[float, str] | None = None

    @contextmanager
    def call(self) -> Iterator[None]:
        if self._outage and time.monotonic() < self._outage[0]:
            raise StoreError(self._outage[1])
        try:
            yield
        except self._errors as error:
            cause, (remedy, outage) = str(error), self._diagnose(error)
            for password in self._passwords:
                cause = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", cause)
            message = f"The store {self.label} failed: {cause.rstrip('. ')}. {remedy}"
            if outage:
                self._outage = time.monotonic() + _REST_SECONDS, message
            # A traceback prints the chained error too, so one that holds a password is left out.
            raise StoreError(message) from (error if cause == str(error) else None)


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use.

    A forked child inherits its parent's sockets, and locks that may be held by threads which it does not have.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._by_pid:
            self._by_pid.setdefault(pid, self._make())  # Of threads that race here, all get the first one's value.
        return self._by_pid[pid]

    def existing(self) -> T | None:
        return self._by_pid.get(os.getpid())


def parse_options(query: str, known: Collection[str], service: str) -> dict[str, str]:
    """Parse the options at the end of a URL, refusing unknown ones. An option with an empty value is left out."""
    options = parse_qsl(query, keep_blank_values=True)
    for name, value in options:
        if name in known:
            continue
        listed = f"The options are {', '.join(sorted(known))}."
        # A password with a bare ? or & in it spills into the options, so this name may be part of one.
        if "@" in query or (not value and "password=" in query):
            raise UsageError(f"The {service} URL has an unknown option. Percent-encode any password. {listed}")
        raise UsageError(f"The {service} URL has the unknown option {name!r}. {listed}")
    return {name: value for name, value in options if value}
