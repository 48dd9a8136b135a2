"""A small least-recently-used cache."""

from collections import OrderedDict
from typing import Generic, TypeVar

from kvdelta.io.forking import Lock

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the `limit` values that were used most recently. It is safe to share between threads."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, Lock()
        self._values = OrderedDict[str, T]()

    def get(self, name: str) -> T | None:
        with self._lock:
            if name in self._values:
                self._values.move_to_end(name)
            return self._values.get(name)

    def set(self, name: str, value: T | None) -> None:
        """Keep `value` under `name`, or forget the name if `value` is None."""
        with self._lock:
            self._values.pop(name, None)
            if value is not None:
                self._values[name] = value
            if len(self._values) > self._limit:
                self._values.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
