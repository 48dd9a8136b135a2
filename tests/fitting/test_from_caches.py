"""Profiles that are fitted on caches, with no model."""

import functools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import ggufs
import numpy as np
import pytest
import torch
import transformers
from goldens import LEARNED_RUNGS, correlated, learned_codec, learned_paths
from support import bits_per_value, next_logits, random_elements, rewrite, written_slot
from zoo import build, some_tokens

import kvdelta
from kvdelta import CacheError, Codec, CompressedCache, FrameError, KVCache, ModelError, Store, UsageError, kernels
from kvdelta.arrays.tensors import torch_dtype
from kvdelta.cache import Shape
from kvdelta.cache.layers import Rows, Window
from kvdelta.codec import codec_for
from kvdelta.codec.estimate import least_static_bytes
from kvdelta.fitting.calibration import fit_from_caches
from kvdelta.format.frame import Frame
from kvdelta.kernels import tasks
from kvdelta.kernels.elements import FORMATS
from kvdelta.models.gguf_config import from_gguf
from kvdelta.models.model import Model
from kvdelta.models.transformers_config import from_transformers
from kvdelta.profiles import profile
from kvdelta.profiles.groups import groups_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # NumPy reports NaNs and overflows in this way.
both = pytest.mark.parametrize("predictor", ["linear", "layerwise"])
STATIC = Codec()
HEADER = 200  # A frame names its profile, and a static one does not.


def fit(caches, config=None, predictor="linear", bits=None, **options):
    return Codec.from_caches(caches, config, predictor, bits, progress=False, **options)


def tensors_of(codec):
    return profile.by_digest(codec.profile).tensors().all()


def saving(codec, kv):
    """In bits per value, against `static`. A codec with no model must restore every bit."""
    blob = codec.compress(kv)
    assert Codec().decompress(blob).same_bits(kv)
    return bits_per_value(STATIC.compress(kv), kv) - bits_per_value(blob, kv)


@pytest.fixture(scope="module")
def caches(zoo):
    @functools.cache
    def made(name="llama", dtype=torch.bfloat16):
        """The last is held out."""
        return [zoo.cache(600, name, dtype, seed) for seed in range(4)]

    return made


@both
def test_frames_decode_with_the_profile_alone(zoo, caches, tmp_path, new_home, predictor):
    folder = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    *seen, kv = (
        kvdelta.prefill(transformers.AutoModelForCausalLM.from_pretrained(folder), each.tokens) for each in caches()
    )
    (folder / "model.safetensors").unlink()
    codec = fit(iter(seen), folder, predictor)
    blob, found = codec.compress(kv), profile.by_digest(codec.profile)
    assert Frame(blob).header.prediction.checkpoint is None
    assert found.info.model.identity == kv.producer.identity
    assert zoo.codec("static", "other-llama").decompress(blob).same_bits(kv)
    assert zoo.codec("linear").profile != codec.profile
    shutil.rmtree(folder)
    new_home()
    profile.install(found.path)
    assert Codec().decompress(blob).same_bits(kv) and saving(codec, kv) > 1.1


@pytest.mark.filterwarnings("error:The config's RoPE")
@pytest.mark.parametrize("name", ["yarn", "longrope", "gpt2", "gpt_neox", "gptj", "gemma3", "smollm3", "deepseek"])
def test_each_layers_rope_is_the_one_that_probing_the_model_finds(zoo, caches, name):
    ours = tensors_of(fit(caches(name)[:3], zoo.folder(name), "layerwise"))
    digest = kvdelta.calibrate(zoo.model(name), tokens=1024, name="probed", progress=False)
    probed = profile.by_digest(digest).tensors().all()

    def turning(tensors, layer):
        columns = [tensors["rope.columns"][at : at + 16] for at in tensors[f"{layer}.rotation"].tolist() if at >= 0]
        return tensors[f"{layer}.channels"].tolist(), [tensors["rope.frequencies"][each].tolist() for each in columns]

    assert [turning(ours, layer) for layer in range(3)] == [turning(probed, layer) for layer in range(3)]


