"""Fixtures for the tests that drive the connector with a stand-in for vLLM."""

import threading

import pytest
from stand_in_vllm import Engine


@pytest.fixture(scope="module")
def kv(zoo):
    return zoo.cache(330)


@pytest.fixture
def start(zoo, tmp_path):
    """Each call is a restart."""
    engines = []

    def start(rung="linear", **settings):
        engines.append(Engine(tmp_path / "store", zoo.codec(rung), **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def gate(monkeypatch):
    """Makes a method wait until the event that it returns is set."""
    opened = threading.Event()

    def gate(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: opened.wait(60) and method(*given, **named))
        return opened

    yield gate
    opened.set()
