"""Steps for `kvdelta bench gpu` with known times and faults. A worker imports this, so it does not import torch."""

import os
import signal
import threading
import warnings

from kvdelta.io import scratch
from kvdelta.tools.gpu.report import Plan, Row
from kvdelta.tools.gpu.worker import StepFailed

ON_INTERRUPT = signal.getsignal(signal.SIGINT)  # As it is while a worker starts.
TILES = tuple({"SIZE": size} for size in range(4))
SECONDS = {"wrong when fastest": (4, 3, 2, 1), "no better": (1, 0.99, 2, 3)}


class Steps:
    poisoned = False

    def __getattribute__(self, name):
        assert not super().__getattribute__("poisoned"), "A process went on after a fault."
        return super().__getattribute__(name)

    def plan(self):
        choices, saved = dict.fromkeys(SECONDS, TILES), {"no better": TILES[2]}
        return Plan("a GPU", "a model", False, (10, 20), ("prefill",), ("first", "crashes", "last"), choices, saved)

    def check(self, case):
        if case == "crashes":
            os._exit(7)

    def time_tile(self, kernel, tile):
        return SECONDS[kernel][tile["SIZE"]]

    def check_tile(self, kernel, tile):
        if tile == TILES[3]:
            raise StepFailed("It is wrong.")

    def save(self, tiles):
        return str(tiles)

    def measure(self, method, length, with_cpu, tiles):
        if method == "static":
            self.poisoned = True
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice.")
        speed = 500 if method == "prefill" else 1000 * tiles["wrong when fastest"]["SIZE"]
        return Row(method, length, 1, 11, with_cpu or None, length / speed, 2.5e9, speed)

    def on_interrupt(self):
        return ON_INTERRUPT

    def misuse(self):
        scratch.clear(None)

    def hang(self):
        threading.Event().wait()

    def warn(self):
        warnings.warn("Take care.", stacklevel=1)
        return os.getpid()
