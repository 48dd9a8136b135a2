"""Speculative decoding in which the model drafts for itself, so that several tokens share one decode of the cache.

Drafts see only the latest tokens and those that the last pass attended to most, which are kept plain. One pass over
the whole cache then checks them, by transformers' own assisted decoding. So greedy search gives the whole cache's
tokens, and sampling its distribution.
"""

import copy
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from kvdelta.engines.transformers import resuming
from kvdelta.engines.transformers.compressed import plain_layers
from kvdelta.engines.transformers.compressed.chunks import Pair
from kvdelta.engines.transformers.compressed.rows import LayerRows
from kvdelta.engines.transformers.compressed.sizes import WINDOW
from kvdelta.engines.transformers.compressed_cache import CompressedCache
from kvdelta.format.frame import SINKS
from kvdelta.models import prefill

_log = logging.getLogger(__name__)

MOST_TOKENS = 16  # The longest draft. It is shorter than the plain tail, so a rejected draft never cuts a chunk.
_TILE = 1024
_DECODE_COST = 32  # Decoding one value of the cache takes about as long as running this many weights for one token.
# These options must see each token once, or stop after any token. Assisted decoding promises neither.
_STEPWISE = ("logits_processor", "stopping_criteria", "stop_strings", "guidance_scale", "watermarking_config")


class _PartialLayer(cache_utils.DynamicLayer):
    """A cache layer that holds only some rows, and presents them as the last of a sequence of `length` tokens."""

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.update(keys, values)
        self._skipped = length - keys.shape[2]

    def get_seq_length(self) -> int:
        return self._skipped + super().get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return super().get_seq_length() + query_length, self._skipped


