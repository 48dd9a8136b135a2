"""Keeping the proxy's own server running, with its cache of prompts on or off as its model needs."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from kvdelta.engines.llamacpp.client import Caller
from kvdelta.engines.llamacpp.proxy import access
from kvdelta.engines.llamacpp.proxy.child import Child
from kvdelta.engines.llamacpp.proxy.front import Proxy
from kvdelta.errors import EngineError, UsageError

_MOST_QUICK_EXITS, _POLL_SECONDS = 3, 0.02

_log = logging.getLogger(__name__)


class Supervisor:
    """The server's own cache is off where the proxy takes its place, and where it would mix API keys.

    That shows only once the model is loaded, and the server is then started again if need be.
    """

    def __init__(self, child: Child, proxy: Proxy, announce: Callable[[], Awaitable[None]]) -> None:
        self._child, self._proxy, self._announce = child, proxy, announce

    async def run(self) -> None:
        """Run until it is cancelled. A server that has been ready is started again if it dies."""
        attempts, has_switched = 0, False
        while True:
            self._proxy.is_starting = True
            async with self._running() as ending:
                starting = asyncio.create_task(self._get_ready())
                try:
                    await asyncio.wait([ending, starting], return_when=asyncio.FIRST_COMPLETED)
                    if starting.done():
                        if starting.result() != self._child.has_own_cache and not has_switched:
                            has_switched = True
                            self._switch()
                            continue
                        self._proxy.is_starting, attempts = False, _MOST_QUICK_EXITS + 1
                        await self._announce()
                    status = await ending
                finally:
                    starting.cancel()
            if status == 0 and not attempts:  # As after --version or --help.
                return
            if (attempts := attempts - 1) <= 0:
                raise EngineError(f"llama-server ended with status {status}. Its own output above says why.")
            _log.warning("llama-server ended with status %s, and is started again.", status)

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[asyncio.Task[int]]:
        """Have the server run during the block. Yields a task that gives its exit status."""
        try:
            yield asyncio.create_task(asyncio.to_thread(self._child.start().wait))
        finally:
            try:
                await asyncio.to_thread(self._child.ask_to_end)
            finally:
                self._child.kill()

    def _switch(self) -> None:
        state = "off" if self._child.has_own_cache else "on"
        _log.info("Starting llama-server again, with its own cache of prompts %s.", state)
        try:
            self._child.switch_own_cache()
        except UsageError as error:
            _log.warning("%s", error)

    async def _get_ready(self) -> bool:
        """Wait for the model, check the server, and return whether it needs its own cache."""
        proxy, caller = self._proxy, Caller(self._proxy.session, self._child.url, {})
        while not await _answers(caller):
            await asyncio.sleep(_POLL_SECONDS)
        self._child.note_ready()
        process, typed = self._child.find(), self._child.command.options
        options = process.options if process else typed
        access.check_tools(options, proxy.hosts)
        keys = options.api_keys
        credentials = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
        try:
            client = await proxy.admit_caller(Caller(proxy.session, caller.url, credentials))
            # A router passes its flags to all its models, and the proxy may be unable to cache some of those.
            is_needed = client.props.get("role") == "router" or (await proxy.pool(client)).model.has_given_up
        except EngineError as error:
            _log.warning("The model will be looked at when its first request comes. %s", error)
            return False
        if keys and not proxy.needs_key and access.is_public(proxy.hosts):
            raise UsageError(
                "This llama-server ignores the API key in its config.ini. Give it --api-key, or upgrade it."
            )
        is_needed |= options.is_on("connect")  # The clients of its tunnel do not pass through the proxy.
        return is_needed and len(keys) <= 1 and typed.cache_bytes > 0


async def _answers(caller: Caller) -> bool:
    try:
        await caller.call("/health")
    except EngineError:
        return False
    return True
