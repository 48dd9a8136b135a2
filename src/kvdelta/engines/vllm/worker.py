"""The worker's half of the vLLM connector: it moves rows between vLLM's blocks and the store, as `planner` decided."""

import functools
import threading
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from kvdelta.cache import KVCache, Provenance, Shape, worst
from kvdelta.codec import encoder_of
from kvdelta.engines.vllm import layouts
from kvdelta.engines.vllm.layouts import Pages
from kvdelta.engines.vllm.planner import Transfer
from kvdelta.engines.vllm.settings import Settings
from kvdelta.errors import EngineError, KVDeltaError, StoreWarning
from kvdelta.store import Store
from kvdelta.store.background import Background
from kvdelta.store.writer import Saved

COUNTERS = {
    "loads": "Prefixes loaded",
    "loaded_tokens": "Tokens loaded",
    "loaded_bytes": "Bytes of cache loaded, as restored",
    "load_seconds": "Time spent loading",
    "failed_loads": "Loads that fell back to recomputation",
    "saved_tokens": "Tokens added to the store",
    "saved_bytes": "Bytes added to the store",
    "save_seconds": "Time spent saving, in the background",
    "dropped_saves": "Prompts that were not saved, because the queue was full or the store failed",
}


class Worker:
    def __init__(self, store: Store, layers: Sequence[Pages], block: int, settings: Settings) -> None:
        self._store, self._layers, self._block, self._settings = store, layers, block, settings
        if (slots := layers[0][0].shape[2]) != block:
            raise EngineError(f"The attention back end splits vLLM's blocks of {block}. Use --block-size {slots}.")
        self._shapes = tuple(Shape(k.shape[1], k.shape[3], v.shape[1], v.shape[3]) for k, v in layers)
        if encoder_of(store.codec).shapes not in (None, self._shapes):
            raise EngineError(
                "vLLM's layers are not those of the checkpoint. Turn speculative decoding off, or use the static rung."
            )
        self._bytes_per_token = sum(shape.channels for shape in self._shapes) * layers[0][0].dtype.itemsize
        self._background = Background(self._put, settings.store_options()["max_pending_bytes"])
        self._counts, self._lock = Counter[str](), threading.Lock()
        self._failed: set[int] = set()
        self._finished: set[str] = set()
        # The worst provenance loaded so far, which every later save is marked with. Rows computed on top of inexact
        # ones are inexact, and vLLM shares blocks between requests.
        self._provenance: Provenance = "exact"

    def load(self, transfers: Mapping[str, Transfer]) -> None:
        self._finished.update(transfers)
        for transfer in transfers.values():
            began, start = time.perf_counter(), len(transfer.tokens) - len(transfer.blocks) * self._block
            stop = self._load(transfer, start)
            if count := (stop - start) // self._block:
                tokens = count * self._block
                self._count(loads=1, loaded_tokens=tokens, loaded_bytes=tokens * self._bytes_per_token)
            if count < len(transfer.blocks):
                self._failed.update(transfer.blocks[count:])
                self._count(failed_loads=1)
            self._count(load_seconds=time.perf_counter() - began)

    def save(self, transfers: Sequence[Transfer]) -> None:
        """Copy the blocks out of vLLM, and queue them for the background thread. A full queue drops the save."""
        for transfer in transfers:
            copy = functools.partial(self._copy, transfer)
            if not self._background.offer(self._bytes_per_token * len(transfer.tokens), copy):
                self._count(dropped_saves=1)
            elif self._settings.wait_for_save:
                self._background.flush()

    def take_finished_loads(self) -> set[str]:
        """The ids of the requests whose loads have ended since the last call, including loads that failed."""
        finished, self._finished = self._finished, set()
        return finished

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed = self._failed, set()
        return failed

    def take_counts(self) -> dict[str, float]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return dict(counts)

    def close(self) -> None:
        self._background.flush()
        self._store.close()

    def _load(self, transfer: Transfer, start: int) -> int:
        """Fill the transfer's blocks, the first of which is for position `start`. Returns how far that got."""
        device, provenance, stop = self._layers[0][0].device, self._settings.provenance, start
        try:
            for piece in self._store.stream(
                transfer.tokens, producer=transfer.producer, provenance=provenance, device=device, start=start
            ):
                if piece.shapes != self._shapes or piece.start != stop or set(piece.firsts) != {stop}:
                    break
                layouts.scatter(self._layers, transfer.blocks, piece, stop - start)
                self._provenance, stop = worst(self._provenance, piece.provenance), piece.stop
        except KVDeltaError as error:
            warnings.warn(f"A cache was not loaded. {error}", StoreWarning, stacklevel=1)
        return stop

    def _copy(self, transfer: Transfer) -> KVCache:
        kv = layouts.gather(self._layers, transfer.blocks, transfer.tokens)
        kv.producer, kv.provenance = transfer.producer, self._provenance
        return kv

    def _put(self, kv: KVCache) -> Saved:
        began = time.perf_counter()
        try:
            saved = self._store.put(kv)
        except KVDeltaError:
            self._count(dropped_saves=1)
            raise
        self._count(
            saved_tokens=saved.new_tokens, saved_bytes=saved.new_bytes, save_seconds=time.perf_counter() - began
        )
        return saved

    def _count(self, **amounts: float) -> None:
        with self._lock:
            self._counts.update(amounts)
