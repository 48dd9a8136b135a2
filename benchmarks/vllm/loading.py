"""`python -m benchmarks vllm-load`: how a long load from a distant store slows another request's tokens."""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.stores.distance import Relay
from benchmarks.vllm.engine import check_installed, transfer_config
from benchmarks.vllm.server import Server, serving
from kvdelta.errors import EngineError
from kvdelta.io import scratch
from kvdelta.models.model import Model
from kvdelta.tools import texts

_BLOCK, _REPEATS, _QUIET_SECONDS, _MOST_NEW_TOKENS = 128, 5, 3.0, 2048


@contextlib.contextmanager
def _generating(server: Server, prompt: Sequence[int]) -> Iterator[list[float]]:
    """Keep another request generating, and yield a list that grows by each token's time of arrival."""
    times, done = list[float](), threading.Event()

    def generate() -> None:
        for _ in server.events(prompt, _MOST_NEW_TOKENS):
            times.append(time.perf_counter())
            if done.is_set():
                break

    (thread := threading.Thread(target=generate)).start()
    try:
        yield times
    finally:
        done.set()
        thread.join()


def _gaps(times: Sequence[float], start: float, stop: float) -> list[float]:
    """Return the gaps between tokens that overlap the time from `start` to `stop`."""
    return [after - before for before, after in itertools.pairwise(times) if start < after and before < stop]


def _settle(server: Server, saved: int) -> None:
    """Wait until the store has `saved` tokens, and then empty vLLM's own cache.

    vLLM updates its counters only in a step, so this sends short requests while it waits.
    """
    while server.metric("kvdelta_saved_tokens_total") < saved:
        if server.metric("kvdelta_dropped_saves_total"):
            raise EngineError("A save was dropped. Check that the store runs, and has room.")
        time.sleep(1)
        server.complete([1], 1)
    server.post("/reset_prefix_cache")


def run(name: str, location: str, rung: str, text: Path | None, tokens: int, delay: float) -> dict[str, float]:
    check_installed()
    stored = max(tokens // _BLOCK, 1) * _BLOCK  # Each prompt is whole blocks and one token, so a hit prefills no more.
    ids = texts.enough_tokens(Model(name), text, stored + _BLOCK + 1).tolist()
    with scratch.folder() as folder, Relay(delay).before(location) as far:
        config = transfer_config({"store": far, "rung": rung, "namespace": folder.name})
        options = {"model": name, "kv_transfer_config": config, "block_size": _BLOCK, "kv_cache_memory_bytes": 1 << 30}
        with serving(folder / "log", options | {"max_model_len": max(stored, _MOST_NEW_TOKENS) + 2 * _BLOCK}) as server:
            server.complete(ids[:8], 2)  # vLLM compiles its sampler in the first request.
            cold = server.complete(ids[: stored + 1], 1)
            quiet, busy, seconds = list[float](), list[float](), list[float]()
            for _ in range(_REPEATS):
                _settle(server, stored)
                with _generating(server, ids[:8][::-1]) as times:
                    time.sleep(_QUIET_SECONDS)
                    reply = server.complete(ids[: stored + 1], 1)
                    time.sleep(_QUIET_SECONDS / 3)
                quiet += _gaps(times[1:], 0, reply.sent)[:-1]
                busy += _gaps(times, reply.sent, reply.times[0])
                seconds.append(reply.times[0] - reply.sent)
            decoding = server.metric("kvdelta_decode_seconds_total")
            counters = ("kvdelta_copied_tokens_total", "kvdelta_loaded_tokens_total")
            time.sleep(_QUIET_SECONDS)  # The other request's reply is saved when it ends.
            server.complete([1], 1)
            copied, saved = server.metric(counters[0]), server.metric("kvdelta_saved_tokens_total")
            server.complete(longer := ids[: stored + _BLOCK + 1], 1)
            _settle(server, int(saved) + _BLOCK)
            copied, loaded = server.metric(counters[0]) - copied, server.metric(counters[1])
            server.complete(ids[: stored + 1], 1)
            server.complete(longer, 1)
            loaded = server.metric(counters[1]) - loaded - stored
    return {
        "reused_tokens": reply.reused,
        "cold_first_token_seconds": cold.times[0] - cold.sent,
        "resumed_first_token_seconds": statistics.median(seconds),
        "quiet_gap_seconds": statistics.fmean(quiet),
        "gap_while_loading_seconds": statistics.fmean(busy),
        "rise": statistics.fmean(busy) / statistics.fmean(quiet),
        "decode_cpu_seconds": decoding / _REPEATS,
        "rise_beyond_decoding": (sum(busy) - decoding) / len(busy) / statistics.fmean(quiet),
        "longest_quiet_gap_seconds": max(quiet),
        "longest_gap_while_loading_seconds": max(busy),
        "tokens_copied_for_one_more_block": copied,
        "tokens_loaded_for_one_more_block": loaded,
    }
