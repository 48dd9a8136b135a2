"""The first steps of `kvdelta serve`: taking its address, and starting the server.

Nothing here imports NumPy, aiohttp or asyncio. Those load while the server loads its model.
"""

import contextlib
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvdelta.engines.llamacpp.options import Options
from kvdelta.engines.llamacpp.process import Process
from kvdelta.engines.llamacpp.proxy import access, listening
from kvdelta.engines.llamacpp.proxy.child import Child, Command
from kvdelta.engines.llamacpp.proxy.guardian import Guardian
from kvdelta.errors import UsageError
from kvdelta.io import files, scratch

if sys.platform == "win32":
    from kvdelta.io import windows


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


@dataclass(frozen=True)
class Launched:
    """Sockets on which nobody answers yet, and the proxy's own server, if it has one.

    Args:
        options: The server's, if they can be seen.
    """

    listeners: list[socket.socket]
    slot_folder: Path
    options: Options | None
    child: Child | None
    guard: Guardian | None


@contextlib.contextmanager
def launched(settings: Settings) -> Iterator[Launched]:
    """Start the server without waiting for it. However the block ends, the server ends too."""
    source = Process.at(settings.server) if isinstance(settings.server, str) else settings.server
    if options := source.options if source else None:
        access.check_tools(options, settings.hosts)
    with contextlib.ExitStack() as stack:
        listeners = stack.enter_context(listening.listening(settings.hosts, settings.port))
        folder, child, guard = _slot_folder(settings.slot_folder, stack), None, None
        if sys.platform == "win32":
            windows.end_descendants_at_exit()
        if isinstance(settings.server, Command):
            if sys.platform != "win32":
                guard = stack.enter_context(contextlib.closing(Guardian()))
            is_private = all(map(access.is_socket, settings.hosts))
            private = stack.enter_context(scratch.folder()) / "server.sock" if is_private else None
            child = Child(settings.server, folder, guard, private)
            stack.callback(child.kill)
            stack.callback(child.ask_to_end)
            child.start()
        yield Launched(listeners, folder, options, child, guard)


def _slot_folder(given: files.StrPath | None, stack: contextlib.ExitStack) -> Path:
    if not given:
        return stack.enter_context(files.scratch_folder(files.cache_folder(), "slots-")).absolute()
    if not (folder := files.expanded(given).absolute()).is_dir():
        raise UsageError(f"{given} is not a folder. Create it, and give it to the server too.")
    return folder
