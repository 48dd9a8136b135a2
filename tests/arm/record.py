"""Runs the golden and kernel tests on the portable back end, and writes down every call into the extension."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kvdelta.kernels import _native, native

TESTS = Path(__file__).resolve().parents[1]
CALLS: list[str] = []
INDICES: dict[bytes, int] = {}  # Each distinct array is kept once.


def stored(data):
    return INDICES.setdefault(data, len(INDICES))


def describe(value, arrays):
    """As JSON. Arrays that are the same memory get the same index in `arrays`."""
    if isinstance(value, Built):
        return {"new": value.kind, "from": describe(value.arguments, arrays)}
    if isinstance(value, np.ndarray):
        index, _ = arrays.setdefault((value.ctypes.data, value.shape, value.strides, value.dtype), (len(arrays), value))
        return {"array": index}
    if isinstance(value, bytes | memoryview):
        return {"bytes": stored(bytes(value))}
    return [describe(item, arrays) for item in value] if isinstance(value, list | tuple) else value


def unwrapped(arguments):
    return [argument.real if isinstance(argument, Built) else argument for argument in arguments]


class Built:
    """One of the extension's objects, with the arguments that make it."""

    def __init__(self, kind, *arguments):
        self.kind, self.arguments, self.real = kind, arguments, getattr(_native, kind)(*unwrapped(arguments))

    def __getattr__(self, method):
        def call(*arguments):
            arrays = {}
            described = describe(arguments, arrays)
            before = [(array, stored(array.tobytes())) for _, array in arrays.values()]
            result = getattr(self.real, method)(*unwrapped(arguments))
            states = [[array.dtype.str, array.shape, was, stored(array.tobytes())] for array, was in before]
            CALLS.append(json.dumps([method, described, states, describe(result, {})]))
            return result

        return call


def main(folder):
    kinds = (
        "PackedWeights",
        "Tables",
        "FastTables",
        "ScanTables",
        "LayerModel",
        "LayerSlice",
        "CodeModel",
        "CodedRows",
        "Kernels",
    )
    native._native = SimpleNamespace(**{kind: lambda *arguments, kind=kind: Built(kind, *arguments) for kind in kinds})
    native._native.limit_threads = _native.limit_threads
    golden = "codec/test_golden.py::test_golden_frames_decode_and_are_written_again"
    later = "codec/test_golden.py::test_golden_frames_of_version_2_decode_and_are_written_again"
    codes = "kernels/test_in_place.py::test_every_back_end_attends_over_codes_as_specified"
    newest = "codec/test_golden.py::test_golden_frames_of_version_3_decode_and_are_written_again"
    kernels = "kernels/test_kernels.py", "kernels/test_fast_kernels.py"
    tests = [f"{TESTS}/{name}" for name in (golden, later, newest, codes, *kernels)]
    if failed := pytest.main([*tests, "-q", "-k", "not avx and not reference and not triton and not oversized"]):
        sys.exit(failed)
    folder.mkdir(exist_ok=True)
    (folder / "calls.jsonl").write_text("\n".join(dict.fromkeys(CALLS)))
    (folder / "sizes.json").write_text(json.dumps([len(data) for data in INDICES]))
    (folder / "arrays.bin").write_bytes(b"".join(INDICES))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
