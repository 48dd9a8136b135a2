"""llama-server's protections, on the addresses that the user gave. The server itself sees only a private one."""

import ipaddress
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvdelta.engines.llamacpp.options import Options
from kvdelta.errors import UsageError

if TYPE_CHECKING:
    from aiohttp import web

TOOL_ROUTES = ("/tools", "/cors-proxy")
EXPOSED_TOOLS = (
    "llama-server's tools and MCP proxy would be open to the network, where anyone could run commands with them. "
    "Give it --api-key, or listen on 127.0.0.1, or on a trusted network give it --allow-unauthenticated-tools."
)
_FETCH_HEADERS = ("Origin", "Sec-Fetch-Site", "Sec-Fetch-Mode")
_FORWARDING_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


def is_socket(host: str) -> bool:
    return host.endswith(".sock")


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address((host or "").strip("[]"))
    except ValueError:
        return host == "localhost"
    return bool((getattr(address, "ipv4_mapped", None) or address).is_loopback)


def is_public(hosts: Sequence[str]) -> bool:
    return not all(is_socket(host) or is_loopback(host) for host in hosts)


def allows_open_tools(options: Options | None) -> bool:
    return options is not None and options.is_on("allow-unauthenticated-tools")


def check_tools(options: Options, hosts: Sequence[str]) -> None:
    if options.has_tools and is_public(hosts) and not options.api_keys and not allows_open_tools(options):
        raise UsageError(EXPOSED_TOOLS)


def origin_headers(request: "web.Request", upstream: str) -> dict[str, str]:
    """Return the headers by which the server tells where a browser's request comes from.

    The server checks the Host of a request that reaches it on loopback, against DNS rebinding. It also accepts an
    Origin that equals the Host. So it is shown the client's Host only if the client came in on loopback too.
    """
    from yarl import URL  # Imported late, since this module is loaded before the server starts.

    headers = {name: request.headers[name] for name in _FETCH_HEADERS if name in request.headers}
    host, local = request.headers.get("Host"), request.get_extra_info("sockname")
    if host and isinstance(local, tuple) and is_loopback(local[0]) and is_loopback(URL(upstream).host):
        return headers | {"Host": host}
    if host and headers.get("Origin", "").partition("://")[2].lower() == host.lower():
        return headers | {"Origin": str(URL(upstream).origin())}
    return headers


def is_from_this_machine(request: "web.Request") -> bool:
    """Whether a request comes neither from the network, nor through a reverse proxy, nor from a rebound page."""
    if any(name in request.headers for name in _FORWARDING_HEADERS):
        return False
    if not isinstance(request.get_extra_info("sockname"), tuple):  # A Unix socket.
        return True
    host = request.headers.get("Host", "").lower()
    name = host.partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(request.remote) and (is_loopback(name) or name in ("0.0.0.0", "[::"))
