"""llama.cpp's slot files. What the parser accepts must be written back to the same bytes, as must any archived file."""

import io

import numpy as np
from goldens import GOLDEN, LATER, raw_path
from support import written_slot
from test_slots import later_file

from fuzz import mutations, seeds
from kvdelta import Codec, KVCache
from kvdelta.engines.llamacpp import archive, convert, slots
from kvdelta.io import files
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress


def _small(dtype, tokens, layers):
    kv = KVCache.load(raw_path(dtype)).slice(0, tokens)
    return KVCache(kv.tokens, *([part[:1, :, :2] for part in parts[:layers]] for parts in (kv.keys, kv.values)))


class Target:
    def __init__(self, chance):
        self._golden, self._codecs = (
            (GOLDEN / "slot.bin").read_bytes(),
            [Codec(), seeds.codec_on(seeds.BACKENDS[-1], "linear")],
        )
        self._seeds = [
            written_slot(_small(dtype, tokens, layers), transposed, streams=streams)
            for dtype in ("fp16", "bf16", "fp32")
            for tokens, layers, streams in ((1, 1, 1), (3, 1, 3), (2, 2, 1))
            for transposed in (False, True)
        ]
        self._seeds += [later_file(_small("fp16", 3, 1), version, packed=True, checkpoint=2) for version in (2, 3, 4)]
        self._seeds += [(LATER / "slot.bin").read_bytes()] * 3

    def __call__(self, chance):
        archived = chance.random() < 0.02
        blob = self._golden if archived and chance.random() < 0.5 else chance.choice(self._seeds)
        for _ in range(chance.choice((1, 1, 2, 3))):
            at = chance.randrange(0, min(len(blob), 500) + 1, 4)  # Every field is a whole number of elements.
            element = mutations.spoil(chance, blob[at : at + 4], "I")
            blob = blob[:at] + element + blob[at + 4 :] if chance.random() < 0.7 else mutations.splice(chance, blob)
        data = memoryview(bytearray(blob))
        if archived:
            return _archived(chance.choice(self._codecs), data)
        try:
            slot = slots.parse(data)
        except slots.UnknownLayout:
            return False
        for section in (each for each in slot.attention if each.keys and archive.can_hold(each.form)):
            cells, reading = np.arange(len(section.positions)), convert.HeadLayout(convert.shapes_of(section.form))
            kv = convert.to_cache(section, cells, slot.tokens[section.positions], reading)
            assert b"".join(archive.write_layers(kv, archive.Layout(section.form.transposed))) == blob[section.rows]
        return True


def _archived(codec, data):
    packed, restored, rest = io.BytesIO(), io.BytesIO(), (files.data_folder(), Maps(), Progress(False))
    archive.compress(codec, data, packed, *rest)
    archive.Archive(packed.getbuffer()).restore(codec, restored, *rest)
    assert restored.getvalue() == data
    return True
