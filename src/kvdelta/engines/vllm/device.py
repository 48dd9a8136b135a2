"""A rank's device, as its background threads use it: each with a stream of its own, and within the spare memory."""

import contextlib
import logging
import math
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kvdelta.kernels.threads import use_one_thread

_log = logging.getLogger(__name__)


class Device:
    def __init__(self, device: torch.device) -> None:
        self.torch_device, self._own = device, threading.local()
        self._runtime: Any = torch.get_device_module(device)

    def threads(self, count: int, job: str) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(count, f"kvdelta-{job}", self._start_thread)

    def free_bytes(self) -> float:
        """Return how much of a GPU's memory no process holds. The host's is not limited."""
        measure = getattr(self._runtime, "mem_get_info", None)
        return measure(self.torch_device)[0] if measure else math.inf

    def record_event(self) -> Any:
        """Return an event that follows everything launched so far on this thread's stream."""
        event = self._runtime.Event()
        event.record()
        return event

    @contextlib.contextmanager
    def after(self, event: Any) -> Iterator[None]:
        """Wait for `event`, run the body on this thread's own stream, and then wait for that stream."""
        if not hasattr(self._own, "stream"):  # torch has only 32 streams, and caches memory for each that is used.
            self._own.stream = self._runtime.Stream(self.torch_device)
        event.synchronize()
        with self._runtime.stream(self._own.stream), torch.inference_mode():
            try:
                yield
            finally:
                self.record_event().synchronize()

    def _start_thread(self) -> None:
        self._runtime.set_device(self.torch_device)  # A new thread starts on GPU 0, which may be another rank's.
        use_one_thread()
        # On a CPU, vLLM binds the model's thread to one core, and new threads inherit that.
        if sys.platform == "linux" and len(own := os.sched_getaffinity(0)) == 1:
            try:
                os.sched_setaffinity(0, (os.sched_getaffinity(os.getppid()) - own) or own)
            except OSError as error:
                _log.warning("Loads and saves will share the model's core, since their threads cannot move: %s", error)
