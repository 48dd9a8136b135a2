"""Writers and readers that are killed at random, on one store and a tiny random model.

The writers use `draft`, and their prefills of a shared prefix differ in the last bits. The readers start with no
profile. One writer forks, and one reader keeps spoiling its own profile. Two agents write short turns, which are
merged, and one process keeps copying the store to another. Every cache that comes back is compared with
a new prefill of its tokens. With churn, a janitor evicts, removes and drops all but the kept conversations.
"""

import itertools
import multiprocessing
import os
import random
import time
import warnings
from collections import Counter
from typing import Any

import transformers

from benchmarks.stores.crash_workers import (
    AGENT_TOKENS,
    KEPT_BYTES,
    ROLES,
    VOCABULARY,
    Setup,
    agent_tokens,
    is_right,
    kept_tokens,
    ordinary_tokens,
    work,
)
from kvdelta.errors import KVDeltaError, StoreWarning, UsageError
from kvdelta.fitting.calibration import calibrate
from kvdelta.io import scratch
from kvdelta.io.progress import Progress
from kvdelta.profiles import profile
from kvdelta.store import Store
from kvdelta.store.backends import connect, scheme_of
from kvdelta.store.index.trie import Trie

_CHURN_BYTES = 2_500_000
_PATIENCE_SECONDS = 120


def _prepare(setup: Setup, results: Any) -> None:
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    os.environ["KVDELTA_HOME"] = str(setup.folder / "home")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=VOCABULARY, initializer_range=0.1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(setup.folder / "model")
    results.put(profile.by_digest(calibrate(setup.folder / "model", "draft", tokens=2048, progress=False)).path)


def _await_recovery(setup: Setup) -> None:
    """After the last kill, every kind of process must get its work done."""
    before, deadline = len(setup.events()), time.monotonic() + _PATIENCE_SECONDS
    while not {"puts", "hits", "forks", "spoilt_profiles", "turns"} <= {event for event, _ in setup.events()[before:]}:
        if time.monotonic() > deadline:
            setup.log("errors", "The store did not work again after the last kill.")
            break
        time.sleep(0.1)


def _audit(setup: Setup, churn: bool) -> None:
    os.environ["KVDELTA_HOME"] = str(setup.folder / "home")
    warnings.simplefilter("ignore", StoreWarning)
    store = setup.open("static", model := setup.model())
    kept = [(kept_tokens(number), True) for number in set(setup.numbers("kept_puts"))]
    reached = dict(sorted(divmod(number, AGENT_TOKENS) for number in setup.numbers("turns")))
    others = [
        *map(ordinary_tokens, set(setup.numbers("puts"))),
        *(agent_tokens(n)[: at + 1] for n, at in reached.items()),
    ]
    store.gc()
    store.copy_to(copy := Store(setup.folder / "copy", store.codec, 1e12))
    for (tokens, must_stay), each in itertools.product([*kept, *((x, not churn) for x in others)], (store, copy)):
        kv = each.get(tokens)
        if kv and not is_right(model, tokens, kv):
            setup.log("wrong_caches")
        elif must_stay and (kv is None or len(kv) < len(tokens)):
            setup.log("lost_puts")
    for entry in Trie(connect(setup.location)).survey().reachable:
        if len(entry.links or ()) > 1:
            setup.log("merged_chunks")


def run(location: str | None, kills: int, churn: bool, track: Progress) -> dict[str, Any]:
    if location and (scheme_of(location) == "memory" or next(connect(location).scan(""), None)):
        raise UsageError(
            "This benchmark damages its store, and shares it among processes. Name a new folder, prefix or bucket."
        )
    context = multiprocessing.get_context("forkserver")  # So that a new worker need not import torch again.
    context.set_forkserver_preload(
        [__name__, "transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto"]
    )

    def start(target: Any, *arguments: Any) -> Any:
        process = context.Process(target=target, args=(setup, *arguments), daemon=True)
        process.start()
        return process

    def finish(process: Any) -> None:
        process.join()
        if process.exitcode:
            raise KVDeltaError("A process of the benchmark failed. Its error is above.")

    def worker(role: str) -> tuple[Any, Any]:
        ready = context.Event()
        return start(work, role, profiles, ready), ready

    with scratch.folder() as folder:
        cap = _CHURN_BYTES + KEPT_BYTES * (kills + len(ROLES)) / 2 if churn else 1e12
        setup, results = Setup(location or f"{folder}/store", folder, cap), context.SimpleQueue()
        finish(start(_prepare, results))
        setup.log("started")
        profiles, roles = results.get(), [*ROLES, *["janitor"] * churn]
        workers = [worker(role) for role in roles]
        try:
            for _ in track(range(kills), "Killing"):
                index = random.randrange(len(roles))
                process, ready = workers[index]
                if not ready.wait(_PATIENCE_SECONDS) or not process.is_alive():
                    setup.log("errors", "A worker died by itself.")
                time.sleep(random.uniform(0, 0.3))
                process.kill()
                workers[index] = worker(roles[index])
            _await_recovery(setup)
        finally:
            for process, _ in workers:
                process.kill()
                process.join()
        finish(start(_audit, churn))
        events = setup.events()
    counts = Counter(event for event, _ in events if event != "started")
    first_error = next((detail for event, detail in events if event == "errors"), None)
    return {
        "kills": kills,
        "wrong_caches": 0,
        "errors": 0,
        "lost_puts": 0,
        **counts,
        "first_error": first_error,
    }
