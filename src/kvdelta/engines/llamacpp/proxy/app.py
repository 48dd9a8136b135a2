"""Starting and stopping the proxy, with or without a server of its own."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from kvdelta.engines.llamacpp import client
from kvdelta.engines.llamacpp.options import Options
from kvdelta.engines.llamacpp.process import Process
from kvdelta.engines.llamacpp.proxy import access, listening, status
from kvdelta.engines.llamacpp.proxy.child import Child, Command
from kvdelta.engines.llamacpp.proxy.folder import SlotFolder
from kvdelta.engines.llamacpp.proxy.forwarding import MAX_BODY_BYTES
from kvdelta.engines.llamacpp.proxy.front import Proxy
from kvdelta.engines.llamacpp.proxy.guardian import Guardian
from kvdelta.engines.llamacpp.proxy.keeper import Keeper
from kvdelta.engines.llamacpp.proxy.saver import STOP_SIGNALS
from kvdelta.engines.llamacpp.proxy.shelf import Shelf
from kvdelta.engines.llamacpp.proxy.supervisor import Supervisor
from kvdelta.engines.llamacpp.proxy.upstream import Upstream
from kvdelta.engines.llamacpp.server import clear_stale_slots
from kvdelta.errors import UsageError
from kvdelta.io import files, scratch, units
from kvdelta.store import Store

_REPLY_SECONDS = 1.0  # How long the replies in flight may take to end, once the proxy is told to stop.
_LOG_SECONDS = 0.1  # The server prints its log a moment late, and the proxy's address should be the last line.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """What the user asked of `kvdelta serve`.

    Args:
        server: A command to start, or the URL of a server that runs.
        store_name: The store's location, as it may be shown.
    """

    server: Command | str
    hosts: Sequence[str]
    port: int
    store_name: str
    slot_folder: files.StrPath | None = None
    gguf: files.StrPath | None = None
    namespace: str = ""


def serve(settings: Settings, store: Store) -> None:
    """Run until SIGTERM, SIGINT or SIGHUP, and then until the slots are saved. A second signal ends it at once."""
    with contextlib.ExitStack() as stack:
        server, child, guard = settings.server, None, None
        source = Process.at(server) if isinstance(server, str) else server
        options = source.options if source else None
        if options:
            access.check_tools(options, settings.hosts)
        listeners = stack.enter_context(listening.listening(settings.hosts, settings.port))
        path = _slot_folder(settings.slot_folder, stack)
        if isinstance(server, str):
            upstream = Upstream(
                server, functools.partial(Process.at, server), None, None, settings.gguf, settings.namespace
            )
        else:
            guard = stack.enter_context(contextlib.closing(Guardian()))
            is_private = all(map(access.is_socket, settings.hosts))
            private = stack.enter_context(scratch.folder()) / "server.sock" if is_private else None
            child = Child(server, path, guard, private)
            upstream = Upstream(child.url, child.find, options, private, settings.gguf, settings.namespace)
        folder = stack.enter_context(contextlib.closing(SlotFolder(path, guard)))
        keeper = Keeper(store, folder, Shelf((options or Options((), path)).cache_bytes))
        asyncio.run(_run(settings, listeners, upstream, child, keeper, str(store.codec.rung)))


def _slot_folder(given: files.StrPath | None, stack: contextlib.ExitStack) -> Path:
    if not given:
        return stack.enter_context(files.scratch_folder(files.cache_folder(), "slots-")).absolute()
    if not (folder := files.expanded(given).absolute()).is_dir():
        raise UsageError(f"{given} is not a folder. Create it, and give it to the server too.")
    clear_stale_slots(folder)
    return folder


def _on_stop_signal() -> asyncio.Event:
    """Return an event that the first signal sets. A second one cancels the current task."""
    told, loop, main = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()

    def stop() -> None:
        if told.is_set() and main:
            main.cancel()
        told.set()

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            loop.add_signal_handler(number, stop)
    return told


async def _run(
    settings: Settings,
    listeners: list[socket.socket],
    upstream: Upstream,
    child: Child | None,
    keeper: Keeper,
    rung: str,
) -> None:
    told, checking = _on_stop_signal(), asyncio.create_task(keeper.check_store())

    async def announce() -> None:
        cap, urls = await asyncio.shield(checking), list(map(listening.url_of, listeners))
        await asyncio.sleep(_LOG_SECONDS)
        store = f"{settings.store_name} (cap {'unknown' if cap is None else units.format_size(cap)}, rung {rung})"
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
