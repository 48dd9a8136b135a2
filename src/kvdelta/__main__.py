from kvdelta.cli import run

run()
