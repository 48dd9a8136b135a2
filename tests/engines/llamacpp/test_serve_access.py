"""`kvdelta serve` keeps llama-server's protections and addresses. Every server here listens on loopback."""

import asyncio
import os
import socket
import stat
import subprocess
import sys
from unittest import mock

import aiohttp
import ggufs
import httpx2
import psutil
import pytest
import servers
import serving
from aiohttp.test_utils import make_mocked_request
from serving import Chat, passage, proxied

import kvdelta
from benchmarks import proxy
from kvdelta.engines.llamacpp.client import call
from kvdelta.engines.llamacpp.proxy import access
from kvdelta.engines.llamacpp.proxy.gate import Gate
from kvdelta.engines.llamacpp.proxy.held import Label

pytestmark = pytest.mark.engine

TOOLS = "--tools", "read_file"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return ggufs.tiny("plain", tmp_path_factory.mktemp("ggufs") / "m.gguf")


@pytest.fixture(scope="module")
def current():
    return servers.llama_server("current")


@pytest.mark.parametrize("flags", [TOOLS, ("--agent",), ("--mcp-servers-json", "{}"), ("--ui-mcp-proxy",)])
def test_tools_are_refused_on_a_public_address_before_it_is_opened(gguf, current, run, flags, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)
    assert "--api-key" in run("serve", "--host", "0.0.0.0", "--", current, "-m", gguf, *flags).error
    assert "--api-key" in run("serve", "--", current, "-m", gguf, "--host", "127.0.0.1,0.0.0.0", *flags).error


def test_tools_that_only_a_wrapper_or_a_running_server_knows_of_are_refused_too(gguf, current, tmp_path):
    """The proxy is made to take its loopback address for a public one."""
    program = "from kvdelta.engines.llamacpp.proxy import access; access.is_public = bool; import kvdelta.__main__"
    serve = sys.executable, "-c", program, "serve", "--port", "0", "--store", tmp_path / "store"
    wrapper = "sh", "-c", f'"$@" {" ".join(TOOLS)}', "sh", current, "-m", gguf, "--offline"
    with serving.running(current, "-m", gguf, *TOOLS) as server:
        for rest in (("--", *wrapper), ("--url", server.url, "--slot-save-path", tmp_path)):
            done = subprocess.run([*serve, *rest], capture_output=True, text=True, timeout=120, check=False)
            assert done.returncode == 1 and "open to the network" in done.stderr


def test_every_request_is_judged_as_the_bare_server_judges_it(gguf, current, tmp_path):
    def statuses(url):
        here = url.removeprefix("http://")
        senders = [
            {},
            {"Host": "rebound.example"},
            {"Host": "rebound.example", "Origin": "http://rebound.example"},
            {"Origin": f"http://{here}", "Sec-Fetch-Site": "same-origin"},
            {"Origin": "http://localhost:1"},
            {"Sec-Fetch-Site": "cross-site"},
        ]
        routes = [("GET", "/tools"), ("GET", "/slots"), ("POST", "/completion"), ("POST", "/slots/0?action=erase")]
        asked = {"prompt": "Hi", "n_predict": 1}
        sent = [
            (method, route, headers) for method, route in routes for headers in senders[: 1 if "slots" in route else 9]
        ]
        return [
            httpx2.request(method, url + route, headers=x, json=asked if method == "POST" else None).status_code
            for method, route, x in sent
        ]

    flags = *TOOLS, "--no-slots"
    with serving.running(current, "-m", gguf, *flags) as bare:
        expected = statuses(bare.url)
    with proxied(tmp_path / "store", gguf, *flags, program=current) as running:
        assert statuses(running.url) == expected and set(expected) == {200, 403, 501}
        assert httpx2.get(f"{running.url}/kvdelta/status", headers={"Host": "rebound.example"}).status_code == 403
        assert len(running.status()["requests"]) == 2


def arriving(local, peer, **headers):
    transport = mock.Mock()
    transport.get_extra_info = lambda name, default=None: {"sockname": (local, 1), "peername": (peer, 2)}.get(name)
    return make_mocked_request("GET", "/", headers, transport=transport)


def test_a_request_from_the_network_is_not_held_to_the_rule_for_loopback():
    upstream, lan = "http://127.0.0.1:9", ("192.0.2.1", "192.0.2.2")
    own_page = arriving(*lan, Host="box:8080", Origin="http://BOX:8080")
    assert access.origin_headers(own_page, upstream) == {"Origin": upstream}
    other_page = arriving(*lan, Host="box:8080", Origin="http://other")
    assert access.origin_headers(other_page, upstream) == {"Origin": "http://other"}
    assert not access.is_from_this_machine(arriving(*lan, Host="localhost"))
    assert access.is_from_this_machine(arriving("::1", "::1", Host="[::1]:8080"))


