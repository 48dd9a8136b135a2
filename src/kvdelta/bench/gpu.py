"""Restoring on a GPU, beside a bf16 prefill and a raw copy from pinned host memory."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdelta import kernels
from kvdelta.bench import texts
from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.errors import UsageError
from kvdelta.models.model import Model, load_model
from kvdelta.models.prefill import run_fresh
from kvdelta.predictors.calibration import fit_profile
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile

SHAPE = {  # Llama-3-8B's, but for its depth and its vocabulary.
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 16384,
}
CALIBRATION_TOKENS = 8192
REPEATS = 5


@dataclass(frozen=True)
class Row:
    method: str
    tokens: int
    bits_per_value: float | None
    seconds: float  # From the host's memory to a cache on the device.
    cache_bytes_per_second: float
    speedup: float  # Over the prefill.
    same_as_cpu: bool | None  # Whether both write the same frame, and restore the same cache from it.


def run(model: str | None, device: str, names: Sequence[str], lengths: Sequence[int]) -> list[Row]:
    """Without a model it makes one with random weights, whose times mean something and whose sizes do not."""
    target, rungs = kernels.usable_device(device), [Rung.parse(name) for name in names]
    if os.environ.get("KVDELTA_KERNELS"):
        raise UsageError("This benchmark compares two back ends, and KVDELTA_KERNELS forces one. Unset it.")
    if kernels.select(device=target).name != "triton":
        raise UsageError(f"The GPU kernels do not run on {target}. Name a CUDA device, and install kvdelta[triton].")
    source = Model(model) if model else Model.wrap(_random_model(target))
    network = load_model(source.name, torch.bfloat16).to(target) if model else source.loaded
    if not model:
        _calibrate(source, rungs)
    codecs, rows = [Codec.on_rung(source, rung) for rung in rungs], list[Row]()
    for length in lengths:
        drawn = torch.randint(source.info.vocabulary, (length,), generator=torch.Generator().manual_seed(0))
        rows += _compare(network, codecs, texts.windows(source, None, length, 1)[0] if model else drawn)
    return rows


def _random_model(device: torch.device) -> Any:
    """The same one every time, so that its profiles are found again."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        config = LlamaConfig.from_dict({**SHAPE, "max_position_embeddings": 1 << 17})
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().to(device)


def _calibrate(source: Model, rungs: Sequence[Rung]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no usable tokenizer")
        for rung in rungs:
            if rung.fit and not profile.named(profile.DEFAULT_NAME, rung.fit, source.info.identity):
                fit_profile(source, rung.fit, tokens=CALIBRATION_TOKENS, helper=None, progress=True)


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    """The best run. The first also compiles kernels and moves weights."""
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        work()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _compare(network: Any, codecs: Sequence[Codec], tokens: Tensor) -> Iterator[Row]:
    kv = run_fresh(network, tokens)
    device, prefill = kv.device, _seconds(kv.device, lambda: run_fresh(network, tokens))

    def row(method: str, size: int | None, seconds: float, same: bool | None = None) -> Row:
        bits = None if size is None else 8 * size / kv.numel()
        return Row(method, len(kv), bits, seconds, kv.nbytes / seconds, prefill / seconds, same)

    yield row("bf16 prefill", None, prefill)
    pinned = torch.zeros(kv.nbytes, dtype=torch.uint8).pin_memory()
    yield row("raw copy", kv.nbytes, _seconds(device, lambda: pinned.to(device, non_blocking=True)))
    for codec in codecs:
        yield row(str(codec.rung), *_restore(codec, kv))


def _restore(codec: Codec, kv: KVCache) -> tuple[int, float, bool]:
    blob = codec.compress(kv)
    expected = kv if codec.rung.provenance == "exact" else codec.decompress(blob)
    same = blob == codec.compress(kv.to("cpu")) and codec.decompress(blob, device=kv.device).same_bits(expected)
    return len(blob), _seconds(kv.device, lambda: codec.decompress(blob, device=kv.device)), same
