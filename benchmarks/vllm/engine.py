"""Giving batches of prompts to vLLM's offline engine, in a new process that runs this file."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvdelta.errors import EngineError
from kvdelta.io import scratch

OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def check_installed() -> None:
    if not importlib.util.find_spec("vllm"):
        raise EngineError("vLLM is not installed here. Run this from the environment that has it.")


def failure(log: str) -> EngineError:
    """Return an error that quotes the causes in vLLM's log."""
    causes = "\n".join(dict.fromkeys(re.findall(r"\w+Error: .*", log))) or log[-1500:]
    return EngineError(f"vLLM failed. Check that it runs this model.\n{causes}")


def transfer_config(settings: dict[str, Any], role: str = "kv_both") -> dict[str, Any]:
    names = {"kv_connector": "KVDeltaConnector", "kv_connector_module_path": "kvdelta.engines.vllm.connector"}
    return {**names, "kv_role": role, "kv_connector_extra_config": settings}


def run_engine(options: dict[str, Any], batches: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Start vLLM with these options, and give it one batch after another.

    A batch has `prompts`, as lists of tokens, and `new`. It may have a `salt`, a `lora` folder, and `reset`
    to empty vLLM's own cache first. The last result also has the time that was left of the background saves.
    """
    with scratch.folder() as folder:
        (job := folder / "job.json").write_text(json.dumps([options, batches]))
        environment = os.environ | OFFLINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        command = [sys.executable, "-m", __name__, str(job)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise failure(done.stdout + done.stderr)
        return list(json.loads(job.read_text()))


def _serve(job: Path) -> None:
    from prometheus_client import REGISTRY
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
    from vllm.lora.request import LoRARequest

    options, batches = json.loads(job.read_text())
    if transfer := options.get("kv_transfer_config"):
        options["kv_transfer_config"] = KVTransferConfig(**transfer)
    engine, results = LLM(**{"enforce_eager": True, "disable_log_stats": False} | options), []
    for index, batch in enumerate(batches, 1):
        prompts = [
            {"prompt_token_ids": ids} | ({"cache_salt": batch["salt"]} if "salt" in batch else {})
            for ids in batch["prompts"]
        ]
        sampling = SamplingParams(temperature=0, max_tokens=batch["new"], ignore_eos=True, logprobs=0)
        lora = LoRARequest(f"adapter-{index}", index, batch["lora"]) if "lora" in batch else None
        if batch.get("reset"):
            engine.reset_prefix_cache()
        began = time.perf_counter()
        outputs = engine.generate(prompts, sampling, lora_request=lora, use_tqdm=False)
        seconds, replies = time.perf_counter() - began, [output.outputs[0] for output in outputs]
        while engine.llm_engine.engine_core.engine_core.scheduler.has_requests():  # As a server would go on stepping.
            engine.llm_engine.step()
        results.append(
            {
                "seconds": seconds,
                "first_token_seconds": outputs[0].metrics.first_token_latency,
                "reused": [output.num_cached_tokens for output in outputs],
                "tokens": [list(reply.token_ids) for reply in replies],
                "logprobs": [[next(iter(step.values())).logprob for step in reply.logprobs] for reply in replies],
                "metrics": {x.name: x.value for family in REGISTRY.collect() for x in family.samples},
            }
        )
    began = time.perf_counter()
    ensure_kv_transfer_shutdown()
    results[-1]["flush_seconds"] = time.perf_counter() - began
    job.write_text(json.dumps(results))
    engine.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