def test_without_a_key_prompts_are_shown_only_on_this_machine(build, gguf, tmp_path):
    with proxied(tmp_path / "store", gguf) as running:
        Chat(1).say(running.url)
        running.wait_until(lambda: running.status()["requests"])
        senders = ({}, {"Host": "rebound.example"}, {"X-Forwarded-For": "192.0.2.2"})
        statuses = [httpx2.get(f"{running.url}/kvdelta/requests/1", headers=each).status_code for each in senders]
    assert statuses == [200, 403, 403]


def test_keys_share_nothing_whatever_the_request(build, gguf, tmp_path):
    def reused(reply):
        if "timings" not in reply and isinstance(reply, dict):
            return reply["usage"]["cache_read_input_tokens"]
        return max(each["timings"]["cache_n"] for each in (reply if isinstance(reply, list) else [reply]))

    def chat(index):
        return {"messages": [{"role": "user", "content": passage(index, 500)}], "max_tokens": 2}

    requests = [
        ("/v1/chat/completions", chat(1) | {"n": 2}),
        ("/v1/chat/completions", chat(2) | {"id_slot": 0}),
        ("/completion", {"prompt": [passage(3, 500), passage(4, 500)], "n_predict": 2}),
        ("/v1/messages", chat(5)),
    ]
    with proxied(tmp_path / "store", gguf, "--api-key", "one,two", "-np", 3) as running:
        for route, body in requests:
            call(running.url, route, body, api_key="one")
            count = reused(call(running.url, route, body, api_key="two"))
            if route == "/v1/messages":  # The reply may count what the proxy has prefilled ahead.
                running.wait_until(lambda: len(running.status("two")["requests"]) == 3)
                count = running.status("two")["requests"][0]["reused"]
            assert count < 12, route
        assert reused(call(running.url, *requests[0], api_key="one")) > 300


def test_it_listens_where_the_server_would(gguf, current, tmp_path_factory):
    """A server that was given only Unix sockets must not be open to other users on a port."""
    folder = tmp_path_factory.mktemp("s")
    paths = [folder / "a.sock", folder / "b.sock"]
    command = [sys.executable, "-m", "kvdelta", "serve", "--store", folder / "store", "--", current, "-m", gguf]
    with subprocess.Popen([*command, "--host", f"{paths[0]},{paths[1]}"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith(f"kvdelta: Listening at unix://{paths[0]} and") for line in process.stderr)
            for path in paths:
                with httpx2.Client(transport=httpx2.HTTPTransport(uds=str(path))) as client:
                    reply = client.post("http://localhost/completion", json={"prompt": passage(1), "n_predict": 1})
            family = psutil.Process(process.pid).children()
            (private,) = [x.laddr for each in family for x in each.net_connections("all") if x.laddr]
            assert reply.json()["timings"]["cache_n"] > 900
            assert stat.S_IMODE(os.stat(os.path.dirname(private)).st_mode) == 0o700  # noqa: PTH116, PTH120
        finally:
            process.terminate()
            process.communicate()
    assert not any(path.exists() for path in paths)


def test_a_websocket_passes_through(gguf, current, tmp_path):
    async def first_message(url, key):
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
            try:
                async with session.ws_connect(f"{url}/v1/realtime") as connection:
                    message = await connection.receive_json(timeout=30)
                    return message["type"], message.get("error")
            except aiohttp.WSServerHandshakeError as error:
                return error.status

    with serving.running(current, "-m", gguf, "--api-key", "one") as bare:
        expected = [asyncio.run(first_message(bare.url, key)) for key in ("one", "wrong")]
        with proxy.serving("--store", tmp_path / "store", "--url", bare.url, "--slot-save-path", tmp_path) as running:
            assert [asyncio.run(first_message(running.url, key)) for key in ("one", "wrong")] == expected
    assert isinstance(expected[0], tuple) and expected[1] == 401


def test_a_request_that_the_server_places_never_runs_beside_another_key_s():
    async def play():
        gate, order = Gate(), []

        async def visit(key, is_exclusive):
            leave = await gate.enter(Label(key, ()), is_exclusive)
            order.append(f"+{key}")
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            order.append(f"-{key}")
            leave()

        await asyncio.gather(
            visit("a", False), visit("b", False), visit("c", True), visit("c", False), visit("a", False)
        )
        return "".join(order)

    assert asyncio.run(play()) == "+a+b-a-b+c+c-c-c+a-a"


def test_rows_of_an_unknown_key_are_never_stored(gguf, current, tmp_path):
    with serving.running(current, "-m", gguf, "--api-key", "one,two", "--slot-save-path", tmp_path) as server:
        serving.first_token(server.url, passage(1), "one")
        with proxy.serving("--store", tmp_path / "store", "--url", server.url, "--slot-save-path", tmp_path) as running:
            assert serving.first_token(running.url, passage(1), "two")[0] == 0
    assert [bool(each.namespace) for each in kvdelta.Store(tmp_path / "store").conversations()] == [True]