def test_a_usual_rope_is_found_with_no_config_or_a_wrong_one(zoo, caches):
    *seen, kv = caches()
    best = saving(fit(seen, zoo.model().config), kv)
    assert saving(fit(seen), kv) == pytest.approx(best, abs=0.01)
    with pytest.warns(UserWarning, match="RoPE does not fit"):
        assert saving(fit(seen, zoo.folder("linear-rope")), kv) == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("scaling", [None, "linear", "yarn"])
def test_a_gguf_gives_the_frequencies_that_transformers_does(tmp_path, scaling):
    config = build({None: "llama", "linear": "linear-rope", "yarn": "yarn"}[scaling]).config
    writer = gguf.GGUFWriter(tmp_path / "model", "llama")
    writer.add_embedding_length(64)
    writer.add_head_count(4)
    if scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
        writer.add_rope_scaling_orig_ctx_len(128)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    ours, theirs = from_gguf(tmp_path / "model"), from_transformers(config)
    np.testing.assert_allclose(ours.frequency_sets, theirs.frequency_sets, 1e-6, strict=True)
    assert ours.head_dims == theirs.head_dims == (16, 16)


@both
@pytest.mark.parametrize("kind", ["windows", "chunks", "latent", "one part", "fp8", "shard", "late start", "hybrid"])
def test_every_kind_of_layer_is_fitted(zoo, caches, predictor, kind):
    def change(kv, index):
        pairs = list(zip(kv.keys, kv.values, strict=True))
        if kind in ("windows", "chunks"):  # A store's earlier chunks hold no row of a sliding layer.
            rows = 0 if kind == "chunks" and index == 1 else 400
            last = Window({"keys": pairs[1][0][:, 600 - rows :], "values": pairs[1][1][:, 600 - rows :]}, window=401)
            return KVCache.from_layers(kv.tokens, [kv.layers[0], last, kv.layers[2]])
        if kind == "latent":
            return KVCache.from_layers(kv.tokens, [Rows({"latent": v, "rotated": k}) for k, v in pairs])
        if kind == "one part":
            return KVCache.from_layers(kv.tokens, [Rows({"latent": torch.cat([v, k], 2)}) for k, v in pairs])
        if kind == "fp8":
            scale = torch.tensor([0.02, 0.3]) * (index + 1)
            elements = kv.map(lambda x: (x / scale[:, None, None]).to(torch.float8_e4m3fn))
            return KVCache(kv.tokens, elements.keys, elements.values, key_scales=[scale] * 3, value_scales=[scale] * 3)
        if kind == "hybrid":
            return kv
        return kv.map(lambda x: x[1:]) if kind == "shard" else kv.slice(100, 600)

    name = "recurrent" if kind == "hybrid" else "llama"
    *seen, kv = (change(each, index) for index, each in enumerate(caches(name)))
    assert saving(fit(seen, zoo.folder(name), predictor), kv) > (0.15 if kind == "hybrid" else 0.8)


@both
def test_a_first_layer_that_has_dropped_rows_is_coded_in_two_passes(predictor):
    def cut(kv, rows):
        return KVCache(
            kv.tokens,
            [kv.keys[0][:, 700 - rows :], kv.keys[1]],
            [kv.values[0][:, 700 - rows :], kv.values[1]],
            windows=[999, None],
        )

    codec = fit([cut(correlated(700, seed=seed), 500) for seed in range(3)], None, predictor, keep_tokens=True)
    assert "0.repeat_spread" in tensors_of(codec)
    savings = [saving(codec, cut(correlated(700, seed=5), rows)) for rows in (0, 1, 300, 700)]
    assert min(savings) > -0.05 and min(savings[2:]) > 1


