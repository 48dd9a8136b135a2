"""vLLM's own engine core, scheduler, cache manager and connector plumbing, around a stand-in for the model's step.

The stand-in's rows and states depend on the weights and on every token so far. Before it computes a token, it checks
all that a model would read, through the block tables that the scheduler sent it.
"""

import inspect
import itertools
import time
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from stand_in_vllm import module
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.sampling_params import SamplingParams
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

BLOCK, HEADS, DIM, WINDOW, VOCABULARY = 16, 2, 16, 40, 256
PAGE = BLOCK * HEADS * 2 * DIM * 2
ATTENTION = AttentionSpec(block_size=BLOCK, num_kv_heads=HEADS, head_size=DIM, dtype=torch.bfloat16)
STATE = MambaSpec(BLOCK, shapes=((3, 8), (2, 4, 4)), dtypes=(torch.bfloat16, torch.float32), page_size_padded=PAGE)
LAYERS = {
    "full": managers.FullAttentionManager.layer_config(ATTENTION),
    "sliding": managers.SlidingWindowManager.layer_config(ATTENTION, sliding_window=WINDOW),
    "state": managers.MambaManager.layer_config(STATE, enable_prefix_caching=True),
}
_ROWS = torch.randn(4099, HEADS, 2 * DIM, generator=torch.Generator().manual_seed(0)).bfloat16()


def digests(tokens, weight):
    """A number for each position, which depends on the weight and on all the tokens up to there."""
    return list(itertools.accumulate(tokens, lambda x, token: (31 * x + token + 1) % 1_000_003, initial=weight))[1:]


def reply_to(prompt, count, weight=1):
    """What the stand-in answers."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(digests(tokens, weight)[-1] % VOCABULARY)
    return tokens[len(prompt) :]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(64, 64), requires_grad=False)

    def load_weights(self, weight):
        self.weight.data[0, 1] = weight  # One element, which no sample would find.


@dataclass
class Sequence:
    tokens: list
    tables: list
    resumed_at: int  # How many tokens it did not have to compute when it last started.


class Rank:
    """It answers the calls that vLLM makes of a worker."""

    def __init__(self, config, layers, backend):
        self.config, self.layers, self.model, self.sequences = config, layers, Model(), {}
        self.modules = config.compilation_config.static_forward_context
        self.modules.update({name: module(backend, DIM) for name in layers})

    def get_model(self):
        return self.model

    def reload_weights(self, weight):
        self.model.weight.data[0, 1] = weight

    def get_kv_cache_layer_configs(self):
        return self.layers

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 1 << 30

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0, encoder=0)

    def initialize_from_config(self, configs):
        (self.cache,), layout = configs, self.config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(self.cache, torch.device("cpu"), layout)
        for name, layer in self.layers.items():
            if layer.spec is STATE:
                self.modules[name] = SimpleNamespace(
                    state_alignment=1, get_state_shape=lambda: STATE.shapes, get_state_dtype=lambda: STATE.dtypes
                )
                MambaBase.bind_kv_cache(self.modules[name], self.tensors[name])
        self.connector = KVConnectorFactory.create_connector(self.config, base.KVConnectorRole.WORKER, self.cache)
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        # 0.35 takes fewer arguments than 0.36.
        given = {"vllm_config": self.config, "kv_cache_config": self.cache, "kv_caches_dict": self.tensors}
        self.hooks = ActiveKVConnector(*map(given.get, inspect.signature(ActiveKVConnector).parameters))

    def get_kv_connector_handshake_metadata(self):
        return {(0, 0): self.connector.get_handshake_metadata()}

    def execute_model(self, step):
        self._prepare_blocks(step)
        if not step.total_num_scheduled_tokens:
            return self.hooks.no_forward(step)
        cached, starts = step.scheduled_cached_reqs, {}
        for new in step.scheduled_new_reqs:
            tables = [list(table) for table in new.block_ids]
            self.sequences[new.req_id] = Sequence(list(new.prefill_token_ids), tables, new.num_computed_tokens)
            starts[new.req_id] = new.num_computed_tokens
        for name, blocks, start in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True):
            starts[name] = start
            for table, more in zip(self.sequences[name].tables, blocks or (), strict=False):
                table += more
        self.hooks.pre_forward(step)
        sampled = [self._forward(self.sequences[x], at, at + step.num_scheduled_tokens[x]) for x, at in starts.items()]
        self.hooks.finish_forward()
        self.output = ModelRunnerOutput(req_ids=list(starts), sampled_token_ids=sampled)
        self.output.kv_connector_output = self.hooks.post_forward(step.finished_req_ids)
        return None

    def sample_tokens(self, grammar):
        return Pending(self.output, self.hooks.transfer_results_taker())

    def _prepare_blocks(self, step):
        for tensor in self.tensors.values():
            tensor[step.new_block_ids_to_zero or []] = 0
            for source, target in step.kv_cache_block_copies or ():
                tensor[target] = tensor[source]

    def _forward(self, sequence, start, stop):
        numbers = torch.tensor(digests(sequence.tokens[:stop], int(self.model.weight[0, 1])))
        for group, table in zip(self.cache.kv_cache_groups, sequence.tables, strict=True):
            for name in group.layer_names:
                rows = _ROWS[(numbers + list(self.layers).index(name)) % len(_ROWS)]
                (self._recur if self.layers[name].spec is STATE else self._attend)(name, table, rows, start, stop)
        if stop < len(sequence.tokens):
            return []
        sequence.tokens.append(int(numbers[-1]) % VOCABULARY)
        return sequence.tokens[-1:]

    def _attend(self, name, table, rows, start, stop):
        first = max(start - WINDOW + 1, 0) if self.layers[name] is LAYERS["sliding"] else 0
        positions = torch.arange(stop)
        blocks, slots, tensor = torch.tensor(table)[positions // BLOCK], positions % BLOCK, self.tensors[name]
        assert torch.equal(tensor[blocks[first:start], :, slots[first:start]], rows[first:start]), f"{name} at {start}"
        tensor[blocks[start:], :, slots[start:]] = rows[start:]

    def _recur(self, name, table, rows, start, stop):
        for states in self.modules[name].kv_cache:
            values = rows.flatten(1)[:, : states[0].numel()].view(-1, *states.shape[1:]).to(states.dtype)
            assert not start or torch.equal(states[table[(start - 1) // BLOCK]], values[start - 1]), (
                f"{name} at {start}"
            )
            states[table[(stop - 1) // BLOCK]] = values[-1]


class Pending(Future):
    """A step's output, which takes the connector's results only when the engine asks for it, as on a GPU."""

    def __init__(self, output, take_results):
        super().__init__()
        self._output, self._take_results = output, take_results

    def result(self, timeout=None):
        if not self.done():
            if self._take_results:
                self._take_results(self._output)
            self.set_result(self._output)
        return super().result()


class OneRank(Executor):
    def __init__(self, rank):
        self.rank = rank
        super().__init__(rank.config)

    def _init_executor(self):
        pass

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        result = getattr(self.rank, method, lambda *_: None)(*args, **kwargs or {})
        result = result if isinstance(result, Pending) else Pending(result, None)
        return [result if non_block else result.result()]


class Bystander(base.KVConnectorBase_V1, base.SupportsHMA):
    """Another child for `MultiConnector`, which never has a hit."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _nothing


