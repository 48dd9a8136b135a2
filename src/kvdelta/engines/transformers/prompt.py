"""One prompt of `generate`: restored, prefilled up to its last token, and then saved with its reply."""

import time
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from kvdelta import arrays
from kvdelta.cache import KVCache, Provenance, transformers
from kvdelta.cache.identity import ModelInfo
from kvdelta.cache.kvcache import NOT_FINITE
from kvdelta.engines.message_ends import OPENING_TOKENS, first_message_end, last_message_end
from kvdelta.engines.transformers.compressed_cache import PREFILL_TOKENS, CompressedCache
from kvdelta.errors import CacheError, KVDeltaError, StoreWarning
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import checking, continuation, prefill
from kvdelta.store import Store, engine_of, with_sampled
from kvdelta.store.snapshots import Kind, Snapshot
from kvdelta.store.write import Saved

# A model that takes one token at a time resumes if no more than this many follow, or a sixteenth of the prompt.
_MOST_SINGLE_STEPS = 128
_PREFILLED_ANEW = "this model goes on from a state one token at a time, and a new prefill was quicker"


def message_ends(ids: Tensor, end_tokens: Collection[int]) -> list[int]:
    """Return the positions after the first message and after the last, where those can be found."""
    prompt = ids.tolist()
    return sorted({first_message_end(prompt, end_tokens), last_message_end(prompt, end_tokens)} - {0})


