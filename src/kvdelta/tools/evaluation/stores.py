"""The scratch stores that caches pass through, so that what is scored is what a user's own store would give back."""

import contextlib
import math
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple

from kvdelta.codec import Codec
from kvdelta.errors import ModelError, StoreError
from kvdelta.io import files
from kvdelta.predictors.sequential import Sequential
from kvdelta.store import Store
from kvdelta.store.auto import status
from kvdelta.store.backends import connect
from kvdelta.tools.evaluation.engine import Cache, Engine


class Restored(NamedTuple):
    """The bytes that a store kept for a conversation, and how long it took to give the cache back."""

    bytes: int
    seconds: float


class ScratchStores(Generic[Cache]):
    """Gives each trial a store of its own, in a folder that the caller removes."""

    def __init__(self, engine: Engine[Cache], folder: Path) -> None:
        self._engine, self._folder, self._fitted = engine, folder, folder / "fitted"

    def fit(self, codec: Codec, chats: Iterable[Cache]) -> None:
        """Write chats to a store until `auto` has fitted its lossy profile, which then serves every rate."""
        with Store(self._fitted, codec, math.inf) as store:
            for cache in chats:
                self._engine.save(store, cache)
                store.learn()
                if any(choice.chosen.rung == Sequential.name for choice in store.choices()):
                    break
            else:
                raise ModelError(
                    "No lossy profile could be fitted on this model's caches, so --bits would leave its rows exact."
                )
            for conversation in store.conversations():
                store.remove(conversation.id)
        # A store that saw its traffic change would keep the scored text exactly, and then fit on it.
        with contextlib.closing(connect(self._fitted)) as backend:
            for root in status.every(backend):
                status.change(backend, root, status.Status.unwatched)

    def close(self) -> None:
        """Remove this machine's copy of the profile that was fitted."""
        if self._fitted.exists():
            with Store(self._fitted) as store:
                store.clear()

    def at_once(self, codec: Codec, tokens: Sequence[int], exact: Cache) -> tuple[Cache, Restored]:
        """Save a cache in one write, and restore it."""
        with self._new_store(codec) as store:
            return self._round_trip(store, tokens, exact, _stored_bytes(store))

    def in_turns(
        self, codec: Codec, tokens: Sequence[int], start: int, opening: Cache, turns: int
    ) -> tuple[Cache, Restored]:
        """Add the tokens from `start` on in equal turns, each computed on top of what the store gave back.

        Args:
            opening: The exact cache of the tokens before `start`.
        """
        with self._new_store(codec) as store:
            before = _stored_bytes(store)
            cache, restored = self._round_trip(store, tokens[:start], opening, before)
            for turn in range(1, turns + 1):
                so_far = tokens[: start + (len(tokens) - start) * turn // turns]
                cache, restored = self._round_trip(store, so_far, self._engine.prefill(so_far, cache), before)
            return cache, restored

    def _round_trip(self, store: Store, tokens: Sequence[int], cache: Cache, before: int) -> tuple[Cache, Restored]:
        self._engine.save(store, cache)
        size, began = _stored_bytes(store) - before, time.perf_counter()
        if (restored := self._engine.restore(store, tokens)) is None:
            raise StoreError(f"The scratch store in {self._folder} lost a cache. Check the free space there.")
        return restored, Restored(size, time.perf_counter() - began)

    @contextlib.contextmanager
    def _new_store(self, codec: Codec) -> Iterator[Store]:
        with files.scratch_folder(self._folder) as folder:
            if codec.rung.method.learns and self._fitted.exists():
                shutil.copytree(self._fitted, folder / "store")
            with Store(folder / "store", codec, math.inf) as store:
                yield store


def _stored_bytes(store: Store) -> int:
    store.flush()
    return store.stats().stored_bytes
