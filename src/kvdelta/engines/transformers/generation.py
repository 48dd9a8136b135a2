"""`generate` for transformers, resuming from a store."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import Provenance, Tokens, check_token_ids, transformers
from kvdelta.cache.producer.witness import Witness
from kvdelta.engines.transformers import decoding, inputs
from kvdelta.engines.transformers.compressed_cache import CompressedCache
from kvdelta.engines.transformers.prompt import Prompt, text_ends
from kvdelta.engines.transformers.resuming import Inputs, edit_passes, skipping_cached
from kvdelta.engines.transformers.self_drafting import SelfDrafter, applies
from kvdelta.errors import StoreWarning, UsageError
from kvdelta.models import continuation, prefill
from kvdelta.models.model import Model
from kvdelta.store import Store
from kvdelta.store.snapshots import Snapshot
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
    reason: str | None  # The first of the hits' reasons.
    saved: Saved | None  # The first sequence's.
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
            the next prompt is likely to share. By default, just after the last token that ends a turn.
        whole_windows: Whether sliding layers keep every row, so that any token can be resumed. It takes more memory.
        self_draft: With `compressed`: whether the model drafts tokens for itself, where that saves decoding the cache.
    """
    if not isinstance(store, Store):
        raise UsageError(f"`store` is a {type(store).__name__}. Pass a kvdelta.Store, such as Store(path).")
    inputs.check_options(model, options)
    witness = Witness()  # The codec's model is not asked: this one may have other weights or adapters by now.
    info = witness.note_pass(Model.wrap(model).loaded)
    settings = decoding.settings_of(model, options)
    decoding.check_mode(settings, options)
    ids, paddings = inputs.padded_batch(input_ids, options.get("attention_mask"), settings.pad_token_id)
    check_token_ids(ids, info.vocabulary)
    speculative, copies = decoding.is_speculative(settings, options), settings.num_return_sequences or 1
    batched = len(ids) * copies > 1 or any(paddings)
    if not continuation.takes_several_tokens(model) and speculative:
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

    end_tokens = set(
        torch.as_tensor(settings.eos_token_id if settings.eos_token_id is not None else []).flatten().tolist()
    )
    prompts = [Prompt(model, info, store, row[padding:], padding) for row, padding in zip(ids, paddings, strict=True)]
    method = store.codec.rung.method
    whole = whole_windows or method.needs_rows or method.recomputes
    for prompt in prompts:
        ends = text_ends(prompt.ids, end_tokens) if checkpoints is None else checkpoints
        prepare = prompt.prepare_compressed if compressed else prompt.prepare
        prepare(provenance, settings.prefill_chunk_size, whole or bool(compressed and info.rope), ends)
    owners = [prompt for prompt in prompts for _ in range(copies)]  # Of each sequence.
    cache = _batch(model, prompts, copies, ids) if batched else prompts[0].cache

    fixed = {"attention_mask": mask, "use_cache": True, prefill.cache_argument(): cache}
    fixed |= {name: None for name in ("cache_implementation", "prefill_chunk_size") if getattr(settings, name)}
    at_end: dict[int, Snapshot] = {}
    may_draft = compressed and self_draft and not (speculative or info.rope)
    drafter = SelfDrafter(model, cache) if may_draft and applies(model, cache, settings, options) else None
    with contextlib.ExitStack() as hooks:
        if speculative:
            hooks.enter_context(skipping_cached(model, cache, ids[0]))
        if batched and transformers.takes_checkpoints(cache):
            seen = [row[:-1].tolist() for row in ids.repeat_interleave(copies, 0)]
            hooks.enter_context(
                edit_passes(model, cache, functools.partial(_note_ends, owners, end_tokens, seen, at_end))
            )
        output = (drafter or model).generate(input_ids=ids.to(model.device), **(options | fixed))
    sequences = output if isinstance(output, Tensor) else output.sequences

    hits, length = [], int(cache.get_seq_length())
    if doubt := witness.note_pass(model).doubt:  # A callback or another thread may have changed the model.
        warnings.warn(f"The cache was not saved, because {doubt}.", StoreWarning, stacklevel=2)
    for index, (prompt, row) in enumerate(zip(owners, sequences.cpu(), strict=True)):
        kept = min(length, _reply_end(row, ids.shape[1], end_tokens, settings.pad_token_id)) if batched else length
        if info.rope and not prompt.producer.rope:
            # A pass that ends past the threshold gives all its rows the other regime. One with a draft may have.
            kept = min(kept, ids.shape[1] - 1 if speculative else info.rope.threshold)
        tokens, sequence = row[prompt.padding : length], index if batched else None
        kept = 0 if doubt else kept - prompt.padding
        saved = prompt.save(cache, tokens, sequence, kept, at_end.get(index), background)
        hits.append(Hit(prompt.reused, prompt.reason, saved))
    reused, reason = sum(prompt.reused for prompt in prompts), next((hit.reason for hit in hits if hit.reason), None)
    return Generation(sequences, reused, reason, hits[0].saved, output, tuple(hits))


def _without_store(model: Any, ids: Tensor, options: dict[str, Any], cause: str) -> Generation:
    """Plain `model.generate`, for a model whose rows no key can stand for."""
    reason = f"the store is not used while {cause}"
    warnings.warn(f"Nothing is restored or saved while {cause}.", StoreWarning, stacklevel=3)
    output = model.generate(input_ids=ids.to(model.device), **options)
    sequences = output if isinstance(output, Tensor) else output.sequences
    return Generation(sequences, 0, reason, None, output, (Hit(0, reason, None),) * len(sequences))


def with_store(model: Any, store: Store, **settings: Any) -> Any:
    """The same model, whose own `generate` resumes from a store: for a `pipeline`, or any code that calls it.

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


def _batch(model: Any, prompts: Sequence[Prompt], copies: int, ids: Tensor) -> Any:
    """One cache for all the sequences, which takes the place of each prompt's own."""
    each = [prompt.read(prompt.cache, prompt.ids[:-1], None).layers for prompt in prompts]
    for prompt in prompts:
        prompt.cache = None
    if not any(each):
        return prefill.new_cache(model)
    if any(prompt.padding for prompt in prompts) and not all(map(transformers.can_pad, each)):
        raise UsageError("This model's indexer cannot resume a padded batch. Pass each prompt alone.")
    sequences = [layers for layers in each for _ in range(copies)]
    return transformers.build_cache(sequences, ids[0, :-1], model.dtype, None, None)


def _note_ends(
    owners: Sequence[Prompt],
    end_tokens: Collection[int],
    seen: list[list[int]],
    at_end: dict[int, Snapshot],
    cache: Any,
    pass_inputs: Inputs,
) -> Inputs:
    """A sequence that ends early is fed padding, which moves its state on. So that is copied when its reply ends."""
    for index, (prompt, token) in enumerate(zip(owners, pass_inputs["input_ids"][:, -1].tolist(), strict=True)):
        tokens = seen[index][prompt.padding :] if token in end_tokens and index not in at_end else []
        if len(tokens) >= len(prompt.ids):
            at_end[index] = Snapshot.of(prompt.read(cache, torch.tensor(tokens), index))
        seen[index].append(token)
    return pass_inputs


def _reply_end(row: Tensor, start: int, end_tokens: Collection[int], pad_token: int | None) -> int:
    """The position of a reply's last token, in a batch in which others may have gone on."""
    tokens = row.tolist()
    last = next((position for position in range(start, len(tokens)) if tokens[position] in end_tokens), len(tokens) - 1)
    while last > start and tokens[last] == pad_token and pad_token not in end_tokens:
        last -= 1
    return last
