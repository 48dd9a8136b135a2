"""One prompt's way through `generate`: restored, prefilled up to its last token, and saved with its reply."""

import time
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from kvdelta.cache import KVCache, Provenance, transformers
from kvdelta.cache.identity import ModelInfo
from kvdelta.cache.kvcache import NOT_FINITE
from kvdelta.codec import checking
from kvdelta.engines.transformers.compressed_cache import PREFILL_TOKENS, CompressedCache
from kvdelta.errors import CacheError, KVDeltaError, StoreWarning
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import continuation, prefill
from kvdelta.store import Store, engine_of
from kvdelta.store.snapshots import Snapshot
from kvdelta.store.write import Saved

_TEMPLATE_TOKENS = 32  # A chat template adds at most about this many after the last message, to open the reply.
# A model that takes one token at a time resumes if no more than this many follow, or a sixteenth of the prompt.
_SINGLE_STEPS = 128
_PREFILLED_ANEW = "this model goes on from a state one token at a time, and a new prefill was quicker"


def text_ends(ids: Tensor, end_tokens: Collection[int]) -> list[int]:
    """Where the last message ends, if a token that ends a turn says so. The next prompt will agree up to there."""
    last = range(len(ids) - 1, max(len(ids) - 1 - _TEMPLATE_TOKENS, -1), -1)
    return next(([position + 1] for position in last if int(ids[position]) in end_tokens), [])


