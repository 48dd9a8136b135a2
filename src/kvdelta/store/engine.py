"""`EngineStore`, the interface through which kvdelta's own engines read and write a store. It may change."""

import contextlib
import copy
import functools
import itertools
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, get_args

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array, DType
from kvdelta.cache import KVCache, Producer, Provenance, Tokens, contents_of, identity, token_array, worst
from kvdelta.cache.agreement import check_against_stored
from kvdelta.cache.buffer import Buffer
from kvdelta.codec import Codec, encoder_of
from kvdelta.errors import CacheError, UsageError
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Frame
from kvdelta.kernels.elements import FORMAT_OF, FORMATS
from kvdelta.store.backends.base import DamagedIndex
from kvdelta.store.checkpoints import Checkpoints, Turn
from kvdelta.store.conversations import Located
from kvdelta.store.encoding import CacheSource
from kvdelta.store.entry import root_id, token_array_of, token_bytes
from kvdelta.store.index import catalogue, marks
from kvdelta.store.index.catalogue import Listed
from kvdelta.store.index.marking import Marking
from kvdelta.store.index.trie import length_of
from kvdelta.store.maintenance import scheduling
from kvdelta.store.pacing import Pace, PacedWrite
from kvdelta.store.read import Lookup, Match
from kvdelta.store.runtime import Runtime
from kvdelta.store.snapshots import Snapshot, needs_checkpoints, rows_only
from kvdelta.store.stored import Stored
from kvdelta.store.write import Coded, Saved, Write

_PROVENANCES: tuple[Provenance, ...] = get_args(Provenance)  # The best comes first.


def _checked_start(start: int, length: int) -> int:
    if not isinstance(start, numbers.Integral) or not 0 <= start <= length:
        raise UsageError(f"`start` is {start!r}. Give a position from 0 to {length:,}, the number of tokens.")
    return int(start)


def _cache_dtype(dtype: Any) -> DType:
    """Return a caller's dtype, which is torch's or NumPy's, as NumPy's."""
    with contextlib.suppress(TypeError):
        if (found := arrays.dtype_of(dtype)) in FORMAT_OF:
            return found
    raise UsageError(f"No cache is {dtype}. Choose one of {', '.join(map(str, FORMAT_OF))}.")


def _reply_from(length: int, rows_stop: int, snapshots: Sequence[Snapshot]) -> int | None:
    """Return where the prompt ends in a write of so many tokens, if its rows or its snapshots show a reply."""
    if rows_stop < length:
        return rows_stop
    in_prompt = [len(each.tokens) for each in snapshots if each.kind != "reply"]
    return max(in_prompt, default=None) if len(in_prompt) < len(snapshots) else None