class Prompt:
    """Prepares a cache for a prompt, and saves it afterwards.

    The prompt's last token is left for `model.generate` to run in a pass of its own, so that the logits are the same
    whether the rest was restored or not. The exception is a last token that takes the prompt into another RoPE regime:
    then the whole prompt must run in one pass.
    """

    def __init__(self, model: Any, info: ModelInfo, store: Store, ids: Tensor, padding: int) -> None:
        self._model, self._store, self.ids, self.padding = model, store, ids, padding
        self.producer = info.producer(FORMAT_OF[arrays.dtype_of(model.dtype)].name, len(ids))
        self._storable = not self.producer.rope.startswith("dynamic")
        self._last_changes_regime = info.producer(self.producer.dtype, len(ids) - 1) != self.producer
        self.cache: Any = None
        self.reused = 0
        self.reason: str | None = "the prompt is past the threshold of a dynamic RoPE, where each length has other keys"
        self._origin: dict[str, Any] = {}  # The attributes of the restored `KVCache` that say where its rows came from.
        self._snapshots: list[Snapshot] = []
        self._last_checkpoint: int | None = None  # The last position that the next prompt is taken to share.

    def prepare_compressed(
        self, provenance: Provenance | None, chunk: int | None, whole: bool, ends: Sequence[int]
    ) -> None:
        """Like `prepare`, but fill a `CompressedCache`."""
        self.cache, wanted = CompressedCache(self._store.codec, self._model, whole_windows=whole), self.ids[:-1]
        if self._storable:
            if not self._last_changes_regime:
                self.reused = self.cache.load(self._store, wanted, provenance=provenance)
            short = self.reused < len(wanted)
            self.reason = f"the store has only {self.reused:,} tokens that can stay compressed" if short else None
        if self.producer.rope:
            self._prefill(self.reused, len(wanted), None)
            return
        if self._new_prefill_is_quicker(self.reused, len(wanted)):
            self.cache.reset()
            self.reused, self.reason = 0, _PREFILLED_ANEW
        for position, kind in self._wanted(ends, None).items() if self.cache.needs_checkpoints else ():
            self.cache.prefill(wanted[:position], chunk or PREFILL_TOKENS)
            self.cache.checkpoint(kind)
            self._last_checkpoint = position
        self.cache.prefill(wanted, chunk or PREFILL_TOKENS)

    def prepare(self, provenance: Provenance | None, chunk: int | None, whole: bool, ends: Sequence[int]) -> None:
        """Fill `cache` with all but the prompt's last token, from the store as far as it can.

        The rest is prefilled `chunk` tokens at a time. With `whole`, sliding layers keep every row. Windows and states
        are copied for a checkpoint at each of `ends`, and before the last token if none of those is near it.
        """
        self.cache, last, branch = prefill.new_cache(self._model, whole=whole), len(self.ids) - 1, None
        if self._storable:
            chooses = bool(self._store.codec.rung.method.learns)
            engine = engine_of(self._store)
            match = engine.match(self.ids[:-1], self.producer, provenance)
            found, self.reason = engine.restore(match, self._model.device, unless_slower=chooses)
            branch = match.branch
            if found and not self._passes_checks(found):
                self._storable, self.reason = False, checking.OTHER_ROWS  # A save would add to the wrong rows.
            elif found:
                self.cache, self.reused = prefill.resumed_cache(found), len(found)
                self._origin = self.cache.origin
            del found
        if not (self._storable and transformers.takes_checkpoints(self.cache)) or self._last_changes_regime:
            self._prefill(self.reused, last, chunk)
            return
        # Past a RoPE's threshold the prefill cannot pause, since a shorter pass would fall in another regime.
        reached = self.reused
        for position, kind in (self._wanted((), None) if self.producer.rope else self._wanted(ends, branch)).items():
            self._prefill(reached, position, chunk)
            self._snapshots.append(Snapshot.of(self.read(self.cache, self.ids[:position], None), kind))
            reached = self._last_checkpoint = position
        self._prefill(reached, last, chunk)

    def _wanted(self, ends: Sequence[int], branch: int | None) -> dict[int, Kind]:
        """Return the kind of each checkpoint that the prefill passes, by rising position.

        The first of several `ends` is taken for that of a system prompt, and `branch` is where other prompts part.
        """
        last = len(self.ids) - 1
        ahead = sorted(each for each in ends if max(self.reused, 1) <= each <= last)
        if last and not (ahead and ahead[-1] > len(self.ids) - OPENING_TOKENS):
            ahead.append(last)
        shared = [x for x in (min(ends, default=0), branch) if x and self.reused <= x < max(ahead, default=0)]
        return {each: "shared" if each in shared else "prompt" for each in sorted({*ahead, *shared})}

    def read(self, cache: Any, tokens: Tensor, sequence: int | None) -> KVCache:
        """Return this prompt's part of a transformers cache.

        `sequence` is its index in a batch; `tokens` has no padding.
        """
        padding = 0 if sequence is None else self.padding
        kv = KVCache.from_layers(tokens, transformers.read_layers(cache, len(tokens) + padding, sequence, padding))
        vars(kv).update(self._origin, producer=self.producer)
        return kv

    def save(
        self,
        cache: Any,
        row: Tensor,
        length: int,
        sequence: int | None,
        kept: int,
        at_end: Snapshot | None,
        background: bool,
    ) -> Saved | None:
        """Save the first `kept` tokens of a sequence, `row`, of which `cache` holds `length`. Warn if that fails.

        `at_end` is a checkpoint from the end of the reply, if the rest of the batch went on after that.
        """
        if not self._storable or kept <= 0:
            return None
        tokens, store = row[:length], with_sampled(self._store, int(row[kept])) if kept < len(row) else self._store
        reply_from = self._last_checkpoint if kept > len(self.ids) else None
        try:
            if isinstance(cache, CompressedCache):
                cache.crop(kept - len(tokens))
                return cache.save(store, reply_from=reply_from)
            kv = self.read(cache, tokens, sequence).slice(0, kept)
            snapshots = [each for each in (*self._snapshots, at_end) if each and len(each.tokens) <= kept]
            new = kv.slice(min(self.reused, kept), kept)
            if not all(each.is_finite() for each in (new, *(each.cache for each in snapshots))):
                raise CacheError(NOT_FINITE)
            if not background:
                return engine_of(store).put(kv, snapshots, reply_from=reply_from)
            engine_of(store).put_later(kv, snapshots, reply_from=reply_from)
        except KVDeltaError as error:
            warnings.warn(f"The cache was not saved. {error}", StoreWarning, stacklevel=4)
        return None

    def _passes_checks(self, found: KVCache) -> bool:
        """Whether a restored cache is free of faults that its key cannot show, such as a patch to transformers.

        A row that is not finite spreads to all later ones, so only the last is checked. The first rows are computed
        again, except past a RoPE's threshold, where a short pass would fall in another regime.
        """
        ends_finite = found.slice(found.stop - 1, found.stop).is_finite()
        return ends_finite and (bool(self.producer.rope) or checking.starts_alike(self._model, found))

    def _new_prefill_is_quicker(self, start: int, stop: int) -> bool:
        """Whether the model resumes only one token at a time, and too many tokens follow the restored ones."""
        is_long = bool(start) and stop - start > max(_MOST_SINGLE_STEPS, stop // 16)
        return is_long and not continuation.takes_several_tokens(self._model)

    def _prefill(self, start: int, stop: int, chunk: int | None) -> None:
        """Run the tokens from `start` to `stop`, and tell the store how long that took."""
        if start >= stop or self._last_changes_regime:
            return
        if not continuation.takes_several_tokens(self._model):
            chunk = 1 if start else None
            if self._new_prefill_is_quicker(start, stop):
                self.cache, self._origin, start, chunk = prefill.new_cache(self._model), {}, 0, None
                self.reused = 0
                self.reason = _PREFILLED_ANEW
        began = time.perf_counter()
        pass_tokens = chunk if chunk and not self.producer.rope else stop
        for piece in self.ids[start:stop].split(pass_tokens):
            hidden = prefill.run(self._model, piece, self.cache)[0]
        if chunk != 1 and not isinstance(self.cache, CompressedCache):  # Only a plain prefill's time counts.
            hidden[0, -1, 0].item()  # Reading an element waits for a GPU to finish.
            engine_of(self._store).note_prefill(self.producer, start, stop, time.perf_counter() - began)
