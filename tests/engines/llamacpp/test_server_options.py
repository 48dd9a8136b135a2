"""Reading a llama-server's options as it reads them, and telling which files it has loaded."""

import mmap
import os
import time
from pathlib import Path

import pytest

from kvdelta.engines.llamacpp import loaded, process
from kvdelta.engines.llamacpp.forms import AttentionForm, Form
from kvdelta.engines.llamacpp.options import Options
from kvdelta.errors import EngineError


@pytest.fixture
def read(tmp_path):
    def read(words="", ini=None, **variables):
        (config := tmp_path / "llama.cpp" / "config.ini").parent.mkdir(exist_ok=True)
        config.unlink(missing_ok=True) if ini is None else config.write_bytes(ini.encode())
        return Options.read(words.split(), {"XDG_CONFIG_HOME": str(tmp_path), **variables}, tmp_path)

    return read


def test_only_options_that_change_the_rows_change_the_key(read, tmp_path):
    (tmp_path / "extra.gguf").write_text("one")
    assert read("-c 9 -ngl -1 --rope_scale 2", LLAMA_ARG_CTX_SIZE="1").row_settings("b1") == ("--rope-scale 2",)
    assert read(LLAMA_ARG_ROPE_SCALE="2").row_settings("b1") == ("LLAMA_ARG_ROPE_SCALE=2",)
    naming_it = [
        read("--control-vector-scaled extra.gguf:0.5"),
        read("--ple extra.gguf"),
        read(f"--shard other.gguf,{tmp_path}/extra.gguf"),
        read(LLAMA_ARG_SHARD="extra.gguf"),
        read(ini="control-vector = extra.gguf"),
    ]
    before = [each.row_settings("b1") for each in naming_it]
    (tmp_path / "extra.gguf").write_text("another")
    assert all(each.row_settings("b1") != old for each, old in zip(naming_it, before, strict=True))
    assert all(each.row_files == [tmp_path / "extra.gguf"] for each in naming_it)


@pytest.mark.parametrize(
    "ini",
    [
        "rope-scale = 2",
        "; A comment\r\n[*]\r\nrope-scale=2 # another\r\n",
        "[default]\n\tLLAMA_ARG_ROPE_SCALE = 2\n[some-model]\nrope-scale = 4",
    ],
)
def test_a_config_file_counts_with_the_build_since_old_ones_ignore_it(read, ini):
    assert read(ini=ini).row_settings("b1") == ("config.ini:rope-scale 2 b1",)


def test_flags_override_variables_and_those_override_files(read):
    assert [read().port, read(ini="port = 1").port, read(ini="port = 1", LLAMA_ARG_PORT="2").port] == ["8080", "1", "2"]
    assert read("--fim-qwen-7b-default", LLAMA_ARG_PORT="2").port == "8012"
    assert [read("--gpt-oss-20b-default --port 3").port, read("--port 3 --gpt-oss-20b-default").port] == ["3", "8013"]
    assert read("--host ::1,a.sock").hosts == ["::1", "a.sock"]
    assert read(ini="agent = true").has_tools and not read("--no-agent", ini="agent = true").has_tools
    assert not read(LLAMA_ARG_AGENT="0").has_tools and read(LLAMA_ARG_TOOLS="all").has_tools
    assert read("--fim-qwen-7b-default").shifts_rows and not read("--cache-reuse 0 --no-context-shift").shifts_rows


def test_keys_add_up(read, tmp_path):
    (tmp_path / "keys").write_text("# Not a key.\nd\n\na\n")
    assert read("--api-key -b,c --api-key-file keys", LLAMA_API_KEY="a").api_keys == ["a", "-b", "c", "d"]


@pytest.mark.parametrize(
    ("words", "streams", "cells"),
    [("", 1, 2048), ("--kv-unified-per-slot 2048", 1, 8192), ("--kv-unified-per-slot 2048 -c 16384", 4, 4096)],
)
def test_long_rope_goes_by_the_whole_pool(read, words, streams, cells):
    props = {"default_generation_settings": {"n_ctx": 2048}, "total_slots": 4}
    form = Form(4, (AttentionForm((), (), streams=streams),))
    assert loaded._sequence_cells(props, read(words), form) == cells


def test_a_file_is_the_loaded_one_only_if_it_is_older_or_mapped(tmp_path):
    def is_loaded(path, started, ready=0.0):
        try:
            process.check_loaded([path], os.getpid(), started, ready)
        except EngineError:
            return False
        return True

    (folder := tmp_path / "models").mkdir()
    (path := folder / "only-here.gguf").write_text("weights")
    written = path.stat().st_ctime
    assert is_loaded(path, written) and not is_loaded(path, written - 1, written)
    time.sleep(0.02)
    (link := tmp_path / "link").symlink_to(folder)
    assert not is_loaded(link / path.name, written)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        assert is_loaded(path, written - 1, written) == Path("/proc/self/maps").exists()
        folder.rename(tmp_path / "old")
        folder.mkdir()
        path.write_text("others")
        assert is_loaded(path, time.time() + 1) != Path("/proc/self/maps").exists()


def test_a_file_on_a_windows_drive_counts_by_its_contents(tmp_path):
    (vector := tmp_path / "C:\\vectors\\a.gguf").write_bytes(b"first")
    given = Options.read(["--control-vector-scaled", f"{vector.name}:0.5"], {}, tmp_path)
    assert given.row_files == [vector] and given.row_settings("")[0].endswith(" 0.5")