class EngineStore:
    """One namespace of a store, as an engine sees it. Get one from `engine_of(store)`.

    There is one look-up, `match`, which reads only the index. Its result goes to `restore`, `stream` or `frames`.

    Args:
        conversation: The name of the conversation that every write belongs to, if there is one.
        sampled: The token that was sampled after the cache that is written, if the engine knows it.
    """

    def __init__(self, runtime: Runtime, namespace: str, conversation: str | None, sampled: int | None) -> None:
        self._runtime, self._codec = runtime, runtime.codec
        self._namespace, self._conversation, self._sampled = namespace, conversation, sampled

    def match(
        self,
        tokens: Tokens,
        producer: Producer | None = None,
        provenance: Provenance | None = None,
        *,
        dtype: Any = None,
        or_better: bool = True,
    ) -> Match:
        """Find the longest stored prefix of `tokens` that a model can resume from. See `Store.get` for the defaults.

        Args:
            or_better: Whether a cache of a better provenance than `provenance` is accepted too.
        """
        ids, accepted = token_array(tokens), provenance or self._codec.rung.provenance
        if accepted not in _PROVENANCES:
            raise UsageError(f"There is no provenance {accepted!r}. Choose one of {', '.join(_PROVENANCES)}.")
        provenances = _PROVENANCES[: _PROVENANCES.index(accepted) + 1] if or_better else (accepted,)
        runtime = self._runtime
        if producer:
            return runtime.finder.match(self._roots([producer], provenances), ids)
        is_presumed = not runtime.model and not self._codec.producer(FP32, 0)
        presumed = runtime.default_model.in_namespace(self._namespace) if is_presumed else None

        def match_in(dtypes: Iterable[DType]) -> Match:
            producers = [self._own_producer(each, len(ids)) for each in dtypes]
            if presumed:
                producers[:0] = [Producer(presumed.name, presumed.identity, each.dtype) for each in producers]
            return runtime.finder.match(self._roots(producers, provenances), ids)._replace(is_presumed=is_presumed)

        if dtype := dtype or self._codec.dtype:
            return match_in([_cache_dtype(dtype)])
        found = match_in(runtime.default_dtypes())
        if found.shared or not found.again or runtime.model:
            return found
        # Without a model the reader's dtype is unknown, so tokens that were put only in FP8 come back in that.
        return match_in(FORMAT_OF)

    def restore(
        self,
        match: Match,
        device: Any = "cpu",
        start: int = 0,
        into: KVCache | None = None,
        *,
        unless_slower: bool = False,
    ) -> Lookup:
        """Decode a match into one cache. The arguments are those of `Store.lookup`."""
        finder, start = self._runtime.finder, _checked_start(start, match.asked)
        target, buffer = arrays.device_of(device), None
        if into is not None:
            buffer, target = Buffer.lent(into, start, match.asked), into.array_device
        found = finder.restore(finder.unless_slower(match, start) if unless_slower else match, target, start, buffer)
        if match.is_presumed and found.cache and identity.names_a_model(found.cache.producer):
            # The cache then refuses to run under any other model.
            found.cache.producer = identity.PresumedProducer(**vars(found.cache.producer))
        return found

    def stream(self, match: Match, device: Any = "cpu", start: int = 0) -> Iterator[KVCache]:
        """Decode a match piece by piece, as `Store.stream` does."""
        return self._runtime.finder.stream(match, arrays.device_of(device), _checked_start(start, match.asked))

    def frames(self, match: Match) -> Iterator[tuple[Frame, int]]:
        """Fetch a match's frames without decoding them, each with the position where the prefix leaves it."""
        return self._runtime.finder.frames(match)

    def stored(self, tokens: Tokens, producer: Producer, provenance: Provenance) -> Stored:
        """Return what the store has of these tokens, where it would file a cache of this producer and provenance."""
        return self.match(tokens, producer, self._filed_as(provenance), or_better=False).stored

    def put(
        self,
        kv: KVCache,
        checkpoints: Sequence[KVCache | Snapshot] = (),
        replaces: str | None = None,
        *,
        reply_from: int | None = None,
    ) -> Saved:
        """Save a whole cache, as `Store.put` does.

        Args:
            reply_from: If the cache ends with a reply: the position of the last checkpoint in its prompt. A model that
                needs checkpoints is then saved only that far, unless the reply earns one.
        """
        if not isinstance(replaces, str | None):
            raise UsageError(f"`replaces` is a {type(replaces).__name__}. Give the `id` that an earlier put returned.")
        rows = cache = self._adopt(kv)
        snapshots = self._snapshots(cache, checkpoints)
        has_windows = any(layer.window for layer in cache.attention)
        # Windows that have not wrapped need a checkpoint too, since they may share a chunk with windows that have.
        if (cache.states or has_windows) and not self._codec.rung.method.recomputes:
            if needs_checkpoints(cache):
                rows = rows_only(cache)
                producer = self._producer_of(rows, len(rows))
                if reply_from and not self.keeps_reply(cache.ids, producer, rows.provenance, reply_from):
                    rows = rows.slice(0, reply_from)
            if len(rows) == len(cache) > 0 and cache.resumable():
                snapshots.append(Snapshot.of(cache, "reply" if reply_from else "prompt"))
        return self._put_rows(rows, snapshots, Turn(token_bytes(cache.ids), reply_from, [replaces] if replaces else ()))

    def keeps_reply(self, tokens: Array, producer: Producer, provenance: Provenance, reply_from: int) -> bool:
        """Whether the reply that ends these tokens earns a checkpoint, given that there is one at `reply_from`."""
        return self.stored(tokens, producer, provenance).keeps_reply(reply_from, len(tokens))

    def put_later(
        self,
        kv: KVCache,
        checkpoints: Sequence[KVCache | Snapshot] = (),
        replaces: str | None = None,
        *,
        reply_from: int | None = None,
    ) -> "Future[Saved]":
        cache, put = self._adopt(kv), functools.partial(self.put, replaces=replaces, reply_from=reply_from)
        return self._runtime.background.submit(put, cache, self._snapshots(cache, checkpoints))

    def extend(
        self,
        tokens: Tokens,
        rows: KVCache,
        snapshots: Sequence[Snapshot],
        *,
        continues: bool = False,
        replaces: str | Collection[str] | None = None,
        keeps: Collection[int] = (),
        reply_from: int | None = None,
        pace: Pace | None = None,
    ) -> Saved:
        """Save only a sequence's last rows, as `rows_only` leaves them. Raises `Gap` if the store lacks earlier ones.

        Args:
            tokens: The whole conversation's. The rows may stop before its reply, if that earns no checkpoint.
            continues: Whether an earlier part of the same turn has been written.
            replaces: The ids that the conversation's earlier turns have, or would have if they had been written.
            keeps: Positions at which a later prompt may part. The checkpoint that serves each is kept.
            reply_from: If the tokens end with a reply: where the prompt's last message ends. By default that is where
                the rows stop, if they stop early, or else at the checkpoint before one of the kind "reply".
            pace: Threads to code on, and a way to tell when to fall back to `fast`. See `recode_hurried`.
        """
        ids, replaced = token_array(tokens), [replaces] if isinstance(replaces, str) else replaces or ()
        turn = Turn(
            token_bytes(ids), reply_from or _reply_from(len(ids), rows.stop, snapshots), replaced, keeps, continues
        )
        return self._put_rows(encoder_of(self._codec).adopt(rows), snapshots, turn, pace)

    def recode_hurried(self) -> bool:
        """Move a few of the chunks that `extend` left on `fast` to the store's rung. Returns False if none was left."""
        return self._runtime.backlog.recode_next()

    def totals(self) -> tuple[float, float]:
        """Return the `stored_bytes` and `written_bytes` of `Store.stats` from running counts, which takes no scan."""
        upkeep = self._runtime.upkeep
        return upkeep.usage.read()[0], upkeep.traffic.read(self._runtime.trie.clock()).written_bytes

    def put_frames(
        self,
        tokens: Array,
        contents: Contents,
        profiles: Sequence[str | None],
        frames_from: Callable[[int], Iterator[bytes]],
        snapshots: Sequence[Snapshot] = (),
    ) -> Saved:
        """Save chunks that are coded already, with the given profiles, and that each decode by themselves.

        As in `extend`, the `contents` may stop before the `tokens` do.
        """
        is_lossy = contents.provenance == self._codec.rung.provenance == "lossy"
        codec = self._codec if snapshots and is_lossy else Codec("fast")
        turn = Turn(token_bytes(tokens), _reply_from(len(tokens), contents.stop, snapshots))

        def run(write: Write) -> Saved:
            saving, needed = self._checkpoints(codec, snapshots, contents, turn), [*profiles, codec.profile]
            ids = tokens[: contents.stop]
            return write.run(ids, contents, needed, lambda path: map(Coded, frames_from(length_of(path))), None, saving)

        producer = contents.producer or self._own_producer(FORMATS[contents.dtype].dtype, len(tokens))
        return self._write(turn, producer, contents.provenance, run)

    def prepare(self) -> float:
        """Create the store if need be, and return its cap. Raises `StoreError` if it cannot be written."""
        return self._runtime.prepare_to_write().max_bytes

    def check_shareable(self) -> None:
        """Raise `UsageError` unless another process can open the store."""
        self._runtime.storage.check_shareable()

    def set_prefill_rate(self, rate: float) -> None:
        self._runtime.costs.given_rate = rate

    def is_busy(self) -> bool:
        """Whether this process is fitting a profile, coding chunks again, merging or sweeping in the background."""
        return self._runtime.learner.is_busy or self._runtime.upkeep.worker.is_busy

    def note_prefill(self, producer: Producer, start: int, stop: int, seconds: float) -> None:
        """Tell the store how long the engine took to compute these positions."""
        self._runtime.costs.of(root_id(self._namespace, producer, "exact")).note_prefill(start, stop, seconds)

    def note_config(self, producer: Producer | None, config: Any) -> None:
        """Tell the store a model's config, or the path of its GGUF, for `auto` to fit with. None is any producer."""
        self._runtime.learner.configs[root_id(self._namespace, producer, "exact") if producer else None] = config

    def note_miss(self, asked: int) -> None:
        """Count a look-up of so many tokens whose match was not restored."""
        self._runtime.upkeep.traffic.note_lookup(asked, 0)

    def locate(self, wanted: Collection[str] | Array) -> list[Located]:
        """Find the conversations and pins that have these ids, or these tokens under any model of the namespace."""
        conversations = self._runtime.conversations
        if isinstance(wanted, np.ndarray):
            return conversations.by_tokens(self.roots_for(wanted, of_every_model=True), token_bytes(wanted))
        return conversations.by_id(wanted)

    def roots_for(self, ids: Array, *, of_every_model: bool) -> list[str]:
        """Return the roots of the codec's model, and if asked, those of the namespace's other models too."""
        own = self._roots([self._own_producer(each, len(ids)) for each in FORMAT_OF], _PROVENANCES)
        others = self._runtime.conversations.roots_in(self._namespace, token_bytes(ids)) if of_every_model else []
        return list(dict.fromkeys([*(each.root for each in own), *others]))

    def _put_rows(self, rows: KVCache, snapshots: Sequence[Snapshot], turn: Turn, pace: Pace | None = None) -> Saved:
        rung, learner, contents = self._codec.rung, self._runtime.learner, contents_of(rows)
        ids = token_array_of(turn.tokens)

        def run(write: Write) -> Saved:
            codec = learner.codec_for(write.root, rows) if rung.method.learns else self._codec
            paced = PacedWrite(pace, write.storage) if pace else None
            saving = self._checkpoints(
                paced.codec_now(codec) if paced and snapshots else codec, snapshots, contents, turn
            )
            source = CacheSource(codec, write, rows, paced)
            write.continues = turn.continues
            saved = write.run(ids[: rows.stop], contents, [codec.profile], source, rows, saving)
            if paced and paced.has_hurried:  # The learner is not told, since it would take their size for drift.
                self._runtime.backlog.add(write.root)
            elif rung.method.learns and saved.new_tokens and rows.attention:
                learner.note(write.root, codec, write.added)
            return saved

        return self._write(turn, self._producer_of(rows, len(ids)), self._filed_as(rows.provenance), run)

    def _checkpoints(
        self, codec: Codec, snapshots: Sequence[Snapshot], rows: Contents, turn: Turn
    ) -> Checkpoints | None:
        """Return what saves a write's checkpoints and notes its reply, or None if it has neither."""
        if not snapshots and not turn.reply_from:
            return None
        own = [each._replace(cache=copy.copy(each.cache)) for each in snapshots]
        for each in own:  # They have been checked against the rows, and cannot be checked against a model.
            each.cache.producer = rows.producer
        return Checkpoints(codec, own, self._runtime.max_checkpoints, turn)

    def _filed_as(self, provenance: Provenance) -> Provenance:
        """Return the provenance of the root that a cache of this provenance is written under."""
        return provenance if self._codec.rung.provenance == "exact" else self._codec.rung.provenance

    def _producer_of(self, rows: KVCache, length: int) -> Producer:
        return rows.producer or self._own_producer(rows.array_dtype, length)

    def _write(self, turn: Turn, producer: Producer, provenance: Provenance, run: Callable[[Write], Saved]) -> Saved:
        """Call `run` with a write that records its conversation. A damaged index is rebuilt, and it is called again."""
        runtime, name, tokens = self._runtime, self._conversation, turn.tokens
        (listed,) = self._roots([producer], [provenance])
        mark = marks.named(self._namespace, name, tokens) if name else marks.unnamed(listed.root, tokens)

        def attempt() -> Saved:
            write = Write(runtime.parts, runtime.prepare_to_write(), listed.root)
            write.marking = Marking(
                runtime.trie, listed.root, mark.with_sampled(self._sampled), turn.replaces, reply_from=turn.reply_from
            )
            saved = run(write)
            if saved.new_tokens and not write.settled:
                catalogue.add(runtime.backend, listed)
            runtime.conversations.remove_replaced(write.marking, self._namespace)
            if any(entry.windows for entry, _ in write.path):
                path = runtime.trie.match(listed.root, write.tokens)
                runtime.upkeep.drop_unneeded_windows([entry for entry, _ in path])
            scheduling.after_write(runtime.parts, runtime.learner.current(listed.root), write)
            return saved

        try:
            return attempt()
        except DamagedIndex:
            runtime.backend.repair()
        return attempt()

    def _snapshots(self, cache: KVCache, checkpoints: Sequence[KVCache | Snapshot]) -> list[Snapshot]:
        """Return the caller's checkpoints as snapshots, after checking that each is an earlier point of the cache."""
        if not isinstance(checkpoints, Iterable):
            raise UsageError("`checkpoints` is a list of caches. Write put(kv, [earlier]).")
        snapshots = [each if isinstance(each, Snapshot) else Snapshot.of(each) for each in checkpoints]
        for snapshot in snapshots:
            early, made = snapshot.cache, encoder_of(self._codec).producer_of(snapshot.cache)
            if (
                not np.array_equal(snapshot.tokens, cache.ids[: len(snapshot.tokens)])
                or (early.shapes, early.array_dtype, early.states.keys())
                != (cache.shapes, cache.array_dtype, cache.states.keys())
                or worst(early.provenance, cache.provenance) != cache.provenance
                or (made and cache.producer and not made.same_as(cache.producer))
            ):
                raise CacheError("A checkpoint is not an earlier point of this cache. Take it from the same run.")
        return snapshots

    def _adopt(self, kv: KVCache) -> KVCache:
        """Return a whole cache with its producer filled in, or raise if it may not be stored."""
        self._codec.rung.check_writes_frames()
        cache = encoder_of(self._codec).adopt(kv)
        if cache.start:
            raise CacheError(f"This cache starts at position {cache.start}. Put it with all the tokens before that.")
        if identity.is_unchecked(kv.producer) and not self._runtime.model:

            def get(tokens: Array) -> KVCache | None:
                return self.restore(self.match(tokens, dtype=cache.array_dtype)).cache

            check_against_stored(cache, get)
        self._runtime.default_model.note_put(self._namespace, cache.producer)
        return cache

    def _own_producer(self, dtype: DType, length: int) -> Producer:
        """Return the producer of the codec's model, or an anonymous one if the codec has none."""
        return self._codec.producer(dtype, length) or Producer("", "", FORMAT_OF[dtype].name)

    def _roots(self, producers: Sequence[Producer], provenances: Sequence[Provenance]) -> list[Listed]:
        return [
            Listed(self._namespace, producer, provenance, identity.ACTIVE_ADAPTERS.get(producer.identity))
            for producer, provenance in itertools.product(producers, provenances)
        ]
