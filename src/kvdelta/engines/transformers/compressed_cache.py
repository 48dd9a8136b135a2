"""`CompressedCache`: a transformers cache whose old tokens stay compressed while the model generates."""

import copy
import dataclasses
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from kvdelta import arrays
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache, Producer, Provenance, Tokens, calls, contents_of, token_array, worst
from kvdelta.cache.kvcache import NOT_FINITE
from kvdelta.cache.mamba1 import ResumesMamba1, has_mamba1
from kvdelta.cache.memory import allocate
from kvdelta.cache.producer.witness import Witness
from kvdelta.codec import Codec, decoder_of, encoder_of
from kvdelta.codec.encoder import check_storable
from kvdelta.codec.loading import traits
from kvdelta.engines.transformers import resuming
from kvdelta.engines.transformers.compressed import plain_layers
from kvdelta.engines.transformers.compressed.chunks import Form, Pair
from kvdelta.engines.transformers.compressed.rows import CompressedRows, LayerRows
from kvdelta.engines.transformers.compressed.unexpanded import stand_ins
from kvdelta.errors import CacheError, ModelError, StoreWarning, UsageError
from kvdelta.format.frame import SINKS, Frame
from kvdelta.models import checking, continuation, prefill
from kvdelta.models.model import Model
from kvdelta.predictors.base import Method, Predictor
from kvdelta.predictors.lossy.fixed import Fixed
from kvdelta.store import Store, engine_of
from kvdelta.store.snapshots import Kind, Snapshot
from kvdelta.store.write import Saved

PREFILL_TOKENS = 512


def _refuse_batch() -> None:
    raise UsageError(
        "A CompressedCache holds one sequence. For batches, beam search or several replies, use a DynamicCache."
    )


def _note_tokens(owner: "weakref.ref[CompressedCache]", _: object, arguments: tuple[Any, ...]) -> None:
    if (cache := owner()) is not None and arguments:
        cache.note_tokens(arguments[0])


def _decodes_by_layer(method: type[Method]) -> bool:
    return issubclass(method, Predictor) and not method.needs_tokens


def _has_window_rows(frame: Frame, form: Form) -> bool | None:
    """Whether a stored chunk also has rows for the sliding layers that stay plain.

    Return None for a chunk that a compressed cache cannot hold, such as one that does not decode a layer at a time.
    """
    header, contents = frame.header, frame.header.contents
    if _decodes_by_layer(traits(header.prediction)[0]) and not header.reference:
        for with_windows in (False, True):
            if contents.firsts == form.contents(contents.start, contents.stop, with_windows).firsts:
                return with_windows
    return None


def _has_pooled_state(kv: KVCache) -> bool:
    """Whether any of a cache's state is pooled rows, rather than a recurrence's or a convolution's."""
    return any(name.startswith(("stream_", "tail_")) for state in kv.states.values() for name in state.parts)


def _check_codec(codec: Codec) -> None:
    if not isinstance(codec, Codec):
        raise UsageError("A CompressedCache takes a Codec and then a loaded model.")
    if codec.rung.method.in_segments:
        raise UsageError(
            f"{codec.predictor} decodes thousands of tokens at a time, so it cannot stay compressed during a pass. "
            "Use layerwise, with or without bits."
        )
    if not _decodes_by_layer(codec.rung.method) or codec.rung.method.takes_reference:
        raise UsageError(
            f"{codec.predictor} needs a forward pass or another cache to decode, which for draft would cost a "
            "prefill for every token generated. Use layerwise, with or without bits."
        )


