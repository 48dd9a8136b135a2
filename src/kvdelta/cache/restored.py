"""The transformers cache that `KVCache.to_transformers` returns."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvdelta.cache import calls, identity
from kvdelta.cache.mamba1 import ResumesMamba1, has_mamba1
from kvdelta.cache.producer.describe import describe, name_of
from kvdelta.cache.producer.witness import Witness
from kvdelta.errors import CacheError, ModelError
from kvdelta.format.contents import Producer

_MIN_TELLING_TOKENS = 16  # A pass may well repeat fewer cached tokens than this by chance.
_RUN_AGAIN = (
    "The model is running the cached tokens again, which would change its answer. transformers does so in "
    "prompt-lookup and assisted decoding, and when the cache holds the whole prompt. Use kvdelta.generate, "
    "or decode plainly from a cache that lacks the prompt's last token."
)


def _starts_with(ids: Tensor, start: Tensor) -> bool:
    return torch.equal(ids[: len(start)].cpu(), start.cpu())


class RestoredCache(ResumesMamba1, DynamicCache):
    """A `DynamicCache` that follows which tokens it holds and which model adds to them.

    It raises `CacheError`, before any row changes, if it is used under another prompt or its tokens are run again.

    Attributes:
        origin: The attributes of its `KVCache` that say where the rows came from.
        only_for: The only model that may run on it. This is set if a store served it without being told the model.
        watching: False where kvdelta itself runs the model, and has made these checks already.
    """

    def __init__(self, tokens: Tensor) -> None:
        super().__init__()
        self.origin: dict[str, Any] = {}
        self.only_for: Producer | None = None
        self.watching = False
        # The tokens that it is known to hold. They fall behind if a pass is a batch or is given embeddings.
        self._tokens = tokens
        self._restored = len(tokens)
        self._witness = Witness()
        self._settings: Any = None  # The generation config of the last call of `generate`.
        self._is_first_pass = self._has_mamba1 = self._has_run = False

    def origin_of(self, tokens: Tensor, dtype: str) -> dict[str, Any]:
        """Return `origin`, updated for any rows added since. Raises `CacheError` if it has seen other tokens."""
        known = self._tokens[: len(tokens)]
        if not _starts_with(tokens, known):
            raise CacheError("These are not the tokens that the cache has seen. Pass exactly those that were run.")
        if not self._has_run and len(tokens) <= self._restored:
            return self.origin
        return self.origin | {"producer": self._producer(dtype, len(tokens))}

    def _producer(self, dtype: str, length: int) -> Producer:
        """Work out the producer of the restored rows together with those that a model has added."""
        before: Producer | None = self.origin.get("producer")
        info = self._witness.confirmed()
        if before and identity.doubt_of(before):
            return before
        if not (before and info):
            return identity.unchecked(dtype)
        now = info.producer(dtype, length)
        if info.doubt:
            return now
        if now.same_as(before):
            return before
        if now.identity == before.identity:
            return dataclasses.replace(info, doubt="its rows are of two RoPE regimes or dtypes").producer(dtype, length)
        # Another engine identifies the same model differently, so a store must check the rows themselves.
        return identity.unchecked(dtype)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return the cached length. `generate` asks before its first pass, so its prompt is checked here."""
        length = super().get_seq_length(layer_idx)
        if self._is_watching():
            self._check_generate(int(length))
        return length

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx == 0 and self._is_watching():
            self._begin_pass(int(super().get_seq_length()))
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self._before_convolution(layer_idx, state_idx)  # A step of one token changes the state in place.
        return super().get_conv_state(layer_idx, state_idx)

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Tensor:
        self._before_convolution(layer_idx, state_idx)
        return super().update_conv_state(conv_states, layer_idx, state_idx, **kwargs)

    def _before_convolution(self, layer_idx: int, state_idx: int) -> None:
        if layer_idx == state_idx == 0 and self._is_watching():
            layer: Any = self.layers[0]
            self._begin_pass(int(layer.cumulative_length_linear))

    def _is_watching(self) -> bool:
        return self.watching and not torch.compiler.is_compiling()

    def _check_generate(self, held: int) -> calls.Generate | None:
        """Return the call of `generate` that is using the cache, if any. A new call's prompt is checked."""
        call = calls.generate_call(self)
        if call and call.settings is not self._settings:
            calls.check_prompt(call, self._tokens[:held])
            if call.prompt is not None and 0 < call.prompt.shape[1] <= held:
                raise CacheError(_RUN_AGAIN)
            self._settings, self._is_first_pass = call.settings, True
        return call

    def _begin_pass(self, held: int) -> None:
        """Check and record the pass that has reached the first layer. It may be called more than once for a pass."""
        generate, forward = self._check_generate(held), calls.forward_call(self)
        self._tokens = self._tokens[:held]
        if forward is None:
            self.stepwise_tokens, self._has_run = 0, True
            return
        if self._is_first_pass or not generate:
            if held and forward.ids is not None and self._starts_over(forward.ids[0], forward.start, generate):
                raise CacheError(_RUN_AGAIN)
            self._note_model(forward, held, reread=bool(generate))
        self._is_first_pass, self._has_run = False, True
        self.stepwise_tokens = forward.length if held and self._has_mamba1 else 0
        if forward.ids is not None and len(forward.ids) == 1 and len(self._tokens) == held:
            self._tokens = torch.cat([self._tokens, forward.ids[0].cpu()])

    def _starts_over(self, ids: Tensor, start: int | None, generate: calls.Generate | None) -> bool:
        """Whether a pass over `ids` is running the cached tokens again, instead of those that follow them."""
        if generate:
            return generate.prompt is not None and _starts_with(ids, generate.prompt[0])
        # With neither a mask nor positions, only the tokens themselves show that they were meant to start at 0.
        from_zero = len(self._tokens) >= _MIN_TELLING_TOKENS if start is None else start == 0
        return from_zero and _starts_with(ids, self._tokens)

    def _note_model(self, forward: calls.Forward, held: int, *, reread: bool) -> None:
        """Record which model is adding rows. Raises `ModelError` if `only_for` names another."""
        model = forward.model
        if not self._has_run:
            self._has_mamba1 = has_mamba1(model)
            if self.only_for and (info := describe(model, name_of(model))).key != self.only_for.identity:
                raise ModelError(
                    f"This cache is from {self.only_for.name!r} as it was then, and this model is not known to be "
                    f"the same{f': {info.doubt}' if info.doubt else ''}. Give the store a codec for this model, "
                    "with Store.for_model, or use kvdelta.generate."
                )
        if identity.names_a_model(self.origin.get("producer")):
            self._witness.note_pass(model, reread=reread)
            self._witness.distrust(forward.irregularity(held))
