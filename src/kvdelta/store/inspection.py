"""Decoding a whole store, to find what is wrong with it."""

from typing import NamedTuple

from kvdelta.codec import Codec
from kvdelta.errors import FrameError
from kvdelta.store.entry import Entry
from kvdelta.store.reader import Restoration
from kvdelta.store.writer import Parts


class Inspection(NamedTuple):
    problems: list[str]
    bad: list[Entry]  # Chunks that are damaged, or that fail to decode although all that they need is here and sound.


def inspect(codec: Codec, parts: Parts) -> Inspection:
    survey, faults = parts.trie.survey(), {}
    for leaf in survey.leaves:
        if fault := Restoration(codec, parts.storage.without_tiers(), survey.path_to(leaf)).decode():
            faults[fault.entry.id] = fault
    problems = [f"Chunk {id_[:12]}, from token {f.entry.start:,}: {f.error}" for id_, f in faults.items()]
    problems += [f"The record {name} is damaged." for name, _ in survey.damaged]
    return Inspection(problems, [fault.entry for fault in faults.values() if isinstance(fault.error, FrameError)])
