"""Calls to llama-server's JSON routes."""

import functools
import json
from typing import Any

import httpx2

from kvdelta.errors import EngineError

_TIMEOUT = httpx2.Timeout(600, connect=10)  # Long, because the server saves a slot only once its request has ended.
_tls = functools.cache(httpx2.create_ssl_context)  # Reading the certificates takes far longer than a local request.


class Refused(EngineError):
    """The server answered with an error."""


def call(url: str, route: str, body: object = None, field: str | None = None, api_key: str | None = None) -> Any:
    """A POST of `body`, or without one a GET. Returns the reply, or one field of it."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    try:
        response = httpx2.request(
            method,
            url + route,
            content=content,
            headers=headers,
            timeout=_TIMEOUT,
            follow_redirects=True,
            verify=_tls(),
            trust_env=False,  # HTTP_PROXY would send the prompts and the API key to another machine.
        )
        if response.is_error:
            raise Refused(
                f"The server refused {route}: {response.text[:300]}\nCheck the API key and its --slot-save-path."
            )
        return response.json() if field is None else response.json()[field]
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError, TypeError) as error:
        raise EngineError(f"No llama-server answers at {url} ({error}). Check the address.") from error
