"""Measure what the guards against wrong rows cost, in decoding steps: `python benchmarks/guards.py [MODEL]`."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import kvdelta
from kvdelta.cache.producer.witness import Witness
from kvdelta.codec import checking
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.tools import texts

TOKENS, ROUNDS = 1024, 15


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    source = Model(name)
    model, ids = source.loaded, texts.read_tokens(source, None, TOKENS)
    kv, witness = kvdelta.prefill(model, ids), Witness()
    cache = prefill.resumed_cache(kv)
    witness.note_pass(model)
    works: dict[str, Callable[[], object]] = {
        "a decoding step": lambda: model(ids[None, -1:], **{prefill.cache_argument(): cache}),
        "identifying the model": lambda: Model.wrap(model).info,
        "looking for a change between two passes": lambda: witness.note_pass(model),
        "computing the first rows again": lambda: checking.starts_alike(model, kv),
        "checking a cache from from_transformers": lambda: checking.computed_by(model, kv),
        f"checking that {len(kv):,} tokens' rows are finite": kv.is_finite,
    }
    seconds: dict[str, list[float]] = {what: [] for what in works}
    with torch.no_grad():
        for _ in range(ROUNDS):  # They take turns, so that a busy machine slows them alike.
            for what, work in works.items():
                began = time.process_time()
                work()
                seconds[what].append(time.process_time() - began)
    step = statistics.median(seconds["a decoding step"])
    print(f"{name} in {model.dtype} on {torch.get_num_threads()} thread(s): {1000 * step:.0f} ms of CPU time a step")
    for what, times in seconds.items():
        print(f"{statistics.median(times) / step:6.2f}  {what}")


if __name__ == "__main__":
    main(*sys.argv[1:])
