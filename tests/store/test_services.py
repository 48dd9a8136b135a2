"""How the Redis and S3 back ends behave when their servers are slow, strict, faulty or only partly compatible."""

import multiprocessing
import random
import re
import secrets
import socket
import ssl
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import boto3
import pytest
import redis
import servers
import torch
from proxies import S3Proxy, error, slow_link

from kvdelta import KVCache, Store, StoreError, UsageError
from kvdelta.store.backends import connect

MIB = 2**20


def port_of(url):
    return int(re.search(r"127\.0\.0\.1:(\d+)", url)[1])


def small_cache(first):
    rows = [torch.randn(2, 20, 8).bfloat16()]
    return KVCache([first] * 20, rows, rows)


def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not work()))
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode == 0


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The files of a self-signed certificate for loopback, and of its key."""
    cert, key = (str(tmp_path_factory.mktemp("tls") / name) for name in ("cert.pem", "key.pem"))
    command = [servers.program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


# URLs


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("redis://:secret@127.0.0.1?prefx=a", "'prefx'.*prefix.*socket_timeout"),
        ("redis://127.0.0.1?password=secret&retry=3", "'retry'"),
        ("redis://127.0.0.1?ssl_ca_certs=x", "'ssl_ca_certs'"),
        ("redis://127.0.0.1?timeout=1", "'timeout'"),
        ("redis://127.0.0.1?decode_responses=True", "'decode_responses'"),
        ("redis://127.0.0.1?socket_timeout=soon", "'socket_timeout'"),
        ("redis://127.0.0.1?socket_timeout=-1", "'socket_timeout'"),
        ("redis://127.0.0.1?protocol=9", "'protocol'"),
        ("redis://127.0.0.1?encoding=none", "'encoding'"),
        ("rediss://127.0.0.1?ssl_cert_reqs=maybe", "'ssl_cert_reqs'"),
        ("redis://127.0.0.1?prefix=*", "'prefix'"),
        ("redis://user:12?secret=x@127.0.0.1", "Percent-encode"),
        ("redis://user:secret#x@127.0.0.1", "percent-encode"),
        ("redis://127.0.0.1?password=x&secret", "Percent-encode"),
        ("s3://b?regoin=x", "'regoin'.*endpoint, region"),
        ("s3://b?typo", "'typo'"),
        ("s3://b?endpoint=127.0.0.1:9000", "'endpoint'"),
        ("s3://b?endpoint=http://127.0.0.1:port", "'endpoint'"),
        ("s3://b?region=us east", "'region'"),
        ("s3://key:secret@b", "not an S3 URL"),
        ("s3://[b", "not an S3 URL"),
    ],
)
def test_a_bad_url_is_named_without_its_password(url, named):
    with pytest.raises(UsageError, match=named) as caught:
        connect(url)
    assert "secret" not in str(caught.value)


# Redis


@pytest.fixture(scope="module")
def valkey_url(tmp_path_factory):
    """A server whose settings these tests may change."""
    with servers.valkey(tmp_path_factory.mktemp("valkey")) as url:
        yield url


@pytest.fixture
def valkey(valkey_url):
    admin, url = redis.Redis("127.0.0.1", port_of(valkey_url)), valkey_url.format(secrets.token_hex(8))
    before = admin.config_get("proto-max-bulk-len", "client-query-buffer-limit", "maxmemory")

    def as_user(*rules, password="secret"):
        admin.execute_command("ACL", "SETUSER", "user", "reset", "on", ">secret", "~*", "+@all", *rules)
        return url.replace("//", f"//user:{password}@")

    yield SimpleNamespace(admin=admin, url=url, port=port_of(url), as_user=as_user)
    admin.replicaof("NO", "ONE")
    for name, value in before.items():
        admin.config_set(name, value)


def test_the_options_of_redis_py_still_work(valkey):
    options = "&db=3&client_name=mine&socket_timeout=9&socket_keepalive=yes&health_check_interval=5&protocol=2"
    backend = connect(valkey.url + options + "&max_connections=4&retry_on_timeout=true&username=")
    assert backend.swap("a", None, b"x")
    assert [client["db"] for client in valkey.admin.client_list() if client["name"] == "mine"] == ["3"]


def test_redis_works_over_tls(valkey, certificate):
    (port,), (cert, key) = servers.free_ports(1), certificate
    settings = ("tls-cert-file", cert, "tls-key-file", key, "tls-auth-clients", "no", "tls-port", port)
    try:
        valkey.admin.config_set(*settings)
    except redis.ResponseError:
        pytest.skip("This server was built without TLS")
    backend, blob = connect(f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}"), random.Random(0).randbytes(MIB)
    backend.upload("a", blob)
    assert backend.fetch("a") == blob


def test_a_slow_transfer_is_not_timed_out(valkey, monkeypatch):
    monkeypatch.setattr("kvdelta.store.backends.redis.REPLY_SECONDS", 1.0)
    blob = random.Random(0).randbytes(3 * MIB)
    with slow_link(valkey.port, 2 * MIB) as port:  # Each way takes longer than the timeout.
        backend = connect(f"redis://127.0.0.1:{port}")
        backend.upload("a", blob)
        assert backend.fetch("a") == blob


def test_an_upload_that_stalls_is_given_up(valkey, monkeypatch):
    monkeypatch.setattr("kvdelta.store.backends.redis.REPLY_SECONDS", 0.3)
    with slow_link(valkey.port, 1e9, stall_after=MIB) as port, pytest.raises(StoreError, match=r"Timeout.*Check the"):
        connect(f"redis://127.0.0.1:{port}").upload("a", bytes(16 * MIB))


@pytest.mark.parametrize("setting", ["proto-max-bulk-len", "client-query-buffer-limit"])
@pytest.mark.parametrize("size", [MIB + 100_000, 16 * MIB])
def test_a_value_over_the_limit_is_named_and_is_no_outage(valkey, setting, size):
    valkey.admin.config_set(setting, MIB)
    backend = connect(valkey.url)
    assert MIB / 2 < backend.largest_blob < MIB
    backend.upload("fits", bytes(backend.largest_blob))
    with pytest.raises(StoreError, match=f"{setting}.*Raise"):
        backend.upload("large", bytes(size))
    assert backend.holds("fits")
    valkey.admin.config_set(setting, 32 * MIB)
    backend.upload("large", bytes(size))
    assert backend.largest_blob < MIB  # It was asked once.


def test_a_server_that_keeps_its_limit_to_itself(valkey):
    valkey.admin.config_set("proto-max-bulk-len", MIB)
    backend = connect(valkey.as_user("-config", "-ping"))
    assert 500e6 < backend.largest_blob < 512 * MIB
    with pytest.raises(StoreError, match="proto-max-bulk-len"):
        backend.upload("large", bytes(2 * MIB))
    assert backend.read("a") is None


def test_a_server_that_is_down_is_not_blamed_on_the_size(closed_port):
    with pytest.raises(StoreError, match="Check the server and its address"):
        connect(f"redis://127.0.0.1:{closed_port}").upload("large", bytes(2 * MIB))


@pytest.mark.parametrize("cause", ["out of memory", "read-only replica", "no permission"])
def test_a_refused_write_names_its_cause_and_reads_go_on(valkey, closed_port, cause):
    backend = connect(valkey.as_user("-set") if cause == "no permission" else valkey.url)
    if cause == "out of memory":
        valkey.admin.config_set("maxmemory", 1)
    if cause == "read-only replica":
        valkey.admin.replicaof("127.0.0.1", closed_port)
    for write in (lambda: backend.swap("a", None, b"x"), lambda: backend.upload("a", bytes(2 * MIB))):
        with pytest.raises(StoreError, match=cause):
            write()
        assert backend.read("a") is None


def test_a_wrong_password_is_named_but_not_shown(valkey):
    with pytest.raises(StoreError, match="password is wrong") as caught:
        connect(valkey.as_user(password="mistyped")).read("a")
    assert "mistyped" not in str(caught.value)


def test_a_password_that_the_server_quotes_is_hidden(valkey):
    backend, password = connect(valkey.as_user()), "secret"
    with pytest.raises(StoreError, match="unknown command") as caught:
        backend._command("LOGIN", password)
    assert password not in "".join(traceback.format_exception(caught.value))


def test_redis_works_in_a_child_that_was_forked_while_the_client_was_busy(valkey):
    backend, held, release = connect(valkey.url), threading.Event(), threading.Event()
    assert backend.swap("a", None, b"parent")

    def hold():
        with backend._client.get().connection_pool._lock:
            held.set()
            release.wait()

    threading.Thread(target=hold, daemon=True).start()
    held.wait()
    worked = in_a_fork(lambda: backend.swap("a", b"parent", b"child") and backend.close() is None)
    release.set()
    assert worked and backend.read("a") == b"child"


# S3


@pytest.fixture
def s3(s3_url):
    """A proxy to an empty store. `backend` goes through it, and `direct` does not."""
    proxy, root, port = S3Proxy(), secrets.token_hex(8), port_of(s3_url)

    def keys():
        client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}")
        listed = client.list_objects_v2(Bucket="test", Prefix=root).get("Contents", ())
        return {item["Key"].removeprefix(f"{root}/"): item["Size"] for item in listed}

    with proxy.running(port) as endpoint:
        proxy.direct_url, proxy.keys = s3_url.format(root), keys
        proxy.url = proxy.direct_url.replace(f"http://127.0.0.1:{port}", endpoint)
        proxy.backend, proxy.direct = connect(proxy.url), connect(proxy.direct_url)
        yield proxy


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses after throttling. Neither they nor botocore's are waited for."""
    asked = []
    monkeypatch.setattr("kvdelta.store.backends.s3_bucket.time", SimpleNamespace(sleep=asked.append))
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    return asked


