"""The device that the Triton tests run on: a fake one in the interpreter, and a real one under `make test-gpu`."""

import contextlib
import dataclasses

import pytest

pytest.importorskip("triton")

import fake_gpu

from kvdelta import arrays
from kvdelta.kernels.triton.launch import INTERPRETED

DEVICE = fake_gpu.DEVICE  # As a program names it. kvdelta's own code calls it `GPU`.
GPU = str(DEVICE)
plugged_in = fake_gpu.plugged_in if INTERPRETED else contextlib.nullcontext
only_fake = pytest.mark.skipif(not INTERPRETED, reason="It watches the fake device.")


def more(*cases):
    """Cases that would take the interpreter too long."""
    return () if INTERPRETED else cases


def moved(x):
    """Arrays, or a dataclass or tuple of them."""
    if dataclasses.is_dataclass(x):
        return dataclasses.replace(x, **{name: moved(field) for name, field in vars(x).items()})
    if type(x) is tuple:
        return tuple(moved(each) for each in x)
    return arrays.to_device(x, GPU) if arrays.is_array(x) else x
