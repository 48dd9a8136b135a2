"""A small stand-in for vLLM's scheduler and blocks, which drives the connector's two sides in vLLM's order."""

import random
import time
from types import SimpleNamespace

import torch
from support import random_elements

from kvdelta import KVCache, Store
from kvdelta.arrays.tensors import as_tensor
from kvdelta.engines.vllm import layouts
from kvdelta.engines.vllm.groups import CacheGroup
from kvdelta.engines.vllm.messages import Report, Save, Shard
from kvdelta.engines.vllm.pages import Gathering, PagedLayer
from kvdelta.engines.vllm.planner import Engine as Described
from kvdelta.engines.vllm.planner import Planner
from kvdelta.engines.vllm.settings import Settings
from kvdelta.engines.vllm.weights import Weights
from kvdelta.engines.vllm.worker import Worker

BLOCK, BLOCKS, HEADS, DIM = 32, 96, 2, 16
FULL = CacheGroup(BLOCK)
END = 1  # The token that ends a message.


def request(kv, name="a", **fields):
    plain = {"mm_features": [], "prompt_embeds": None, "lora_request": None, "cache_salt": None, "resumable": False}
    counts = {"num_prompt_tokens": len(kv), "num_tokens": len(kv), "num_computed_tokens": 0, "num_in_flight_tokens": 0}
    counts["shared_prefix_boundary"], plain["sampling_params"] = 0, SimpleNamespace(all_stop_token_ids={END})
    return SimpleNamespace(request_id=name, all_token_ids=kv.tokens.tolist(), **plain | counts | fields)


def module(backend, head_size=DIM, **fields):
    name, _, isa = backend.partition(" ")
    backend = SimpleNamespace(get_name=lambda: name)
    return SimpleNamespace(get_attn_backend=lambda: backend, isa=isa, head_size=head_size, **fields)


def cache_group(block, kind="FullAttentionSpec", **changes):
    """A group of one layer, as vLLM 0.32 describes it."""
    fields = {"block_size": block, "prefix_cacheable": True, "num_head_slots": None, "tokens_per_state": 1}
    spec = type(kind, (), fields | changes)()
    return SimpleNamespace(layer_names=["a"], kv_cache_spec=spec, enable_kv_transfer=True, host_resident=False)


def paged(tensor, module, block=None):
    """The one layer of a model with this tensor."""
    config = SimpleNamespace(kv_cache_groups=[cache_group(block or tensor.shape[2])])
    return layouts.paged_layers(["a"], {"a": tensor}, {"a": module}, config)[0]


def transfer(blocks, count, start=0):
    tables = [dict(enumerate(blocks))]
    return Save("a", None, "exact", list(range(count)), start, tables, 0, None, False)


def state_at(kv, position):
    """What stands for a recurrent state: it depends on all the tokens so far."""
    return torch.randn(2, 5, generator=torch.Generator().manual_seed(hash(tuple(kv.tokens[:position].tolist())) >> 2))


class Manager:
    """Block 0 is vLLM's null block. A block that nobody holds is overwritten at once."""

    def __init__(self, spoil):
        self.blocks = [SimpleNamespace(block_id=index, ref_cnt=0) for index in range(BLOCKS)]
        self.block_pool, self.tables, self._spoil, self._random = self, {}, spoil, random.Random(0)

    @property
    def used(self):
        return sum(block.ref_cnt > 0 for block in self.blocks)

    def take(self):
        self.touch([block := self._random.choice([each for each in self.blocks[1:] if not each.ref_cnt])])
        return block.block_id

    def touch(self, blocks):
        for block in blocks:
            block.ref_cnt += 1

    def free_blocks(self, blocks):
        for block in blocks:
            block.ref_cnt -= 1
            assert block.ref_cnt >= 0

    def release(self, ids):
        self.free_blocks(blocks := [self.blocks[each] for each in ids if each])
        self._spoil([block.block_id for block in blocks if not block.ref_cnt])

    def get_block_ids(self, name):
        return self.tables[name]


