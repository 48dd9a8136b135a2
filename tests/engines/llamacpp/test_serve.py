"""`kvdelta serve` in front of a real llama-server, on tiny random models, with the official `openai` client."""

import base64
import functools
import http.client
import io
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ggufs
import httpx2
import numpy as np
import openai
import psutil
import pytest
import servers
import serving
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from serving import Chat, assume_slow_prefills, bare, client, first_token, passage, proxied

import kvdelta
from benchmarks import proxy
from kvdelta.engines.llamacpp.client import call
from kvdelta.engines.llamacpp.proxy.report import Record, Report
from kvdelta.store.costs import CostModel

pytestmark = pytest.mark.engine

TOOL = {"name": "look", "description": "Looks é up."}
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    return {kind: ggufs.tiny(kind, folder / f"{kind}.gguf") for kind in ggufs.KINDS}


@pytest.fixture(scope="module")
def shared(build, models, tmp_path_factory):
    """One slot, so that any other request pushes a conversation out."""
    folder = tmp_path_factory.mktemp("shared")
    lora = "--lora-scaled", f"{ggufs.adapter(folder / 'lora.gguf')}:0"
    with proxied(
        folder / "store", models["plain"], "--metrics", "--cache-reuse", "16", "--skip-chat-parsing", *lora
    ) as running:
        yield running
        assert "Traceback" not in running.log and "not saved" not in running.log


def latest_request(running, key=None):
    return running.status(key)["requests"][0]


def turn(running, chat, **options):
    """Where the proxy has prefilled ahead, the reply's `cache_n` counts that too. The page has the one before."""
    share, reply = chat.say(running.url, **options)
    record = latest_request(running)
    return min(share, record["reused"] / record["tokens"]), reply


def push_out(running):
    """Have another prompt take the slot, and wait until the last one is in the store."""
    call(running.url, "/completion", {"prompt": "Something else.", "n_predict": 1})
    running.wait_until(lambda: not running.status()["waiting"])


@pytest.mark.parametrize("kind", ["plain", "sliding", "hybrid"])
def test_interleaved_chats_resume_after_a_restart_on_the_current_server(build, models, tmp_path, kind):
    chats = [Chat(index) for index in range(3)]
    with proxied(tmp_path / "store", models[kind]) as running:
        shares = [turn(running, chat, stream=index == 1)[0] for index in range(2) for chat in chats]
        family = psutil.Process(running.process.pid).children(recursive=True)
    assert max(shares[:3]) < 0.05 and min(shares[3:]) > 0.95
    assert running.process.returncode == 0 and not psutil.wait_procs(family, 10)[1]
    with bare(models[kind], tmp_path / "slots") as url:
        expected = []
        for index in range(3):
            expected.append([(chat := Chat(index)).say(url), chat.say(url), chat.say(url)][-1][1])
    assume_slow_prefills()
    with proxied(tmp_path / "store", models[kind], program=servers.llama_server("current")) as running:
        shares, replies = zip(*(turn(running, chat) for chat in chats), strict=True)
        assert min(shares) > 0.95 and latest_request(running)["restored"] > 900
    assert len({round(logprob, 1) for _, logprob in expected}) > 1
    for (text, logprob), theirs in zip(replies, expected, strict=True) if build == "current" else ():
        assert (text, pytest.approx(logprob, abs=0.03)) == theirs


