"""`kvdelta serve`."""

import asyncio
import contextlib
import logging
import os
import warnings
from pathlib import Path
from typing import Annotated

import typer

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import UsageError
from kvdelta.io import files

_HOST, _PORT = "127.0.0.1", "8080"


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop the replies.
            output.notice(f"kvdelta: {record.getMessage()}")


def serve(
    command: Annotated[
        list[str] | None,
        typer.Argument(help="After --: the llama-server command that you would run.", show_default=False),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default, the command's --port, or 8080.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="By default, the command's --host, or 127.0.0.1.")] = None,
    store: options.Stores = None,
    max_bytes: Annotated[str | None, typer.Option(help="The store's cap, such as 50GB. It is 10GB at first.")] = None,
    bits: options.Bits = None,
    url: Annotated[
        str | None, typer.Option(help="A running server to stand in front of, in place of a command.")
    ] = None,
    slot_save_path: Annotated[Path | None, typer.Option(help="With --url: the server's folder of that name.")] = None,
    gguf: Annotated[Path | None, typer.Option(help="With --url: its model file, if that is not where it says.")] = None,
    namespace: Annotated[str, typer.Option(help="With --url: keeps apart servers whose flags change the cache.")] = "",
) -> None:
    """Run llama-server so that its conversations resume by themselves, across restarts and model swaps."""
    if bool(command) == bool(url):
        raise UsageError(
            "Give a command or --url, and not both. For example: kvdelta serve -- llama-server -m model.gguf"
        )
    if url and not url.startswith(("http://", "https://")):
        raise UsageError(f"{url!r} is not a server's address. Write one like http://127.0.0.1:8081.")
    if url and not slot_save_path:
        raise UsageError(
            "--url needs --slot-save-path. Start the server with that flag, and give the same folder here."
        )
    from kvdelta.engines.llamacpp.proxy import app, child, status
    from kvdelta.engines.llamacpp.proxy.front import Upstream
    from kvdelta.engines.llamacpp.server import clear_stale_slots

    parsed = child.Command.parse(command) if command else None
    taken = parsed.taken if parsed else {}
    if port is None and not taken.get("--port", _PORT).isdecimal():
        raise UsageError(f"The port {taken['--port']!r} is not a number. Give one from 1 to 65535.")
    address = host or taken.get("--host", _HOST), int(taken.get("--port", _PORT)) if port is None else port
    log = logging.getLogger("kvdelta")
    log.handlers, log.level = [_Notices()], logging.INFO
    warnings.showwarning = lambda message, *_, **__: log.warning(message)
    with contextlib.ExitStack() as stack:
        opened = kvdelta.Store(options.store_locations(store), kvdelta.Codec("auto", bits=bits), max_bytes)
        opened.check_shareable()
        stack.enter_context(opened)
        listener = stack.enter_context(app.listen(*address))
        if given := slot_save_path or taken.get("--slot-save-path"):
            if not (folder := files.expanded(given).absolute()).is_dir():
                raise UsageError(f"{given} is not a folder. Create it, and give it to the server too.")
            clear_stale_slots(folder)
        else:
            folder = stack.enter_context(files.scratch_folder(files.cache_folder(), "slots-")).absolute()
        own = child.Child(parsed, folder) if parsed else None
        settings = child.cache_settings(parsed.words, os.environ) if parsed else ()
        upstream = Upstream(own.url if own else (url or "").rstrip("/").removesuffix("/v1"), settings, gguf, namespace)
        here = f"http://{f'[{address[0]}]' if ':' in address[0] else address[0]}:{listener.getsockname()[1]}"
        log.info("Listening at %s. The status page is at %s%s", here, here, status.PAGE)
        try:
            asyncio.run(app.serve(listener, upstream, own, opened, folder))
        except asyncio.CancelledError:
            raise typer.Exit(130) from None
