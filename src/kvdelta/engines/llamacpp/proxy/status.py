"""The proxy's own routes: the status page, what it fetches, and `/metrics`. The server checks the key for each."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from importlib import resources

import aiohttp
from aiohttp import web

from kvdelta.engines.llamacpp.client import Refused
from kvdelta.engines.llamacpp.proxy import access
from kvdelta.engines.llamacpp.proxy.forwarding import error_response, no_answer
from kvdelta.engines.llamacpp.proxy.front import Client, Proxy
from kvdelta.engines.llamacpp.proxy.report import StoreFigures
from kvdelta.errors import EngineError

PAGE = "/kvdelta"
_FILES = {"": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'",
    "Cache-Control": "no-store",
}

_REFUSALS = {401: "Give one of the server's API keys.", 403: "The server allows no requests from this origin."}

_Handler = Callable[[web.Request], Awaitable[web.Response]]


def _file(name: str, kind: str) -> _Handler:
    async def handle(_: web.Request) -> web.Response:
        body = (resources.files(__package__) / name).read_bytes()
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    return handle


class Status:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(PAGE + path, _file(*file)) for path, file in _FILES.items()),
            web.get(f"{PAGE}/status", self._admitting(self._status)),
            web.get(PAGE + "/requests/{id:[0-9]{1,18}}", self._admitting(self._excerpt)),
            web.get("/metrics", self._admitting(self._metrics)),
        ]

    def _admitting(self, handle: Callable[[web.Request, Client], Awaitable[web.Response]]) -> _Handler:
        async def admitted(request: web.Request) -> web.Response:
            try:
                client = await self._proxy.admit(request)
                await self._proxy.complete_report()
                response = await handle(request, client)
            except EngineError as error:
                if isinstance(error, Refused) and error.status in _REFUSALS:
                    return error_response(error.status, _REFUSALS[error.status])
                return no_answer()
            response.headers.update(_HEADERS)
            return response

        return admitted

    async def _store(self) -> StoreFigures | None:
        keeper = self._proxy.keeper
        if not (figures := await keeper.stats()):
            return None
        on_disk, in_memory = keeper.shelf.bytes_in(memory=False), keeper.shelf.bytes_in(memory=True)
        return StoreFigures(*figures, on_disk, in_memory, keeper.written_bytes)

    async def _status(self, _: web.Request, client: Client) -> web.Response:
        proxy, store = self._proxy, await self._store()
        shown = {"store": store and store.shown, "waiting": len(proxy.keeper.shelf.due), "problems": proxy.problems}
        return web.json_response(shown | {"requests": proxy.report.requests(client.namespace)})

    async def _excerpt(self, request: web.Request, client: Client) -> web.Response:
        if not self._proxy.needs_key and not access.is_from_this_machine(request):
            return error_response(403, "Without --api-key, prompts are shown only on the server's own machine.")
        if not (record := self._proxy.report.find(client.namespace, int(request.match_info["id"]))):
            return error_response(404, "That request is no longer kept.")
        caller = dataclasses.replace(client.caller, model=record.model, loads=False)
        known, new = [(await caller.call("/detokenize", {"tokens": ids}))["content"] for ids in record.excerpt]
        return web.json_response({"known": known, "new": new})

    async def _metrics(self, request: web.Request, client: Client) -> web.Response:
        """Return the proxy's metrics, after the server's own if it was started with `--metrics`."""
        proxy, theirs = self._proxy, b""
        caller = client.caller
        with contextlib.suppress(aiohttp.ClientError):
            async with proxy.session.get(
                f"{caller.url}/metrics", params=request.query, headers=caller.credentials
            ) as reply:
                theirs = await reply.read() if reply.ok else b""
        ours = proxy.report.metrics(await self._store(), len(proxy.keeper.shelf.due), proxy.keeper.failed_saves)
        return web.Response(body=theirs + ours, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
