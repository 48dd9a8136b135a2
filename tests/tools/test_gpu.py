"""How `kvdelta bench gpu` goes on after faults and keeps to its time, with a stand-in for the device."""

import contextlib
import importlib.util
import signal
import sys

import psutil
import pytest
from stand_in_gpu import TILES, Steps

from kvdelta import UsageError
from kvdelta.cli import gpu_report
from kvdelta.tools import gpu
from kvdelta.tools.gpu.report import Report
from kvdelta.tools.gpu.worker import OUT_OF_TIME, StepFailed, Worker


def test_faults_stop_nothing_else_and_only_a_right_tile_is_kept(run, monkeypatch):
    monkeypatch.setattr(gpu, "Worker", lambda _: Worker(Steps))
    outcome = run("bench", "gpu", "-p", "static", "-p", "fast")
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.code == 1 and "2 of 3 checks of the kernels gave the CPU's results." in lines
    assert f"The tiles are kept in { ({'no better': TILES[0], 'wrong when fastest': TILES[2]}) }." in lines
    assert "wrong when fastest size=2 2,000,000 us yes" in lines and "wrong when fastest size=3 failed" in lines
    assert "fast 10 1 11.00 5.0 ms 2.5 2,000 4.00x yes" in lines and "fast 20 1 11.00 10.0 ms 2.5 2,000 4.00x" in lines
    assert [line for line in lines if " failed. " in line] == [
        "The check 'crashes' failed. Its process crashed, with status 7.",
        "The tile size=3 for wrong when fastest failed. It is wrong.",
        "static at 10 tokens failed. RuntimeError: CUDA error: an illegal memory access was encountered",
        "static at 20 tokens failed. It was not tried, since a shorter one failed.",
    ]


def test_a_step_that_hangs_is_killed_and_the_next_has_a_new_process():
    with contextlib.closing(Worker(Steps)) as worker, pytest.warns(UserWarning, match="Take care"):
        first = worker.call("warn", until=900, longest=900)
        with pytest.raises(StepFailed, match="did not end"):
            worker.call("hang", until=900, longest=0.01)
        with pytest.raises(StepFailed, match=OUT_OF_TIME):
            worker.call("warn", until=0, longest=900)
        assert not psutil.pid_exists(first) and worker.call("warn", until=900, longest=900) != first


def test_an_unforeseen_error_says_where_it_was_raised():
    with contextlib.closing(Worker(Steps)) as worker, pytest.raises(StepFailed, match=r" \(in io/scratch.py:\d+\)$"):
        worker.call("misuse", until=900, longest=900)


@pytest.mark.skipif(sys.platform == "win32", reason="Its processes do not inherit an ignored signal.")
@pytest.mark.usefixtures("interruptible")
def test_only_the_command_hears_ctrl_c_even_while_its_worker_starts():
    with contextlib.closing(Worker(Steps)) as worker:
        assert worker.call("on_interrupt", until=900, longest=900) == signal.SIG_IGN
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_failure_to_save_the_tiles_is_named(capsys):
    gpu_report.show(Report("a GPU", "a model", False, tiles_failure=OUT_OF_TIME))
    assert f"Saving the tiles failed. {OUT_OF_TIME}" in capsys.readouterr().out


def test_steps_that_lack_time_are_named_and_earlier_tiles_stand():
    """The clock stands still, and jumps to the end of each phase as it begins."""
    now, phases = [0], iter([gpu.CHECKING, gpu.TUNING])

    def tell(_):
        now[0] = next(phases, gpu.TIMING).until

    with contextlib.closing(Worker(Steps, lambda: now[0])) as worker:
        report = gpu.conduct(worker, ["fast"], [], tell)
    assert {each.failure for each in (*report.checks, *report.trials, *report.rows)} == {OUT_OF_TIME}
    assert report.failed and report.tiles_file == str({"no better": TILES[2]})
    assert max(limit.until for limit in (gpu.CHECKING, gpu.TUNING, gpu.SAVING, gpu.TIMING)) <= 8 * 60 - 15


@pytest.mark.parametrize("missing", ["torch", "triton"])
def test_a_missing_package_is_named(monkeypatch, tmp_path, missing):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != missing)
    with pytest.raises(UsageError, match=rf'needs {missing}\. .*pip install "\.\[triton\]"'):
        gpu._steps(None, "cuda", tmp_path)
