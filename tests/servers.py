"""Real servers on loopback, for the tests that need them. Without the programs, those tests are skipped."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "testtest", "AWS_EC2_METADATA_DISABLED": "true"}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        (pytest.fail if os.environ.get("KVDELTA_TEST_SERVERS") else pytest.skip)(f"{names[0]} is not installed")
    return found


def llama_server(build):
    """`.ci/engines` installs both: b9222 writes slot files of version 2, and the current one of version 4."""
    folder = Path(__file__).parents[1] / "build" / {"b9222": "llamacpp", "current": "llamacpp-current"}[build]
    return Path(program(str(folder / "bin" / "llama-server")))


@contextmanager
def _running(command, folder, ready):
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | CREDENTIALS, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                ready()
                break
            except Exception:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def valkey(folder):
    import redis

    (port,) = free_ports(1)
    command = [program("valkey-server", "redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with _running(command, folder, redis.Redis("127.0.0.1", port).ping):
        yield f"redis://127.0.0.1:{port}/0?prefix={{}}"


@contextmanager
def seaweedfs(folder):
    import boto3

    command = [program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-s3", "-s3.port.iceberg=0"]
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    endpoint = f"http://127.0.0.1:{ports[0]}"

    def ready():
        client = boto3.Session().client("s3", "us-east-1", endpoint_url=endpoint)
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="test")
        for _ in range(3):  # One of its first few conditional writes stalls for longer than a store waits.
            key = f"ready/{time.time_ns()}"
            tag = client.put_object(Bucket="test", Key=key, Body=bytes(100_000), IfNoneMatch="*")["ETag"]
            client.delete_object(Bucket="test", Key=key, IfMatch=tag)

    with _running(command, folder, ready):
        yield f"s3://test/{{}}?endpoint={endpoint}&region=us-east-1"


def firefox():
    """conda-forge puts only a script on the PATH, and geckodriver wants the browser itself."""
    found = Path(program("firefox")).resolve()
    return beside if (beside := found.parent / "FirefoxApp" / "firefox").exists() else found
