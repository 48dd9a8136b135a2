"""Putting a slot in a store. Only the rows that the store lacks are read from it, a piece at a time."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.cache import KVCache, Provenance, Rows, State
from kvdelta.codec import Codec
from kvdelta.engines.llamacpp import convert, inexact, slots
from kvdelta.engines.llamacpp.convert import HeadLayout
from kvdelta.engines.llamacpp.served import Served
from kvdelta.engines.llamacpp.slots import Attention, Sections, SlotFile, UnknownLayout
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.store import Store, admin_of, engine_of
from kvdelta.store.encoding import Gap
from kvdelta.store.snapshots import Kind, Snapshot
from kvdelta.store.write import Saved

_STATE_ROW = 128  # A state is packed in rows of this many elements, each column with a scale of its own.
_PIECE_BYTES = 1 << 28
_NO_CELLS = np.zeros(0, np.int64)
_NOT_FINITE = "some of its values are not finite"

_log = logging.getLogger(__name__)


class Keeping(NamedTuple):
    """What a caller knows of a slot, and wants kept of it.

    Attributes:
        limit: How many of its first tokens have the rows that a prefill would give them, if not all.
        lossy: How many of its first tokens came from a lossy cache.
        checkpoints: On a model that needs them, the deepest one at or before each of these positions is kept. By
            default those are the slot's end, and the server's last checkpoint.
        names: The name of this turn, and then those of the earlier turns that it replaces.
    """

    limit: int | None = None
    lossy: int = 0
    checkpoints: Mapping[int, Kind] | None = None
    names: Sequence[str] = ()


def save(served: Served, store: Store, slot: SlotFile, keeping: Keeping = Keeping()) -> Saved:  # noqa: B008
    """Put a slot in a store. Raises `UnknownLayout` unless it is one whole sequence, whose new rows are finite."""
    if slot.problem:
        raise UnknownLayout(slot.problem)
    if served.draft:
        own_codec = store if store.codec.rung.method.learns else store.with_codec(Codec("fast"))
        save(served.draft, own_codec, slots.parse_draft(slot), keeping._replace(lossy=0))
    if not served.is_predictable:
        store = store.with_codec(Codec("fast"))
    writing = _Writing(served, store, slot, keeping)
    try:
        return writing.run()
    except Gap:  # The store has lost some rows since it was asked.
        return writing.run()


class _Writing:
    """One slot on its way into a store."""

    def __init__(self, served: Served, store: Store, slot: SlotFile, keeping: Keeping) -> None:
        order, self._layouts = served.layouts_for(store.codec, slot)
        self._slot, self._producer, self._wanted = slot, served.producer(order), keeping.checkpoints
        self._length = min(slot.length, len(slot.tokens))
        self._limit = self._length if keeping.limit is None else min(keeping.limit, self._length)
        self._lossy = min(keeping.lossy or inexact.count(slot), self._length)
        self._provenance: Provenance = "lossy" if self._lossy else "exact"
        self._needs_earlier_rows = store.codec.rung.method.needs_tokens
        # A replaced turn is removed under every model, so each model's turns have names of their own.
        names = [f"{self._producer.identity} {name}" for name in keeping.names]
        self._replaces = list(map(admin_of(store).id_of, names[1:]))
        self._engine = engine_of(store.in_conversation(names[0]) if names else store)
        self._engine.note_config(self._producer, served.weights.path)

    def run(self) -> Saved:
        tokens, stop = self._slot.tokens, self._limit
        stored = self._engine.stored(tokens[:stop], self._producer, self._provenance)
        snapshots, keeps = list[Snapshot](), list[int]()
        if self._slot.form.needs_checkpoints:
            stop = 0  # No row after the last checkpoint could be resumed.
            for wanted, at, kind in self._checkpoints():
                if at and (kind == "shared" or not stored.resumes_at(at)):
                    firsts = [stored.window_from(at, each.window) if each.window else 0 for each in self._layouts[1:]]
                    if snapshot := self._snapshot(at, firsts, kind):
                        snapshots.append(snapshot)
                        stop = max(stop, at)
                else:
                    keeps.append(wanted)
                    stop = max(stop, at)
        start, size = min(stored.rows, stop), self._piece_tokens()
        bounds = (
            [0, stop] if self._needs_earlier_rows else [start, *range((start // size + 1) * size, stop, size), stop]
        )
        new_tokens = new_bytes = 0
        for first, last in itertools.pairwise(bounds[:-1]):
            saved = self._engine.extend(tokens[:last], self._rows(first, last), [], continues=first > start)
            new_tokens, new_bytes = new_tokens + saved.new_tokens, new_bytes + saved.new_bytes
        rows, continues = self._rows(*bounds[-2:]), len(bounds) > 2
        saved = self._engine.extend(
            tokens[:stop], rows, snapshots, continues=continues, replaces=self._replaces, keeps=keeps
        )
        return Saved(saved.tokens, new_tokens + saved.new_tokens, new_bytes + saved.new_bytes, saved.id)

    def _piece_tokens(self) -> int:
        """Return a power of two, so that pieces end where the store's chunks do."""
        token_bytes = sum(section.form.cell_bytes for section in self._slot.attention[:1])
        return 1 << max(_PIECE_BYTES // max(token_bytes, 1), CHUNK_TOKENS).bit_length() - 1

    def _checkpoints(self) -> list[tuple[int, int, Kind]]:
        """Return each wanted position, with that of the slot's deepest checkpoint up to it (or 0), and its kind."""
        ends: Mapping[int, Kind] = {self._length - 1: "prompt", self._length: "prompt"}
        have = [at for at in (*self._slot.checkpoints, self._length) if at <= self._limit]
        wanted = self._wanted if self._wanted and any(at <= max(self._wanted) for at in have) else ends
        found = [(x, max((at for at in have if at <= x), default=0), kind) for x, kind in sorted(wanted.items()) if x]
        return [each for index, each in enumerate(found) if not each[1] or each[1] not in [x[1] for x in found[:index]]]

    def _cache(self, start: int, stop: int, layers: list[Rows | State]) -> KVCache:
        tokens, origin = self._slot.tokens[start:stop], self._producer
        return KVCache.from_layers(
            tokens, layers, start=start, provenance=self._provenance, producer=origin, quantised=self._lossy
        )

    def _rows(self, start: int, stop: int) -> KVCache:
        """Convert the full layers' rows at these positions. The other layers are there, with nothing in them."""
        layers: list[Rows | State] = []
        for section, layout in zip(self._slot.attention, self._layouts, strict=True):
            cells = _NO_CELLS if layout.window else _cells(section, start, stop)
            layers += _converted(section, cells, layout)
        return self._cache(start, stop, [*layers, *(state.dropped() for state in _states(self._slot))])

    def _snapshot(self, at: int, firsts: Sequence[int], kind: Kind) -> Snapshot | None:
        """Convert the checkpoint at a position, with each sliding section's rows from its first one on."""
        slot = self._slot
        try:
            saved = Sections(slot.attention[1:], slot.recurrent) if at == self._length else slot.checkpoints[at]
            forms = [section.form for section in saved.attention], saved.recurrent and saved.recurrent.form
            if forms != (list(slot.form.attention[1:]), slot.form.recurrent):
                raise UnknownLayout("a checkpoint has other sections than its slot")
            if saved.recurrent and saved.recurrent.position != at - 1:
                raise UnknownLayout("its recurrent state is not that of its last token")
            if saved.recurrent and not saved.recurrent.is_finite():
                raise UnknownLayout(_NOT_FINITE)
            layers: list[Rows | State] = []
            for section, layout in zip(slot.attention[:1], self._layouts, strict=False):
                layers += _converted(section, _NO_CELLS, dataclasses.replace(layout, window=1))
            for section, layout, first in zip(saved.attention, self._layouts[1:], firsts, strict=True):
                layers += _converted(section, _cells(section, first, at), layout)
        except UnknownLayout as cause:
            if at == self._length or str(cause) == _NOT_FINITE:
                raise
            _log.info("The checkpoint at token %s is not stored, since %s.", at, cause)
            return None
        layers += [state.map(np.copy) for state in _states(saved)]  # A file aligns nothing.
        return Snapshot(self._cache(min(firsts, default=at), at, layers), slot.tokens[:at], kind)


def _cells(section: Attention, start: int, stop: int) -> Array:
    """Return the cells of these positions, in their order."""
    cells = np.flatnonzero((section.positions >= start) & (section.positions < stop))
    cells = cells[section.positions[cells].argsort()]
    if not np.array_equal(section.positions[cells], np.arange(start, stop)):
        raise UnknownLayout("it lacks the rows of some of its tokens")
    return cells


def _converted(section: Attention, cells: Array, layout: HeadLayout) -> Sequence[Rows]:
    if not section.is_finite(cells):
        raise UnknownLayout(_NOT_FINITE)
    return convert.to_cache(section, cells, np.zeros_like(cells), layout).attention if section.keys else ()


def _states(sections: Sections) -> list[State]:
    parts = sections.recurrent.parts if sections.recurrent else ()
    return [State({"state": part if len(part) % _STATE_ROW else part.reshape(-1, _STATE_ROW)}) for part in parts]
