"""Slot archives, restored through mapped files. The writer here follows docs/format.md."""

import io
import json
import struct
import zlib

from goldens import GOLDEN
from xxhash import xxh3_64_intdigest

from fuzz import frames, mutations, seeds
from kvdelta import Codec
from kvdelta.engines.llamacpp import archive, convert, slots
from kvdelta.format import records
from kvdelta.io import files
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress


def _block(chance, data):
    packed, size = zlib.compress(data), len(data)
    if chance.random() < 0.08:
        packed = chance.choice((mutations.splice(chance, packed), zlib.compress(data * 100)))
    elif chance.random() < 0.02:
        size = mutations.number(chance, size) % 2**32
    return struct.pack("<IIQ", size, len(packed), xxh3_64_intdigest(data)) + packed if data else b""


class Target:
    def __init__(self, chance):
        data = (GOLDEN / "slot.bin").read_bytes()
        slot = slots.parse(memoryview(bytearray(data)))
        (section,) = slot.attention
        golden, self._codec = (GOLDEN / "slot.kvs").read_bytes(), seeds.codec_on(seeds.BACKENDS[-1], "linear")
        parsed = archive.Archive(memoryview(golden))
        header = json.loads(records.to_json(parsed.header))
        flat = Codec().compress(
            convert.first_cells(section, slot.tokens, convert.HeadLayout(convert.shapes_of(section.form)))
        )
        self._seeds = [
            (header, frames.Parts.of(golden[-len(parsed.frame) :])),
            (header | {"layout": {"transposed": section.form.transposed}}, frames.Parts.of(flat)),
        ]
        self._opening, self._rows = data[: section.rows.start], data[section.rows]
        self._json = mutations.Json([header | {"closing": 4}])
        self._mutate = frames.Mutator([seed.parts for seed in seeds.sound_frames()])

    def __call__(self, chance):
        (sound, parts), kind = chance.choice(self._seeds), chance.randrange(10)
        opening, closing = self._opening, chance.randbytes(chance.choice((0, 4, 300)))
        header = sound | {"closing": len(closing)}
        frame = self._mutate(chance, parts) if kind < 4 else frames.write(chance, parts)
        if kind == 4:
            header, frame = {"opening": len(opening), "closing": len(closing)}, b""
        if 3 < kind < 8:
            header = self._json(chance, header)
        blob = (
            frames.opening(chance, archive.MAGIC, header)[0] + _block(chance, opening) + _block(chance, closing) + frame
        )
        parsed, out = archive.Archive(memoryview(mutations.splice(chance, blob) if kind > 7 else blob)), io.BytesIO()
        kv = parsed.restore(self._codec, out, files.data_folder(), Maps(), Progress(False))
        restored = out.getvalue()
        assert restored.startswith(opening) and restored.endswith(closing)
        if kv and kv.provenance == "exact" and parsed.header.layout == archive.Layout(**sound["layout"]) and kind > 3:
            assert restored == opening + self._rows + closing
        return True