def applied_but_failed(request):
    request.forward()
    return error(500, "InternalError")


def lacking(method, headers, how):
    """The rule of a server that ignores or rejects some conditions."""

    def rule(request):
        if request.method == method and request.headers.keys() & headers:
            return request.forward(without=headers) if how == "ignores" else error(501, "NotImplemented")
        return None

    return rule


@pytest.mark.parametrize("refusal", [error(429, "TooManyRequests"), error(503, "SlowDown")])
def test_throttling_is_waited_out_for_a_while_and_is_no_outage(s3, pauses, refusal):
    assert s3.backend.swap("a", None, b"1")
    s3.answer_next("PUT", *[lambda _: refusal] * 4)
    assert s3.backend.swap("a", b"1", b"2")
    s3.answer_next("HEAD", *[lambda _: refusal] * 3)
    assert not s3.backend.holds("a")
    s3.rule = lambda request: refusal if request.method == "PUT" else None
    pauses.clear()
    with pytest.raises(StoreError, match="fewer requests"):
        s3.backend.swap("a", b"2", b"3")
    assert min(pauses) >= 1 and sum(pauses) < 30 and len(set(pauses)) == len(pauses) > 1
    assert s3.backend.read("a") == b"2"


def test_a_server_that_takes_one_write_a_second_to_a_key(s3, pauses):
    written = {}

    def rule(request):
        if request.method in ("PUT", "DELETE"):
            if sum(pauses) - written.get(request.path, -1) < 1:  # Only pauses move this server's clock.
                return error(429, "TooManyRequests")
            written[request.path] = sum(pauses)
        return None

    s3.rule = rule
    for count in range(3):
        s3.backend.update("count", lambda _, count=count: b"%d" % count)
    assert s3.backend.read("count") == b"2" and s3.keys() == {"records/count": 1}


