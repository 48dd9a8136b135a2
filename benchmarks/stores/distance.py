"""Round trips to a Redis or S3 store, through a relay on loopback that delays every request."""

import contextlib
import re
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from urllib.parse import unquote, urlsplit

from benchmarks.stores.synthetic import PRODUCER, cache
from kvdelta.codec import Codec
from kvdelta.errors import KVDeltaError, UsageError
from kvdelta.store import Store, engine_of
from kvdelta.store.backends import connect, scheme_of

_TURN_TOKENS, _TURNS = 16, 5


class Relay:
    def __init__(self, delay: float) -> None:
        self._delay, self._requests = delay, list[float]()

    @contextlib.contextmanager
    def before(self, location: str) -> Iterator[str]:
        """Yields the location, with the relay's address in place of the server's."""
        location = unquote(location) if scheme_of(location) == "s3" else location
        found = re.search(r"(?:^redis|endpoint=http)://(?:[^/@]*@)?([^/?&]+:\d+)", location)
        if not found:
            raise UsageError("Give a redis:// URL, or an s3:// one with an http endpoint. Either needs its port.")
        address, carry = urlsplit(f"//{found[1]}"), self._carry

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                with socket.create_connection((address.hostname, address.port or 0)) as server:
                    threading.Thread(target=carry, args=(server, self.request, False), daemon=True).start()
                    carry(self.request, server, True)

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads, request_queue_size = True, 256

        with Server(("127.0.0.1", 0), Handler) as relay:
            threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield location.replace(found[1], f"127.0.0.1:{relay.server_address[1]}")
            finally:
                relay.shutdown()

    def _carry(self, source: socket.socket, sink: socket.socket, is_request: bool) -> None:
        """Pass data on. All the pieces of a request are late by the same delay, as on a real link."""
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if is_request:
                    self._requests.append(time.perf_counter())
                    time.sleep(self._delay)
                    with contextlib.suppress(BlockingIOError):
                        data += source.recv(1 << 24, socket.MSG_DONTWAIT)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def measure(self, act: Callable[[], object]) -> tuple[int, float]:
        """Return an action's serial round trips and seconds. Requests that overlap in time count once."""
        self._requests.clear()
        began = time.perf_counter()
        act()
        ended, count, free = time.perf_counter(), 0, 0.0
        for moment in sorted(self._requests):
            if free <= moment <= ended:
                count, free = count + 1, moment + self._delay
        return count, ended - began


def run(location: str, tokens: int, delay: float) -> dict[str, float]:
    """Count the round trips of look-ups and puts, by a store that is connected but knows nothing of the path."""
    kv, relay = cache(tokens + _TURNS * _TURN_TOKENS, channels=32), Relay(delay)
    stored = kv.slice(0, tokens)
    with relay.before(location) as far:
        with contextlib.closing(connect(location)) as backend:
            if backend.exists():
                raise UsageError("This benchmark fills its store. Name a new prefix or bucket.")
        with Store(location, Codec("fast")) as near:
            near.put(stored)

        def connected() -> Store:
            """Open a store, and use another conversation to make it connect and test the server."""
            store = Store(far, Codec("fast"))
            store.put(other := cache(40 * 256, channels=32, first=1))
            store.get(other.tokens, producer=PRODUCER)
            store.flush()
            return store

        def check(length: int) -> None:
            if length != tokens:
                raise KVDeltaError("A look-up missed tokens that the store holds. Report a fault.")

        with connected() as store:
            get = relay.measure(lambda: check(len(store.get(stored.tokens, producer=PRODUCER) or ())))
        with connected() as store:
            lookup, puts = relay.measure(lambda: check(engine_of(store).match(stored.tokens, PRODUCER).length)), []
            for turn in range(1, _TURNS + 1):
                store.flush()
                puts.append(relay.measure(lambda: store.put(kv.slice(0, tokens + turn * _TURN_TOKENS))))  # noqa: B023
    figures = {"lookup": lookup, "get": get, "put": max(puts)}
    return {
        f"{name}_{unit}": x
        for name, pair in figures.items()
        for unit, x in zip(("round_trips", "seconds"), pair, strict=True)
    }
