"""Moving a store's chunks and windows to the rungs that `auto` has chosen for warm and for cold conversations."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from kvdelta.codec import Codec, encoder_of
from kvdelta.format.frame import Chunk
from kvdelta.predictors.registry import PREDICTORS
from kvdelta.store.auto import sampling
from kvdelta.store.chunks import coding_of, rung_of
from kvdelta.store.entry import Entry, WindowRows
from kvdelta.store.frames import decode_alone
from kvdelta.store.parts import Parts

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recoding:
    """One pass over a root's entries. A frame is replaced only by a smaller one, unless its rung is too slow.

    Args:
        cold_before: Entries that were last used before this time go to the `cold` codec.
        refits: Whether to recode frames that are on the right rung but have an older profile. That gains little, and
            at every fit it would write the whole store again.
    """

    parts: Parts
    warm: Codec
    cold: Codec
    cold_before: float
    too_slow: Collection[str]
    refits: bool

    def run(self, entry: Entry) -> None:
        """Recode an entry's frames where that is due. One that cannot be read here stays as it is.

        Chunks go to `sequential` in order along their paths, which is left to `kvdelta.store.auto.quantising`.
        """
        records: list[Entry | WindowRows] = [*entry.windows, *[entry] * (not self.warm.prediction.in_segments)]
        for record in records:
            try:
                blob = self._better(codec, record) if (codec := self._codec_for(record, entry.used)) else None
            except sampling.UNREADABLE as error:
                _log.info("A frame was not coded again: %s", error)
                continue
            if blob and isinstance(record, WindowRows):
                self.parts.upkeep.replace_rows(entry, record, blob)
            elif blob:
                self.parts.upkeep.replace(entry, blob)

    def _codec_for(self, record: Entry | WindowRows, used: float) -> Codec | None:
        """Return the codec to try on a frame, if any. One on the cold rung stays there when it is used again."""
        method = PREDICTORS.get(record.rung)
        if not method or method.needs_tokens or method.takes_reference:
            return None
        codec = self.cold if used < self.cold_before or record.rung == rung_of(self.cold.prediction) else self.warm
        if self.refits:
            return None if record.coding == coding_of(codec.prediction) else codec
        return None if record.rung == rung_of(codec.prediction) else codec

    def _better(self, codec: Codec, record: Entry | WindowRows) -> bytes | None:
        rows = decode_alone(codec, self.parts.storage, sampling.fetch_either(self.parts.storage, record))
        if encoder_of(codec).shapes not in (None, rows.shapes):
            return None
        blob, *more = encoder_of(codec).chunk_frames(rows, [Chunk(rows.start, rows.stop)])
        return blob if not more and (record.rung in self.too_slow or len(blob) < record.size) else None
