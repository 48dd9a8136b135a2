"""The benchmarks' command line. A command imports its benchmark only when it runs."""

import typer

from benchmarks.commands import library, llamacpp, vllm
from benchmarks.stores import commands as stores

app = typer.Typer(
    help="kvdelta's benchmarks.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for commands in (library, llamacpp, vllm):
    app.add_typer(commands.app)
app.add_typer(stores.app, name="store")
