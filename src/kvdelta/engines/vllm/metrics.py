"""The connector's counters and gauges, for vLLM's log and its `/metrics`."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

COUNTERS = {
    "loads": "Prefixes loaded",
    "loaded_tokens": "Tokens loaded",
    "loaded_bytes": "Bytes of cache loaded, as restored",
    "load_seconds": "Time spent loading, in the background",
    "decode_seconds": "CPU time that loads took, to decode and to fill blocks",
    "failed_loads": "Loads that fell back to recomputation",
    "skipped_loads": "Hits that were not loaded, because a prefill is quicker",
    "copied_tokens": "Tokens copied out of vLLM's blocks",
    "saved_tokens": "Tokens added to the store",
    "saved_bytes": "Bytes added to the store",
    "save_seconds": "Time spent saving, in the background",
    "dropped_saves": "Saves that a rank gave up, because its queue was full or the store failed",
}
GAUGES = {
    "store_stored_bytes": "Bytes that the whole store keeps, as counted against its cap",
    "store_written_bytes": "Bytes that have ever been written to the whole store",
}


class Stats(KVConnectorStats):
    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        latest = {name: value for name, value in (self.data | other.data).items() if name in GAUGES}
        self.data = dict(Counter(self.data) + Counter(other.data)) | latest
        return self

    def reduce(self) -> dict[str, float]:
        return {name: round(value, 3) for name, value in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {
            name: self._counter_cls(name=f"vllm:kvdelta_{name}", documentation=meaning, labelnames=self._labelnames)
            for name, meaning in COUNTERS.items()
        }
        options = {"labelnames": self._labelnames, "multiprocess_mode": "mostrecent"}
        self._gauges = {
            name: self._gauge_cls(name=f"vllm:kvdelta_{name}", documentation=meaning, **options)
            for name, meaning in GAUGES.items()
        }

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            labels = self.per_engine_labelvalues[engine_idx]
            if name in GAUGES:
                self._gauges[name].labels(*labels).set(value)
            else:
                self._counters[name].labels(*labels).inc(value)