class _Choosing(NamedTuple):
    """A layer's older rows, expanded. Attending to them also passes `keep` the rows that each head reads most."""

    keys: Tensor
    values: Tensor
    keep: Callable[[Tensor], None]

    def attend(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each query's top score, sum of weights and weighted sum of values.

        It works on a tile of rows at a time, so that the layer is never copied whole.
        """
        scores = torch.cat([queries @ tile.float().mT for tile in self.keys.split(_TILE, 1)], 2)
        weights = scores.sub_(top := scores.amax(2, keepdim=True)).exp2_()
        total = weights.sum(2, keepdim=True)
        tiles = zip(weights.split(_TILE, 2), self.values.split(_TILE, 1), strict=True)
        shares = (total.reciprocal().mT @ weights)[:, 0]
        self.keep(shares.topk(min(WINDOW, shares.shape[1]), sorted=False).indices)
        return top, total, torch.stack([part @ tile.float() for part, tile in tiles]).sum(0)


def pass_cost(model: Any, cache: CompressedCache) -> float:
    """Return what decoding the cache costs, in steps of the model.

    The cost is counted and not timed, so that a seed always gives the same text.
    """
    values = 0 if cache.rows.in_place else cache.rows.contents(0, cache.rows.sealed).numel
    return float(_DECODE_COST * values / model.num_parameters())


def should_draft(model: Any, cache: CompressedCache, settings: Any, options: dict[str, Any]) -> bool:
    """Whether drafts would save time and change nothing else."""
    if any(options.get(name) or getattr(settings, name, None) for name in _STEPWISE):
        return False
    if settings.output_attentions or settings.output_hidden_states or resuming.generating_module(model) is not model:
        return False
    # Taking back a rejected token would need a copy of every recurrent state.
    return not cache.rows.form.empty.states and pass_cost(model, cache) >= 1


class SelfDrafter:
    """Drafts tokens for transformers' assisted decoding, through its `CandidateGenerator` interface.

    Attributes:
        drafted, accepted, rejected: Counts of tokens. Those after a rejected token are neither accepted nor rejected.
    """

    requires_model_outputs, num_drafting_tokens = False, MOST_TOKENS

    def __init__(self, model: Any, cache: CompressedCache) -> None:
        self._model, self._cache, self._older = model, cache, dict[int, Pair]()
        self.drafted = self.accepted = self.rejected = self._last_draft_length = 0
        self._can_draft = True

    def generate(self, **options: Any) -> Any:
        """Run `model.generate` with drafts, on a shallow copy of the model so that other threads see no change."""
        twin = copy.copy(self._model)
        vars(twin)["_get_candidate_generator"] = self._begin
        self._cache.on_expanded = self._keep_older
        try:
            return type(twin).generate(twin, **options | {"prompt_lookup_num_tokens": MOST_TOKENS})
        finally:
            self._cache.on_expanded = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for rows in self._older.values() for part in rows)

    def get_candidates(self, input_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        count = min(self._best_count(), self._settings.max_length - input_ids.shape[1] - 1)
        ids, scores = input_ids, list[Tensor]()
        if count > 0 and self._older and self._can_draft:
            try:
                ids = self._draft(input_ids, count, scores)
            except RuntimeError as error:  # The model needs every row, as with ALiBi.
                _log.info("Generating without drafts, because a draft failed: %s", error)
                self._can_draft, scores = False, []
        self._last_draft_length = len(scores)
        return ids, torch.stack(scores, 1) if scores and self._settings.do_sample else None

    def update_candidate_strategy(self, input_ids: Tensor, scores: Tensor, num_matches: int) -> None:
        self.drafted, self.accepted = self.drafted + self._last_draft_length, self.accepted + int(num_matches)
        self.rejected += int(num_matches) < self._last_draft_length

    def _begin(self, generation_config: Any, logits_processor: Any, **_: Any) -> "SelfDrafter":
        self._settings, self._processors = generation_config, logits_processor
        return self

    def _best_count(self) -> int:
        """Return the length of draft that gives the most tokens for its cost, at the rate of acceptance so far."""
        rate = (self.accepted + 4) / (self.accepted + self.rejected + 5)  # It starts at 0.8.
        cost = pass_cost(self._model, self._cache)
        return max(range(MOST_TOKENS + 1), key=lambda count: (1 - rate ** (count + 1)) / (cost + 1 + count))

    def _keep_older(self, index: int, rows: LayerRows, whole: Pair) -> LayerRows:
        """Copy the older rows that drafts will see, while a layer is expanded for a checking pass.

        At first they are the sinks and the latest sealed rows. If the model's attention goes through `_Choosing`, the
        rows that it reads most take their place.
        """
        sinks, count = min(SINKS, rows.sealed), rows.length - rows.recent[0].shape[1]
        first = min(max(rows.length - WINDOW, sinks), rows.sealed)
        keys, values = (torch.cat([part[0, :, :sinks], part[0, :, first : rows.sealed]], 1) for part in whole)
        self._older[index] = keys, values

        def keep(chosen: Tensor) -> None:
            newly_sealed = torch.arange(count, rows.sealed, device=chosen.device).expand(len(chosen), -1)
            at = torch.cat([chosen, newly_sealed], 1)[..., None]
            self._older[index] = whole[0][0].take_along_dim(at, 1), whole[1][0].take_along_dim(at, 1)

        older = _Choosing(whole[0][0, :, :count], whole[1][0, :, :count], keep)
        return rows._replace(older=[older]) if count else rows

    def _draft(self, ids: Tensor, count: int, scores: list[Tensor]) -> Tensor:
        """Return `ids` with `count` drafted tokens after them, and append each token's scores to `scores`."""
        layers, rows = list(map(plain_layers.copied, self._cache.layers)), self._cache.rows
        for layer, index in self._cache.attention.items():
            if index in self._older:
                parts = zip(self._older[index], rows.tails[index], strict=True)
                keys, values = (torch.cat(pair, 1)[None].to(ids.device) for pair in parts)
                layers[layer] = _PartialLayer(keys, values, len(rows))
        inputs = {"use_cache": True, prefill.cache_argument(): cache_utils.Cache(layers=layers)}
        for _ in range(count):
            scores.append(self._processors(ids, self._model(ids[:, -1:], **inputs).logits[:, -1].float()))
            token = scores[-1].softmax(1).multinomial(1) if self._settings.do_sample else scores[-1].argmax(1, True)
            ids = torch.cat([ids, token], 1)
        return ids
