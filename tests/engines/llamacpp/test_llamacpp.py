"""Against a real llama-server, on tiny models."""

import contextlib
import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import ggufs
import numpy as np
import proxies
import pytest
import servers
import stores
import torch
import zoo as zoo_module
from gguf import GGMLQuantizationType

import kvdelta
from benchmarks.llamacpp import call, complete, serving
from kvdelta.engines.llamacpp import archive, slots
from kvdelta.engines.llamacpp.server import LlamaServer
from kvdelta.format.digests import file_digest
from kvdelta.models.model import load_model
from kvdelta.store.backends import connect

pytestmark = pytest.mark.engine

PROMPT = zoo_module.PROSE[:500]
TOKENS = zoo_module.tokenizer()(PROMPT)["input_ids"]


@dataclass
class Server:
    url: str
    folder: Path

    @property
    def options(self):
        return "--url", self.url, "--slot-save-path", self.folder, "--store", "store", "--json"

    def ask(self, prompt=TOKENS, new=8, slot=0):
        """How many tokens it reused, and its reply."""
        reply = complete(self.url, prompt, new, slot)
        return reply["timings"]["cache_n"], reply["tokens"]

    def act(self, action, name="slot.bin", slot=0):
        call(self.url, f"/slots/{slot}?action={action}", {"filename": name})
        return self.folder / name


@pytest.fixture(scope="module")
def models(zoo, tmp_path_factory):
    """By name, a checkpoint and its GGUF."""
    folder = tmp_path_factory.mktemp("ggufs")
    llama, qwen2 = zoo.folder("llama"), folder / "qwen2"
    zoo_module.build("qwen2", use_sliding_window=False, layer_types=["full_attention"] * 3).save_pretrained(qwen2)
    zoo_module.tokenizer().save_pretrained(qwen2)
    kvdelta.calibrate(load_model(qwen2), tokens=4096, tokenizer=zoo_module.tokenizer(), progress=False)
    zoo.codec("linear")
    return {
        "llama": (llama, ggufs.write(llama, folder / "llama.gguf")),
        "quantised": (llama, ggufs.write(llama, folder / "q4.gguf", GGMLQuantizationType.Q4_0)),
        "qwen2": (qwen2, ggufs.write(qwen2, folder / "qwen2.gguf")),
    }


@pytest.fixture
def serve(build, models, tmp_path):
    @contextlib.contextmanager
    def serve(*flags, model="llama"):
        (folder := tmp_path / "slots").mkdir(exist_ok=True)
        usual = ["--threads", "1", "--ctx-size", "1024", "--parallel", "1", "--flash-attn", "on"]
        with serving(models[model][1], folder, *usual, *flags) as url:
            yield Server(url, folder)

    return serve


@pytest.mark.parametrize(
    ("model", "flash", "slack"),
    [("llama", "on", 0.3), ("llama", "off", 0.3), ("qwen2", "on", 0.3), ("qwen2", "off", 0.3), ("quantised", "on", 6)],
)
def test_a_real_slot_file_comes_back_byte_for_byte(models, serve, run, model, flash, slack):
    with serve("--flash-attn", flash, model=model) as server:
        server.ask(new=1)
        slot, checkpoint = server.act("save"), models[model][0]
    compressed = run("compress", slot, "-m", checkpoint, "-o", "slot.kvd", "--json")
    assert run("verify", "slot.kvd", "--against", slot).code == 0 and "Warning" not in compressed.err
    layout = archive.Archive(memoryview(Path("slot.kvd").read_bytes())).header.layout
    assert (layout.transposed, layout.interleaved) == (flash == "off", model != "qwen2")
    kv = kvdelta.prefill(load_model(checkpoint, torch.float16), TOKENS)
    expected = 8 * len(kvdelta.Codec.from_pretrained(checkpoint).compress(kv)) / kv.numel()
    assert compressed.json()["bits_per_value"] < expected + slack


