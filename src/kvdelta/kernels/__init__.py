"""The only arithmetic that feeds a probability. Every back end gives the same bits as `reference`."""

import functools
import os

import torch

from kvdelta.errors import UsageError
from kvdelta.kernels.interface import Kernels


def available() -> list[str]:
    """The back ends that run on this machine, slowest first."""
    from kvdelta.kernels import _native

    return ["reference", *_native.available()]


def select(name: str | None = None, device: torch.device | None = None) -> Kernels:
    """The named back end, else the one in `KVDELTA_KERNELS`, else the fastest."""
    return _load(name or os.environ.get("KVDELTA_KERNELS") or available()[-1])


@functools.cache
def _load(name: str) -> Kernels:
    from kvdelta.kernels.native import NativeKernels
    from kvdelta.kernels.reference import ReferenceKernels

    if name not in available():
        raise UsageError(
            f"There are no {name!r} kernels on this machine. Set KVDELTA_KERNELS to one of {', '.join(available())}."
        )
    return ReferenceKernels() if name == "reference" else NativeKernels(name)


def host(kernels: Kernels) -> Kernels:
    """These, unless they need a GPU: then the fastest that do not."""
    return _load(available()[-1]) if kernels.name == "triton" else kernels


def usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts when it was built without the device.
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot use the device {device!r}: {cause}. Name one such as cpu or cuda.") from error
