"""The process that codes slot files into the store, and fits `auto`'s profiles. `Saver` starts it.

It reads a pickled store from its input, and then calls, each of which it answers on its output. It ends with its input.
"""

import contextlib
import dataclasses
import gc
import os
import pickle
import signal
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

from kvdelta.engines.llamacpp import slots
from kvdelta.engines.llamacpp.served import Served
from kvdelta.engines.llamacpp.storing import Keeping, save
from kvdelta.errors import CacheError, cause_of
from kvdelta.io.mapped import Maps
from kvdelta.io.signals import STOP_SIGNALS
from kvdelta.kernels import threads
from kvdelta.store import Store, engine_of

_TIMED_TOKENS = 1024


class Job(NamedTuple):
    served: Served
    path: Path
    namespace: str
    keeping: Keeping
    prefill_rate: float | None


def store_file(store: Store, job: Job) -> tuple[int, float]:
    """Return how many of the slot's tokens the store can now restore, and the store's cap."""
    try:
        slot, cap = slots.parse(Maps().read(job.path)), engine_of(store).prepare()
        served, store = dataclasses.replace(job.served, form=slot.form), store.in_namespace(job.namespace)
        if job.prefill_rate:
            engine_of(store).note_prefill(served.producer("stored"), 0, _TIMED_TOKENS, _TIMED_TOKENS / job.prefill_rate)
        return save(served, store, slot, job.keeping).tokens, cap
    except slots.UnknownLayout as cause:
        raise CacheError(f"A slot cannot go in a store, since {cause}.") from cause


def is_busy(store: Store) -> bool:
    return engine_of(store).is_busy()


def main() -> None:
    for number in STOP_SIGNALS:  # A service manager signals every process, and there is work to end.
        signal.signal(number, signal.SIG_IGN)
    warnings.showwarning = lambda message, *_, **__: print(f"kvdelta: {message}", file=sys.stderr, flush=True)
    calls, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Nothing that a library prints may pass for an answer.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), pickle.load(calls) as store:
        threads.use_one_thread()  # The store has noted by now how many threads the proxy's restores have.
        while True:
            function, arguments = pickle.load(calls)
            answer: tuple[object, str | None]  # The result, or why there is none.
            try:
                answer = function(store, *arguments), None
            except Exception as error:
                answer = None, cause_of(error)
            gc.collect()  # Windows cannot delete a file that is still mapped.
            data = pickle.dumps(answer)
            answers.write(len(data).to_bytes(4, "little") + data)
