"""llama-cpp-python, whose library is newer than conda-forge's server: its cache hook, and the latest slot files."""

import ctypes
import importlib
import os

import ggufs
import pytest
import zoo

import kvdelta
from kvdelta.engines.llamacpp import forms, slots
from kvdelta.engines.llamacpp.python_cache import LlamaCache

pytestmark = pytest.mark.engine

llama_cpp = (importlib.import_module if os.environ.get("KVDELTA_TEST_SERVERS") else pytest.importorskip)("llama_cpp")

PROMPT = zoo.tokenizer()(zoo.PROSE[:700])["input_ids"]
Q8_0 = {"type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0, "flash_attn": True}


def load(gguf, store=None, **options):
    """A model that counts the tokens that it runs."""
    llama = llama_cpp.Llama(str(gguf), n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False, **options)
    if store:
        llama.set_cache(LlamaCache(llama, store))
    llama.ran, run = 0, llama.eval

    def counting(tokens):
        llama.ran += len(tokens)
        run(tokens)

    llama.eval = counting
    return llama


def go_on(llama, prompt):
    llama.create_completion(prompt, max_tokens=1, temperature=0)
    return llama_cpp.llama_get_logits_ith(llama.ctx, -1)[: zoo.VOCABULARY]


@pytest.mark.parametrize("options", [{}, Q8_0], ids=["f16", "q8_0"])
@pytest.mark.parametrize("kind", ggufs.KINDS)
def test_another_process_s_model_goes_on_from_the_store(tmp_path, kind, options):
    gguf, store = ggufs.tiny(kind, tmp_path / "m.gguf"), kvdelta.Store(tmp_path / "store", kvdelta.Codec("auto"))
    go_on(first := load(gguf, store, **options), PROMPT[:-20])
    expected, second = go_on(first, PROMPT), load(gguf, store, **options)
    assert PROMPT in second.cache and [2, 2] not in second.cache
    ours, theirs = (pytest.approx(go_on(second, [*PROMPT, 5, 6]), abs=1e-4), go_on(first, [*PROMPT, 5, 6]))
    assert ours == theirs and ours != expected and second.ran == 2
    other = load(gguf, store, rope_freq_base=500.0, **options)
    go_on(other, PROMPT)
    assert other.ran == len(PROMPT)


def test_a_store_that_fails_costs_a_warning(tmp_path):
    llama = load(ggufs.tiny("plain", tmp_path / "m.gguf"), kvdelta.Store(tmp_path / "m.gguf" / "store"))
    with pytest.warns(kvdelta.StoreWarning):
        assert go_on(llama, PROMPT)


@pytest.mark.parametrize("kind", ggufs.KINDS)
def test_the_latest_slot_files_are_understood_and_archived(tmp_path, run, kind):
    go_on(llama := load(ggufs.tiny(kind, tmp_path / "m.gguf"), **Q8_0), PROMPT)
    tokens = (ctypes.c_int32 * len(PROMPT))(*PROMPT)
    assert llama_cpp.llama_state_seq_save_file(llama.ctx, bytes(tmp_path / "slot.bin"), 0, tokens, len(PROMPT))
    slot = slots.parse(memoryview(bytearray((tmp_path / "slot.bin").read_bytes())))
    first = slot.form.attention[0]
    assert (slot.version, slot.problem, first.rotations[0]) == (
        forms.VERSIONS[-1],
        None,
        128 if kind == "latent" else 64,
    )
    shown = len(slot.attention), bool(slot.recurrent), bool(first.values), first.extension
    assert shown == (1 + (kind == "sliding"), kind == "hybrid", kind != "latent", 3 * (kind == "hybrid"))
    compressed = run("compress", "slot.bin", "-p", "static", "--json")
    assert "deflated" not in compressed.err and run("verify", "slot.kvd", "--against", "slot.bin").code == 0


def test_the_prompt_s_own_log_probabilities_are_right(tmp_path):
    def scored(llama):
        reply = llama.create_completion(zoo.PROSE[:700], max_tokens=1, temperature=0, echo=True, logprobs=1)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:]

    gguf, store = ggufs.tiny("plain", tmp_path / "m.gguf"), kvdelta.Store(tmp_path / "store")
    go_on(load(gguf, store), PROMPT)
    go_on(restored := load(gguf, store, logits_all=True), PROMPT)
    assert restored.ran == 1
    assert scored(restored) == pytest.approx(scored(load(gguf, logits_all=True)), abs=1e-3)


def test_a_model_whose_file_was_replaced_is_refused(tmp_path):
    llama = load(ggufs.tiny("plain", tmp_path / "m.gguf"))
    ggufs.tiny("plain", tmp_path / "update.gguf", 1).replace(tmp_path / "m.gguf")
    with pytest.raises(kvdelta.KVDeltaError, match="has changed since"):
        LlamaCache(llama, kvdelta.Store("memory://"))
