"""`generate` for transformers, resuming from a store."""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import KVCache, Producer, Provenance, Tokens, check_token_ids, token_tensor
from kvdelta.engines.transformers import decoding
from kvdelta.engines.transformers.compressed_cache import PREFILL_TOKENS, CompressedCache
from kvdelta.engines.transformers.resuming import skipping_cached
from kvdelta.errors import KVDeltaError, StoreWarning, UsageError
from kvdelta.kernels.words import FORMAT_OF
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.store import Store
from kvdelta.store.writer import Saved

_NOT_TOKENS = ("pixel", "image", "video", "audio", "_embeds", "position", "token_type", "adapter_names")
_OWN_CACHE = ("cache", "past_key_values", "cache_implementation")
_GUIDANCE = ("negative_prompt_ids", "negative_prompt_attention_mask")  # These run with a cache of their own.


@dataclass(frozen=True)
class Generation:
    sequences: Tensor  # [1, prompt and reply], as `model.generate` gives.
    reused_tokens: int
    reason: str | None  # Why more of the prompt was not reused. Its last token never is.
    saved: Saved | None  # None if saving failed, was impossible, or goes on in the background.
    output: Any  # Whatever `model.generate` returned.


def _check_options(model: Any, length: int, options: dict[str, Any]) -> None:
    """A store finds caches by their tokens, so nothing else may shape them."""
    for name, value in options.items():
        if value is None or name in _GUIDANCE:
            continue
        if name == "attention_mask":
            mask = torch.as_tensor(value)
            if mask.numel() != length or not mask.all():
                raise UsageError(
                    "Padding and custom masks change the cache but not its tokens. Pass one prompt, unpadded."
                )
        elif (isinstance(value, Tensor) and not name.endswith("_token_id")) or any(
            word in name for word in _NOT_TOKENS
        ):
            raise UsageError(
                f"`{name}` changes the cache but not its tokens, so no store can key it. Call model.generate."
            )
        elif name in _OWN_CACHE:
            raise UsageError(f"`{name}` cannot be used, because the store supplies the cache. Leave it out.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UsageError(
            "Prompt tuning adds rows that no token stands for, so no store can key them. Call model.generate."
        )


def _save(
    store: Store, cache: Any, sequence: Tensor, producer: Producer, limit: int | None, background: bool
) -> Saved | None:
    try:
        length = cache.get_seq_length()
        kept = length if limit is None else min(length, limit)
        if not kept:
            return None
        if isinstance(cache, CompressedCache):
            cache.crop(kept - length)
            return cache.save(store)
        kv = KVCache.from_transformers(cache, sequence[:length])
        kv = kv.slice(0, kept)
        kv.producer = producer
        if not background:
            return store.put(kv)
        store.put_later(kv)
    except KVDeltaError as error:
        warnings.warn(f"The cache was not saved. {error}", StoreWarning, stacklevel=3)
    return None


def generate(
    model: Any,
    store: Store,
    input_ids: Tokens | None = None,
    *,
    background: bool = False,
    provenance: Provenance | None = None,
    compressed: bool = False,
    **options: Any,
) -> Generation:
    """Restore the longest stored prefix, prefill the rest, call `model.generate(**options)`, and save the cache.

    A store that fails costs time, never the answer: generation goes on by prefill, with a `StoreWarning`. It
    takes greedy search, sampling and speculative decoding, and raises `UsageError` for other ways of decoding.

    Args:
        background: Whether to return before the cache is saved. See `Store.put_later`.
        provenance: The worst cache that it may resume from. See `Store.get`.
        compressed: Whether to generate from a `CompressedCache` with the store's codec, in less memory and more time.
    """
    ids = token_tensor([] if input_ids is None else input_ids)
    _check_options(model, len(ids), options)
    if not len(ids):
        raise UsageError("The prompt is empty. Pass its token ids as `input_ids`.")
    info = Model.wrap(model).info  # Not the codec's: this model may have other weights or adapters by now.
    check_token_ids(ids, info.vocabulary)
    settings = decoding.settings_of(model, options)
    decoding.check_mode(settings, options)
    speculative = decoding.is_speculative(settings, options)
    producer = info.producer(FORMAT_OF[model.dtype].name, len(ids))
    storable = not producer.rope.startswith("dynamic")
    last_changes_regime = info.producer(producer.dtype, len(ids) - 1) != producer
    cache: Any = CompressedCache(store.codec, model) if compressed else prefill.new_cache(model, whole=True)
    reason: str | None = "the prompt is past the threshold of a dynamic RoPE, where each length has other keys"
    if storable and compressed:
        loaded = 0 if last_changes_regime else cache.load(store, ids[:-1], provenance=provenance)
        reason = f"the store has only {loaded:,} tokens that can stay compressed" if loaded < len(ids) - 1 else None
    elif storable:
        found, reason = store.lookup(ids[:-1], producer=producer, provenance=provenance, device=model.device)
        cache = found.to_transformers() if found else cache
        del found
    reused = cache.get_seq_length()

    # The last token always runs apart, so that a prompt gets the same logits whether the rest was restored or not.
    # That is impossible only where the last token is what takes the prompt into another RoPE regime.
    chunk = None if producer.rope else settings.prefill_chunk_size  # Early chunks would fall in the shorter regime.
    if compressed and not producer.rope:
        cache.prefill(ids[:-1], chunk or PREFILL_TOKENS)
    elif reused < len(ids) - 1 and not last_changes_regime:
        for piece in ids[reused:-1].split(chunk or len(ids)):
            prefill.run(model, piece, cache)
    prompt = ids[None].to(model.device)
    fixed = {"attention_mask": torch.ones_like(prompt), "use_cache": True, prefill.cache_argument(): cache}
    fixed |= {name: None for name in ("cache_implementation", "prefill_chunk_size") if getattr(settings, name)}
    with skipping_cached(model, cache, ids) if speculative else contextlib.nullcontext():
        output = model.generate(input_ids=prompt, **(options | fixed))
    sequences = output if isinstance(output, Tensor) else output.sequences
    limit = None
    if info.rope and not producer.rope:
        # A pass that ends past the threshold gives all its rows the other regime, and any pass with a draft may have.
        limit = len(ids) - 1 if speculative else info.rope.threshold
    saved = _save(store, cache, sequences[0], producer, limit, background) if storable else None
    return Generation(sequences, reused, reason, saved, output)
