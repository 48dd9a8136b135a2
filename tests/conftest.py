import functools
import gc
import json
import os
import secrets
import signal
from dataclasses import dataclass

os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, when transformers imports it.

import goldens
import pytest
import servers
import stores
import torch
import zoo as zoo_module

from benchmarks import commands as benchmarks
from kvdelta import cli, kernels

collect_ignore = ["base_install"]  # Those need an environment without torch.

SERVER_FIXTURES = {"build", "redis_url", "s3_url", "valkey", "remote"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use a server's fixture. Long tests start first, so that none runs alone at the end."""
    for item in items:
        location = getattr(item, "callspec", None) and item.callspec.params.get("location")
        if SERVER_FIXTURES & set(item.fixturenames) or location in ("redis", "s3"):
            item.add_marker(pytest.mark.engine)
    long = {item.path for item in items if item.get_closest_marker("engine") or item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keep the tests away from the user's own profiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVDELTA_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("PYTHONPATH", str(goldens.ROOT), prepend=os.pathsep)  # Benchmarks start processes of their own.
        patch.delenv("KVDELTA_KERNELS", raising=False)
        for name, value in servers.CREDENTIALS.items():
            patch.setenv(name, value)
        yield os.environ["KVDELTA_HOME"]


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Every measurement starts with a garbage collection, which would take seconds to walk what earlier tests left."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def quantising_anything(monkeypatch):
    """Some golden caches are so odd that the encoder would keep them exactly. Their frames test the quantisers."""
    monkeypatch.setattr("kvdelta.predictors.lossy.fidelity.Fidelity.add", lambda *_: None)


@pytest.fixture
def new_home(tmp_path, monkeypatch):
    """Call it to move to a machine that has no profiles."""
    return lambda name="elsewhere": monkeypatch.setenv("KVDELTA_HOME", str(tmp_path / name))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, home):
    return zoo_module.Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture
def talk(zoo):
    return functools.partial(stores.conversation, zoo)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fake():
    """The fake GPU, plugged in, or None where the tests run on a real one."""
    import gpu

    with gpu.plugged_in() as device:
        yield device


@pytest.fixture
def triton(fake):
    """The back end. On the fake GPU, every torch operation must also be one that CUDA rounds as a CPU does."""
    yield kernels.select("triton", "cuda:0")
    assert not fake or not fake.inexact


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with servers.valkey(tmp_path_factory.mktemp("valkey")) as url:
        yield url


@pytest.fixture(scope="session")
def s3_url(tmp_path_factory, home):
    with servers.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as url:
        yield url


@pytest.fixture(scope="module", params=["b9222", "current"])
def build(request):
    """Each build of llama-server in turn, as the first on the PATH."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(servers.llama_server(request.param).parent), prepend=os.pathsep)
        yield request.param


@pytest.fixture(params=["folder", "memory", "redis", "s3"])
def location(request, tmp_path):
    """An empty store, on each back end in turn."""
    local = {"folder": str(tmp_path / "store"), "memory": "memory://{}"}
    return (local.get(request.param) or request.getfixturevalue(f"{request.param}_url")).format(secrets.token_hex(8))


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        assert self.code == 1
        return self.err


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in this process, in an empty folder. Any exception but kvdelta's own fails the test.

    A first argument of "benchmarks" stands for `python -m benchmarks`.
    """
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        is_benchmark = arguments[:1] == ("benchmarks",)
        monkeypatch.setattr("sys.argv", ["kvdelta", *map(str, arguments[is_benchmark:])])
        with pytest.raises(SystemExit) as stopped:
            cli.main(benchmarks.app if is_benchmark else None)
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def keeping_replies(monkeypatch):
    """The end of every reply gets a checkpoint, as it does once a conversation's replies have come back."""
    monkeypatch.setattr("kvdelta.store.stored.Stored.keeps_reply", lambda *_: True)
