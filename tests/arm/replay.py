"""Repeats recorded calls on another build of the extension, and compares every bit. It needs only NumPy."""

import collections
import json
import platform
import sys
from pathlib import Path

import _native
import numpy as np


def build(value, kept, stored):
    """`kept` starts with the call's arrays, and holds all that must outlive the call."""
    if isinstance(value, list):
        return [build(item, kept, stored) for item in value]
    if not isinstance(value, dict):
        return value
    if "new" in value:
        arguments = build(value["from"], kept, stored)
        kept.append(arguments)  # A batch only borrows its model.
        return getattr(_native, value["new"])(*arguments)
    return kept[value["array"]] if "array" in value else stored[value["bytes"]]


def close(ours, theirs):
    """Attention over codes feeds no probability, so back ends may round it differently."""
    return np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max()


def agrees(kernels, call, stored):
    method, described, states, expected = call
    arrays = [np.frombuffer(stored[before], dtype).reshape(shape).copy() for dtype, shape, before, _ in states]
    kept = list(arrays)
    result = getattr(kernels, method)(*build(described, kept, stored))
    wanted = (np.frombuffer(stored[after], dtype).reshape(shape) for dtype, shape, _, after in states)
    same = map(close if method == "attend_codes" else lambda a, b: a.tobytes() == b.tobytes(), arrays, wanted)
    result = list(result) if isinstance(result, tuple) else result  # JSON has no tuples.
    is_refused = method == "unpack" and result is False  # What a damaged stream leaves in the arrays is unspecified.
    return result == build(expected, kept, stored) and (is_refused or all(same))


def main(folder, backends):
    if _native.available() != backends:
        sys.exit(f"This CPU should have the back ends {backends}, and it has {_native.available()}.")
    calls = [json.loads(line) for line in (folder / "calls.jsonl").read_text().splitlines()]
    with (folder / "arrays.bin").open("rb") as file:
        stored = [file.read(size) for size in json.loads((folder / "sizes.json").read_text())]
    methods = collections.Counter(call[0] for call in calls)
    if missing := {name for name in dir(_native.Kernels) if not name.startswith("_")} - set(methods):
        sys.exit(f"No call to {sorted(missing)} was recorded. Add a test that makes one.")
    for backend in backends:
        kernels = _native.Kernels(backend)
        if wrong := [(line, call[0]) for line, call in enumerate(calls, 1) if not agrees(kernels, call, stored)]:
            sys.exit(f"{backend} differs in {len(wrong)} calls. The first, by line of calls.jsonl: {wrong[:10]}")
        print(f"{platform.machine()} {backend}: {len(calls):,} calls agree: {dict(sorted(methods.items()))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
