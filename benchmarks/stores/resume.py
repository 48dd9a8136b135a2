"""Resuming a conversation from disk, and sharing a system prompt."""

from pathlib import Path
from typing import Any

import torch

from kvdelta.codec import Codec
from kvdelta.engines.transformers.generation import generate
from kvdelta.errors import KVDeltaError
from kvdelta.io import scratch
from kvdelta.models import prefill
from kvdelta.models.model import Model, load_model
from kvdelta.store import Store
from kvdelta.tools import texts
from kvdelta.tools.meters import measure

_CONVERSATIONS, _OWN_TOKENS = 20, 200


def first_token(name: str, predictor: str, text: Path | None, tokens: int) -> dict[str, float]:
    """Time the first token after a prefill and after a restore, which includes the look-up and the save."""
    source = Model(name)
    (ids,), model, wide = texts.windows(source, text, tokens, 1), source.loaded, load_model(source.name, torch.float32)
    options: dict[str, Any] = {"max_new_tokens": 1, "do_sample": False}
    cold = measure(lambda: wide.generate(ids[None], attention_mask=torch.ones_like(ids)[None], **options), 2)
    with prefill.quick_products(model):
        own = measure(lambda: model.generate(ids[None], attention_mask=torch.ones_like(ids)[None], **options), 2)
    with scratch.folder() as folder, Store(folder, Codec.on_rung(model, predictor)) as store:
        with prefill.quick_products(model):
            generate(model, store, ids, background=False, **options)
        warm = measure(lambda: generate(model, store, ids, background=False, **options), 3)
        stored = store.stats().stored_bytes
    return {
        "tokens": tokens,
        "reused_tokens": warm.result.reused_tokens,
        "stored_bytes": stored,
        "fp32_prefill_seconds": cold.seconds,
        "resume_seconds": warm.seconds,
        "own_dtype_prefill_seconds": own.seconds,
        "speedup": cold.seconds / warm.seconds,
        "speedup_over_fastest": min(cold.seconds, own.seconds) / warm.seconds,
    }


def shared_prompt(name: str, predictor: str, text: Path | None, tokens: int) -> dict[str, float]:
    """Compare a store's size with one frame for the shared prompt and one for each conversation's own tokens."""
    source, codec = Model(name), Codec.on_rung(name, predictor)
    ids = texts.enough_tokens(source, text, tokens + _CONVERSATIONS * _OWN_TOKENS)
    prompt = prefill.prefill(source.loaded, ids[:tokens])
    ideal = prompt_bytes = len(codec.compress(prompt))
    with scratch.folder() as folder, Store(folder, codec) as store:
        for own in ids[tokens:].split(_OWN_TOKENS)[:_CONVERSATIONS]:
            kv = prefill.prefill(source.loaded, torch.cat([ids[:tokens], own]))
            ideal += len(codec.compress(kv, start=tokens))
            if store.put(kv).tokens != len(kv):
                raise KVDeltaError("The conversations do not fit the store's default cap. Use fewer tokens.")
        stats = store.stats()
    return {
        "conversations": stats.conversations,
        "raw_bytes": stats.raw_bytes,
        "stored_bytes": stats.stored_bytes,
        "ideal_bytes": ideal,
        "stored_over_ideal": stats.stored_bytes / ideal,
        "copies_of_prompt": 1 + (stats.stored_bytes - ideal) / prompt_bytes,
    }
