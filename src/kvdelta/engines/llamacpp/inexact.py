"""A record of the lossy rows that were handed to llama.cpp, whose slots and files do not say that they are lossy.

A cache is known by one row: the first after the attention sinks, which lossy coding leaves exact. Any slot that still
has some of the lossy rows has that one.
"""

from pathlib import Path

import numpy as np

from kvdelta.engines.llamacpp import slots
from kvdelta.engines.llamacpp.slots import SlotFile
from kvdelta.format.digests import tensor_digest
from kvdelta.format.frame import SINKS
from kvdelta.io import files
from kvdelta.io.mapped import Maps


def _path(slot: SlotFile) -> Path | None:
    section = next((each for each in slot.attention if each.keys), None)
    if section is None or not len(cells := np.flatnonzero(section.positions == SINKS)):
        return None
    return files.data_folder() / "inexact" / tensor_digest(section.keys[-1][int(cells[0])])


def note(slot: SlotFile) -> None:
    """Record that all of this slot's rows came from a lossy cache."""
    if path := _path(slot):
        files.make_folder(path.parent)
        files.write_bytes(path, str(len(slot.tokens)).encode(), overwrite=True)


def count(slot: SlotFile) -> int:
    """Return how many of the slot's first tokens came from a lossy cache."""
    path = _path(slot)
    if path is None or not path.exists():
        return 0
    text = files.read_bytes(path)
    return int(text) if text.isdigit() else len(slot.tokens)


def note_file(path: Path) -> None:
    note(slots.parse(Maps().read(path)))
