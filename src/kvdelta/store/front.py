"""`Store`, through which programs use a store."""

import contextlib
import copy
import functools
import itertools
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from kvdelta import kernels
from kvdelta.cache import KVCache, Producer, Provenance, Tokens, contents_of, token_tensor, worst
from kvdelta.cache.buffer import Buffer
from kvdelta.cache.identity import is_unchecked
from kvdelta.cache.producer import adapters
from kvdelta.codec import Codec, checking, encoder_of
from kvdelta.errors import CacheError, StoreError, UsageError, VersionError
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Frame
from kvdelta.io import units
from kvdelta.io.files import StrPath
from kvdelta.io.progress import Progress
from kvdelta.kernels.elements import FORMAT_OF, FORMATS
from kvdelta.models.model import Model
from kvdelta.models.prefill import surprisal
from kvdelta.predictors.rung import Rung
from kvdelta.store import (
    catalogue,
    clearing,
    dtypes,
    finder,
    lessons,
    marks,
    pins,
    presumption,
    profiles,
    reports,
    sampling,
    tidying,
)
from kvdelta.store.ageing import Ageing
from kvdelta.store.backends import folder_of, scheme_of
from kvdelta.store.backends.base import DamagedIndex
from kvdelta.store.backends.rehearsal import Rehearsal
from kvdelta.store.background import Background
from kvdelta.store.catalogue import Listed
from kvdelta.store.checkpoints import DEFAULT_LIMIT, Checkpoints
from kvdelta.store.choice import Choice
from kvdelta.store.chunks import CHUNKS, ChunkStorage
from kvdelta.store.conversations import Conversations, Located
from kvdelta.store.copying import Copied, Copy
from kvdelta.store.entry import ENTRIES, root_id, token_bytes
from kvdelta.store.finder import Finder, Found, Match
from kvdelta.store.inspection import Inspection, inspect
from kvdelta.store.learning import Learner
from kvdelta.store.marking import Marking
from kvdelta.store.mending import Mender
from kvdelta.store.needs import needed_profiles
from kvdelta.store.owners import Owners
from kvdelta.store.profiles import remove_unless
from kvdelta.store.reconciling import reconcile
from kvdelta.store.reports import Branch, Conversation, Stats
from kvdelta.store.settings import Settings, SharedSettings
from kvdelta.store.snapshots import Snapshot, needs_checkpoints, rows_only
from kvdelta.store.sources import CacheSource
from kvdelta.store.speeds import Speeds
from kvdelta.store.trie import Trie, length_of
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


