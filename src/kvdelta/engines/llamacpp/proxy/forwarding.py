"""Passing a request to the server and its reply back, piece by piece."""

import asyncio
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from kvdelta.engines.llamacpp.proxy import access
from kvdelta.engines.llamacpp.proxy.figures import Figures

MAX_BODY_BYTES = 64 << 20  # A million tokens take about 4 MB as text, and 7 MB as a list.

# These describe one connection or one encoding of the body, so they are not passed on.
_OWN_HEADERS = ("Host", "Connection", "Keep-Alive", "Transfer-Encoding", "TE", "Upgrade", "Expect", "Content-Length")
_HANDSHAKE_HEADERS = tuple(f"Sec-WebSocket-{name}" for name in ("Key", "Version", "Extensions", "Protocol"))
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 501: "not_supported_error"}


def error_response(status: int, message: str) -> web.Response:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "unavailable_error")
    return web.json_response({"error": {"code": status, "message": message, "type": kind}}, status=status)


def no_answer() -> web.Response:
    return error_response(503, "llama-server does not answer. It may be starting: try again.")


def _passed_on(headers: Mapping[str, str], *others: str) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for name in (*_OWN_HEADERS, *others):
        kept.popall(name, None)
    return kept


def _addressed(request: web.Request, upstream: str, *dropped: str) -> tuple[URL, CIMultiDict[str]]:
    headers = _passed_on(request.headers, *dropped)
    headers.update(access.origin_headers(request, upstream))
    return URL(upstream + request.rel_url.raw_path_qs, encoded=True), headers


async def forward(
    session: aiohttp.ClientSession, upstream: str, request: web.Request, body: bytes, seen: Figures | None = None
) -> web.StreamResponse:
    url, headers = _addressed(request, upstream, "Content-Encoding", *(["Accept-Encoding"] if seen else []))
    response = None
    try:
        async with session.request(
            request.method, url, data=body or None, headers=headers, allow_redirects=False
        ) as reply:
            response = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
            response.content_length = reply.content_length
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                if seen:
                    seen.see(piece)
                    # A client may leave as soon as it has read the last byte.
                    seen.is_complete = reply.ok and reply.content.at_eof()
                await response.write(piece)
            if seen:
                seen.is_complete = reply.ok
    except (aiohttp.ClientError, ConnectionError, asyncio.TimeoutError):
        if response is None:
            return no_answer()
        if request.transport:  # So that the client does not take a part of the reply for the whole.
            request.transport.close()
    return response


def is_websocket(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


async def forward_websocket(session: aiohttp.ClientSession, upstream: str, request: web.Request) -> web.StreamResponse:
    url, headers = _addressed(request, upstream, *_HANDSHAKE_HEADERS)
    offered = [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]
    try:
        server = await session.ws_connect(url, headers=headers, protocols=offered, max_msg_size=MAX_BODY_BYTES)
    except aiohttp.WSServerHandshakeError as error:
        return error_response(max(error.status, 400), "llama-server refused the WebSocket.")
    except (aiohttp.ClientError, asyncio.TimeoutError):
        return no_answer()
    async with server:
        client = web.WebSocketResponse(protocols=filter(None, [server.protocol]), max_msg_size=MAX_BODY_BYTES)
        await client.prepare(request)
        await asyncio.gather(_pump(client, server), _pump(server, client), return_exceptions=True)
    return client


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _Socket, sink: _Socket) -> None:
    try:
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    finally:
        await sink.close()
