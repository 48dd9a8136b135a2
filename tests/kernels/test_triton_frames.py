"""Whole caches on the device: the same frames as the CPU's, by every way in."""

import subprocess
import sys

import pytest
import torch
from goldens import frame_path, open_codec, raw_path, retired_paths
from gpu import DEVICE, GPU, INTERPRETED, more, only_fake
from stand_in_vllm import gathered, module, paged, transfer
from support import same_bits

from kvdelta import Codec, KVCache, Store, kernels
from kvdelta.cache import contents_of
from kvdelta.codec import encoder_of
from kvdelta.engines.transformers.compressed import rows as compressed_rows
from kvdelta.engines.transformers.compressed.chunks import Form
from kvdelta.engines.vllm.pages import Scattering
from kvdelta.format.frame import Frame
from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.triton.launch import launch
from kvdelta.kernels.triton.programs.rows import rms
from kvdelta.profiles import profile

pytestmark = pytest.mark.slow

RUNGS = ("static", "linear", "draft", "draft:8", "linear@1", "linear@4", "linear@2/adaptive")
RUNGS += ("fast", "layerwise")
SOME = (("fp8_e5m2", "static"), ("fp32", "linear"), ("bf16", "draft:8"), ("fp16", "linear@1"), ("fp8_e4m3", "draft"))
SOME += (("bf16", "linear@2/adaptive"), ("fp8_e4m3", "layerwise"))
GOLDEN = SOME if INTERPRETED else [(dtype, rung) for dtype in FORMATS for rung in RUNGS]


def golden_cache(tokens, dtype="bf16"):
    return KVCache.load(raw_path(dtype)).slice(0, tokens)


@pytest.mark.parametrize(("dtype", "rung"), GOLDEN)
def test_golden_frames_decode_and_are_written_again(triton, request, dtype, rung):
    if dtype == "fp16":
        request.getfixturevalue("quantising_anything")
    blob, kv, codec = frame_path(dtype, rung).read_bytes(), KVCache.load(raw_path(dtype)), open_codec(rung)
    assert encoder_of(codec).loader.device_for(codec.prediction, GPU) == GPU
    restored = codec.decompress(blob, device=DEVICE)
    assert restored.device == DEVICE and restored.same_bits(codec.decompress(blob))
    if not INTERPRETED or (dtype, rung) != ("fp8_e4m3", "draft"):  # That encodes each layer eight times.
        assert Frame(codec.compress(kv.to(DEVICE))).chunks() == Frame(blob).chunks()


def test_a_golden_frame_that_is_no_longer_written_decodes(triton):
    saved, _, path = retired_paths()[1]
    profile.install(saved)
    restored = Codec().decompress(path.read_bytes(), device=DEVICE)
    assert restored.device == DEVICE and restored.same_bits(Codec().decompress(path.read_bytes()))


@pytest.mark.skipif(INTERPRETED, reason="It would take the interpreter hours. Run `make test-gpu`.")
@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_long_caches_give_the_same_frames(zoo, name, rung):
    kv, codec = zoo.cache(9000, name), Codec.on_rung(zoo.folder(name), rung, progress=False)
    blob = codec.compress(kv)
    assert codec.compress(kv.to(DEVICE)) == blob
    assert codec.decompress(blob, device=DEVICE).same_bits(codec.decompress(blob))


def test_a_draft_frame_continues_a_prefix_and_guesses_dropped_rows(triton):
    codec, kv = open_codec("draft"), golden_cache(3)
    blob = codec.compress(kv, start=2)
    assert codec.decompress(blob, prefix=kv.slice(0, 2).to(DEVICE), device=DEVICE).same_bits(kv)
    keys, values = ([first[:, 2:], *rest] for first, *rest in (kv.keys, kv.values))
    kv = KVCache(kv.tokens, keys, values, windows=(2, None, None), producer=kv.producer)
    assert codec.decompress(codec.compress(kv), device=DEVICE).same_bits(kv)


@pytest.mark.parametrize("rung", ["sibling", "static@2"])
def test_rungs_of_the_cpu_take_and_give_caches_on_the_device(triton, rung):
    codec, kv = open_codec(rung), golden_cache(24)
    blob = codec.compress(kv.to(DEVICE))
    restored = codec.decompress(blob, device=DEVICE)
    assert blob == codec.compress(kv) and restored.device == DEVICE and restored.same_bits(codec.decompress(blob))