@pytest.mark.parametrize(("kind", "cache"), [("plain", "q4_0"), ("sliding", "q8_0"), ("latent", "f16")])
def test_with_bits_chats_resume_from_sequential_and_everything_says_lossy(models, tmp_path, kind, cache):
    flags, chats = ("-fa", "on", "-ctk", cache, "-ctv", cache), [Chat(3 * index) for index in range(6)]
    serving = functools.partial(
        proxied, tmp_path / "store", models[kind], *flags, program=servers.llama_server("current")
    )
    with serving(options=("--bits", "2")) as running:
        for chat in chats:
            chat.say(running.url)
        assert running.status()["store"]["rung"] == "sequential@2, lossy" and "sequential@2, lossy" in running.log
    with kvdelta.Store(tmp_path / "store", kvdelta.Codec("auto", bits=2)) as store:
        store.learn()
        assume_slow_prefills()
        with serving(options=("--bits", "2")) as running:
            assert turn(running, chats[0], text=passage(40, 600))[0] > 0.7
        assert not store.verify() and 1.5 < store.stats().lossy_bits < 2.5
        assert all(each.rungs[-1] == "scan" for each in store.branches() if each.stop > 900)
    with serving() as running:
        assert turn(running, chats[1])[0] < 0.05 and "are not used without --bits" in running.log


def test_a_slow_first_restore_does_not_stop_the_next():
    costs = CostModel()
    costs.note_prefill(0, 1000, 1.0)
    costs.note_restore(1000, 5.0)
    assert costs.is_worth(1000, 1000)
    costs.note_restore(1000, 5.0)
    assert not costs.is_worth(1000, 1000)


def test_transformers_is_never_loaded(models, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with proxied(tmp_path / "store", models["plain"], program=servers.llama_server("current")) as running:
        for index in range(6):
            Chat(index * 3).say(running.url)
        running.wait_until(
            lambda: running.status()["store"]["rung"] != "fast" or kvdelta.Store(tmp_path / "store").choices()
        )
        assert " kvdelta.store.auto.learner" in running.log and " transformers" not in running.log


def test_a_warm_turn_is_left_to_its_slot(shared):
    chat = Chat(4)
    chat.say(shared.url)
    assert chat.say(shared.url, "And then? " * 3)[0] > 0.95 and latest_request(shared)["restored"] == 0


def anthropic_request(turns):
    call_, result = {"type": "tool_use", "id": "1", "name": "look", "input": {"word": "é"}}, passage(6, 400)
    result = [{"type": "text", "text": result}, {"type": "tool_reference", "tool_name": "look"}]
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "text", "text": "I will."}, call_]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
    ]
    more = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Good."}] * turns
    system = [
        {"type": "text", "text": f"x-anthropic-billing-header: cch={turns:05};"},
        {"type": "text", "text": passage(5)},
    ]
    tools = [TOOL | {"input_schema": SCHEMA, "defer_loading": True}]
    return {"system": system, "messages": messages + more, "tools": tools, "max_tokens": 1}


def test_every_dialect_resumes(shared):
    def messages(turns):
        usage = call(shared.url, "/v1/messages", anthropic_request(turns))["usage"]
        return usage["cache_read_input_tokens"] + usage["input_tokens"]

    def responses(turns):
        items = [
            {"role": "user", "content": "Look."},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "I will."}]},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"word": "x"}'},
            {"type": "function_call_output", "call_id": "1", "output": passage(8, 400)},
            *[{"role": "user", "content": "Good."}] * turns,
        ]
        tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
        events = api.responses.create(
            instructions=passage(7), input=items, tools=tools, max_output_tokens=1, stream=True
        )
        return list(events)[-1].response.usage.input_tokens

    def completions(turns):
        prompt = passage(9) + " More." * turns
        return api.completions.create(model="any", prompt=[prompt], max_tokens=1).usage.prompt_tokens

    with client(shared.url) as api:
        for ask in (messages, responses, completions):
            ask(0)
            push_out(shared)
            tokens, record = ask(1), latest_request(shared)
            assert record["tokens"] == tokens and record["restored"] > 0.95 * tokens, ask


def test_requests_are_listed_as_they_arrived_and_not_as_they_ended():
    report = Report()
    for arrived in (2, 3, 1):
        report.add(Record("key", "/completion", None, 1, time=arrived), np.array([7]))
    assert [each["time"] for each in report.requests("key")] == [3, 2, 1]


