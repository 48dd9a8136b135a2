"""What an operator sees of a store and does to it."""

import io
import time
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import zoo as zoo_module
from stores import cache, entries, holds, in_turns, lengths

import kvdelta
from kvdelta import Codec, Store, StoreError
from kvdelta.models.model import load_model
from kvdelta.profiles import derived, profile
from kvdelta.store import admin_of

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")


def test_hits_and_misses_are_counted_across_processes(location):
    with Store(location) as store:
        store.put(cache(range(40)))
        store.get(range(50)), store.get([7, 7])
    with Store(location) as store:
        list(store.stream(range(10)))
    stats = Store(location).stats()
    assert (stats.hits, stats.misses, stats.asked_tokens, stats.found_tokens) == (2, 1, 62, 50)


def test_a_miss_names_what_differed(zoo):
    def reason(model, **options):
        return Store("memory://differing", Codec.from_model(model, "static")).lookup(tokens, **options).reason

    model, tokens = load_model(zoo.folder("llama")), zoo_module.some_tokens(30)
    store = Store("memory://differing", Codec.from_model(model, "static"))
    store.put(kvdelta.prefill(model, tokens))
    assert (
        f"20 tokens, and then token id {tokens[20]} where the prompt has 0"
        in store.lookup([*tokens[:20].tolist(), 0]).reason
    )
    assert "its dtype is bf16, and not fp32" in reason(load_model(zoo.folder("llama"), torch.float32))
    assert f"other weights, those of {model.name_or_path}" in reason(zoo.model("other-llama"))
    changed = load_model(zoo.folder("llama"))
    changed.model.layers[0].mlp.up_proj.weight.data += 1
    assert "weights or settings were different" in reason(changed)
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(zoo.folder("llama")), lora, "french")
    assert "no adapter, and this is with the adapter french" in reason(adapted)
    assert "nothing stored" in Store("memory://differing", store.codec, namespace="other").lookup(tokens).reason


def test_a_pin_outlasts_the_cap_and_the_expiry_until_it_is_undone(location):
    store, kept, now = Store(location, max_bytes=60_000, ttl=100), list(range(300)), [time.time()]
    store._runtime.trie.clock = lambda: now[0]
    store.put(cache(kept))
    assert store.pin([*kept, 5]) == store.pin(kept) == 300 and store.pin(kept[:100]) == 100 and store.pin([9]) == 0
    for first in range(1, 12):
        now[0] += 50
        store.put(cache([first] * 256))
    assert holds(store, kept) and not store.get([1] * 256) and store.stats().pinned_bytes
    assert [store.unpin(x) for x in (kept[:200], kept[:100], [*kept, 5], kept, kept)] == [0, 100, 300, 300, 0]
    now[0] += 200
    store.gc()
    assert store.stats().chunks == 0


def test_pins_cannot_fill_the_store():
    for first in range(2):
        (store := Store("memory://filled")).put(cache([first] * 200))
    store = Store("memory://filled", max_bytes=admin_of(store).usage() * 1.05)
    assert store.pin([0] * 200)
    with pytest.raises(StoreError, match="raise the cap"):
        store.pin([1] * 200)


@pytest.mark.parametrize("rung", ["linear", "draft", "sibling"])
def test_a_copy_joins_what_the_target_has_and_brings_its_profiles(zoo, talk, tmp_path, location, new_home, rung):
    source, target = (
        Store(tmp_path / "source", zoo.codec(rung), namespace="a"),
        Store(location, zoo.codec("static"), namespace="a"),
    )
    caches, theirs = [talk(300, 300, 0), talk(280, 100, 1), talk(0, 50, 3)], talk(100, 20, 1, nudge=1)
    for kv in caches:
        source.put(kv)
    target.put(theirs)
    source.pin(caches[1].tokens)
    copied = source.copy_to(target)
    assert (copied.conversations, copied.skipped, copied.new_tokens) == (3, 0, 650)
    assert source.copy_to(target).new_bytes == 0
    new_home()
    assert lengths(target, *caches, theirs) == [600, 380, 50, 120] and not target.verify()
    assert target.get(caches[0].tokens).slice(100, 600).same_bits(caches[0].slice(100, 600))
    assert [each.tokens for each in target.conversations() if each.pinned] == [380]
    assert {each.namespace for each in target.conversations()} == {"a"}


def test_a_copy_to_a_new_store_has_the_same_frames_checkpoints_and_settings(run, tmp_path):
    with Store("source", Codec("fast"), "1GB") as store:
        in_turns(store, list(range(320)), state=True)
    assert run("store", "copy", "source", "target", "--json").json()["conversations"] == 1
    assert holds(target := Store("target"), range(320), state=True) and holds(target, range(304), state=True)
    assert target.stats().max_bytes == 10**9 and [x.size for x in entries("source")] == [
        x.size for x in entries("target")
    ]
    assert "itself" in run("store", "copy", "source", "./source").error
    assert "no store at" in run("store", "copy", "missing", "target").error


