"""Calls to llama-server's JSON routes."""

import asyncio
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from kvdelta.errors import EngineError

_CREDENTIALS = ("Authorization", "X-Api-Key")  # The server reads the second only without the first.
_CONNECT_SECONDS = 10
_CALL_SECONDS = 600  # Long, because the server saves a slot only once its request has ended.


class Refused(EngineError):
    """The server answered with an error."""

    def __init__(self, route: str, status: int, text: str) -> None:
        remedy = " Check the API key." if status == 401 else ""
        super().__init__(f"llama-server refused {route}: {text[:300]}{remedy}")
        self.status = status


def namespace_of(namespace: str, api_key: str) -> str:
    """Return the namespace of one API key's caches, on a server that asks for keys."""
    return f"{namespace} {hashlib.sha256(b'kvdelta API key ' + api_key.encode(errors='surrogateescape')).hexdigest()}"


def new_session(socket: Path | None = None, seconds: float | None = None) -> aiohttp.ClientSession:
    """Return a session that ignores `HTTP_PROXY`, which would send prompts and API keys to another machine.

    It keeps no idle connection, since each would hold one of the server's few threads.

    Args:
        socket: A Unix socket to connect to, whatever the URL says.
        seconds: The longest that a call may take. A reply may take hours, so by default there is no limit.
    """
    limits: dict[str, Any] = {"force_close": True, "limit": 0}
    return aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(str(socket), **limits) if socket else aiohttp.TCPConnector(**limits),
        timeout=aiohttp.ClientTimeout(seconds, sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "User-Agent"),
        auto_decompress=False,
    )


@dataclass(frozen=True)
class Caller:
    """Calls the server with one client's API key.

    Args:
        model: In router mode, which of the server's models the calls are for.
        loads: Whether a router may load that model in order to answer.
    """

    session: aiohttp.ClientSession
    url: str
    credentials: Mapping[str, str]
    model: str | None = None
    loads: bool = True

    @classmethod
    def for_client(cls, session: aiohttp.ClientSession, url: str, headers: Mapping[str, str]) -> "Caller":
        return cls(session, url, {name: headers[name] for name in _CREDENTIALS if headers.get(name)})

    @property
    def api_key(self) -> str:
        return next(iter(self.credentials.values()), "").removeprefix("Bearer ")

    async def call(
        self, route: str, body: Mapping[str, Any] | None = None, headers: Mapping[str, str] | None = None, **query: str
    ) -> Any:
        """POST `body`, or without one make a GET. Returns the reply's JSON."""
        if self.model is not None:
            query |= {"model": self.model} | ({} if self.loads else {"autoload": "false"})
            body = None if body is None else {**body, "model": self.model}
        method, url, headers = (
            "GET" if body is None else "POST",
            self.url + route,
            {**self.credentials, **(headers or {})},
        )
        try:
            async with self.session.request(method, url, params=query, json=body, headers=headers) as reply:
                if not reply.ok:
                    raise Refused(route, reply.status, await reply.text(errors="replace"))
                return await reply.json(content_type=None)
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
            raise EngineError(f"No llama-server answers at {self.url} ({error!r}). Check the address.") from error


def call(url: str, route: str, body: Any = None, field: str | None = None, api_key: str | None = None) -> Any:
    """Make one `Caller.call` and wait for it. Returns the reply, or one field of it."""

    async def once() -> Any:
        async with new_session(seconds=_CALL_SECONDS) as session:
            credentials = {"Authorization": f"Bearer {api_key}"} if api_key else {}
            return await Caller(session, url, credentials).call(route, body)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        is_in_loop = False
    else:
        is_in_loop = True  # As in a notebook. A second loop cannot run in the same thread.
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(asyncio.run, once()).result() if is_in_loop else asyncio.run(once())
    try:
        return reply if field is None else reply[field]
    except (KeyError, TypeError) as error:
        raise EngineError(f"The reply of {url}{route} has no {field}. Check that it is a llama-server.") from error