class Engine:
    """`layers` has a `KVCacheLayerConfig` for each name. `options` are those of `vllm serve`."""

    def __init__(self, model, transfer, layers, backend="FLASH_ATTN", **options):
        usual = {"max_model_len": 512, "block_size": BLOCK, "num_gpu_blocks_override": 200, "max_num_seqs": 8}
        usual |= {"max_num_batched_tokens": 96, "enable_prefix_caching": True, "async_scheduling": False}
        usual |= {"enforce_eager": True, "skip_tokenizer_init": True, "disable_hybrid_kv_cache_manager": False}
        arguments = EngineArgs(model=model, kv_transfer_config=KVTransferConfig(**transfer), **usual | options)
        self.config = arguments.create_engine_config()
        self.rank = Rank(self.config, layers, backend)
        self.core = EngineCore(self.config, lambda _: OneRank(self.rank), True)
        self._names, self.stats, self.preemptions = map(str, itertools.count()), [], 0

    def serve(self, *prompts, new=4, weight=1):
        """Run prompts together, check their replies, and return how many tokens of each were not computed."""
        sampling, hasher = SamplingParams(max_tokens=new, ignore_eos=True), self.core.request_block_hasher
        requests = [Request(next(self._names), list(x), sampling, None, block_hasher=hasher) for x in prompts]
        for request in requests:
            self.core.add_request(request)
        deadline = time.monotonic() + 120
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            assert time.monotonic() < deadline
            self.step()
        assert [list(each.output_token_ids) for each in requests] == [reply_to(x, new, weight) for x in prompts]
        assert not self.core.scheduler.kv_cache_manager.usage
        self.preemptions += sum(each.num_preemptions for each in requests)
        return [self.rank.sequences[each.request_id].resumed_at for each in requests]

    def step(self):
        outputs, has_computed = self.core.step_fn()
        self.core.post_step(has_computed)
        stats = [each.scheduler_stats for each in (outputs or {}).values() if each.scheduler_stats]
        self.stats += [each.kv_connector_stats for each in stats if each.kv_connector_stats]
        time.sleep(0 if has_computed else 0.001)

    def counted(self, name):
        return sum(each.get("KVDeltaConnector", each).get(name, 0) for each in self.stats)

    def close(self):
        self.rank.connector.shutdown()
        self.core.scheduler.shutdown()
