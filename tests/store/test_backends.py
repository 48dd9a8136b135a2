"""One suite for every back end."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import free_ports

from kvdelta import StoreError, UsageError
from kvdelta.store.backends import connect


def test_a_swap_happens_only_from_the_expected_value(location):
    backend = connect(location)
    assert backend.read("a/1") is None and not backend.swap("a/1", b"x", b"y")
    assert backend.swap("a/1", None, b"x") and not backend.swap("a/1", None, b"y")
    assert not backend.swap("a/1", b"y", b"z") and not backend.swap("a/1", b"y", None)
    assert backend.swap("a/1", b"x", b"\0\xff") and connect(location).read("a/1") == b"\0\xff"
    assert backend.swap("a/1", b"\0\xff", None) and backend.read("a/1") is None


def test_no_update_is_lost_in_a_race(location):
    def count(_):
        backend = connect(location)
        for _ in range(15):
            backend.update("count", lambda old: b"%d" % (int(old or 0) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert connect(location).read("count") == b"60"


def test_a_scan_gives_each_record_once_over_many_pages(location, monkeypatch):
    monkeypatch.setattr("kvdelta.store.backends.folder._PAGE", 100)
    backend, records = connect(location), {f"a/{i}": b"%d" % i for i in range(1010)}
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda item: backend.swap(item[0], None, item[1]), [*records.items(), ("b/1", b"x")]))
    assert sorted(backend.scan("a/")) == sorted(records.items())


def test_blobs(location):
    backend, blob = connect(location), bytes(range(256)) * 20_000
    assert backend.fetch("chunks/abcd") is None and not backend.holds("chunks/abcd")
    backend.upload("chunks/abcd", blob)
    backend.upload("profiles/abcd", b"other")
    assert backend.holds("chunks/abcd") and backend.fetch("chunks/abcd") == blob
    assert list(backend.blobs("chunks/")) == ["chunks/abcd"] and not list(backend.scan("chunks/"))
    for _ in range(2):
        backend.delete("chunks/abcd")
    assert not list(backend.blobs("chunks/"))


@pytest.mark.parametrize(
    "url", ["redis://user:secret@127.0.0.1:{}", "s3://test?endpoint=http://127.0.0.1:{}&region=us-east-1"]
)
def test_a_server_that_never_answers_is_given_up_and_then_left_alone(url, monkeypatch):
    for module in ("redis", "s3"):
        monkeypatch.setattr(f"kvdelta.store.backends.{module}.REPLY_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        backend = connect(url.format(silent.getsockname()[1]))
        for _ in range(5):
            with pytest.raises(StoreError, match="Check the server") as caught:
                backend.read("x")
        assert "secret" not in str(caught.value)
        silent.settimeout(0.1)
        with pytest.raises(TimeoutError):
            for _ in range(3):
                silent.accept()[0].close()


def test_a_missing_bucket_is_an_error_and_not_a_miss(s3_url):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        connect(s3_url.format("x").replace("s3://test", "s3://absent")).read("x")


def test_a_refused_connection_is_named():
    with pytest.raises(StoreError, match=r"127\.0\.0\.1"):
        connect(f"redis://127.0.0.1:{free_ports(1)[0]}").read("x")


@pytest.mark.parametrize(
    "url", ["", "ftp://x", "redis://", "redis://127.0.0.1:port", "redis://127.0.0.1?prefix=*", "s3://", "s3://b?typo=1"]
)
def test_bad_locations_are_named(url):
    with pytest.raises(UsageError):
        connect(url)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(StoreError, match="holds other files"):
        connect(tmp_path).read("x")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
