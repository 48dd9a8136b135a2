"""What the connector settles when vLLM starts: who produces its caches, what each rank holds, and the codec."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvdelta.cache import Producer
from kvdelta.cache.layers import Rows
from kvdelta.codec import Codec, encoder_of
from kvdelta.engines.vllm.messages import Shard
from kvdelta.engines.vllm.pages import PagedLayer
from kvdelta.engines.vllm.settings import Settings, varied
from kvdelta.errors import EngineError, StoreWarning
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.store import Store, engine_of


class Rank(NamedTuple):
    tensor: int
    pipeline: int
    layers: Sequence[str]  # vLLM's names for them.


def check_engine(config: Any) -> None:
    """Refuse what would otherwise be stored wrongly."""
    for name in ("decode", "prefill"):
        if getattr(config.parallel_config, f"{name}_context_parallel_size") > 1:
            raise EngineError(
                f"kvdelta cannot serve {name} context parallelism, in which a rank holds only some of the tokens. "
                "Use tensor or pipeline parallelism."
            )


def producer(config: Any, settings: Settings) -> Producer:
    """Of the whole model's caches. `config` is vLLM's."""
    served, kind = config.model_config, config.cache_config.cache_dtype
    info = settings.checkpoint(served).info_without_weights()
    dtype = getattr(torch, kind) if kind in ("bfloat16", "float16") else served.dtype
    return varied(
        info.producer(FORMAT_OF[dtype].name, 0),
        served=settings.model and served.model,
        revision=served.revision,
        quantization=served.quantization,
        overrides=served.hf_overrides,
        dummy=config.load_config.load_format == "dummy",
        rope_length=(info.rope or not info.architecture) and served.max_model_len,  # vLLM fixes the regime at start-up.
    )


def shard(config: Any, replicas: int, rank: Rank, layers: Sequence[PagedLayer], settings: Settings) -> Shard:
    """`replicas` is how many tensor ranks in a row hold the same. A whole cache of keys and values has no variation."""
    parallel, guessing = config.parallel_config, config.speculative_config
    shards = parallel.tensor_parallel_size // replicas
    has_drafter = guessing and (guessing.use_eagle() or guessing.uses_draft_model())
    variation = {
        "heads": shards > 1 and [rank.tensor // replicas, shards],
        "layers": parallel.pipeline_parallel_size > 1 and list(rank.layers),
        "fp8": [[str(x.sample.dtype), *(scale.tolist() for scale in x.scales.values())] for x in layers if x.scales],
        # transformers orders the channels of latents and states in its own way.
        "forms": [
            [str(part.dtype), *(part.shape[1:] if layer.group.is_state else ())]
            for layer in layers
            for part in layer.parts.values()
            if "keys" not in layer.parts
        ],
        # Only `auto` names the drafter. Stores on `static` have always held its layers under the model's own key.
        "drafter": has_drafter and settings.parsed_rung.method.learns and [guessing.method, guessing.model],
    }
    return Shard(variation, rank.tensor % replicas > 0, not rank.tensor and not rank.pipeline)


def open_store(config: Any, layers: Sequence[PagedLayer], settings: Settings) -> Store:
    """A rank's. Only a rung that is calibrated on the checkpoint loads it."""
    rung, options = settings.parsed_rung, settings.store_options()
    if not rung.fit:
        store = Store(settings.store, Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser), **options)
        engine_of(store).note_config(None, config.model_config.hf_config)
        return store
    remedy = f"The rung {rung} is calibrated on the whole checkpoint. Use auto, which learns what each rank holds."
    if config.parallel_config.tensor_parallel_size > 1 or config.parallel_config.pipeline_parallel_size > 1:
        raise EngineError(f"A rank holds only a shard of the cache. {remedy}")
    if rung.method.needs_rows and any(layer.group.needs_checkpoints for layer in layers):
        message = f"The rung {rung} needs every row, so static takes its place. Add --disable-hybrid-kv-cache-manager."
        warnings.warn(message, StoreWarning, stacklevel=1)
    with torch.inference_mode(False):  # Calibration may need gradients.
        model = settings.checkpoint(config.model_config)
        store = Store.for_model(settings.store, model, settings.rung, small_model=settings.small_model, **options)
    rows = (Rows(layer.empty(0)) for layer in layers if not layer.group.is_state)
    if encoder_of(store.codec).shapes not in (None, tuple(layer.shape for layer in rows)):
        raise EngineError(f"vLLM's layers are not those of the checkpoint, as with speculative decoding. {remedy}")
    return store
