"""`Store`: compressed caches in a prefix trie, shared by processes and hosts."""

import contextlib
import copy
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from kvdelta import kernels
from kvdelta.cache import KVCache, Producer, Provenance, Tokens, contents_of, token_tensor
from kvdelta.codec import Codec, encoder_of
from kvdelta.errors import CacheError, KVDeltaError, StoreError, StoreWarning, UsageError, VersionError
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Frame
from kvdelta.io import units
from kvdelta.io.files import StrPath
from kvdelta.kernels.words import FORMAT_OF, FORMATS
from kvdelta.models.model import Model
from kvdelta.models.prefill import surprisal
from kvdelta.predictors.rung import Rung
from kvdelta.store import anchors, profiles, reports
from kvdelta.store.ageing import Ageing
from kvdelta.store.backends import folder_of, scheme_of
from kvdelta.store.backends.base import DamagedIndex
from kvdelta.store.backends.rehearsal import Rehearsal
from kvdelta.store.background import Background
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import root_id, token_bytes
from kvdelta.store.inspection import Inspection, inspect
from kvdelta.store.mending import Mender
from kvdelta.store.reader import Fault, Restoration, fetch_frame, obtain_profile
from kvdelta.store.recoding import Recoder
from kvdelta.store.removal import Removal
from kvdelta.store.reports import Branch, Stats
from kvdelta.store.settings import Settings, SharedSettings
from kvdelta.store.sources import CacheSource
from kvdelta.store.trie import Step, Trie, cut, length_of, resumable
from kvdelta.store.upkeep import Upkeep
from kvdelta.store.writer import Coded, Parts, Saved, Write

Location = StrPath | Sequence[StrPath]


class Lookup(NamedTuple):
    cache: KVCache | None
    reason: str | None  # Why it holds fewer tokens than were asked for.


def _listed(location: Location) -> list[StrPath]:
    return [location] if isinstance(location, str | os.PathLike) else list(location)


def _absolute(location: StrPath) -> StrPath:
    """So that a pickled store opens the same folder from another working directory."""
    return location if "?" in str(location) else folder_of(location) or location


