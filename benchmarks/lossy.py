"""`python -m benchmarks lossy`: each rung's KL on a long continuation, beside TurboQuant's over several rotations.

One rotation and a few predictions give a KL that is too noisy to find the rate at which a rung equals TurboQuant.
"""

import copy
import inspect
import json
import queue
import sched
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from kvdelta import Codec, KVCache
from kvdelta.errors import UsageError
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.tools import rungs, texts


@dataclass(frozen=True)
class Row:
    text: str
    method: str
    bits_per_value: float
    kl: float  # In nats per token, from the exact cache's predictions.


def agent_text() -> str:
    """Return a coding agent's session, in which a file is read, edited and read again before another is read."""

    def call(name: str, **arguments: str) -> str:
        return f"assistant: <tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>\n"

    file = inspect.getsource(sched)[:5200].rpartition("\n")[0]
    edited = file.replace("_sequence_generator", "_counter").replace('"""Enter a new event', '"""Add an event')
    return "".join(
        [
            "system: You are a coding agent. Use the tools read_file, replace and run to do what the user asks.\n",
            "user: In sched.py, give _sequence_generator a shorter name, and then check whether queue.py needs the ",
            "same change.\n",
            call("read_file", path="sched.py") + f"tool: {file}\n",
            call("replace", path="sched.py", old="_sequence_generator", new="_counter"),
            "tool: Replaced 2 occurrences.\n",
            call("replace", path="sched.py", old='"""Enter a new event', new='"""Add an event'),
            "tool: Replaced 1 occurrence.\n",
            "assistant: I will read the file again, to check the edits.\n",
            call("read_file", path="sched.py") + f"tool: {edited}\n",
            "assistant: Both edits are in place. Now the other file.\n",
            call("read_file", path="queue.py") + f"tool: {inspect.getsource(queue)}\n",
        ]
    )


class _Widened(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _in_fp32(model: Any) -> Any:
    """Return a model that shares these weights, and computes in fp32 by widening each only while it is used."""
    wide = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for module in list(wide.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    return wide


def _through(codec: Codec, kv: KVCache) -> tuple[KVCache, float]:
    blob = codec.compress(kv)
    return codec.decompress(blob), 8 * len(blob) / kv.numel()


def _through_turboquant(kv: KVCache, seed: int) -> tuple[KVCache, float]:
    """Quantise to 4 bits. Its rotations are fixed, so flipping the signs of random channels gives another."""
    chance = torch.Generator().manual_seed(seed)
    signs = [torch.randint(2, part[:, :1].shape, generator=chance) * 2 - 1 for part in (*kv.keys, *kv.values)]

    def flipped(cache: KVCache) -> KVCache:
        parts = [part * sign for part, sign in zip((*cache.keys, *cache.values), signs, strict=True)]
        return cache.with_rows(parts[: len(kv.keys)], parts[len(kv.keys) :])

    restored, bits = _through(Codec("static", bits=4), flipped(kv))
    return flipped(restored), bits


def run(
    name: str,
    paths: Sequence[Path | None],
    names: Sequence[str],
    profile: str | None,
    context: int,
    scored: int,
    rotations: int,
    track: Progress,
) -> list[Row]:
    """Score the predictions that follow the first `context` tokens of each text. None is the agent's session."""
    source, rows = Model(name), []
    texts.check_context(source, context + scored)
    codecs, judge = {rung: rungs.open_codec(source, rung, profile) for rung in names}, _in_fp32(source.loaded)

    def predict(kv: KVCache, ids: Tensor) -> Tensor:
        return prefill.log_probabilities(judge, ids[context:], kv.to_transformers(dtype=torch.float32))

    for path in track(paths, "Scoring the texts"):
        if path:
            ids = texts.windows(source, path, context + scored, 1)[0]
        elif (
            len(ids := torch.tensor(source.tokenizer(agent_text())["input_ids"][: context + scored])) < context + scored
        ):
            raise UsageError(f"The agent's session has only {len(ids):,} tokens. Ask for fewer with --tokens.")
        kv = prefill.prefill(source.loaded, ids[:context])
        exact = predict(kv, ids)
        trials = {rung: map(_through, [codec], [kv]) for rung, codec in codecs.items()}
        for method, results in (
            trials | {"TurboQuant 4": map(_through_turboquant, [kv] * rotations, range(rotations))}
        ).items():
            scores = [(bits, float((exact.exp() * (exact - predict(x, ids))).sum(1).mean())) for x, bits in results]
            rows.append(Row(path.name if path else "agent", method, *map(statistics.fmean, zip(*scores, strict=True))))
    return rows
