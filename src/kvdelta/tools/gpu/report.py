"""What `kvdelta bench gpu` finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Tile = dict[str, int]


class Plan(NamedTuple):
    """What the worker says of its device, and of the steps that there are."""

    device: str
    model: str
    rehearsal: bool
    lengths: Sequence[int]
    baselines: Sequence[str]  # The first is the prefill.
    cases: Sequence[str]
    choices: dict[str, tuple[Tile, ...]]  # The first of each is the default.
    saved: dict[str, Tile]


@dataclass(frozen=True)
class Check:
    """One case of the self-test, which compares some kernels' results with the CPU's."""

    name: str
    failure: str | None = None


@dataclass(frozen=True)
class Trial:
    """One tile size of one kernel."""

    kernel: str
    tile: Tile
    seconds: float | None = None
    failure: str | None = None
    kept: bool = False


@dataclass(frozen=True)
class Row:
    """A rung's restore, or something to compare it with, at one length."""

    method: str
    tokens: int
    layers: int | None = None  # How many of the model's were measured.
    bits_per_value: float | None = None
    same_as_cpu: bool | None = None  # Whether the CPU writes the same frame, and restores the same cache from it.
    seconds: float | None = None  # From the host's memory to a cache on the device.
    cache_bytes_per_second: float | None = None
    tokens_per_second: float | None = None  # For all the model's layers.
    speedup: float | None = None  # The prefill's time divided by this row's.
    failure: str | None = None


@dataclass
class Report:
    device: str
    model: str
    rehearsal: bool  # Whether Triton's interpreter ran the kernels. The report then has no times or speeds.
    checks: list[Check] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    tiles_file: str | None = None
    tiles_failure: str | None = None  # Why that file could not be written.
    rows: list[Row] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        """Whether a check or a row is wrong or missing. A tile that fails is only passed over."""
        return any([self.tiles_failure, *(x.failure for x in self.checks), *(x.failure for x in self.rows)])
