"""The scheduler's side of the vLLM connector: it follows requests, and decides which blocks to load.

It never waits for the store. Each engine step's decisions go to every rank's `worker` as a `Step`.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from kvdelta.cache import Producer, Provenance
from kvdelta.engines.vllm.groups import CacheGroup, pick
from kvdelta.engines.vllm.keys import Adapters, varied
from kvdelta.engines.vllm.lookups import Hit, Lookup, Lookups
from kvdelta.engines.vllm.messages import Report, Shard, Step, Transfer
from kvdelta.engines.vllm.reservations import Reservations
from kvdelta.engines.vllm.saving import Saving, StateBlock, Tracked, row_block
from kvdelta.engines.vllm.settings import Settings
from kvdelta.engines.vllm.timing import StepTimer
from kvdelta.store import Store
from kvdelta.store.costs import CostModel
from kvdelta.store.index.trie import cut

_log = logging.getLogger(__name__)

_LEAST_PATIENCE, _MOST_PATIENCE = 0.1, 10.0  # The seconds for which a request may wait for its look-up.
_UPDATED = (
    "The weights were updated while vLLM's cache held rows of the old ones, so kvdelta has stopped loading and saving. "
    "To go on, POST /reset_prefix_cache?reset_external=true."
)


@dataclass(frozen=True)
class Engine:
    """What the planner needs to know of vLLM."""

    manager: Any  # vLLM's `KVCacheManager`.
    groups: Sequence[CacheGroup]
    shards: Sequence[Shard]  # One for each rank.
    loads: bool = True
    saves: bool = True
    speculates: bool = False


@dataclass
class _Load:
    """A load that is under way."""

    hit: Hit
    start: int
    stop: int  # vLLM may take less than the hit.
    ranks: list[tuple[int, float]] = field(default_factory=list)  # (position reached, seconds) for each finished rank


class Planner:
    def __init__(self, engine: Engine, producer: Producer, settings: Settings) -> None:
        self._engine, self._producer, self._accepted = engine, producer, settings.provenance
        rung, order = settings.parsed_rung, get_args(Provenance)
        # Look up each provenance that may be loaded, and the one that saves are filed under.
        asked = list(dict.fromkeys([*order[: order.index(self._accepted) + 1], rung.provenance]))
        self._block, self._adapters = row_block(engine.groups), Adapters()
        self._lookups = Lookups(Store(settings.store, **settings.store_options()), asked, self._block)
        skips = bool(rung.method.learns) and engine.saves and not settings.wait_for_save
        self._costs, self._skips = CostModel(settings.prefill_rate), skips
        self._timer = StepTimer(self._costs, len(engine.shards))
        self.reservations = Reservations(engine.manager.block_pool, len(engine.shards))
        self._saving = Saving(engine.manager, engine.groups, self.reservations, rung, speculates=engine.speculates)
        # These three are by request id. An offer is a hit that vLLM has not yet allocated blocks for.
        self._requests: dict[str, Tracked] = {}
        self._offers: dict[str, Hit] = {}
        self._loading: dict[str, _Load] = {}
        self._step, self._counts = Step(), Counter[str]()
        self._resets, self._suspended = 0, False

    def track(self, request: Any) -> Tracked | None:
        """Start following a request, and start its look-up. Return None if it must bypass the store.

        It must if its tokens and known weights do not determine its cache (multimodal input, prompt embeddings, a
        session whose tokens vLLM may trim, or an unidentified LoRA adapter), or while the store is suspended.
        """
        if request.request_id not in self._requests:
            if self._suspended or request.mm_features or request.prompt_embeds is not None or request.resumable:
                return None
            adapter = request.lora_request and self._adapters.digest(request.lora_request)
            if request.lora_request and not adapter:
                return None
            producer = varied(self._producer, salt=request.cache_salt, adapter=adapter)
            self._requests[request.request_id] = Tracked(request, producer, self._look_up(request, producer))
        return self._requests[request.request_id]

    def match(self, request: Any, held: int) -> int | None:
        """Return how many tokens can be loaded after the `held` ones, or None for vLLM to ask again later."""
        self._offers.pop(request.request_id, None)
        if (tracked := self.track(request)) is None:
            return 0
        tracked.held, tracked.is_running = held, False
        limit = request.num_tokens - 1  # The last token is left to run.
        if tracked.has_failed:
            return 0
        if tracked.is_admitted:  # It was preempted, and the store may have more of it by now.
            tracked.lookup, tracked.is_admitted = self._look_up(request, tracked.producer), False
        if not tracked.lookup.done:
            return None if tracked.lookup.age < self._patience(held, limit) else 0
        # vLLM ends a step at this boundary, and offers the state there.
        request.shared_prefix_boundary = request.shared_prefix_boundary or self._saving.boundary(tracked)
        if not self._engine.loads or (hit := tracked.lookup.hit(limit, self._accepted)).length <= held:
            return 0
        self._offers[request.request_id] = hit
        return 0 if self._skips and self._costs.why_skip(hit.path, held) else hit.length - held

    def allocated(self, request: Any, count: int) -> None:
        """Queue a load of `count` tokens, now that vLLM has allocated the request's blocks."""
        name = request.request_id
        hit, tracked = self._offers.pop(name, None), self._requests.get(name)
        if not tracked or tracked.is_admitted:
            return
        tracked.is_admitted = True
        if not (hit and count):
            self._step.misses.append(request.num_tokens)
            self._counts["skipped_loads"] += hit is not None
            return
        start, stop = tracked.held, tracked.held + count
        wanted = [group.indices(start, stop) for group in self._engine.groups]
        blocks = pick(self._engine.manager.get_block_ids(name), wanted) or []
        tokens = list(request.all_token_ids[:stop])
        self._step.loads.append(Transfer(name, tracked.producer, hit.provenance, tokens, start, blocks))
        self._loading[name] = _Load(hit, start, stop)
        tracked.loaded = stop
        self._saving.note_load(hit.provenance)

    def plan(self, scheduled: Mapping[str, int], states: Mapping[str, Sequence[StateBlock]]) -> Step:
        """Return the work for this engine step.

        For each request, `scheduled` is how many tokens it computes, and `states` the recurrent states that vLLM
        offers.
        """
        step, self._step, ranges = self._step, Step(), list[tuple[int, int]]()
        for name, count in scheduled.items():
            start = 0
            if tracked := self._requests.get(name):
                start, tracked.is_running = tracked.request.num_computed_tokens, True
                if self._engine.saves:
                    self._saving.computes(tracked, start + count, states.get(name, ()))
            ranges.append((start, start + count))
        step.saves, step.timed = self._saving.take(), self._timer.step_begins(ranges)
        step.prefill_rate, step.is_idle, step.resets = self._timer.take_prefill_rate(), not scheduled, self._resets
        return step

    def receive(self, report: Report) -> None:
        """Act on what the workers have finished."""
        self.reservations.copied(report.copied)
        self._timer.steps_ended(report.timed)
        if self._resets in report.updated and not self._suspended:
            _log.warning(_UPDATED)
            self.reset(emptied=False)
        for name, stored in report.unsaved:
            if (tracked := self._requests.get(name)) and tracked.stored is not None:
                tracked.stored = min(tracked.stored, stored)
        for name, reached, seconds in report.loaded:
            self._loading[name].ranks.append((reached, seconds))
            if len(self._loading[name].ranks) == len(self._engine.shards):
                self._load_ended(self._loading.pop(name), self._requests.get(name))

    def finished(self, name: str) -> None:
        """Save the end of a request, and stop following it."""
        self._offers.pop(name, None)
        if tracked := self._requests.pop(name, None):
            if self._engine.saves and tracked.is_running and tracked.request.num_computed_tokens:
                self._saving.finishes(tracked)
            tracked.lookup.cancel()

    def empty_vllm_cache(self, reset_prefix_cache: Callable[[], bool]) -> bool:
        """Run vLLM's reset of its own cache, which fails while any block is in use. Reserved blocks do not count."""
        self._saving.drop_queued()  # The engine may sleep, and lose its blocks' contents, before its next step.
        return self.reservations.lifted(reset_prefix_cache)

    def reset(self, emptied: bool) -> None:
        """Go on under a key that no other process has, because the weights may change and nothing says to what.

        Saves that are under way keep the old key. Those that no rank has been sent are dropped, since the ranks would
        check them against the new weights. Requests are looked up anew when they next start.

        Args:
            emptied: Whether vLLM dropped all its blocks. If not, any request may be computed on rows of the old
                weights, so the store is left alone until a reset that empties the cache.
        """
        self._producer = varied(self._producer, reset=secrets.token_hex(16))
        self._resets, self._suspended = self._resets + 1, not emptied
        self._requests.clear()
        self._saving.drop_queued()

    def take_metrics(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        return dict(+counts)

    def close(self) -> None:
        self._lookups.close()

    def _look_up(self, request: Any, producer: Producer) -> Lookup:
        ranks = [varied(producer, **shard.variation) for shard in self._engine.shards if not shard.is_replica]
        return self._lookups.start(list(request.all_token_ids), ranks)

    def _load_ended(self, load: _Load, tracked: Tracked | None) -> None:
        """Count a load that every rank has ended.

        vLLM computes whatever the load did not bring. Such a request is saved anew, and is never offered another load.
        """
        reached, seconds = min(each for each, _ in load.ranks), max(each for _, each in load.ranks)
        self._counts.update(
            {"loads": reached > load.start, "loaded_tokens": reached - load.start, "load_seconds": seconds}
        )
        if reached == load.stop:
            self._costs.note_path_restore(cut(load.hit.path, load.stop), load.start, seconds)
        elif tracked:
            tracked.has_failed, tracked.stored, tracked.planned = True, 0, 0
            self._counts["failed_loads"] += 1

    def _patience(self, start: int, stop: int) -> float:
        """Return how long to wait for a look-up: under `auto`, as long as the prefill that it could spare."""
        prefill = self._costs.prefill_seconds(start, stop) if self._skips else None
        return _MOST_PATIENCE if prefill is None else min(max(prefill, _LEAST_PATIENCE), _MOST_PATIENCE)
