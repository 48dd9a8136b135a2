"""Decoding a whole store, to find what is wrong with it."""

from typing import NamedTuple

from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.errors import FrameError, KVDeltaError
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import Step, WindowRows
from kvdelta.store.frames import Fault, decode_alone, fetch_attachment
from kvdelta.store.index.survey import Survey
from kvdelta.store.restoration import Restoration


class Inspection(NamedTuple):
    problems: list[str]
    bad: list[Fault]  # What is damaged, or fails to decode although all that it needs is here and sound.


def inspect(codec: Codec, storage: ChunkStorage, survey: Survey) -> Inspection:
    storage = storage.without_tiers()
    faults = _decode_chunks(codec, storage, survey)
    for entry in survey.reachable:
        for attachment in entry.attachments:
            try:
                decode_alone(codec, storage, fetch_attachment(storage, attachment))
            except KVDeltaError as error:
                faults.append(Fault(entry, error, attachment))
    problems = [f"Chunk {fault.entry.id[:12]}, {_place(fault)}: {fault.error}" for fault in faults]
    problems += [f"The record {name} is damaged." for name, _ in survey.damaged]
    return Inspection(problems, [fault for fault in faults if isinstance(fault.error, FrameError)])


def _decode_chunks(codec: Codec, storage: ChunkStorage, survey: Survey) -> list[Fault]:
    """Decode each chunk once, and return the first fault on each path.

    The leaves come in depth-first order, so whatever a path shares with earlier ones, it shares with the last.
    """
    faults: dict[str, Fault] = {}
    seen, last_path = set[str](), list[Step]()
    last_rows: KVCache | None = None
    for path in map(survey.path_to, survey.leaves):
        if any(entry.id in faults for entry, _ in path):
            continue
        new = [entry for entry, _ in path if entry.id not in seen]
        looks_back = any(entry.looks_back for entry in new)
        restoration = Restoration(codec, storage, path, start=0 if looks_back else new[0].start)
        if looks_back and last_rows and not any(entry.gaps or entry.lacks for entry, _ in path):
            pairs = zip(path, last_path, strict=False)
            if shared := sum(x.entry.id == y.entry.id and x.stop <= y.stop for x, y in pairs):
                restoration.borrow(last_rows, shared)
        if fault := restoration.decode():
            faults[fault.entry.id] = fault
        seen.update(entry.id for entry in new if entry.start < restoration.reached)
        last_path, last_rows = path, restoration.rows() if looks_back and not fault else None
    return list(faults.values())


def _place(fault: Fault) -> str:
    if isinstance(fault.attachment, WindowRows):
        return f"the windows' rows from token {fault.attachment.start:,}"
    if fault.attachment:
        return f"the checkpoint at token {fault.attachment.position:,}"
    return f"from token {fault.entry.start:,}"
