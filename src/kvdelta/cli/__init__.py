"""The command line. A command parses its options, calls the library and prints. It loads the core only as it runs."""

import io
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

import kvdelta
from kvdelta import extras
from kvdelta.cli import output, serve
from kvdelta.io import signals


def _commands(is_serving: bool) -> typer.Typer:
    """Return the commands. Setting up the others would delay the start of `serve`'s server, so it goes without them."""
    app = typer.Typer(help=kvdelta.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    app.command(cls=serve.ServeCommand)(serve.serve)
    if is_serving:
        return app
    from kvdelta.cli import bench, caches, chat, doctor, evaluate, llamacpp, measure, plan, profiles, stores

    for command in (
        measure.demo,
        profiles.calibrate,
        caches.prefill,
        caches.compress,
        caches.decompress,
        caches.inspect,
        caches.verify,
        chat.chat,
        measure.floors,
        plan.plan,
        doctor.doctor,
    ):
        app.command()(command)
    app.command("eval", cls=serve.ServeCommand)(evaluate.evaluate)
    app.add_typer(bench.app, name="bench")
    app.add_typer(llamacpp.app, name="llamacpp")
    app.add_typer(profiles.app, name="profile")
    app.add_typer(stores.app, name="store")
    return app


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"kvdelta {kvdelta.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main(commands: typer.Typer | None = None, name: str = "kvdelta") -> None:
    """Run a command, and print any error of kvdelta's or of the system's without a traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    is_serving = sys.argv[1:2] == ["serve"]
    has_server = is_serving or "--" in sys.argv
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: output.notice(f"Warning: {message}")
        try:
            with extras.needed("This command"):
                # On Windows, typer expands wildcards and variables as a shell would. A server's command goes as typed.
                (commands or _commands(is_serving))(prog_name=name, windows_expand_args=not has_server)
        except kvdelta.KVDeltaError as error:
            output.notice(f"Error: {error}")
            sys.exit(1)
        except OSError as error:
            output.notice(f"Error: {str(error).rstrip('.')}. Check the path, its permissions and free space.")
            sys.exit(1)


def run() -> None:
    """Run `main` as a process of its own. Every stop signal exits cleanly, so that temporary files are removed."""
    for stop in signals.heeded():
        if stop != signal.SIGINT:  # Python raises KeyboardInterrupt for it.
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe's encoding lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    main()
