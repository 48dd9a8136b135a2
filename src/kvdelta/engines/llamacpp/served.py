"""A model as llama.cpp runs it, and how its slots come back from a store. `storing.py` puts them there.

A store holds rows, windows and states, and nothing of the file around them. So a cache that one version of llama.cpp
saved is restored in another's form.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from kvdelta.arrays import Array
from kvdelta.cache import KVCache, Producer, Provenance
from kvdelta.codec import Codec, encoder_of
from kvdelta.engines.llamacpp import convert, inexact, slots, writing
from kvdelta.engines.llamacpp.convert import HeadLayout
from kvdelta.engines.llamacpp.forms import CURRENT_VERSION, Form
from kvdelta.engines.llamacpp.slots import SlotFile
from kvdelta.engines.llamacpp.weights import Weights
from kvdelta.errors import ModelError
from kvdelta.format.contents import DTYPE_NAMES
from kvdelta.io.mapped import Maps
from kvdelta.kernels.elements import as_integers
from kvdelta.store import Store, engine_of

# How a store holds the rows, which is part of their key.
#   "stored": as llama.cpp has them, in the GGUF's heads.
#   "interleaved", "halves": for a profile that was fitted on the original model, by how llama.cpp orders a key's pairs.
#   "flat": as llama.cpp has them, in one wide head.
Order = Literal["stored", "interleaved", "halves", "flat"]


class Offer(NamedTuple):
    """What a store can give for a prompt."""

    length: int
    shared: int  # How many of the prompt's tokens the store has. The nearest checkpoint may come before that.
    reason: str | None  # Why `length` is less than the whole prompt.
    order: Order = "stored"


class Written(NamedTuple):
    """How many tokens a restore put in a slot file, and whether their rows are exact."""

    length: int
    exact: bool


@dataclass(frozen=True)
class Served:
    """A GGUF with all else that decides its rows in one server.

    Args:
        adapters: The digest and the scale of each adapter that is applied.
        settings: Whatever else is known to change the rows, such as the server's RoPE flags.
        draft: The server's draft model, whose cache is saved and restored with this one's.
    """

    form: Form
    weights: Weights
    adapters: tuple[tuple[str, float], ...] = ()
    settings: tuple[str, ...] = ()
    draft: "Served | None" = None

    @functools.cached_property
    def layouts(self) -> list[HeadLayout]:
        """The layout of each attention section, with heads as the GGUF has them."""
        sizes, found = self.weights.geometry, []
        kinds = (sizes.key_dim, sizes.value_dim, None), (sizes.sliding_key_dim, sizes.sliding_value_dim, sizes.window)
        for form, (key_dim, value_dim, window) in zip(self.form.attention, kinds, strict=False):
            layout = HeadLayout.of(form, convert.shapes_of(form, key_dim, value_dim))
            found.append(dataclasses.replace(layout, window=window if window and window > 1 else None))
        return found

    @property
    def is_predictable(self) -> bool:
        return all(map(convert.is_predictable, self.form.attention))

    @property
    def _float_type(self) -> str | None:
        """The name of the cache's dtype, if it has only keys and values of one float type."""
        parts = [part for section in self.form.attention for part in (*section.keys, *section.values)]
        dtypes = {part.type.dtype for part in parts}
        plain = len(dtypes) == 1 and parts[0].type.size > 1 == parts[0].type.channels
        return (
            DTYPE_NAMES[dtypes.pop()]
            if plain and not self.form.needs_checkpoints and self.form.attention[0].values
            else None
        )

    def producer(self, order: Order) -> Producer:
        digests, dtype = self.weights.digests, self._float_type
        key: list[object] = ["llama.cpp", digests if len(digests) > 1 else digests[0], self.adapters, order]
        if not dtype:
            sections = zip(self.form.attention, self.layouts, strict=True)
            key += [([x.number for x in (*form.keys, *form.values)], each.rotations) for form, each in sections]
            key += [[x.number for x in self.form.recurrent.parts]] if self.form.recurrent else []
        identity = hashlib.sha256(json.dumps([*key, *self.settings]).encode()).hexdigest()
        return Producer(Path(self.weights.path).name, identity, dtype or "fp16")

    def layouts_for(self, codec: Codec, slot: SlotFile) -> tuple[Order, list[HeadLayout]]:
        """Return how a store that writes with this codec should hold the slot's rows."""
        shapes, form = encoder_of(codec).shapes, self.form.attention[0] if self.form.attention else None
        if shapes and form and len(self.layouts) == 1:
            if not convert.fits(form, shapes):
                raise ModelError("Wrong model: the slot's layers are not the codec's. Name the model of this GGUF.")
            layout = convert.best_layout(codec, slot.attention[0], slot.tokens, shapes)
            if layout.rotations == self.layouts[0].rotations:
                return "interleaved" if layout.interleaved else "halves", [layout]
        elif shapes:
            raise ModelError("llama.cpp keeps this model's layers in another order than the original. Use -p auto.")
        elif form and self._float_type and not codec.rung.method.learns:
            return "flat", [HeadLayout(convert.shapes_of(form))]
        # A fit on these very rows finds the keys' pairs by itself. It needs no rotation of the values undone.
        return "stored", [dataclasses.replace(each, rotations=(each.rotations[0], 1)) for each in self.layouts]

    def offer(self, store: Store, ids: Array, provenance: Provenance | None = None) -> Offer:
        """Return what the store can restore of a prompt, from its index alone. A draft must resume there too."""
        offer = self._own_offer(store, ids, provenance)
        while (
            self.draft and (drafted := self.draft.offer(store, ids[: offer.length], provenance).length) < offer.length
        ):
            shorter = self._own_offer(store, ids[:drafted], provenance)
            offer = shorter._replace(shared=offer.shared, reason="the store lacks the draft model's cache")
        return offer

    def _own_offer(self, store: Store, ids: Array, provenance: Provenance | None) -> Offer:
        offers = []
        for order in get_args(Order):
            match = engine_of(store).match(ids, self.producer(order), provenance)
            offers.append(Offer(match.length, match.shared, match.reason, order))
        return max(offers, key=lambda offer: offer[:2])

    def write_file(self, store: Store, ids: Array, order: Order, provenance: Provenance | None, path: Path) -> Written:
        """Restore into a new slot file, as `write` does, and add the draft model's cache."""
        maps = Maps()
        written = self.write(store, ids, order, provenance, functools.partial(maps.create, path), None, maps.release)
        if self._resumes_only_from_a_checkpoint(written.length):
            writing.append_checkpoint(path, self.form.attention[1], ids[: written.length])
        if self.draft and written.length:
            ids, memory = ids[: written.length], writing.Memory()
            order = self.draft.offer(store, ids, provenance).order
            if self.draft.write(store, ids, order, provenance, memory, slots.STATE_OPENING).length < len(ids):
                return Written(0, True)
            writing.append_draft(path, memory.data)
        return written

    def _resumes_only_from_a_checkpoint(self, length: int) -> bool:
        """Within a sliding model's first window, the server goes on only from a checkpoint. Older files hold none."""
        window = self.layouts[1].window if len(self.layouts) > 1 and not self.form.recurrent else None
        return self.form.version >= CURRENT_VERSION and 0 < length < (window or 0)

    def write(
        self,
        store: Store,
        ids: Array,
        order: Order,
        provenance: Provenance | None,
        allocate: Callable[[bytes, int], memoryview],
        prefix: bytes | None = None,
        filled: Callable[[], None] = lambda: None,
    ) -> Written:
        """Decode the longest stored prefix of `ids` straight into a slot's cells, a piece at a time.

        Args:
            ids: As many as the store has offered. If it then gives fewer, this starts again with those.
            allocate, prefix: As for `writing.create`. The prefix is by default that of a slot file.
            filled: Is called after each piece.
        """
        producer = self.producer(order)
        while len(ids):
            firsts = [max(len(ids) - each.window + 1, 0) if each.window else 0 for each in self.layouts]
            opening = writing.opening(self.form.version, ids) if prefix is None else prefix
            slot = writing.create(self.form, ids, firsts, opening, allocate)
            reached, exact, resumable = 0, True, False
            for piece in store.stream(ids, producer=producer, provenance=provenance):
                _fill(slot, piece, order == "interleaved")
                filled()
                reached, exact = piece.stop, exact and piece.provenance == "exact"
                resumable = _completes(piece, resumable)
            if reached == len(ids) and resumable:
                if not exact:
                    inexact.note(slot)
                return Written(reached, exact)
            del slot  # Windows cannot create a file again while it is mapped.
            shorter = ids[: min(reached, len(ids) - 1)]
            ids = ids[: engine_of(store).match(shorter, producer, provenance).length]
        return Written(0, True)


def _completes(piece: KVCache, so_far: bool) -> bool:
    """Whether a model could go on after this piece of a stream. `so_far` is whether it could before it."""
    if piece.states and not piece.holds_state:
        return False
    whole = (so_far or not piece.start) and not any(first > piece.start for first in piece.firsts)
    windows = [layer for layer in piece.attention if (layer.window or 1) > 1]
    return whole or all(layer.count >= min((layer.window or 1) - 1, piece.stop) for layer in windows)


def _fill(slot: SlotFile, piece: KVCache, interleaved: bool) -> None:
    layers = list(piece.attention)
    for section in slot.attention:
        convert.fill(section, layers[: len(section.keys)], piece.stop, interleaved)
        layers = layers[len(section.keys) :]
    if slot.recurrent and piece.holds_state:
        for theirs, state in zip(slot.recurrent.parts, piece.states.values(), strict=True):
            as_integers(theirs)[...] = as_integers(state.parts["state"]).ravel()