def test_other_requests_pass_through(shared):
    before = latest_request(shared) if shared.status()["requests"] else None
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
    assert (
        "image input is not supported"
        in httpx2.post(f"{shared.url}/v1/chat/completions", json={"messages": [image]}).text
    )
    assert len(call(shared.url, "/completion", {"prompt": ["a", "b"], "n_predict": 1})) == 2
    assert call(shared.url, "/tokenize", {"content": "a b"})["tokens"] and call(shared.url, "/v1/models")["data"]
    for body in (b"{", b"{}", b"[1]", b'{"messages": 3}', b"[" * 100000):
        assert httpx2.post(f"{shared.url}/v1/chat/completions", content=body).status_code in (400, 500)
    assert httpx2.get(f"{shared.url}/no%2Fsuch?route").status_code == 404
    assert (shared.status()["requests"] or [None])[0] == before


def test_a_body_over_the_limit_is_refused_before_it_is_sent(shared):
    connection = http.client.HTTPConnection(shared.url.removeprefix("http://"), timeout=10)
    connection.putrequest("POST", "/v1/chat/completions")
    connection.putheader("Content-Length", str(1 << 30))
    connection.endheaders()
    reply = connection.getresponse()
    assert reply.status == 413 and "64 MiB" in json.loads(reply.read())["error"]["message"]


def test_an_adapter_s_rows_are_never_taken_for_the_model_s(shared):
    prompt, lora = passage(10), [{"id": 0, "scale": 1.0}]
    _, adapted = first_token(shared.url, prompt, lora=lora)
    push_out(shared)
    reused, plain = first_token(shared.url, prompt)
    assert reused < 5 and plain != pytest.approx(adapted, abs=0.05)
    reused, again = first_token(shared.url, prompt, lora=lora)
    assert reused > 900 and again == pytest.approx(adapted, abs=0.01)
    reused, again = first_token(shared.url, prompt)
    assert reused > 900 and again == pytest.approx(plain, abs=0.01)
    call(shared.url, "/lora-adapters", lora)
    reused, for_all = first_token(shared.url, prompt)
    call(shared.url, "/lora-adapters", [{"id": 0, "scale": 0.0}])
    assert reused > 900 and for_all == pytest.approx(adapted, abs=0.01)


def test_chunks_that_the_server_shifted_are_not_stored(build, models, tmp_path):
    opening, cut, rest = passage(11, 300), " " + passage(12, 300), " " + passage(13, 900)
    with proxied(tmp_path / "store", models["plain"], "--cache-reuse", "16") as running:
        first_token(running.url, opening + cut + rest)
        assert first_token(running.url, opening + rest)[0] > 600
    assume_slow_prefills()
    with proxied(tmp_path / "store", models["plain"]) as running:
        assert 100 < first_token(running.url, opening + rest)[0] < 300


def test_a_shifted_context_is_not_stored(build, models, tmp_path):
    with proxied(tmp_path / "store", models["plain"], "--ctx-size", "512", "--context-shift") as running:
        asked = {"prompt": passage(1, 600), "n_predict": 200, "ignore_eos": True}
        assert call(running.url, "/completion", asked)["truncated"]
    assert kvdelta.Store(tmp_path / "store").stats().stored_tokens == 0


def test_metrics_follow_the_server_s_own(shared):
    chat = Chat(14)
    chat.say(shared.url)
    push_out(shared)
    chat.say(shared.url)
    shared.wait_until(lambda: shared.status()["store"]["tokens"] and shared.status()["store"]["written"]["store"])
    families = list(text_string_to_metric_families(httpx2.get(f"{shared.url}/metrics").text))
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["llamacpp:prompt_tokens_total"].value > 900
    sizes = {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}
    assert sizes["kvdelta_written_bytes_total", "store"] > 0 < sizes["kvdelta_store_bytes", "rows"]
    assert samples["kvdelta_reused_tokens_total"].value >= samples["kvdelta_restored_tokens_total"].value > 900
    assert samples["kvdelta_store_info"].labels["rung"]


