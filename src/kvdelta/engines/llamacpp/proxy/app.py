"""Starting and stopping the proxy, with or without a server of its own."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
import socket
from pathlib import Path

from aiohttp import web

from kvdelta.engines.llamacpp.proxy.child import Child
from kvdelta.engines.llamacpp.proxy.front import MAX_BODY_BYTES, Proxy, Upstream
from kvdelta.engines.llamacpp.proxy.keeper import Keeper
from kvdelta.engines.llamacpp.proxy.saver import STOP_SIGNALS
from kvdelta.engines.llamacpp.proxy.status import Status
from kvdelta.engines.llamacpp.proxy.upstream import new_session
from kvdelta.errors import UsageError
from kvdelta.store import Store

_REPLY_SECONDS = 1.0  # How long the replies in flight may take to end, once the proxy is told to stop.

_log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from error


async def serve(listener: socket.socket, upstream: Upstream, child: Child | None, store: Store, folder: Path) -> None:
    """Until SIGTERM, SIGINT or SIGHUP, and then until the slots are saved. A second signal does not wait for that."""
    told, loop, main = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()

    def stop() -> None:
        if told.is_set() and main:
            main.cancel()
        told.set()

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            loop.add_signal_handler(number, stop)
    keeper, running = Keeper(store, folder), asyncio.create_task(child.run() if child else asyncio.Event().wait())
    upstream = dataclasses.replace(upstream, answered=child.note_served) if child else upstream
    try:
        async with new_session() as session:
            await _answer(Proxy(session, upstream, keeper), listener, [running, asyncio.create_task(told.wait())])
        running.cancel()  # The server's memory is freed before its slots are coded.
        await keeper.close()
    finally:
        keeper.abandon()
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running


async def _answer(proxy: Proxy, listener: socket.socket, ends: list[asyncio.Task[object]]) -> None:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes([*Status(proxy).routes(), web.route("*", "/{path:.*}", proxy.handle)])
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_REPLY_SECONDS)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    saving = asyncio.create_task(proxy.save_idle_slots())
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    saving.cancel()
    await runner.cleanup()
    if not ends[0].done():
        _log.info("Saving the slots.")
        await proxy.save_everything()
