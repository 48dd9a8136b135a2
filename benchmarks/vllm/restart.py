"""`python -m benchmarks vllm`: a prompt after a restart of vLLM, beside a cold prefill and vLLM's own warm cache."""

import statistics
from pathlib import Path

from benchmarks.vllm.engine import check_installed, run_engine, transfer_config
from kvdelta.errors import UsageError
from kvdelta.io import scratch
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.store import Store
from kvdelta.tools import rungs, texts

_NEW_TOKENS, _PROMPTS = 16, 4


def run(name: str, rung: str, text: Path | None, tokens: int) -> dict[str, float | bool]:
    check_installed()
    source, codec = Model(name), rungs.open_codec(name, rung)
    texts.enough_tokens(source, text, tokens * _PROMPTS)
    prompts = [ids.tolist() for ids in texts.windows(source, text, tokens, _PROMPTS)]
    options = {"model": name, "max_model_len": tokens + _NEW_TOKENS, "kv_cache_memory_bytes": 1 << 30}
    warm_up = {"prompts": [prompts[0][:-9:-1]], "new": 2}  # Less than a block, so the store stays cold.
    misses = [{"prompts": [ids], "new": _NEW_TOKENS} for ids in prompts]
    _, *without, own = run_engine(options, [warm_up, *misses, misses[-1]])
    with scratch.folder() as folder:
        options["kv_transfer_config"] = transfer_config({"store": str(folder), "rung": rung})
        _, *saving = run_engine(options, [warm_up, *misses])
        _, resumed = run_engine(options, [warm_up, misses[-1]])
        with Store(folder) as store:
            stats = store.stats()
    if not stats.stored_tokens:
        raise UsageError(f"vLLM saved no whole block of {tokens:,} tokens. Ask for more with --tokens.")
    caches, cold = [prefill.prefill(source.loaded, ids) for ids in prompts], without[-1]
    saving_seconds = sum(result["seconds"] for result in saving) + saving[-1]["flush_seconds"]
    return {
        "prompt_tokens": tokens,
        "reused_tokens": resumed["reused"][0],
        "same_as_warm_cache": all(resumed[field] == own[field] for field in ("reused", "tokens", "logprobs")),
        "cold_first_token_seconds": cold["first_token_seconds"],
        "resumed_first_token_seconds": resumed["first_token_seconds"],
        "load_seconds": resumed["metrics"].get("vllm:kvdelta_load_seconds_total", 0.0),
        "speedup": cold["first_token_seconds"] / resumed["first_token_seconds"],
        "throughput_change_on_misses": sum(result["seconds"] for result in without) / saving_seconds - 1,
        "bits_per_value": 8 * stats.stored_bytes / stats.stored_tokens / (caches[0].numel() / tokens),
        "transformers_bits_per_value": statistics.fmean(8 * len(codec.compress(kv)) / kv.numel() for kv in caches),
    }