def _checked_start(start: int, ids: Tensor) -> int:
    if not isinstance(start, numbers.Integral) or not 0 <= start <= len(ids):
        raise UsageError(f"`start` is {start!r}. Give a position from 0 to {len(ids):,}, the number of tokens.")
    return int(start)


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
            evicted: none at first. The first `put` or `gc` saves these four in the store. None keeps what is there.
        namespace: Caches in one namespace are never served to another.
        max_checkpoints: How many recurrent states, or wrapped windows, a conversation keeps.
        max_pending_bytes: How much `put_later` may hold before it makes its caller wait.
        prefill_rate: The engine's prefill, in tokens per second, by which the rung `auto` chooses. `generate`
            measures it, so it is needed only with an engine of your own.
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
        max_checkpoints: int = DEFAULT_LIMIT,
        prefill_rate: float | None = None,
    ) -> None:
        if not isinstance(codec, Codec | None) or not isinstance(namespace, str):
            raise UsageError("A store takes a Codec, and a string as its namespace.")
        if type(max_checkpoints) is not int or max_checkpoints < 1:
            raise UsageError(f"max_checkpoints is {max_checkpoints!r}. Give a whole number, of 1 or more.")
        if prefill_rate is not None and not (isinstance(prefill_rate, int | float) and 0 < prefill_rate < math.inf):
            raise UsageError(f"prefill_rate is {prefill_rate!r}. Give a positive number of tokens per second.")
        self._speeds = Speeds(prefill_rate)
        self._name: str | None = None  # Of the conversation that this handle writes.
        self._codec, self.namespace, self._max_checkpoints = codec or Codec(), namespace, max_checkpoints
        self._locations = [_absolute(each) for each in _listed(location)]
        self._max_pending_bytes = max_pending_bytes and units.size_setting("max_pending_bytes", max_pending_bytes)
        storage = ChunkStorage(self._locations)
        self._attach(storage, SharedSettings(storage.backend, max_bytes, ttl, policy, ladder))

    def _attach(self, storage: ChunkStorage, settings: SharedSettings) -> None:
        self._storage, self._settings, self._trie = storage, settings, Trie(storage.backend)
        self._upkeep = Upkeep(self._trie, storage, self._age)
        mender = Mender(storage, self._upkeep, self.codec.prediction)
        self._parts = Parts(self._trie, storage, self._upkeep, mender)
        model = encoder_of(self.codec).loader.model
        self._served_dtypes = functools.cache(functools.partial(dtypes.no_narrower_than, model))
        self._conversations = Conversations(self.codec, self._parts)
        self._finder = Finder(self.codec, self._parts, settings, self._speeds)
        self._learner = Learner(self.codec, self._parts, self._speeds)
        self._presumption = presumption.Presumption(storage.backend)
        self._ladder_codecs: dict[tuple[str | None, str], Codec] = {}
        self._background = Background(float(self._max_pending_bytes))

    @property
    def codec(self) -> Codec:
        """What codes new chunks. Setting it waits for the writes that are pending."""
        return self._codec

    @codec.setter
    def codec(self, codec: Codec) -> None:
        self.flush()
        self._codec = codec
        self._attach(self._storage, self._settings)

    def __copy__(self) -> "Store":
        """Another handle on the same chunks."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_shareable()
        options = {"namespace": self.namespace, "prefill_rate": self._speeds.given_rate, **self._settings.unsaved}
        options |= {"max_pending_bytes": self._max_pending_bytes, "max_checkpoints": self._max_checkpoints}
        return functools.partial(type(self), **options), (self._locations, self.codec), {"_name": self._name}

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

    def put(self, kv: KVCache, checkpoints: Sequence[KVCache | Snapshot] = (), *, replaces: str | None = None) -> Saved:
        """Code and write the tokens that the store lacks. Of those that it has, the first writer's bits stand.

        A cache with a recurrent state or a wrapped window can be resumed only at checkpoints. Its end is one.

        Args:
            checkpoints: The caches of earlier points in the same sequence, to resume at those too.
            replaces: The `id` that an earlier `put` of this conversation returned. Give it where this cache does not
                extend that one, because its reply was rendered differently. What was only that one's is removed.
        """
        cache, method = self._adopt(kv), self.codec.rung.method
        snapshots = self._snapshots(cache, checkpoints)
        # Windows that have not wrapped need a checkpoint too, if they share a chunk with a conversation whose have.
        if (cache.states or any(layer.window for layer in cache.attention)) and not method.recomputes:
            snapshots += [Snapshot.of(cache)] if len(cache) and cache.resumable() else []
            cache = rows_only(cache) if needs_checkpoints(cache) else cache
        return self._put(cache.tokens, cache, snapshots, continues=False, replaces=replaces)

    def _put(
        self,
        ids: Tensor,
        cache: KVCache,
        snapshots: Sequence[Snapshot],
        *,
        continues: bool,
        replaces: str | None = None,
    ) -> Saved:
        if not isinstance(replaces, str | None):
            raise UsageError(f"`replaces` is a {type(replaces).__name__}. Give the `id` that an earlier put returned.")
        method, promised = self.codec.rung.method, self.codec.rung.provenance

        def run(write: Write) -> Saved:
            codec = self._learner.codec_for(write.root, cache) if method.learns else self.codec
            saving = Checkpoints(codec, snapshots, self._max_checkpoints) if snapshots else None
            source = CacheSource(codec, write, cache)
            write.continues = continues
            saved = write.run(ids, contents_of(cache), [codec.profile], source, cache, saving)
            if method.learns and saved.new_tokens and cache.attention:
                self._learner.note(write.root, saved.new_tokens, write.coded_bytes / max(write.raw_bytes, 1))
            return saved

        producer = cache.producer or self._producer(cache.dtype, len(ids))
        return self._write(ids, producer, cache.provenance if promised == "exact" else promised, run, replaces)

    def put_later(
        self, kv: KVCache, checkpoints: Sequence[KVCache | Snapshot] = (), *, replaces: str | None = None
    ) -> "Future[Saved]":
        """`put`, on a copy and in the background. A failure is a warning as well as the future's exception."""
        cache = self._adopt(kv)
        put = functools.partial(copy.copy(self).put, replaces=replaces)  # It keeps the namespace that it has now.
        return self._background.submit(put, cache, self._snapshots(cache, checkpoints))

    def in_conversation(self, name: str) -> "Store":
        """Return a handle on the same store, whose writes are all turns of the conversation of this name.

        Each replaces the one before under the same model, whatever its tokens, and no other write moves its end.
        Its id is the same in every turn. Give a name that no other user of the namespace has.
        """
        if not isinstance(name, str) or not name:
            raise UsageError(f"A conversation's name is {name!r}. Give a string that is not empty.")
        other = copy.copy(self)
        other._name = name
        return other

    def flush(self) -> None:
        """Wait for every `put_later`, and for the eviction and merging that go on in the background."""
        self._background.flush()
        self._upkeep.chores.wait()

    def close(self) -> None:
        self.flush()
        self._learner.stop()
        with contextlib.suppress(StoreError, VersionError), self._storage.backend.impatient():
            self._upkeep.traffic.share(self._trie.clock())
        self._storage.close()

    def get(
        self,
        tokens: Tokens,
        *,
        dtype: torch.dtype | None = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: torch.device | str = "cpu",
        start: int = 0,
        into: KVCache | None = None,
    ) -> KVCache | None:
        """The cache of the longest stored prefix of `tokens`. Damage or an outage gives less, with a warning.

        Args:
            dtype: By default, that of `into`, or of the codec's loaded model. Otherwise whichever matches
                most, of those that are no narrower than the codec's checkpoint.
            producer: What the cache must come from, if not from the codec's model.
            provenance: The worst that is accepted: "exact", then "recomputed", then "lossy". By default, that of
                what the store's codec writes.
            device: Where the cache goes. On a CUDA device it is also decoded there.
            start: Only the rows from this position on. The result is None unless the prefix goes beyond it.
            into: A cache, on any device, whose tensors take the rows. The result is a view of them. It needs a row
                for each of `tokens` from `start` on, and those past the result's end may be overwritten too.
        """
        return self.find(tokens, dtype, producer, provenance, device, start, into).cache

    def lookup(
        self,
        tokens: Tokens,
        *,
        dtype: torch.dtype | None = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: torch.device | str = "cpu",
        start: int = 0,
        into: KVCache | None = None,
        unless_slower: bool = False,
    ) -> Lookup:
        """`get`, with the reason for any shortfall.

        Args:
            unless_slower: Restore nothing if earlier restores show that a prefill would be quicker.
        """
        return Lookup(*self.find(tokens, dtype, producer, provenance, device, start, into, unless_slower)[:2])

    def stream(
        self,
        tokens: Tokens,
        *,
        dtype: torch.dtype | None = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: torch.device | str = "cpu",
        start: int = 0,
    ) -> Iterator[KVCache]:
        """What `get` returns, in consecutive pieces of up to 256 tokens. Copy each before asking for the next.

        Where a model needs a checkpoint, that follows as the last piece, with the windows and states at its end.
        Such a model can go on only from there, and not at all if no checkpoint comes.
        """
        ids, target = token_tensor(tokens), kernels.usable_device(device)
        return self._finder.stream(self._match(ids, dtype, producer, provenance), target, _checked_start(start, ids))

    def remove(self, conversation: Tokens | str) -> int:
        """Erase the tokens and cache that are a conversation's alone, and return how many tokens that was.

        It raises `StoreError`, and says what is left, if it cannot erase all of those, in the tiers too.

        Args:
            conversation: Its id (the first 8 or more characters), or all its tokens. Those are looked for under every
                model, adapter and dtype of the namespace.
        """
        return self.remove_all([conversation] if isinstance(conversation, str) else token_tensor(conversation))

    def pin(self, conversation: Tokens | str) -> int:
        """Keep what the store has of these tokens from eviction, ageing and expiry. Returns how many tokens that is.

        Args:
            conversation: An id, or any tokens. Those are looked for under the codec's model, or if it has none, under
                every model of the namespace.
        """
        if not self._prepare_to_change():
            return 0
        cap = self._settings.last.max_bytes
        if isinstance(conversation, str):
            return self._conversations.pin(self._locate([conversation]), cap)
        ids = token_tensor(conversation)
        roots = self._roots(ids, of_every_model=not encoder_of(self.codec).loader.model)
        return max(pins.pin(self._trie, root, token_bytes(ids), cap) for root in roots)

    def unpin(self, conversation: Tokens | str) -> int:
        """Undo the `pin` of this id or of just these tokens, and no other. Returns its length, or 0."""
        wanted = [conversation] if isinstance(conversation, str) else token_tensor(conversation)
        return self._conversations.unpin(self._locate(wanted)) if self._prepare_to_change() else 0

    def clear(self) -> None:
        """Erase every conversation and pin of every namespace, and the store's profiles. Its settings stay.

        This machine's copies of the profiles that the store learnt go too.
        """
        self.flush()
        self._learner.stop()
        backend = self._storage.backend
        if backend.check():
            backend.repair()
        if backend.exists():
            self._settings.save(with_choices=False, upgraded=True)
        clearing.clear(self._parts)
        self._attach(self._storage, self._settings)

    def copy_to(self, other: "Store", *, progress: bool = False) -> Copied:
        """Add every conversation, of every namespace, to another store. A new one also takes this one's settings."""
        self.flush()
        if self._locations[-1] == other._locations[-1] and self._locations[-1] != "memory://":
            raise UsageError("A store cannot be copied to itself. Name another location.")
        settings = self._settings.read()
        if not other._storage.backend.exists():
            inherited = {
                name: value for name, value in settings._asdict().items() if name not in ("version", "upgraded")
            }
            other._settings.unsaved = inherited | other._settings.unsaved
        copied = Copy(self.codec, self._parts, other._parts, other._prepare_to_write()).run(Progress(progress))
        other.flush()
        return copied

    def stats(self) -> Stats:
        self._upkeep.chores.wait()
        settings, backend, survey = self._settings.read(), self._storage.backend, self._trie.survey()
        counts = self._upkeep.traffic.read(survey.began)
        return reports.stats(survey, settings, profiles.total_bytes(backend), counts, backend.disk_bytes())

    def conversations(self) -> list[Conversation]:
        """Those of the whole store, the most recently used first."""
        self._upkeep.chores.wait()
        self._settings.read()
        return reports.conversations(self._trie.survey(), Owners(self._parts, self.namespace))

    def branches(self, model: Any = None) -> list[Branch]:
        """The trie of the whole store, each branch before those that leave it. `d` is measured under a `model`."""
        self._upkeep.chores.wait()
        self._settings.read()
        measure = None if model is None else functools.partial(surprisal, Model.of(model).loaded)
        return list(reports.branches(self._trie.survey(), measure))

    def learn(self) -> None:
        """Finish the learning that is due for the rung `auto`, instead of leaving it to the background."""
        if self._prepare_to_change():
            self._learner.catch_up()

    def choices(self) -> list[Choice]:
        """What `auto` last chose for each model in the store, and the measurements that it chose by."""
        self._settings.read()
        return [lesson.choice for lesson in lessons.every(self._storage.backend).values() if lesson.choice]

    def caches(self, limit_tokens: float = math.inf, producer: Producer | None = None) -> Iterator[KVCache]:
        """The namespace's exact chunks as caches to fit on, the most recently used first.

        They are one producer's: by default, whichever was last used. Those of `draft` and deltas are left out.
        """
        self._settings.read()
        survey = self._trie.survey()
        root = sampling.latest_root(survey, self._storage, self.namespace, producer)
        entries = sampling.entries_under(survey, root) if root else []
        return sampling.caches(self.codec, self._storage, sampling.first_tokens(entries, limit_tokens))

    def gc(self, *, profiles: bool = False) -> int:
        """Apply the cap, the ladder and the expiry now, and remove what killed writers left.

        Returns the bytes freed.

        Args:
            profiles: Also remove the store's copies of the profiles that none of its chunks needs, and this
                machine's copies of those that the store learnt.
        """
        self._upkeep.chores.wait()
        backend = self._storage.backend
        if not (self._settings.unsaved or backend.exists() or any(backend.scan("")) or any(backend.blobs(CHUNKS))):
            return 0
        freed = self._upkeep.sweep(self._prepare_to_write())
        if profiles:
            freed += remove_unless(self._storage.backend, lambda: needed_profiles(self._parts))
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
        self._upkeep.chores.wait()
        backend = self._storage.backend
        if (problem := backend.check()) and not mend_index:
            return Inspection([problem], [])
        if problem:
            backend.repair()
        self._settings.read()
        found = inspect(self.codec, self._parts)
        return found._replace(problems=[problem, *found.problems]) if problem else found

    def repair(self, found: Inspection) -> None:
        self._prepare_to_change()
        for fault in found.bad:
            finder.remove(self._parts, fault)
        self.gc()

    def rehearsal(self) -> "Store":
        """A view whose changes stay in memory. It has no ladder, so it evicts what ageing might have kept."""
        view, backend = copy.copy(self), Rehearsal(self._storage.backend)
        choices: dict[str, Any] = {**self._settings.unsaved, "ladder": ()}
        view._attach(self._storage.without_tiers(backend), SharedSettings(backend, **choices))
        return view

    def find(
        self,
        tokens: Tokens,
        dtype: torch.dtype | None,
        producer: Producer | None,
        provenance: Provenance | None,
        device: torch.device | str,
        start: int = 0,
        into: KVCache | None = None,
        unless_slower: bool = False,
    ) -> Found:
        """`lookup`, with where a checkpoint would have served it better."""
        ids, target, buffer = token_tensor(tokens), kernels.usable_device(device), None
        start = _checked_start(start, ids)
        if into is not None:
            buffer, target, dtype = Buffer.lent(into, start, len(ids)), into.device, dtype or into.dtype
        match = self._match(ids, dtype, producer, provenance)
        match = self._finder.unless_slower(match, start) if unless_slower else match
        found = self._finder.restore(match, target, start, buffer)
        if producer is None and self._knows_no_model():
            presumption.mark(found.cache)
        return found

    def extend(self, tokens: Tokens, rows: KVCache, snapshots: Sequence[Snapshot], *, continues: bool) -> Saved:
        """`put`, given only the last rows, as `rows_only` leaves them. Raises `Gap` if the store lacks earlier ones.

        Args:
            continues: Whether an earlier part of the same turn has been written.
        """
        return self._put(token_tensor(tokens), encoder_of(self.codec).adopt(rows), snapshots, continues=continues)

    def set_prefill_rate(self, rate: float) -> None:
        self._speeds.given_rate = rate

    def note_prefill(self, producer: Producer, start: int, stop: int, seconds: float) -> None:
        """Tell the store how long the engine took to compute these positions."""
        self._speeds.note_prefill(root_id(self.namespace, producer, "exact"), start, stop, seconds)

    def note_config(self, producer: Producer | None, config: Any) -> None:
        """Tell the store a model's config, or the path of its GGUF, for `auto` to fit with. None is any producer."""
        self._learner.configs[root_id(self.namespace, producer, "exact") if producer else None] = config

    def is_learning(self) -> bool:
        """Whether some process is fitting a profile for `auto`, or coding chunks again with one."""
        return any(lesson.lease > self._trie.clock() for lesson in lessons.every(self._storage.backend).values())

    def note_miss(self, asked: int) -> None:
        """Count a look-up that went no further than `match`."""
        self._upkeep.traffic.note_lookup(asked, 0)

    def usage(self) -> float:
        """The bytes that count against the cap, by the store's running count."""
        return self._upkeep.usage.read()[0]

    def knows(self, conversation: str) -> bool:
        self._settings.read()
        return bool(self._conversations.by_id([conversation], mends=False))

    def id_of(self, name: str) -> str:
        """Return the id of the conversation that `in_conversation(name)` writes."""
        return marks.id_of_name(self.namespace, name)

    def remove_all(self, conversations: Collection[str] | Tensor) -> int:
        """Do what `remove` does, for several ids at once, or for the conversations of some tokens."""
        tokens = self._conversations.remove(self._locate(conversations)) if self._prepare_to_change() else 0
        self._storage.backend.scrub()
        self._storage.purge_tiers()
        return tokens

    def needed_profiles(self) -> set[str | None]:
        self._settings.read()
        return needed_profiles(self._parts)

    def prepare(self) -> float:
        """Create the store if need be, and return its cap. Raises `StoreError` if it cannot be written."""
        return self._prepare_to_write().max_bytes

    def check_shareable(self) -> None:
        if scheme_of(self._locations[-1]) == "memory":
            raise UsageError("A memory:// store cannot leave its process. Use a folder, or a redis:// or s3:// URL.")

    def in_namespace(self, namespace: str) -> "Store":
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def with_codec(self, codec: Codec) -> "Store":
        """Another handle on the same chunks, which writes with `codec`."""
        other = copy.copy(self)
        other.codec = codec
        return other

    def match(self, tokens: Tokens, producer: Producer, provenance: Provenance | None = None) -> Match:
        """What `get` should return, from the index alone."""
        return self._match(tokens, None, producer, provenance)

    def match_only(self, tokens: Tokens, producer: Producer, provenance: Provenance) -> Match:
        """`match`, among caches of just this provenance."""
        return self._finder.match([self._listed(producer, provenance)], token_tensor(tokens))

    def matched(self, tokens: Tokens, producer: Producer, provenance: Provenance | None = None) -> int:
        """How many tokens `get` should return, from the index alone."""
        return length_of(self._match(tokens, None, producer, provenance).path)

    def get_frames(
        self, tokens: Tokens, producer: Producer | None, provenance: Provenance | None
    ) -> Iterator[tuple[Frame, int]]:
        """The frames of the longest prefix, undecoded, each with the position where the path leaves it."""
        return self._finder.frames(self._match(tokens, None, producer, provenance))

    def put_frames(
        self,
        tokens: Tensor,
        contents: Contents,
        needed: Sequence[str | None],
        frames_from: Callable[[int], Iterator[bytes]],
        snapshots: Sequence[Snapshot] = (),
    ) -> Saved:
        """`put`, for chunks that are coded already and stand alone. `needed` is their profiles."""

        def run(write: Write) -> Saved:
            saving = Checkpoints(Codec("fast"), snapshots, self._max_checkpoints) if snapshots else None
            return write.run(
                tokens, contents, needed, lambda path: map(Coded, frames_from(length_of(path))), None, saving
            )

        producer = contents.producer or self._producer(FORMATS[contents.dtype].dtype, len(tokens))
        return self._write(tokens, producer, contents.provenance, run)

    def _prepare_to_write(self, *, with_choices: bool = True) -> Settings:
        """Save the settings, and upgrade the store if an earlier release wrote it."""
        if not (settings := self._settings.save(with_choices=with_choices)).upgraded:
            reconcile(self._trie, self._trie.survey())
            settings = self._settings.save(with_choices=with_choices, upgraded=True)
        return settings

    def _prepare_to_change(self) -> bool:
        """Get ready to change what is stored, without setting anything. Returns False if there is no store."""
        self.flush()
        backend = self._storage.backend
        if exists := backend.exists() or any(backend.scan(ENTRIES)):
            self._prepare_to_write(with_choices=False)
        return exists

    def _write(
        self,
        ids: Tensor,
        producer: Producer,
        provenance: Provenance,
        run: Callable[[Write], Saved],
        replaces: str | None = None,
    ) -> Saved:
        listed, tokens = self._listed(producer, provenance), token_bytes(ids)
        mark = marks.named(self.namespace, self._name, tokens) if self._name else marks.unnamed(listed.root, tokens)

        def write() -> Saved:
            begun = Write(self._parts, self._prepare_to_write(), listed.root)
            begun.marking = Marking(self._trie, listed.root, mark, replaces)
            saved = run(begun)
            if saved.new_tokens and not begun.settled:
                catalogue.add(self._storage.backend, listed)
            self._conversations.remove_replaced(begun.marking)
            tidying.after_write(self._parts, self._learner.current(listed.root), begun)
            return saved

        try:
            return write()
        except DamagedIndex:
            self._storage.backend.repair()
        return write()

    def _age(self, settings: Settings, excess: float) -> None:
        Ageing(self.codec, self._parts, settings, self._ladder_codecs).run(excess)

    def _match(
        self, tokens: Tokens, dtype: torch.dtype | None, producer: Producer | None, provenance: Provenance | None
    ) -> Match:
        ids, order, accepted = token_tensor(tokens), get_args(Provenance), provenance or self.codec.rung.provenance
        if accepted not in order:
            raise UsageError(f"There is no provenance {accepted!r}. Choose one of {', '.join(order)}.")
        provenances, dtype = order[: order.index(accepted) + 1], dtype or self.codec.dtype
        is_unnamed = producer is None and self._knows_no_model()
        model = self._presumption.model(self.namespace) if is_unnamed else None

        def match(kinds: Iterable[torch.dtype]) -> Match:
            asked = self._asked(len(ids), kinds, producer, provenances)
            if model:
                its = [x._replace(producer=Producer(model.name, model.identity, x.producer.dtype)) for x in asked]
                asked = [*its, *asked]
            return self._finder.match(asked, ids)

        if producer or dtype:
            return match([dtype] if dtype else [])
        found = match(self._served_dtypes())
        if found.shared or not found.again or encoder_of(self.codec).loader.model:
            return found
        # Without a model the reader's dtype is unknown, so tokens that were put only in FP8 come back in that.
        return match(FORMAT_OF)

    def _knows_no_model(self) -> bool:
        return not encoder_of(self.codec).loader.model and not self.codec.producer(torch.float32, 0)

    def _snapshots(self, cache: KVCache, checkpoints: Sequence[KVCache | Snapshot]) -> list[Snapshot]:
        if not isinstance(checkpoints, Iterable):
            raise UsageError("`checkpoints` is a list of caches. Write put(kv, [earlier]).")
        snapshots = [each if isinstance(each, Snapshot) else Snapshot.of(each) for each in checkpoints]
        for snapshot in snapshots:
            theirs, ours, made = snapshot.cache, cache, encoder_of(self.codec).producer_of(snapshot.cache)
            if (
                not torch.equal(snapshot.tokens, cache.tokens[: len(snapshot.tokens)])
                or (theirs.shapes, theirs.dtype, theirs.states.keys()) != (ours.shapes, ours.dtype, ours.states.keys())
                or worst(theirs.provenance, ours.provenance) != ours.provenance
                or (made and ours.producer and not made.same_as(ours.producer))
            ):
                raise CacheError("A checkpoint is not an earlier point of this cache. Take it from the same run.")
        return snapshots

    def _adopt(self, kv: KVCache) -> KVCache:
        cache = encoder_of(self.codec).adopt(kv)
        if cache.start:
            raise CacheError(f"This cache starts at position {cache.start}. Put it with all the tokens before that.")
        if is_unchecked(kv.producer) and not encoder_of(self.codec).loader.model:
            checking.check_against_stored(cache, functools.partial(self.get, dtype=cache.dtype))
        self._presumption.note_put(self.namespace, cache.producer)
        return cache

    def _producer(self, dtype: torch.dtype, length: int) -> Producer:
        if dtype not in FORMAT_OF:
            raise UsageError(f"No cache is {dtype}. Choose one of {', '.join(map(str, FORMAT_OF))}.")
        return self.codec.producer(dtype, length) or Producer("", "", FORMAT_OF[dtype].name)

    def _asked(
        self, length: int, kinds: Iterable[torch.dtype], producer: Producer | None, provenances: Sequence[Provenance]
    ) -> list[Listed]:
        """Return what to look under: `producer`, or without one the codec's model in each of these dtypes."""
        producers = [producer] if producer else [self._producer(each, length) for each in kinds]
        return [self._listed(*pair) for pair in itertools.product(producers, provenances)]

    def _listed(self, producer: Producer, provenance: Provenance) -> Listed:
        return Listed(self.namespace, producer, provenance, adapters.names_of(producer.identity))

    def _roots(self, ids: Tensor, *, of_every_model: bool) -> list[str]:
        """Return the roots of the codec's model, and if asked, those of the namespace's other models too."""
        own = [each.root for each in self._asked(len(ids), FORMAT_OF, None, get_args(Provenance))]
        others = self._conversations.roots_in(self.namespace, token_bytes(ids)) if of_every_model else []
        return list(dict.fromkeys([*own, *others]))

    def _locate(self, wanted: Collection[str] | Tensor) -> list[Located]:
        """Find the conversations and pins that have these ids, or these tokens."""
        if isinstance(wanted, Tensor):
            return self._conversations.by_tokens(self._roots(wanted, of_every_model=True), token_bytes(wanted))
        return self._conversations.by_id(wanted)
