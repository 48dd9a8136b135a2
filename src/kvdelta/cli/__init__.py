"""The command line. A command parses its options, calls the library and prints. It loads the core only as it runs."""

import os
import signal
import sys
import warnings
from typing import Annotated

import typer

import kvdelta
from kvdelta import extras
from kvdelta.cli import bench, caches, chat, doctor, llamacpp, measure, output, plan, profiles, serve, stores

app = typer.Typer(help=kvdelta.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=serve.ServeCommand)(serve.serve)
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
app.command("eval")(measure.evaluate)
app.add_typer(bench.app, name="bench")
app.add_typer(llamacpp.app, name="llamacpp")
app.add_typer(profiles.app, name="profile")
app.add_typer(stores.app, name="store")


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"kvdelta {kvdelta.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main(commands: typer.Typer = app, name: str = "kvdelta") -> None:
    """Run a command, and print any error of kvdelta's or of the system's without a traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: output.notice(f"Warning: {message}")
        try:
            with extras.needed("This command"):
                commands(prog_name=name)
        except kvdelta.KVDeltaError as error:
            output.notice(f"Error: {error}")
            sys.exit(1)
        except OSError as error:
            output.notice(f"Error: {str(error).rstrip('.')}. Check the path, its permissions and free space.")
            sys.exit(1)


def run() -> None:
    """Run `main` as a process of its own. SIGTERM and SIGHUP exit cleanly, so that temporary files are removed."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # A signal that is ignored, as under nohup, stays ignored.
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    main()
