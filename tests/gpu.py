"""The device that the Triton tests run on: a fake one in the interpreter, and a real one under `make test-gpu`."""

import contextlib
import dataclasses

import pytest
import torch

pytest.importorskip("triton")

import fake_gpu

from kvdelta.kernels.triton.launch import INTERPRETED

DEVICE = fake_gpu.DEVICE
plugged_in = fake_gpu.plugged_in if INTERPRETED else contextlib.nullcontext
only_fake = pytest.mark.skipif(not INTERPRETED, reason="It watches the fake device.")


def more(*cases):
    """Cases that would take the interpreter too long."""
    return () if INTERPRETED else cases


def moved(x, device=DEVICE):
    """Tensors, or a dataclass or tuple of them."""
    if dataclasses.is_dataclass(x):
        return dataclasses.replace(x, **{name: moved(field, device) for name, field in vars(x).items()})
    if type(x) is tuple:
        return tuple(moved(each, device) for each in x)
    return x.to(device) if isinstance(x, torch.Tensor) else x
