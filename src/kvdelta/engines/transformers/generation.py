"""`generate` for transformers, resuming from a store."""

import contextlib
import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvdelta import arrays
from kvdelta.cache import Provenance, Tokens, check_token_ids, transformers
from kvdelta.cache.producer.witness import Witness
from kvdelta.engines.transformers import batches, decoding, inputs
from kvdelta.engines.transformers.compressed_cache import CompressedCache
from kvdelta.engines.transformers.prompt import Prompt, message_ends
from kvdelta.engines.transformers.resuming import edit_passes, skipping_cached
from kvdelta.engines.transformers.self_drafting import SelfDrafter, should_draft
from kvdelta.engines.transformers.watching import PassWatcher
from kvdelta.errors import StoreWarning, UsageError
from kvdelta.models import continuation, prefill
from kvdelta.models.model import Model
from kvdelta.store import Store
from kvdelta.store.write import Saved


class Hit(NamedTuple):
    """What the store did for one sequence."""

    reused_tokens: int
    reason: str | None  # Why more of the prompt was not reused. Its last token never is.
    saved: Saved | None  # None if saving failed, was impossible, or goes on in the background.


@dataclass(frozen=True)
class Generation:
    sequences: Tensor  # [sequences, prompt and reply], as `model.generate` gives.
    reused_tokens: int  # Summed over the prompts.
    reason: str | None  # The first reason among `hits`.
    saved: Saved | None  # What was saved of the first sequence.
    output: Any  # Whatever `model.generate` returned.
    hits: tuple[Hit, ...] = ()  # One for each sequence.