def test_kernels_that_are_forced_onto_the_device_serve_a_cache_on_the_host(triton, monkeypatch, tmp_path):
    """A path with a rung of the CPU in it is decoded on the host."""
    kv = golden_cache(3)
    with Store(tmp_path, open_codec("sibling")) as store:
        store.put(kv.slice(0, 2))
    select = kernels.select
    monkeypatch.setattr(kernels, "select", lambda name=None, device=None: select(name) if name else triton)
    with Store(tmp_path, open_codec("static")) as store:
        store.put(kv)
        assert store.get(kv.tokens).same_bits(kv)


@pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
@pytest.mark.parametrize("rung", ["linear", *more("static", "draft")])
def test_a_store_takes_and_gives_caches_on_the_device(triton, tmp_path, rung):
    kv = golden_cache(4)
    with Store(tmp_path, open_codec(rung)) as store:
        store.put(kv.slice(0, 2).to(DEVICE)), store.put(kv.to(DEVICE))
        found = store.get(kv.tokens, device=DEVICE)
        assert found.device == DEVICE and found.same_bits(kv) and store.get(kv.tokens).same_bits(kv)


def test_vllm_pages_are_gathered_and_scattered_on_the_device(triton):
    pages = torch.randn(4, 2, 3, 16).bfloat16()
    layers = [paged(pages.to(DEVICE), module("FLASH_ATTN", 8))]
    Scattering(layers, transfer([1, 3], 6)).write(gathered(layers, [2, 0], 6).to(DEVICE))
    assert same_bits(torch.cat([*layers[0].parts.values()], 3).cpu(), pages[[0, 2, 2, 0]])


@only_fake
def test_the_fake_device_notices_what_a_gpu_would_do_differently(fake):
    x = torch.rand(4, device=DEVICE)
    for wrong in (x.numpy, lambda: x + torch.ones(4), lambda: torch.ones(4)[x.long()]):
        with pytest.raises((TypeError, RuntimeError), match=r"NumPy|two devices"):
            wrong()
    x / x, x.round().sum()
    assert fake.inexact == {"rand"}
    x / 3.0, x.sum(), x.exp()
    assert fake.inexact == {"rand", "div", "sum", "exp"}
    with pytest.raises(Exception, match="left its tensors"):
        launch(rms, DEVICE, (1,), x, 5, 1, 5, 0.0, x, ROWS=1, COLUMNS=8)


def run_resident(held, kv, stop, device):
    """The last layer's rows, after a pass that takes the cache on to `stop`."""
    new = kv.slice(len(held), stop).to(device)
    held.begin(new.tokens)
    *_, last = (held.layer(index, layer.pair).expand() for index, layer in enumerate(new.layers))
    return [part.cpu() for part in last]


def resident(codec, kv, device):
    return compressed_rows.CompressedRows(Form(codec, contents_of(kv.slice(0, 0)), device))


@pytest.mark.parametrize("rung", ["linear@2", *more("static", "linear")])
def test_a_resident_cache_is_sealed_and_expanded_on_the_device(triton, monkeypatch, rung):
    monkeypatch.setattr(compressed_rows, "SEALED_AT_ONCE", 5)
    monkeypatch.setattr(compressed_rows, "RECENT", 1)
    codec, kv, results = open_codec(rung), golden_cache(7), []
    for device in (DEVICE, torch.device("cpu")):
        held = resident(codec, kv, device)
        run_resident(held, kv, 6, device)
        results.append(run_resident(held, kv, 7, device))
        assert held.sealed == 5
    assert all(map(same_bits, *results))


def test_a_resident_cache_takes_a_chunk_that_only_the_cpu_decodes(triton):
    kv = golden_cache(5)
    held = resident(open_codec("linear"), kv, DEVICE)
    held.take(Frame(open_codec("sibling").compress(kv.slice(0, 4))), 4, False)
    assert all(map(same_bits, run_resident(held, kv, 5, DEVICE), (kv.keys[-1], kv.values[-1])))


def test_the_benchmark_needs_only_the_packages_that_come_with_torch_and_transformers():
    absent = "import sys; sys.modules.update(dict.fromkeys(['platformdirs', 'gguf', 'httpx2', 'aiohttp']))"
    command = [sys.executable, "-c", f"{absent}; import kvdelta.cli, kvdelta.tools.gpu.steps; kvdelta.Codec()"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("rung", ["draft:8", "linear@2/adaptive", "sibling", "fast"])
def test_warming_up_moves_a_profile_to_the_device(triton, rung):
    (codec := open_codec(rung)).warm_up(DEVICE)
    assert any(key[0] is triton for key in encoder_of(codec).loader._loaded) == (rung not in ("sibling", "fast"))
