import importlib.util
import json
from pathlib import Path

import pytest

from kvdelta import cli


def pytest_sessionstart():
    if present := [name for name in ("torch", "transformers") if importlib.util.find_spec(name)]:
        raise pytest.UsageError(f"This Python has {present}. Run `make test-install` or `make test-windows`.")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every path has a space, and letters that Windows' western code page lacks."""
    (folder := tmp_path / "Łódź 東京").mkdir()
    monkeypatch.setenv("KVDELTA_HOME", str(folder / "home"))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def golden():
    return Path(__file__).resolve().parents[1] / "golden"


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command in this process. Returns what it printed, parsed if it is JSON, or its error if it should fail."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["kvdelta", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        output, error = capsys.readouterr()
        assert bool(stopped.value.code) == fails, output + error
        return error if fails else json.loads(output) if "--json" in arguments else output

    return run
