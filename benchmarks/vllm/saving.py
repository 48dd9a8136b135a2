"""Whether the connector's saves keep up with a prefill, and what they cost the engine's step. It needs no vLLM.

A model's real rows lie in vLLM's paged layout, and are replayed as new prompts to the connector's own worker. As on a
GPU, a step is some Python that launches it, and then a wait for the device.
"""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from kvdelta.cache import KVCache
from kvdelta.engines.vllm.groups import CacheGroup
from kvdelta.engines.vllm.messages import Save, Shard, Step
from kvdelta.engines.vllm.pages import PagedLayer
from kvdelta.engines.vllm.settings import Settings
from kvdelta.engines.vllm.weights import Weights
from kvdelta.engines.vllm.worker import Worker
from kvdelta.io import scratch
from kvdelta.models.model import Model
from kvdelta.models.prefill import prefill
from kvdelta.store import Store
from kvdelta.tools import texts

_BLOCK, _SAMPLE_TOKENS, _STEP_TOKENS, _PROMPT_TOKENS = 16, 256, 2048, 8192
_LAUNCHES = 500  # A step's Python is this many small torch calls, each of which lets go of the interpreter lock.


@dataclass(frozen=True)
class Row:
    rung: str
    gigabytes_per_second: float  # Of raw cache, as the replay really ran.
    tokens_per_second: float
    saved: float  # The share of the tokens that reached the store.
    rewritten: float  # The bytes written for each byte kept, which is above 1 if chunks were coded again.
    cpu_seconds_per_gigabyte: float  # Of the connector's threads, for the raw bytes that were saved.
    step_seconds: float  # As long as the device takes.
    alone_seconds: float  # The mean of a step's Python, with no saves.
    beside_seconds: float  # The same with saves, including the calls to the connector.


def run(name: str, rungs: list[str], text: Path | None, rates: list[float], gigabytes: float) -> list[Row]:
    model = Model(name)
    (tokens,) = texts.windows(model, text, _SAMPLE_TOKENS, 1)
    kv = prefill(model.loaded, tokens)
    return [_replay(model, kv, rung, rate * 1e9, gigabytes * 1e9) for rung in rungs for rate in rates]


def _paged(kv: KVCache) -> list[PagedLayer]:
    """Lay the rows out as FlashAttention does: blocks, then slots, then heads, then keys beside values."""
    layers = []
    for pair in zip(kv.keys, kv.values, strict=True):
        rows = torch.cat(pair, 2).transpose(0, 1).contiguous()
        keys, values = rows.unflatten(0, (-1, _BLOCK)).transpose(1, 2).chunk(2, 3)
        layers.append(PagedLayer(0, CacheGroup(_BLOCK), {"keys": keys, "values": values}))
    return layers


def _launch() -> None:
    one = torch.ones(1)
    for _ in range(_LAUNCHES):
        one.add_(1)


def _replay(model: Model, kv: KVCache, rung: str, rate: float, size: float) -> Row:
    """Replay `size` bytes at `rate` bytes a second. Each prompt repeats the sample, with a first token of its own."""
    token_bytes = kv.nbytes / len(kv)
    steps, period = max(round(size / token_bytes / _STEP_TOKENS), 1), _STEP_TOKENS * token_bytes / rate
    blocks = [{at: at % (_SAMPLE_TOKENS // _BLOCK) for at in range(_PROMPT_TOKENS // _BLOCK)}]
    repeated = kv.ids.tolist() * (_PROMPT_TOKENS // _SAMPLE_TOKENS)
    with scratch.folder() as folder:
        store = Store.for_model(folder / "store", model, rung, max_bytes=1e15, prefill_rate=_STEP_TOKENS / period)
        weights, producer = Weights([], model.loaded, torch.device("cpu")), store.codec.producer(kv.array_dtype, 0)
        assert producer
        worker = Worker(store, _paged(kv), weights, Shard({}), Settings(rung=rung), by_block=True)

        def step(*saves: Save) -> float:
            """Run a step, wait until the device would have ended it, and return the seconds of its Python."""
            began = time.perf_counter()
            worker.begin(work := Step(saves=list(saves)))
            _launch()
            worker.save(work)
            seconds = time.perf_counter() - began
            time.sleep(max(period - seconds, 0))
            return seconds

        alone, beside, stored = [step() for _ in range(5)], [], 0
        began, worked = time.perf_counter(), time.process_time() - time.thread_time()
        for number in range(steps):
            prompt, part = divmod(number, _PROMPT_TOKENS // _STEP_TOKENS)
            # As the planner does, the next save makes up for one that was dropped.
            unsaved = [at for name, at in worker.ledger.take_report().unsaved if name == str(prompt)]
            start, stored = min([stored, *unsaved]) if part else 0, (part + 1) * _STEP_TOKENS
            tokens = [prompt, *repeated[1:stored]]
            beside.append(step(Save(str(prompt), producer, "exact", tokens, start, blocks, number, None, part > 0)))
        tokens_per_second = steps * _STEP_TOKENS / (time.perf_counter() - began)
        worker.wait_for_writes()
        worked = time.process_time() - time.thread_time() - worked
        worker.close()
        with Store(folder / "store") as reopened:
            stats = reopened.stats()
    return Row(
        rung,
        tokens_per_second * token_bytes / 1e9,
        tokens_per_second,
        stats.stored_tokens / (steps * _STEP_TOKENS),
        stats.written_bytes / stats.total_bytes,
        worked / (stats.stored_tokens * token_bytes / 1e9),
        period,
        statistics.mean(alone),
        statistics.mean(beside),
    )
