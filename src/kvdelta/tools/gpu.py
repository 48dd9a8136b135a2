"""`kvdelta bench gpu`: the time to restore on a GPU, beside a bf16 prefill and a raw copy from pinned memory."""

import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdelta import arrays, kernels
from kvdelta.arrays import Device
from kvdelta.codec import Codec, codec_for
from kvdelta.errors import UsageError
from kvdelta.fitting.calibration import fit_from_caches, fit_profile
from kvdelta.models.model import Model, load_model
from kvdelta.models.prefill import run_fresh
from kvdelta.predictors.registry import FITS
from kvdelta.predictors.rung import Rung
from kvdelta.tools import texts

RUNGS = ("fast", "static", "layerwise", "layerwise@2", "linear", "linear@1", "draft")
LENGTHS = (1024, 8192, 32768)
SHAPE = {  # The widths of Llama-3-8B, with a smaller vocabulary.
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 16384,
}
# A rung that decodes one layer after another is slow to calibrate, and its time grows with depth as a prefill's does,
# so a few layers are enough. The other rungs decode all layers at once, and need them all to fill the device.
LAYERS, FEW_LAYERS = 32, 4
CALIBRATION_TOKENS = 4096
REPEATS = 3


@dataclass(frozen=True)
class Row:
    method: str
    layers: int
    tokens: int
    bits_per_value: float | None
    seconds: float  # From the host's memory to a cache on the device.
    cache_bytes_per_second: float
    speedup: float  # The prefill's time divided by this row's.
    same_as_cpu: bool | None  # Whether the CPU writes the same frame, and restores the same cache from it.


def run(model: str | None, device: str, names: Sequence[str], lengths: Sequence[int]) -> list[Row]:
    """Measure each rung at each length. Without a model, use random weights, which give real times but not sizes."""
    target, rungs = arrays.device_of(device), [Rung.parse(name) for name in names]
    if os.environ.get("KVDELTA_KERNELS"):
        raise UsageError("This benchmark compares two back ends, and KVDELTA_KERNELS forces one. Unset it.")
    if kernels.select(device=target).name != "triton":
        raise UsageError(f"The GPU kernels do not run on {target}. Name a CUDA device, and install kvdelta[triton].")
    if model:
        source = Model(model)
        network, codecs = load_model(source.name, torch.bfloat16).to(target), [Codec.on_rung(source, x) for x in rungs]
        return _compare_all(network, codecs, [texts.windows(source, None, length, 1)[0] for length in lengths])
    rows = []
    for sequentially, layers in ((False, LAYERS), (True, FEW_LAYERS)):
        if these := [rung for rung in rungs if getattr(rung.method, "needs_earlier_layers", True) == sequentially]:
            network = _random_model(target, layers)
            codecs = [_fitted(network, rung) for rung in these]
            rows += _compare_all(network, codecs, [_random_tokens(length) for length in lengths])
    return rows


def _random_tokens(count: int) -> Tensor:
    return torch.randint(SHAPE["vocab_size"], (count,), generator=torch.Generator().manual_seed(count))


def _random_model(device: Device, layers: int) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig.from_dict({**SHAPE, "num_hidden_layers": layers, "max_position_embeddings": 1 << 17})
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _fitted(network: Any, rung: Rung) -> Codec:
    """Return a codec for a rung. Its profile is fitted on caches where possible, as in a store on `auto`."""
    if not rung.fit:
        return Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser)
    if FITS[rung.fit].fits_on_caches:
        caches = [run_fresh(network, _random_tokens(CALIBRATION_TOKENS)).to("cpu")]
        return codec_for(fit_from_caches(caches, network.config, rung.fit, name="bench", progress=True), rung)
    source = Model.wrap(network)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no usable tokenizer")
        fit_profile(source, rung.fit, tokens=CALIBRATION_TOKENS, helper=None, progress=True)
    return Codec.on_rung(source, rung)


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    """Return the time of the fastest run. The first run also compiles kernels and moves weights."""
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        work()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _compare_all(network: Any, codecs: Sequence[Codec], prompts: Sequence[Tensor]) -> list[Row]:
    """Measure every prompt. Only the shortest is also coded on the CPU, since the longest would take minutes."""
    shortest = min(map(len, prompts))
    return [row for tokens in prompts for row in _compare(network, codecs, tokens, len(tokens) == shortest)]


def _compare(network: Any, codecs: Sequence[Codec], tokens: Tensor, with_cpu: bool) -> Iterator[Row]:
    kv = run_fresh(network, tokens)
    device, prefill = kv.device, _seconds(kv.device, lambda: run_fresh(network, tokens))

    def row(method: str, size: int | None, seconds: float, same: bool | None = None) -> Row:
        bits = None if size is None else 8 * size / kv.numel()
        return Row(method, len(kv.layers), len(kv), bits, seconds, kv.nbytes / seconds, prefill / seconds, same)

    yield row("bf16 prefill", None, prefill)
    pinned = torch.zeros(kv.nbytes, dtype=torch.uint8).pin_memory()
    yield row("raw copy", kv.nbytes, _seconds(device, lambda: pinned.to(device, non_blocking=True)))
    for codec in codecs:
        blob, same = codec.compress(kv), None
        restore = functools.partial(codec.decompress, blob, device=device)
        if with_cpu:
            same = blob == codec.compress(kv.to("cpu")) and restore().same_bits(codec.decompress(blob))
        yield row(str(codec.rung), len(blob), _seconds(device, restore), same)
