"""Wine 8 does not say which process owns a socket, so here a process listens on the `--port` that it was given."""

import itertools
from types import SimpleNamespace

import psutil


def net_connections(process, kind):
    ports = [int(value) for flag, value in itertools.pairwise(process.cmdline()) if flag == "--port"]
    return [SimpleNamespace(laddr=("127.0.0.1", port), raddr=()) for port in ports]


psutil.Process.net_connections = net_connections
