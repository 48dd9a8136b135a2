"""The native scan, on damaged parts. The back ends must agree about whether they are intact, and about the rows."""

import functools

import numpy as np
from kernel_cases import random_scan, scanned

from fuzz import mutations
from kvdelta import kernels
from kvdelta.kernels.scan import Part

_JOBS = 200


class Target:
    def __init__(self, chance):
        self._backends = [kernels.select(name) for name in kernels.available()[1:]]
        self._seeds, self._written = [chance.getrandbits(32) for _ in range(_JOBS)], functools.cache(self._write)

    def __call__(self, chance):
        job = self._written(chance.choice(self._seeds))
        parts, at = list(job.parts), chance.randrange(len(job.parts))
        data = bytes(parts[at].data)
        for _ in range(chance.choice((1, 1, 2, 4))):
            data = mutations.splice(chance, data)
        # The end of a part that a branch leaves is not checked, so the scan goes on from whatever it gave.
        rows = parts[at].used + chance.choice((0, 1, 1, 64))
        parts[at] = Part(np.frombuffer(data, np.uint8).copy(), rows, parts[at].used)  # An allocation of its own.
        if at + 1 < len(parts) and chance.random() < 0.5:
            job = job._replace(counts=[part.used for part in parts[at + 1 :]])
            del parts[at + 1 :]
        first, *others = (scanned(backend, job._replace(parts=parts)) for backend in self._backends)
        assert all(other == first for other in others)
        return first[0]

    def _write(self, seed):
        job = random_scan(seed)
        (_, streams, rows), *others = (scanned(backend, job) for backend in self._backends)
        assert all(other == (True, streams, rows) for other in others)
        job = job._replace(
            parts=[Part(x, count, count) for x, count in zip(streams, job.counts, strict=True)], counts=()
        )
        assert all(scanned(backend, job) == (True, [], rows) for backend in self._backends)
        return job
