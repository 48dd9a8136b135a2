"""`kvdelta serve`."""

import contextlib
import gc
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import kvdelta
from kvdelta.cli import options, output
from kvdelta.errors import UsageError


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop the replies.
            output.notice(f"kvdelta: {record.getMessage()}")


class ServeCommand(TyperCommand):
    """Names a forgotten `--`, which would otherwise show as an unknown option of kvdelta's own."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        unknown = [word for word in args if re.match("--?[a-z]", word) and word.partition("=")[0] not in own]
        if unknown and "--" not in args and "--url" not in args:
            raise UsageError(
                f"{unknown[0]} is not an option of kvdelta {self.name}. Is it the server's? Put -- before the "
                f"server's command, as in: kvdelta {self.name} -- llama-server -m model.gguf"
            )
        return super().parse_args(ctx, args)


def serve(
    command: options.ServerWords = None,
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
    namespace: Annotated[str, typer.Option(help="Keeps these caches apart from others in the store.")] = "",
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
    from kvdelta.engines.llamacpp.options import Options
    from kvdelta.engines.llamacpp.proxy import launch
    from kvdelta.engines.llamacpp.proxy.child import Command

    server = Command.parse(command) if command else (url or "").rstrip("/").removesuffix("/v1")
    typed = server.options if isinstance(server, Command) else Options((), Path.cwd())
    if port is None and not typed.port.strip().isdecimal():
        raise UsageError(f"The port {typed.port!r} is not a number. Give one from 1 to 65535.")
    log, locations = logging.getLogger("kvdelta"), options.store_locations(store)
    log.handlers, log.level = [_Notices()], logging.INFO
    warnings.showwarning = lambda message, *_, **__: log.warning(message)
    settings = launch.Settings(
        server,
        hosts=[each.strip() for each in host.split(",")] if host else typed.hosts,
        port=int(typed.port) if port is None else port,
        store_name=_without_secrets(locations[-1]),
        slot_folder=slot_save_path or typed.value("slot-save-path"),
        gguf=gguf,
        namespace=namespace,
    )
    with launch.launched(settings) as launched:
        with _without_collections():
            from kvdelta.engines.llamacpp.proxy import app  # These take about as long to load as a small model does.
            from kvdelta.store import engine_of

        opened = kvdelta.Store(locations, kvdelta.Codec("auto", bits=bits), max_bytes)
        engine_of(opened).check_shareable()
        with opened:
            app.serve(settings, launched, opened)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Keep the garbage collector away from all that is made up to the end of the block, since modules never die."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _without_secrets(location: str) -> str:
    """A store's URL may have a password before its host or among its options."""
    return re.sub(r"(?<=://).*@", "", location.partition("?")[0])