@pytest.mark.parametrize(
    ("kind", "keys", "values", "flash"),
    [
        ("plain", "q8_0", "q4_0", "on"),
        ("plain", "q8_0", "f16", "off"),
        ("plain", "bf16", "f16", "on"),
        ("plain", "q5_1", "iq4_nl", "on"),
        ("plain", "f32", "f16", "off"),
        ("latent", "f16", "f16", "off"),
        ("latent", "q8_0", "q8_0", "on"),
        ("sliding", "q4_0", "q4_0", "on"),
        ("hybrid", "q8_0", "q8_0", "on"),
    ],
)
def test_every_kind_of_slot_comes_back_from_an_archive_and_a_store(
    models, serve, run, tmp_path, kind, keys, values, flash
):
    models["tiny"], flags = (
        (None, ggufs.tiny(kind, tmp_path / "tiny.gguf")),
        ("-ctk", keys, "-ctv", values, "-fa", flash),
    )
    with serve(*flags, "--parallel", "2", model="tiny") as server:
        server.ask(TOKENS[:-9], new=1, slot=1)
        slot = server.act("save", slot=1)
        assert run("llamacpp", "save", *server.options).json()["slots"] == [1]
        warm = server.ask(slot=1)
    compressed = run("compress", slot, "-p", "static", "-o", "slot.kvd")
    assert ("only deflated" in compressed.err) == (keys in ("q5_1", "f32"))
    assert run("verify", "slot.kvd", "--against", slot).code == 0
    with serve(*flags, model="tiny") as server:
        restored = run("llamacpp", "restore", *server.options, "--prompt", PROMPT).json()
        assert restored["restored_tokens"] == len(TOKENS) - 9 and "has only the first" in restored["reason"]
        assert server.ask() == warm and warm[0] == len(TOKENS) - 9


@pytest.mark.parametrize(("kind", "most"), [("q8_0", 6.0), ("q4_0", 3.2)])
def test_a_checkpoint_s_profile_predicts_quantised_rows(models, serve, run, tmp_path, kind, most):
    """Heads of 64 channels are turned, and these keys are interleaved."""
    zoo_module.build("llama", hidden_size=128, num_attention_heads=2).save_pretrained(wide := tmp_path / "wide")
    zoo_module.tokenizer().save_pretrained(wide)
    kvdelta.calibrate(wide, tokens=4096, progress=False)
    models["wide"] = None, ggufs.write(wide, tmp_path / "wide.gguf")
    with serve("-ctk", kind, "-ctv", kind, model="wide") as server:
        server.ask(new=1)
        before = server.act("save").read_bytes()
        run("llamacpp", "save", *server.options, "-m", wide, "-p", "linear").json()
        server.act("erase")
        run("llamacpp", "restore", *server.options, "--prompt", PROMPT).json()
        assert (slot := server.act("save")).read_bytes() == before
    assert run("compress", slot, "-m", wide, "-o", "slot.kvd", "--json").json()["bits_per_value"] < most
    assert run("verify", "slot.kvd", "--against", slot).code == 0


@pytest.mark.parametrize("flash", ["on", "off"])
def test_the_server_loads_a_lossy_slot_file(models, serve, run, flash):
    with serve("--flash-attn", flash) as server:
        _, reply = server.ask(new=1)
        slot = server.act("save")
        run("compress", slot, "-m", models["llama"][0], "--bits", 4, "-o", "slot.kvd", "--json").json()
        run("decompress", "slot.kvd", "-o", server.folder / "lossy.bin", "--json").json()
        server.act("erase")
        assert server.act("restore", "lossy.bin").read_bytes() != slot.read_bytes()
        assert server.ask(new=1) == (len(TOKENS) - 1, reply)


