"""The only arithmetic that feeds a probability. Every back end gives the same bits as `reference`."""

import functools
import os

from kvdelta.errors import UsageError
from kvdelta.kernels.interface import Kernels


def available() -> list[str]:
    """The back ends that run on this machine, slowest first."""
    from kvdelta.kernels import _native

    return ["reference", *_native.available()]


def select(name: str | None = None) -> Kernels:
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
