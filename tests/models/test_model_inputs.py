"""Configs and texts that are huge or wrong are refused with their cause, before they are read or built."""

import functools
import json
import shutil
from pathlib import Path

import pytest
from zoo import PROSE, tokenizer

from kvdelta import KVCache
from kvdelta.fitting import corpus
from kvdelta.models.model import Model
from kvdelta.tools import texts

COMMANDS = {
    "plan": ("plan", "--memory", "1GB", "-m", "model"),
    "prefill": ("prefill", "text.txt", "-m", "model"),
    "calibrate": ("calibrate", "text.txt", "--config", "model/config.json"),
}


@pytest.fixture
def config(zoo, tmp_path):
    (tmp_path / "text.txt").write_text(PROSE[:200])
    return Path(shutil.copytree(zoo.folder("llama"), tmp_path / "model")) / "config.json"


def sparse(path, size, start=b""):
    with Path(path).open("wb") as file:
        file.write(start)
        file.truncate(size)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen3", "num_hidden_layers": 10**9}, "`num_hidden_layers` is 1,000,000,000, beyond"),
        ({"text_config": {"num_hidden_layers": 10**9}}, "`text_config.num_hidden_layers` is 1,000,000,000"),
        ({"head_dim": 10**10}, "`head_dim` is 10,000,000,000"),
        ({"num_attention_heads": 0}, "`num_attention_heads` is 0. Give a whole number"),
        ({"hidden_size": "64"}, '`hidden_size` is "64". Give a whole number'),
        ({"rms_norm_eps": "small"}, "'rms_norm_eps' expected float, got str"),
        ({"num_attention_heads": 5}, "not a multiple of the number of attention heads"),
    ],
)
def test_a_configs_error_names_its_field_and_its_cause(run, config, command, change, cause):
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in " ".join(run(*COMMANDS[command]).error.split())


def test_an_unknown_choice_names_its_field(run, config):
    config.write_text(config.read_text().replace('"silu"', '"sliu"'))
    assert "`hidden_act` is 'sliu'" in " ".join(run(*COMMANDS["plan"]).error.split())


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: sparse(path, 1 << 36), "too many for a config"),
        (lambda path: path.write_text('{\n"model_type": "llama",\n}'), "line 3 column 1"),
        (lambda path: path.write_text(path.read_text(), "utf-16"), "UTF-8 with no byte-order mark"),
        (lambda path: path.write_text("[]"), "not an object"),
    ],
)
def test_a_file_that_is_no_config_is_refused(run, config, command, spoil, cause):
    spoil(config)
    assert cause in " ".join(run(*COMMANDS[command]).error.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("count", [1, 16, 1000, 10**6])
def test_the_first_tokens_are_those_of_the_whole_text(zoo, tmp_path, encoding, count):
    text = (PROSE[:3000] + "灯台守\n" * 50) * 100
    (tmp_path / "text").write_text(text, encoding, newline="\r\n")
    assert texts.read_tokens(Model(zoo.folder("llama")), tmp_path / "text", count).tolist() == all_tokens(text)[:count]


@functools.cache
def all_tokens(text):
    return tokenizer()(text)["input_ids"]


def test_prefill_reads_only_the_start_of_a_huge_file(run, config):
    sparse("huge.txt", 1 << 36, (PROSE * 200).encode())
    assert run("prefill", "huge.txt", "-m", "model", "--tokens", 16).code == 0
    assert KVCache.load("huge.safetensors").tokens.tolist() == tokenizer()(PROSE)["input_ids"][:16]
    assert "context of 2,048" in " ".join(run("prefill", "huge.txt", "-m", "model", "--force").error.split())
    assert "limit of 268,435,456 bytes" in " ".join(run("calibrate", "-m", "model", "--text", "huge.txt").error.split())


def test_calibration_tokenises_a_sample_from_all_over_a_long_text():
    text = "".join(letter * 10**6 for letter in "abcdefghij")
    sample = "".join(corpus._thinned([text], 4096))
    assert len(sample) < len(text) / 5 and set(sample) == set(text)
