"""Checking a Redis URL. redis-py itself accepts any option, and fails on it only when it connects."""

import inspect
import math
import re
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import redis
from redis.connection import URL_QUERY_ARGUMENT_PARSERS

from kvdelta.errors import UsageError
from kvdelta.store.backends.server import parse_options

# redis-py passes these on as they are written. It converts those in `URL_QUERY_ARGUMENT_PARSERS`, and the rest of a
# connection's arguments are objects that no URL can give.
_TEXT_OPTIONS = {
    *("host", "port", "username", "password", "protocol", "encoding", "encoding_errors"),
    *("client_name", "lib_name", "lib_version"),
    *("ssl_keyfile", "ssl_certfile", "ssl_password", "ssl_cert_reqs", "ssl_ciphers"),
    *("ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_ocsp_expected_cert"),
    *("ssl_validate_ocsp", "ssl_validate_ocsp_stapled"),
}
_POSITIVE_OPTIONS = ("socket_timeout", "socket_connect_timeout", "socket_read_size")


class RedisURL(NamedTuple):
    for_client: str  # Without `prefix`, which is kvdelta's own option.
    prefix: str
    label: str  # Without the password.
    tls: bool


def parse(url: str) -> RedisURL:
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0 or not re.fullmatch(r"/?\d*", parts.path) or "@" in parts.fragment:
            raise ValueError
    except ValueError:  # Its message could hold the password.
        raise UsageError(
            "That is not a Redis URL. Write one like redis://host:6379/0?prefix=name, and percent-encode any password."
        ) from None
    tls = parts.scheme == "rediss"
    options = parse_options(parts.query, {"prefix", *_client_options(tls)}, "Redis")
    prefix = options.pop("prefix", "kvdelta")
    if not re.fullmatch(r"[\w.-]+", prefix):
        raise UsageError("The Redis URL's option 'prefix' is not valid. Use letters, digits, and . _ or -.")
    for name, value in options.items():
        if not _is_valid(parts.scheme, name, value):
            raise UsageError(
                f"The Redis URL's option {name!r} has a value that redis-py cannot use. Correct it, or leave it out."
            )
    label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return RedisURL(parts._replace(query=urlencode(options)).geturl(), prefix, label, tls)


def _client_options(tls: bool) -> set[str]:
    """Return the URL options that the installed release of redis-py takes."""
    classes = (redis.ConnectionPool, *(redis.SSLConnection if tls else redis.Connection).__mro__)
    constructors = [vars(each)["__init__"] for each in classes if "__init__" in vars(each)]
    arguments = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    return arguments & {*_TEXT_OPTIONS, *URL_QUERY_ARGUMENT_PARSERS}


def _is_valid(scheme: str, name: str, value: str) -> bool:
    """Whether redis-py can make a connection object with this option. Nothing is contacted."""
    try:
        pool: Any = redis.ConnectionPool.from_url(f"{scheme}://?{urlencode({name: value})}")
        pool.connection_class(**pool.connection_kwargs).encoder.encode("text")
        return name not in _POSITIVE_OPTIONS or 0 < float(value) < math.inf
    except (redis.RedisError, ValueError, TypeError, LookupError):
        return False
