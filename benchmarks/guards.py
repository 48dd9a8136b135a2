"""`python -m benchmarks guards`: what the guards against wrong rows cost, in decoding steps."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

import kvdelta
from kvdelta.cache.producer.witness import Witness
from kvdelta.engines.transformers.watching import PassWatcher
from kvdelta.models import checking, prefill
from kvdelta.models.model import Model
from kvdelta.tools import texts

_STEP = "a decoding step"


@dataclass(frozen=True)
class Row:
    work: str
    seconds: float  # The median CPU time.
    steps: float


def run(name: str, tokens: int, rounds: int) -> list[Row]:
    source = Model(name)
    model, ids = source.loaded, texts.read_tokens(source, None, tokens)
    kv, witness = kvdelta.prefill(model, ids), Witness()
    cache = prefill.resumed_cache(kv)
    witness.note_pass(model)
    watcher = PassWatcher(model, witness)
    works: dict[str, Callable[[], object]] = {
        _STEP: lambda: model(ids[None, -1:], **{prefill.cache_argument(): cache}),
        "identifying the model": lambda: Model.wrap(model).info,
        "looking for a change between two passes": lambda: witness.note_pass(model),
        "watching a pass of generate": lambda: watcher.before_pass(cache, {}),
        "computing the first rows again": lambda: checking.starts_alike(model, kv),
        "checking a cache from from_transformers": lambda: checking.computed_by(model, kv),
        f"checking that {len(kv):,} tokens' rows are finite": kv.is_finite,
    }
    seconds: dict[str, list[float]] = {what: [] for what in works}
    with torch.no_grad():
        for _ in range(rounds):  # The works are interleaved, so that a busy machine slows them alike.
            for what, work in works.items():
                began = time.process_time()
                work()
                seconds[what].append(time.process_time() - began)
    medians = {what: statistics.median(times) for what, times in seconds.items()}
    return [Row(what, median, median / medians[_STEP]) for what, median in medians.items()]