@pytest.mark.parametrize(
    ("model", "rung", "flash"),
    [("llama", "linear", "on"), ("qwen2", "linear", "off"), ("quantised", "draft", "on"), ("llama", "static", "off")],
)
def test_after_a_restart_all_but_the_last_token_are_reused(zoo, models, serve, run, model, rung, flash):
    zoo.codec(rung)
    with serve("--flash-attn", flash, model=model) as server:
        assert server.ask(new=1)[0] == 0
        before = server.act("save").read_bytes()
        assert run("llamacpp", "save", *server.options, "-m", models[model][0], "-p", rung).json()["tokens"] == len(
            TOKENS
        )
        warm = server.ask()
    with serve("--flash-attn", flash, model=model) as server:
        restored = run("llamacpp", "restore", *server.options, "--prompt", PROMPT).json()
        assert restored == {"prompt_tokens": len(TOKENS), "restored_tokens": len(TOKENS)}
        assert server.act("save").read_bytes() == before
        assert server.ask(PROMPT) == warm and warm[0] == len(TOKENS) - 1
    assert [path.name for path in server.folder.iterdir()] == ["slot.bin"]


def test_the_longest_prefix_goes_to_any_slot_of_another_set_up(models, serve, tmp_path):
    store = kvdelta.Store(tmp_path / "store", kvdelta.Codec.from_pretrained(models["llama"][0]))
    other = [*TOKENS[:100], *TOKENS[:100]]
    with serve("--parallel", "2") as server:
        for slot, prompt in enumerate((other, TOKENS)):
            server.ask(prompt, slot=slot)
            LlamaServer(server.url, server.folder).save(store, slot)
    for flags in (["--parallel", "3", "--flash-attn", "off"], ["--parallel", "3", "--kv-unified"]):
        with serve(*flags) as server:
            client, asked = LlamaServer(server.url, server.folder), [*other[:150], 2, 2, 2]
            assert client.restore(store, asked, 2) == 150
            assert client.restore(store, [2, 2], 2) == 0
            assert server.ask(asked, slot=2)[0] == 150


def test_a_damaged_chunk_shortens_the_slot_that_is_restored(serve, tmp_path):
    store = kvdelta.Store(tmp_path / "kv")
    with serve("--flash-attn", "off") as server:
        ours = LlamaServer(server.url, server.folder)
        server.ask(new=1)
        whole = slots.parse(memoryview(bytearray(server.act("save").read_bytes())))
        ours.save(store)
        connect(tmp_path / "kv").upload(f"chunks/{stores.entries(tmp_path / 'kv')[1].blob}", b"damaged")
        with pytest.warns(kvdelta.StoreWarning, match="from 256 on"):
            assert ours.restore(store, TOKENS) == 256
        back = slots.parse(memoryview(bytearray(server.act("save").read_bytes())))
    (back,), (whole,) = back.attention, whole.attention
    pairs = zip((*back.keys, *back.values), (*whole.keys, *whole.values), strict=True)
    assert all(np.array_equal(a, b[:256]) for a, b in pairs)


def test_caches_of_other_weights_and_namespaces_are_not_restored(models, serve, run):
    with serve() as server:
        server.ask()
        run("llamacpp", "save", *server.options, "-p", "linear", "-m", models["llama"][0]).json()
        elsewhere = run("llamacpp", "restore", *server.options, "--prompt", PROMPT, "--namespace", "other")
    with serve(model="quantised") as server:
        quantised = run("llamacpp", "restore", *server.options, "--prompt", PROMPT)
    assert elsewhere.json()["restored_tokens"] == quantised.json()["restored_tokens"] == 0


def test_a_split_gguf_is_keyed_by_all_its_shards(zoo, models, serve, run, tmp_path):
    def restore(*options):
        return run("llamacpp", "restore", *server.options, "--prompt", PROMPT, *options)

    ours = ggufs.split(models["llama"][1], tmp_path / "ours")
    theirs = ggufs.split(ggufs.write(zoo.folder("other-llama"), tmp_path / "other.gguf"), tmp_path / "theirs")
    assert len(ours) > 2 and ours[0].read_bytes() == theirs[0].read_bytes()
    models["ours"], models["theirs"] = (None, ours[0]), (None, theirs[0])
    with serve(model="ours") as server:
        server.ask()
        run("llamacpp", "save", *server.options, "-p", "static").json()
        copy = shutil.copytree(tmp_path / "ours", tmp_path / "copy")
        for options in ((), ("--gguf", copy / ours[1].name)):
            assert restore(*options).json()["restored_tokens"] == len(TOKENS)
        (copy / ours[-1].name).unlink()
        assert ours[-1].name in restore("--gguf", copy / ours[0].name).error
        assert "is split into" in restore("--gguf", shutil.copy(ours[0], tmp_path / "renamed.gguf")).error
    with serve(model="theirs") as server:
        assert restore().json()["restored_tokens"] == 0