def test_warming_pinning_and_listing(zoo, run):
    warnings.filterwarnings("always", "A file is passed over")
    (Path("texts") / ".git").mkdir(parents=True)
    Path("texts/a.txt").write_text(text := zoo_module.PROSE[:300], encoding="utf-16")
    Path("texts/b.txt").write_text("\x1b[2J[bold]" + text)
    Path("texts/image.png").write_bytes(b"\x89PNG\0\0\xff")
    Path("texts/.git/HEAD").write_text("hidden")
    warm = (
        "store",
        "warm",
        "texts",
        "-m",
        zoo.folder("llama"),
        "-s",
        "kv",
        "--namespace",
        "docs",
        "--role",
        "system",
        "--json",
    )
    first = run(*warm, "--pin")
    assert (first.json()["files"], first.json()["skipped_files"]) == (2, 1) and "image.png" in first.err
    assert run(*warm).json()["new_tokens"] == 0
    rows = run("store", "ls", "-s", "kv", "--text", "--json").json()
    assert {(row["model"], row["namespace"], row["pinned"]) for row in rows} == {
        (str(zoo.folder("llama")), "docs", True)
    }
    assert all(0 < row["own_bytes"] <= row["bytes"] for row in rows) and any(text[:20] in row["text"] for row in rows)
    table = run("store", "ls", "-s", "kv", "--text").out
    assert "\\x1b[2J[bold]" in table and "\x1b" not in table and "system" not in run("store", "ls", "-s", "kv").out
    assert run("store", "unpin", rows[0]["id"][:8], "-s", "kv", "--json").json()["unpinned_tokens"] == rows[0]["tokens"]
    assert run("store", "pin", rows[0]["id"], "-s", "kv", "--json").json()["pinned_tokens"] == rows[0]["tokens"]
    assert "no conversation" in run("store", "pin", "12345678", "-s", "kv").error
    assert "Cannot read" in run("store", "warm", "missing", "-m", zoo.folder("llama")).error
    chat = [{"role": "system", "content": text}, {"role": "user", "content": "Well?"}]
    prompt = zoo_module.tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    store = Store("kv", namespace="docs")
    assert kvdelta.generate(load_model(zoo.folder("llama")), store, prompt, max_new_tokens=1).reused_tokens > 200


def test_pruning_asks_first_and_spares_the_newest_and_what_a_store_needs(zoo, talk, run, new_home):
    kv, digests = talk(50, 0, 0), []
    new_home()
    for tokens in (1024, 1100, 1200):
        digests.append(kvdelta.calibrate(zoo.folder("llama"), tokens=tokens, progress=False))
        if tokens == 1024:
            Store.for_model("kv", zoo.folder("llama"), "linear").put(kv)
    stray = derived.folder() / f"{derived.save({'x': np.ones(3, np.float32)})}.safetensors"
    assert "--yes" in run("profile", "prune", "-s", "kv").error
    assert run("profile", "prune", "--dry-run", "--json").json()["files"] == 3 and stray.exists()
    assert run("profile", "prune", "-s", "kv", "--yes", "--json").json()["files"] == 2
    assert {each.digest for each in profile.installed()} == {digests[0], digests[2]}
    assert not stray.exists() and len(list(derived.folder().iterdir())) == 1


def test_the_doctor_names_what_is_wrong_and_changes_nothing(run, new_home, tmp_path):
    new_home()
    assert all(each["ok"] for each in run("doctor", "--json").json()) and not list(tmp_path.iterdir())
    profile.folder().mkdir(parents=True)
    (profile.folder() / f"{'a' * 64}.safetensors").write_text("rot")
    (tmp_path / "file").touch()
    outcome = run("doctor", "-s", "file/store", "-s", "redis//host")
    assert (
        "profiles, store 1, store 2" in outcome.error and "is damaged" in outcome.out and "nearly a URL" in outcome.out
    )


def test_a_chat_remembers_its_model_and_has_help(zoo, run, monkeypatch):
    def chat(lines, *options):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return run("chat", "--name", "remembering", "-p", "fast", "-s", "kv", "--max-new-tokens", 2, *options)

    assert "--model" in chat("Hello\n").error
    assert chat("Hello\n", "-m", zoo.folder("llama")).code == 0
    again = chat("/help\nMore\n")
    assert again.code == 0 and "/exit" in again.err and again.err.count("tokens restored") == 1
