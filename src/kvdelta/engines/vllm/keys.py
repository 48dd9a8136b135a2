"""The keys under which a vLLM process stores caches: the model's, varied by each rank's shard and by each request."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvdelta import arrays
from kvdelta.cache import Producer
from kvdelta.engines.vllm.messages import Shard
from kvdelta.engines.vllm.pages import PagedLayer
from kvdelta.engines.vllm.settings import Settings, served_model
from kvdelta.errors import EngineError, ModelError, UsageError
from kvdelta.format.digests import file_digest
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models.model import Model

_log = logging.getLogger(__name__)


class Rank(NamedTuple):
    tensor: int
    pipeline: int
    layers: Sequence[str]  # vLLM's names for the layers that this rank holds.


def varied(producer: Producer, **changes: object) -> Producer:
    """Return a producer whose identity also covers `changes`, such as an adapter or a salt.

    Changes with false values are ignored, so that an ordinary engine shares its caches with transformers.
    """
    if not any(changes.values()):
        return producer
    text = json.dumps([producer.identity, {name: x for name, x in changes.items() if x}], sort_keys=True, default=repr)
    return dataclasses.replace(producer, identity=hashlib.sha256(text.encode()).hexdigest())


def producer(config: Any, settings: Settings) -> Producer:
    """Return the producer of the whole model's caches, from vLLM's config."""
    served, cache_dtype = config.model_config, config.cache_config.cache_dtype
    info = settings.source_model(served).info_without_weights()
    dtype = getattr(torch, cache_dtype) if cache_dtype in ("bfloat16", "float16") else served.dtype
    is_replaced = served.hf_config_path not in (None, served.model) or callable(served.hf_overrides)
    # vLLM fixes the regime of a RoPE that depends on the length at start-up.
    may_stretch = info.rope or not info.architecture or is_replaced or "longrope" in str(served.hf_overrides)
    return varied(
        info.producer(FORMAT_OF[arrays.dtype_of(dtype)].name, 0),
        served=settings.model not in (None, served.model) and _identity(served_model(served)),
        weights=served.model_weights not in ("", served.model) and _identity(Model(served.model_weights)),
        revision=served.revision,
        quantization=served.quantization,
        config=is_replaced and _contents(served.hf_config),
        overrides=not callable(served.hf_overrides) and served.hf_overrides,
        dummy=config.load_config.load_format == "dummy",
        rope_length=may_stretch and served.max_model_len,
    )


def _identity(model: Model) -> str:
    """Return a digest of weights that vLLM serves, besides those that the predictor uses."""
    try:
        return model.info_without_weights().identity
    except ModelError as error:
        raise EngineError(
            f"kvdelta cannot read the weights {model.name}, which caches are keyed by. Serve a local copy of them."
        ) from error


def _contents(config: Any) -> str:
    """Return a transformers config as text, without the fields that say only where it came from."""

    def kept(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in ("_name_or_path", "transformers_version")}

    return json.dumps(json.loads(json.dumps(config.to_dict(), default=repr), object_hook=kept), sort_keys=True)


def shard(config: Any, replicas: int, rank: Rank, layers: Sequence[PagedLayer], settings: Settings) -> Shard:
    """Describe what a rank holds. `replicas` is how many consecutive tensor ranks hold the same rows.

    A rank that holds all the keys and values, in 16 or 32 bits, has no variation.
    """
    parallel, speculation = config.parallel_config, config.speculative_config
    shards = parallel.tensor_parallel_size // replicas
    has_drafter = speculation and (speculation.use_eagle() or speculation.uses_draft_model())
    variation = {
        "heads": shards > 1 and [rank.tensor // replicas, shards],
        "layers": parallel.pipeline_parallel_size > 1 and list(rank.layers),
        "fp8": [[str(x.sample.dtype), *(scale.tolist() for scale in x.scales.values())] for x in layers if x.scales],
        # transformers orders the channels of latents and states differently, so those are not shared with it.
        "forms": [
            [str(part.dtype), *(part.shape[1:] if layer.group.is_state else ())]
            for layer in layers
            for part in layer.parts.values()
            if "keys" not in layer.parts
        ],
        # Only `auto` names the drafter, because released stores on `static` hold its layers under the model's key.
        "drafter": has_drafter and settings.parsed_rung.method.learns and [speculation.method, speculation.model],
    }
    return Shard(variation, is_replica=rank.tensor % replicas > 0, is_first=not rank.tensor and not rank.pipeline)


class Adapters:
    """Identifies LoRA adapters by their files' contents. vLLM may reload an adapter's files without saying so."""

    def __init__(self) -> None:
        self._digests: dict[int, str | None] = {}

    def digest(self, lora: Any) -> str | None:
        """Return the digest of an adapter's files, or None if it is uncertain which weights vLLM holds.

        They are certain only for a local folder that has not changed since this adapter id was first seen.
        """
        folder = Path(lora.lora_path).expanduser()
        try:
            current = file_digest(folder) if lora.lora_path and folder.is_dir() else None
        except UsageError as error:
            _log.warning("A request bypasses the store, because its adapter cannot be read. %s", error)
            current = None
        if self._digests.setdefault(lora.lora_int_id, current) != current:
            self._digests[lora.lora_int_id] = None
        return self._digests[lora.lora_int_id]