@pytest.mark.parametrize(("old", "new"), [(None, b"new"), (b"old", b"new"), (b"old", None)])
def test_a_write_that_was_applied_but_answered_with_an_error_succeeds(s3, old, new):
    assert s3.backend.swap("a", None, old)
    s3.answer_next("PUT" if new else "DELETE", applied_but_failed, lambda _: error(412, "PreconditionFailed"))
    assert s3.backend.swap("a", old, new) and s3.direct.read("a") == new


def test_it_succeeds_even_if_the_record_has_changed_again(s3):
    def overtaken(request):
        reply = applied_but_failed(request)
        s3.direct.swap("a", b"mine", b"mine, leased")
        return reply

    s3.backend.upload("probed", b"x")
    s3.answer_next("PUT", overtaken)
    assert s3.backend.swap("a", None, b"mine") and s3.direct.read("a") == b"mine, leased"


def test_it_succeeds_on_a_server_that_keeps_no_metadata(s3):
    s3.backend.upload("probed", b"x")
    s3.answer_next("PUT", lambda request: request.forward(["x-amz-meta-kvdelta-writes"]) and error(500, "Internal"))
    assert s3.backend.swap("a", None, b"mine")


@pytest.mark.parametrize(
    ("new", "answer"), [(b"2", None), (b"2", error(500, "Internal")), (None, error(412, "PreconditionFailed"))]
)
def test_the_same_change_by_another_writer_is_a_lost_race(s3, new, answer):
    assert s3.backend.swap("count", None, b"1")
    s3.answer_next("PUT" if new else "DELETE", lambda _: s3.direct.swap("count", b"1", new) and answer)
    assert not s3.backend.swap("count", b"1", new)


@pytest.mark.parametrize("then", [b"", b"not a TLS record"])
def test_a_body_that_breaks_off_is_a_store_error(s3, certificate, monkeypatch, then):
    tls, proxy, port = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), S3Proxy(), port_of(s3.direct_url)
    tls.load_cert_chain(*certificate)
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate[0])
    s3.direct.upload("a", bytes(100_000))
    proxy.answer_next("GET", lambda request: replace(request.forward(), then=then))
    with proxy.running(port, tls) as endpoint:
        backend = connect(s3.direct_url.replace(f"http://127.0.0.1:{port}", endpoint))
        with pytest.raises(StoreError, match="SSL.*broke off" if then else "broke off"):
            backend.fetch("a")
        assert backend.fetch("a") == bytes(100_000)