def generate(
    model: Any,
    store: Store,
    input_ids: Tokens | None = None,
    *,
    background: bool = False,
    provenance: Provenance | None = None,
    compressed: bool = False,
    checkpoints: Sequence[int] | None = None,
    whole_windows: bool = False,
    self_draft: bool = True,
    **options: Any,
) -> Generation:
    """Restore the longest stored prefix, prefill the rest, call `model.generate(**options)`, and save the cache.

    A store that fails costs time, never the answer: generation goes on by prefill, with a `StoreWarning`. It
    takes greedy search, sampling and speculative decoding, and raises `UsageError` for other ways of decoding.

    Args:
        input_ids: One prompt, or a batch that is padded on the left, with its `attention_mask`.
        background: Whether to return before the cache is saved. See `Store.put_later`.
        provenance: The worst cache that it may resume from. See `Store.get`.
        compressed: Whether to generate from a `CompressedCache` with the store's codec, in less memory.
        checkpoints: For a model with recurrent state or sliding windows: positions in the prompt, padding aside, that
            the next prompt is likely to share. By default, just after the first and the last token that end a turn.
        whole_windows: Whether sliding layers keep every row, so that any token can be resumed. It takes more memory.
        self_draft: With `compressed`: whether the model drafts tokens for itself, where that saves decoding the cache.
    """
    if not isinstance(store, Store):
        raise UsageError(f"`store` is a {type(store).__name__}. Pass a kvdelta.Store, such as Store(path).")
    inputs.check_options(model, options)
    witness = Witness()  # It identifies this model, which may have other weights or adapters than the codec's.
    info = witness.note_pass(Model.wrap(model).loaded)
    settings = decoding.settings_of(model, options)
    decoding.check_mode(settings, options)
    ids, paddings = inputs.padded_batch(input_ids, options.get("attention_mask"), settings.pad_token_id)
    check_token_ids(arrays.of(ids), info.vocabulary)
    speculative, copies = decoding.is_speculative(settings, options), settings.num_return_sequences or 1
    batched = len(ids) * copies > 1 or any(paddings)
    takes_several_tokens = continuation.takes_several_tokens(model)  # This raises for a model that cannot resume.
    if speculative and not takes_several_tokens:
        raise UsageError(
            "This model goes on from its state one token at a time, so it cannot check a draft. Leave it out."
        )
    if batched and (compressed or speculative or (info.rope and ids.shape[1] > info.rope.threshold)):
        raise UsageError(
            "A compressed cache, speculative decoding and prompts past a RoPE's threshold take one unpadded prompt "
            "and one reply. Pass each alone."
        )
    if checkpoints is not None and not (
        isinstance(checkpoints, Collection) and all(type(position) is int and position > 0 for position in checkpoints)
    ):
        raise UsageError(f"`checkpoints` is {checkpoints!r}. Give positions in the prompt, such as [120].")

    mask = (torch.arange(ids.shape[1]) >= torch.tensor(paddings)[:, None]).long().to(model.device)
    if info.doubt:
        if compressed:
            options |= {"use_cache": True, prefill.cache_argument(): CompressedCache(store.codec, model)}
        return _without_store(model, ids, options | {"attention_mask": mask}, info.doubt)

    end_tokens = decoding.end_tokens(settings)
    prompts = [Prompt(model, info, store, row[padding:], padding) for row, padding in zip(ids, paddings, strict=True)]
    method = store.codec.rung.method
    whole = whole_windows or method.needs_rows or method.recomputes
    for prompt in prompts:
        ends = message_ends(prompt.ids, end_tokens) if checkpoints is None else checkpoints
        prepare = prompt.prepare_compressed if compressed else prompt.prepare
        prepare(provenance, settings.prefill_chunk_size, whole or bool(compressed and info.rope), ends)
    sequence_prompts = [prompt for prompt in prompts for _ in range(copies)]
    cache = batches.joined_cache(model, prompts, copies, ids) if batched else prompts[0].cache

    overrides = {"attention_mask": mask, "use_cache": True, prefill.cache_argument(): cache}
    overrides |= {name: None for name in ("cache_implementation", "prefill_chunk_size") if getattr(settings, name)}
    reply_ends = batches.ReplyEnds(sequence_prompts, end_tokens)
    may_draft = compressed and self_draft and not (speculative or info.rope)
    drafter = SelfDrafter(model, cache) if may_draft and should_draft(model, cache, settings, options) else None
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(edit_passes(model, cache, PassWatcher(model, witness).before_pass))
        if speculative:
            hooks.enter_context(skipping_cached(model, cache, ids[0]))
        if batched and transformers.takes_checkpoints(cache):
            hooks.enter_context(edit_passes(model, cache, reply_ends.before_pass))
        output = (drafter or model).generate(input_ids=ids.to(model.device), **(options | overrides))
    sequences = output if isinstance(output, Tensor) else output.sequences

    hits, length = [], int(cache.get_seq_length())
    # A callback or another thread may have changed the model meanwhile, even by a write through `.data`.
    if doubt := witness.note_pass(model, reread=True).doubt:
        warnings.warn(f"The cache was not saved, because {doubt}.", StoreWarning, stacklevel=2)
    for index, (prompt, row) in enumerate(zip(sequence_prompts, sequences.cpu(), strict=True)):
        kept = length
        if batched:
            kept = min(kept, batches.last_position(row, ids.shape[1], end_tokens, settings.pad_token_id))
        if info.rope and not prompt.producer.rope:
            # A pass that ends past the threshold gives its rows the other regime, and any pass with a draft may have.
            kept = min(kept, ids.shape[1] - 1 if speculative else info.rope.threshold)
        tokens, sequence = row[prompt.padding :], index if batched else None
        kept = 0 if doubt else kept - prompt.padding
        saved = prompt.save(
            cache, tokens, length - prompt.padding, sequence, kept, reply_ends.snapshots.get(index), background
        )
        hits.append(Hit(prompt.reused, prompt.reason, saved))
    reused, reason = sum(prompt.reused for prompt in prompts), next((hit.reason for hit in hits if hit.reason), None)
    return Generation(sequences, reused, reason, hits[0].saved, output, tuple(hits))


def _without_store(model: Any, ids: Tensor, options: dict[str, Any], cause: str) -> Generation:
    """Run plain `model.generate`, for a model whose rows no key can stand for."""
    reason = f"the store is not used while {cause}"
    warnings.warn(f"Nothing is restored or saved while {cause}.", StoreWarning, stacklevel=3)
    output = model.generate(input_ids=ids.to(model.device), **options)
    sequences = output if isinstance(output, Tensor) else output.sequences
    return Generation(sequences, 0, reason, None, output, (Hit(0, reason, None),) * len(sequences))


def with_store(model: Any, store: Store, **settings: Any) -> Any:
    """Return a copy of a model whose `generate` resumes from a store, for a `pipeline` or any code that calls it.

    The weights are shared, and `model` itself is unchanged. `settings` are those of `kvdelta.generate`.
    """
    Model.wrap(model)  # Raises for anything but a loaded model.
    twin = copy.copy(model)

    def resuming(inputs: Tokens | None = None, generation_config: Any = None, **options: Any) -> Any:
        ids = options.pop("input_ids", inputs)
        config = twin.generation_config if generation_config is None else generation_config
        return generate(model, store, ids, generation_config=config, **settings | options).output

    vars(twin)["generate"] = resuming
    return twin
