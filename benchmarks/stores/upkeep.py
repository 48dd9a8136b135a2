"""What a store's upkeep achieves and costs: merging short turns, and the sweep that a full store needs."""

import itertools
import statistics
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from benchmarks.stores.lookup import ROOT, extend
from benchmarks.stores.synthetic import cache
from kvdelta.codec import Codec
from kvdelta.errors import KVDeltaError
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.io import files, scratch
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.store import Store, admin_of
from kvdelta.store.backends import connect
from kvdelta.store.chunks import written_at
from kvdelta.store.entry import token_bytes
from kvdelta.store.index.trie import Trie
from kvdelta.tools import rungs, texts

_TURN_TOKENS, _PREFILL_TOKENS, _RESTORES = 16, 2000, 5
_CHUNK_BYTES, _DEPTH, _CROSSINGS = 1_000_000, 10, 3


def turns(name: str, rung: str, text: Path | None, count: int, track: Progress) -> dict[str, float]:
    """Compare one conversation written in turns and at once. Its rows are prefills of 2,000 tokens, end to end."""
    model, codec, length = Model(name), rungs.open_codec(name, rung), count * _TURN_TOKENS
    windows = texts.windows(model, text, min(length, _PREFILL_TOKENS), -(-length // _PREFILL_TOKENS))
    with prefill.quick_products(model.loaded):
        pieces = [prefill.prefill(model.loaded, ids) for ids in track(windows, "Prefilling")]
    keys, values = (
        [torch.cat(x, 1) for x in zip(*(getattr(kv, part) for kv in pieces), strict=True)]
        for part in ("keys", "values")
    )
    kv = type(pieces[0])(torch.cat([each.tokens for each in pieces]), keys, values).slice(0, length)
    with (
        scratch.folder() as folder,
        Store(folder / "turns", codec) as by_turn,
        Store(folder / "once", codec) as at_once,
    ):
        seen: dict[str, int] = {}
        for turn in track(range(1, count + 1), "Writing"):
            by_turn.put(kv.slice(0, turn * _TURN_TOKENS))
            seen |= _files(folder / "turns")
        by_turn.flush()
        at_once.put(kv)

        def seconds(store: Store) -> float:
            began = time.perf_counter()
            restored, spent = store.get(kv.tokens), time.perf_counter() - began
            if not restored or not restored.same_bits(kv):
                raise KVDeltaError("The store did not give the cache back. Report a fault.")
            return spent

        ours, theirs = map(min, zip(*((seconds(by_turn), seconds(at_once)) for _ in range(_RESTORES)), strict=True))
        merged, whole, written = by_turn.stats(), at_once.stats(), sum((seen | _files(folder / "turns")).values())
    sizes = {
        "bytes_ratio": merged.stored_bytes / whole.stored_bytes,
        "written_over_final": written / merged.stored_bytes,
    }
    return {"chunks": merged.chunks, "chunks_at_once": whole.chunks, "restore_ratio": ours / theirs, **sizes}


def _files(store: Path) -> dict[str, int]:
    """Return the size of each frame's file. A frame outlasts a turn, so a call after each turn sees them all."""
    return {path.name: status.st_size for path, status in files.below(store / "chunks") if written_at(path.name)}


def _crossing(folder: Path, entries: int, ladder: list[str], track: Progress) -> tuple[float, float]:
    """Return the seconds of a put that crosses the cap, and those of the sweep for each chunk that it removes.

    The entries that fill the index have sizes and no frames, and are at the ladder's end, where a full store's are.
    """
    with closing(connect(str(folder))) as backend:
        trie = Trie(backend)
        for number in track(range(entries // _DEPTH), "Building an index"):
            tokens = token_bytes(np.full(_DEPTH * CHUNK_TOKENS, number))
            extend(trie, trie.match(ROOT, tokens), tokens, CHUNK_TOKENS, _CHUNK_BYTES, aged=len(ladder))
    puts, sweeps, firsts = [], [], itertools.count()
    for _ in range(_CROSSINGS):
        with Store(folder, Codec("fast"), 1e15, ladder=()) as store:
            store.gc()
            held, before = admin_of(store).usage(), store.stats().chunks
        with Store(folder, Codec("fast"), held + 200_000, ladder=ladder) as store:
            store.put(cache(16, 1024, next(firsts)))
            store.flush()
            kv, began = cache(CHUNK_TOKENS, 1024, next(firsts)), time.perf_counter()
            store.put(kv)
            puts.append(time.perf_counter() - began)
            store.flush()
            sweeps.append((time.perf_counter() - began) / (before + 2 - store.stats().chunks))
    return statistics.median(puts), statistics.median(sweeps)


def _disk_over_cap(folder: Path, track: Progress) -> float:
    """Return the most that a folder takes, relative to its cap, while three times that is written to it."""
    most, cap = 0, 100_000_000
    with Store(folder, Codec("fast"), cap) as store, closing(connect(str(folder))) as backend:
        for first in track(range(220), "Filling a store"):
            store.put(cache(4 * CHUNK_TOKENS, 1024, first))
            most = max(most, backend.disk_bytes() or 0)
    return most / cap


def sweeps(entries: int, track: Progress) -> dict[str, float]:
    """Compare a sweep among so many entries with one among a tenth as many."""
    figures: dict[str, float] = {}
    with scratch.folder() as folder:
        for name, ladder in (("", []), ("with_ladder_", ["fast"])):
            few, many = (
                _crossing(folder / f"{name}{count}", count, ladder, track) for count in (entries // 10, entries)
            )
            figures |= {f"{name}put_ms": 1e3 * many[0], f"{name}put_ratio": many[0] / few[0]}
            figures |= {f"{name}sweep_ms_per_chunk": 1e3 * many[1], f"{name}sweep_ratio": many[1] / few[1]}
        return figures | {"most_disk_over_cap": _disk_over_cap(folder / "disk", track)}
