from benchmarks.commands import app
from kvdelta import cli

cli.main(app, "python -m benchmarks")
