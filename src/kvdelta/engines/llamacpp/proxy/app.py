"""Running and stopping the proxy, with or without a server of its own."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
import sys

from aiohttp import web

from kvdelta.engines.llamacpp import client
from kvdelta.engines.llamacpp.options import Options
from kvdelta.engines.llamacpp.process import Process
from kvdelta.engines.llamacpp.proxy import listening, status
from kvdelta.engines.llamacpp.proxy.child import Child
from kvdelta.engines.llamacpp.proxy.folder import SlotFolder
from kvdelta.engines.llamacpp.proxy.forwarding import MAX_BODY_BYTES
from kvdelta.engines.llamacpp.proxy.front import Proxy
from kvdelta.engines.llamacpp.proxy.keeper import Keeper
from kvdelta.engines.llamacpp.proxy.launch import Launched, Settings
from kvdelta.engines.llamacpp.proxy.shelf import Shelf
from kvdelta.engines.llamacpp.proxy.supervisor import Supervisor
from kvdelta.engines.llamacpp.proxy.upstream import Upstream
from kvdelta.engines.llamacpp.server import clear_stale_slots
from kvdelta.io import signals, units
from kvdelta.store import Store

_REPLY_SECONDS = 1.0  # How long the replies in flight may take to end, once the proxy is told to stop.
_LOG_SECONDS = 0.1  # The server prints its log a moment late, and the proxy's address should be the last line.

_log = logging.getLogger(__name__)


def serve(settings: Settings, launched: Launched, store: Store) -> None:
    """Run until a stop signal, and then until the slots are saved. A second signal ends it at once."""
    options, child = launched.options, launched.child
    if child:
        upstream = Upstream(child.url, child.find, options, child.socket, settings.gguf, settings.namespace)
    else:
        url = str(settings.server)
        upstream = Upstream(url, functools.partial(Process.at, url), None, None, settings.gguf, settings.namespace)
    clear_stale_slots(launched.slot_folder)
    with contextlib.closing(SlotFolder(launched.slot_folder, launched.guard)) as folder:
        keeper = Keeper(store, folder, Shelf((options or Options((), folder.path)).cache_bytes))
        try:
            asyncio.run(_run(settings, launched.listeners, upstream, child, keeper))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


def _on_stop_signal() -> asyncio.Event:
    """Return an event that the first signal sets. A second one cancels the current task."""
    told, loop, main = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()

    def stop() -> None:
        if told.is_set() and main:
            main.cancel()
        told.set()

    for number in signals.heeded():
        if sys.platform == "win32":  # Its loop takes no handlers, but does wake up for a signal.
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
        else:
            loop.add_signal_handler(number, stop)
    return told


async def _run(
    settings: Settings,
    listeners: list[socket.socket],
    upstream: Upstream,
    child: Child | None,
    keeper: Keeper,
) -> None:
    told, checking = _on_stop_signal(), asyncio.create_task(keeper.check_store())

    async def announce() -> None:
        cap, urls = await asyncio.shield(checking), list(map(listening.url_of, listeners))
        if cap is not None:
            await keeper.explain_bits()
        await asyncio.sleep(_LOG_SECONDS)
        size = "unknown" if cap is None else units.format_size(cap)
        store = f"{settings.store_name} (cap {size}, rung {keeper.rung})"
        _log.info("Listening at %s, with the store %s. Status: %s%s", " and ".join(urls), store, urls[0], status.PAGE)

    async def stand_in_front() -> None:
        await announce()
        await asyncio.Event().wait()

    async with client.new_session(upstream.socket) as session:
        proxy = Proxy(session, upstream, keeper, settings.hosts)
        running = asyncio.create_task(Supervisor(child, proxy, announce).run() if child else stand_in_front())
        try:
            await _answer(proxy, listeners, [running, asyncio.create_task(told.wait())])
            running.cancel()  # The server's memory is freed before its slots are coded.
            await keeper.close()
        finally:
            keeper.abandon()
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running


async def _answer(proxy: Proxy, listeners: list[socket.socket], ends: list[asyncio.Task[object]]) -> None:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes([*status.Status(proxy).routes(), web.route("*", "/{path:.*}", proxy.handle)])
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_REPLY_SECONDS)
    await runner.setup()
    for listener in listeners:
        await web.SockSite(runner, listener).start()
    saving = asyncio.create_task(proxy.save_idle_slots())
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    saving.cancel()
    await runner.cleanup()
    if not ends[0].done():
        _log.info("Saving the slots.")
        await proxy.save_everything()
