"""What the connector checks and opens when vLLM starts."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kvdelta.cache.layers import Rows
from kvdelta.codec import Codec, encoder_of
from kvdelta.engines.vllm import interface
from kvdelta.engines.vllm.pages import PagedLayer
from kvdelta.engines.vllm.settings import Settings
from kvdelta.engines.vllm.weights import Weights
from kvdelta.errors import EngineError, StoreWarning
from kvdelta.store import Store, engine_of


def check_engine(config: Any) -> None:
    """Refuse an engine whose caches would be stored wrongly."""
    for name in ("decode", "prefill"):
        if getattr(config.parallel_config, f"{name}_context_parallel_size") > 1:
            raise EngineError(
                f"kvdelta cannot serve {name} context parallelism, in which a rank holds only some of the tokens. "
                "Use tensor or pipeline parallelism."
            )
    # vLLM then points `model` at a folder with no weights in it, which every fine-tune of a model would share.
    if "://" in (source := config.model_config.model_weights) or config.load_config.load_format == "tensorizer":
        raise EngineError(
            "kvdelta keys caches by the weights, and cannot read those that vLLM streams from "
            f"{source or 'tensorizer'}. Serve a local copy of them."
        )


def watch_weights(callers: Iterable[Any], device: torch.device) -> Weights:
    """Start watching the model of vLLM's worker, which must be among the objects that led to this call."""
    if not (owners := [each for each in callers if hasattr(type(each), "get_model")]):
        raise interface.unsupported("the connector cannot reach its model, and so would miss a weight update")
    return Weights(owners, owners[0].get_model(), device)


def open_store(config: Any, layers: Sequence[PagedLayer], settings: Settings) -> Store:
    """Open a rank's store. The model is loaded only for a rung that is calibrated on its weights."""
    rung, options = settings.parsed_rung, settings.store_options()
    if not rung.fit:
        store = Store(settings.store, Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser), **options)
        engine_of(store).note_config(None, config.model_config.hf_config)
        return store
    remedy = f"The rung {rung} is calibrated on the whole model. Use auto, which learns what each rank holds."
    if config.parallel_config.tensor_parallel_size > 1 or config.parallel_config.pipeline_parallel_size > 1:
        raise EngineError(f"A rank holds only a shard of the cache. {remedy}")
    if rung.method.needs_rows and any(layer.group.needs_checkpoints for layer in layers):
        message = f"The rung {rung} needs every row, so static takes its place. Add --disable-hybrid-kv-cache-manager."
        warnings.warn(message, StoreWarning, stacklevel=1)
    with torch.inference_mode(False):  # Calibration may need gradients.
        model = settings.source_model(config.model_config)
        store = Store.for_model(settings.store, model, settings.rung, small_model=settings.small_model, **options)
    rows = (Rows(layer.empty(0)) for layer in layers if not layer.group.is_state)
    if encoder_of(store.codec).shapes not in (None, tuple(layer.shape for layer in rows)):
        raise EngineError(f"vLLM's layers are not the model's own, as with speculative decoding. {remedy}")
    return store
