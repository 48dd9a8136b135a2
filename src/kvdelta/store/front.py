"""`Store`, the front through which programs use a store."""

import contextlib
import copy
import functools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from kvdelta import extras
from kvdelta.arrays import DType
from kvdelta.cache import KVCache, Producer, Provenance, Tokens, token_array
from kvdelta.codec import Codec
from kvdelta.errors import StoreError, UsageError, VersionError
from kvdelta.io import units
from kvdelta.io.files import StrPath
from kvdelta.io.progress import Progress
from kvdelta.predictors.rung import Rung
from kvdelta.store import profiles
from kvdelta.store.admin.copying import Copied
from kvdelta.store.admin.front import Admin
from kvdelta.store.admin.reports import Branch, Conversation, Stats
from kvdelta.store.auto import status
from kvdelta.store.auto.choice import Choice
from kvdelta.store.checkpoints import DEFAULT_LIMIT
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.conversations import Located
from kvdelta.store.costs import CostModels
from kvdelta.store.engine import EngineStore
from kvdelta.store.entry import token_bytes
from kvdelta.store.index.settings import SharedSettings
from kvdelta.store.maintenance import pins
from kvdelta.store.read import Lookup
from kvdelta.store.runtime import Runtime
from kvdelta.store.snapshots import Snapshot
from kvdelta.store.write import Saved

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)

Location = StrPath | Sequence[StrPath]


def _listed(location: Location) -> list[StrPath]:
    return [location] if isinstance(location, str | os.PathLike) else list(location)


