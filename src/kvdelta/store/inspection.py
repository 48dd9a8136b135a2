"""Decoding a whole store, to find what is wrong with it."""

from typing import NamedTuple

from kvdelta.codec import Codec
from kvdelta.errors import FrameError, KVDeltaError
from kvdelta.store.reader import Fault, decode_alone, fetch_checkpoint
from kvdelta.store.restoration import Restoration
from kvdelta.store.writer import Parts


class Inspection(NamedTuple):
    problems: list[str]
    bad: list[Fault]  # What is damaged, or fails to decode although all that it needs is here and sound.


def inspect(codec: Codec, parts: Parts) -> Inspection:
    survey, storage, by_entry = parts.trie.survey(), parts.storage.without_tiers(), {}
    for leaf in survey.leaves:
        if fault := Restoration(codec, storage, survey.path_to(leaf)).decode():
            by_entry[fault.entry.id] = fault
    faults = list(by_entry.values())
    for entry in survey.reachable:
        for checkpoint in entry.checkpoints or ():
            try:
                decode_alone(codec, storage, fetch_checkpoint(storage, checkpoint))
            except KVDeltaError as error:
                faults.append(Fault(entry, error, checkpoint))
    problems = [f"Chunk {fault.entry.id[:12]}, {_place(fault)}: {fault.error}" for fault in faults]
    problems += [f"The record {name} is damaged." for name, _ in survey.damaged]
    return Inspection(problems, [fault for fault in faults if isinstance(fault.error, FrameError)])


def _place(fault: Fault) -> str:
    if fault.checkpoint:
        return f"the checkpoint at token {fault.checkpoint.position:,}"
    return f"from token {fault.entry.start:,}"
