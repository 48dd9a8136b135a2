"""How soon a store with the rung `auto` reaches its final size."""

import functools
import time
from dataclasses import dataclass
from pathlib import Path

from kvdelta.io import scratch
from kvdelta.io.progress import Progress
from kvdelta.models.model import Model
from kvdelta.models.prefill import prefill
from kvdelta.predictors.auto import Auto
from kvdelta.store import Store
from kvdelta.tools import texts
from kvdelta.tools.meters import measure

WINDOW = 1024


@dataclass(frozen=True)
class Row:
    tokens: int
    stored_bits: float  # For each value that the store holds, its index included and its profiles aside.
    new_bits: float  # For each value of the last cache, as it was written: before any fit had seen it.
    restore_bytes_per_second: float  # Of that cache, raw.
    learning_seconds: float  # So far.


def run(name: str, text: Path | None, tokens: int, track: Progress) -> list[Row]:
    """Put each window of the text as a conversation, and wait for the learning that each makes due."""
    source, rows, values, seconds = Model(name), [], 0, 0.0
    windows = texts.windows(source, text, WINDOW, tokens // WINDOW)
    with scratch.folder() as folder, Store.for_model(folder, source.loaded, Auto.name) as store:
        for count, ids in enumerate(track(windows, "Saving and learning"), 1):
            kv = prefill(source.loaded, ids)
            saved, began = store.put(kv), time.perf_counter()
            store.learn()
            values, seconds = values + kv.numel(), seconds + time.perf_counter() - began
            speed = kv.nbytes / measure(functools.partial(store.get, ids), 2).seconds
            sizes = 8 * store.stats().stored_bytes / values, 8 * saved.new_bytes / kv.numel()
            rows.append(Row(count * WINDOW, *sizes, speed, seconds))
    return rows