@pytest.fixture
def browser():
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    options.binary_location = str(servers.firefox())
    options.set_preference("network.proxy.type", 1)  # Anything but loopback goes to a port that nothing serves.
    (closed,) = servers.free_ports(1)
    for scheme in ("http", "ssl"):
        options.set_preference(f"network.proxy.{scheme}", "127.0.0.1")
        options.set_preference(f"network.proxy.{scheme}_port", closed)
    geckodriver = Path(servers.program("geckodriver"))
    libraries = {"LD_LIBRARY_PATH": str(geckodriver.parents[1] / "lib")}  # Where conda-forge puts GTK.
    with webdriver.Firefox(options, webdriver.FirefoxService(str(geckodriver), env=os.environ | libraries)) as driver:
        yield driver


def test_keys_share_nothing_and_the_page_shows_prompts_as_text(build, models, tmp_path, browser):
    markup, chat = "<img src=x onerror=alert(1)>", Chat(1)
    with proxied(tmp_path / "store", models["plain"], "--api-key", "one,two") as running:
        with pytest.raises(openai.AuthenticationError):
            chat.copy().say(running.url, key="three")
        for route in ("/kvdelta/status", "/kvdelta/requests/1", "/metrics"):
            assert httpx2.get(running.url + route).status_code == 401
        chat.say(running.url, key="one")
        assert chat.copy().say(running.url, key="two")[0] < 0.01
        assert chat.say(running.url, markup, key="one")[0] > 0.9
        ours = latest_request(running, "one")
        assert len(running.status("two")["requests"]) == 1
        assert (
            httpx2.get(f"{running.url}/kvdelta/requests/{ours['id']}", headers={"X-Api-Key": "two"}).status_code == 404
        )

        def shown(selector):
            return WebDriverWait(browser, 30).until(lambda _: browser.find_element("css selector", selector).text)

        browser.get(f"{running.url}/kvdelta")
        assert "API key" in shown("#message")
        browser.find_element("id", "key").send_keys("one", webdriver.Keys.ENTER)
        assert f"{ours['restored']:,}" in shown("#requests tr") and shown("#rung") == "fast"
        assert "onerror" not in browser.page_source
        browser.find_element("css selector", "#requests button").click()
        assert markup in shown("#excerpt") and not browser.find_elements("tag name", "img")


def test_caches_outlive_a_router_s_swaps(build, models, tmp_path):
    (folder := tmp_path / "models").mkdir()
    chats = {name: Chat(1) for name in ("first", "second")}
    for seed, name in enumerate(chats):
        ggufs.tiny("plain", folder / f"{name}.gguf", seed)
    with proxied(tmp_path / "store", None, "--models-dir", folder, "--models-max", "1") as running:
        shares = [chat.say(running.url, model=name)[0] for _ in range(2) for name, chat in chats.items()]
    assert max(shares[:2]) < 0.01 and min(shares[2:]) > 0.95


def test_it_stands_in_front_of_a_running_server_whose_slots_share_a_cache(build, models, tmp_path):
    """The server's defaults: its slots share one small cache, and it empties them into a cache of prompts."""
    chats = [Chat(index) for index in range(4)]
    with bare(models["plain"], tmp_path / "slots", "-np", "4", "-kvu", "-c", "2560", "--cache-ram", "100") as url:
        with proxy.serving(
            "--store", tmp_path / "store", "--url", url, "--slot-save-path", tmp_path / "slots"
        ) as running:
            shares = [chat.say(running.url)[0] for _ in range(3) for chat in chats]
        assert min(shares[8:]) > 0.95 and call(url, "/health") and not list((tmp_path / "slots").iterdir())