class Store:
    """A store of compressed caches, found by their tokens, in which a shared prefix is kept once.

    Threads may share one, and it works in a forked child. When unpickled, it opens the same location again.

    Args:
        location: A folder, or a `memory://`, `redis://` or `s3://` URL. Or several, fastest first: the last is the
            store, and the others hold copies of its chunks, up to their own `?max_bytes=2GB`.
        codec: What codes new chunks: by default the rung `auto`. Chunks of every rung are read.
        max_bytes: The cap on chunks and index, in bytes or as "50GB": 10 GB at first.
        ttl: The time without use after which a conversation expires, in seconds or as "30d": `math.inf` at first.
        policy: "predictive" at first, or "lru".
        ladder: Rungs, such as `["draft", "linear@1", "replay"]`, that cold conversations go down before any is
            evicted: none at first. The first `put` or `gc` saves these four in the store. None keeps what is there.
        namespace: Caches in one namespace are never served to another.
        max_checkpoints: How many of its latest checkpoints a conversation keeps, besides its first, those that
            others share, and the end of its last reply. Those of its last write all stay.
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
        is_number = isinstance(prefill_rate, int | float) and not isinstance(prefill_rate, bool)
        if prefill_rate is not None and not (is_number and 0 < prefill_rate < math.inf):
            raise UsageError(f"prefill_rate is {prefill_rate!r}. Give a positive number of tokens per second.")
        self.namespace = namespace
        self._conversation: str | None = None  # The name of the conversation that this handle writes.
        self._sampled: int | None = None  # See `with_sampled`.
        pending = float(max_pending_bytes and units.size_setting("max_pending_bytes", max_pending_bytes))
        storage = ChunkStorage(_listed(location))
        settings = SharedSettings(storage.backend, max_bytes, ttl, policy, ladder)
        codec = codec or Codec("auto")
        self._runtime = Runtime(codec, storage, settings, CostModels(prefill_rate), pending, max_checkpoints)

    @property
    def codec(self) -> Codec:
        """The codec that codes new chunks. Setting it waits for the writes that are pending."""
        return self._runtime.codec

    @codec.setter
    def codec(self, codec: Codec) -> None:
        if not isinstance(codec, Codec):
            raise UsageError(f"The codec is {codec!r}. Give a Codec, such as Codec('fast').")
        self.flush()
        self._runtime = self._runtime.reopened(codec)

    def __copy__(self) -> "Store":
        """Return another handle on the same store."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        runtime = self._runtime
        runtime.storage.check_shareable()
        options = {"namespace": self.namespace, "prefill_rate": runtime.costs.given_rate, **runtime.settings.unsaved}
        options |= {"max_pending_bytes": runtime.max_pending_bytes, "max_checkpoints": runtime.max_checkpoints}
        arguments = runtime.storage.locations, self.codec
        return functools.partial(type(self), **options), arguments, {"_conversation": self._conversation}

    @classmethod
    def for_model(
        cls,
        location: Location,
        model: Any,
        predictor: str = "auto",
        *,
        small_model: StrPath | None = None,
        **options: Any,
    ) -> "Store":
        """Open a store with a codec for `model`, which is a name or a loaded model.

        A host that lacks the rung's profile takes the store's copy instead of calibrating.

        `predictor` may be any rung, such as "draft:128" or "linear@1.5".
        """
        with extras.needed("A store for a model"):
            from kvdelta.models.model import Model

        source, rung = Model.of(model), Rung.parse(predictor)
        with contextlib.closing(ChunkStorage(_listed(location))) as storage:
            try:
                profiles.obtain_default(storage.backend, source.info.identity, rung.fit or "")
            except (StoreError, VersionError) as error:
                _log.info("The store's profiles could not be read: %s", error)
        return cls(location, Codec.on_rung(source, rung, small_model=small_model), **options)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, kv: KVCache, checkpoints: Sequence[KVCache | Snapshot] = (), *, replaces: str | None = None) -> Saved:
        """Code and write the tokens that the store lacks. Where it has the tokens already, its own rows stand.

        A cache with a recurrent state or a wrapped window can be resumed only at checkpoints. Its end is one.

        Args:
            checkpoints: The caches of earlier points in the same sequence, to resume at those too.
            replaces: The `id` that an earlier `put` of this conversation returned. Give it where this cache does not
                extend that one, because its reply was rendered differently. What was only that one's is removed.
        """
        return engine_of(self).put(kv, checkpoints, replaces)

    def put_later(
        self, kv: KVCache, checkpoints: Sequence[KVCache | Snapshot] = (), *, replaces: str | None = None
    ) -> "Future[Saved]":
        """Copy a cache, and `put` it in the background. A failure is a warning as well as the future's exception."""
        return engine_of(self).put_later(kv, checkpoints, replaces)

    def in_conversation(self, name: str) -> "Store":
        """Return a handle on the same store, whose writes are all turns of the conversation of this name.

        Each replaces the one before under the same model, whatever its tokens, and no other write moves its end.
        Its id is the same in every turn. Give a name that no other user of the namespace has.
        """
        if not isinstance(name, str) or not name:
            raise UsageError(f"A conversation's name is {name!r}. Give a string that is not empty.")
        other = copy.copy(self)
        other._conversation = name
        return other

    def in_namespace(self, namespace: str) -> "Store":
        """Return a handle on the same store, which reads and writes in another namespace."""
        if not isinstance(namespace, str):
            raise UsageError(f"The namespace is {namespace!r}. Give a string.")
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def with_codec(self, codec: Codec) -> "Store":
        """Return a handle on the same store, which writes with another codec."""
        other = copy.copy(self)
        other.codec = codec
        return other

    def flush(self) -> None:
        """Wait for every `put_later`, and for the eviction and merging that go on in the background."""
        self._runtime.flush()

    def close(self) -> None:
        """Finish the pending writes, give up any fit, and close the connections."""
        self._runtime.close()

    def get(
        self,
        tokens: Tokens,
        *,
        dtype: "torch.dtype | DType | None" = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: "torch.device | str" = "cpu",
        start: int = 0,
        into: KVCache | None = None,
    ) -> KVCache | None:
        """Return the cache of the longest stored prefix of `tokens`, or None.

        Damage or an outage gives a shorter prefix, with a warning.

        Args:
            dtype: By default, that of `into`, or of the codec's loaded model. Otherwise whichever matches
                most, of those that are no narrower than the weights of the codec's model.
            producer: What the cache must come from, if not from the codec's model.
            provenance: The worst that is accepted: "exact", then "recomputed", then "lossy". By default, that of
                what the store's codec writes.
            device: Where the cache goes. On a CUDA device it is also decoded there.
            start: Only the rows from this position on. The result is None unless the prefix goes beyond it.
            into: A cache, on any device, whose tensors take the rows. The result is a view of them. It needs a row
                for each of `tokens` from `start` on, and those past the result's end may be overwritten too.
        """
        options: dict[str, Any] = {"dtype": dtype, "producer": producer, "provenance": provenance}
        return self.lookup(tokens, device=device, start=start, into=into, **options).cache

    def lookup(
        self,
        tokens: Tokens,
        *,
        dtype: "torch.dtype | DType | None" = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: "torch.device | str" = "cpu",
        start: int = 0,
        into: KVCache | None = None,
        unless_slower: bool = False,
    ) -> Lookup:
        """Return what `get` does, together with the reason if it holds fewer tokens than were asked for.

        Args:
            unless_slower: Restore nothing if earlier restores show that a prefill would be quicker.
        """
        engine = engine_of(self)
        if isinstance(into, KVCache):
            dtype = dtype or into.array_dtype
        match = engine.match(tokens, producer, provenance, dtype=dtype)
        return engine.restore(match, device, start, into, unless_slower=unless_slower)

    def stream(
        self,
        tokens: Tokens,
        *,
        dtype: "torch.dtype | DType | None" = None,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        device: "torch.device | str" = "cpu",
        start: int = 0,
    ) -> Iterator[KVCache]:
        """Yield what `get` returns in consecutive pieces of up to 256 tokens. Copy each before asking for the next.

        Where a model needs a checkpoint, that follows as the last piece, with the windows and states at its end.
        Such a model can go on only from there, and not at all if no checkpoint comes.
        """
        engine = engine_of(self)
        return engine.stream(engine.match(tokens, producer, provenance, dtype=dtype), device, start)

    def remove(self, conversation: Tokens | str) -> int:
        """Erase the tokens and cache that are a conversation's alone, and return how many tokens that was.

        It raises `StoreError`, and says what is left, if it cannot erase all of those, in the tiers too.

        Args:
            conversation: Its id (the first 8 or more characters), or all its tokens. Those are looked for under every
                model, adapter and dtype of the namespace.
        """
        return admin_of(self).erase(self._locate(conversation))

    def pin(self, conversation: Tokens | str) -> int:
        """Keep what the store has of these tokens from eviction, ageing and expiry. Returns how many tokens that is.

        Args:
            conversation: An id, or any tokens. Those are looked for under the codec's model, or if it has none, under
                every model of the namespace.
        """
        runtime = self._runtime
        if isinstance(conversation, str):
            return runtime.conversations.pin(self._locate(conversation), runtime.settings.last.max_bytes)
        ids = token_array(conversation)
        if not runtime.prepare_to_change():
            return 0
        roots = engine_of(self).roots_for(ids, of_every_model=not runtime.model)
        return max(pins.pin(runtime.trie, root, token_bytes(ids), runtime.settings.last.max_bytes) for root in roots)

    def unpin(self, conversation: Tokens | str) -> int:
        """Undo the `pin` of this id or of just these tokens, and no other. Returns its length, or 0."""
        return self._runtime.conversations.unpin(self._locate(conversation))

    def clear(self) -> None:
        """Erase every conversation and pin of every namespace, and the store's profiles. Its settings stay.

        This machine's copies of the profiles that the store learnt go too.
        """
        admin_of(self).clear()
        self._runtime = self._runtime.reopened(self.codec)

    def copy_to(self, other: "Store", *, progress: bool = False) -> Copied:
        """Add every conversation, of every namespace, to another store. A new one also takes this one's settings."""
        return admin_of(self).copy_to(admin_of(other), Progress(progress))

    def stats(self) -> Stats:
        """Return the store's totals over all its namespaces."""
        return admin_of(self).stats()

    def conversations(self) -> list[Conversation]:
        """Return the conversations of every namespace, the most recently used first."""
        return admin_of(self).conversations()

    def branches(self, model: Any = None) -> list[Branch]:
        """Return the branches of the whole trie, each before its children. With a `model`, `d` is measured too."""
        return admin_of(self).branches(model)

    def learn(self) -> None:
        """Finish the learning that is due for the rung `auto`, instead of leaving it to the background."""
        if self._runtime.prepare_to_change():
            self._runtime.learner.catch_up()

    def choices(self) -> list[Choice]:
        """Return what `auto` last chose for each model in the store, with the measurements behind each choice."""
        self._runtime.settings.read()
        return [each.choice for each in status.every(self._runtime.backend).values() if each.choice]

    def gc(self, *, profiles: bool = False) -> int:
        """Apply the cap, the ladder and the expiry now, and remove what killed writers left.

        Returns the bytes freed.

        Args:
            profiles: Also remove the store's copies of the profiles that none of its chunks needs, and this
                machine's copies of those that the store learnt.
        """
        return admin_of(self).gc(with_profiles=profiles)

    def verify(self, *, repair: bool = False) -> list[str]:
        """Decode every conversation, and describe what is wrong.

        To `repair` is to rebuild a lost or damaged index and to remove the bad chunks. Chunks that only this machine
        or this release cannot read are described, and stay.
        """
        found = admin_of(self).inspect(mend_index=repair)
        if repair:
            admin_of(self).repair(found)
        return found.problems

    def _locate(self, conversation: Tokens | str) -> list[Located]:
        """Find a conversation that is about to be changed, by its id or its tokens."""
        wanted = [conversation] if isinstance(conversation, str) else token_array(conversation)
        return engine_of(self).locate(wanted) if self._runtime.prepare_to_change() else []


def engine_of(store: Store) -> EngineStore:
    """Return the interface that kvdelta's own engines use."""
    return EngineStore(store._runtime, store.namespace, store._conversation, store._sampled)


def with_sampled(store: Store, token: int) -> Store:
    """Return a handle for saving a reply whose last token was sampled and never run, so that `remove` knows it."""
    other = copy.copy(store)
    other._sampled = token
    return other


def admin_of(store: Store) -> Admin:
    """Return the interface that kvdelta's own commands use."""
    return Admin(store._runtime, store.namespace)
