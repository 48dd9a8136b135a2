"""Writers and readers that are killed at random, on one store and a tiny random model.

The writers use `draft`, and their prefills of a shared prefix differ in the last bits. The readers start with no
profile. Every cache that comes back is compared with a new prefill of its tokens.
"""

import multiprocessing
import os
import random
import secrets
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from kvdelta import profile
from kvdelta.cache import KVCache
from kvdelta.calibration import calibrate
from kvdelta.codec import Codec
from kvdelta.errors import KVDeltaError, StoreWarning, UsageError
from kvdelta.hf.model import load_model
from kvdelta.hf.prefill import prefill
from kvdelta.progress import Progress
from kvdelta.store import Store
from kvdelta.store.backends import connect

_VOCABULARY, _CONVERSATIONS, _CHURN_BYTES = 64, 3000, 2_500_000
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Setup:
    location: str
    folder: Path
    churn: bool  # Whether eviction, `gc`, `rm` and the loss of records and blobs go on too.

    def open(self, predictor: str) -> tuple[Store, Any]:
        model = load_model(str(self.folder / "model"))
        return Store(self.location, Codec.from_model(model, predictor), _CHURN_BYTES if self.churn else 1e12), model

    def log(self, event: str, detail: object = "") -> None:
        with (self.folder / "log").open("a") as file:
            file.write(f"{event} {detail!r}\n")

    def events(self) -> list[list[str]]:
        return [line.split(" ", 1) for line in (self.folder / "log").read_text().split("\n")[:-1]]


def _tokens(number: int) -> list[int]:
    """Conversations share one of three openings, and then one of five continuations."""
    tokens = []
    for seed in (number % 3, number % 15 + 3, number + 18):
        chance = random.Random(seed)
        tokens += chance.choices(range(_VOCABULARY), k=chance.randint(20, 300))
    return tokens


def _is_right(model: Any, tokens: list[int], kv: KVCache) -> bool:
    fresh = prefill(model, tokens[: len(kv)])
    pairs = zip((*kv.keys, *kv.values), (*fresh.keys, *fresh.values), strict=True)
    return torch.equal(kv.tokens, fresh.tokens) and all(torch.allclose(a, b, atol=1e-4) for a, b in pairs)


def _step(setup: Setup, role: str, store: Store, model: Any, chance: random.Random) -> None:
    number = chance.randrange(_CONVERSATIONS)
    tokens = _tokens(number)
    if role == "writer":
        if store.put(prefill(model, tokens)).tokens == len(tokens):
            setup.log("puts", number)
    elif role == "reader":
        kv = store.get(tokens)
        setup.log("misses" if kv is None else "hits" if _is_right(model, tokens, kv) else "wrong_caches")
    elif chance.random() < 0.4:
        store.gc()
        setup.log("collections")
    elif chance.random() < 0.7:
        if branches := store.branches():
            store.remove(chance.choice(branches).id)
            setup.log("removals")
    else:
        _drop_something(setup, chance)


def _drop_something(setup: Setup, chance: random.Random) -> None:
    """As a Redis that is short of memory does."""
    backend, prefix = connect(setup.location), chance.choice(["chunks/", "profiles/", "entries/", ""])
    if prefix in ("chunks/", "profiles/") and (names := list(backend.blobs(prefix))):
        backend.delete(chance.choice(names))
        setup.log(f"dropped_{prefix[:-1]}")
    elif found := list(backend.scan(prefix)):
        backend.swap(*chance.choice(found), None)
        setup.log("dropped_records")
    backend.close()


def _work(setup: Setup, role: str, profiles: Path, ready: Any) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", StoreWarning)
    os.environ["KVDELTA_HOME"] = tempfile.mkdtemp(dir=setup.folder)
    if role == "writer":
        profile.install(profiles)
    (store, model), chance = setup.open("draft" if role == "writer" else "static"), random.Random(secrets.randbits(64))
    ready.set()
    while True:
        try:
            _step(setup, role, store, model, chance)
        except Exception:
            setup.log("errors", traceback.format_exc())
        time.sleep(0.02 if role != "janitor" else 0.2)


def _prepare(setup: Setup, results: Any) -> None:
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    os.environ["KVDELTA_HOME"] = str(setup.folder / "home")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=_VOCABULARY, initializer_range=0.1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(setup.folder / "model")
    results.put(profile.by_digest(calibrate(setup.folder / "model", "draft", tokens=2048, progress=False)).path)


def _await_recovery(setup: Setup) -> None:
    """After the last kill, a put must be acknowledged and a reader must hit."""
    before, deadline = len(setup.events()), time.monotonic() + _PATIENCE_SECONDS
    while not {"puts", "hits"} <= {event for event, _ in setup.events()[before:]}:
        if time.monotonic() > deadline:
            setup.log("errors", "The store did not work again after the last kill.")
            break
        time.sleep(0.1)


def _audit(setup: Setup) -> None:
    os.environ["KVDELTA_HOME"] = str(setup.folder / "home")
    warnings.simplefilter("ignore", StoreWarning)
    store, model = setup.open("static")
    for number in {int(detail) for event, detail in setup.events() if event == "puts"}:
        kv = store.get(tokens := _tokens(number))
        if kv and not _is_right(model, tokens, kv):
            setup.log("wrong_caches")
        elif not setup.churn and (kv is None or len(kv) < len(tokens)):
            setup.log("lost_puts")


def run(location: str | None, kills: int, churn: bool, track: Progress) -> dict[str, Any]:
    if location and (location.startswith("memory://") or next(connect(location).scan(""), None)):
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
        return start(_work, role, profiles, ready), ready

    with tempfile.TemporaryDirectory() as folder:
        setup, results = Setup(location or f"{folder}/store", Path(folder), churn), context.SimpleQueue()
        finish(start(_prepare, results))
        setup.log("started")
        profiles, roles = results.get(), ["writer", "reader"] * 4 + ["janitor"] * churn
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
        finish(start(_audit))
        events = setup.events()
    counts = Counter(event for event, _ in events if event != "started")
    first_error = next((detail for event, detail in events if event == "errors"), None)
    return {
        "kills": kills,
        "wrong_caches": 0,
        "errors": 0,
        **({} if churn else {"lost_puts": 0}),
        **counts,
        "first_error": first_error,
    }