def test_mistakes_name_their_remedies(models, run):
    command = "--", servers.llama_server("current"), "-m", models["plain"]
    assert "not both" in run("serve").error
    assert "Put -- before" in run("serve", *command[1:]).error
    assert "--slot-save-path" in run("serve", "--url", "http://127.0.0.1:1").error
    assert "not a server's address" in run("serve", "--url", "127.0.0.1:1").error
    assert "not a program" in run("serve", "--", "no-such-server").error
    assert "reverse proxy" in run("serve", *command, "--api-prefix", "/x").error
    assert "not a number" in run("serve", *command, "--port", "x").error
    assert "0.25 to 4" in run("serve", "--bits", 9, *command).error
    assert "cannot leave its process" in run("serve", "--store", "memory://", *command).error
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in run("serve", *command, "--port", taken.getsockname()[1]).error
    assert "not a regular file" in run("serve", *command, "--api-key-file", "/dev/null").error
    assert run("serve", "--port", 0, *command, "--version").code == 0
    assert "llama-server ended" in run("serve", "--port", 0, *command[:-1], "missing.gguf", "--offline").error


def test_requests_that_cannot_be_stored_resume_as_on_a_bare_server(build, models, tmp_path):
    """Each kind is pushed out of the server's slots by others, and then comes back."""
    picture = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": passage(1, 600)}]
    requests = [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": passage(2, 600)}], "n": 2}),
        ("/completion", {"prompt": [passage(3, 600), passage(4, 600)]}),
    ]

    def reuse(url):
        replies = [call(url, route, body | {"max_tokens": 1}) for _ in range(2) for route, body in requests]
        return [each["timings"]["cache_n"] for reply in replies for each in (reply if type(reply) is list else [reply])]

    flags = "--mmproj", ggufs.projector(tmp_path / "projector.gguf"), "--parallel", 2
    with serving.running("llama-server", "-m", models["plain"], *serving.FLAGS, *flags) as alone:
        theirs = reuse(alone.url)
    with proxied(tmp_path / "store", models["plain"], *flags) as running:
        ours = reuse(running.url)
    assert all(a >= b for a, b in zip(ours, theirs, strict=True)) and sum(theirs[4:]) > 1000
    assert ("own cache of prompts on" in running.log) == (build == "b9222")


def test_a_draft_model_resumes_with_its_own_cache(models, tmp_path):
    """The draft is the model itself, so it guesses right exactly if it has the whole context."""
    flags, accepted = ("-md", models["plain"], "--spec-type", "draft-simple", "--spec-draft-p-min", 0, "-td", 1), []
    for _ in range(2):
        with proxied(tmp_path / "store", models["plain"], *flags, program=servers.llama_server("current")) as running:
            asked = {"prompt": passage(1), "n_predict": 32, "temperature": 0, "ignore_eos": True}
            timings = call(running.url, "/completion", asked)["timings"]
            accepted.append(timings["draft_n_accepted"] / timings["draft_n"])
        assume_slow_prefills()
    assert timings["cache_n"] > 900 and min(accepted) > 0.7


def test_adapters_that_change_while_a_request_waits_do_not_mislabel_its_rows(shared):
    prompt, lora = passage(15), [{"id": 0, "scale": 0.7}]
    with ThreadPoolExecutor(1) as threads:
        asked = {"prompt": "Go on.", "n_predict": -1, "ignore_eos": True, "stream": True}
        with httpx2.stream("POST", f"{shared.url}/completion", json=asked) as long_reply:
            next(lines := long_reply.iter_lines())
            waiting = threads.submit(first_token, shared.url, "!" + prompt)
            time.sleep(0.1)
            call(shared.url, "/lora-adapters", lora)
            lines.close()
        waiting.result()
    call(shared.url, "/lora-adapters", [{"id": 0, "scale": 0.0}])
    push_out(shared)
    after, fresh = (
        first_token(shared.url, "!" + prompt)[1],
        first_token(shared.url, "!" + prompt, cache_prompt=False)[1],
    )
    assert after == pytest.approx(fresh, abs=0.03)


def test_a_restore_gets_the_cells_that_idle_slots_hold(build, models, tmp_path):
    chats = [Chat(index) for index in range(4)]
    with proxied(tmp_path / "store", models["plain"], "-np", "4", "-kvu", "-c", "2560") as running:
        shares = [chat.say(running.url)[0] for _ in range(2) for chat in chats]
    assert min(shares[4:]) > 0.95