def test_the_key_of_a_single_gguf_never_changes(models, serve):
    store = kvdelta.Store("memory://", kvdelta.Codec("static"))
    key = json.dumps(["llama.cpp", file_digest(models["llama"][1]), [], "flat"])
    with serve() as server:
        server.ask()
        LlamaServer(server.url, server.folder).save(store)
    assert store.get(TOKENS, producer=kvdelta.Producer("", hashlib.sha256(key.encode()).hexdigest(), "fp16"))


def test_a_store_takes_one_conversation_with_a_model_and_without(models, serve, run):
    with serve(model="qwen2") as server:
        server.ask()
        for options in (("-p", "static"), ("-m", models["qwen2"][0])):
            assert run("llamacpp", "save", *server.options, *options).json()["tokens"] > len(TOKENS)


def test_what_follows_a_lossy_restore_is_never_saved_as_exact(models, serve, run):
    def restored(*options):
        return run("llamacpp", "restore", *server.options, "--prompt", PROMPT, *options).json()["restored_tokens"]

    with serve() as server:
        save = "llamacpp", "save", *server.options, "-m", models["llama"][0]
        server.ask()
        run(*save, "--bits", 2).json()
        assert run("store", "stats", "-s", "store", "--json").json()["lossy_bits"]  # `auto` would still be exact.
        assert (restored(), restored("--accept-lossy")) == (0, len(TOKENS))
        assert server.ask([*TOKENS[:100], 2, 2, 2])[0] == 100
        run(*save).json()
        assert restored() == 0
        server.act("erase")
        server.ask()
        run(*save).json()
        assert restored() == len(TOKENS)


def test_a_miss_names_the_cache_type_and_leaves_the_slot(serve, run):
    with serve() as server:
        server.ask()
        run("llamacpp", "save", *server.options, "-p", "static").json()
    with serve("--cache-type-k", "f32", "--cache-type-v", "f32") as server:
        server.ask(TOKENS[:50], new=1)
        before = server.act("save").read_bytes()
        assert "f32 cache" in run("llamacpp", "restore", *server.options, "--prompt", PROMPT).json()["reason"]
        assert server.act("save").read_bytes() == before
        run("llamacpp", "save", *server.options, "-p", "static").json()
        assert run("llamacpp", "restore", *server.options, "--prompt", PROMPT).json()["restored_tokens"] == 50


def test_mistakes_name_their_remedies(zoo, models, serve, run, tmp_path):
    with serve() as server:
        save = "llamacpp", "save", *server.options, "-p", "static"
        assert "no cells" in run(*save).error
        server.ask()
        assert "--model" in run(*save, "-p", "linear").error
        assert "no slot 7" in run(*save, "--slot", 7).error
        assert "--gguf" in run(*save, "--gguf", "missing.gguf").error
        assert "not a folder" in run(*save, "--slot-save-path", "missing").error
        assert "did not write in" in run(*save, "--slot-save-path", tmp_path).error
        assert "not a server's address" in run(*save, "--url", server.url.removeprefix("http://")).error
        zoo.codec("linear", "small-llama")
        assert "Wrong model" in run(*save, "-p", "linear", "-m", zoo.folder("small-llama")).error
        assert "not both" in run("llamacpp", "restore", *server.options).error
    assert "No llama-server answers" in run(*save).error


def test_the_api_key_is_sent(serve, run):
    with serve("--api-key", "secret") as server:
        restore = "llamacpp", "restore", *server.options, "--prompt", PROMPT
        assert "API key" in run(*restore).error
        assert run(*restore, "--api-key", "secret").json()["restored_tokens"] == 0