@both
@pytest.mark.parametrize("absent", [0, 1])
def test_a_layer_that_never_has_rows_is_left_to_static(predictor, absent):
    def without(kv):
        kv.layers = [
            Window({name: x[:, :0] for name, x in layer.parts.items()}, window=9) if index == absent else layer
            for index, layer in enumerate(kv.layers)
        ]
        return kv

    codec, kv = fit([without(correlated(1500, layers=3))], None, predictor), correlated(300, layers=3, seed=1)
    streams = Frame(codec.compress(kv)).chunk(0).streams
    assert [stream[0] >= 0x80 for stream in streams] == [index == absent for index in range(3)]
    assert saving(codec, kv) > 0.8 and saving(codec, without(kv)) > 1.2


@both
def test_token_ids_are_kept_only_when_asked_for(zoo, caches, predictor):
    *seen, kv = caches()
    plain, listed = (fit(seen, zoo.folder("llama"), predictor, keep_tokens=keep) for keep in (False, True))
    assert tensors_of(listed).keys() - tensors_of(plain).keys() == {"0.table", "0.table_tokens"}
    assert saving(listed, kv) > saving(plain, kv) + 0.5
    renumbered = [KVCache(each.tokens + 1000, each.keys, each.values) for each in seen]
    others = tensors_of(fit(renumbered, zoo.folder("llama"), predictor))
    assert all(np.array_equal(tensor, others[name]) for name, tensor in tensors_of(plain).items())


@both
def test_a_store_finds_what_it_put_and_no_other_models(zoo, caches, predictor):
    *seen, kv = caches()
    with Store("memory://", fit(seen, None, predictor)) as store:
        store.put(kv)
        assert store.get(kv.tokens).same_bits(kv) and store.get(kv.tokens, producer=kv.producer).same_bits(kv)
        store.put(other := zoo.cache(300, "other-llama", seed=9))
        assert store.get(other.tokens) is None and store.get(other.tokens, producer=other.producer).same_bits(other)
    with Store(
        "memory://", fit([KVCache(each.tokens, each.keys, each.values) for each in seen], None, predictor)
    ) as store:
        store.put(kv)
        assert store.get(kv.tokens).same_bits(kv)


@both
@pytest.mark.parametrize("fitted_on", ["other rows", "zeros", "any bits", "two tokens", "some NaNs"])
def test_no_profile_makes_a_frame_larger_than_statics(zoo, caches, predictor, fitted_on):
    *seen, kv = caches()
    seen = {
        "other rows": lambda: [each.map(lambda x: x * 300 + 50) for each in seen],
        "zeros": lambda: [each.map(torch.zeros_like) for each in seen],
        "any bits": lambda: [
            each.map(lambda x: random_elements(x.shape, x.dtype).nan_to_num(0, 0, 0) / 1e3) for each in seen
        ],
        "two tokens": lambda: [kvdelta.prefill(zoo.model(), each.tokens % 2) for each in seen],
        "some NaNs": lambda: [
            each.map(lambda x: x.masked_fill(torch.rand(x.shape) < 1e-3, torch.nan)) for each in seen
        ],
    }[fitted_on]()
    codec = fit(seen, None, predictor, keep_tokens=True)
    mixed = kv.map(lambda x: torch.cat([x[:, :256], x[:, 256:512] * 300 + 50, torch.zeros_like(x[:, 512:])], 1))
    for each in (kv, mixed):
        assert saving(codec, each) > -8 * HEADER / kv.numel()
    assert fitted_on != "some NaNs" or saving(codec, kv) > 1.5


@pytest.mark.parametrize("dtype", [torch_dtype(element.dtype) for element in FORMATS.values()], ids=FORMATS)
def test_the_estimate_of_statics_size_is_a_little_low(zoo, dtype):
    kv = zoo.cache(256, dtype=dtype)
    for layer, stream in enumerate(Frame(STATIC.compress(kv)).chunk(0).streams):
        least = tasks.finish(least_static_bytes(kernels.select(), *kv.rows(layer, 0, 256)))
        assert 0.1 < 8 * (len(stream) - least) / (256 * 64) < 1


