"""`CompressedCache`: a transformers cache whose old tokens stay compressed while the model generates."""

import dataclasses
import functools
import inspect
import threading
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from kvdelta.cache import Producer, Provenance, Tokens, contents_of, token_tensor
from kvdelta.codec import Codec, encoder_of
from kvdelta.codec.loading import traits
from kvdelta.engines.transformers import resuming
from kvdelta.engines.transformers.compressed_rows import CompressedRows
from kvdelta.errors import CacheError, ModelError, StoreWarning, UsageError
from kvdelta.format.frame import Frame
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.predictors.base import Method, Predictor
from kvdelta.store import Store
from kvdelta.store.writer import Saved

PREFILL_TOKENS = 512
_OTHER_TOKENS = "These tokens do not start with those that the cache holds. Crop it, or use a new one."


def _one_sequence() -> None:
    raise UsageError(
        "A CompressedCache holds one sequence. For batches, beam search or several replies, use a DynamicCache."
    )


class _Layer(cache_utils.DynamicLayer):
    """It reports its length. The rows are the `CompressedRows`'s."""

    def __init__(self, resident: CompressedRows, index: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rows, self._index = resident, index

    def reorder_cache(self, beam_idx: Tensor) -> None:
        _one_sequence()

    def batch_repeat_interleave(self, repeats: int) -> None:
        _one_sequence()

    def batch_select_indices(self, indices: Tensor) -> None:
        _one_sequence()

    def get_seq_length(self) -> int:
        return self._rows.length_at(self._index)


def _note_tokens(owner: "weakref.ref[CompressedCache]", _: object, arguments: tuple[Any, ...]) -> None:
    if (cache := owner()) is not None and arguments:
        cache.note_tokens(arguments[0])


def _decodes_by_layer(method: type[Method]) -> bool:
    return issubclass(method, Predictor) and not method.needs_tokens


def _stands_alone(frame: Frame) -> bool:
    header = frame.header
    whole = header.contents.plain and not any(layer.first for layer in header.contents.layers)
    return whole and _decodes_by_layer(traits(header.prediction)[0]) and not header.reference


class CompressedCache(cache_utils.Cache):
    """Pass it to `model.generate` as its cache. Every step decodes all the old tokens, so steps are slower.

    Args:
        codec: `linear` or `static`, with or without `bits`.
        model: The model that will use it. While the cache lives, hooks on the model tell it which tokens it is given,
            and keep `generate` from running those that it holds.
    """

    def __init__(self, codec: Codec, model: Any) -> None:
        if not isinstance(codec, Codec):
            raise UsageError("A CompressedCache takes a Codec and then a loaded model.")
        if not _decodes_by_layer(codec.rung.method) or codec.rung.method.takes_reference:
            raise UsageError(
                f"{codec.predictor} needs a forward pass or another cache to decode, which for draft would cost a "
                "prefill for every token generated. Use linear, with or without bits."
            )
        self._codec, self._source = codec, Model.wrap(model)
        probe = prefill.run_fresh(model, torch.zeros(1, dtype=torch.int64), whole=True)
        if not contents_of(probe).plain:
            raise ModelError(
                "This model has recurrent state or an indexer, which is not kept compressed. Use a DynamicCache."
            )
        if probe.placeholders or len(probe.keys) < getattr(model.config.get_text_config(), "num_hidden_layers", 0):
            raise ModelError("This model's layers share rows, which one buffer cannot serve. Use a DynamicCache.")
        encoder_of(codec).loader.coding(
            codec.prediction, encoder_of(codec).adopt(probe)
        )  # Raises for a codec of another model.
        self._attach(CompressedRows(codec, probe.shapes, probe.dtype, probe.device), len(probe.keys), probe.dtype)

    def _attach(self, resident: CompressedRows, layers: int, dtype: torch.dtype) -> None:
        cache_utils.Cache.__init__(self, layers=[_Layer(resident, index) for index in range(layers)])
        self._rows, self._dtype = resident, dtype
        self._embedded = threading.local()  # The embedding's hook sees every thread's tokens, whatever their cache.
        # The positions that each pass covered, before any crop. Where it stopped decides the RoPE regime of its rows.
        self._passes: list[range] = []
        model = self._source.loaded
        for hook in (
            model.get_input_embeddings().register_forward_pre_hook(functools.partial(_note_tokens, weakref.ref(self))),
            resuming.edit_passes(model, self, CompressedCache._skip_held),
        ):
            weakref.finalize(self, hook.remove)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedCache":
        other = object.__new__(type(self))
        other._codec, other._source = self._codec, self._source
        other._attach(self._rows.copy(), len(self.layers), self._dtype)
        other._passes = list(self._passes)
        return other

    @property
    def nbytes(self) -> int:
        """Its chunks, plain rows and tokens, the buffer for one layer, and the predictor's state during a step."""
        return self._rows.nbytes

    @property
    def tokens(self) -> Tensor:
        return self._rows.tokens

    @property
    def provenance(self) -> Provenance:
        return self._rows.provenance

    def prefill(self, tokens: Tokens, chunk_tokens: int = PREFILL_TOKENS) -> None:
        """Run the part of a sequence that the cache lacks, in chunks, which bounds the model's own activations too."""
        ids, held, model = token_tensor(tokens), self.tokens, self._source.loaded
        if not torch.equal(ids[: len(held)], held[: len(ids)]):
            raise CacheError(_OTHER_TOKENS)
        for start in range(len(held), len(ids), chunk_tokens):
            with prefill.quick_products(model):
                prefill.run(model, ids[start : start + chunk_tokens], self)

    def load(self, store: Store, tokens: Tokens, *, provenance: Provenance | None = None) -> int:
        """Replace what it holds with the longest stored prefix, still compressed, and return its length."""
        ids = token_tensor(tokens)
        self.reset()
        for frame, stop in store.get_frames(ids, self._producer(len(ids)), provenance or self._codec.rung.provenance):
            if not _stands_alone(frame):
                message = f"Tokens from {len(self.tokens):,} on were not loaded: they do not decode a layer at a time."
                warnings.warn(message, StoreWarning, stacklevel=2)
                break
            self._rows.take(frame, stop)
            self._passes = [range(len(ids))]
        return len(self.tokens)

    def save(self, store: Store) -> Saved:
        """Write the tokens that the store lacks. Chunks go as they are."""
        resident, producer = self._rows, self._producer(max((each.stop for each in self._passes), default=0))
        if producer.rope:
            raise CacheError(
                "Past its threshold, this model's RoPE gives a growing cache rows of several regimes. Save less."
            )
        whole = dataclasses.replace(resident.contents(0, len(resident)), producer=producer)
        return store.put_frames(resident.tokens, whole, resident.profiles, lambda start: resident.frames(start, whole))

    def note_tokens(self, ids: Tensor) -> None:
        self._embedded.ids = ids
        self._rows.abandon()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if len(key_states) != 1:
            _one_sequence()
        if layer_idx == 0:
            ids = vars(self._embedded).pop("ids", None)
            if ids is None or ids.numel() != key_states.shape[2]:
                raise UsageError(
                    "A CompressedCache predicts from token ids. Pass input_ids to its own model, not embeddings."
                )
            self._rows.begin(token_tensor(ids.flatten()))
            self._passes.append(range(len(self.tokens), len(self.tokens) + ids.numel()))
        keys, values = self._rows.layer(layer_idx, key_states[0], value_states[0])
        return keys[None].to(key_states.device), values[None].to(value_states.device)

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number removes that many tokens. A positive one is the length to keep."""
        length, count = len(self.tokens), int(tokens_to_remove)
        self._rows.crop(max(length + count, 0) if count <= 0 else min(count, length))
        while self._passes and self._passes[-1].start >= len(self.tokens):
            self._passes.pop()

    def reset(self) -> None:
        self.crop(-len(self.tokens))
        self._rows.provenance = self._codec.rung.provenance

    def _skip_held(self, inputs: resuming.Inputs) -> resuming.Inputs:
        """Cut from a pass of `generate` the tokens that the cache holds, and crop those whose outputs are wanted."""
        interrupted, held = self._rows.abandon(), self.tokens
        if not len(held) or len(inputs["input_ids"]) != 1:
            return inputs
        ids, positions = inputs["input_ids"][0], inputs.get("position_ids")
        if not len(ids) or (positions is not None and not positions.numel()):
            raise CacheError("The cache holds all of the prompt or more. Crop it to before the prompt's last token.")
        if "logits_to_keep" not in inputs and self._model_takes("logits_to_keep"):
            return inputs  # `generate` would have given it, so the caller chose these positions.
        start = resuming.first_position(inputs)
        if start is None:
            if len(ids) > 1 and torch.equal(ids[: len(held)].cpu(), held) and not self._model_takes("position_ids"):
                raise UsageError(
                    "This model takes no positions, so the cache cannot tell whether these tokens are its own again "
                    "or follow them. Use kvdelta.generate(..., compressed=True), or `prefill` them."
                )
            return inputs
        if interrupted and start > len(held):
            raise CacheError("The last step was interrupted, and `generate` counted its tokens. Call it again.")
        if start >= len(held):
            return inputs
        wanted = inputs.get("logits_to_keep")
        if not isinstance(wanted, int) or inputs.get("output_hidden_states") or inputs.get("output_attentions"):
            wanted = 0  # As in transformers, zero stands for all.
        skipped = min(len(held) - start, len(ids[:-wanted]))
        if start < 0 or not torch.equal(ids[:skipped].cpu(), held[start : start + skipped]):
            raise CacheError(_OTHER_TOKENS)
        self.crop(start + skipped - len(held))
        return resuming.without_first(skipped, inputs)

    def _model_takes(self, argument: str) -> bool:
        return argument in inspect.signature(resuming.generating_module(self._source.loaded).forward).parameters

    def _producer(self, length: int) -> Producer:
        return self._source.current_info().producer(FORMAT_OF[self._dtype].name, length)
