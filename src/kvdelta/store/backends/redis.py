"""`redis://[USER:PASSWORD@]HOST[:PORT][/DB][?prefix=NAME]`, for Redis or Valkey. redis-py's own options work too."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvdelta.errors import StoreError
from kvdelta.store.backends import redis_url
from kvdelta.store.backends.redis_connection import Connection, SSLConnection
from kvdelta.store.backends.remote import RemoteBackend
from kvdelta.store.backends.server import CONNECT_SECONDS, REPLY_SECONDS, UNREACHABLE, Diagnosis, PerProcess, Server

# No record is empty, so the empty string stands for none.
_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[2]) end
return 1
"""
_PAGE = 1000
_CONNECTIONS = 100

# A server drops a connection that sends a value over either of these settings. Neither can be set below 1 MiB.
_SIZE_SETTINGS = ("proto-max-bulk-len", "client-query-buffer-limit")
_LOWEST_LIMIT, _DEFAULT_LIMIT = 2**20, 512 * 2**20
_MARGIN_BYTES = 64 * 1024  # For the rest of the command.

# Matched against an error's class and text, since what fails inside a script may have no class of its own.
_REMEDIES = {
    "Authentication|WRONGPASS|NOAUTH": "The user name or password is wrong or missing. Correct it in the store's URL.",
    "NoPermission|NOPERM|ACL failure|can't (run|access)": (
        "This user has no permission for that. In the server's ACL, allow it GET, MGET, SET, DEL, EXISTS, SCAN and "
        "EVAL on the store's prefix."
    ),
    "OutOfMemory|OOM ": "The server is out of memory. Raise its maxmemory, or lower the store's max_bytes.",
    "ReadOnly|READONLY": "The server is a read-only replica. Give the primary's address to write.",
    "MISCONF": "The server cannot save to its disk, and refuses writes until it can. See its log.",
    "BusyLoading": "The server is still loading its data. Try again when it has finished.",
    "Moved|MOVED|Cluster|CLUSTERDOWN|cluster mode": "The server is part of a cluster. Give one that is not.",
    "DB index": "The server has no database of that number. Correct it in the store's URL.",
    "max number of clients": "The server has too many clients. Raise its maxclients.",
}


def _diagnose(error: Exception) -> Diagnosis:
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, f"{type(error).__name__}: {error}"):
            return Diagnosis(remedy)
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        return UNREACHABLE
    return Diagnosis("Check the server's log, and that the address is that of Redis or Valkey.")


def _new_client(url: redis_url.RedisURL) -> Any:
    pool = redis.BlockingConnectionPool.from_url(
        url.for_client,
        max_connections=_CONNECTIONS,
        timeout=None,  # A request waits for a free connection. The requests before it have timeouts of their own.
        connection_class=SSLConnection if url.tls else Connection,
        socket_connect_timeout=CONNECT_SECONDS,
        socket_timeout=REPLY_SECONDS,
        retry=Retry(NoBackoff(), 0),
        socket_read_size=1 << 18,  # Each read takes Python's lock again, which an engine's thread is waiting for.
    )
    return redis.Redis(connection_pool=pool)


class RedisBackend(RemoteBackend):
    def __init__(self, url: str) -> None:
        super().__init__()
        parsed = redis_url.parse(url)
        self._records, self._blobs = f"{parsed.prefix}:record:", f"{parsed.prefix}:blob:"
        self._client = PerProcess(functools.partial(_new_client, parsed))
        password = self._client.get().connection_pool.connection_kwargs.get("password")
        self._server = Server(parsed.label, (redis.RedisError, ValueError), _diagnose, [password])
        self._limit: int | None = None

    @property
    def largest_blob(self) -> int:
        """The most bytes that one `upload` can hold. The server is asked once."""
        if self._limit is None:
            limits: list[int] = []
            # Hosted servers often forbid or remove CONFIG.
            with self._server.call(), contextlib.suppress(exceptions.ResponseError):
                for setting in _SIZE_SETTINGS:
                    limits += map(int, self._client.get().config_get(setting).values())
            self._limit = min(limits, default=_DEFAULT_LIMIT)
        return self._limit - _MARGIN_BYTES

    def _command(self, *words: str | bytes | int) -> Any:
        with self._server.call():
            try:
                return self._client.get().execute_command(*words)
            except (exceptions.ConnectionError, exceptions.ResponseError) as error:
                size = max((len(word) for word in words if isinstance(word, bytes)), default=0)
                if size > _LOWEST_LIMIT - _MARGIN_BYTES and self._hung_up_but_answers(error):
                    raise StoreError(
                        f"The store {self._server.label} hung up on a value of {size:,} bytes, as a server does when "
                        f"that is over its {' or '.join(_SIZE_SETTINGS)}. Raise those settings on the server."
                    ) from error
                raise

    def _hung_up_but_answers(self, error: Exception) -> bool:
        """Whether the server closed the connection and yet is up, as it does when a value is too large."""
        if isinstance(error, exceptions.ResponseError) and "invalid bulk length" not in str(error):
            return False
        client = self._client.get()
        client.connection_pool.disconnect(inuse_connections=False)
        client.exists(self._blobs)  # Raises if the server is really down. A user may have no permission for PING.
        return True

    def _get(self, key: str) -> bytes | None:
        value: bytes | None = self._command("GET", key)
        return value

    def _pages(self, prefix: str) -> Iterator[list[str]]:
        cursor, seen = None, set[bytes]()
        while cursor != 0:
            cursor, keys = self._command("SCAN", cursor or 0, "MATCH", prefix + "*", "COUNT", _PAGE)
            if fresh := set(keys) - seen:  # SCAN may repeat itself.
                seen |= fresh
                yield [key.decode() for key in fresh]

    def read(self, name: str) -> bytes | None:
        return self.saw(name, self._get(self._records + name))

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        records = self._command("MGET", *(self._records + name for name in names)) if names else []
        return [self.saw(*pair) for pair in zip(names, records, strict=True)]

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        return bool(self._command("EVAL", _SWAP, 1, self._records + name, old or b"", new or b""))

    def scan(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        for keys in self._pages(self._records + prefix):
            pairs = zip(keys, self._command("MGET", *keys), strict=True)
            yield from ((key.removeprefix(self._records), value) for key, value in pairs if value)

    def fetch(self, name: str) -> bytes | None:
        return self._get(self._blobs + name)

    def holds(self, name: str) -> bool:
        return bool(self._command("EXISTS", self._blobs + name))

    def upload(self, name: str, blob: bytes) -> None:
        self._command("SET", self._blobs + name, blob)

    def delete(self, name: str) -> None:
        self._command("DEL", self._blobs + name)

    def blobs(self, prefix: str) -> Iterator[str]:
        return (key.removeprefix(self._blobs) for keys in self._pages(self._blobs + prefix) for key in keys)

    def close(self) -> None:
        if client := self._client.existing():
            client.connection_pool.disconnect()