def test_bad_input_is_named(zoo, caches, tmp_path):
    seen, folder = caches()[:3], zoo.folder("llama")
    (tmp_path / "cut.gguf").write_bytes(ggufs.write(folder, tmp_path / "whole.gguf").read_bytes()[:300])
    dropped = [
        KVCache(kv.tokens, [kv.keys[0], kv.keys[1][:, -9:]], [kv.values[0], kv.values[1][:, -9:]], windows=[None, 10])
        for kv in seen
    ]
    for error, message, arguments, options in [
        (UsageError, "have 0 tokens", ([],), {}),
        (UsageError, "have 600 tokens", (seen[:1],), {}),
        (UsageError, "3,000 tokens, of which 299", ([seen[0].prefix(300)] * 10,), {}),
        (UsageError, "of which 0", ([kv.map(lambda x: x * torch.inf) for kv in seen],), {}),
        (UsageError, "Layer 1 has 27", (dropped, None, "linear", 2), {}),
        (UsageError, "a list", (seen[0],), {}),
        (CacheError, "Expected a KVCache", ([b"frame"],), {}),
        (CacheError, "Cache 3 has 2 layers", ([*seen, zoo.cache(9, "small-llama")],), {}),
        (CacheError, "another producer", ([*seen, zoo.cache(9, "other-llama")],), {}),
        (UsageError, "config is a dict", (seen, {}), {}),
        (ModelError, "Cannot load the config", (seen, tmp_path), {}),
        (ModelError, "Cannot read the metadata", (seen, tmp_path / "cut.gguf"), {}),
        (UsageError, "cannot be fitted on caches", (seen, None, "draft"), {}),
        (UsageError, "cannot be fitted on caches", (seen, None, "static"), {}),
        (UsageError, "runs the model", (seen, None, "linear", 2), {"weighting": "fisher"}),
        (UsageError, "no errors to weigh", (seen,), {"weighting": "variance"}),
        (UsageError, "Choose another", (seen,), {"name": "default"}),
    ]:
        with pytest.raises(error, match=message):
            fit(*arguments, **options)


def test_a_fit_needs_numpy_alone(zoo, caches, tmp_path):
    for index, kv in enumerate(caches()[:2]):
        kv.save(tmp_path / f"{index}.safetensors")
    ggufs.write(zoo.folder("llama"), tmp_path / "model.gguf")
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "huggingface_hub", "scipy"]))
from kvdelta import Codec, KVCache
caches = [KVCache.load(f"{index}.safetensors") for index in range(2)]
for lossless, lossy in (("linear", "linear"), ("layerwise", "sequential")):
    for config, predictor, bits in (("model.gguf", lossless, None), (None, lossy, 2)):
        Codec.from_caches(caches, config, predictor, bits, progress=False).compress(caches[0])
Codec.from_caches(caches, "config.json")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "MissingExtra: Reading a config that is not a GGUF" in done.stderr.splitlines()[-1], done.stderr


def test_a_fit_runs_in_the_background_and_reads_no_more_than_it_needs(caches):
    unread = iter(caches())
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(fit_from_caches, unread, None, "layerwise", tokens=1100).result()
    assert made.info.tokens == 1100 and len(list(unread)) == 2


def test_lossy_rates_are_reached_with_less_error_than_turboquants(zoo, caches):
    *seen, kv = caches()

    def error(blob):
        pairs = zip(Codec().decompress(blob).tensors(), kv.tensors(), strict=True)
        return sum(float((a.float() - b.float()).square().sum()) for a, b in pairs)

    blob = fit(seen, zoo.folder("llama"), "linear", 3).compress(kv)
    assert bits_per_value(blob, kv) == pytest.approx(3, rel=0.1) and Frame(blob).version == 2
    assert error(blob) < 0.7 * error(Codec(bits=3).compress(kv))


