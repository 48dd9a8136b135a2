"""Calibration, profiles, and what is derived from a model's weights."""

import shutil

import pytest
import safetensors.torch
import torch
from support import bits_per_value
from zoo import PROSE, build, some_tokens, tokenizer

import kvdelta
from kvdelta import Codec, ModelError, ProfileError, UsageError, VersionError
from kvdelta.io import files
from kvdelta.models.model import Model
from kvdelta.profiles import profile


@pytest.fixture
def folder(zoo, tmp_path, new_home):
    """A model of one's own, on a machine with no profiles."""
    copied = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    new_home("first")
    return copied


def quick(model, predictor="linear", **options):
    return kvdelta.calibrate(model, predictor, tokens=2048, progress=False, **options)


def test_the_first_use_calibrates_with_a_progress_bar_and_later_uses_do_not(folder, capsys):
    first = Codec.from_pretrained(folder)
    assert first.predictor == "linear" and "Calibrating" in capsys.readouterr().err
    assert Codec.from_pretrained(folder).profile == first.profile and not capsys.readouterr().err
    assert [found.digest for found in profile.installed()] == [first.profile]


def test_calibrating_again_keeps_old_frames_readable(zoo, folder):
    old, kv = quick(folder), zoo.cache(30)
    blob = Codec.from_pretrained(folder).compress(kv)
    new, _ = quick(folder, texts=[PROSE]), quick(folder, "draft")
    codec = Codec.from_pretrained(folder)
    assert codec.profile == new != old and codec.decompress(blob).same_bits(kv)


def test_a_profile_is_named_by_name_digest_or_file(folder, tmp_path, new_home):
    digest = quick(folder, name="mine")
    profile.export(profile.by_digest(digest), tmp_path / "mine.safetensors", overwrite=False)
    assert {Codec.from_pretrained(folder, profile=name).profile for name in ("mine", digest[:8])} == {digest}
    with pytest.raises(ProfileError, match="no draft profile named 'mine'"):
        Codec.from_pretrained(folder, "draft", profile="mine")
    with pytest.raises(ProfileError, match="for linear, not draft"):
        Codec.from_pretrained(folder, "draft", profile=digest)
    new_home()
    assert Codec.from_pretrained(folder, profile=tmp_path / "mine.safetensors").profile == digest


@pytest.mark.parametrize("backend", ["reference", "portable"])
@pytest.mark.parametrize("predictor", ["linear", "draft"])
def test_another_machine_needs_the_profile_and_derives_the_rest(zoo, folder, new_home, monkeypatch, predictor, backend):
    made, kv = profile.by_digest(quick(folder, predictor)), zoo.cache(20)
    blob = Codec.from_pretrained(folder, predictor).compress(kv)
    new_home()
    monkeypatch.setenv("KVDELTA_KERNELS", backend)
    with pytest.raises(ProfileError, match=r"is missing.*profile import"):
        Codec().decompress(blob)
    profile.install(made.path)
    assert Codec().decompress(blob).same_bits(kv)


@pytest.mark.parametrize("predictor", ["linear", "draft"])
def test_once_built_no_float_model_is_needed(zoo, folder, monkeypatch, predictor):
    quick(folder, predictor)
    monkeypatch.setattr("kvdelta.models.model.load_model", lambda *_: pytest.fail("the float model was loaded"))
    kv = zoo.cache(20)
    blob = Codec.from_pretrained(folder, predictor).compress(kv)
    shutil.rmtree(folder)
    assert Codec().decompress(blob).same_bits(kv)


def test_damaged_derived_weights_are_derived_again_but_only_from_the_same_model(zoo, folder):
    def damage():
        for path in (files.cache_folder() / "derived").iterdir():
            data = path.read_bytes()
            path.unlink()
            path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    quick(folder, "draft")
    kv = zoo.cache(20)
    blob = Codec.from_pretrained(folder, "draft").compress(kv)
    damage()
    assert Codec().decompress(blob).same_bits(kv)
    damage()
    shutil.copytree(zoo.folder("other-llama"), folder, dirs_exist_ok=True)
    with pytest.raises(ModelError, match="original model"):
        Codec().decompress(blob)


def test_a_damaged_profile_is_named_and_an_import_mends_it(folder, tmp_path):
    made = profile.by_digest(quick(folder))
    good = shutil.copy(made.path, tmp_path / "good")
    made.path.write_bytes(good.read_bytes()[:-4] + b"oops")
    with pytest.raises(ProfileError, match="no longer matches its digest"):
        Codec.from_pretrained(folder)
    profile.install(good)
    assert Codec.from_pretrained(folder).profile == made.digest


@pytest.mark.parametrize("predictor", ["linear", "draft"])
def test_every_tensor_of_a_profile_is_checked(zoo, folder, tmp_path, predictor):
    made, kv = profile.by_digest(quick(folder, predictor)), zoo.cache(3)
    with safetensors.safe_open(made.path, "pt") as file:
        metadata, tensors = file.metadata(), safetensors.torch.load_file(made.path)
    for name in [name for name in tensors if ".0." not in name and not name.startswith(("0.", "2.", "rope."))]:
        safetensors.torch.save_file(tensors | {name: tensors[name][1:].clone()}, tmp_path / "bad", metadata)
        with pytest.raises(ProfileError, match="malformed"):
            Codec.from_pretrained(folder, predictor, profile=tmp_path / "bad").compress(kv)
    safetensors.torch.save_file(tensors, tmp_path / "later", metadata | {"kvdelta.version": str(profile.VERSION + 1)})
    with pytest.raises(VersionError, match="Upgrade"):
        profile.install(tmp_path / "later")
    with pytest.raises(ProfileError, match="not a kvdelta profile"):
        profile.install(folder / "model.safetensors")


def test_a_loaded_model_is_the_same_model_in_any_dtype_that_holds_it(zoo):
    digest = zoo.codec("draft").profile
    assert {Codec.from_model(zoo.model(dtype=dtype), "draft").profile for dtype in (torch.bfloat16, torch.float32)} == {
        digest
    }


def test_changed_weights_or_config_under_the_same_name_are_another_model(zoo, folder):
    before = Model(folder).info
    config = folder / "config.json"
    config.write_text(config.read_text().replace("10000.0", "20000.0"))
    retuned = Model(folder).info
    shutil.copytree(zoo.folder("other-llama"), folder, dirs_exist_ok=True)
    assert retuned.checkpoint == before.checkpoint != Model(folder).info.checkpoint
    assert len({before.identity, retuned.identity, Model(folder).info.identity}) == 3


def test_a_model_made_in_memory_is_calibrated_and_left_as_it_was(new_home):
    new_home()
    model = build("qwen3").train()
    with pytest.warns(UserWarning, match="random tokens"):
        quick(model, "draft")
    quick(model, tokenizer=tokenizer())
    kv = kvdelta.prefill(model, some_tokens(256))
    assert model.training and bits_per_value(Codec.from_model(model, "draft").compress(kv), kv) < 21


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": ["Too short."]}, r"only \d tokens"),
        ({"texts": [""]}, "only 0"),
        ({"name": "../x"}, "cannot name"),
        ({"memory": -1}, "memory"),
    ],
)
def test_bad_calibration_settings_are_named_and_leave_nothing(folder, options, message):
    with pytest.raises(UsageError, match=message):
        quick(folder, **options)
    assert not profile.installed()


def test_a_folder_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(ModelError, match="Cannot load the model"):
        Codec.from_pretrained(tmp_path)
