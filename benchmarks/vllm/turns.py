"""`python -m benchmarks vllm-turns`: more conversations than vLLM's own cache holds, with and without a store."""

import contextlib
import importlib.util
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.vllm.engine import OFFLINE, check_installed, transfer_config
from benchmarks.vllm.server import Reply, Server, free_port, serving
from kvdelta.io import scratch
from kvdelta.models.geometry import read_geometry
from kvdelta.models.model import Model
from kvdelta.store import Store
from kvdelta.tools import texts

_MESSAGE_TOKENS, _REPLY_TOKENS, _CLIENTS, _BLOCK = 248, 8, 2, 128
_ENGINE_SHARE = 0.25  # vLLM's own cache holds this share of all the conversations' final size.


@dataclass(frozen=True)
class Row:
    method: str
    hit_rate: float  # The share of the prompts' tokens that were not computed.
    first_token_seconds: float  # The mean.
    requests_per_second: float
    bits_per_value: float | None = None


def _converse(server: Server, method: str, ids: Sequence[int], conversations: int, turns: int) -> Row:
    """Each round gives every conversation one turn, in a new random order."""
    histories, order, asked = [list[int]() for _ in range(conversations)], random.Random(0), list[int]()

    def turn(index: int) -> Reply:
        history = histories[index]
        at = (index * turns + len(history) // (_MESSAGE_TOKENS + _REPLY_TOKENS)) * _MESSAGE_TOKENS
        history += ids[at : at + _MESSAGE_TOKENS]
        asked.append(len(history))
        history += (reply := server.complete(history, _REPLY_TOKENS)).tokens
        return reply

    server.complete(ids[:8], 2)
    began, replies = time.perf_counter(), list[Reply]()
    with ThreadPoolExecutor(_CLIENTS) as clients:
        for _ in range(turns):
            replies += clients.map(turn, order.sample(range(conversations), conversations))
    rate, waits = len(replies) / (time.perf_counter() - began), [reply.times[0] - reply.sent for reply in replies]
    return Row(method, sum(reply.reused for reply in replies) / sum(asked), statistics.fmean(waits), rate)


@contextlib.contextmanager
def _lmcache(log: Path, budget: float) -> Iterator[dict[str, Any]]:
    """Start LMCache's server, which keeps raw caches in memory, and yield the transfer config for vLLM."""
    port = free_port()
    command = [sys.executable, "-m", "lmcache.cli.main", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--http-host", "127.0.0.1", "--http-port", str(free_port()), "--disable-observability"]
    command += ["--l1-size-gb", str(budget / (1 << 30)), "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    command += ["--chunk-size", str(_BLOCK), "--eviction-trigger-watermark", "0.95", "--eviction-ratio", "0.05"]
    command += ["--supported-transfer-mode", "auto"]
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | OFFLINE, stdout=file, stderr=file) as process,
    ):
        try:
            yield {
                "kv_connector": "LMCacheMPConnector",
                "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port},
            }
        finally:
            process.terminate()


def run(name: str, rungs: Sequence[str], text: Path | None, conversations: int, turns: int, share: float) -> list[Row]:
    """Each store's budget is `share` of the conversations' final raw size. LMCache runs too, if it is installed."""
    check_installed()
    ids = texts.enough_tokens(Model(name), text, conversations * turns * _MESSAGE_TOKENS).tolist()
    length, values = turns * (_MESSAGE_TOKENS + _REPLY_TOKENS), read_geometry(name).values_per_token
    budget, blocks = share * conversations * length * values * 2, _ENGINE_SHARE * conversations * length / _BLOCK
    options = {"model": name, "dtype": "bfloat16", "max_model_len": length, "block_size": _BLOCK}
    options |= {"kv_cache_memory_bytes": 1 << 30, "num_gpu_blocks_override": max(int(blocks), length // _BLOCK) + 1}
    with scratch.folder() as folder:

        def measure(method: str, config: dict[str, Any] | None) -> Row:
            with serving(folder / "log", options | ({"kv_transfer_config": config} if config else {})) as server:
                return _converse(server, method, ids, conversations, turns)

        rows = [measure("no connector", None)]
        if importlib.util.find_spec("lmcache"):
            with _lmcache(folder / "lmcache.log", budget) as config:
                rows.append(replace(measure("LMCache", config), bits_per_value=16))
        for index, rung in enumerate(rungs):
            location = str(folder / f"store-{index}")
            row = measure(rung, transfer_config({"store": location, "rung": rung, "max_bytes": int(budget)}))
            with Store(location) as store:
                stats = store.stats()
            bits = 8 * stats.stored_bytes / max(stats.stored_tokens, 1) / values
            rows.append(replace(row, bits_per_value=bits))
    return rows
