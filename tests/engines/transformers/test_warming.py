"""`kvdelta store warm` on files that are too long."""

from pathlib import Path

import pytest
from zoo import PROSE, tokenizer

from kvdelta.io import files


@pytest.mark.parametrize("role", [[], ["--role", "system"]])
def test_a_huge_file_is_passed_over_after_reading_only_its_start(run, zoo, monkeypatch, role):
    Path("huge.txt").write_text(huge := "word " * 2_000_000)
    Path("short.txt").write_text(PROSE[:100], encoding="utf-8")
    kind, read_text, tokenised, read = type(tokenizer()), files.read_text, [], []
    tokenise = kind.__call__

    def counting_tokenise(self, text, **options):
        tokenised.append(len(text))
        return tokenise(self, text, **options)

    def counting_read(path, **options):
        read.append(len(text := read_text(path, **options)))
        return text

    monkeypatch.setattr(kind, "__call__", counting_tokenise)
    monkeypatch.setattr(files, "read_text", counting_read)
    outcome = run("store", "warm", "huge.txt", "short.txt", "-m", zoo.folder("llama"), "-s", "kv", "--json", *role)
    assert (outcome.json()["files"], outcome.json()["skipped_files"]) == (1, 1)
    assert "huge.txt does not fit the model's context of 2,048" in outcome.err
    assert max(tokenised) < len(huge) / 100 and max(read) < len(huge) / 4
