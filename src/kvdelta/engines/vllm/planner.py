"""The scheduler's half of the vLLM connector: it decides which blocks to load and which prompts to save.

Each engine step's decisions go to `worker` as a `Step`.
"""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvdelta.cache import Producer, Provenance
from kvdelta.engines.vllm.settings import Adapters, varied
from kvdelta.store import Store


@dataclass(frozen=True)
class Transfer:
    producer: Producer
    tokens: list[int]  # From the sequence's start to the end of the last block.
    blocks: list[int]  # The ids of the blocks to transfer: the sequence's last ones, or all of them.


@dataclass
class Step:
    loads: dict[str, Transfer] = field(default_factory=dict)  # By request.
    saves: list[Transfer] = field(default_factory=list)


@dataclass
class _Tracked:
    request: Any
    producer: Producer
    held: int = 0  # The length of the prefix that vLLM's own cache holds.
    stored: int = 0  # The length of the prefix that the store holds, rounded down to whole blocks.
    looked_up: bool = False  # Saves repeated look-ups: vLLM asks again in every step while a request waits for room.
    loaded: Sequence[int] = ()
    failed: bool = False


class Planner:
    def __init__(
        self, store: Store, producer: Producer, block: int, provenance: Provenance, *, loads: bool, saves: bool
    ) -> None:
        self._store, self._producer, self._block, self._provenance = store, producer, block, provenance
        self._loads, self._saves, self._adapters = loads, saves, Adapters()
        self._requests: dict[str, _Tracked] = {}
        self._step = Step()
        self._suspended = False

    def match(self, request: Any, held: int) -> int:
        """How many tokens can be loaded after those that vLLM holds. The last token is left to run."""
        if (tracked := self._track(request)) is None or tracked.failed:
            return 0
        if not tracked.looked_up:
            matched = self._store.matched(list(request.all_token_ids), tracked.producer, self._provenance)
            tracked.stored, tracked.looked_up = self._whole(matched), True
        tracked.held, most = held, self._whole(len(request.all_token_ids) - 1)
        return max(min(tracked.stored, most) - held, 0) if self._loads else 0

    def allocated(self, request: Any, blocks: Sequence[int], count: int) -> None:
        """Queue a load of `count` tokens, now that vLLM has allocated the request's blocks."""
        if tracked := self._requests.get(request.request_id):
            stop, tracked.looked_up = tracked.held + count, False
            tracked.loaded = loaded = list(blocks[tracked.held // self._block : stop // self._block])
            if loaded:
                tokens = list(request.all_token_ids[:stop])
                self._step.loads[request.request_id] = Transfer(tracked.producer, tokens, loaded)

    def plan(self, scheduled: Mapping[str, int], blocks_of: Callable[[str], Sequence[int]]) -> Step:
        """A prompt is saved in the step that computes its last whole block, however it was chunked or preempted."""
        step, self._step = self._step, Step()
        for name, count in scheduled.items():
            if self._saves and (tracked := self._requests.get(name)):
                request = tracked.request
                stop = self._whole(request.num_prompt_tokens)
                if tracked.stored < stop <= request.num_computed_tokens + count:
                    blocks = list(blocks_of(name)[: stop // self._block])
                    step.saves.append(Transfer(tracked.producer, list(request.all_token_ids[:stop]), blocks))
                    tracked.stored = stop
        return step

    def failed(self, blocks: Collection[int]) -> None:
        """Note blocks that failed to load. vLLM recomputes them, and their requests are saved anew but never loaded."""
        for tracked in self._requests.values() if blocks else ():
            if any(block in blocks for block in tracked.loaded):
                tracked.failed, tracked.stored = True, 0

    def finished(self, name: str) -> None:
        self._requests.pop(name, None)

    def reset(self, emptied: bool) -> None:
        """The weights may change, and nothing says to what. So go on under a key that no other process has.

        Saves that are under way keep the old key, which is theirs. Requests are looked up anew when they next start.

        Args:
            emptied: Whether vLLM dropped all its blocks. If not, any request may be computed on rows of the old
                weights, so the store is left alone until a reset where it did.
        """
        self._producer = varied(self._producer, reset=secrets.token_hex(16))
        self._suspended = not emptied
        self._requests.clear()

    def _whole(self, tokens: int) -> int:
        return tokens // self._block * self._block

    def _track(self, request: Any) -> _Tracked | None:
        """The request's state, or None if it must bypass the store.

        It must if its tokens and known weights do not determine its cache (multimodal input, prompt embeddings or an
        unidentified LoRA adapter), or while the store is suspended after a reset.
        """
        if request.request_id not in self._requests:
            if self._suspended or request.mm_features or request.prompt_embeds is not None:
                return None
            adapter = request.lora_request and self._adapters.digest(request.lora_request)
            if request.lora_request and not adapter:
                return None
            producer = varied(self._producer, salt=request.cache_salt, adapter=adapter)
            self._requests[request.request_id] = _Tracked(request, producer)
        return self._requests[request.request_id]
