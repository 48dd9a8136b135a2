"""The messages between the scheduler's `Planner` and the ranks' `Worker`s, one each way in each engine step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvdelta.cache import Producer, Provenance
from kvdelta.store.snapshots import Kind

Blocks = list[dict[int, int]]  # For each of vLLM's cache groups: block ids, by their index in the sequence.


@dataclass(frozen=True)
class Transfer:
    """A load or a save, of the positions from `start` to the end of `tokens`."""

    request: str
    producer: Producer  # The whole model's. Each rank adds its own shard's variation.
    provenance: Provenance
    tokens: list[int]
    start: int
    blocks: Blocks  # Empty for a load that must fail, since vLLM has not allocated all that it needs.


@dataclass(frozen=True)
class Save(Transfer):
    number: int
    checkpoint: Kind | None  # Set if the windows and states at its end are saved too.
    continues: bool  # Whether the request has had an earlier save.
    unsaved: Sequence[int] = ()  # The conversation's last tokens, after `tokens`, if its reply earns no checkpoint.
    reply_from: int | None = None  # In a request's last save: where the prompt's last message ends.
    quantised: int = 0  # The position up to which its rows may have come from a lossy load.


@dataclass
class Step:
    """What the planner tells every worker to do in one engine step."""

    loads: list[Transfer] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    misses: list[int] = field(default_factory=list)  # The lengths of the prompts that got no load.
    prefill_rate: float | None = None  # In tokens per second, when it has been measured anew.
    timed: int | None = None  # A number under which the workers report how long the step took.
    resets: int = 0  # How often the connector has been reset, and so has taken a new key.
    is_idle: bool = False  # Whether the step computes no token.


@dataclass
class Report:
    """What the workers have finished. vLLM adds the ranks' reports, so a list has an item from each rank."""

    loaded: list[tuple[str, int, float]] = field(default_factory=list)  # (request, position reached, seconds)
    copied: list[int] = field(default_factory=list)  # The numbers of the saves that no longer need their blocks.
    unsaved: list[tuple[str, int]] = field(default_factory=list)  # (request, tokens that the store may have)
    timed: list[tuple[int, float]] = field(default_factory=list)  # (`Step.timed`, seconds)
    updated: list[int] = field(default_factory=list)  # The `Step.resets` of steps that ran on changed weights.

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __add__(self, other: "Report") -> "Report":
        return Report(**{name: items + vars(other)[name] for name, items in vars(self).items()})


@dataclass(frozen=True)
class Shard:
    """What one rank holds of the cache."""

    variation: dict[str, Any]  # What sets its key apart from other ranks' and engines'. See `keys.varied`.
    is_replica: bool = False  # Whether an earlier rank holds the same, and saves it.
    is_first: bool = True  # Only the first rank counts tokens, so that each token counts once.
