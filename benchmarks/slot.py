"""`python -m benchmarks slot`: a llama.cpp slot file under each rung, beside general compressors."""

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvdelta.codec import Codec
from kvdelta.engines.llamacpp import archive, convert, slots
from kvdelta.errors import UsageError
from kvdelta.io import scratch
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress
from kvdelta.tools import peers, rungs
from kvdelta.tools.meters import measure


@dataclass(frozen=True)
class Row:
    method: str
    bits_per_value: float
    restore_seconds: float
    same_bytes: bool | None


def _restored(codec: Codec, blob: memoryview, scratch: Path) -> bytes:
    archive.Archive(blob).restore(codec, out := io.BytesIO(), scratch, Maps(), Progress(False))
    return out.getvalue()


def run(path: Path, name: str, names: Sequence[str]) -> list[Row]:
    data, rows = Maps().read(path), []
    try:
        slot = slots.parse(data)
        if slot.problem or not slot.attention or not slot.attention[0].keys:
            raise slots.UnknownLayout(slot.problem or "it has no full attention layers")
    except slots.UnknownLayout as cause:
        raise UsageError(f"{path} cannot be measured, since {cause}. Give another slot file.") from cause
    section = slot.attention[0]
    kv = convert.first_cells(section, slot.tokens, convert.HeadLayout(convert.shapes_of(section.form)))
    with scratch.folder() as folder:
        for rung in names:
            codec = rungs.open_codec(name, rung)
            archive.compress(codec, data, out := io.BytesIO(), folder, Maps(), Progress(False))
            restored = measure(functools.partial(_restored, codec, out.getbuffer(), folder), 3)
            rows.append(Row(rung, 8 * out.tell() / kv.numel(), restored.seconds, restored.result == data))
    for method, peer in peers.installed(kv).items():
        blob = peer.compress()
        rows.append(
            Row(method, 8 * len(blob) / kv.numel(), measure(functools.partial(peer.decompress, blob), 3).seconds, None)
        )
    return rows