class CompressedCache(ResumesMamba1):
    """A cache for `model.generate` whose older tokens stay compressed.

    Args:
        codec: With a lossy `layerwise`, attention reads fixed-width codes in place, at full speed. With `layerwise`,
            `linear`, `static` or `fast`, every pass decodes all the old tokens, so passes are slower.
        model: The model that will use it. While the cache lives, hooks on the model tell it which tokens it is given,
            and keep `generate` from running those that it holds.
        whole_windows: Whether sliding layers keep every row, compressed, so that it can be cropped to any token.
            Otherwise they keep only their window, plain. By default they are whole unless codes are read in place.
    """

    def __init__(self, codec: Codec, model: Any, *, whole_windows: bool | None = None) -> None:
        _check_codec(codec)
        is_fixed = codec.rung.quantiser == Fixed.name
        self._source, self._whole = Model.wrap(model), not is_fixed if whole_windows is None else whole_windows
        probe = prefill.run_fresh(model, torch.zeros(1, dtype=torch.int64), whole=self._whole)
        described = contents_of(probe.slice(0, 0))
        if not probe.attention or not all(layer.shape for layer in described.layers) or _has_pooled_state(probe):
            raise ModelError(
                "This model has an indexer, or no attention at all, which is not kept compressed. Use a DynamicCache."
            )
        loader = encoder_of(codec).loader
        device = loader.device_for(codec.prediction, probe.array_device)
        loader.coding(codec.prediction, probe.to(device))  # Raises for a codec of another model.
        # If later layers read an earlier layer's rows, those must be copied out of the shared buffer.
        self._shares_rows = bool(getattr(model.config.get_text_config(), "num_kv_shared_layers", 0))
        self._is_mamba1 = has_mamba1(model)
        self._attach(CompressedRows(Form(codec, described, device)), self._new_layers())

    def _new_layers(self) -> list[Any]:
        return list(prefill.new_cache(self._source.loaded, whole=self._whole).layers)

    def _attach(self, rows: CompressedRows, layers: list[Any]) -> None:
        """Start with these rows and layers, and put the cache's two hooks on the model."""
        cache_utils.Cache.__init__(self, layers=[])
        self.rows, self._snapshots = rows, list[Snapshot]()
        # If set, each layer is expanded and passed to this function, which may replace what attention reads.
        self.on_expanded: Callable[[int, LayerRows, Pair], LayerRows] | None = None
        self._embedded = threading.local()  # The embedding's hook sees every thread's tokens, whatever their cache.
        # The positions that each pass covered, before any crop. A pass's end decides the RoPE regime of its rows.
        self._passes: list[range] = []
        self._forget_origin()
        self._set_layers(layers)
        model = self._source.loaded
        for hook in (
            model.get_input_embeddings().register_forward_pre_hook(functools.partial(_note_tokens, weakref.ref(self))),
            resuming.edit_passes(model, self, CompressedCache._skip_held_tokens),
        ):
            weakref.finalize(self, hook.remove)

    def _forget_origin(self) -> None:
        """Forget which model computed the rows, because none is left."""
        self._witness = Witness()
        self._settings: Any = None  # These identify the last call of `generate` that the witness has seen.
        self._row_sums: dict[int, Tensor] = {}  # A layer's sum is finite only if all of its new rows are.

    def _set_layers(self, layers: list[Any]) -> None:
        """Take a list of transformers' cache layers. The compressed ones hold no rows, and only report a length."""
        form, self.layers = self.rows.form.empty, layers
        with_rows = (index for index in range(len(layers)) if index not in form.placeholders)
        # This maps a layer's index in the model to its index among the layers that have rows.
        self.attention = {layer: index for index, layer in enumerate(with_rows)}
        for layer, index in self.attention.items():
            if not form.layers[index].window:
                layers[layer].get_seq_length = functools.partial(self.rows.length_at, index)
        self._plain = list(filter(plain_layers.is_plain, layers))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedCache":
        other = object.__new__(type(self))
        other._source, other._whole, other._shares_rows = self._source, self._whole, self._shares_rows
        other._attach(self.rows.copy(), list(map(plain_layers.copied, self.layers)))
        other._passes, other._snapshots = list(self._passes), list(self._snapshots)
        other._witness, other._row_sums = copy.copy(self._witness), dict(self._row_sums)
        other._is_mamba1 = self._is_mamba1
        return other

    @property
    def nbytes(self) -> int:
        """The memory of its chunks, plain rows, states and tokens, and of the buffers that a step needs."""
        plain = sum(plain_layers.nbytes(vars(layer)) for layer in self._plain)
        return self.rows.nbytes + plain + sum(each.cache.nbytes for each in self._snapshots)

    @property
    def tokens(self) -> Tensor:
        return self.rows.tokens

    @property
    def provenance(self) -> Provenance:
        return self.rows.provenance

    @property
    def needs_checkpoints(self) -> bool:
        """Whether it has windows or states, so that a store resumes it only where `checkpoint` or `save` was called."""
        return bool(self._plain)

    def prefill(self, tokens: Tokens, chunk_tokens: int = PREFILL_TOKENS) -> None:
        """Run the tokens that the cache lacks. They go in chunks, which also bounds the model's own activations."""
        ids, held, model = as_tensor(token_array(tokens)), self.tokens, self._source.loaded
        if not torch.equal(ids[: len(held)], held[: len(ids)]):
            raise CacheError(calls.OTHER_PROMPT)
        if self.rows.form.empty.states and not continuation.takes_several_tokens(model):
            chunk_tokens = 1 if len(held) else max(len(ids), 1)
        if 0 < len(held) < len(ids):  # A write through `.data` since the last pass shows only in the weights.
            self._witness.note(model, reread=True)
        for start in range(len(held), len(ids), chunk_tokens):
            with prefill.quick_products(model):
                prefill.run(model, ids[start : start + chunk_tokens], self)

    def checkpoint(self, kind: Kind = "prompt") -> None:
        """Copy the windows and states, if there are any, so that after the next `save` a store can resume here too."""
        if self._plain and len(self.tokens):
            empty = allocate(self.rows.contents(0, 0), arrays.of(self.tokens[:0]), self.rows.form.device)
            empty.producer = self._producer(len(self.tokens))
            self._snapshots.append(plain_layers.snapshot(self.layers, empty, self.tokens, kind))

    def load(self, store: Store, tokens: Tokens, *, provenance: Provenance | None = None) -> int:
        """Replace the cache's contents with the longest stored prefix, still compressed, and return its length."""
        ids, rows = token_array(tokens), self.rows
        self.reset()
        self._witness.note(self._source.loaded)
        producer, accepted = self._producer(len(ids)), provenance or rows.form.codec.rung.provenance
        engine = engine_of(store)
        for frame, stop in engine.frames(engine.match(ids, producer, accepted)):
            if (with_windows := _has_window_rows(frame, rows.form)) is None:
                message = (
                    f"Tokens from {len(self.tokens):,} on were not loaded: they do not decode a layer at a time. "
                    "Give a CompressedCache a store or a namespace that is written with its own codec."
                )
                warnings.warn(message, StoreWarning, stacklevel=2)
                break
            if not len(self.tokens) and not producer.rope and not self._starts_alike(frame, stop):
                self._witness.distrust(checking.OTHER_ROWS)  # A later save would add to the wrong rows.
                warnings.warn(f"Nothing was loaded: {checking.OTHER_ROWS}.", StoreWarning, stacklevel=2)
                return 0
            rows.take(frame, stop, with_windows)
        if self._plain and len(self.tokens):
            self._load_checkpoint(store, producer, accepted)
        self._passes = [range(len(ids))] if len(self.tokens) else []
        if not len(self.tokens):
            self._forget_origin()
        if rows.form.codec.prediction.quantiser == Fixed.name and rows.is_entropy_coded:
            message = (
                "Some stored tokens are entropy-coded, so every step decodes them. Fill a store with /fixed rungs."
            )
            warnings.warn(message, StoreWarning, stacklevel=2)
        return len(self.tokens)

    def _starts_alike(self, frame: Frame, stop: int) -> bool:
        """Whether the model computes the same first rows as a stored frame holds."""
        first = decoder_of(self.rows.form.codec).restore(frame, stop=min(stop, SINKS))
        return checking.starts_alike(self._source.loaded, first)

    def _load_checkpoint(self, store: Store, producer: Producer, accepted: Provenance) -> None:
        """Restore the windows and states of the last checkpoint within the loaded rows, and crop the rows to it."""
        length = engine_of(store).match(self.tokens, producer, accepted).length
        reach = max(layer.window or 1 for layer in self.rows.form.empty.layers)
        found = store.get(self.tokens[:length], producer=producer, provenance=accepted, start=max(length - reach, 0))
        if not found or found.stop < length:
            return self.reset()
        self.rows.crop(length)
        self.rows.provenance = worst(self.provenance, found.provenance)
        return plain_layers.restore(self.layers, found, self.tokens, self._source.loaded.device)

    def save(self, store: Store, *, reply_from: int | None = None) -> Saved:
        """Write the tokens that the store lacks. Chunks are written as they are, without coding them again.

        Args:
            reply_from: If it ends with a reply: the position of the last checkpoint in the prompt. It is then saved
                only that far, unless the store has seen this conversation's replies come back.
        """
        self._witness.confirmed()
        rows, producer = self.rows, self._producer(max((each.stop for each in self._passes), default=0))
        check_storable(producer)
        if producer.rope:
            raise CacheError(
                "Past its threshold, this model's RoPE gives a growing cache rows of several regimes. Save less."
            )
        engine, tokens = engine_of(store), arrays.of(rows.tokens)
        if reply_from and not engine.keeps_reply(tokens, producer, rows.provenance, reply_from):
            (rows := rows.copy()).crop(reply_from)
        else:
            self.checkpoint("reply" if reply_from else "prompt")
        rows_are_finite = all(total.isfinite() for total in self._row_sums.values())
        if not rows_are_finite or not all(each.cache.is_finite() for each in self._snapshots):
            raise CacheError(NOT_FINITE)
        whole = dataclasses.replace(rows.contents(0, len(rows)), producer=producer)
        snapshots, self._snapshots = self._snapshots, []
        frames_from = functools.partial(rows.frames, whole=whole)
        return engine.put_frames(tokens, whole, rows.profiles, frames_from, snapshots)

    def note_tokens(self, ids: Tensor) -> None:
        """Record the ids that the model is embedding, for the pass that is about to reach the cache."""
        self._embedded.ids = ids
        self._abandon_interrupted_pass()

    def _abandon_interrupted_pass(self) -> bool:
        """Forget this thread's last pass if it was interrupted, and return whether it was.

        Some windows and states have then moved on and others have not, so a cache that has any is emptied.
        """
        if (interrupted := self.rows.abandon()) and self._plain:
            self.reset()
        return interrupted

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if len(key_states) != 1:
            _refuse_batch()
        if (index := self.attention[layer_idx]) == 0:
            ids = vars(self._embedded).pop("ids", None)
            if ids is None or ids.numel() != key_states.shape[2]:
                raise UsageError(
                    "A CompressedCache predicts from token ids. Pass input_ids to its own model, not embeddings."
                )
            self._note_model()
            self.rows.begin(as_tensor(token_array(ids.flatten())))
            self._passes.append(range(len(self.tokens), len(self.tokens) + ids.numel()))
        total = key_states.detach().sum(dtype=torch.float32) + value_states.detach().sum(dtype=torch.float32)
        self._row_sums[index] = self._row_sums.get(index, 0) + total
        new = None if self.rows.form.empty.layers[index].window else (key_states[0], value_states[0])
        if (rows := self.rows.layer(index, new)) is None:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)

        all_rows, shared = rows.expand, self._shares_rows

        @functools.cache
        def expand() -> tuple[Tensor, Tensor]:
            keys, values = all_rows()
            return keys[None].to(key_states.device, copy=shared), values[None].to(key_states.device, copy=shared)

        if self.on_expanded:
            rows = self.on_expanded(index, rows, expand())
        can_read_in_place = rows.older and rows.recent[0].device == key_states.device
        return stand_ins(rows, expand) if can_read_in_place else expand()

    def _note_model(self) -> None:
        """Record which model is adding rows: once for a call of `generate`, and otherwise for each pass."""
        call = calls.generate_call(self)
        if call is None or call.settings is not self._settings:
            self._witness.note_pass(self._source.loaded, reread=call is not None)
            self._settings = call and call.settings
            if forward := calls.forward_call(self):
                self._witness.distrust(forward.irregularity(len(self.tokens)))

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Tensor:
        resumes = self._is_mamba1 and self.has_previous_state(layer_idx)
        self.stepwise_tokens = conv_states.shape[-1] if resumes else 0
        return super().update_conv_state(conv_states, layer_idx, state_idx, **kwargs)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self.stepwise_tokens = 0  # A step of one token changes the state in place, without `update_conv_state`.
        return super().get_conv_state(layer_idx, state_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove tokens from the end. A negative number says how many, and a positive one is the length to keep."""
        held, count = len(self.tokens), int(tokens_to_remove)
        length = max(held + count, 0) if count <= 0 else min(count, held)
        croppable = list(filter(plain_layers.can_crop, self._plain))
        if 0 < length < held and len(croppable) < len(self._plain):
            raise CacheError(
                "This model's windows or states cannot go back. Reset the cache, or for windows use whole_windows=True."
            )
        if length < held and not length:
            self._set_layers(self._new_layers())
            self._forget_origin()
        else:
            for layer in croppable:
                layer.crop(length - held)
        self.rows.crop(length)
        self._snapshots = [each for each in self._snapshots if len(each.tokens) <= length]
        while self._passes and self._passes[-1].start >= length:
            self._passes.pop()

    def reset(self) -> None:
        self._set_layers(self._new_layers())
        self._forget_origin()
        self.rows.crop(0)
        self.rows.provenance, self._passes, self._snapshots = self.rows.form.codec.rung.provenance, [], []

    def reorder_cache(self, beam_idx: Tensor) -> None:
        _refuse_batch()

    def batch_repeat_interleave(self, repeats: int) -> None:
        _refuse_batch()

    def batch_select_indices(self, indices: Tensor) -> None:
        _refuse_batch()

    def _skip_held_tokens(self, inputs: resuming.Inputs) -> resuming.Inputs:
        """Remove the tokens that the cache already holds from the inputs of a pass of `generate`.

        If the caller wants a held token's outputs, the cache is cropped instead, so that the token runs again.
        """
        interrupted, held = self._abandon_interrupted_pass(), self.tokens
        if interrupted and self._plain:
            raise CacheError("The last step was interrupted, which has emptied this cache. Call `generate` again.")
        if not len(held) or len(inputs["input_ids"]) != 1:
            return inputs
        call = calls.generate_call(self)
        if call and call.settings is not self._settings:
            calls.check_prompt(call, held)
        ids, positions = inputs["input_ids"][0], inputs.get("position_ids")
        if not len(ids) or (positions is not None and not positions.numel()):
            raise CacheError("The cache holds all of the prompt or more. Crop it to before the prompt's last token.")
        if "logits_to_keep" not in inputs and self._model_takes("logits_to_keep"):
            return inputs  # `generate` always passes it, so this pass is the caller's own.
        start = calls.first_position(inputs)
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
            wanted = 0  # The outputs of the last `wanted` tokens are needed. Zero stands for all.
        skipped = min(len(held) - start, len(ids[:-wanted]))
        if start < 0 or not torch.equal(ids[:skipped].cpu(), held[start : start + skipped]):
            raise CacheError(calls.OTHER_PROMPT)
        self.crop(start + skipped - len(held))
        return resuming.without_first(skipped, inputs)

    def _model_takes(self, argument: str) -> bool:
        return argument in inspect.signature(resuming.generating_module(self._source.loaded).forward).parameters

    def _producer(self, length: int) -> Producer:
        """Return the producer for the model as it was when it computed the rows, which may not be as it is now."""
        return (self._witness.info or self._source.current_info()).producer(self.rows.form.empty.dtype, length)
