"""`KVDeltaConnector`, the class to name in vLLM's `--kv-transfer-config`.

It only adapts vLLM's connector interface. `Planner` decides in the scheduler, and a `Worker` moves rows in each rank.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from kvdelta.engines.vllm import interface, keys, layouts, startup
from kvdelta.engines.vllm.groups import CacheGroup
from kvdelta.engines.vllm.messages import Report, Shard, Step
from kvdelta.engines.vllm.planner import Engine, Planner
from kvdelta.engines.vllm.settings import Settings
from kvdelta.engines.vllm.worker import Worker
from kvdelta.errors import UsageError

with interface.starting():
    from vllm.distributed import get_pp_group, get_tp_group
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorHandshakeMetadata,
        KVConnectorMetadata,
        KVConnectorTransferResults,
        KVConnectorWorkerMetadata,
        SupportsHMA,
    )

    from kvdelta.engines.vllm.metrics import Metrics, Stats


@dataclass
class Metadata(KVConnectorMetadata):
    step: Step


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(self.report + other.report)


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    shard: Shard


class KVDeltaConnector(KVConnectorBase_V1, SupportsHMA):
    @interface.starting()
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        startup.check_engine(vllm_config)
        self._groups = [CacheGroup.of(group) for group in kv_cache_config.kv_cache_groups]
        # A store may lose any chunk, and that must not fail a request. The scheduler reads the outermost policy.
        for connector in interface.callers():
            if isinstance(connector, KVConnectorBase_V1):
                connector._kv_transfer_config.kv_load_failure_policy = "recompute"
                if any(isinstance(sibling, KVDeltaConnector) for sibling in getattr(connector, "_connectors", ())):
                    raise UsageError("KVDeltaConnector is named twice. Name it once, with a list of stores as tiers.")
        self._settings = Settings.read(self._kv_transfer_config.kv_connector_extra_config)
        self._side: Planner | Worker | None = None
        self._bad_blocks: set[int] = set()
        self._vllm_cache_was_emptied = False

    # The scheduler's side.

    @interface.starting()
    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        """Create the planner. vLLM calls this once, when every rank has registered its cache."""
        config, manager, transfer = self._vllm_config, self._kv_cache_manager, self._kv_transfer_config
        shards, speculates = [metadata[rank].shard for rank in sorted(metadata)], bool(config.speculative_config)
        engine = Engine(manager, self._groups, shards, transfer.is_kv_consumer, transfer.is_kv_producer, speculates)
        self._side = self._planner = Planner(engine, keys.producer(config, self._settings), self._settings)
        # vLLM has no hook before it empties its cache, so its method is wrapped.
        manager.reset_prefix_cache = functools.partial(self._reset_prefix_cache, manager.reset_prefix_cache)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def on_new_request(self, request: Any) -> None:
        self._planner.track(request)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count = self._planner.match(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        states = scheduler_output.kv_connector_block_state.boundary_state_offloads
        return Metadata(self._planner.plan(scheduler_output.num_scheduled_tokens, states))

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta:
            self._planner.receive(connector_output.kv_connector_worker_meta.report)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._planner.finished(request.request_id)
        return False, None

    def has_pending_block_frees(self) -> bool:
        return self._planner.reservations.free_blocks_soon

    def has_pending_push_work(self) -> bool:
        """Whether a save still waits to be copied. vLLM keeps stepping, and stays awake, while one does."""
        return bool(self._planner.reservations)

    def reset_cache(self) -> bool:
        """vLLM calls this around a weight update, after it tries to empty its own cache, even if that failed."""
        self._planner.reset(self._vllm_cache_was_emptied)
        return self._vllm_cache_was_emptied

    def _reset_prefix_cache(self, reset: Any) -> bool:
        self._vllm_cache_was_emptied = self._planner.empty_vllm_cache(reset)
        return self._vllm_cache_was_emptied

    # The worker's side.

    @interface.starting()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, names = self._vllm_config, layouts.in_order(kv_caches)
        modules, settings = config.compilation_config.static_forward_context, self._settings
        layers = layouts.paged_layers(names, kv_caches, modules, self._kv_cache_config)
        rank = keys.Rank(get_tp_group().rank_in_group, get_pp_group().rank_in_group, names)
        self._shard = keys.shard(config, self._kv_cache_config.kv_tp_replicas, rank, layers, settings)
        by_block = len(self._groups) == 1 and not self._groups[0].needs_checkpoints
        store = startup.open_store(config, layers, settings)
        store.codec.warm_up(layers[0].sample.device)
        weights = startup.watch_weights(interface.callers(), layers[0].sample.device)
        self._side = self._worker = Worker(store, layers, weights, self._shard, settings, by_block=by_block)

    def get_handshake_metadata(self) -> Handshake:
        return Handshake(self._shard)

    def unregister_kv_caches(self) -> None:
        self._worker.wait_for_copies()

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def bind_connector_metadata(self, connector_metadata: Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin(connector_metadata.step)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self.has_connector_metadata():
            self._worker.load(self._get_connector_metadata().step)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing, since a request is scheduled only after its whole load has finished."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """Do nothing, since `wait_for_save` has all the layers copied once the forward pass has ended."""

    def wait_for_save(self) -> None:
        if self.has_connector_metadata():
            self._worker.save(self._get_connector_metadata().step)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.take_ended(finished_req_ids)
        self._bad_blocks |= ended.bad_blocks
        return KVConnectorTransferResults(finished_recving=ended.requests, failed_recving=ended.failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return WorkerMetadata(report) if (report := self._worker.ledger.take_report()) else None

    # Both sides.

    def get_kv_connector_stats(self) -> Stats | None:
        metrics = self._side.take_metrics() if self._side else None
        return Stats(metrics) if metrics else None

    def shutdown(self) -> None:
        if self._side:
            self._side.close()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, float] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


interface.check(KVDeltaConnector)
