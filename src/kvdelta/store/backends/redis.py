"""`redis://[USER:PASSWORD@]HOST[:PORT][/DB][?prefix=NAME]`, for Redis or Valkey."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvdelta.errors import UsageError
from kvdelta.store.backends.base import CONNECT_SECONDS, REPLY_SECONDS, Backend, Server

# No record is empty, so the empty string stands for none.
_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[2]) end
return 1
"""
_PAGE = 1000


class RedisBackend(Backend):
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            options = dict(parse_qsl(parts.query))
            prefix = options.pop("prefix", "kvdelta")
            if not parts.hostname or not re.fullmatch(r"[\w.-]+", prefix) or not re.fullmatch(r"/?\d*", parts.path):
                raise ValueError
            self._client: Any = redis.Redis.from_url(
                parts._replace(query=urlencode(options)).geturl(),
                socket_connect_timeout=CONNECT_SECONDS,
                socket_timeout=REPLY_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:  # Its message could hold the password.
            raise UsageError("That is not a Redis URL. Write one like redis://host:6379/0?prefix=name.") from None
        self._records, self._blobs = f"{prefix}:record:", f"{prefix}:blob:"
        label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._server = Server(label, (redis.RedisError,), (redis.ConnectionError, redis.TimeoutError))

    def _command(self, *words: str | bytes | int) -> Any:
        with self._server.call():
            return self._client.execute_command(*words)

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
        return self._get(self._records + name)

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
        self._client.close()