def test_turboquant_takes_a_lossless_profile_and_a_resident_cache_takes_any(zoo, caches):
    *seen, kv = caches()
    made, model = profile.by_digest(fit(seen, keep_tokens=True).profile), zoo.model()
    restored = Codec().decompress(codec_for(made, "linear@4/turboquant").compress(kv))
    assert all((a - b).norm() < 0.15 * b.norm() for a, b in zip(restored.tensors(), kv.tensors(), strict=True))
    resident, plain = CompressedCache(codec_for(made, "linear", Model.wrap(model)), model), transformers.DynamicCache()
    with torch.no_grad():
        for cache in (resident, plain):
            model(kv.tokens[None], past_key_values=cache)
    assert torch.equal(*(next_logits(model, cache, kv.tokens[:2]) for cache in (resident, plain)))


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        (Shape(4, 128, 4, 128), [1024]),
        (Shape(16, 128, 16, 128), [1024] * 4),
        (Shape(5, 256, 5, 256), [512, 1024, 1024]),
        (Shape(1, 1536, 1, 64), [800, 800]),
        (Shape(1, 2000, 1, 1), [2001]),
    ],
)
def test_groups_cover_a_layer_once(shape, sizes):
    counts = torch.zeros(shape.key_heads, 1, shape.key_dim), torch.zeros(shape.value_heads, 1, shape.value_dim)
    for group in groups_of(shape):
        for part in group.of(*counts):
            part += 1
    assert [group.shape.channels for group in groups_of(shape)] == sizes and all((x == 1).all() for x in counts)


