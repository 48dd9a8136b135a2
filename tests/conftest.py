import json
import os
from dataclasses import dataclass

import pytest
import torch
import zoo as zoo_module

from kvdelta import cli


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keep the tests away from the user's own profiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVDELTA_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("KVDELTA_KERNELS", raising=False)
        yield os.environ["KVDELTA_HOME"]


@pytest.fixture
def new_home(tmp_path, monkeypatch):
    """Call it to move to a machine that has no profiles."""
    return lambda name="elsewhere": monkeypatch.setenv("KVDELTA_HOME", str(tmp_path / name))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, home):
    return zoo_module.Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    """Run a command in this process, in an empty folder. Any exception but kvdelta's own fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["kvdelta", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run