def test_the_benchmark_restarts_a_server(build, models, run, monkeypatch):
    checkpoint, gguf = models["llama"]
    figures = run(
        "benchmarks", "llamacpp-restart", gguf, "-m", checkpoint, "--tokens", 200, "-o", "slot.bin", "--json"
    ).json()
    assert figures["reused_tokens"] == 199 and figures["same_text_as_warm_cache"]
    assert run("inspect", "slot.bin", "--json").json()["kind"] == "llama.cpp slot"
    assert "did not start" in run("benchmarks", "llamacpp-restart", "slot.bin", "-m", checkpoint, "--tokens", 200).error
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "not on the PATH" in run("benchmarks", "llamacpp-restart", gguf, "-m", checkpoint, "--tokens", 200).error


def test_a_slot_file_that_went_through_bits_is_never_saved_as_exact(models, serve, run):
    with serve() as server:
        server.ask()
        run("compress", server.act("save"), "-m", models["llama"][0], "--bits", 2, "-o", "slot.kvd", "--json").json()
        run("decompress", "slot.kvd", "-o", "elsewhere.bin", "--json").json()
        shutil.move("elsewhere.bin", server.folder / "lossy.bin")
        server.act("restore", "lossy.bin")
        run("llamacpp", "save", *server.options, "-p", "static").json()
        restore = "llamacpp", "restore", *server.options, "--prompt", PROMPT
        assert [run(*restore, *x).json()["restored_tokens"] for x in ((), ("--accept-lossy",))] == [0, len(TOKENS)]


def test_flags_that_change_the_rows_are_read_from_the_server_s_process(serve, run):
    with serve("--rope-freq-base", "500") as server:
        server.ask()
        run("llamacpp", "save", *server.options, "-p", "static").json()
        assert run("llamacpp", "restore", *server.options, "--prompt", PROMPT).json()["restored_tokens"]
    with serve() as server:
        assert not run("llamacpp", "restore", *server.options, "--prompt", PROMPT).json()["restored_tokens"]


def test_a_server_whose_process_cannot_be_seen_needs_a_namespace(serve, run):
    with serve() as server, proxies.slow_link(int(server.url.rpartition(":")[2]), 1e9) as port:
        server.ask()
        save = "llamacpp", "save", *server.options, "-p", "static", "--url", f"http://127.0.0.1:{port}"
        assert "--namespace" in run(*save).error
        assert run(*save, "--namespace", "mine").json()["tokens"] > len(TOKENS)


def test_rows_that_may_not_be_a_prefill_s_are_refused(models, serve, run, tmp_path):
    models["tiny"] = None, ggufs.tiny("plain", tmp_path / "tiny.gguf")
    lora = "--lora", str(ggufs.adapter(tmp_path / "lora.gguf"))
    for flags, cause in ((["--context-shift"], "shifted"), (["--cache-reuse", "8"], "shifted"), (lora, "adapters")):
        with serve(*flags, model="tiny") as server:
            server.ask()
            assert cause in run("llamacpp", "save", *server.options).error
    with serve(model="tiny") as server:
        server.ask()
        data = memoryview(bytearray(server.act("save").read_bytes()))
        slots.parse(data).attention[0].values[1][7, 3] = float("nan")
        (server.folder / "nan.bin").write_bytes(data)
        server.act("restore", "nan.bin")
        assert "not finite" in run("llamacpp", "save", *server.options).error
        server.act("restore")
        ggufs.tiny("plain", tmp_path / "update.gguf", 1).replace(models["tiny"][1])
        assert "has changed since" in run("llamacpp", "save", *server.options).error
    assert not kvdelta.Store("store").stats().stored_tokens


def test_no_call_goes_through_an_http_proxy(serve, monkeypatch):
    with serve() as server:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{servers.free_ports(1)[0]}")
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.delenv("no_proxy", raising=False)
        assert LlamaServer(server.url, server.folder).tokenize(PROMPT) == TOKENS
