"""Keeping the proxy's own server running, with its cache of prompts on or off as its model needs."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from kvdelta.engines.llamacpp.client import Caller
from kvdelta.engines.llamacpp.proxy import access
from kvdelta.engines.llamacpp.proxy.child import Child
from kvdelta.engines.llamacpp.proxy.front import Proxy
from kvdelta.errors import EngineError, UsageError
from kvdelta.io import files

_MOST_QUICK_EXITS, _POLL_SECONDS = 3, 0.02

_log = logging.getLogger(__name__)


class Supervisor:
    """The server's own cache is off where the proxy takes its place, and where it would mix API keys.

    That shows only once the model is loaded, and the server is then started again if need be. A note in the cache
    folder spares the same command that second start the next time.
    """

    def __init__(self, child: Child, proxy: Proxy, announce: Callable[[], Awaitable[None]]) -> None:
        self._child, self._proxy, self._announce = child, proxy, announce
        command = json.dumps([str(Path.cwd()), child.command.words]).encode()
        self._note = files.cache_folder() / "own-caches" / hashlib.sha256(command).hexdigest()[:32]

    async def run(self) -> None:
        """Run until it is cancelled. A server that has been ready is started again if it dies."""
        attempts, has_own_cache, has_switched = 0, self._note.exists(), False
        while True:
            self._proxy.is_starting = True
            async with self._child.running(has_own_cache) as process:
                ending, starting = asyncio.create_task(process.wait()), asyncio.create_task(self._get_ready())
                try:
                    await asyncio.wait([ending, starting], return_when=asyncio.FIRST_COMPLETED)
                    if starting.done():
                        if starting.result() != has_own_cache and not has_switched:
                            has_own_cache, has_switched = self._switch(starting.result()), True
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

    def _switch(self, has_own_cache: bool) -> bool:
        _log.info("Starting llama-server again, with its own cache of prompts %s.", "on" if has_own_cache else "off")
        try:
            with files.reporting("write", self._note):
                files.make_folder(self._note.parent)
                self._note.touch() if has_own_cache else self._note.unlink(missing_ok=True)
        except UsageError as error:
            _log.warning("%s", error)
        return has_own_cache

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
