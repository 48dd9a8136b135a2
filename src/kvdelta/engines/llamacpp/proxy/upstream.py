"""The server behind the proxy, and the proxy's own calls to it. Each has the key of the client that it serves."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from kvdelta.engines.llamacpp.options import Options
from kvdelta.engines.llamacpp.process import Process
from kvdelta.errors import EngineError
from kvdelta.io import files

_CREDENTIALS = ("Authorization", "X-Api-Key")  # The server reads the second only without the first.


class Refused(EngineError):
    """The server answered with an error."""

    def __init__(self, route: str, status: int, text: str) -> None:
        super().__init__(f"llama-server refused {route}: {text[:300]}")
        self.status = status


@dataclass(frozen=True)
class Upstream:
    """Args:
    find_process: Returns the server's process, if it can be seen. It may take a moment.
    typed: The options in the user's command, if the proxy starts the server itself.
    socket: The Unix socket that the server listens on, in place of the URL's port.
    """

    url: str
    find_process: Callable[[], Process | None]
    typed: Options | None = None
    socket: Path | None = None
    gguf: files.StrPath | None = None
    namespace: str = ""

    def new_session(self) -> aiohttp.ClientSession:
        """An idle connection would hold one of the server's few threads, so none is kept. A reply may take hours."""
        limits: dict[str, Any] = {"force_close": True, "limit": 0}
        return aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(self.socket), **limits)
            if self.socket
            else aiohttp.TCPConnector(**limits),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
            auto_decompress=False,
        )


@dataclass(frozen=True)
class Caller:
    """Args:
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
    def key_digest(self) -> str:
        key = next(iter(self.credentials.values()), "").removeprefix("Bearer ")
        return hashlib.sha256(b"kvdelta API key " + key.encode(errors="surrogateescape")).hexdigest()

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