def test_wide_layers_are_coded_in_groups():
    *seen, kv = (correlated(count, 3, 176, seed=count) for count in (800, 801, 300))
    scale = torch.tensor([0.1, 0.5, 2.0])
    elements = kv.map(lambda x: (x / scale[:, None, None]).to(torch.float8_e4m3fn))
    fp8 = KVCache(kv.tokens, elements.keys, elements.values, key_scales=[scale] * 2, value_scales=[scale] * 2)
    codec = fit(seen, None, "layerwise")
    assert [len(tensors_of(codec)[f"{group}.mean"]) for group in range(4)] == [352, 704] * 2
    pairs = [tensors_of(codec)[f"{group}.regression_scale"].reshape(-1, 32).any(1).sum() for group in (2, 3)]
    assert pairs == [11 * 10 // 2, 22 * 10]  # Only the wider group has pairs of blocks to drop.
    assert saving(codec, kv) > 3 and saving(codec, fp8) > 2
    restored = Codec().decompress(fit(seen, None, "sequential", 1).compress(kv))
    assert all((a.float() - b.float()).std() < 0.2 for a, b in zip(restored.tensors(), kv.tensors(), strict=True))


def test_a_wide_model_weighs_its_groups():
    model = build("llama", num_hidden_layers=1, head_dim=264)
    with pytest.warns(UserWarning, match="random tokens"):
        kvdelta.calibrate(model, "sequential", tokens=1024, progress=False)
    codec, kv = Codec.from_model(model, "sequential", bits=1), kvdelta.prefill(model, some_tokens(200))
    restored = codec.decompress(codec.compress(kv))
    assert {"0.step.weights", "1.step.weights"} < tensors_of(codec).keys()
    assert all((a - b).norm() < 0.15 * b.norm() for a, b in zip(restored.tensors(), kv.tensors(), strict=True))


@pytest.mark.parametrize("rung", LEARNED_RUNGS)
@pytest.mark.parametrize("backend", kernels.available())
@pytest.mark.usefixtures("quantising_anything")
def test_golden_frames_decode_and_are_written_again(monkeypatch, backend, rung):
    monkeypatch.setenv("KVDELTA_KERNELS", backend)
    codec, (_, raw, frame) = learned_codec(rung), learned_paths(rung)
    blob, kv = frame.read_bytes(), KVCache.load(raw)
    assert codec.decompress(blob).same_bits(kv) == (not codec.bits) and codec.compress(kv) == blob
    if not codec.bits:  # The first layer is in pieces, and the last falls back.
        streams = Frame(blob).chunk(0).streams
        assert streams[0][0] == 0x40 and streams[-1][0] >= 0x80


@pytest.mark.slow
@pytest.mark.parametrize("rung", LEARNED_RUNGS)
def test_triton_writes_and_reads_the_same_frames(triton, rung):
    from gpu import DEVICE, INTERPRETED

    if INTERPRETED and rung != "linear":
        pytest.skip("It would take the interpreter a minute. Run `make test-gpu`.")
    codec, kv = learned_codec(rung), KVCache.load(learned_paths(rung)[1])
    kv = kv.slice(13, 17) if INTERPRETED else kv  # A listed token, two new ones and a repeat.
    blob = codec.compress(kv)
    assert codec.compress(kv.to(DEVICE)) == blob
    assert codec.decompress(blob, device=DEVICE).same_bits(codec.decompress(blob))


@pytest.mark.parametrize("rung", ["linear", "layerwise"])
def test_damaged_pieces_are_refused(rung):
    codec, blob = learned_codec(rung), learned_paths(rung)[2].read_bytes()
    first, *others = Frame(blob).chunk(0).streams
    for stream in (
        b"",
        b"\x40",
        b"\x80",
        first[1:],
        first[:40],
        b"\x40\xff\xff\xff\xff" + first[5:],
        b"\xc0" + first[1:],
    ):
        with pytest.raises(FrameError, match="damaged"):
            codec.decompress(rewrite(blob, change_chunks=lambda c, new=stream: [c[0]._replace(streams=[new, *others])]))


def test_the_command_line_needs_no_model(zoo, caches, run):
    for index, kv in enumerate(caches()):
        KVCache(kv.tokens, kv.keys, kv.values).save(f"{index}.safetensors")
    files = [f"{index}.safetensors" for index in range(3)]
    made = run(
        "calibrate", *files, "--config", zoo.folder("llama"), "-p", "layerwise", "--name", "mine", "--json"
    ).json()
    for wanted in ("mine", made["profile"][:10], made["file"]):
        assert run("compress", "3.safetensors", "--profile", wanted, "-f", "--json").json()["bits_per_value"] < 9.7
    assert run("verify", "3.kvd", "--against", "3.safetensors").code == 0
    for wanted in ("mine", made["file"]):
        lossy = "compress", "3.safetensors", "--profile", wanted, "-f", "--bits", 2
        assert "Use sequential" in run(*lossy).error
        assert "for layerwise" in run(*lossy, "-p", "sequential").error
    assert "fitted on caches" in run("compress", "3.safetensors", "--profile", "nobodys", "-f").error
    with Store("store", namespace="ours") as store:
        for kv in caches():
            store.put(kv)
    assert run("calibrate", "--store", "store", "--namespace", "ours", "--json").json()["tokens"] > 2000
    assert "have 0 tokens" in run("calibrate", "--store", "store").error
    assert "one thing" in run("calibrate").error and "one thing" in run("calibrate", *files, "-m", "x").error
    assert "--keep-tokens does not suit" in run("calibrate", "-m", "x", "--keep-tokens").error


@pytest.mark.parametrize("interleaved", [False, True])
def test_slot_files_give_the_profile_that_raw_caches_do(zoo, caches, run, interleaved):
    for index, kv in enumerate(caches()):
        Path(f"{index}.bin").write_bytes(written_slot(kv, True, interleaved))
    files, model = [f"{index}.bin" for index in range(3)], ggufs.write(zoo.folder("llama"), "model.gguf")
    assert "--config" in run("calibrate", *files).error
    assert "whole heads" in run("calibrate", *files, "--config", zoo.folder("qwen3")).error
    made = run("calibrate", *files, "--config", model, "--json").json()["profile"]
    ours, theirs = profile.by_digest(made).tensors().all(), tensors_of(fit(caches()[:3], zoo.folder("llama")))
    assert all(np.array_equal(tensor, theirs[name]) for name, tensor in ours.items())
    assert run("compress", "3.bin", "--profile", made, "--json").json()["bits_per_value"] < 9.7
    assert run("verify", "3.kvd", "--against", "3.bin").code == 0
