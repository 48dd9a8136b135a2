"""Imports point one way, and the names that programs use stay where they are."""

import ast
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import kvdelta
from kvdelta.predictors.registry import PREDICTORS

ROOT = Path(kvdelta.__file__).parent
LAYERS = [
    "errors",
    "extras",
    "arrays",
    "io",
    "kernels",
    "format",
    "cache",
    "models",
    "profiles",
    "predictors",
    "fitting",
    "codec",
    "store",
    "engines",
    "tools",
    "cli",
    "__main__",
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py*")
    if path != ROOT / "__init__.py" and path.suffix in (".py", ".pyi")
}


def imported(tree):
    """Imports inside functions count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "kvdelta":
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("kvdelta.")
                yield name if name in MODULES else name.rpartition(".")[0]


def test_imports_point_down_the_layers():
    upward = [
        (name, other)
        for name, tree in MODULES.items()
        for other in imported(tree)
        if other and LAYERS.index(other.partition(".")[0]) > LAYERS.index(name.partition(".")[0])
    ]
    assert not upward


def test_there_is_no_cycle():
    graph = {name: set(imported(tree)) - {name} for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(MODULES)


def test_no_code_compares_a_predictors_name():
    comparing = [
        name
        for name, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and not name.startswith(("format.", "tools.", "cli.measure"))
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and part.value in PREDICTORS
    ]
    assert not comparing


@pytest.mark.parametrize(
    "path",
    [
        *(f"kvdelta.{name}" for name in kvdelta.__all__),
        *("kvdelta.cache.KVCache", "kvdelta.cache.Producer", "kvdelta.codec.Codec", "kvdelta.store.Store"),
        "kvdelta.engines.llamacpp.server.LlamaServer",
        *("kvdelta.store.entry.Entry", "kvdelta.errors.KVDeltaError"),
    ],
)
def test_public_and_documented_names_import(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(module), name).__name__ == name


def test_the_codecs_public_surface():
    assert {name for name in dir(kvdelta.Codec()) if not name.startswith("_")} == {
        *("from_pretrained", "from_model", "from_caches", "on_rung", "compress", "compress_iter", "decompress"),
        *("rung", "prediction", "predictor", "bits", "profile", "dtype", "producer", "warm_up"),
    }


def test_the_command_line_starts_without_torch():
    program = "import sys, kvdelta.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_the_server_is_started_before_anything_large_is_imported():
    program = "import sys, kvdelta.cli, kvdelta.engines.llamacpp.proxy.launch; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, text=True).stdout.split()
    assert "psutil" in loaded and not {"numpy", "aiohttp", "asyncio", "rich"} & set(loaded)


def test_the_native_back_end_can_be_imported_first():
    done = subprocess.run([sys.executable, "-c", "import kvdelta.kernels.native"], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
