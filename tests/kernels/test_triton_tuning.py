"""`kvdelta bench gpu`, rehearsed on the fake device, and the file of tile sizes that it leaves."""

import functools
import json
import pickle
import warnings

import pytest
import torch
from gpu import DEVICE, GPU, only_fake

from kvdelta import UsageError, kernels
from kvdelta.kernels import selftest
from kvdelta.kernels.triton import launch, products, tuning
from kvdelta.profiles import profile
from kvdelta.tools import gpu as bench
from kvdelta.tools.gpu import steps
from kvdelta.tools.gpu.worker import StepFailed

pytestmark = [pytest.mark.slow, only_fake]
OTHER = {"product": tuning.CHOICES["product"][1]}


@pytest.fixture(autouse=True)
def new_process(monkeypatch, new_home):
    """Call it to forget the tiles, as a later process would."""
    new_home()
    monkeypatch.setattr(kernels, "_untested", set(kernels._untested))
    monkeypatch.setattr(kernels, "_triton", functools.cache(kernels._triton.__wrapped__))
    monkeypatch.setattr(kernels, "_for_gpu", functools.cache(kernels._for_gpu.__wrapped__))
    monkeypatch.setattr(tuning, "in_use", functools.cache(tuning.in_use.__wrapped__))
    return tuning.in_use.cache_clear


class InThisProcess:
    """A worker that can see the fake device."""

    def __init__(self, make):
        self._steps = pickle.loads(pickle.dumps(make))()

    def call(self, method, *arguments, **_):
        return pickle.loads(pickle.dumps(getattr(self._steps, method)(*arguments)))

    def close(self):
        pass


def test_a_rehearsal_does_every_step_and_shows_no_speed(fake, run, monkeypatch, new_process):
    monkeypatch.setattr(bench, "Worker", InThisProcess)
    seen, without_times = [], bench._without_times
    monkeypatch.setattr(bench, "_without_times", lambda report: seen.append(report) or without_times(report))
    report = run("bench", "gpu", "--json").json()
    assert report["rehearsal"] and "interpreter" in report["device"]
    assert report["checks"] == [{"name": name, "failure": None} for name in selftest.GOLDEN]
    assert [(row["method"], row["same_as_cpu"]) for row in report["rows"]] == [
        ("prefill's arithmetic", None),
        ("raw copy", None),
        *((name, True) for name in bench.RUNGS),
    ]
    figures = "seconds", "cache_bytes_per_second", "tokens_per_second", "speedup"
    assert not any(each.get(name) for each in (*report["rows"], *report["trials"]) for name in (*figures, "failure"))
    assert not profile.installed()

    prefill, _, fast, *_, draft = seen[0].rows  # The model has 3 layers, each of 64 bytes for a token.
    assert fast.cache_bytes_per_second == pytest.approx(6 * 3 * 64 / fast.seconds)
    assert draft.tokens_per_second == pytest.approx(6 / (draft.seconds * 3 / 2))
    assert fast.speedup == pytest.approx(3 * prefill.seconds / fast.seconds)
    assert all(trial.seconds for trial in seen[0].trials)
    new_process()
    kept = {trial["kernel"]: trial["tile"] for trial in report["trials"] if trial["kept"]}
    assert tuning.in_use(DEVICE) == kept and kept.keys() == tuning.CHOICES.keys()


def test_a_named_model_is_prefilled_and_restored_whole(fake, zoo, tmp_path):
    own = steps.Steps(str(zoo.folder("llama")), GPU, tmp_path)
    prefill, fast = (own.measure(method, 2, True, {}) for method in (own.plan().baselines[0], "fast"))
    assert prefill.layers == fast.layers == len(zoo.cache(2).attention) and fast.same_as_cpu
    assert fast.tokens_per_second == pytest.approx(2 / fast.seconds)
    with pytest.raises(StepFailed, match="no GPU kernels"):
        own.measure("static@2", 2, True, {})


