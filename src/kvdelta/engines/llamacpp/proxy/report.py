"""The record of recent requests and the totals, which the status page and `/metrics` show."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from kvdelta.engines.llamacpp.proxy.prompts import Ids
from kvdelta.store.admin.reports import Stats
from kvdelta.store.costs import CostModel

_KEPT_RECORDS = 200
_EXCERPT_TOKENS = 48  # On each side of where a prompt left the stored one.
_SHOWN = ("id", "time", "route", "model", "tokens", "reused", "restored", "seconds_saved", "left_at", "reason")
_TOTALS = {
    "requests": "Requests that were given a slot.",
    "prompt_tokens": "Tokens in their prompts.",
    "reused_tokens": "Prompt tokens that the server did not compute again.",
    "restored_tokens": "Reused tokens that the slot would have lacked without kvdelta.",
    "saved_seconds": "Prefill time that restores saved, at the measured rate.",
}


@dataclass
class Record:
    """One request.

    Attributes:
        in_slot: How many tokens its slot had for it before any restore.
        restored: How many of the reused tokens the slot lacked.
        left_at: How many of its first tokens were known, in a slot, a file or the store.
    """

    namespace: str
    route: str
    model: str | None
    tokens: int
    time: float = field(default_factory=time.time)
    id: int = 0
    reused: int | None = None
    in_slot: int = 0
    restored: int = 0
    restore_seconds: float = 0.0
    seconds_saved: float | None = None
    left_at: int = 0
    reason: str | None = None
    excerpt: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))

    def note_reused(self, reused: int | None, costs: CostModel) -> None:
        """Only the first count holds, since a later one takes in what the proxy has prefilled ahead."""
        if self.reused is None and reused is not None:
            self.reused, self.restored = reused, min(self.restored, max(reused - self.in_slot, 0))
        self.seconds_saved = costs.seconds_saved(self.restored, self.restore_seconds)


@dataclass(frozen=True)
class StoreFigures:
    """The store's totals, with the proxy's slot files added.

    Args:
        slots_on_disk, slots_in_memory: The bytes of the slot files that are kept now.
        slots_written: The bytes of all that have been written to disk since the proxy started.
    """

    stats: Stats
    rung: str
    slots_on_disk: int
    slots_in_memory: int
    slots_written: int

    @property
    def by_kind(self) -> dict[str, int]:
        kinds = self.stats.by_kind
        return kinds | {"scratch": kinds["scratch"] + self.slots_on_disk}

    @property
    def written(self) -> dict[str, int]:
        return {"store": self.stats.written_bytes, "slot_files": self.slots_written}

    @property
    def shown(self) -> dict[str, Any]:
        stats, total = self.stats, sum(self.by_kind.values())
        return {
            "bytes": total,
            "by_kind": self.by_kind,
            "written": self.written,
            "memory_bytes": self.slots_in_memory,
            "tokens": stats.stored_tokens,
            "saving": stats.raw_bytes / total if stats.raw_bytes else None,
            "rung": self.rung,
        }


class _Families:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)


class Report:
    def __init__(self) -> None:
        self._records = deque[Record](maxlen=_KEPT_RECORDS)
        self._ids, self._totals = itertools.count(1), dict.fromkeys(_TOTALS, 0.0)
        self._shares = Histogram(
            "kvdelta_prompt_known_ratio",
            "How far into each prompt it left the stored one.",
            buckets=(0, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99),
            registry=None,
        )

    def add(self, record: Record, ids: Ids) -> None:
        record.id, at = next(self._ids), record.left_at
        record.excerpt = ids[max(at - _EXCERPT_TOKENS, 0) : at].tolist(), ids[at : at + _EXCERPT_TOKENS].tolist()
        self._shares.observe(at / len(ids))
        self._records.appendleft(record)
        amounts = 1, record.tokens, record.reused or 0, record.restored, max(record.seconds_saved or 0, 0)
        for name, amount in zip(_TOTALS, amounts, strict=True):
            self._totals[name] += amount

    def requests(self, namespace: str) -> list[dict[str, Any]]:
        """Return the latest to arrive first. One that was cancelled may have ended after a later one."""
        own = sorted((each for each in self._records if each.namespace == namespace), key=lambda each: -each.time)
        return [{name: getattr(each, name) for name in _SHOWN} for each in own]

    def find(self, namespace: str, id_: int) -> Record | None:
        return next((each for each in self._records if (each.namespace, each.id) == (namespace, id_)), None)

    def metrics(self, store: StoreFigures | None, waiting: int, failed_saves: int) -> bytes:
        families: list[Metric] = [CounterMetricFamily(f"kvdelta_{x}", _TOTALS[x], n) for x, n in self._totals.items()]
        families += [
            *self._shares.collect(),
            CounterMetricFamily("kvdelta_failed_saves", "Slots that could not be saved.", failed_saves),
            GaugeMetricFamily("kvdelta_waiting_saves", "Slot files that are due to be coded.", waiting),
            GaugeMetricFamily("kvdelta_store_up", "Whether the store answers.", store is not None),
        ]
        if store:
            kept = GaugeMetricFamily("kvdelta_store_bytes", "All the bytes on disk.", labels=["kind"])
            written = CounterMetricFamily("kvdelta_written_bytes", "The bytes written to disk.", labels=["to"])
            for family, sizes in ((kept, store.by_kind), (written, store.written)):
                for label, size in sizes.items():
                    family.add_metric([label], size)
            raw = "The raw caches of the conversations that the store can resume."
            families += [
                kept,
                written,
                GaugeMetricFamily("kvdelta_store_raw_bytes", raw, store.stats.raw_bytes),
                GaugeMetricFamily("kvdelta_memory_bytes", "The slot files in memory.", store.slots_in_memory),
                InfoMetricFamily("kvdelta_store", "The rung that codes new chunks.", {"rung": store.rung}),
            ]
        registry = CollectorRegistry()
        registry.register(_Families(families))
        return generate_latest(registry)
