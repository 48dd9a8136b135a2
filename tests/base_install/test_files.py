"""The golden files that need no model, and the commands on files."""

import os
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest

import kvdelta
from kvdelta import KVCache, kernels
from kvdelta.codec import codec_for
from kvdelta.format.frame import Frame
from kvdelta.io import names, scratch
from kvdelta.io.mapped import Maps
from kvdelta.profiles import profile

DTYPES = ("bf16", "fp16", "fp32", "fp8_e4m3", "fp8_e5m2")
FRAMES = {
    **{f"{dtype}.{rung}": rung for dtype in DTYPES for rung in ("fast", "static")},
    **{f"learned/{name}": name.replace("_", "@") for name in ("linear", "linear_2", "layerwise")},
    **{f"version-2/{name}": name.partition("-")[2] for name in ("hybrid-fast", "hybrid-static", "ggml-static")},
    **{"version-2/ggml-layerwise": "layerwise", "version-2/cut": "linear"},
}


@pytest.mark.parametrize("backend", [name for name in kernels.available() if name != "reference"])
@pytest.mark.parametrize(("name", "rung"), FRAMES.items())
def test_golden_frames_decode_and_are_written_again(golden, monkeypatch, backend, name, rung):
    """A lossy frame is checked by the digest that it holds of its decoded rows."""
    monkeypatch.setenv("KVDELTA_KERNELS", backend)
    blob, saved = (golden / f"{name}.kvd").read_bytes(), golden / f"{name}.profile"
    kv = KVCache.load(golden / f"{name.partition('.')[0]}.safetensors")
    codec = codec_for(profile.install(saved), rung) if saved.exists() else kvdelta.Codec(rung)
    assert codec.decompress(blob).same_bits(kv) == ("@" not in rung)
    # These rows are so odd that the encoder would keep them exactly, but the frames are there to test the quantisers.
    monkeypatch.setattr("kvdelta.predictors.lossy.fidelity.Fidelity.add", lambda *_: None)
    assert Frame(codec.compress(kv)).chunks() == Frame(blob).chunks()


def test_the_golden_slot_archive_gives_its_slot_file(golden, run):
    run("verify", golden / "version-2/slot.kvs", "--against", golden / "version-2/slot.bin")


@pytest.mark.parametrize("name", ["bf16.safetensors", "version-2/slot.bin"])
def test_a_file_comes_back_from_the_commands(golden, home, run, name):
    for command in (["compress", golden / name, "-o", "small.kvd"], ["decompress", "small.kvd", "-o", "restored"]):
        subprocess.run([sys.executable, "-m", "kvdelta", *command], check=True)
    assert {path.name for path in home.iterdir()} - {"home"} == {"small.kvd", "restored"}
    run("decompress", "small.kvd", "-o", "restored", "--force")
    assert run("inspect", "small.kvd", "--json")["predictor"] == "static"
    assert run("verify", "small.kvd", "--against", golden / name, "--json")["sound"]
    run("verify", "small.kvd", "--against", "restored")
    assert "already exists" in run("decompress", "small.kvd", "-o", "restored", fails=True)


def test_a_mapped_file_can_be_renamed_and_deleted(home):
    with scratch.folder(home) as folder:
        (folder / "first").write_bytes(b"rows")
        data = Maps().read(folder / "first")
        (folder / "first").replace(folder / "second")
    assert data == b"rows"
    del data
    scratch.clear(home)
    assert not list(home.iterdir())


def test_the_installed_copy_is_whole():
    package = Path(kvdelta.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert all((package / name).is_file() for name in ("py.typed", "kernels/_native.pyi", "fitting/text/prose.txt"))


def test_the_package_has_help():
    assert "class KVCache" in pydoc.plain(pydoc.render_doc(kvdelta))


def test_doctor_finds_nothing_wrong(run):
    checks = {each["check"]: each["detail"] for each in run("doctor", "--json")}
    assert checks["torch"] == "not installed" and "reference's bits" in checks["kernels"]


def test_what_needs_the_extra_names_it(golden, run):
    Path("notes.txt").write_bytes(b"Notes")
    assert ".[transformers]" in run("prefill", "notes.txt", "-m", golden / "model", fails=True)
    with pytest.raises(kvdelta.UsageError, match=r"\[transformers\]"):
        kvdelta.Codec.from_pretrained(golden / "model", "linear")


@pytest.mark.parametrize("arguments", [["--help"], ["doctor"]])
def test_a_pipe_with_a_narrow_encoding_is_no_trouble(arguments):
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-m", "kvdelta", *arguments], env=narrow, capture_output=True, check=False)
    assert done.returncode == 0 and b"kernels" in done.stdout, done.stderr


@pytest.mark.skipif(sys.platform != "win32", reason="Only Windows has such names.")
def test_a_device_cannot_name_a_profile():
    with pytest.raises(kvdelta.UsageError, match="device"):
        names.checked("Nul.old", "profile")
    assert names.checked("null", "profile")