def test_a_named_model_is_measured_only_as_far_as_its_text_and_context_go(fake, zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "_LENGTHS", (2, 1 << 20))
    own = steps.Steps(str(zoo.folder("llama")), GPU, tmp_path)
    short, long = own.plan().lengths
    assert short == 2 < long == len(own._subject._tokens(long))
    with pytest.raises(UsageError, match=f"allow {long:,} tokens. Ask for fewer with --tokens"):
        own.measure("fast", long + 1, False, {})


def test_the_interpreter_is_never_given_a_real_gpus_memory(fake, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        assert steps.Steps(None, "cuda", tmp_path)._kernels.device == "cpu"
        with pytest.warns(UserWarning, match="coded on the CPU.*Unset TRITON_INTERPRET"):
            assert kernels.select(device=GPU).name != "triton"


def skipping_some_tiles(patch):
    """Make products launch nothing unless they have the default tile."""
    real, default = products.launch, tuning.CHOICES["product"][0]

    def launch_some(*arguments, **tile):
        if "OUTPUTS" not in tile or tile["ROWS"] == default["ROWS"]:
            real(*arguments, **tile)

    patch.setattr(products, "launch", launch_some)
    patch.setattr(torch, "empty", torch.zeros)


def test_a_tile_with_wrong_results_fails_both_its_steps(fake, monkeypatch, tmp_path):
    skipping_some_tiles(monkeypatch)
    own = steps.Steps(None, GPU, tmp_path)
    for step in (own.time_tile, own.check_tile):
        with pytest.raises(StepFailed, match="not the CPU's"):
            step("product", OTHER["product"])


def test_saved_tiles_are_launched_and_given_up_if_they_fail_the_self_test(fake, monkeypatch):
    monkeypatch.setattr(selftest, "GOLDEN", {"products": selftest.GOLDEN["products"]})
    skipping_some_tiles(monkeypatch)
    tuning.save(DEVICE, OTHER)
    with pytest.warns(UserWarning, match="failed the self-test"):
        assert kernels.select(device=GPU).name == "triton"
    assert tuning.tile(DEVICE, "product") == tuning.CHOICES["product"][0]


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields).encode()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace("\n", "\r\n").encode("utf-16"), None),
        (lambda text: text.replace(": 64", ": 64.0").encode("utf-8-sig"), None),
        (lambda text: text[:40].encode(), "is not JSON"),
        (lambda text: b"", "is not JSON"),
        (lambda text: b"[" * 50000, "recursion"),
        (lambda text: b"\xff\x00", "UTF-8"),
        (lambda text: b"[1]", "does not hold tiles"),
        (changed(device="NVIDIA H100 with triton 3.9.0"), "does not hold tiles"),
        (changed(tiles={"product": {"ROWS": 1 << 20}}), "does not have"),
        (changed(tiles={"later": {}}), "does not have"),
    ],
)
def test_a_damaged_or_foreign_file_is_passed_over_with_a_warning(change, cause):
    path = tuning.save(DEVICE, OTHER)
    path.write_bytes(change(path.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [tuning.tile(DEVICE, "product") for _ in range(2)][-1]
    assert repr(found) == repr(tuning.CHOICES["product"][not cause])
    assert [cause in str(each.message) for each in caught] == [True] * bool(cause)


def test_a_gpu_does_not_read_a_rehearsals_tiles(monkeypatch):
    tuning.save(DEVICE, OTHER)
    monkeypatch.setattr(tuning, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    assert tuning.in_use(DEVICE) == {}


def test_it_says_what_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=r"no GPU.*TRITON_INTERPRET=1"):
        steps.Steps(None, "cuda", tmp_path)
    monkeypatch.setenv("KVDELTA_KERNELS", "portable")
    with pytest.raises(UsageError, match="Unset"):
        steps.Steps(None, "cuda", tmp_path)
