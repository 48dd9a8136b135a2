"""`KVDeltaConnector`, the class to name in vLLM's `--kv-transfer-config`.

It only adapts vLLM's connector interface. The logic is in `planner` on the scheduler's side, and in `worker`.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats
from vllm.model_executor.models.utils import extract_layer_index

from kvdelta.engines.vllm import layouts
from kvdelta.engines.vllm.planner import Planner, Step
from kvdelta.engines.vllm.settings import Settings, check_engine, varied
from kvdelta.engines.vllm.worker import COUNTERS, Worker
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.store import Store


@dataclass
class Metadata(KVConnectorMetadata):
    step: Step


class Stats(KVConnectorStats):
    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = dict(Counter(self.data) + Counter(other.data))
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

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            self._counters[name].labels(*self.per_engine_labelvalues[engine_idx]).inc(value)


class KVDeltaConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_engine(vllm_config, kv_cache_config)
        transfer, served = vllm_config.kv_transfer_config, vllm_config.model_config
        transfer.kv_load_failure_policy = "recompute"  # A store may lose any chunk, and that must not fail a request.
        self._settings = settings = Settings.read(transfer.kv_connector_extra_config)
        self._model = settings.checkpoint(served)
        self._block = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._worker: Worker | None = None
        if role == KVConnectorRole.SCHEDULER:
            dtype = getattr(torch, vllm_config.cache_config.cache_dtype, served.dtype)
            producer = varied(
                self._model.info.producer(FORMAT_OF[dtype].name, 0),
                served=settings.model and served.model,
                revision=served.revision,
                quantization=served.quantization,
                overrides=served.hf_overrides,
                dummy=vllm_config.load_config.load_format == "dummy",
                rope_length=self._model.info.rope and served.max_model_len,  # vLLM fixes the regime at start-up.
            )
            self._model.release()
            store = Store(settings.store, **settings.store_options())
            self._planner = Planner(
                store,
                producer,
                self._block,
                settings.provenance,
                loads=transfer.is_kv_consumer,
                saves=transfer.is_kv_producer,
            )

    # The scheduler's side.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        """Loads are declared asynchronous, so a request waits for the outcome and never runs on a failed load."""
        count = self._planner.match(request, num_computed_tokens)
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        return Metadata(self._planner.plan(scheduler_output.num_scheduled_tokens, self._blocks_of))

    def update_connector_output(self, connector_output: Any) -> None:
        self._planner.failed(connector_output.invalid_block_ids)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._planner.finished(request.request_id)
        return False, None

    def reset_cache(self) -> bool:
        """vLLM calls this around a weight update, after it tries to empty its own cache, even if that failed."""
        # vLLM's reset fails while any block is in use, for example by a load.
        emptied = bool(self._kv_cache_manager.usage == 0)
        self._planner.reset(emptied)
        return emptied

    def _blocks_of(self, name: str) -> list[int]:
        return list(self._kv_cache_manager.get_block_ids(name)[0])

    # The worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        modules, layers, settings = self._vllm_config.compilation_config.static_forward_context, [], self._settings
        for name in sorted(kv_caches, key=extract_layer_index):
            if not modules[name].kv_sharing_target_layer_name:
                layout = f"{modules[name].attn_backend.get_name()} {getattr(modules[name], 'isa', '')}".strip()
                layers.append(layouts.pages(layout, kv_caches[name]))
        with torch.inference_mode(False):  # Calibration may need gradients.
            store = Store.for_model(
                settings.store, self._model, settings.rung, small_model=settings.small_model, **settings.store_options()
            )
        self._worker = Worker(store, layers, self._block, settings)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker and self.has_connector_metadata():
            self._worker.load(self._get_connector_metadata().step.loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing to wait for: a request is scheduled only after its whole load has finished."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Nothing is saved layer by layer: `wait_for_save` copies all layers once the forward pass has ended."""

    def wait_for_save(self) -> None:
        if self._worker and self.has_connector_metadata():
            self._worker.save(self._get_connector_metadata().step.saves)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        return None, self._worker.take_finished_loads() if self._worker else None

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks() if self._worker else set()

    def get_kv_connector_stats(self) -> Stats | None:
        counts = self._worker.take_counts() if self._worker else None
        return Stats(counts) if counts else None

    def shutdown(self) -> None:
        if self._worker:
            self._worker.close()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, float] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)
