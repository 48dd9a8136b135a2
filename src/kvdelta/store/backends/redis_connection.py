"""Redis connections whose timeout measures silence, however long a whole upload takes."""

import contextlib
import socket
from collections.abc import Iterable
from typing import Any

import redis

_SLICE_BYTES = 64 * 1024


class _SlicedWrites:
    """Sends a value in slices. redis-py would give it to one `sendall`, whose timeout covers the whole call."""

    def send_packed_command(self, command: Iterable[bytes], check_health: bool = True) -> None:
        views = [memoryview(part) for part in command]
        slices = [view[start : start + _SLICE_BYTES] for view in views for start in range(0, len(view), _SLICE_BYTES)]
        super().send_packed_command(slices, check_health)  # type: ignore[misc]

    def _connect(self) -> Any:
        connected = super()._connect()  # type: ignore[misc]
        # The kernel would otherwise queue megabytes, and the wait for the reply would start long before they left.
        # This limits only what is unsent, not what is in flight, so it does not slow a fast link.
        with contextlib.suppress(AttributeError, OSError):  # Not every system has the option.
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * _SLICE_BYTES)
        return connected


class Connection(_SlicedWrites, redis.Connection):
    pass


class SSLConnection(_SlicedWrites, redis.SSLConnection):
    pass