def test_the_probe_runs_once_and_leaves_nothing(s3):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda name: s3.backend.swap(name, None, b"x"), "abcd"))
    assert s3.backend.swap("a", b"x", None)
    assert len({request.path for request in s3.requests if "/probes/" in request.path}) == 1
    assert sorted(s3.keys()) == ["records/b", "records/c", "records/d"]


def test_a_fault_during_the_probe_decides_nothing(s3):
    s3.rule = lambda request: error(500, "InternalError") if "if-match" in request.headers else None
    with pytest.raises(StoreError, match="InternalError"):
        s3.backend.swap("a", None, b"x")
    s3.rule = lambda request: None
    assert s3.backend.swap("a", None, b"x") and s3.backend.swap("a", b"x", None) and not s3.keys()


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lacking("PUT", {"if-match"}, "ignores"), "does not honour If-Match"),
        (lacking("PUT", {"if-none-match"}, "ignores"), "does not honour If-Match"),
        (lacking("PUT", {"if-match", "if-none-match"}, "rejects"), "does not honour If-Match"),
        (lambda request: error(403, "AccessDenied") if request.method in ("PUT", "DELETE") else None, "credentials"),
    ],
)
def test_a_store_that_cannot_be_written_can_be_read(s3, rule, cause):
    cache = small_cache(1)
    with Store(s3.direct_url) as writer:
        writer.put(cache)
    s3.rule, before = rule, s3.keys()
    assert s3.backend.read("settings") and list(s3.backend.scan("")) and list(s3.backend.blobs(""))
    assert {request.method for request in s3.requests} == {"GET"}
    store = Store(s3.url)
    with pytest.raises(StoreError, match=cause):
        store.put(small_cache(2))
    assert torch.equal(store.get(cache.tokens).keys[0], cache.keys[0]) and s3.keys() == before


def test_credentials_that_cover_only_records_and_blobs_can_write(s3):
    s3.rule = lambda request: error(403, "AccessDenied") if "/probes/" in request.path else None
    assert s3.backend.swap("a", None, b"x") and s3.backend.swap("a", b"x", None) and s3.backend.read("a") is None


@pytest.mark.parametrize("how", ["ignores", "rejects"])
def test_records_are_deleted_safely_without_conditional_delete(s3, how):
    backend, server = s3.backend, lacking("DELETE", {"if-match"}, how)

    def raced(request):
        if request.method != "GET":
            s3.direct.swap("a", b"1", b"2")
        return server(request)

    s3.rule = server
    assert backend.swap("a", None, b"1")
    s3.rule = raced
    assert not backend.swap("a", b"1", None) and backend.read("a") == b"2"
    s3.rule = server
    for creator in (backend, s3.direct):  # One expects tombstones, and the other does not.
        assert backend.swap("a", b"2", None) and s3.keys() == {"records/a": 0}
        assert creator.read("a") is None and not creator.swap("a", b"2", b"3")
        s3.requests.clear()
        assert not list(backend.scan("")) and len(s3.requests) == 1
        assert creator.swap("a", None, b"2") and not creator.swap("a", None, b"3")


def test_a_scan_works_while_the_interpreter_exits(s3, monkeypatch):
    assert s3.direct.swap("a", None, b"x")
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # As it is set at exit.
    with pytest.raises(RuntimeError):
        ThreadPoolExecutor().submit(print)
    assert list(s3.direct.scan("")) == [("a", b"x")]


def test_a_forked_child_has_its_own_s3_connections(s3):
    assert s3.backend.swap("a", None, b"parent")
    parent = {request.client_port for request in s3.requests}
    s3.requests.clear()
    assert in_a_fork(lambda: s3.backend.swap("a", b"parent", b"child"))
    assert not parent & {request.client_port for request in s3.requests}
    assert s3.backend.read("a") == b"child"


def test_a_child_that_was_forked_during_the_probe_can_write(s3):
    probing, release = threading.Event(), threading.Event()
    s3.answer_next("PUT", lambda _: probing.set() or (release.wait() and None))
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(s3.backend.swap, "parent", None, b"x")
        probing.wait()
        worked = in_a_fork(lambda: s3.backend.swap("child", None, b"x"))
        release.set()
        assert worked and parent.result()