class Store:
    """Caches by their tokens, with shared prefixes kept once. Threads may share one.

    It works in a forked child. Pickled, it opens the same location again.

    Args:
        location: A folder, or a `memory://`, `redis://` or `s3://` URL. Or several, fastest first: the last is the
            store, and the others hold copies of its chunks, up to their own `?max_bytes=2GB`.
        codec: What codes new chunks. Chunks of every predictor are read.
        max_bytes: The cap on chunks and index, in bytes or as "50GB": 10 GB at first.
        ttl: The time without use after which a conversation expires, in seconds or as "30d": `math.inf` at first.
        policy: "predictive" at first, or "lru".
        ladder: Rungs, such as `["draft", "linear@1", "replay"]`, that cold conversations go down before any is
            evicted: none at first. These four are saved in the store, and None keeps what is there.
        namespace: Caches in one namespace are never served to another.
        max_pending_bytes: How much `put_later` may hold before it makes its caller wait.
    """

    def __init__(
        self,
        location: Location,
        codec: Codec | None = None,
        max_bytes: float | str | None = None,
        namespace: str = "",
        *,
        ttl: float | str | None = None,
        policy: str | None = None,
        ladder: Sequence[str] | None = None,
        max_pending_bytes: float | str = 1_000_000_000,
    ) -> None:
        if not isinstance(codec, Codec | None) or not isinstance(namespace, str):
            raise UsageError("A store takes a Codec, and a string as its namespace.")
        self.codec, self.namespace = codec or Codec(), namespace
        self._locations = [_absolute(each) for each in _listed(location)]
        self._max_pending_bytes = max_pending_bytes and units.size_setting("max_pending_bytes", max_pending_bytes)
        storage = ChunkStorage(self._locations)
        self._attach(storage, SharedSettings(storage.backend, max_bytes, ttl, policy, ladder))

    def _attach(self, storage: ChunkStorage, settings: SharedSettings) -> None:
        self._storage, self._settings, self._trie = storage, settings, Trie(storage.backend)
        self._upkeep = Upkeep(self._trie, storage, self._age)
        mender = Mender(storage, settings, self._upkeep, self.codec.prediction)
        self._parts = Parts(self._trie, storage, self._upkeep, mender)
        self._ladder_codecs: dict[tuple[str | None, str], Codec] = {}
        self._background = Background(self.put, float(self._max_pending_bytes))

    def __copy__(self) -> "Store":
        """Another handle on the same chunks."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if scheme_of(self._locations[-1]) == "memory":
            raise UsageError("A memory:// store cannot leave its process. Use a folder, or a redis:// or s3:// URL.")
        options = {"namespace": self.namespace, "max_pending_bytes": self._max_pending_bytes, **self._settings.unsaved}
        return functools.partial(type(self), **options), (self._locations, self.codec)

    @classmethod
    def for_model(
        cls,
        location: Location,
        model: Any,
        predictor: str = "linear",
        *,
        small_model: StrPath | None = None,
        **options: Any,
    ) -> "Store":
        """A store with a codec for `model`, a name or a loaded one. A host with no profile takes the store's.

        `predictor` may be any rung, such as "draft:128" or "linear@1.5".
        """
        source, rung = Model.of(model), Rung.parse(predictor)
        with (
            contextlib.closing(ChunkStorage(_listed(location))) as storage,
            contextlib.suppress(StoreError, VersionError),
        ):
            profiles.obtain_default(storage.backend, source.info.identity, rung.fit or "")
        return cls(location, Codec.on_rung(source, rung, small_model=small_model), **options)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, kv: KVCache) -> Saved:
        """Code and write the tokens that the store lacks. Of those that it has, the first writer's bits stand."""
        cache = self._adopt(kv)
        promised = self.codec.rung.provenance

        def run(write: Write) -> Saved:
            source = CacheSource(self.codec, write, cache)
            return write.run(cache.tokens, contents_of(cache), [self.codec.profile], source, cache)

        producer = cache.producer or self._producer(cache.dtype, len(cache))
        return self._write(producer, cache.provenance if promised == "exact" else promised, run)

    def put_later(self, kv: KVCache) -> "Future[Saved]":
        """`put`, on a copy and in the background. A failure is a warning as well as the future's exception."""
        return self._background.submit(self._adopt(kv))

    def flush(self) -> None:
        """Wait for every `put_later`."""
        self._background.flush()

    def close(self) -> None:
        self.flush()
        self._storage.close()

    def get(
        self,
        tokens: Tokens,
        *,
        dtype: torch.dtype | None = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: torch.device | str = "cpu",
    ) -> KVCache | None:
        """The cache of the longest stored prefix of `tokens`. Damage or an outage gives less, with a warning.

        Args:
            dtype: By default, that of the codec's loaded model. If it has none, whichever dtype matches most.
            producer: What the cache must come from, if not from the codec's model.
            provenance: The worst that is accepted: "exact", then "recomputed", then "lossy". By default, that of
                what the store's codec writes.
            device: Where the cache goes. On a CUDA device it is also decoded there.
        """
        return self.lookup(tokens, dtype=dtype, producer=producer, provenance=provenance, device=device).cache

    def lookup(
        self,
        tokens: Tokens,
        *,
        dtype: torch.dtype | None = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: torch.device | str = "cpu",
    ) -> Lookup:
        """`get`, with the reason for any shortfall."""
        target = kernels.usable_device(device)
        path, reason = self._match(token_tensor(tokens), dtype, producer, provenance)
        if not path:
            return Lookup(None, reason)
        restoration = Restoration(self.codec, self._storage, path, target)
        if fault := restoration.decode():
            reason = _warn(f"Tokens from {fault.entry.start:,} on were not restored. {fault.error}")
        cache = restoration.result()
        self._after_read(cut(path, len(cache) if cache else 0), fault)
        return Lookup(cache.to(target) if cache else None, reason)

    def remove(self, conversation: Tokens | str, *, shared: bool = True) -> int:
        """Erase a conversation's own tokens and cache, and return how many tokens that was.

        Args:
            conversation: Its tokens, or its id (the first 8 or more characters).
            shared: Whether the conversations that go on from its end are erased with it.
        """
        self.flush()
        self._settings.read()
        recoder = Recoder(self.codec, self._parts)
        removal = Removal(recoder)
        if isinstance(conversation, str):
            found = [e for e in recoder.survey.reachable if len(conversation) >= 8 and e.id.startswith(conversation)]
            ends = [Step(entry, entry.stop) for entry in found if len(found) == 1]
        else:
            ids = token_tensor(conversation)
            roots = self._roots(len(ids), None, None, get_args(Provenance))
            paths = [self._trie.match(root, token_bytes(ids)) for root in roots]
            ends = [
                path[-1]
                for path in paths
                if path and (path[-1].stop == len(ids) or path[-1].stop == path[-1].entry.stop)
            ]
            shared = shared and all(stop == len(ids) for _, stop in ends)
        for entry, stop in ends:
            removal.prune(entry.id, stop if shared else math.inf)
        anchors.collect(self._storage.backend, recoder.survey.entries.keys() - removal.touched, recoder.survey.began)
        self._storage.backend.scrub()
        return removal.tokens

    def stats(self) -> Stats:
        settings = self._settings.read()
        return reports.stats(self._trie.survey(), settings, profiles.total_bytes(self._storage.backend))

    def branches(self, model: Any = None) -> list[Branch]:
        """The trie of the whole store, each branch before those that leave it. `d` is measured under a `model`."""
        self._settings.read()
        measure = None if model is None else functools.partial(surprisal, Model.of(model).loaded)
        return list(reports.branches(self._trie.survey(), measure))

    def gc(self) -> int:
        """Apply the cap, the ladder and the expiry now, and remove what killed writers left.

        Returns the bytes freed.
        """
        if (
            not self._settings.unsaved
            and not self._storage.backend.exists()
            and not any(self._storage.backend.scan(""))
        ):
            return 0
        freed = self._upkeep.sweep(self._settings.save())
        self._storage.backend.scrub()
        return freed

    def verify(self, *, repair: bool = False) -> list[str]:
        """Decode every conversation, and describe what is wrong.

        To `repair` is to rebuild a lost or damaged index and to remove the bad chunks. Chunks that only this machine
        or this release cannot read are described, and stay.
        """
        found = self.inspect(mend_index=repair)
        if repair:
            self.repair(found)
        return found.problems

    # What follows is for kvdelta's own commands and engines, and may change.

    def inspect(self, *, mend_index: bool) -> Inspection:
        backend = self._storage.backend
        if (problem := backend.check()) and not mend_index:
            return Inspection([problem], [])
        if problem:
            backend.repair()
        self._settings.read()
        found = inspect(self.codec, self._parts)
        return found._replace(problems=[problem, *found.problems]) if problem else found

    def repair(self, found: Inspection) -> None:
        for entry in found.bad:
            self._upkeep.discard(entry)
        self.gc()

    def rehearsal(self) -> "Store":
        """A view whose changes stay in memory. It has no ladder, so it evicts what ageing might have kept."""
        view, backend = copy.copy(self), Rehearsal(self._storage.backend)
        choices: dict[str, Any] = {**self._settings.unsaved, "ladder": ()}
        view._attach(self._storage.without_tiers(backend), SharedSettings(backend, **choices))
        return view

    def matched(self, tokens: Tokens, producer: Producer, provenance: Provenance | None = None) -> int:
        """How many tokens `get` should return, from the index alone."""
        return length_of(self._match(token_tensor(tokens), None, producer, provenance)[0])

    def get_frames(
        self, tokens: Tokens, producer: Producer | None, provenance: Provenance | None
    ) -> Iterator[tuple[Frame, int]]:
        """The frames of the longest prefix, undecoded, each with the position where the path leaves it."""
        path, _ = self._match(token_tensor(tokens), None, producer, provenance)
        for index, (entry, stop) in enumerate(path):
            try:
                frame = fetch_frame(self._storage, entry)
                obtain_profile(self._storage, frame)
            except KVDeltaError as error:
                _warn(f"Tokens from {entry.start:,} on were not restored. {error}")
                return self._after_read(path[:index], Fault(entry, error))
            yield frame, stop
        return self._after_read(path, None)

    def put_frames(
        self,
        tokens: Tensor,
        contents: Contents,
        needed: Sequence[str | None],
        frames_from: Callable[[int], Iterator[bytes]],
    ) -> Saved:
        """`put`, for chunks that are coded already and stand alone. `needed` is their profiles."""
        return self._write(
            contents.producer or self._producer(FORMATS[contents.dtype].dtype, len(tokens)),
            contents.provenance,
            lambda write: write.run(tokens, contents, needed, lambda path: map(Coded, frames_from(length_of(path)))),
        )

    def _write(self, producer: Producer, provenance: Provenance, run: Callable[[Write], Saved]) -> Saved:
        root = root_id(self.namespace, producer, provenance)
        try:
            return run(Write(self._parts, self._settings.save(), root))
        except DamagedIndex:
            self._storage.backend.repair()
        return run(Write(self._parts, self._settings.save(), root))

    def _age(self, settings: Settings, excess: float) -> None:
        Ageing(Recoder(self.codec, self._parts), settings, self._ladder_codecs).run(excess)

    def _match(
        self, ids: Tensor, dtype: torch.dtype | None, producer: Producer | None, provenance: Provenance | None
    ) -> tuple[list[Step], str | None]:
        """The path that can be resumed furthest, and why it ends before the tokens do."""
        order, accepted = get_args(Provenance), provenance or self.codec.rung.provenance
        if accepted not in order:
            raise UsageError(f"There is no provenance {accepted!r}. Choose one of {', '.join(order)}.")
        matched: list[Step] = []
        try:
            ttl, now = self._settings.read().ttl, self._trie.clock()
            for root in self._roots(len(ids), dtype or self.codec.dtype, producer, order[: order.index(accepted) + 1]):
                matched = max(matched, self._walk(root, ids), key=length_of)
        except (StoreError, VersionError) as error:
            return [], _warn(str(error))
        fresh = list(itertools.takewhile(lambda step: now - step.entry.used <= ttl, matched))
        path = resumable(fresh)
        shortfalls = (
            (len(ids), f"the store has only the first {length_of(matched):,} tokens" if matched else _NOTHING),
            (length_of(matched), "the rest has expired"),
            (length_of(fresh), "a sliding window had dropped the rows needed to resume later"),
        )
        return path, next((why for length, why in reversed(shortfalls) if length_of(path) < length), None)

    def _adopt(self, kv: KVCache) -> KVCache:
        cache = encoder_of(self.codec).adopt(kv)
        if cache.start:
            raise CacheError(f"This cache starts at position {cache.start}. Put it with all the tokens before that.")
        return cache

    def _producer(self, dtype: torch.dtype, length: int) -> Producer:
        if dtype not in FORMAT_OF:
            raise UsageError(f"No cache is {dtype}. Choose one of {', '.join(map(str, FORMAT_OF))}.")
        return self.codec.producer(dtype, length) or Producer("", "", FORMAT_OF[dtype].name)

    def _roots(
        self, length: int, dtype: torch.dtype | None, producer: Producer | None, provenances: Sequence[Provenance]
    ) -> list[str]:
        """With neither a producer nor a dtype, those of every dtype."""
        dtypes = [dtype] if dtype else FORMAT_OF
        producers = [producer] if producer else [self._producer(each, length) for each in dtypes]
        return [root_id(self.namespace, *pair) for pair in itertools.product(producers, provenances)]

    def _walk(self, root: str, ids: Tensor) -> list[Step]:
        """The path, as far as this release can read its records."""
        path: list[Step] = []
        try:
            for step in self._trie.walk(root, token_bytes(ids)):
                path.append(step)
        except VersionError as error:
            _warn(f"Tokens from {length_of(path):,} on were not restored. {error}")
        return path

    def _after_read(self, path: Sequence[Step], fault: Fault | None) -> None:
        """A store that is full, read-only or locked can still be read."""
        with contextlib.suppress(StoreError, VersionError), self._storage.backend.impatient():
            if fault and fault.proven:
                self._upkeep.discard(fault.entry)
            if path:
                self._trie.touch(path[-1].entry)
                self._trie.refresh(path[:-1], self._settings.last.ttl)


_NOTHING = "nothing stored for this model, dtype and namespace starts with the same token"


def _warn(message: str) -> str:
    warnings.warn(message, StoreWarning, stacklevel=4)
    return message
