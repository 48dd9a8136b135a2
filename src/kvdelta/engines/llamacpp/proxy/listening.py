"""The sockets that clients connect to, on the addresses that llama-server would have listened on."""

import contextlib
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvdelta.engines.llamacpp.proxy.access import is_socket
from kvdelta.errors import UsageError


@contextlib.contextmanager
def listening(hosts: Sequence[str], port: int) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        listeners = []
        for host in hosts:
            try:
                listener = stack.enter_context(_unix(Path(host)) if is_socket(host) else _tcp(host, port, hosts))
            except (OSError, OverflowError) as error:
                where = host if is_socket(host) else f"{host}, port {port}"
                raise UsageError(f"Cannot listen on {where}: {error}. Choose another --port or --host.") from error
            listeners.append(listener)
            port = port if is_socket(host) else listener.getsockname()[1]
        yield listeners


def _tcp(host: str, port: int, hosts: Sequence[str]) -> socket.socket:
    if ":" not in host:
        return socket.create_server((host, port))
    is_alone = sum(not is_socket(each) for each in hosts) == 1  # Only then does `::` take IPv4 too.
    return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6, dualstack_ipv6=is_alone)


@contextlib.contextmanager
def _unix(path: Path) -> Iterator[socket.socket]:
    if sys.platform == "win32":
        raise OSError("Python has no Unix sockets on Windows")
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)):  # A process that was killed has left it.
            path.unlink()
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def url_of(listener: socket.socket) -> str:
    address = listener.getsockname()
    if isinstance(address, str):
        return f"unix://{address}"
    return f"http://{f'[{address[0]}]' if ':' in address[0] else address[0]}:{address[1]}"
