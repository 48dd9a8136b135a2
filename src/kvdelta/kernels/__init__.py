"""The kernels, which do all the arithmetic that a coding probability depends on. This module selects a back end.

The encoder and the decoder must compute identical probabilities on any machine, so every back end gives the same bits
as `reference`. `interface` says what a back end provides.
"""

import functools
import importlib.util
import os
import warnings

from kvdelta import arrays, extras
from kvdelta.arrays import CPU, Device
from kvdelta.errors import UsageError
from kvdelta.kernels.interface import Kernels

_untested = {CPU}  # The devices whose kernels skip the self-test. On the CPU, they are only interpreted.


def available() -> list[str]:
    """Return the names of the back ends that run on this machine's CPU, slowest first."""
    from kvdelta.kernels import _native

    return ["reference", *_native.available()]


def select(name: str | None = None, device: Device = CPU) -> Kernels:
    """Return the named back end, or else the one in `KVDELTA_KERNELS`, or else the fastest for `device`."""
    name, gpu = name or os.environ.get("KVDELTA_KERNELS"), device if device.startswith("cuda") else None
    if name == "triton":
        return _forced_triton(gpu)
    if gpu and not name:
        return _for_gpu(arrays.device_of(gpu))
    return _load(name or available()[-1])


def untested_triton(device: Device) -> Kernels:
    """Return the Triton back end, and use it from now on, without its self-test. The caller must check its results."""
    _untested.add(device)
    return _forced_triton(device)


def _forced_triton(gpu: Device | None) -> Kernels:
    with extras.needed("KVDELTA_KERNELS=triton"):
        from torch import cuda

    found = _triton(arrays.device_of(gpu or CPU))
    if isinstance(found, str) and not gpu and cuda.is_available():
        found = _triton(arrays.device_of("cuda"))
    if isinstance(found, str):
        raise UsageError(f"The triton kernels cannot be used: {found}, or unset KVDELTA_KERNELS.")
    return found


@functools.cache
def _for_gpu(device: Device) -> Kernels:
    found = _triton(device)
    if not isinstance(found, str):
        return found
    warnings.warn(f"Caches on {device} are coded on the CPU, which gives the same bytes: {found}.", stacklevel=1)
    return _load(available()[-1])


@functools.cache
def _triton(device: Device) -> Kernels | str:
    """Return the Triton back end for `device`, or a message that says why it cannot be used and what to do."""
    if not importlib.util.find_spec("triton"):
        return "triton is not installed. Install kvdelta[triton]"
    try:
        from torch import cuda

        from kvdelta.kernels.triton import TritonKernels
        from kvdelta.kernels.triton.launch import INTERPRETED

        if device == CPU and not INTERPRETED:
            return "there is no CUDA device. Set TRITON_INTERPRET=1 to run them slowly on the CPU"
        if device != CPU and INTERPRETED and cuda.is_available():  # It would follow the GPU's addresses, and crash.
            return "triton's interpreter cannot read a GPU's memory. Unset TRITON_INTERPRET"
        kernels = TritonKernels(device, _load(available()[-1]))
        wrong = device not in _untested and _first_mismatch(kernels)
    except Exception as error:  # Triton's compiler, its launcher and the driver share no base class.
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        return f"triton failed with {type(error).__name__} ({cause}). Try another release of triton"
    if wrong:
        return f"triton computed other bits in the self-test of {wrong}. Try another release of triton"
    return kernels


def _first_mismatch(kernels: Kernels) -> str | None:
    """Run the self-test. If it fails with the tile sizes that were saved for the device, those are given up."""
    import torch

    from kvdelta.kernels import selftest
    from kvdelta.kernels.triton import tuning

    if saved := tuning.in_use(device := torch.device(kernels.device)):
        try:
            if not (cause := selftest.first_mismatch(kernels)):
                return None
        except Exception as error:  # As in `_triton`.
            cause = type(error).__name__
        saved.clear()
        warnings.warn(
            f"The tile sizes in {tuning.path_for(device)} failed the self-test ({cause}), so they are ignored. "
            "Run `kvdelta bench gpu` again.",
            stacklevel=1,
        )
    return selftest.first_mismatch(kernels)


@functools.cache
def _load(name: str) -> Kernels:
    from kvdelta.kernels.native import NativeKernels
    from kvdelta.kernels.reference import ReferenceKernels

    if name not in available():
        names = ", ".join([*available(), "triton"])
        raise UsageError(f"There are no {name!r} kernels on this machine. Set KVDELTA_KERNELS to one of {names}.")
    return ReferenceKernels() if name == "reference" else NativeKernels(name)


def host(kernels: Kernels) -> Kernels:
    """Return a back end for arrays on the host: `kernels` itself, or the fastest CPU back end if that is Triton."""
    return _load(available()[-1]) if kernels.name == "triton" else kernels