class Prompt:
    def __init__(self, model: Any, info: ModelInfo, store: Store, ids: Tensor, padding: int) -> None:
        self._model, self._store, self.ids, self.padding = model, store, ids, padding
        self.producer = info.producer(FORMAT_OF[model.dtype].name, len(ids))
        self._storable = not self.producer.rope.startswith("dynamic")
        self._last_changes_regime = info.producer(self.producer.dtype, len(ids) - 1) != self.producer
        self.cache: Any = None
        self.reused = 0
        self.reason: str | None = "the prompt is past the threshold of a dynamic RoPE, where each length has other keys"
        self._origin: dict[str, Any] = {}
        self._snapshots: list[Snapshot] = []

    # The last token always runs apart, so that a prompt gets the same logits whether the rest was restored or not.
    # That is impossible only where the last token is what takes the prompt into another RoPE regime.

    def prepare_compressed(
        self, provenance: Provenance | None, chunk: int | None, whole: bool, ends: Sequence[int]
    ) -> None:
        self.cache, wanted = CompressedCache(self._store.codec, self._model, whole_windows=whole), self.ids[:-1]
        if self._storable:
            self.reused = (
                0 if self._last_changes_regime else self.cache.load(self._store, wanted, provenance=provenance)
            )
            short = self.reused < len(wanted)
            self.reason = f"the store has only {self.reused:,} tokens that can stay compressed" if short else None
        if self.producer.rope:
            self._run(self.reused, len(wanted), None)
            return
        if self._is_too_far(self.reused, len(wanted)):
            self.cache.reset()
            self.reused, self.reason = 0, _PREFILLED_ANEW
        for position in sorted({*(ends if self.cache.needs_checkpoints else ()), len(wanted)}):
            if self.reused <= position <= len(wanted):
                self.cache.prefill(wanted[:position], chunk or PREFILL_TOKENS)
                self.cache.checkpoint()

    def prepare(self, provenance: Provenance | None, chunk: int | None, whole: bool, ends: Sequence[int]) -> None:
        """`whole` keeps sliding layers whole. `ends` are positions that want a checkpoint, besides the last."""
        self.cache, last, branch = prefill.new_cache(self._model, whole=whole), len(self.ids) - 1, None
        if self._storable:
            chooses = bool(self._store.codec.rung.method.learns)
            engine = engine_of(self._store)
            match = engine.match(self.ids[:-1], self.producer, provenance)
            found, self.reason = engine.restore(match, self._model.device, unless_slower=chooses)
            branch = match.branch
            if found and not self._is_sound(found):
                self._storable, self.reason = False, checking.OTHER_ROWS  # New rows would go on top of those.
            elif found:
                self.cache, self.reused = prefill.resumed_cache(found), len(found)
                self._origin = self.cache.origin
            del found
        if not (self._storable and transformers.takes_checkpoints(self.cache)) or self._last_changes_regime:
            self._run(self.reused, last, chunk)
            return
        # A pass that stops early would fall in a shorter RoPE regime.
        wanted = {last} if self.producer.rope else {*ends, branch or 0, last}
        reached = self.reused
        for position in sorted(each for each in wanted if max(self.reused, 1) <= each <= last):
            self._run(reached, position, chunk)
            reached, kv = position, self.read(self.cache, self.ids[:position], None)
            self._snapshots.append(Snapshot.of(kv, branch=position == branch != last))

    def read(self, cache: Any, tokens: Tensor, sequence: int | None) -> KVCache:
        """This prompt's sequence in a batch, or the only one. `tokens` has no padding."""
        padding = 0 if sequence is None else self.padding
        kv = KVCache.from_layers(tokens, transformers.read_layers(cache, len(tokens) + padding, sequence, padding))
        vars(kv).update(self._origin, producer=self.producer)
        return kv

    def save(
        self, cache: Any, tokens: Tensor, sequence: int | None, kept: int, at_end: Snapshot | None, background: bool
    ) -> Saved | None:
        """`tokens` are all that `cache` has seen of this sequence. The first `kept` of them are saved."""
        if not self._storable or kept <= 0:
            return None
        try:
            if isinstance(cache, CompressedCache):
                cache.crop(kept - len(tokens))
                return cache.save(self._store)
            kv = self.read(cache, tokens, sequence).slice(0, kept)
            snapshots = [each for each in (*self._snapshots, at_end) if each and len(each.tokens) <= kept]
            new = kv.slice(min(self.reused, kept), kept)
            if not all(each.is_finite() for each in (new, *(each.cache for each in snapshots))):
                raise CacheError(NOT_FINITE)
            if not background:
                return self._store.put(kv, snapshots)
            self._store.put_later(kv, snapshots)
        except KVDeltaError as error:
            warnings.warn(f"The cache was not saved. {error}", StoreWarning, stacklevel=4)
        return None

    def _is_sound(self, found: KVCache) -> bool:
        """Whether a restored cache passes two quick checks, for what its key cannot show, such as a patched library.

        A row that is not finite spreads to the last token's. A short pass would fall in another RoPE regime.
        """
        ends_finite = found.slice(found.stop - 1, found.stop).is_finite()
        return ends_finite and (bool(self.producer.rope) or checking.starts_alike(self._model, found))

    def _is_too_far(self, start: int, stop: int) -> bool:
        is_long = bool(start) and stop - start > max(_SINGLE_STEPS, stop // 16)
        return is_long and not continuation.takes_several_tokens(self._model)

    def _run(self, start: int, stop: int, chunk: int | None) -> None:
        if start >= stop or self._last_changes_regime:
            return
        if not continuation.takes_several_tokens(self._model):
            chunk = 1 if start else None
            if self._is_too_far(start, stop):
                self.cache, self._origin, start, chunk = prefill.new_cache(self._model), {}, 0, None
                self.reused = 0
                self.reason = _PREFILLED_ANEW
        began = time.perf_counter()
        for piece in self.ids[start:stop].split(stop if self.producer.rope else chunk or stop):
            hidden = prefill.run(self._model, piece, self.cache)[0]
        if chunk != 1 and not isinstance(self.cache, CompressedCache):  # Those are slower than a plain prefill.
            hidden[0, -1, 0].item()  # Waits for a GPU.
            engine_of(self._store).note_prefill(self.producer, start, stop, time.perf_counter() - began)