class Engine:
    """It "computes" by copying from a cache that the test gives. `kinds` has each layer's group.

    With several `ranks`, each holds one of the heads, or with `split="layers"` some of the layers.
    """

    def __init__(self, location, codec, kinds=(FULL,) * 3, ranks=1, split="heads", roles=(True, True), **settings):
        settings = {"store": str(location), "rung": str(codec.rung), "wait_for_save": True} | settings
        self.settings, self.groups = Settings.read(settings), list(dict.fromkeys(kinds))
        self.store = Store(location, codec, **self.settings.store_options())
        self.producer, self.manager = codec.producer(torch.bfloat16, 0), Manager(self._spoil)
        shards = [Shard({split: ranks > 1 and [rank, ranks]}, is_first=not rank) for rank in range(ranks)]
        self.planner = Planner(Described(self.manager, self.groups, shards, *roles), self.producer, self.settings)
        self.layers, self.workers, self.model = [], [], torch.nn.Linear(64, 64).bfloat16()
        for rank, shard in enumerate(shards):
            heads = slice(rank, None, ranks) if split == "heads" else slice(None)
            indices = range(len(kinds))[slice(rank, None, ranks) if split == "layers" else slice(None)]
            own = [(index, heads, self._new_layer(kinds[index], len(range(HEADS)[heads]))) for index in indices]
            self.layers += own
            held = [x for *_, x in own], Weights([], self.model, torch.device("cpu")), shard
            self.workers.append(Worker(self.store, *held, self.settings, by_block=self.groups == [FULL]))

    @torch.inference_mode()
    def _new_layer(self, group, heads):
        if group.is_state:
            return PagedLayer(self.groups.index(group), group, {"state_0": torch.zeros(BLOCKS, 2, 5)})
        layer = paged(random_elements((BLOCKS, heads, BLOCK, 2 * DIM), torch.bfloat16), module("CPU_ATTN vec"))
        return PagedLayer(self.groups.index(group), group, layer.parts)

    @torch.inference_mode()
    def _spoil(self, ids):
        for *_, layer in self.layers:
            for part in layer.parts.values():
                part[ids] = torch.nan

    def match(self, asked, held=0):
        while (count := self.planner.match(asked, held)) is None:
            time.sleep(0.001)
        return count

    def begin(self, asked, held=0):
        """Allocate the request's blocks, and queue its load. Returns how many tokens that is for."""
        self.free(asked)
        count = self.match(asked, held)
        self.manager.tables[asked.request_id] = [[] for _ in self.groups]
        self._allocate(asked, held + count, held + count)
        self.planner.allocated(asked, count)
        asked.num_computed_tokens = held + count
        return count

    def admit(self, asked, held=0):
        """How many tokens were loaded after the `held` ones."""
        if not self.begin(asked, held):
            return 0
        failed, bad = self.wait_for_load(asked)
        if failed:
            return self.begin(asked, held)
        if bad:
            asked.num_computed_tokens = BLOCK * min(map(self.manager.tables[asked.request_id][0].index, bad))
        self.planner.allocated(asked, 0)
        return asked.num_computed_tokens - held

    def wait_for_load(self, asked, finished=()):
        ended = []
        while sum(asked.request_id in each.requests for each in ended) < len(self.workers):
            ended += self.step(finished=finished)
            time.sleep(0.001)
        return any(each.failed for each in ended), set().union(*(each.bad_blocks for each in ended))

    def step(self, scheduled=None, states=None, finished=()):
        step, ended, report = self.planner.plan(scheduled or {}, states or {}), [], Report()
        for worker in self.workers:
            worker.begin(step)
            worker.load(step)
            worker.save(step)
            ended.append(worker.take_ended(finished))
            report += worker.ledger.take_report()
        self.planner.receive(report)
        return ended

    def compute(self, asked, kv, count=None):
        """A step ends where vLLM would offer a recurrent state."""
        start, has_state = asked.num_computed_tokens, any(group.is_state for group in self.groups)
        stop = len(kv) if count is None else start + count
        offered = {(asked.num_prompt_tokens - 1) // BLOCK * BLOCK, asked.shared_prefix_boundary} if has_state else ()
        for end in sorted({*(each for each in offered if start < each < stop), stop}):
            self._allocate(asked, start, end)
            self.write(asked, kv, start, end)
            tables = enumerate(self.manager.tables[asked.request_id])
            states = [(at, table[-1], end) for at, table in tables if self.groups[at].is_state and end in offered]
            self.step({asked.request_id: end - start}, {asked.request_id: states})
            start = asked.num_computed_tokens = end

    def _allocate(self, asked, start, stop):
        """Like vLLM, it gives up the blocks that nothing from `start` on needs."""
        for group, table in zip(self.groups, self.manager.tables[asked.request_id], strict=True):
            first = max(stop - 1 if group.is_state else start - group.window + 1 if group.window else 0, 0) // BLOCK
            self.manager.release(table[:first])
            table[:first] = [0] * first
            table += [self.manager.take() for _ in range(len(table), -(-stop // BLOCK))]

    def _places(self, asked, layer, start, stop):
        positions = torch.arange(start, stop)
        table = torch.tensor(self.manager.tables[asked.request_id][layer.table], dtype=torch.int64)
        return table[positions // BLOCK], slice(None), positions % BLOCK

    @torch.inference_mode()
    def write(self, asked, kv, start, stop):
        for index, heads, layer in self.layers:
            if layer.group.is_state:
                layer.sample[self.manager.tables[asked.request_id][layer.table][-1]] = state_at(kv, stop)
                continue
            for part, rows in zip(layer.parts.values(), map(as_tensor, kv.rows(index, start, stop)), strict=True):
                part[self._places(asked, layer, start, stop)] = rows[heads].transpose(0, 1)

    def holds(self, asked, kv, start=0):
        """Whether the request's blocks have all that it needs to go on, in every block that vLLM might share."""
        stop, found = asked.num_computed_tokens, []
        for index, heads, layer in self.layers:
            table = self.manager.tables[asked.request_id][layer.table]
            if layer.group.is_state:
                found.append(torch.equal(layer.sample[table[-1]], state_at(kv, stop)))
                continue
            first = max(start, table.count(0) * BLOCK)
            for part, rows in zip(layer.parts.values(), map(as_tensor, kv.rows(index, first, stop)), strict=True):
                found.append(torch.equal(part[self._places(asked, layer, first, stop)], rows[heads].transpose(0, 1)))
        return all(found)

    def free(self, asked):
        for table in self.manager.tables.pop(asked.request_id, ()):
            self.manager.release(table)

    def finish(self, asked):
        self.planner.finished(asked.request_id)
        self.free(asked)
        self.step()
        while self.planner.reservations:
            time.sleep(0.001)
            self.step()

    def wait_for_writes(self):
        for worker in self.workers:
            worker.wait_for_writes()

    def serve(self, kv, **fields):
        """How many tokens were loaded, which it checks."""
        asked = request(kv, **fields)
        loaded = self.admit(asked)
        assert not loaded or self.settings.provenance != "exact" or self.holds(asked, kv)
        self.compute(asked, kv)
        self.finish(asked)
        return loaded

    def take_counts(self):
        counts = {}
        for side in (self.planner, *self.workers):
            for name, value in side.take_metrics().items():
                counts[name] = counts.get(name, 0) + value
        return counts

    def close(self):
        for side in (*self.workers, self.planner):
            side.close()


def gathered(layers, blocks, count):
    return Gathering(layers, transfer(blocks, count)).rows()


def with_tokens(kv, tokens):
    return KVCache(tokens, kv.keys, kv.values)
